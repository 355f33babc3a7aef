//! One adapter as it was saved: its tensors and its config, checked against each other.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use super::factors::Module;
use super::keys::{self, Group, Whole};
use super::matrix;
use super::scale::Scaling;
use super::settings::{FILE, Hints, Settings};
use super::update::{Change, Presence, Target};
use super::{Dialect, Method, ScaleSource, ends};
use crate::error::{Problems, Result, bail, ensure, error};
use crate::format::header::{Metadata, Stored};
use crate::names;

/// The order in which expert modules declare their parameters, and so in which PEFT nests them.
const DECLARED: [&str; 6] =
    ["gate_up_proj", "gate_up_proj_bias", "gate_proj", "up_proj", "down_proj", "down_proj_bias"];

#[derive(Debug)]
pub struct Contents {
    /// The folder or file that the caller named, if it came from one.
    pub path: Option<PathBuf>,
    /// The folder that holds it, where a tokenizer may lie too.
    pub folder: Option<PathBuf>,
    pub tensors: Vec<Arc<Stored>>,
    pub dialect: Dialect,
    pub methods: BTreeSet<Method>,
    pub targets: Vec<Target>,
    pub scale_source: ScaleSource,
    pub hints: Hints,
    /// Whether the token embedding and the head get the same change, and so can stay tied.
    pub ends_agree: bool,
    pub warnings: Vec<String>,
}

impl Contents {
    pub fn read(
        tensors: Vec<Arc<Stored>>,
        metadata: &Metadata,
        settings: Settings,
    ) -> Result<Self> {
        check_tensors(&tensors)?;
        let sorted = keys::sort(&tensors)?;
        let scaling = Scaling::new(&settings, metadata)?;
        check_is_adapter(&sorted, &settings)?;

        let mut problems = Problems::default();
        let mut warnings = settings.warnings.clone();
        let (mut dialects, mut methods, mut targets) =
            (BTreeSet::new(), BTreeSet::new(), Vec::new());
        let mut modules = BTreeMap::<_, Vec<_>>::new();
        for ((module, depth), group) in sorted.groups {
            modules.entry(module).or_default().push((depth, group));
        }
        for (path, groups) in modules {
            for (parameter, tensors) in problems
                .keep(name_parameters(&path, groups, &settings).map_err(|error| error.about(&path)))
                .into_iter()
                .flatten()
            {
                let module = Module {
                    path: &path,
                    tensors,
                    parameter,
                    settings: &settings,
                    scaling: &scaling,
                };
                if let Some((dialect, method, found)) =
                    problems.keep(module.read().map_err(|error| error.about(&path)))
                {
                    dialects.insert(dialect);
                    methods.insert(method);
                    targets.extend(found);
                }
            }
        }
        problems.finish()?;
        ensure!(
            dialects.len() < 2,
            InvalidAdapter,
            "some modules have PEFT's keys and others have mlx-lm's; save the adapter again with one tool"
        );

        if !targets.is_empty() && targets.iter().all(is_untrained) {
            warnings.push("every low-rank update is zero, so the adapter is untrained or was saved before training".into());
        }
        if scaling.source() == ScaleSource::Default
            && targets.iter().any(|target| target.rank().is_some())
        {
            warnings.push(format!(
                "neither {FILE} nor the file's header gives alpha, so the scale is 1; if training used another, give the adapter alpha / rank as its scale"
            ));
        }
        let unexplained = sorted.whole.keys().filter(|path| !explains(&settings, path));
        if let [first, rest @ ..] = &unexplained.collect::<Vec<_>>()[..] {
            warnings.push(format!("{} whole tensors that {FILE} does not mention, such as {first}, replace the base's", rest.len() + 1));
        }
        if !sorted.whole.is_empty() {
            methods.insert(Method::Whole);
        }
        targets
            .extend(sorted.whole.into_iter().map(|(path, whole)| saved(&path, whole, &settings)));

        Ok(Self {
            path: None,
            folder: None,
            tensors,
            dialect: dialects.first().copied().or(settings.dialect).unwrap_or(Dialect::Peft),
            methods,
            ends_agree: ends::agree(&targets)?,
            targets,
            scale_source: scaling.source(),
            hints: settings.hints.clone(),
            warnings,
        })
    }

    /// How messages refer to the adapter.
    pub fn label(&self) -> String {
        self.path.as_ref().map_or_else(|| "the adapter".into(), |path| path.display().to_string())
    }

    /// Reads every value, to find those that are not finite.
    pub fn check_values(&self, problems: &mut Problems) {
        for tensor in self.tensors.iter().filter(|tensor| tensor.dtype.is_real()) {
            problems.keep(matrix::pieces(tensor).try_for_each(|piece| piece.map(drop)));
        }
    }
}

const UNGATHERED: &str = "the shards of a DeepSpeed ZeRO-3 or FSDP run were probably never gathered; save again with gathering on (stage3_gather_16bit_weights_on_model_save)";

