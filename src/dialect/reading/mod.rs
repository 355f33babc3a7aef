//! What the dialects share in reading an adapter: sorting its keys, its settings and its scales.

pub mod expert_layouts;
pub mod keys;
pub mod per_module;
pub mod scale;
pub mod selection;
pub mod settings;
pub mod whole;

use std::collections::{BTreeMap, BTreeSet};

use crate::common::error::{Problems, Result, ensure, error};
use crate::io::header::Metadata;
use crate::update::kinds::{COPY, Kind, Method};
use crate::update::module::{CONFIG, Module};
use crate::update::target::{Change, Target};
use keys::{Sorted, Whole};
use scale::{ScaleSource, Scaling};
use selection::Selection;
use settings::{Hints, Settings};

/// What an adapter's files say, in terms that are the same for every dialect.
pub struct Parsed {
    pub methods: BTreeSet<Method>,
    pub targets: Vec<Target>,
    pub scale_source: ScaleSource,
    pub selection: Selection,
    pub hints: Hints,
    pub warnings: Vec<String>,
}

/// Collects the targets of an adapter, module by module.
pub struct Reading<'a> {
    settings: &'a Settings,
    scale_source: ScaleSource,
    methods: BTreeSet<Method>,
    is_scaled: bool,
    targets: Vec<Target>,
    pub problems: Problems,
}

impl<'a> Reading<'a> {
    /// Fails at once if the sorted tensors cannot be an adapter's.
    pub fn start(
        sorted: &Sorted,
        metadata: &Metadata,
        settings: &'a Settings,
    ) -> Result<(Self, Scaling<'a>)> {
        let scaling = Scaling::new(settings, metadata)?;
        check_is_adapter(sorted, settings)?;
        let reading = Self {
            settings,
            scale_source: scaling.source(),
            methods: BTreeSet::new(),
            is_scaled: false,
            targets: Vec::with_capacity(sorted.factors.len() + sorted.whole.len()),
            problems: Problems::default(),
        };
        Ok((reading, scaling))
    }

    /// Has `read` turn a module of this kind into targets. It must use every tensor of the module.
    pub fn add(
        &mut self,
        kind: &Kind,
        mut module: Module,
        read: impl FnOnce(&mut Module) -> Result<Vec<Target>>,
    ) {
        let (path, method, stated) = (module.path, kind.method, self.settings.method);
        let checked = || {
            if let Some(stated) = stated.filter(|_| !kind.is_add_on) {
                ensure!(
                    stated == method,
                    InvalidAdapter,
                    "{path} has the tensors of {method} ({}), but {CONFIG} describes {stated}; use the config that was saved with these weights",
                    module.keys()
                );
            }
            let targets = read(&mut module)?;
            ensure!(
                module.tensors.is_empty(),
                InvalidAdapter,
                "{} cannot be part of the {method} of {path}; save the adapter again",
                module.keys()
            );
            Ok(targets)
        };
        let targets = self.problems.keep(checked().map_err(|error| error.about(path)));
        self.targets.extend(targets.into_iter().flatten());
        self.methods.insert(method);
        self.is_scaled |= kind.alpha_field.is_some();
    }

    /// Adds the whole tensors and the warnings. The dialect then moves its selection into the result.
    pub fn finish(self, mut whole: BTreeMap<String, Whole>) -> Result<Parsed> {
        let Self { settings, scale_source, mut methods, is_scaled, mut targets, problems } = self;
        problems.finish()?;
        // PEFT also saves an embedding or a head that a trained copy has taken the place of.
        for copy in targets.iter().filter(|it| matches!(it.change, Change::Saved { .. })) {
            let path = copy.path();
            if whole.get(&path).is_some_and(|saved| saved.is_under_adapter) {
                whole.remove(&path);
            }
        }
        let mut warnings = settings.warnings.clone();
        warnings.extend(untrained(&targets));
        if scale_source == ScaleSource::Default && is_scaled {
            let is_plain = whole.is_empty() && methods.iter().eq([&Method::Lora]);
            warnings.push(missing_alpha(settings, is_plain));
        }
        warnings.extend(zero_scale(&targets));
        let mut unexplained = whole.keys().filter(|path| !whole::is_explained(settings, path));
        if let Some(first) = unexplained.next() {
            let count = 1 + unexplained.count();
            warnings.push(format!("{count} whole tensors that {CONFIG} does not mention, such as {first}, replace the base's"));
        }
        if !whole.is_empty() {
            methods.insert(Method::Whole);
        }
        targets
            .extend(whole.into_iter().map(|(path, saved)| whole::target(&path, saved, settings)));
        let (selection, hints) = (Selection::default(), settings.hints.clone());
        Ok(Parsed { methods, targets, scale_source, selection, hints, warnings })
    }
}

fn check_is_adapter(sorted: &Sorted, settings: &Settings) -> Result<()> {
    let mut problems = Problems::default();
    let tensors = sorted.factors.values().flatten();
    for (_, tensor) in tensors.filter(|(role, tensor)| *role != COPY && !tensor.dtype.is_real()) {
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
        !sorted.factors.is_empty() || has_only_saved_modules,
        InvalidAdapter,
        "the file holds no factors. If it is a whole model, the model and the adapter may be the wrong way round"
    );
    Ok(())
}

/// The warning for an adapter whose files state no alpha. `is_plain` says that it is nothing but LoRA.
fn missing_alpha(settings: &Settings, is_plain: bool) -> String {
    let cause = format!("neither {CONFIG} nor the file's header gives alpha");
    if let Some(alpha) = settings.default_alpha {
        let field = settings.alpha_field;
        return format!(
            "{cause}, so it is {alpha}, as in PEFT; if training used another, add it to the config as {field}"
        );
    }
    // For plain LoRA, the caller's scale can stand in for alpha. For anything else it cannot,
    // because it also scales magnitudes and whole tensors, and alpha does not.
    let remedy = if is_plain {
        "give the adapter alpha / rank as its scale"
    } else {
        "put the config that training saved beside the weights"
    };
    format!("{cause}, so the scale is 1; if training used another, {remedy}")
}

/// The warning for updates whose own scale is 0, if there are any.
fn zero_scale(targets: &[Target]) -> Option<String> {
    let weights = targets.iter().filter(|target| target.parameter != "bias");
    let mut zeroed = weights.filter(|target| target.scale == 0.0);
    let (first, count) = (&zeroed.next()?.module, 1 + zeroed.count());
    Some(format!(
        "the adapter's own scale is 0 for {count} of its modules, such as {first}, so their factors add nothing; if training used another, correct the alpha or the scale in its files"
    ))
}

/// A warning if there are updates, and none of them changes anything.
pub fn untrained(targets: &[Target]) -> Option<String> {
    let mut answers = targets.iter().filter_map(|target| match &target.change {
        Change::Update(update, _) => update.is_untrained(),
        Change::Experts(experts) => Some(experts.b.is_zero()),
        Change::Saved { .. } => None,
    });
    let why = "every update is zero, so the adapter is untrained or was saved before training";
    (answers.next() == Some(true) && answers.all(|is_untrained| is_untrained)).then(|| why.into())
}
