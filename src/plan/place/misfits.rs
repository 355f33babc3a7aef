//! Explains the targets that the base lacks, or has in another shape.
//!
//! A missing name alone does not show that the base is the wrong one, since a trainer may have its
//! own names. It is the wrong one if it has too few layers, or no free tensor of the right shape.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use super::rename::{self, Rename};
use super::resolve::{Prefix, Resolver};
use crate::catalog::Catalog;
use crate::codec::describe;
use crate::common::error::{Error, Result, error, printable};
use crate::common::names;
use crate::family::conversion::LoadedFrom;
use crate::family::{conv1d, experts, mlx_conversion, roles};
use crate::plan::stack::Stack;
use crate::update::target::{Change, Target};

const WRONG_BASE: &str = "use the base that the adapter was trained on";

/// Up to this many misfits are always listed one by one.
const FEW: usize = 4;

/// Each search for the nearest key reads every key of the base, so only this many are made.
const SEARCHES: usize = 32;

/// Longer names are not compared, which takes time in the product of their lengths.
const LONGEST_NAME: usize = 512;

/// Whether a tensor could take a target's change. This is false only if the guard would refuse it.
pub fn has_shape(catalog: &Catalog, target: &Target, key: &str) -> bool {
    let Ok((_, shape)) = describe(catalog, key) else { return true };
    // Outside the layers, the number of tokens or of labels may change.
    let may_resize = || names::split_at_layer(&target.module).is_none();
    match (&target.change, &shape[..]) {
        (Change::Update(update, _), &[rows, cols]) => {
            let [out, input] =
                update.shape().map(|wanted| move |found| wanted.is_none_or(|it| it == found));
            let has_width = || may_resize() && (out(cols) || input(cols)) && is_table(target);
            (out(rows) && input(cols)) || (out(cols) && input(rows)) || has_width()
        }
        (Change::Update(update, _), &[_]) => update.rank().is_none(),
        (Change::Saved { tensor, .. }, _) => {
            let is_turned = || tensor.shape.iter().rev().eq(&shape) && conv1d::is_projection(key);
            tensor.shape == shape
                || (may_resize() && tensor.shape.get(1..) == shape.get(1..))
                || mlx_conversion::is_depthwise(&tensor.shape, &shape)
                || is_turned()
        }
        (Change::Update(..) | Change::Experts(_), _) => true,
    }
}

fn is_table(target: &Target) -> bool {
    roles::is_embedding(&target.module) || roles::is_head(&target.module)
}

/// Whether the base has a target's tensor in a fitting shape, or nothing shows that it does not.
pub fn may_fit(resolver: &Resolver, target: &Target) -> bool {
    let (path, catalog) = (target.path(), resolver.index.catalog);
    match resolver.locate(&path) {
        Ok(Some(LoadedFrom::Key(key))) => has_shape(catalog, target, &key),
        Ok(Some(LoadedFrom::Joined(_))) | Err(_) => true,
        Ok(None) => {
            let key = resolver.respell(&path);
            let layer = names::split_at_layer(&key).map(|(stack, at, _)| format!("{stack}.{at}"));
            if layer.is_some_and(|layer| catalog.names_in(&layer).next().is_some()) {
                experts::is_in_experts(&path) || super::pieces::is_in_fused(resolver, &path)
            } else {
                // A caller's map may hold only some layers.
                !catalog.is_whole
            }
        }
    }
}

/// The targets of one adapter that do not fit the base.
#[derive(Default)]
pub struct Misfits<'a> {
    pub missing: Vec<&'a Target>,
    /// Each with its key.
    pub misshapen: Vec<(&'a Target, Arc<str>)>,
}

/// All that is needed to explain why a target does not fit.
pub struct Context<'a> {
    pub resolver: &'a Resolver<'a>,
    pub stack: Option<&'a Stack>,
    /// Whether the adapter already changes this key under another name.
    pub is_taken: &'a dyn Fn(&str) -> bool,
}

/// A tensor that a missing name may mean, and the renames that say so.
struct Nearest {
    key: Arc<str>,
    renames: Vec<Rename>,
}

/// What the searches found, by the missing path without its numbers.
type Searches = HashMap<String, Option<Vec<Rename>>>;

