//! One part of a model that is split over several machines.

use std::fmt;
use std::ops::Range;

use super::catalog::Catalog;
use super::checkpoint::Checkpoint;
use crate::common::error::Result;
use crate::plan::stage::{self, Ownership, Split};

/// A range of layers, and a rule for the tensors outside the layers. Keys keep their layer numbers.
#[derive(Clone)]
pub struct Stage(pub(super) stage::Stage);

impl Stage {
    /// These layers of the text model.
    pub fn layers(range: Range<usize>) -> Self {
        Self(stage::Stage::layers(range))
    }

    /// Stage `index` of `count`, from 0.
    pub fn split(catalog: &Catalog, index: usize, count: usize, split: Split) -> Result<Self> {
        stage::Stage::split(&catalog.0, index, count, split).map(Self)
    }

    /// The tensors whose keys pass a test, for a model such as T5 that has no single stack. Scales
    /// and biases of a quantized weight go with the weight.
    pub fn matching(test: impl Fn(&str) -> bool + Send + Sync + 'static) -> Self {
        Self(stage::Stage::matching(test))
    }

    /// Sets who gets the tensors outside the layers. It means nothing after [`Stage::matching`].
    #[must_use]
    pub fn ownership(self, ownership: Ownership) -> Self {
        Self(self.0.ownership(ownership))
    }

    /// The stage's layers, unless it was chosen by name.
    pub fn layer_range(&self) -> Option<Range<usize>> {
        self.0.layer_range()
    }

    /// The sorted names of the weight files that the stage reads. For a sharded checkpoint this
    /// needs only the index and the config, so it can be asked before any shard is fetched.
    pub fn shards(&self, checkpoint: &Checkpoint) -> Result<Vec<String>> {
        self.0.shards(&checkpoint.inner)
    }
}

impl fmt::Debug for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
