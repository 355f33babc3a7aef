//! Tensors that a model has under several names, such as a token embedding that is also its head.
//!
//! This file finds them. `settle` works out what an adapter does to each name, and unties them if
//! that differs.

pub mod settle;

use std::collections::BTreeSet;

use serde_json::Value;

use super::place::resolve::Index;
use crate::catalog::Catalog;
use crate::codec::describe;
use crate::common::names;
use crate::family::architecture::{Architecture, Submodel};
use crate::family::diffusion;
use crate::family::pattern::Pattern;
use crate::family::roles;
pub use crate::family::ties::FLAG;
use crate::family::ties::{self, Usual};
use crate::family::transformers::Tied;

/// A model's token embedding and its head, by their keys. One of them may not be stored.
pub struct TiedEmbeddings {
    pub embedding: String,
    pub head: String,
    /// Whether they are one tensor. It is `None` if both are stored and the config does not say.
    pub is_tied: Option<bool>,
}

/// The keys that all name one tied tensor.
#[derive(Default)]
struct TiedKeys {
    /// The first is stored, and the others may be.
    keys: Vec<String>,
    head: Option<String>,
    /// Whether it is unknown if the head is tied to the other keys.
    is_head_in_doubt: bool,
    /// Whether no config can untie them, or the flag would change the model in other ways too.
    is_fixed: bool,
    /// Whether only the keys suggest the tie, since transformers does not know the model.
    is_assumed: bool,
}

/// All the ties of a model.
#[derive(Default)]
pub struct Ties {
    pub embeddings: Option<TiedEmbeddings>,
    groups: Vec<TiedKeys>,
    /// The nested configs whose flags make these ties, by path.
    levels: BTreeSet<String>,
    /// Patterns for tensors that the flag ties between layers, if they are not among the groups.
    shared: Vec<&'static Pattern>,
    /// Whether the checkpoint is of a class that predicts tokens.
    has_head: bool,
    /// Whether transformers knows the checkpoint's class, and ties no head in it.
    never_ties_head: bool,
}

/// The names that one tied tensor has in memory, and the models that tie them. The first name is
/// the one that the others are tied to.
struct Declared<'a> {
    names: Vec<String>,
    parts: Vec<&'a Submodel<'a>>,
}

impl Declared<'_> {
    /// The index of the name that is an output layer, if there is one. An embedding is no output
    /// layer. Neither is a module that two parts of a model share under the same name.
    fn head(&self) -> Option<usize> {
        let modules: Vec<_> =
            self.names.iter().map(|name| name.strip_suffix(".weight")).collect::<Option<_>>()?;
        let is_unlike = |module: &&str| {
            !roles::is_embedding(module) && names::leaf(module) != names::leaf(modules[0])
        };
        let named = modules.iter().position(|module| roles::is_head(module));
        named.or_else(|| modules.iter().position(is_unlike))
    }
}

fn declared<'a>(model: &'a Architecture<'a>) -> Vec<Declared<'a>> {
    let mut all: Vec<Declared> = Vec::new();
    for part in &model.parts {
        for (follower, leader) in &part.class.ties {
            let names = [leader, follower].map(|name| names::join(&part.path, name));
            let overlaps = |other: &mut Declared| names.iter().any(|it| other.names.contains(it));
            let mut merged = Declared { names: Vec::new(), parts: Vec::new() };
            let own = Declared { names: names.to_vec(), parts: vec![part] };
            for other in Vec::from_iter(all.extract_if(.., overlaps)).into_iter().chain([own]) {
                let new: Vec<_> =
                    other.names.into_iter().filter(|name| !merged.names.contains(name)).collect();
                merged.names.extend(new);
                merged.parts.extend(other.parts);
            }
            all.push(merged);
        }
    }
    all
}

/// The values of `tie_word_embeddings` that apply to a nested model, or to the whole one. The value
/// from the innermost config comes first.
fn flags(catalog: &Catalog, part: Option<&Submodel>) -> Vec<bool> {
    let nested = part.filter(|part| !part.config_path.is_empty());
    let own = nested.and_then(|part| part.config?.get(FLAG));
    own.into_iter().chain(catalog.config.all(FLAG)).filter_map(Value::as_bool).collect()
}

fn is_head_tied(flags: &[bool], is_stored: bool) -> Option<bool> {
    // A head that is not stored counts as tied if the flag is absent, because transformers 4 left
    // the flag out when it was true.
    if is_stored { flags.first().copied() } else { Some(flags.is_empty() || flags.contains(&true)) }
}

