//! The outcome of a job, in the form that every front end shows to programs.

mod fields;
mod names;

use std::path::Path;
use std::time::Duration;

use serde::Serialize;

pub use names::InputNames;

use super::adapter::Adapter;
use super::checkpoint::Checkpoint;
use super::model_info::ModelInfo;
use super::plan::Plan;
use super::repository::HubRepository;
use crate::adapter::norm::UpdateNorm;
use crate::common::error::{Error, Problem};
use crate::common::message::{Message, Spelling};
use crate::dialect::Dialect;
use crate::ops::save::SaveReport;
use crate::ops::verify::{Finding, Verification};
use crate::plan::report::{Report, TensorReport};
use fields::{AdapterFields, Changes, Fields, Inspected, Kept, lossy};

/// The outcome of a job. It serializes to the object that the command prints as JSON.
///
/// A summary borrows the lists of tensors and targets, so making one is cheap, and serializing it
/// streams them.
#[derive(Debug, Serialize)]
#[must_use]
pub struct Summary<'a> {
    ok: bool,
    problems: Vec<Fault>,
    warnings: Vec<Message>,
    #[serde(flatten)]
    fields: Option<Fields<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    uploaded: Option<String>,
}

#[derive(Debug, Serialize)]
#[serde(untagged)]
enum Fault {
    Problem(Problem),
    Finding(Finding),
}

impl<'a> Summary<'a> {
    /// What `check` says: the plan has no problems, and would make these changes.
    pub fn of_check(sources: &InputNames<'a>, plan: &'a Plan) -> Self {
        let report = plan.report();
        let fields = Fields::Check {
            inputs: sources.of_plan(plan),
            from_adapter: report.files_from_adapter().iter().map(lossy).collect(),
            changes: Changes::of(report),
        };
        Self::new(fields, &[report.warnings.marked(), sources.model_warnings()])
    }

    /// What `fuse` says, from the report of an export by so many processes.
    pub fn of_export(
        sources: &InputNames<'a>,
        plan: &Plan,
        report: &'a Report,
        output: &Path,
        elapsed: Duration,
        processes: usize,
    ) -> Self {
        let fields = Fields::Export {
            output: lossy(output),
            seconds: elapsed.as_secs_f64(),
            inputs: sources.of_plan(plan),
            median_rounding_error: report.median_rounding_error(),
            median_retained: report.median_retained(),
            least_retained: report.least_retained_tensor().and_then(TensorReport::retained),
            from_adapter: report.files_from_adapter().iter().map(lossy).collect(),
            left_out: report.files_left_out().iter().map(lossy).collect(),
            changes: Changes::of(report),
            processes,
        };
        Self::new(fields, &[report.warnings.marked()])
    }

    /// What a fusion in memory did, whether it loaded a checkpoint or changed the caller's tensors.
    /// It has the fields of an export, less those about files and processes.
    pub fn of_load(
        sources: &InputNames<'a>,
        plan: &Plan,
        report: &'a Report,
        elapsed: Duration,
    ) -> Self {
        let fields = Fields::Load {
            seconds: elapsed.as_secs_f64(),
            inputs: sources.of_plan(plan),
            median_rounding_error: report.median_rounding_error(),
            median_retained: report.median_retained(),
            least_retained: report.least_retained_tensor().and_then(TensorReport::retained),
            changes: Changes::of(report),
        };
        Self::new(fields, &[report.warnings.marked()])
    }

    /// What `verify` says about the checkpoint `fused`. Its findings are the problems.
    pub fn of_verification(
        sources: &InputNames<'a>,
        plan: &Plan,
        name: impl ToString,
        fused: &Checkpoint,
        verification: &Verification,
    ) -> Self {
        let fields = Fields::Verification {
            fused: name.to_string(),
            compared: verification.compared(),
            inputs: sources.of_plan(plan),
            median_retained: verification.median_retained(),
        };
        let warnings = [
            // What the plan assumes, the verification assumes too.
            plan.report().warnings.marked(),
            sources.model_warnings(),
            fused.warnings.marked(),
            verification.warnings.marked(),
        ];
        let problems = verification.findings().iter().cloned().map(Fault::Finding).collect();
        Self { ok: verification.passed(), problems, ..Self::new(fields, &warnings) }
    }

