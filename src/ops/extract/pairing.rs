//! Gives each tensor of the tuned model its name in transformers, and finds it in the base.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use crate::catalog::{Catalog, Form};
use crate::codec::quantized_weights;
use crate::common::error::{Problems, Result, bail, ensure, error};
use crate::common::names;
use crate::common::words::listed;
use crate::container::Checkpoint;
use crate::family::conversion::LoadedFrom;
use crate::family::mlx_conversion::{self, Changed};
use crate::family::{experts, gguf, roles};
use crate::io::header::Stored;
use crate::plan::place::form::form_of;
use crate::plan::place::resolve::Index;
use crate::plan::tying::Ties;

/// One name of a tensor in the tuned model. A tied tensor has several.
pub struct Parameter<'a> {
    /// In memory, which is what PEFT goes by.
    pub name: String,
    pub tuned: &'a Stored,
    pub base: Option<&'a Stored>,
    /// Whether transformers cuts, joins or reorders it as it loads it, so that `name` is only its key.
    pub is_rearranged: bool,
    /// Whether transformers' renames would change that name again. PEFT runs them over all factors.
    pub is_renamed_twice: bool,
    /// Whether it is one expert's, and transformers stacks it with those of the others.
    pub is_stacked: bool,
}

impl Parameter<'_> {
    pub fn module(&self) -> &str {
        names::parent(&self.name)
    }

    /// The keys of both tensors. They are equal for the names of one tensor that stayed tied.
    pub fn keys(&self) -> (&str, Option<&str>) {
        (&self.tuned.name, self.base.map(|base| &*base.name))
    }
}

/// A model's names, with those of its tied tensors.
struct Named<'a> {
    checkpoint: &'a Checkpoint,
    index: Index<'a>,
    /// For each key that is not stored, the one that it is tied to.
    leaders: BTreeMap<String, String>,
    ties: Ties,
}

impl<'a> Named<'a> {
    fn of(checkpoint: &'a Checkpoint) -> Result<Self> {
        let (catalog, path) = (checkpoint.catalog(), checkpoint.path().display());
        ensure!(
            gguf::stated(&catalog.config).is_none(),
            Unsupported,
            "{path} is a GGUF model, which does not show what PEFT calls its modules; give the model that it was converted from"
        );
        catalog.config.fields()?;
        catalog.names().try_for_each(|key| catalog.describe(key).map(drop))?;
        if let Some(key) = quantized_weights(catalog)?.into_keys().next() {
            bail!(
                Unsupported,
                "{path} is quantized, as {key} shows, and its rounding would pass for training; give the model as it was before it was quantized"
            );
        }
        let index = Index::new(catalog);
        let ties = Ties::indexed(&index);
        let index = index.with_aliases(ties.aliases(catalog));
        let unstored = ties.followers().filter(|(key, _)| !catalog.has(key));
        let leaders = unstored.map(|(key, leader)| (key.into(), leader.into())).collect();
        Ok(Self { checkpoint, index, leaders, ties })
    }

    fn tensor(&self, key: &str) -> Result<&'a Stored> {
        self.checkpoint.tensor(self.leaders.get(key).map_or(key, |leader| leader))
    }

    /// The keys of the parameters that the model has once it is loaded.
    fn keys(&self) -> impl Iterator<Item = &Arc<str>> {
        let catalog = self.index.catalog;
        // A class with no head can still be given an adapter for one, so its ties name that too.
        let head = self.ties.embeddings.as_ref().filter(|_| !self.ties.is_head_tied());
        let head = head.map(|pair| &*pair.head).filter(|head| !catalog.has(head));
        self.index.keys().filter(move |key| {
            let is_of_head = head.is_some_and(|head| names::parent(head) == names::parent(key));
            !is_of_head && !roles::is_computed_buffer(key, catalog.shape(key).unwrap_or_default())
        })
    }

    /// Each key with its name in memory, unless it is rearranged.
    fn names(&self) -> Vec<(&Arc<str>, Option<String>)> {
        let (mut sources, mut converted) = (HashMap::new(), HashMap::new());
        let conversion = &self.index.conversion;
        conversion.index(self.keys().filter(|key| !conversion.keeps(key)), &mut sources);
        for (name, source) in &sources {
            match source {
                LoadedFrom::Key(key) => _ = converted.insert(key, Some(name.clone())),
                LoadedFrom::Joined(joined) => {
                    converted.extend(joined.inputs.iter().flatten().map(|key| (key, None)));
                }
            }
        }
        let name = |key: &Arc<str>| converted.get(key).cloned().unwrap_or(Some(key.to_string()));
        let mut all: Vec<_> = self.keys().map(|key| (key, name(key))).collect();

        // A checkpoint may lack the prefix that its class gives the body, as GPT-2's does.
        let Some(class) = self.index.model.as_ref().map(|model| model.whole().class) else {
            return all;
        };
        let has_prefix =
            all.iter().flat_map(|it| &it.1).any(|it| names::is_within(it, class.prefix()));
        if class.parts.contains_key(class.prefix()) && !has_prefix {
            let is_in_body =
                |name: &&mut String| !class.head.iter().any(|it| names::is_within(name, it));
            for name in all.iter_mut().flat_map(|it| &mut it.1).filter(is_in_body) {
                *name = names::join(class.prefix(), name);
            }
        }
        all
    }
}