/// Whether a part's ties are in force.
fn is_on(catalog: &Catalog, part: &Submodel) -> bool {
    match part.model_type.tied {
        Tied::Always => true,
        Tied::ByDefault(default) => flags(catalog, Some(part)).first().copied().unwrap_or(default),
    }
}

impl Ties {
    pub fn of(catalog: &Catalog) -> Self {
        Self::indexed(&Index::new(catalog))
    }

    /// The same, for a caller that has the index of the base's names.
    pub fn indexed(index: &Index) -> Self {
        let (catalog, config) = (index.catalog, &index.catalog.config);
        if diffusion::is_model(catalog) {
            return Self { never_ties_head: true, ..Self::default() };
        }
        let mut ties = Self { has_head: ties::is_named_as_having_head(config), ..Self::default() };
        if let Some(model) = index.model.as_ref().filter(|_| !ties::has_other_ties(config)) {
            let is_stated = config.names_class(model.whole().class_name);
            let has_head = |all: &[Declared]| all.iter().any(|tie| tie.head().is_some());
            let own = declared(model);
            ties.has_head |= is_stated && has_head(&own);
            // An adapter for a model without a head may be trained through the type's usual class.
            let usual = Architecture::usual(config).filter(|_| !ties.has_head);
            let with_head = usual.as_ref().map(declared).filter(|all| has_head(all));
            ties.never_ties_head = is_stated && !has_head(&own) && with_head.is_none();
            with_head.iter().flatten().chain(&own).for_each(|tie| ties.add_declared(index, tie));
            let parts = model.parts.iter().filter(|part| is_on(catalog, part));
            ties.shared = parts.flat_map(|part| &part.class.shared).collect();
            ties.add_between_layers(catalog);
        }
        if ties.embeddings.is_none() {
            ties.add_usual(catalog);
        }
        ties
    }

    fn add_declared(&mut self, index: &Index, tie: &Declared) {
        let (catalog, resolver, part) = (index.catalog, index.resolver(), tie.parts[0]);
        let stored = |name: &String| Some(resolver.locate(name).ok()??.first_key()?.to_string());
        let stored: Vec<_> = tie.names.iter().map(stored).collect();
        let head = tie.head();
        let is_table = |at: &usize| stored[*at].is_some() && Some(*at) != head;
        // Some tools store a tied tensor under the head's name alone. But a caller's map that has
        // only the head may be one stage, whose embedding is in another.
        let only_head =
            head.filter(|at| stored[*at].is_some() && catalog.is_whole && is_on(catalog, part));
        let Some(source) = (0..stored.len()).find(is_table).or(only_head) else { return };
        let known = (&*tie.names[source], stored[source].as_deref().unwrap_or_default());
        let keys = stored
            .iter()
            .zip(&tie.names)
            .map(|(key, name)| key.clone().unwrap_or_else(|| unstored_key(index, name, known)));
        let keys: Vec<_> = keys.collect();
        if self.groups.iter().any(|group| keys.iter().any(|key| group.keys.contains(key))) {
            return;
        }

        let are_all_stored = head.is_some_and(|at| stored[at].is_some() && at != source);
        let is_tied = is_head_tied(&flags(catalog, Some(part)), are_all_stored);
        if let Some(head) = head {
            let table = if head == source { usize::from(head == 0) } else { source };
            let (embedding, head) = (keys[table].clone(), keys[head].clone());
            let is_for_tokens = |key: &str| roles::is_token_embedding(names::parent(key));
            let is_better = |other: &TiedEmbeddings| {
                is_for_tokens(&embedding) && !is_for_tokens(&other.embedding)
            };
            if self.embeddings.as_ref().is_none_or(is_better) {
                self.embeddings = Some(TiedEmbeddings { embedding, head, is_tied });
            }
        }
        let belongs = |at: &usize| match head {
            Some(head) if head == *at || head == source => is_tied != Some(false),
            _ => stored[*at].is_none() || is_on(catalog, part),
        };
        let mut own = vec![keys[source].clone()];
        for key in (0..keys.len()).filter(belongs).map(|at| &keys[at]) {
            own.extend((!own.contains(key)).then(|| key.clone()));
        }
        let is_fixed = |part: &&Submodel| {
            part.model_type.tied == Tied::Always || part.model_type.flag_changes_output
        };
        if own.len() > 1 {
            for part in &tie.parts {
                let nested = part.model_type.also_tied_by.iter();
                self.levels.extend(nested.map(|field| names::join(&part.config_path, field)));
                self.levels.insert(part.config_path.clone());
            }
            self.groups.push(TiedKeys {
                head: head.map(|at| keys[at].clone()).filter(|head| own.contains(head)),
                keys: own,
                is_head_in_doubt: is_tied.is_none(),
                is_fixed: tie.parts.iter().any(is_fixed),
                is_assumed: false,
            });
        }
    }

