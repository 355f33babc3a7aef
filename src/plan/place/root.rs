//! Finds the part of the base that an adapter was trained on.
//!
//! An adapter's paths start at the class that it was trained through. If that was a speech model's
//! talker, its `model.layers` is the base's `talker.model.layers`. Every stack of layers that ends in
//! the adapter's is a candidate, and the adapter is fused only if the evidence leaves one.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use super::misfits;
use super::rename::{self, Rename};
use super::resolve::{Index, Prefix, Resolver, Root};
use crate::adapter::contents::Contents;
use crate::common::error::{Error, Result, ensure, error};
use crate::common::names;
use crate::family::architecture::Submodel;
use crate::family::roles;
use crate::update::target::{Presence, Target};

/// An error offers renames for at most this many candidates.
const CHOICES: usize = 16;

/// The resolver for one adapter's paths.
pub fn resolver<'a>(
    index: &'a Index<'a>,
    renames: &'a [Rename],
    adapter: &Contents,
) -> Result<Resolver<'a>> {
    let framework = adapter.dialect.conventions().framework;
    let whole = Resolver { renames, framework, ..index.resolver() };
    let required = || adapter.targets.iter().filter(|it| it.presence == Presence::Required);
    let in_layer = required().find(|target| names::split_at_layer(&target.module).is_some());
    let Some(first) = in_layer.or_else(|| required().next()) else { return Ok(whole) };

    let mut candidates = candidates(&whole, &first.path());
    if let Some(class) = adapter.hints.class.as_deref() {
        // The strongest evidence comes first: the class of a part, then that of the whole
        // checkpoint, any class of a part's type, and last the class's mere name.
        narrow(&mut candidates, |it| is_class_of(index, &it.root, |part| part.class_name == class));
        narrow(&mut candidates, |it| {
            index.catalog.config.names_class(class) && it.root.path.is_empty()
        });
        let has_class = |part: &Submodel| part.model_type.classes.contains_key(class);
        narrow(&mut candidates, |it| is_class_of(index, &it.root, has_class));
        narrow(&mut candidates, |it| is_named_after(class, &it.root));
    }
    let fits = |it: &Resolver| required().all(|target| misfits::may_fit(it, target));
    if candidates.len() > 1 && !narrow(&mut candidates, fits) {
        // None fits. Placing then says what is wrong with the outermost, which is the likeliest.
        candidates.truncate(1);
    }
    if candidates.len() > 1 {
        return Err(ambiguity(&candidates, adapter, first));
    }
    let resolver = candidates.pop().unwrap_or(whole);
    check_stacks_stay_apart(&resolver, adapter)?;
    Ok(resolver)
}

/// Keeps the candidates that pass a test, unless none does. Returns whether any did.
fn narrow<T>(candidates: &mut Vec<T>, test: impl Fn(&T) -> bool) -> bool {
    let (passed, failed): (Vec<_>, _) = std::mem::take(candidates).into_iter().partition(test);
    let has_any = !passed.is_empty();
    *candidates = if has_any { passed } else { failed };
    has_any
}

/// A resolver for each part of the base that the path could start at, outermost first. A part
/// counts if it has a prefix that ends with the path's prefix.
fn candidates<'a>(whole: &Resolver<'a>, path: &str) -> Vec<Resolver<'a>> {
    let (index, renamed) = (whole.index, rename::apply(whole.renames, path));
    let (prefix, _) = Prefix::of(&renamed);
    let bare = index.bare(prefix);
    let is_in_whole = index.prefixes(prefix.is_stack).any(|(other, _)| other == bare)
        || !matches!(whole.locate(path), Ok(None));
    // If the caller renames the prefix to one that the base has, that settles which part is meant.
    let is_renamed = matches!(rename::apply(whole.renames, Prefix::of(path).0.text), Cow::Owned(_));
    if bare.is_empty() || (is_in_whole && is_renamed) {
        return vec![whole.clone()];
    }

    // A path that starts with a wrapper comes from a class that has a head around a text model.
    let is_wrapped = prefix.text.split('.').next().is_some_and(roles::is_wrapper);
    let mut roots = Vec::from_iter(is_in_whole.then(Root::default));
    for (other, spellings) in index.prefixes(prefix.is_stack) {
        let Some(path) = other.strip_suffix(&bare).and_then(|it| it.strip_suffix('.')) else {
            continue;
        };
        let mut spellings = spellings.in_memory.iter().chain(&spellings.on_disk);
        let may_be_text = !roles::is_in_tower(path) && !roles::is_extra_predictor(path);
        if spellings.any(|spelling| names::ends_with(spelling, prefix.text)) {
            roots.push(Root { path: path.into(), is_headless: false });
        } else if !is_in_whole && (may_be_text || !is_wrapped) {
            // The wrappers differ too, as when `model.layers` is Idefics' `model.text_model.layers`.
            roots.push(Root { path: path.into(), is_headless: is_wrapped });
        }
    }
    roots.sort_by_key(|root| root.path.matches('.').count() + usize::from(!root.path.is_empty()));

    // One part can have two paths, of which one is in memory and the other on disk.
    let mut keys = BTreeSet::new();
    let is_new = |resolver: &Resolver| {
        let source = resolver.locate(path).ok().flatten();
        source.is_none_or(|source| keys.insert(source.first_key().cloned()))
    };
    roots.into_iter().map(|root| Resolver { root, ..whole.clone() }).filter(is_new).collect()
}

