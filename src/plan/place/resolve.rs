//! From the names that an adapter has in memory to the keys of the checkpoint.
//!
//! A path starts with a prefix. In a layer, that is all before the layer's number, such as
//! `model.layers`. Elsewhere it is the module. The prefix is matched on its own, so a layer that the
//! text model lacks is an error, even if a vision tower has one of that number and shape.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use super::rename::{self, Rename};
use crate::catalog::Catalog;
use crate::common::error::{Result, bail};
use crate::common::names;
use crate::family::architecture::Architecture;
use crate::family::conversion::{Conversion, LoadedFrom};
use crate::family::synonyms::Synonyms;
use crate::family::{Framework, roles};

/// The start of a path, up to a layer's number or a parameter's name.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Prefix<'a> {
    pub text: &'a str,
    /// Whether numbered layers follow it.
    pub is_stack: bool,
}

impl<'a> Prefix<'a> {
    /// A path's prefix, and what follows it.
    pub fn of(path: &'a str) -> (Self, &'a str) {
        let (text, is_stack) = names::split_at_layer(path)
            .map_or((names::parent(path), false), |(stack, ..)| (stack, true));
        (Self { text, is_stack }, path[text.len()..].trim_start_matches('.'))
    }
}

/// The prefixes of the base that differ only in wrappers. Each list is sorted.
#[derive(Default)]
pub struct Spellings {
    /// Those that only transformers' conversion gives.
    pub in_memory: Vec<String>,
    pub on_disk: Vec<String>,
}

/// Every name under which the base's tensors are known.
pub struct Index<'a> {
    pub catalog: &'a Catalog,
    pub model: Option<Architecture<'a>>,
    pub conversion: Conversion,
    /// Keys that the base does not store because they are tied to others.
    aliases: BTreeSet<Arc<str>>,
    /// The names in memory that differ from the keys.
    converted: HashMap<String, LoadedFrom>,
    /// By whether layers follow, and by the bare prefix.
    prefixes: BTreeMap<(bool, String), Spellings>,
    /// Each `base_model_prefix` that the classes of the base's type have.
    own_prefixes: BTreeSet<&'static str>,
    synonyms: Synonyms,
}

impl<'a> Index<'a> {
    pub fn new(catalog: &'a Catalog) -> Self {
        let model = Architecture::of(&catalog.config);
        let mut index = Self {
            catalog,
            conversion: Conversion::of(model.as_ref(), catalog),
            aliases: BTreeSet::new(),
            converted: HashMap::new(),
            prefixes: BTreeMap::new(),
            own_prefixes: model.iter().flat_map(Architecture::own_prefixes).collect(),
            synonyms: Synonyms::of(&catalog.config),
            model,
        };
        index.add(catalog.entries.keys());
        index
    }

    /// Lets adapters name these keys too.
    pub fn with_aliases<'k>(mut self, keys: impl Iterator<Item = &'k str>) -> Self {
        let aliases: BTreeSet<_> = keys.map(Arc::from).collect();
        self.add(aliases.iter());
        Self { aliases, ..self }
    }

    fn add<'k>(&mut self, keys: impl Iterator<Item = &'k Arc<str>> + Clone) {
        self.conversion.index(keys.clone(), &mut self.converted);
        let mut found = HashSet::new();
        let on_disk = keys.map(|key| (Prefix::of(key).0, true));
        let in_memory = self.converted.keys().map(|name| (Prefix::of(name).0, false));
        for (prefix, is_on_disk) in on_disk.chain(in_memory).filter(|it| found.insert(*it)) {
            let bare = (prefix.is_stack, self.bare(prefix));
            let Spellings { in_memory, on_disk } = self.prefixes.entry(bare).or_default();
            if is_on_disk { on_disk } else { in_memory }.push(prefix.text.into());
        }
        for all in self.prefixes.values_mut().flat_map(|it| [&mut it.in_memory, &mut it.on_disk]) {
            all.sort();
            all.dedup();
        }
    }

    /// A prefix without what classes and tools add to it: wrappers such as `model`, and the type's
    /// own prefix, such as `bert`.
    pub fn bare(&self, prefix: Prefix) -> String {
        let names = prefix.text.split('.').filter(|name| !roles::is_wrapper(name));
        let mut names = names.peekable();
        names.next_if(|first| self.own_prefixes.contains(first));
        let mut names: Vec<_> = names.collect();
        self.synonyms.normalize(&mut names, prefix.is_stack);
        names.join(".")
    }

    /// The base's bare prefixes of one sort, each with its spellings.
    pub fn prefixes(&self, is_stack: bool) -> impl Iterator<Item = (&str, &Spellings)> {
        let own = self.prefixes.iter().filter(move |((sort, _), _)| *sort == is_stack);
        own.map(|((_, bare), spellings)| (&**bare, spellings))
    }

    /// The keys that an adapter may name.
    pub fn keys(&self) -> impl Iterator<Item = &Arc<str>> {
        self.catalog.entries.keys().chain(&self.aliases)
    }

    /// A resolver for transformers' paths, if they start at the whole model.
    pub fn resolver(&'a self) -> Resolver<'a> {
        let framework = Framework::Transformers;
        Resolver { index: self, renames: &[], root: Root::default(), framework }
    }
}

