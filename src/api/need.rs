//! How much of a model a job reads.

use std::fmt;
use std::sync::Arc;

use super::catalog::Catalog;
use super::stage::Stage;
use crate::common::error::Result;

type ChooseStage = dyn Fn(&Catalog) -> Result<Stage> + Send + Sync;

/// How much of a model is fetched, if it is on the hub. A model at a path is always opened whole.
#[derive(Clone)]
pub struct Need(pub(super) Extent);

#[derive(Clone)]
pub(super) enum Extent {
    Headers,
    Weights,
    Stage(Arc<ChooseStage>),
    Saving,
}

impl Need {
    /// Names, shapes and the config, which are enough to plan. Reading a value is then an error.
    /// If an added adapter has a tokenizer or configs, the model's own are fetched to compare with.
    pub fn headers() -> Self {
        Self(Extent::Headers)
    }

    /// All the weights, and the files that an export copies.
    pub fn weights() -> Self {
        Self(Extent::Weights)
    }

    /// As [`weights`](Self::weights), but only the shards of the stage that `choose` gives. Its
    /// catalog has the names and the config, and no shapes. A model with no index is fetched whole.
    pub fn stage(choose: impl Fn(&Catalog) -> Result<Stage> + Send + Sync + 'static) -> Self {
        Self(Extent::Stage(Arc::new(choose)))
    }

    /// What [`SaveOptions::base`](crate::SaveOptions::base) needs for the adapters that have been
    /// added: the headers, or the weights if an adapter has whole tensors to compare with them.
    pub fn saving() -> Self {
        Self(Extent::Saving)
    }
}

impl fmt::Debug for Need {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.0 {
            Extent::Headers => "Need(headers)",
            Extent::Weights => "Need(weights)",
            Extent::Stage(_) => "Need(stage)",
            Extent::Saving => "Need(saving)",
        })
    }
}
