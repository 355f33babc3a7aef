//! A base model on disk.

use std::path::Path;
use std::sync::Arc;

use tracing::debug_span;

use super::catalog::Catalog;
use crate::common::error::Result;
use crate::common::message::Warnings;
use crate::container;

/// A folder of safetensors or PyTorch weights, in one file or in shards with an index, or a GGUF
/// file, which may be split. For an image model it may also be diffusers' pipeline folder, whose tensors
/// are then named `component.tensor`, or one safetensors file. Cloning is cheap.
///
/// Opening reads headers only. Shards may be absent, which is an error once a plan needs them.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    pub(super) inner: Arc<container::Checkpoint>,
    catalog: Catalog,
    pub(super) warnings: Arc<Warnings>,
}

impl Checkpoint {
    /// Opens a model's folder, or its one file.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let _span = debug_span!("open", model = ?path.as_ref()).entered();
        container::Checkpoint::open(path.as_ref()).map(Self::of)
    }

    pub(super) fn of(inner: container::Checkpoint) -> Self {
        let warnings = Arc::new(inner.warnings.clone().into());
        Self { catalog: Catalog(inner.catalog().clone()), inner: Arc::new(inner), warnings }
    }

    /// The folder, the one safetensors file, or the first GGUF file.
    pub fn path(&self) -> &Path {
        self.inner.path()
    }

    /// What the checkpoint holds.
    pub fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    /// The sorted names of its weight files, including those that the index names and are absent.
    pub fn shards(&self) -> Vec<String> {
        self.inner.shards.clone()
    }

    /// What its user should know, such as that a weight file in the folder was not read.
    pub fn warnings(&self) -> &[String] {
        self.warnings.in_rust()
    }
}
