//! Writing a fused checkpoint: streamed, and published whole or not at all.

mod shards;
mod side;
mod tokenizer;
mod writer;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use shards::Shards;
use side::{Content, SideFiles};
use writer::Writer;

use crate::checkpoint::config;
use crate::error::{IoContext, Result, ensure};
use crate::exec::{self, Control, Observer};
use crate::format::staging::{Destination, Replaceable, Staging};
use crate::mlx::kernel::Sums;
use crate::{Checkpoint, Plan, Progress, Report};

const CHECKPOINT: Replaceable = ("a checkpoint folder", |files| {
    let has = |test: fn(&str) -> bool| files.iter().any(|file| test(file));
    has(|file| file.ends_with(".safetensors"))
        && has(|file| file.starts_with("model") || file == config::FILE)
        && !has(|file| file.starts_with("adapter"))
});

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

    /// Lets the result replace a folder of its own kind, or an empty one. An input is never replaced.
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

impl Plan {
    /// Writes the result as a checkpoint folder, with the base's config, tokenizer and other files.
    ///
    /// Memory use does not depend on the model's size. The folder is written beside its destination,
    /// flushed and then renamed, so after any error or crash the destination is as it was.
    pub fn export(
        &self,
        checkpoint: &Checkpoint,
        folder: impl AsRef<Path>,
        options: &ExportOptions,
    ) -> Result<Report> {
        let export = Export::new(self, checkpoint, folder.as_ref(), options)?;
        let staging = export.stage()?;
        let sums = export.write(staging.folder(), (0, 1), &|| Ok(()))?;
        let report = export.report(&sums)?;
        export.publish(staging).map(drop)?;
        Ok(report)
    }
}

/// An export whose every file has been decided, in the phases that several processes can share.
pub(crate) struct Export<'a> {
    plan: &'a Plan,
    checkpoint: &'a Checkpoint,
    options: &'a ExportOptions,
    destination: Destination,
    shards: Shards<'a>,
    side: SideFiles,
    from_adapter: Vec<PathBuf>,
}

impl<'a> Export<'a> {
    pub fn new(
        plan: &'a Plan,
        checkpoint: &'a Checkpoint,
        folder: &Path,
        options: &'a ExportOptions,
    ) -> Result<Self> {
        plan.check_base(checkpoint.catalog())?;
        plan.check_twins(checkpoint)?;
        ensure!(
            !plan.steps.is_empty(),
            InvalidArgument,
            "the stage has no tensors, so there is nothing to write"
        );
        let destination = Destination::new(folder, options.overwrite.then_some(CHECKPOINT))?;
        let base = checkpoint.path().canonicalize().or_cannot("open", checkpoint.path())?;
        destination.check_spares(&base)?;
        ensure!(
            !destination.path().starts_with(&base),
            Destination,
            "the output {} is inside the model's folder; choose another output",
            folder.display()
        );

        let shards = Shards::new(plan, checkpoint);
        let mut side = SideFiles::of(checkpoint)?;
        let from_adapter = tokenizer::adopt(&plan.members, &mut side)?;
        let weights = checkpoint
            .shards
            .values()
            .map(|shard| &shard.tensors)
            .chain(plan.members.iter().map(|member| &member.contents.tensors));
        let weights = weights.filter_map(|tensors| Some(tensors.first()?.input.path()));
        weights.chain(side.sources()).try_for_each(|input| destination.check_spares(input))?;
        destination.check_is_free()?;

        if let Some(text) = plan.config.text().filter(|_| plan.config != plan.base.config) {
            side.files.insert(config::FILE.into(), Content::Text(text.into()));
        }
        side.files
            .extend(shards.index.clone().map(|(name, text)| (name.into(), Content::Text(text))));
        Ok(Self { plan, checkpoint, options, destination, shards, side, from_adapter })
    }

    /// Makes the folder, with every file but the tensors' bytes.
    pub fn stage(&self) -> Result<Staging<'_>> {
        let staging = self.destination.stage(
            self.shards.files.iter().map(|shard| shard.len).sum::<u64>() + self.side.bytes(),
        )?;
        self.side.write(staging.folder())?;
        let writer = Writer::new(staging.folder(), &self.shards);
        writer.create_files()?;
        writer.flush(&|| Ok(()))?;
        Ok(staging)
    }

    /// The folder that another process has staged under this name.
    pub fn staged_folder(&self, name: &str) -> Option<PathBuf> {
        self.destination.staged_folder(name)
    }

    /// Writes and flushes one of so many equal shares of the tensors, asking `proceed` as it goes.
    pub fn write(
        &self,
        folder: &Path,
        share: (usize, usize),
        proceed: &(dyn Fn() -> Result<()> + Sync),
    ) -> Result<Vec<Sums>> {
        let writer = Writer::new(folder, &self.shards);
        let proceed = || self.options.proceed().and_then(|()| proceed());
        let control =
            Control { progress: self.options.progress.as_deref(), proceed: &proceed, share };
        let sums =
            exec::run(&self.plan.fusion, &self.shards.steps, self.checkpoint, &writer, control)?;
        writer.flush(&proceed)?;
        Ok(sums)
    }

    pub fn report(&self, sums: &[Sums]) -> Result<Report> {
        let mut report = self.plan.measured(&self.shards.steps, sums)?;
        report.warnings.extend(self.checkpoint.warnings.iter().cloned());
        report.left_out = self.side.left_out.iter().cloned().collect();
        report.from_adapter.clone_from(&self.from_adapter);
        Ok(report)
    }

    pub fn publish<'s>(&self, staging: Staging<'s>) -> Result<Staging<'s>> {
        self.options.proceed()?;
        tracing::debug!(destination = ?self.destination.path(), "publishing");
        staging.publish()
    }
}
