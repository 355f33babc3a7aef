//! The planner. It sees names, shapes, types and configs, and does no arithmetic.

mod conversion;
mod experts;
mod feeders;
mod formats;
mod fusion;
mod guard;
pub(crate) mod layout;
mod place;
mod planner;
pub(crate) mod quantization;
pub(crate) mod report;
mod request;
mod rescaled;
pub(crate) mod resolve;
mod sizes;
mod stack;
mod stage;
pub(crate) mod step;
pub(crate) mod tying;

pub use formats::Quantization;
pub use fusion::Fusion;
pub use layout::{Conv1dPolicy, Layout};
pub use report::{Action, Report, TensorReport};
pub use stage::{Ownership, Split, Stage};

use crate::Catalog;
use crate::adapter::Member;
use crate::checkpoint::config::Config;
use crate::error::{Result, ensure};
use step::Step;

/// A fusion that has passed every check that needs no arithmetic.
///
/// It can be [loaded](Self::load), [fused into a map](Self::fuse_into) or [exported](Self::export),
/// any number of times, and each gives the same bytes.
#[derive(Clone)]
pub struct Plan {
    pub(crate) fusion: Fusion,
    /// Each with the caller's scale in its weight.
    pub(crate) members: Vec<Member>,
    pub(crate) base: Catalog,
    /// One for each weight of the result, sorted by name.
    pub(crate) steps: Vec<Step>,
    pub(crate) config: Config,
    pub(crate) report: Report,
    /// Tied ends that are both stored, if the result is right only when their values are equal.
    pub(crate) twins: Option<[String; 2]>,
}

impl Plan {
    /// What the fusion will do.
    pub fn report(&self) -> &Report {
        &self.report
    }

    pub(crate) fn is_stage(&self) -> bool {
        self.fusion.stage.is_some()
    }

    /// Confirms that a base is the one that was planned for, or a part of it that holds every input.
    pub(crate) fn check_base(&self, catalog: &Catalog) -> Result<()> {
        let planned = &self.base;
        let differs = catalog.names().find(|key| {
            let (found, expected) = (catalog.describe(key), planned.describe(key));
            !planned.has(key)
                || found.is_ok_and(|found| expected.is_ok_and(|expected| found != expected))
        });
        let remedy = "plan again, from its own catalog";
        if let Some(key) = differs {
            crate::error::bail!(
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
        let needed = self.steps.iter().filter(|step| catalog.is_whole || !step.changes_nothing());
        needed.flat_map(Step::inputs).try_for_each(|part| catalog.describe(&part.name).map(drop))
    }
}

impl std::fmt::Debug for Plan {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Plan")
            .field("fusion", &self.fusion)
            .field("steps", &self.steps.len())
            .finish_non_exhaustive()
    }
}
