//! The planner. It sees names, shapes, types and configs, and does no arithmetic.

pub mod allowed;
mod config;
mod coverage;
mod gguf;
pub mod growth;
pub mod options;
pub mod place;
pub mod planner;
pub mod provenance;
mod quantize;
pub mod report;
pub mod side;
mod sizes;
pub mod stack;
pub mod stage;
pub mod step;
pub mod tying;

use std::sync::Arc;

use crate::adapter::Member;
use crate::catalog::Catalog;
use crate::catalog::config::Config;
use crate::common::error::{Result, ensure};
use options::Options;
use place::form::form_of;
use report::Report;
use side::Side;
use step::Step;

/// A fusion that has passed every check that needs no arithmetic.
#[derive(Clone)]
pub struct Plan {
    pub options: Options,
    /// Each with the caller's scale in its weight.
    pub members: Vec<Member>,
    pub base: Catalog,
    /// One for each weight of the result, sorted by name.
    pub steps: Vec<Step>,
    pub config: Config,
    pub side: Arc<Side>,
    pub report: Report,
    /// Tied tensors that are both stored. The result is right only if each pair's values are equal.
    pub equal: Vec<[String; 2]>,
    /// The base's tensors that the result does without, such as the copy of a tied table.
    pub left_out: Vec<String>,
}

impl Plan {
    pub fn is_stage(&self) -> bool {
        self.options.stage.is_some()
    }

    /// Confirms that a base is the one that was planned for, or a part of it that holds every input.
    pub fn check_base(&self, catalog: &Catalog) -> Result<()> {
        let planned = &self.base;
        let differs = catalog.names().find(|key| {
            let (found, expected) = (catalog.describe(key), planned.describe(key));
            let contents = catalog.entries.content(key).zip(planned.entries.content(key));
            !planned.has(key)
                || contents.is_some_and(|(found, expected)| found != expected)
                || found.is_ok_and(|found| expected.is_ok_and(|expected| found != expected))
        });
        let remedy = "plan again, from its own catalog";
        if let Some(key) = differs {
            crate::common::error::bail!(
                Mismatch,
                "this base is not the one that the plan was made for, as {key} shows; {remedy}"
            );
        }
        ensure!(
            catalog.config == planned.config
                || (!catalog.is_whole && catalog.config == Config::Missing),
            Mismatch,
            "this base has another config than the one that the plan was made for; {remedy}"
        );
        ensure!(
            catalog.is_whole || planned.is_whole || catalog.form == planned.form,
            Mismatch,
            "this map states another form than the one that the plan was made for; {remedy}"
        );
        let is_stated_for_files = catalog.is_whole && !planned.is_whole && planned.form.is_some();
        ensure!(
            !is_stated_for_files || form_of(catalog) == form_of(planned),
            Mismatch,
            "this checkpoint is not in the form that the plan was made for; {remedy}"
        );
        let needed = self.steps.iter().filter(|step| catalog.is_whole || !step.changes_nothing());
        needed.flat_map(Step::inputs).try_for_each(|part| catalog.describe(&part.name).map(drop))
    }
}