impl Misfits<'_> {
    /// Settles the targets in a tower, which a GGUF model never has, and returns any warning.
    /// Training on text alone leaves their factors at zero, and then nothing is lost without them.
    pub fn take_towers(&mut self) -> Result<Option<String>> {
        let towers: Vec<_> =
            self.missing.extract_if(.., |target| roles::is_in_tower(&target.module)).collect();
        let is_zero = |target: &Target| matches!(&target.change, Change::Update(update, _) if update.is_product() && update.is_untrained() == Some(true));
        if let Some(trained) = towers.iter().find(|target| !is_zero(target)) {
            return Err(error!(
                Unsupported,
                "the adapter changes {}, but a GGUF model keeps its vision or audio tower in an mmproj file, which lorafuse does not fuse into; fuse into the safetensors model, and convert the result with llama.cpp's convert_hf_to_gguf.py, once with `--mmproj` and once without",
                trained.path()
            )
            .about(&trained.module));
        }
        Ok(towers.first().map(|first| {
            printable(&format!(
                "the adapter's factors for the tower, such as those of {}, are zero and were left out; use the base's mmproj file as it is",
                first.module
            ))
        }))
    }

    /// Whether so many of the adapter's targets do not fit that one sentence says more than a list.
    pub fn are_most(&self, targets: usize) -> bool {
        let count = self.missing.len() + self.misshapen.len();
        count > FEW && 2 * count > targets
    }

    /// An error for each missing target. The guard reports the shapes.
    pub fn each(&self, context: &Context) -> Vec<Error> {
        let mut searches = Searches::new();
        let error = |target: &&Target| {
            let (cause, remedy) = match context.nearest(target, &mut searches) {
                Ok(Nearest { key, renames }) => (
                    format!(". The nearest is {key}"),
                    format!("if that is the same tensor, pass {}", rename::listed(&renames)),
                ),
                Err(explanation) => explanation,
            };
            let path = target.path();
            error!(
                Mismatch,
                "the adapter changes {path}, and there is no such tensor in the base{cause}; {remedy}"
            )
            .about(&target.module)
        };
        self.missing.iter().map(error).collect()
    }

    /// One error for them all.
    pub fn together(&self, context: &Context, targets: usize) -> Error {
        let count = self.missing.len() + self.misshapen.len();
        let share = format!("{count} of the {targets} tensors that the adapter changes");
        let for_another = |target: &Target, example: String| {
            error!(Mismatch, "{share} do not fit this base, so it is for another model: for example, {example}; {WRONG_BASE}")
                .about(&target.module)
        };
        if let Some((target, key)) = self.misshapen.first() {
            let shape = describe(context.resolver.index.catalog, key).map(|(_, shape)| shape);
            let (path, own, shape) = (target.path(), shape_of(target), shape.unwrap_or_default());
            return for_another(
                target,
                format!("{path} is {own}, but the base's {key} is {shape:?}"),
            );
        }
        let (mut searches, mut all, mut first) = (Searches::new(), BTreeSet::new(), None);
        for target in &self.missing {
            match context.nearest(target, &mut searches) {
                Ok(Nearest { key, renames }) => {
                    first.get_or_insert(key);
                    all.extend(renames);
                }
                Err((cause, remedy)) if remedy == WRONG_BASE => {
                    let path = target.path();
                    let example = format!(
                        "it changes {path}, and there is no such tensor in the base{cause}"
                    );
                    return for_another(target, example);
                }
                Err(_) => {}
            }
        }
        let (target, renames) = (self.missing[0], rename::listed(&all));
        let remedy = first.map_or_else(
            || format!("; {}", if_renamed()),
            |key| {
                format!(", and the nearest is {key}; if they are the same tensors, pass {renames}")
            },
        );
        error!(Mismatch, "{share} have names that the base lacks: for example, there is no such tensor as {}{remedy}", target.path())
            .about(&target.module)
    }
}

fn if_renamed() -> String {
    format!("if the base has it under another name, pass {}", Rename::new("FROM", "TO"))
}

fn shape_of(target: &Target) -> String {
    let lengths = match &target.change {
        Change::Update(update, _) => update.shape().to_vec(),
        Change::Experts(experts) => experts.pair(0).shape().map(Some).to_vec(),
        Change::Saved { tensor, .. } => tensor.shape.iter().copied().map(Some).collect(),
    };
    let shown = lengths.iter().map(|length| length.map_or("any".into(), |it| it.to_string()));
    format!("[{}]", shown.collect::<Vec<_>>().join(", "))
}

fn numbers(path: &str) -> impl Iterator<Item = usize> {
    path.split('.').filter_map(names::number)
}

/// The one of these names that is most like `name`: in its last word, and then as a whole.
fn most_like<T: AsRef<str>>(name: &str, others: impl Iterator<Item = T>) -> Option<T> {
    let scored = others.filter(|other| other.as_ref().len() <= LONGEST_NAME).map(|other| {
        let (ours, theirs) = (names::parent(name), names::parent(other.as_ref()));
        let last = strsim::jaro_winkler(names::leaf(ours), names::leaf(theirs));
        ([last, strsim::normalized_levenshtein(ours, theirs)], other)
    });
    scored.reduce(|best, next| if next.0 > best.0 { next } else { best }).map(|(_, other)| other)
}

