//! Decides how each changed tensor is saved, within what PEFT can load.
//!
//! PEFT puts factors on linear layers and embeddings, loads a bias in place, and loads anything else
//! as a copy of its whole module. Such a copy needs every tensor of the module, changed or not.

use std::collections::{BTreeMap, BTreeSet};

use super::pairing::Parameter;
use crate::catalog::Catalog;
use crate::common::error::{Problems, Result, ensure, error};
use crate::common::words::listed;
use crate::common::{limits, names};
use crate::family::architecture::Architecture;
use crate::family::rescaled::{self, Rescaled};
use crate::family::{Framework, experts, roles};

#[derive(Default)]
pub struct Choice<'a> {
    /// The matrices to decompose, each under all its names.
    pub factored: Vec<Vec<&'a Parameter<'a>>>,
    pub in_place: Vec<&'a Parameter<'a>>,
    pub copied: Vec<&'a Parameter<'a>>,
    /// The modules that those are in.
    pub modules: BTreeSet<&'a str>,
    pub warnings: Vec<String>,
}

/// A parameter's module, and each module around that.
fn modules_around(name: &str) -> impl Iterator<Item = &str> {
    name.match_indices('.').map(|(dot, _)| &name[..dot])
}

/// `is_changed` has a value for each parameter.
pub fn choose<'a>(
    parameters: &'a [Parameter<'a>],
    is_changed: &[bool],
    tuned: &Catalog,
) -> Result<Choice<'a>> {
    let changed: Vec<_> =
        parameters.iter().zip(is_changed).filter(|it| *it.1).map(|it| it.0).collect();
    ensure!(
        !changed.is_empty(),
        InvalidArgument,
        "the tuned model has the base's weights, so there is nothing to extract; give the model that training saved"
    );
    let mut tied = BTreeMap::<_, Vec<_>>::new();
    parameters.iter().for_each(|it| tied.entry(it.keys()).or_default().push(it));
    let layers = Layers::of(parameters, tuned);
    let takes_factors = |it: &Parameter| layers.take_factors(&tied[&it.keys()]);

    let mut choice = Choice::default();
    let needs_copy = |it: &&&Parameter| !takes_factors(it) && !is_bias(it);
    let mut wanted: Vec<_> =
        changed.iter().filter(needs_copy).map(|it| layers.to_copy(it)).collect();
    let is_copied = |modules: &BTreeSet<&str>, it: &Parameter| {
        modules_around(&it.name).any(|it| modules.contains(it))
    };
    while !wanted.is_empty() {
        choice.modules.extend(wanted.drain(..).filter(|module| !module.is_empty()));
        // PEFT copies every module whose name ends in one that is listed, even with no dot before it.
        let is_listed = |module: &&str| {
            module.char_indices().any(|(at, _)| choice.modules.contains(&module[at..]))
        };
        wanted.extend(parameters.iter().flat_map(|it| modules_around(&it.name)).filter(is_listed));
        // A copy under one name would untie a tensor that has factors under another.
        for group in tied.values().filter(|all| all.iter().any(|it| is_copied(&choice.modules, it)))
        {
            wanted.extend(
                group.iter().filter(|it| !is_copied(&choice.modules, it)).map(|it| it.module()),
            );
        }
        wanted.retain(|module| !module.is_empty() && !choice.modules.contains(module));
    }

    choice.copied = parameters.iter().filter(|it| is_copied(&choice.modules, it)).collect();
    let (mut factored, mut problems) = (BTreeSet::new(), Problems::default());
    for parameter in changed.iter().filter(|it| !is_copied(&choice.modules, it)) {
        if takes_factors(parameter) {
            factored.insert(parameter.keys());
        } else if is_bias(parameter) && !parameter.module().is_empty() {
            choice.in_place.push(parameter);
        } else {
            let name = &parameter.name;
            let error = error!(
                Unsupported,
                "{name} changed, and PEFT cannot hold it, as it is in no module but the model itself; use the tuned model as it is"
            );
            problems.push(error.about(name));
        }
    }
    for key in changed.iter().chain(&choice.copied).filter(|it| it.is_rearranged).map(|it| &it.name)
    {
        let error = error!(
            Unsupported,
            "transformers rearranges {key} as it loads it, so PEFT has no module for it; save both models again, with save_original_format=False, and if they were saved so, use the tuned model as it is"
        );
        problems.push(error.about(key));
    }
    problems.finish()?;

    // PEFT stacks the factors of experts as transformers stacks their weights, so it needs them all.
    let stacked = || parameters.iter().filter(|it| it.is_stacked && takes_factors(it));
    let list = |it: &'a Parameter| experts::list_of(it.module());
    let lists: BTreeSet<_> =
        stacked().filter(|it| factored.contains(&it.keys())).map(list).collect();
    factored.extend(stacked().filter(|it| lists.contains(&list(it))).map(Parameter::keys));

    // PEFT refuses an adapter that has no factors at all, so one layer gets factors of zeros.
    let is_free = |it: &&Parameter| {
        takes_factors(it)
            && !it.is_rearranged
            && !it.is_stacked
            && !is_copied(&choice.modules, it)
            && !roles::is_token_embedding(it.module())
            && tied[&it.keys()].len() == 1
    };
    if factored.is_empty() {
        let spare = parameters.iter().rfind(is_free).ok_or_else(|| {
            error!(Unsupported, "no linear layer is left to take factors, and PEFT needs one; use the tuned model as it is")
        })?;
        factored.insert(spare.keys());
    }
    choice.factored = factored.iter().map(|keys| tied[keys].clone()).collect();

    let large = choice.copied.iter().filter(|it| it.tuned.shape.len() > 2 || takes_factors(it));
    let large: BTreeSet<_> = large
        .filter_map(|it| modules_around(&it.name).find(|it| choice.modules.contains(it)))
        .collect();
    choice.warnings.extend((!large.is_empty()).then(|| format!(
        "PEFT cannot load factors for all that changed in these modules, so they are saved whole, which is exact but larger: {}",
        listed(large)
    )));
    Ok(choice)
}