/// The tuned model's parameters, sorted by name, and a warning if it lacks some of the base's.
pub fn pair<'a>(
    base: &'a Checkpoint,
    tuned: &'a Checkpoint,
) -> Result<(Vec<Parameter<'a>>, Option<String>)> {
    let (old, new) = (Named::of(base)?, Named::of(tuned)?);
    check_forms([base, tuned])?;
    let (resolver, mut parameters) = (old.index.resolver(), Vec::new());
    let has_stacks = new.index.conversion.expert_stacks().next().is_some();
    for (key, name) in new.names() {
        let in_base = match &name {
            Some(name) => resolver.key(name)?,
            None => base.catalog().has(key).then(|| key.clone()),
        };
        parameters.push(Parameter {
            is_rearranged: name.is_none(),
            is_renamed_twice: name.as_ref().is_some_and(|name| {
                new.index.conversion.modern_name(name).is_some_and(|it| it != *name)
            }),
            is_stacked: has_stacks && experts::list_of(names::parent(key)).is_some(),
            name: name.unwrap_or_else(|| key.to_string()),
            tuned: new.tensor(key)?,
            base: in_base.map(|key| old.tensor(&key)).transpose()?,
        });
    }
    parameters.sort_by(|one, other| one.name.cmp(&other.name));

    let used: BTreeSet<_> = parameters.iter().filter_map(|it| it.keys().1).collect();
    let lacking =
        old.keys().map(|key| &**key).filter(|key| base.catalog().has(key) && !used.contains(key));
    // Some tools store a tied tensor under each of its names, and others once.
    let is_copy =
        |key: &str| old.ties.followers().any(|(own, leader)| own == key && used.contains(leader));
    let lacking: Vec<_> = lacking.filter(|key| !is_copy(key)).collect();
    check_fit(&parameters, &lacking, base.catalog())?;
    let warning = (!lacking.is_empty()).then(|| {
        format!("the tuned model lacks {}, and an adapter cannot remove a tensor; a fusion keeps the base's", listed(&lacking))
    });
    Ok((parameters, warning))
}

/// Refuses a model that mlx-lm saved, if converting it changes any tensor. That would pass for training.
fn check_forms(models: [&Checkpoint; 2]) -> Result<()> {
    for model in models.into_iter().filter(|it| form_of(it.catalog()) == Some(Form::Mlx)) {
        let catalog = model.catalog();
        for key in catalog.names() {
            let shape = catalog.shape(key).unwrap_or_default();
            let tensor = Changed {
                key,
                shape,
                is_whole: true,
                is_as_stored: true,
                is_flattened: true,
                is_by_expert: false,
            };
            if let Some(step) = mlx_conversion::difference(&catalog.config, tensor) {
                bail!(
                    Unsupported,
                    "{} was converted to MLX, which {}, as in {key}; give both models as transformers saves them",
                    model.path().display(),
                    step.action
                );
            }
        }
    }
    Ok(())
}

/// Refuses a tuned model whose layers are not the base's. Outside them it may add, drop and resize.
fn check_fit(parameters: &[Parameter], lacking: &[&str], base: &Catalog) -> Result<()> {
    const REMEDY: &str = "give the base that it was trained from";
    let new: Vec<_> = parameters.iter().filter(|it| it.base.is_none()).collect();
    ensure!(
        2 * new.len() < parameters.len(),
        Mismatch,
        "{} of the tuned model's {} tensors are not in the base ({}); {REMEDY}",
        new.len(),
        parameters.len(),
        listed(new.iter().map(|it| &it.tuned.name))
    );
    let stack = |key| names::split_at_layer(key).map(|(stack, ..)| stack);
    let shared = || parameters.iter().filter_map(|it| Some((it, it.base?)));
    let new_stacks: BTreeSet<_> = shared().filter_map(|(it, _)| stack(&it.name)).collect();
    let old_stacks: BTreeSet<_> = shared().filter_map(|(_, base)| stack(&base.name)).collect();

    let mut problems = Problems::default();
    let mut refuse =
        |key: &str, why: String| problems.push(error!(Mismatch, "{why}; {REMEDY}").about(key));
    for Parameter { name, tuned, base, .. } in parameters {
        let (key, shape) = (&tuned.name, &tuned.shape);
        match base {
            _ if !stack(name).is_some_and(|it| new_stacks.contains(it)) => {}
            None => refuse(key, format!("the tuned model has {key}, and the base's layers do not")),
            Some(old) if old.shape != *shape => {
                refuse(
                    key,
                    format!(
                        "{key} is {shape:?} in the tuned model and {:?} in the base",
                        old.shape
                    ),
                );
            }
            Some(_) => {}
        }
    }
    // A base may hold layers past its last, which predict further tokens and which loaders drop.
    let layers = base.config.layer_count().unwrap_or(usize::MAX);
    for key in lacking.iter().filter(|key| names::leaf(key) == "weight") {
        let place = names::split_at_layer(key);
        if place.is_some_and(|(stack, layer, _)| old_stacks.contains(stack) && layer < layers) {
            refuse(key, format!("the base has {key}, and the tuned model's layers do not"));
        }
    }
    problems.finish()
}
