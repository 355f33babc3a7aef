//! Sorts an adapter's keys by module. A key's spelling decides what its tensor is, never its shape.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use crate::common::error::{Error, Problems, Result, bail, ensure, error};
use crate::common::names;
use crate::io::header::Stored;
use crate::update::kinds;
use crate::update::module::Tensors;

/// The names that `torch.compile`, FSDP and activation checkpointing put into paths.
const TRAINING_WRAPPERS: [&str; 3] =
    ["_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"];
/// The modules that PEFT wraps an adapted layer in.
const LAYER_WRAPPERS: [&str; 2] = ["base_layer", "token_adapter"];

/// Tensors under these names are saved with an adapter, but have no effect on the model's output.
const UNUSED: [&str; 4] = [
    "original_module",
    "trainable_tokens_original",
    "lora_velora_embed",
    "lora_monteclora_sampler",
];

/// The parts of a key that say what a tensor is to its module, in one dialect.
pub struct Roles {
    pub find: fn(&str) -> Option<&'static str>,
    /// A role whose name is so short that a model's own parameter could have it too. A tensor has
    /// this role only if its module has other factors.
    pub dependent: Option<&'static str>,
}

/// A tensor that replaces one of the base's.
pub struct Whole {
    pub tensor: Arc<Stored>,
    /// Whether the key contains `base_layer`, which shows that the module has factors too.
    pub is_under_adapter: bool,
}

#[derive(Default)]
pub struct Sorted<'a> {
    /// By module, and by how many times `base_layer` follows it in the key. PEFT adds one
    /// `base_layer` for each further parameter of the module that it adapts.
    pub factors: BTreeMap<(Cow<'a, str>, usize), Tensors>,
    /// By parameter path.
    pub whole: BTreeMap<String, Whole>,
    /// The modules that are torch's `MultiheadAttention`, whose `out_proj` PEFT adapts from within.
    pub attentions: BTreeSet<String>,
}

/// A path with these parts left out.
fn without<'a>(path: Cow<'a, str>, parts: &[&str]) -> Cow<'a, str> {
    if !parts.iter().any(|part| path.contains(part)) {
        return path;
    }
    path.split('.').filter(|part| !parts.contains(part)).collect::<Vec<_>>().join(".").into()
}

/// The piece of a path that `part` picks. It is not copied if the path is borrowed from a key.
fn narrow<'a>(path: &Cow<'a, str>, part: impl for<'p> Fn(&'p str) -> &'p str) -> Cow<'a, str> {
    match path {
        Cow::Borrowed(path) => part(path).into(),
        Cow::Owned(path) => part(path).to_owned().into(),
    }
}

/// The path that a key has in the model itself, without what training put around the model.
fn unwrap(key: &str) -> Cow<'_, str> {
    narrow(&without(key.into(), &TRAINING_WRAPPERS), |mut path| {
        let prefixes = ["module.", "base_model.model."];
        while let Some(inner) = prefixes.iter().find_map(|prefix| path.strip_prefix(prefix)) {
            path = inner;
        }
        path
    })
}

/// The path without PEFT's wrappers, and how many of those at its end were `base_layer`.
fn bare(path: Cow<'_, str>) -> (Cow<'_, str>, usize) {
    let last = path.rsplit('.').take_while(|part| LAYER_WRAPPERS.contains(part));
    let depth = last.filter(|part| *part == "base_layer").count();
    (without(path, &LAYER_WRAPPERS), depth)
}

/// A key of the form `MODULE.ROLE[.ADAPTER_NAME][.weight]`, or `MODULE.ROLE[.ADAPTER_NAME].bias`.
struct Factor<'a> {
    module: &'a str,
    role: &'static str,
    adapter_name: Option<&'a str>,
}

impl Roles {
    /// Whether the key is a factor's, beyond doubt.
    pub fn are_in(&self, key: &str) -> bool {
        self.parse(&unwrap(key)).is_some_and(|factor| Some(factor.role) != self.dependent)
    }

    fn parse<'a>(&self, path: &'a str) -> Option<Factor<'a>> {
        if let Some((module, adapter_name, _)) = kinds::split_copy(path) {
            return Some(Factor { module, role: (self.find)(kinds::COPY)?, adapter_name });
        }
        let is_bias = names::leaf(path) == "bias";
        let stem = if is_bias {
            names::parent(path)
        } else {
            path.strip_suffix(".weight").unwrap_or(path)
        };
        let outer = names::parent(stem);
        let (module, role, adapter_name) = match (self.find)(names::leaf(stem)) {
            Some(role) => (outer, role, None),
            None => {
                (names::parent(outer), (self.find)(names::leaf(outer))?, Some(names::leaf(stem)))
            }
        };
        let role = if is_bias { (self.find)(&format!("{role}.bias"))? } else { role };
        (adapter_name.is_none() || Some(role) != self.dependent).then_some(Factor {
            module,
            role,
            adapter_name,
        })
    }
}

