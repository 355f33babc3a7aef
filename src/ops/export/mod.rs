//! Writing a fused checkpoint: streamed, and published whole or not at all.

mod side;

use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use crate::catalog::config;
use crate::common::error::{IoContext, Result, ensure, zeros};
use crate::container::Checkpoint;
use crate::container::clones::Clones;
use crate::container::output::{Content, Fused, Output, Weight};
use crate::container::shared::{Shared, Untouched};
use crate::container::writer::{self, Writer};
use crate::exec::{self, Control, Observer, Origin, Progress, Sink, retention, tied};
use crate::io::staging::{Destination, Rule, Staging, disk};
use crate::mlx::kernel::Sums;
use crate::plan::Plan;
use crate::plan::report::Report;
use crate::plan::step::{Source, Step};

/// How a result is written.
#[derive(Clone, Default)]
#[must_use]
pub struct ExportOptions {
    pub(crate) overwrite: bool,
    progress: Option<Arc<Observer>>,
    cancel: Option<Arc<AtomicBool>>,
}

impl ExportOptions {
    /// Nothing is replaced, and nothing is reported until the end.
    pub fn new() -> Self {
        Self::default()
    }

    /// Lets the result replace a folder that is empty, or that opens as a checkpoint and has only
    /// files that are part of one or are in the result too. A GGUF file may replace another model's
    /// GGUF file. An input is never replaced.
    pub fn overwrite(mut self, overwrite: bool) -> Self {
        self.overwrite = overwrite;
        self
    }

    /// Calls `progress` as the writing goes on, from one worker at a time.
    pub fn progress(mut self, progress: impl Fn(&Progress) + Send + Sync + 'static) -> Self {
        self.progress = Some(Arc::new(progress));
        self
    }

    /// Stops soon after `flag` is set, removes what was written, and returns an error of the kind
    /// [`Cancelled`](crate::ErrorKind::Cancelled). A signal handler may set it.
    pub fn cancel_on(mut self, flag: Arc<AtomicBool>) -> Self {
        self.cancel = Some(flag);
        self
    }

    pub(crate) fn proceed(&self) -> Result<()> {
        let is_cancelled = self.cancel.as_ref().is_some_and(|flag| flag.load(Ordering::Relaxed));
        ensure!(!is_cancelled, Cancelled, "interrupted; nothing was written");
        Ok(())
    }
}

impl fmt::Debug for ExportOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ExportOptions").field("overwrite", &self.overwrite).finish_non_exhaustive()
    }
}

pub fn export(
    plan: &Plan,
    checkpoint: &Checkpoint,
    folder: &Path,
    options: &ExportOptions,
) -> Result<Report> {
    let record = super::record::text(plan, checkpoint)?;
    let export = Export::new(plan, checkpoint, folder, options, record.as_deref())?;
    let (staging, shared) = export.stage(&|| Ok(()))?;
    let sums = export.write(staging.folder(), &shared, (0, 1), &|| Ok(()))?;
    let mut report = export.report(&sums)?;
    report.warnings.extend(export.publish(staging)?.finish());
    Ok(report)
}

pub fn write_side_files(plan: &Plan, checkpoint: &Checkpoint, folder: &Path) -> Result<()> {
    plan.check_base(checkpoint.catalog())?;
    let mut side = side::files(plan, checkpoint)?;
    // A pipeline's config stands for its index, which is among the files already.
    let text =
        plan.config.text().filter(|_| !side.files.contains_key(Path::new(config::PIPELINE_FILE)));
    side.files.extend(text.map(|it| (config::FILE.into(), Content::Text(it.into()))));
    side.write(folder)
}

/// An export whose every file has been decided, in the phases that several processes can share.
pub(crate) struct Export<'a> {
    plan: &'a Plan,
    checkpoint: &'a Checkpoint,
    options: &'a ExportOptions,
    destination: Destination,
    output: Output,
    /// In the order that they are written.
    steps: Vec<&'a Step>,
    /// Only the process that stages the folder knows these. Any other writes all of its share.
    clones: OnceLock<Clones>,
}

