//! The fields of each job's summary. Their names are permanent, and docs/command.md explains them.

use std::path::Path;

use serde::Serialize;

use crate::adapter::info::{AdapterInfo, TargetInfo};
use crate::adapter::norm::UpdateNorm;
use crate::api::model_info::ModelInfo;
use crate::dialect::Dialect;
use crate::dialect::reading::scale::ScaleSource;
use crate::ops::save::SaveReport;
use crate::ops::save::kept::Approximation;
use crate::plan::place::layout::Layout;
use crate::plan::report::{Report, TensorReport};
use crate::update::kinds::Method;

#[derive(Debug, Serialize)]
#[serde(untagged)]
pub enum Fields<'a> {
    Check {
        #[serde(flatten)]
        inputs: PlanInputs<'a>,
        from_adapter: Vec<String>,
        #[serde(flatten)]
        changes: Changes<'a>,
    },
    Export {
        output: String,
        seconds: f64,
        #[serde(flatten)]
        inputs: PlanInputs<'a>,
        median_rounding_error: Option<f64>,
        median_retained: Option<f64>,
        least_retained: Option<f64>,
        from_adapter: Vec<String>,
        left_out: Vec<String>,
        #[serde(flatten)]
        changes: Changes<'a>,
        processes: usize,
    },
    Load {
        seconds: f64,
        #[serde(flatten)]
        inputs: PlanInputs<'a>,
        median_rounding_error: Option<f64>,
        median_retained: Option<f64>,
        least_retained: Option<f64>,
        #[serde(flatten)]
        changes: Changes<'a>,
    },
    Verification {
        fused: String,
        compared: usize,
        #[serde(flatten)]
        inputs: PlanInputs<'a>,
        median_retained: Option<f64>,
    },
    Inspection(Inspected<'a>),
    Save {
        output: String,
        dialect: Dialect,
        modules: usize,
        rank: usize,
        bytes: u64,
        #[serde(flatten)]
        inputs: InputFields<'a>,
        #[serde(flatten)]
        kept: Option<Kept>,
    },
    Extraction {
        output: String,
        model: Option<String>,
        tuned: String,
        modules: usize,
        rank: usize,
        bytes: u64,
        whole: Vec<String>,
        #[serde(flatten)]
        kept: Option<Kept>,
    },
}

/// How much of the updates an adapter of a lower rank keeps.
#[derive(Debug, Serialize)]
pub struct Kept {
    kept: f64,
    least_kept: f64,
    approximations: Vec<Approximation>,
}

impl Kept {
    pub fn of(report: &SaveReport) -> Option<Self> {
        Some(Self {
            kept: report.kept()?,
            least_kept: report.least_kept()?.kept(),
            approximations: report.approximations().into(),
        })
    }
}

#[derive(Debug, Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Inspected<'a> {
    Model {
        model: String,
        #[serde(flatten)]
        info: &'a ModelInfo,
    },
    Adapter {
        adapter: AdapterFields<'a>,
        targets: &'a [TargetInfo],
        update_norms: &'a [UpdateNorm],
    },
}

#[derive(Debug, Serialize)]
pub struct InputFields<'a> {
    pub model: Option<String>,
    pub adapters: Vec<AdapterFields<'a>>,
}

#[derive(Debug, Serialize)]
pub struct PlanInputs<'a> {
    #[serde(flatten)]
    pub inputs: InputFields<'a>,
    pub stage: Option<StageFields>,
}

#[derive(Debug, Serialize)]
pub struct StageFields {
    pub first: usize,
    pub end: usize,
    pub model_layers: usize,
}

#[derive(Debug, Serialize)]
pub struct AdapterFields<'a> {
    source: String,
    dialect: Option<Dialect>,
    methods: &'a [Method],
    ranks: Vec<usize>,
    own_scales: Vec<f64>,
    scale_source: Option<ScaleSource>,
    scale: f64,
    base_model: Option<&'a str>,
    base_revision: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    family: Option<&'a str>,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    components: &'a [String],
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    trigger_words: &'a [String],
}

impl<'a> AdapterFields<'a> {
    pub fn of(source: String, info: &'a AdapterInfo, scale: f64) -> Self {
        Self {
            source,
            dialect: info.dialect(),
            methods: info.methods(),
            ranks: info.ranks(),
            own_scales: info.own_scales(),
            scale_source: info.scale_source(),
            scale,
            base_model: info.base_model(),
            base_revision: info.base_revision(),
            family: info.family(),
            components: info.components(),
            trigger_words: info.trigger_words(),
        }
    }
}

/// What a fusion changes, before or after it has run.
#[derive(Debug, Serialize)]
pub struct Changes<'a> {
    layout: Layout,
    layout_evidence: Option<&'a str>,
    untied: bool,
    config_changes: &'a [String],
    bytes: u64,
    tensors: &'a [TensorReport],
}

impl<'a> Changes<'a> {
    pub fn of(report: &'a Report) -> Self {
        Self {
            layout: report.layout(),
            layout_evidence: report.layout_evidence(),
            untied: report.is_untied(),
            config_changes: report.config_changes(),
            bytes: report.bytes(),
            tensors: report.tensors(),
        }
    }
}

/// serde would refuse a path that is not UTF-8, after the work is done.
pub fn lossy(path: impl AsRef<Path>) -> String {
    path.as_ref().to_string_lossy().into_owned()
}
