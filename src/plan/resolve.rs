//! From an adapter's in-memory names to the checkpoint's keys.
//!
//! A path is a scope, such as `model.layers`, and a rest, such as `3.mlp.up_proj.weight`. The scope
//! is matched first, among all the base's scopes and without regard to the rest. So a layer that
//! the text model lacks is an error, even if a vision tower has one of that number and shape.

use std::collections::{BTreeSet, HashMap, HashSet};

use crate::error::{Result, ensure};
use crate::{Catalog, names};

/// Runs of names that stand for the same module in memory and on disk, in either direction.
const RENAMES: [(&str, &str); 20] = [
    ("lm_head", "embed_out"),
    ("LayerNorm.weight", "LayerNorm.gamma"),
    ("LayerNorm.bias", "LayerNorm.beta"),
    ("mlp", "block_sparse_moe"),
    ("router", "gate"),
    ("router.weight", "router.layer.weight"),
    ("attention.q_proj", "attention.attention.query"),
    ("attention.k_proj", "attention.attention.key"),
    ("attention.v_proj", "attention.attention.value"),
    ("attention.q_proj", "attention.self.query"),
    ("attention.k_proj", "attention.self.key"),
    ("attention.v_proj", "attention.self.value"),
    ("attention.o_proj", "attention.output.dense"),
    ("mlp.fc1", "intermediate.dense"),
    ("mlp.fc2", "output.dense"),
    ("mlp.fc1", "fc1"),
    ("mlp.fc2", "fc2"),
    ("self_attn.o_proj", "self_attn.out_proj"),
    ("encoder_attn.o_proj", "encoder_attn.out_proj"),
    ("experts.down_proj_bias", "experts.down_proj.bias"),
];

/// A scope, and whether numbered layers follow it.
type Scope<T> = (T, bool);

pub struct Resolver<'a> {
    catalog: &'a Catalog,
    /// Names that the base does not store but can make: a tied head.
    aliases: BTreeSet<&'a str>,
    by_core: HashMap<Scope<String>, BTreeSet<&'a str>>,
    /// By the core without its first name, for adapters trained through a class with no head.
    by_headless_core: HashMap<Scope<String>, BTreeSet<&'a str>>,
    is_vision_only: bool,
}

fn split(path: &str) -> (Scope<&str>, &str) {
    let (scope, is_stack) = names::split_at_layer(path)
        .map_or((names::parent(path), false), |(stack, ..)| (stack, true));
    ((scope, is_stack), path[scope.len()..].trim_start_matches('.'))
}

/// A scope without what tools and classes differ in.
fn core((scope, is_stack): Scope<&str>) -> Vec<&str> {
    let is_vision = |part| ["visual", "vision_tower", "vision_model"].contains(&part);
    let parts = scope.split('.').filter(|part| !names::is_wrapper(part));
    let mut parts: Vec<_> =
        parts.map(|part| if is_vision(part) { "vision" } else { part }).collect();
    parts.dedup_by(|one, other| (*one, *other) == ("vision", "vision"));
    if is_stack {
        let container = match parts[..] {
            [.., "encoder", "layer"] => 2,
            [.., "h"] => 1,
            _ => 0,
        };
        parts.splice(parts.len() - container.., (container > 0).then_some("layers"));
    }
    parts
}

/// The core without its first name, if that can be a model's own prefix, such as `bert`.
fn headless<'a, 'b>(core: &'b [&'a str]) -> Option<&'b [&'a str]> {
    let (first, rest) = core.split_first()?;
    (!rest.is_empty()
        && !["encoder", "decoder", "mtp"].contains(first)
        && !names::is_in_classifier(first)
        && !names::is_head(first))
    .then_some(rest)
}