    /// What `inspect` says about a model.
    pub fn of_model(name: impl ToString, info: &'a ModelInfo) -> Self {
        let fields = Fields::Inspection(Inspected::Model { model: name.to_string(), info });
        Self::new(fields, &[&info.marked_warnings()])
    }

    /// What `inspect` says about an adapter, with its [`Adapter::update_norms`].
    pub fn of_adapter(name: impl ToString, adapter: &'a Adapter, norms: &'a [UpdateNorm]) -> Self {
        let info = adapter.info();
        let fields = Fields::Inspection(Inspected::Adapter {
            adapter: AdapterFields::of(name.to_string(), info, 1.0),
            targets: info.targets(),
            update_norms: norms,
        });
        Self::new(fields, &[info.warnings.marked()])
    }

    /// What `convert` says, after the blend of the adapters was saved.
    pub fn of_save(
        sources: &InputNames<'a>,
        report: &SaveReport,
        output: &Path,
        dialect: Dialect,
    ) -> Self {
        let fields = Fields::Save {
            output: lossy(output),
            dialect,
            modules: report.modules(),
            rank: report.rank(),
            bytes: report.bytes(),
            inputs: sources.names(),
            kept: Kept::of(report),
        };
        Self::new(fields, &[report.warnings.marked()])
    }

    /// What `extract` says, after an adapter was made of the model `tuned`.
    pub fn of_extraction(
        sources: &InputNames<'a>,
        tuned: impl ToString,
        report: &SaveReport,
        output: &Path,
    ) -> Self {
        let fields = Fields::Extraction {
            output: lossy(output),
            model: sources.names().model,
            tuned: tuned.to_string(),
            modules: report.modules(),
            rank: report.rank(),
            bytes: report.bytes(),
            whole: report.whole().into(),
            kept: Kept::of(report),
        };
        Self::new(fields, &[report.warnings.marked()])
    }

    /// A job that these errors stopped.
    pub fn of_errors(errors: &[Error]) -> Self {
        let problems = errors.iter().flat_map(Error::problems).cloned().map(Fault::Problem);
        Self {
            ok: false,
            problems: problems.collect(),
            warnings: Vec::new(),
            fields: None,
            uploaded: None,
        }
    }

    /// Adds the front end's own warnings, ahead of the others.
    pub fn with_warnings(mut self, warnings: &[String]) -> Self {
        self.warnings.splice(..0, warnings.iter().map(|warning| Message::new(warning)));
        self
    }

    /// Adds the repository that an export was then uploaded to.
    pub fn with_upload(mut self, repository: &HubRepository) -> Self {
        self.uploaded = Some(repository.url());
        self
    }

    /// Spells the options that its problems and warnings name for another front end.
    pub fn spelled(mut self, spelling: Spelling) -> Self {
        let problems = self.problems.iter_mut().map(|fault| match fault {
            Fault::Problem(problem) => &mut problem.message,
            Fault::Finding(finding) => &mut finding.message,
        });
        for message in problems.chain(&mut self.warnings) {
            *message = message.spelled(spelling);
        }
        self
    }

    /// The message of each problem. There is none if the job succeeded.
    pub fn problems(&self) -> impl ExactSizeIterator<Item = &str> {
        self.problems.iter().map(|fault| match fault {
            Fault::Problem(problem) => problem.message(),
            Fault::Finding(finding) => finding.message(),
        })
    }

    /// What the user should know, from all inputs of the job.
    pub fn warnings(&self) -> impl ExactSizeIterator<Item = &str> {
        self.warnings.iter().map(Message::as_str)
    }

    fn new(fields: Fields<'a>, marked_warnings: &[&[String]]) -> Self {
        let warnings = marked_warnings.iter().copied().flatten().map(|text| Message::new(text));
        Self {
            ok: true,
            problems: Vec::new(),
            warnings: warnings.collect(),
            fields: Some(fields),
            uploaded: None,
        }
    }
}
