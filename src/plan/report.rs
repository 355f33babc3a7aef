//! What a fusion will do, and afterwards what it did.

use std::path::PathBuf;
use std::sync::Arc;

use serde::Serialize;

use super::place::layout::Layout;
use crate::adapter::info::AdapterInfo;
use crate::common::dtype::DType;
use crate::common::message::Warnings;
use crate::common::part::Shape;

/// What happens to a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Action {
    /// The base's tensor gets an update.
    Updated,
    /// An adapter's tensor takes its place, and may be updated too.
    Replaced,
    /// The base does not have it: a new head, or one that was tied.
    Added,
}

/// One weight that the adapters change.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct TensorReport {
    #[serde(serialize_with = "str::serialize")]
    pub(crate) name: Arc<str>,
    pub(crate) action: Action,
    #[serde(serialize_with = "<[usize]>::serialize")]
    pub(crate) shape: Shape,
    pub(crate) dtype: DType,
    pub(crate) bits: Option<usize>,
    pub(crate) retained: Option<f64>,
    pub(crate) rounding_error: Option<f64>,
}

impl TensorReport {
    /// Its key in the result.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What happens to it.
    pub fn action(&self) -> Action {
        self.action
    }

    /// The shape of its values, which for a quantized weight is not that of its packed codes.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Its type in the result, or that of its scales if it is quantized.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The width of its codes in the result, if it is quantized.
    pub fn bits(&self) -> Option<usize> {
        self.bits
    }

    /// The share of the update `D` that survived rounding: `<W' - W, D> / |D|²`. It is 1 if rounding
    /// was unbiased, and 0 if it erased the update. `None` before fusing, and if `D` is zero.
    pub fn retained(&self) -> Option<f64> {
        self.retained
    }

    /// The rounding error relative to the update: `|W' - W - D| / |D|`. `None` as above.
    pub fn rounding_error(&self) -> Option<f64> {
        self.rounding_error
    }
}

/// An account of a fusion. A plan's report has no measurements yet; the one that fusing gives does.
#[derive(Clone, Debug, PartialEq)]
pub struct Report {
    pub(crate) adapters: Vec<AdapterInfo>,
    pub(crate) layout: Layout,
    pub(crate) layout_evidence: Option<String>,
    pub(crate) tensors: Vec<TensorReport>,
    pub(crate) is_untied: bool,
    pub(crate) config_changes: Vec<String>,
    pub(crate) bytes: u64,
    pub(crate) warnings: Warnings,
    pub(crate) left_out: Vec<PathBuf>,
    pub(crate) from_adapter: Vec<PathBuf>,
}

impl Report {
    /// The adapters, in the order given, each with the caller's scale.
    pub fn adapters(&self) -> &[AdapterInfo] {
        &self.adapters
    }

    /// How the base stores its projections.
    pub fn layout(&self) -> Layout {
        self.layout
    }

    /// The key whose shape shows that, if any does.
    pub fn layout_evidence(&self) -> Option<&str> {
        self.layout_evidence.as_deref()
    }

    /// The weights that the adapters change, sorted by name.
    pub fn tensors(&self) -> &[TensorReport] {
        &self.tensors
    }

    /// The median of [`TensorReport::retained`], where there is one.
    pub fn median_retained(&self) -> Option<f64> {
        median(self.tensors.iter().filter_map(TensorReport::retained).collect())
    }

    /// The median of [`TensorReport::rounding_error`], likewise.
    pub fn median_rounding_error(&self) -> Option<f64> {
        median(self.tensors.iter().filter_map(TensorReport::rounding_error).collect())
    }

    /// The tensor that retained the least.
    pub fn least_retained_tensor(&self) -> Option<&TensorReport> {
        let measured = self.tensors.iter().filter_map(|tensor| Some((tensor.retained?, tensor)));
        measured.min_by(|one, other| one.0.total_cmp(&other.0)).map(|(_, tensor)| tensor)
    }

    /// Whether the embedding and the head were one tensor, and are two in the result.
    pub fn is_untied(&self) -> bool {
        self.is_untied
    }

    /// How the result's config differs from the base's, in words.
    pub fn config_changes(&self) -> &[String] {
        &self.config_changes
    }

    /// The size of all tensors of the result.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// What the user should know, including the adapters' own warnings.
    pub fn warnings(&self) -> &[String] {
        self.warnings.in_rust()
    }

    /// Files and folders of the base that an export did not copy, such as other copies of its weights.
    /// A plan's report has only those that an adapter's files make stale.
    pub fn files_left_out(&self) -> &[PathBuf] {
        &self.left_out
    }

    /// The side files that come from an adapter and not from the base, such as its tokenizer.
    pub fn files_from_adapter(&self) -> &[PathBuf] {
        &self.from_adapter
    }
}

pub(crate) fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    Some(values[values.len().checked_sub(1)? / 2].midpoint(values[values.len() / 2]))
}