impl<'a> Resolver<'a> {
    pub fn new(catalog: &'a Catalog, aliases: impl IntoIterator<Item = &'a str>) -> Self {
        let aliases: BTreeSet<_> = aliases.into_iter().collect();
        let scopes: HashSet<_> =
            catalog.names().chain(aliases.iter().copied()).map(|name| split(name).0).collect();
        let (mut by_core, mut by_headless_core) =
            (HashMap::<_, BTreeSet<_>>::new(), HashMap::<_, BTreeSet<_>>::new());
        for &(scope, is_stack) in &scopes {
            let core = core((scope, is_stack));
            by_core.entry((core.join("."), is_stack)).or_default().insert(scope);
            if let Some(rest) = headless(&core) {
                by_headless_core.entry((rest.join("."), is_stack)).or_default().insert(scope);
            }
        }
        let is_vision_only = catalog.config.is_type(|name| name.ends_with("vision_model"));
        Self { catalog, aliases, by_core, by_headless_core, is_vision_only }
    }

    /// The key of a parameter, if the base has it.
    pub fn tensor(&self, path: &str) -> Result<Option<String>> {
        self.find(path, |key| self.catalog.has(key) || self.aliases.contains(key))
    }

    /// The base's name for a module inside a layer, if it has tensors there.
    pub fn module(&self, path: &str) -> Result<Option<String>> {
        self.find(path, |module| self.catalog.names_in(module).next().is_some())
    }

    /// The path as the base would spell it, if the base has its scope.
    pub fn respell(&self, path: &str) -> Result<Option<String>> {
        let (scope, rest) = split(path);
        let found = self.scope(scope);
        ensure!(
            found.len() < 2,
            Mismatch,
            "{path} could belong to {} in the base; train or save the adapter through the class of the whole model",
            found.iter().map(|scope| format!("`{scope}`")).collect::<Vec<_>>().join(" or ")
        );
        Ok(found.first().map(|scope| names::join(scope, rest)))
    }

    fn find(&self, path: &str, exists: impl Fn(&str) -> bool) -> Result<Option<String>> {
        if let Some(key) = self.respell(path)?.filter(|key| exists(key)) {
            return Ok(Some(key));
        }
        let mut found = BTreeSet::new();
        for renamed in renamings(path) {
            found.extend(self.respell(&renamed)?.filter(|key| exists(key)));
        }
        ensure!(
            found.len() < 2,
            Mismatch,
            "{path} could be any of {found:?} in the base; use the base that it was trained on"
        );
        Ok(found.pop_first())
    }

    /// The base's scopes that match best.
    fn scope(&self, scope: Scope<&str>) -> Vec<&'a str> {
        let core = core(scope);
        let look_up = |table: &HashMap<_, BTreeSet<&'a str>>, core: &[&str]| -> Vec<_> {
            table.get(&(core.join("."), scope.1)).into_iter().flatten().copied().collect()
        };
        let same = look_up(&self.by_core, &core);
        if let Some(exact) = same.iter().find(|other| **other == scope.0) {
            return vec![exact];
        } else if !same.is_empty() {
            return same;
        }
        let mut found = look_up(&self.by_headless_core, &core);
        found.extend(headless(&core).into_iter().flat_map(|rest| look_up(&self.by_core, rest)));
        // A bare encoder may be a tower's, so towers make it ambiguous. But only a model that is
        // nothing but a tower takes a path that does not say so, or gives one up.
        if found.len() < 2 || core.first() != Some(&"encoder") {
            found.retain(|other| {
                self.is_vision_only || names::is_in_tower(other) == names::is_in_tower(scope.0)
            });
        }
        found
    }
}

/// The path with any one or two renames applied.
fn renamings(path: &str) -> BTreeSet<String> {
    let once = |path: &str| -> Vec<String> {
        let dotted = format!(".{path}.");
        let both_ways = RENAMES.iter().flat_map(|&(one, other)| [(one, other), (other, one)]);
        let applicable = both_ways.filter(|(from, _)| path.contains(from));
        applicable
            .map(|(from, to)| {
                dotted
                    .replacen(&format!(".{from}."), &format!(".{to}."), 1)
                    .trim_matches('.')
                    .into()
            })
            .collect()
    };
    let first = once(path);
    first.iter().flat_map(|renamed| once(renamed)).chain(first.iter().cloned()).collect()
}