fn check_tensors(tensors: &[Arc<Stored>]) -> Result<()> {
    ensure!(
        !tensors.is_empty(),
        InvalidAdapter,
        "the file is empty of tensors. If it came from distributed training, {UNGATHERED}"
    );
    if let [first, rest @ ..] =
        &tensors.iter().filter(|tensor| tensor.count() == 0).collect::<Vec<_>>()[..]
    {
        bail!(
            InvalidAdapter,
            "{} tensors have size zero, such as {}: {UNGATHERED}",
            rest.len() + 1,
            first.name
        );
    }
    Ok(())
}

fn check_is_adapter(sorted: &keys::Sorted, settings: &Settings) -> Result<()> {
    let mut problems = Problems::default();
    for tensor in
        sorted.groups.values().flat_map(Group::values).filter(|tensor| !tensor.dtype.is_real())
    {
        let (key, dtype) = (&tensor.name, tensor.dtype);
        problems.push(
            error!(
                Unsupported,
                "{key} is {dtype}, and factors must be F32, F16 or BF16; convert them"
            )
            .about(key),
        );
    }
    problems.finish()?;
    let has_only_saved_modules = !sorted.whole.is_empty()
        && (settings.method == Some(Method::Whole) || !settings.modules_to_save.is_empty());
    ensure!(
        !sorted.groups.is_empty() || has_only_saved_modules,
        InvalidAdapter,
        "the file holds no factors. If it is a whole model, the model and the adapter may be the wrong way round"
    );
    Ok(())
}

/// Says which parameter each of a module's nested groups of factors is for, if not simply its weight.
fn name_parameters(
    module: &str,
    groups: Vec<(usize, Group)>,
    settings: &Settings,
) -> Result<Vec<(Option<String>, Group)>> {
    let is_layer =
        settings.selection.targets.as_ref().map_or(Ok(false), |targets| targets.matches(module))?;
    let is_own =
        |entry: &&String| names::ends_with(&names::join(module, names::leaf(entry)), entry);
    let mut parameters: Vec<_> =
        settings.target_parameters.iter().filter(is_own).map(|entry| names::leaf(entry)).collect();
    // An entry with no module in it matches everywhere, but only experts have the declared names.
    parameters.retain(|parameter| {
        DECLARED.contains(parameter) == module.contains("experts")
            || settings
                .target_parameters
                .iter()
                .any(|entry| entry.contains('.') && names::leaf(entry) == *parameter)
    });
    parameters.sort_by_key(|parameter| {
        (DECLARED.iter().position(|known| known == parameter), *parameter)
    });
    parameters.dedup();
    if is_layer {
        parameters.clear();
    }

    let is_nested_in_order = groups.iter().enumerate().all(|(at, (depth, _))| at == *depth);
    let is_order_known =
        parameters.len() < 2 || parameters.iter().all(|parameter| DECLARED.contains(parameter));
    ensure!(
        is_nested_in_order && is_order_known && groups.len() == parameters.len().max(1),
        InvalidAdapter,
        "cannot tell which parameters the {} sets of factors of {module} are for, with target_parameters giving {parameters:?}; merge it with PEFT",
        groups.len()
    );
    // The last parameter is wrapped last, so it has no `base_layer` in its keys.
    Ok(groups.into_iter().map(|(_, group)| (parameters.pop().map(String::from), group)).collect())
}

fn is_untrained(target: &Target) -> bool {
    match &target.change {
        Change::Update(update, _) => update.is_untrained(),
        Change::Experts(experts) => experts.b.is_zero(),
        Change::Saved { .. } => false,
    }
}

fn is_in_saved_module(settings: &Settings, path: &str) -> bool {
    // PEFT matches these as plain endings of a module's path, with no dot needed.
    let mut modules = std::iter::successors(Some(names::parent(path)), |module| {
        (!module.is_empty()).then(|| names::parent(module))
    });
    modules.any(|module| {
        settings.modules_to_save.iter().any(|ending| module.ends_with(ending.as_str()))
    })
}

/// Whether the config gives a reason for a whole tensor to be in the file.
fn explains(settings: &Settings, path: &str) -> bool {
    let module = names::parent(path);
    settings.method == Some(Method::Whole)
        || is_in_saved_module(settings, path)
        || (settings.saves_biases && path.contains("bias"))
        || names::is_token_embedding(module)
        || names::is_head(module)
        || names::is_in_classifier(module)
}

fn saved(path: &str, whole: Whole, settings: &Settings) -> Target {
    let module = names::parent(path);
    let is_trained = settings.method == Some(Method::Whole) || is_in_saved_module(settings, path);
    let is_new_part = is_in_saved_module(settings, path) || names::is_in_classifier(module);
    Target {
        module: module.into(),
        parameter: names::leaf(path).into(),
        change: Change::Saved {
            tensor: whole.tensor,
            is_frozen: whole.is_under_adapter || !is_trained,
        },
        scale: 1.0,
        presence: if is_new_part && !whole.is_under_adapter {
            Presence::Addable
        } else {
            Presence::Required
        },
    }
}