fn is_bias(parameter: &Parameter) -> bool {
    names::leaf(&parameter.name).contains("bias")
        && parameter.base.is_some_and(|base| base.shape == parameter.tuned.shape)
        && !roles::is_in_classifier(&parameter.name)
}

/// What the names and the config show of the model's layers. No file records their classes.
struct Layers<'a> {
    /// The tables and output layers that transformers knows.
    sized: BTreeSet<String>,
    /// Each `MultiheadAttention`, which uses the weight of its `out_proj` without calling that.
    attentions: BTreeSet<&'a str>,
    rescaled: Rescaled<'a>,
}

impl<'a> Layers<'a> {
    fn of(parameters: &'a [Parameter], tuned: &'a Catalog) -> Self {
        let model = Architecture::of(&tuned.config);
        let attentions = parameters.iter().filter(|it| names::leaf(&it.name) == "in_proj_weight");
        Self {
            sized: model.iter().flat_map(Architecture::sizes).map(|(module, ..)| module).collect(),
            attentions: attentions.map(Parameter::module).collect(),
            rescaled: Rescaled::of(&tuned.config, Framework::Transformers),
        }
    }

    /// Whether factors can stand for the change of a tensor that has these names.
    fn take_factors(&self, group: &[&Parameter]) -> bool {
        let count =
            |has_role: fn(&str) -> bool| group.iter().filter(|it| has_role(it.module())).count();
        let is_pair =
            (group.len(), count(roles::is_token_embedding), count(roles::is_head)) == (2, 1, 1);
        (group.len() == 1 || is_pair) && group.iter().all(|it| self.takes_factors(it))
    }

    fn takes_factors(&self, parameter: &Parameter) -> bool {
        let (Parameter { name, tuned, base, .. }, module) = (parameter, parameter.module());
        let is_matrix =
            matches!(tuned.shape[..], [(1..), 1..=limits::ROW_LENGTH]) && tuned.dtype.is_real();
        let is_layer = || {
            let is_other = roles::may_be_table(module)
                || self.sized.contains(module)
                || roles::is_norm(module)
                || roles::is_router(module);
            roles::is_token_embedding(module) || roles::is_head(module) || !is_other
        };
        let layer = rescaled::Layer {
            module,
            is_update: true,
            is_convolution_2d: &|| false,
            is_quantized: &|| false,
        };
        is_matrix
            && names::leaf(name) == "weight"
            && !module.is_empty()
            && base.is_some_and(|base| base.shape == tuned.shape && base.dtype.is_real())
            && is_layer()
            && !parameter.is_renamed_twice
            && !roles::is_in_classifier(module)
            && !self.attentions.contains(names::parent(module))
            && !self.rescaled.include(layer)
    }

    /// The module to copy for a parameter. For a task, PEFT copies the classifier as a whole.
    fn to_copy<'p>(&self, parameter: &'p Parameter) -> &'p str {
        let mut around = modules_around(&parameter.name);
        let outer = around.find(|it| roles::is_in_classifier(it) || self.attentions.contains(it));
        outer.unwrap_or(parameter.module())
    }
}