impl<'a> Export<'a> {
    pub fn new(
        plan: &'a Plan,
        checkpoint: &'a Checkpoint,
        folder: &Path,
        options: &'a ExportOptions,
        record: Option<&str>,
    ) -> Result<Self> {
        plan.check_base(checkpoint.catalog())?;
        tied::check(plan, checkpoint)?;
        ensure!(
            !plan.steps.is_empty(),
            InvalidArgument,
            "the stage has no tensors, so there is nothing to write"
        );
        let side = side::files(plan, checkpoint)?;
        let taken = side.from_adapter.values().cloned();
        let side_inputs: Vec<_> = side.sources().map(Path::to_owned).chain(taken).collect();
        let is_as_in_base =
            |step: &Step| matches!(&step.source, Source::Base(name) if *name == step.name);
        let changed = plan.steps.iter().filter(|step| !step.changes_nothing());
        let output = checkpoint.lay_out(Fused {
            destination: folder,
            weights: plan
                .steps
                .iter()
                .map(|it| Weight { name: &it.name, storage: it.to, shape: &it.shape })
                .collect(),
            keeps_parameter_count: !plan.is_stage() && plan.steps.iter().all(is_as_in_base),
            config: Some(&plan.config).filter(|config| **config != plan.base.config),
            changed: changed.map(|step| &*step.name).collect(),
            record,
            side,
        })?;
        let mut steps: Vec<_> = plan.steps.iter().collect();
        let place = |name: &str| output.places.get(name).copied();
        steps.sort_by_cached_key(|step| {
            place(&step.name).or_else(|| place(&step.outputs()[0].name))
        });

        let rule = Rule { kind: output.kind, files: output.files(), overwrite: options.overwrite };
        let destination = Destination::new(folder, rule)?;
        let base = checkpoint.path().canonicalize().or_cannot("open", checkpoint.path())?;
        destination.check_spares(&base)?;
        ensure!(
            !destination.path().starts_with(&base),
            Destination,
            "the output {} is inside the model's folder; choose another output",
            folder.display()
        );
        let adapters = plan.members.iter().filter_map(|member| member.contents.tensors.first());
        let mut inputs = (checkpoint.inputs.iter().map(PathBuf::as_path))
            .chain(adapters.map(|tensor| tensor.input.path()))
            .chain(side_inputs.iter().map(PathBuf::as_path));
        inputs.try_for_each(|input| destination.check_spares(input))?;
        destination.check_is_free()?;
        Ok(Self { plan, checkpoint, options, destination, output, steps, clones: OnceLock::new() })
    }

    /// Makes the folder with every file, and of the tensors' bytes those that it shares with the base.
    pub fn stage(&self, proceed: &dyn Fn() -> Result<()>) -> Result<(Staging<'_>, Shared)> {
        let proceed = || self.options.proceed().and_then(|()| proceed());
        let staging = Staging::begin(&self.destination)?;
        writer::create_folders(staging.folder(), &self.output)?;
        if let Some(cloner) = disk::CLONER {
            let clones = Clones::make(self.checkpoint, &self.output, staging.folder(), cloner)?;
            self.clones.get_or_init(|| clones);
        }
        writer::create_files(staging.folder(), &self.output, self.clones.get())?;
        let shared = Shared::make(self.untouched(), &self.output, staging.folder(), &proceed)?;
        staging.check_room(self.output.bytes() - shared.bytes())?;
        self.output.side.write(staging.folder())?;
        let writer = Writer::new(staging.folder(), &self.output, self.clones.get(), &shared);
        writer.begin_files()?;
        writer.flush(&proceed)?;
        Ok((staging, shared))
    }

    /// The tensors that are copied from the base. One that cannot be read is the executor's to report.
    fn untouched(&self) -> impl Iterator<Item = Untouched<'_>> {
        let copied = self.steps.iter().filter(|step| step.is_copy());
        copied.flat_map(|step| step.inputs().into_iter().zip(step.outputs())).filter_map(
            |(from, to)| {
                let stored = self.checkpoint.tensor(&from.name).ok()?;
                Some(Untouched { place: self.output.places[&to.name], stored })
            },
        )
    }

    /// The folder that another process has staged under this name.
    pub fn staged_folder(&self, name: &str) -> Option<PathBuf> {
        Staging::find(&self.destination, name)
    }

    /// Writes and flushes one of so many equal shares of the tensors, asking `proceed` as it goes.
    pub fn write(
        &self,
        folder: &Path,
        shared: &Shared,
        share: (usize, usize),
        proceed: &(dyn Fn() -> Result<()> + Sync),
    ) -> Result<Vec<Sums>> {
        let writer = Writer::new(folder, &self.output, self.clones.get(), shared);
        let proceed = || self.options.proceed().and_then(|()| proceed());
        let control =
            Control { progress: self.options.progress.as_deref(), proceed: &proceed, share };
        let sums = exec::run(&self.plan.options, &self.steps, self.checkpoint, &writer, control)?;
        writer.flush(&proceed)?;
        Ok(sums)
    }

    pub fn report(&self, sums: &[Sums]) -> Result<Report> {
        let mut report = retention::measured(self.plan, &self.steps, sums)?;
        report
            .warnings
            .extend(self.checkpoint.warnings.iter().chain(&self.output.side.warnings).cloned());
        report.left_out = self.output.side.left_out.iter().cloned().collect();
        report.from_adapter = self.output.side.from_adapter.keys().cloned().collect();
        Ok(report)
    }

    pub fn publish<'s>(&self, staging: Staging<'s>) -> Result<Staging<'s>> {
        self.options.proceed()?;
        tracing::debug!(destination = ?self.destination.path(), "publishing");
        staging.publish()
    }
}

impl Sink for Writer<'_> {
    fn write(&self, name: &str, offset: u64, bytes: &[u8]) -> Result<()> {
        Writer::write(self, name, offset, bytes)
    }

    fn copy(&self, name: &str, origin: Origin, bytes: Range<u64>) -> Result<()> {
        for mut bytes in self.unshared(name, bytes) {
            if let Origin::File(stored) = origin {
                bytes.start += Writer::copy(self, name, stored, bytes.clone())?;
            }
            // Whatever the kernel would not copy goes the plain way, which also gives a proper error.
            if !bytes.is_empty() {
                let mut buffer = zeros((bytes.end - bytes.start) as usize)?;
                origin.read_at(bytes.start, &mut buffer)?;
                Writer::write(self, name, bytes.start, &buffer)?;
            }
        }
        Ok(())
    }
}
