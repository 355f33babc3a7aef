//! A result in the caller's own memory.

use std::fmt;

use super::tensor_info::TensorInfo;
use crate::catalog::config::Config;
use crate::ops::load::Computed;
use crate::plan::report::Report;

/// The caller's buffers, filled by [`Plan::load_into`](crate::Plan::load_into) or
/// [`Plan::fuse_from`](crate::Plan::fuse_from), and the rest of what the fusion gives.
#[must_use]
pub struct Fused<B> {
    tensors: Vec<(TensorInfo, B)>,
    removed: Vec<String>,
    config: Config,
    report: Report,
}

impl<B> Fused<B> {
    pub(super) fn of(Computed { tensors, removed, report }: Computed<B>, config: &Config) -> Self {
        let tensors = tensors.into_iter().map(|(part, buffer)| (TensorInfo(part), buffer));
        Self { tensors: tensors.collect(), removed, config: config.clone(), report }
    }

    /// The names of the caller's tensors that the result no longer has, such as the scales of a
    /// weight that was made dense. After a load there are none.
    pub fn removed(&self) -> &[String] {
        &self.removed
    }

    /// The text of the result's config, with any change that fusing made, such as untying the head.
    pub fn config(&self) -> Option<&str> {
        self.config.text()
    }

    /// What the fusion did, with its warnings.
    pub fn report(&self) -> &Report {
        &self.report
    }

    /// The buffers, each with the tensor that it holds, sorted by name.
    pub fn into_tensors(self) -> Vec<(TensorInfo, B)> {
        self.tensors
    }
}

impl<B> fmt::Debug for Fused<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fused")
            .field("tensors", &self.tensors.len())
            .field("removed", &self.removed)
            .finish_non_exhaustive()
    }
}