/// The part of the base at which an adapter's paths start.
#[derive(Clone, Default)]
pub struct Root {
    /// A bare prefix, such as `thinker`. It is empty for the whole model.
    pub path: String,
    /// Whether the part is a text model whose head may be that of the whole model.
    pub is_headless: bool,
}

/// Finds the tensors that one adapter names.
#[derive(Clone)]
pub struct Resolver<'a> {
    pub index: &'a Index<'a>,
    pub renames: &'a [Rename],
    pub root: Root,
    /// The library whose model the adapter was trained in.
    pub framework: Framework,
}

impl<'a> Resolver<'a> {
    /// What the base loads a parameter from, if it has that parameter.
    pub fn locate(&self, path: &str) -> Result<Option<LoadedFrom>> {
        let path = rename::apply(self.renames, path);
        if (self.root.path.is_empty() || matches!(path, Cow::Owned(_)))
            && let Some(source) = self.exact(&path)
        {
            return Ok(Some(source));
        }
        if let Some(source) = self.find(&path)? {
            return Ok(Some(source));
        }
        // The adapter may be older than the base, or come from another framework.
        let synonyms = self.index.synonyms.modules().iter();
        let others = synonyms.filter_map(|(from, to)| names::replace(&path, from, to));
        let others = self.index.conversion.modern_name(&path).into_iter().chain(others);
        others.map(|other| self.find(&other)).find_map(Result::transpose).transpose()
    }

    /// The key of a parameter that the base stores as one tensor of its own.
    pub fn key(&self, path: &str) -> Result<Option<Arc<str>>> {
        Ok(match self.locate(path)? {
            Some(LoadedFrom::Key(key)) => Some(key),
            Some(LoadedFrom::Joined(_)) | None => None,
        })
    }

    /// The path as the base would spell it, as far as its prefix goes.
    pub fn respell(&self, path: &str) -> String {
        let path = rename::apply(self.renames, path);
        let (prefix, inner) = Prefix::of(&path);
        let [in_memory, on_disk] = self.spellings(prefix);
        on_disk
            .iter()
            .chain(in_memory)
            .next()
            .map_or_else(|| path.to_string(), |prefix| names::join(prefix, inner))
    }

    /// The tensor of exactly this name. transformers' conversion can give one tensor the name that
    /// another has on disk, so which of the two is meant depends on the framework.
    fn exact(&self, name: &str) -> Option<LoadedFrom> {
        let Index { catalog, aliases, converted, .. } = self.index;
        let in_memory = || converted.get(name).cloned();
        let on_disk = || {
            let stored = catalog.entries.get_key_value(name).map(|(key, _)| key);
            stored.or_else(|| aliases.get(name)).cloned().map(LoadedFrom::Key)
        };
        match self.framework {
            Framework::Transformers => in_memory().or_else(on_disk),
            Framework::MlxLm => on_disk().or_else(in_memory),
        }
    }

    fn find(&self, path: &str) -> Result<Option<LoadedFrom>> {
        let (prefix, inner) = Prefix::of(path);
        for prefixes in self.spellings(prefix) {
            let with_inner = |own: &'a String| Some((own, self.exact(&names::join(own, inner))?));
            let mut found = prefixes.iter().filter_map(with_inner);
            let Some((one, source)) = found.next() else { continue };
            if let Some((other, _)) = found.find(|(_, it)| it.first_key() != source.first_key()) {
                let [one, other] = [one, other].map(|to| Rename::new(prefix.text, to));
                bail!(
                    Mismatch,
                    "{path} could be in several places in the base; say which with {one} or {other}"
                );
            }
            return Ok(Some(source));
        }
        if self.root.is_headless && roles::is_head(names::parent(path)) {
            return Self { root: Root::default(), ..*self }.find(path);
        }
        Ok(None)
    }

    /// The base's prefixes that one of the adapter's may stand for: in memory, and on disk.
    fn spellings(&self, prefix: Prefix) -> [&'a [String]; 2] {
        let bare = self.index.bare(prefix);
        let bare =
            if self.root.path.is_empty() { bare } else { names::join(&self.root.path, &bare) };
        let Some(all) = self.index.prefixes.get(&(prefix.is_stack, bare)) else {
            return Default::default();
        };
        // If the base has exactly the adapter's prefix, its other spellings are not considered.
        [&all.in_memory, &all.on_disk].map(|sorted| {
            let same = sorted.binary_search_by(|other| other.as_str().cmp(prefix.text));
            same.map_or(&sorted[..], |at| &sorted[at..=at])
        })
    }
}