/// The path that a key through `modules_to_save` stands for.
fn saved_copy(path: &str, adapter_name: Option<&str>) -> Option<String> {
    let at = path.split('.').position(|part| part == "modules_to_save")?;
    let mut parts: Vec<_> = path.split('.').collect();
    parts.remove(at);
    if parts.len() > at + 1 && (parts[at] == "default" || Some(parts[at]) == adapter_name) {
        parts.remove(at);
    }
    Some(parts.join("."))
}

fn duplicates(one: &Stored, other: &Stored) -> Error {
    let (one, other) = ((&one.name).min(&other.name), (&one.name).max(&other.name));
    error!(InvalidAdapter, "{one} and {other} are duplicates of one tensor; remove one of them")
        .about(one)
}

const UNGATHERED: &str = "the shards of a DeepSpeed ZeRO-3 or FSDP run were probably never gathered; save again with gathering on (stage3_gather_16bit_weights_on_model_save)";

fn check_tensors(tensors: &[Arc<Stored>], sorted: &Sorted) -> Result<()> {
    ensure!(
        !tensors.is_empty(),
        InvalidAdapter,
        "the file is empty of tensors. If it came from distributed training, {UNGATHERED}"
    );
    let emptied = sorted.factors.values().filter(|module| kinds::are_emptied(module));
    let emptied: HashSet<_> = emptied.flatten().map(|(_, tensor)| &tensor.name).collect();
    let is_lost = |tensor: &&Arc<Stored>| tensor.count() == 0 && !emptied.contains(&tensor.name);
    if let [first, rest @ ..] = &tensors.iter().filter(is_lost).collect::<Vec<_>>()[..] {
        bail!(
            InvalidAdapter,
            "{} tensors have size zero, such as {}: {UNGATHERED}",
            rest.len() + 1,
            first.name
        );
    }
    Ok(())
}

pub fn sort<'a>(tensors: &'a [Arc<Stored>], roles: &Roles) -> Result<Sorted<'a>> {
    let paths: Vec<_> = tensors.iter().map(|tensor| unwrap(&tensor.name)).collect();
    let factors = || paths.iter().filter_map(|path| roles.parse(path));
    let adapter_names: BTreeSet<_> = factors().filter_map(|factor| factor.adapter_name).collect();
    ensure!(
        adapter_names.len() < 2,
        InvalidAdapter,
        "the file holds several adapters ({}); save each by itself with save_pretrained",
        Vec::from_iter(adapter_names).join(", ")
    );
    let is_certain = |factor: &Factor| Some(factor.role) != roles.dependent;
    let adapted = roles.dependent.map(|_| factors().filter(is_certain).map(|factor| factor.module));
    let adapted: HashSet<_> = adapted.into_iter().flatten().collect();

    let mut problems = Problems::default();
    let mut sorted = Sorted::default();
    let mut copies = BTreeMap::new();
    for (tensor, path) in tensors.iter().zip(&paths) {
        let factor = roles
            .parse(path)
            .filter(|factor| is_certain(factor) || adapted.contains(factor.module));
        let earlier = if path.split('.').any(|part| UNUSED.contains(&part)) {
            None
        } else if let Some(path) = saved_copy(path, adapter_names.first().copied()) {
            copies.insert(path, Arc::clone(tensor))
        } else if let Some(Factor { module, role, .. }) = factor {
            if names::ends_with(module, "base_layer.out_proj") {
                sorted.attentions.insert(bare(names::parent(module).into()).0.into());
            }
            let module = bare(narrow(path, |path| &path[..module.len()]));
            let group = sorted.factors.entry(module).or_insert_with(|| Vec::with_capacity(2));
            // A copy of a module may have any number of tensors.
            let earlier = (role != kinds::COPY).then(|| group.iter().find(|(own, _)| *own == role));
            let earlier = earlier.flatten().map(|(_, own)| own.clone());
            group.push((role, Arc::clone(tensor)));
            earlier
        } else if path.split('.').any(|part| part.starts_with("lora_") || part.starts_with("lora-"))
        {
            let key = &tensor.name;
            let error = error!(
                Unsupported,
                "{key} is not a tensor of a kind of adapter that can be fused; merge it with the tool that trained it"
            );
            problems.push(error.about(key));
            None
        } else {
            let (module, depth) = bare(names::parent(path).into());
            let whole = Whole { tensor: Arc::clone(tensor), is_under_adapter: depth > 0 };
            let earlier = sorted.whole.insert(names::join(&module, names::leaf(path)), whole);
            earlier.map(|earlier| earlier.tensor)
        };
        if let Some(earlier) = earlier {
            problems.push(duplicates(&earlier, tensor));
        }
    }
    check_tensors(tensors, &sorted)?;
    // PEFT saves a trained module both under `modules_to_save` and under its plain key. A raw state
    // dict has only the former.
    for (path, tensor) in copies {
        sorted.whole.entry(path).or_insert(Whole { tensor, is_under_adapter: false });
    }
    problems.finish().map(|()| sorted)
}