impl Context<'_> {
    /// The base's key that is nearest to a target's name. If there is none, the error has the
    /// cause, as far as the base shows one, and its remedy.
    fn nearest(
        &self,
        target: &Target,
        searches: &mut Searches,
    ) -> Result<Nearest, (String, String)> {
        let (resolver, path) = (self.resolver, target.path());
        let is_layer =
            |module| matches!(resolver.locate(&names::join(module, "weight")), Ok(Some(_)));
        if target.parameter == "bias" && is_layer(&target.module) {
            let remedy = match target.change {
                Change::Update(..) => {
                    "a lora_bias cannot be fused into a layer that has no bias, so run the adapter unmerged"
                }
                Change::Experts(_) | Change::Saved { .. } => WRONG_BASE,
            };
            return Err((", where that layer has no bias".into(), remedy.into()));
        }
        let expected = resolver.respell(&path);
        if let Some(count) = self.stack.and_then(|stack| stack.count_if_past(&expected)) {
            return Err((format!(", which has {count} layers"), WRONG_BASE.into()));
        }

        let pattern = path.replace(|c: char| c.is_ascii_digit(), "#");
        if path.len() > LONGEST_NAME
            || (searches.len() == SEARCHES && !searches.contains_key(&pattern))
        {
            return Err((String::new(), if_renamed()));
        }
        let place = if expected == path {
            String::new()
        } else {
            format!(", where it would be {expected}")
        };
        let Some(renames) = searches.entry(pattern).or_insert_with(|| self.search(target)) else {
            return Err((format!("{place}, nor another that could be it"), WRONG_BASE.into()));
        };
        match self.after(renames, target).filter(|_| renames.iter().all(Rename::is_plain)) {
            Some(key) => Ok(Nearest { key, renames: renames.clone() }),
            None => Err((place, if_renamed())),
        }
    }

    /// The key that a target would have with these further renames, if it fits there.
    fn after(&self, renames: &[Rename], target: &Target) -> Option<Arc<str>> {
        let renames = [self.resolver.renames, renames].concat();
        let (resolver, path) =
            (Resolver { renames: &renames, ..self.resolver.clone() }, target.path());
        let key = match resolver.locate(&path).ok()? {
            Some(source) => source.first_key()?.clone(),
            None if resolver.index.catalog.is_whole => resolver.respell(&path).into(),
            None => return None,
        };
        (may_fit(&resolver, target) && !(self.is_taken)(&key)).then_some(key)
    }

    /// The renames that lead to the nearest tensor that fits.
    fn search(&self, target: &Target) -> Option<Vec<Rename>> {
        let (index, original) = (self.resolver.index, target.path());
        let path = rename::apply(self.resolver.renames, &original);
        let (prefix, inner) = Prefix::of(&path);

        // Usually only the prefix differs.
        let stacks = index.prefixes(true).flat_map(|(_, spellings)| &spellings.on_disk);
        let expected = self.resolver.respell(&original);
        let fits = |stack: &&String| {
            **stack != Prefix::of(&expected).0.text
                && self.after(&[Rename::new(prefix.text, stack)], target).is_some()
        };
        let paths = stacks.take(SEARCHES).filter(|_| prefix.is_stack).filter(fits);
        let paths = paths.map(|stack| names::join(stack, inner));
        let key = most_like(&path, paths).or_else(|| {
            let is_alike = |key: &&Arc<str>| {
                names::leaf(key) == target.parameter
                    && numbers(key).eq(numbers(&path))
                    && has_shape(index.catalog, target, key)
                    && !(self.is_taken)(key)
            };
            most_like(&path, index.keys().filter(is_alike)).map(|key| key.to_string())
        })?;

        // The names before and after each number get separate renames, which then apply to every
        // layer.
        let stretches = |path: &str| {
            let names: Vec<_> = names::parent(path).split('.').collect();
            let stretches = names.split(|name| names::number(name).is_some());
            stretches.map(|names| names.join(".")).collect::<Vec<_>>()
        };
        let pairs =
            stretches(&path).into_iter().zip(stretches(&key)).filter(|(from, to)| from != to);
        let mut renames: Vec<_> = pairs.map(|(from, to)| Rename::new(&from, &to)).collect();
        // The prefix needs no rename if the rules already match it.
        if renames.len() > 1 && self.after(&renames[1..], target).as_deref() == Some(&key) {
            renames.remove(0);
        }
        Some(renames).filter(|renames| !renames.is_empty())
    }
}