/// Whether transformers has a model at this root that passes the test.
fn is_class_of(index: &Index, root: &Root, test: impl Fn(&Submodel) -> bool) -> bool {
    let mut parts = index.model.iter().flat_map(|model| &model.parts);
    parts.any(|part| {
        test(part) && index.bare(Prefix { text: &part.path, is_stack: false }) == root.path
    })
}

/// Whether a class is named after a part, as `SpeechCodePredictorModelForCausalLM` is after
/// `talker.code_predictor`.
fn is_named_after(class: &str, root: &Root) -> bool {
    let stem = |name: &str| {
        name.to_ascii_lowercase().replace('_', "").trim_end_matches("model").to_owned()
    };
    let part = stem(names::leaf(&root.path));
    !part.is_empty() && stem(class.rsplit_once("For").map_or(class, |it| it.0)).ends_with(&part)
}

/// The adapter's prefixes as the caller renamed them, each with one path that has it.
fn prefixes(resolver: &Resolver, adapter: &Contents) -> BTreeMap<String, String> {
    let (mut found, mut last) = (BTreeMap::new(), None);
    for target in &adapter.targets {
        let stack = names::split_at_layer(&target.module).map(|(stack, ..)| stack);
        if stack.is_none() || stack != std::mem::replace(&mut last, stack) {
            let path = target.path();
            let prefix = Prefix::of(&rename::apply(resolver.renames, &path)).0.text.into();
            found.entry(prefix).or_insert(path);
        }
    }
    found
}

fn ambiguity(candidates: &[Resolver], adapter: &Contents, first: &Target) -> Error {
    let prefix_in_base =
        |it: &Resolver, path: &str| Prefix::of(&it.respell(path)).0.text.to_owned();
    let choices = candidates.iter().take(CHOICES).map(|resolver| {
        let prefixes = prefixes(resolver, adapter).into_iter();
        let renames: Vec<_> = prefixes
            .map(|(from, path)| Rename::new(&from, &prefix_in_base(resolver, &path)))
            .collect();
        let part = prefix_in_base(resolver, &first.path());
        format!("{} for {part}", rename::listed(renames.iter().filter(|it| it.is_plain())))
    });
    let path = first.path();
    error!(
        Mismatch,
        "the adapter's {} fits {} parts of the base, and nothing shows which one it was trained on; pass {}",
        Prefix::of(&path).0.text,
        candidates.len(),
        choices.collect::<Vec<_>>().join(", or ")
    )
    .about(&first.module)
}

/// Two of an adapter's stacks of layers must not turn out to be one in the base.
fn check_stacks_stay_apart(resolver: &Resolver, adapter: &Contents) -> Result<()> {
    let mut seen = BTreeMap::new();
    for (ours, path) in prefixes(resolver, adapter) {
        let respelled = resolver.respell(&path);
        let (theirs @ Prefix { is_stack: true, .. }, _) = Prefix::of(&respelled) else { continue };
        let other = seen.entry(theirs.text.to_owned()).or_insert_with(|| ours.clone());
        ensure!(
            *other == ours,
            Mismatch,
            "the adapter's {other} and {ours} would both be the base's {}; use the base that it was trained on",
            theirs.text
        );
    }
    Ok(())
}
