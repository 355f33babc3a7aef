//! Turning a fine-tuned model into an adapter.

use std::path::Path;

use tracing::debug_span;

use super::checkpoint::Checkpoint;
use super::source::{Place, Source};
use crate::common::error::Result;
use crate::exec::RunOptions;
use crate::linalg::Rank;
use crate::ops::extract;
use crate::ops::save::SaveReport;

/// Writes a LoRA adapter for PEFT that brings `base` close to `tuned`, a fine-tune of it.
///
/// The difference of each changed linear layer and token embedding is cut to `rank`. Other changed
/// tensors, and new or resized ones, are saved whole. The tuned model's tokenizer and settings are
/// copied. Both models must be dense, and are streamed. The folder appears whole or not at all.
pub fn extract(
    base: &Checkpoint,
    tuned: &Checkpoint,
    rank: Rank,
    folder: impl AsRef<Path>,
    options: &ExtractOptions,
) -> Result<SaveReport> {
    let _span = debug_span!("extract", folder = ?folder.as_ref()).entered();
    extract::extract(&base.inner, &tuned.inner, rank, folder.as_ref(), &options.0)
}

/// How an adapter is [extracted](extract()).
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ExtractOptions(extract::Options);

impl ExtractOptions {
    /// Nothing is replaced, there is a thread for each core, and the base is declared by its path.
    pub fn new() -> Self {
        Self::default()
    }

    /// Lets the result replace a folder, as [`SaveOptions::overwrite`](crate::SaveOptions::overwrite) does.
    pub fn overwrite(mut self, overwrite: bool) -> Self {
        self.0.overwrite = overwrite;
        self
    }

    /// Works on this many threads, from 1 to 1,024. The result does not depend on it.
    pub fn threads(mut self, threads: usize) -> Self {
        self.0.threads = Some(threads);
        self
    }

    /// Has the adapter's config declare this path or hub id as its base.
    pub fn declare_base(mut self, source: &Source) -> Self {
        self.0.declared = Some(match &source.0 {
            Place::Path(path) => (path.display().to_string(), None),
            Place::Hub(id) => (id.name.clone(), id.revision.clone()),
        });
        self
    }

    /// Follows and stops the work. Progress counts the bytes of the tensors that are decomposed.
    pub fn run(mut self, run: RunOptions) -> Self {
        self.0.run = run.writing_files();
        self
    }
}