    /// Replaces the patterns for tensors that layers share by their keys, if those are known.
    fn add_between_layers(&mut self, catalog: &Catalog) {
        if !self.shared.is_empty()
            && let Some(tensors) = ties::between_layers(catalog)
        {
            self.shared.clear();
            let tied = tensors.into_iter().filter(|keys| keys.len() > 1);
            self.groups.extend(tied.map(|keys| TiedKeys { keys, ..TiedKeys::default() }));
        }
    }

    /// Adds what the keys suggest.
    fn add_usual(&mut self, catalog: &Catalog) {
        let may_tie_head = !self.never_ties_head;
        let rows = |key: &str| describe(catalog, key).ok()?.1.first().copied();
        let Some(Usual { embedding, head, tables, biases }) = Usual::of(catalog, rows) else {
            return;
        };
        let flags = flags(catalog, None);
        let is_tied = match is_head_tied(&flags, catalog.has(&head)) {
            Some(true) if !may_tie_head && (flags.is_empty() || !catalog.has(&head)) => Some(false),
            is_tied => is_tied,
        };
        let tied_head = Some(head.clone()).filter(|_| is_tied != Some(false));
        let tables = tables.into_iter().filter(|_| may_tie_head);
        let keys = [embedding.clone()].into_iter().chain(tied_head.clone()).chain(tables).collect();
        let biases = biases.filter(|_| may_tie_head).map(|keys| (keys.to_vec(), None));
        let is_fixed = tied_head.is_some() && ties::flag_seems_to_change_output(catalog);
        for (keys, head) in [(keys, tied_head)].into_iter().chain(biases) {
            let is_new =
                !self.groups.iter().any(|group| keys.iter().any(|key| group.keys.contains(key)));
            if keys.len() > 1 && is_new {
                let is_head_in_doubt = is_tied.is_none();
                self.groups.push(TiedKeys {
                    keys,
                    head,
                    is_head_in_doubt,
                    is_fixed,
                    is_assumed: true,
                });
            }
        }
        self.embeddings = Some(TiedEmbeddings { embedding, head, is_tied });
    }

    /// Whether the model's head is its token embedding, and not a tensor of its own.
    pub fn is_head_tied(&self) -> bool {
        self.has_head && self.embeddings.as_ref().is_some_and(|pair| pair.is_tied == Some(true))
    }

    /// Each key that is certainly tied to a stored one, with that one.
    pub fn followers(&self) -> impl Iterator<Item = (&str, &str)> {
        self.groups.iter().flat_map(|group| {
            let keys = group.keys[1..].iter().filter(|key| !group.is_in_doubt(key));
            keys.map(|key| (&**key, &*group.keys[0]))
        })
    }

    /// The keys that an adapter may name although the base does not store them.
    pub fn aliases<'a>(&'a self, catalog: &'a Catalog) -> impl Iterator<Item = &'a str> {
        self.followers().map(|(key, _)| key).filter(|key| !catalog.has(key))
    }
}

impl TiedKeys {
    fn is_head(&self, key: &str) -> bool {
        self.head.as_deref() == Some(key)
    }

    fn is_in_doubt(&self, key: &str) -> bool {
        self.is_head_in_doubt && self.is_head(key)
    }
}

/// The key that a tied tensor would have if it were stored. It is spelled like the key of one that
/// is stored, since a checkpoint may have old or new names, may lack its type's prefix, or may be
/// mlx-lm's.
fn unstored_key(index: &Index, name: &str, (known_name, known_key): (&str, &str)) -> String {
    let [saved, known_saved] = [name, known_name].map(|name| index.conversion.saved_name(name));
    if known_key == known_name && known_key != known_saved {
        return name.into();
    }
    if names::ends_with(&known_saved, known_key) {
        let lacking = &known_saved[..known_saved.len() - known_key.len()];
        return saved.strip_prefix(lacking).unwrap_or(&saved).into();
    }
    match ties::prefix_of_head(known_key) {
        "" => saved,
        prefix => names::join(prefix, name),
    }
}
