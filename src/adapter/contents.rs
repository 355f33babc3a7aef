//! One adapter as it was saved: its tensors and its config, checked against each other.

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use super::factors::Module;
use super::keys::{self, Group, Whole};
use super::matrix;
use super::scale::Scaling;
use super::settings::{FILE, Hints, Settings};
use super::update::{Change, Presence, Target, Update};
use super::{Dialect, Method, ScaleSource, ends, site};
use crate::error::{Problems, Result, bail, ensure, error};
use crate::format::header::{Metadata, Stored};
use crate::names;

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
    /// Indices of the targets, by their modules' paths without wrappers. Made when first needed.
    pub by_bare_path: OnceLock<HashMap<String, Vec<usize>>>,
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
        let (mut dialects, mut methods, mut targets) =
            (BTreeSet::new(), BTreeSet::new(), Vec::new());
        for (path, tensors, site) in
            site::assign(sorted.groups, &sorted.attentions, &settings, &mut problems)
        {
            let module =
                Module { path: &path, tensors, site, settings: &settings, scaling: &scaling };
            let read = module.read().map_err(|error| error.about(&path));
            if let Some((dialect, method, found)) = problems.keep(read) {
                dialects.insert(dialect);
                methods.insert(method);
                targets.extend(found);
            }
        }
        problems.finish()?;
        ensure!(
            dialects.len() < 2,
            InvalidAdapter,
            "some modules have PEFT's keys and others have mlx-lm's; save the adapter again with one tool"
        );

        let mut warnings = settings.warnings.clone();
        if is_untrained(&targets) {
            warnings.push(
                "every update is zero, so the adapter is untrained or was saved before training"
                    .into(),
            );
        }
        let is_scaled = |method: &Method| ![Method::Ia3, Method::Tokens].contains(method);
        if scaling.source() == ScaleSource::Default && methods.iter().any(is_scaled) {
            warnings.push(format!(
                "neither {FILE} nor the file's header gives alpha, so the scale is 1; if training used another, give the adapter alpha / rank as its scale"
            ));
        }
        let mut unexplained = sorted.whole.keys().filter(|path| !explains(&settings, path));
        if let Some(first) = unexplained.next() {
            let count = 1 + unexplained.count();
            warnings.push(format!("{count} whole tensors that {FILE} does not mention, such as {first}, replace the base's"));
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
            by_bare_path: OnceLock::new(),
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

/// Whether there are updates, and none of them changes anything. Replaced rows cannot show it.
fn is_untrained(targets: &[Target]) -> bool {
    let mut verdicts = targets.iter().filter_map(|target| match &target.change {
        Change::Update(Update::Rows { .. }, _) | Change::Saved { .. } => None,
        Change::Update(update, _) => Some(update.is_untrained()),
        Change::Experts(experts) => Some(experts.b.is_zero()),
    });
    verdicts.next() == Some(true) && verdicts.all(|is_untrained| is_untrained)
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

/// Whether the config says that a whole tensor was trained.
fn is_trained(settings: &Settings, path: &str) -> bool {
    settings.method == Some(Method::Whole)
        || is_in_saved_module(settings, path)
        || (settings.saves_biases && path.contains("bias"))
}

/// Whether there is a known reason for a whole tensor to be in the file.
fn explains(settings: &Settings, path: &str) -> bool {
    let module = names::parent(path);
    is_trained(settings, path)
        || names::is_token_embedding(module)
        || names::is_head(module)
        || names::is_in_classifier(module)
}

fn saved(path: &str, whole: Whole, settings: &Settings) -> Target {
    let module = names::parent(path);
    let is_frozen =
        !is_trained(settings, path) || (whole.is_under_adapter && !path.contains("bias"));
    let is_new_part = is_in_saved_module(settings, path) || names::is_in_classifier(module);
    Target {
        module: module.into(),
        parameter: names::leaf(path).into(),
        change: Change::Saved { tensor: whole.tensor, is_frozen },
        scale: 1.0,
        presence: if is_new_part && !whole.is_under_adapter {
            Presence::Addable
        } else {
            Presence::Required
        },
    }
}
