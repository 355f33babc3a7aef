//! What a job's inputs are called.

use super::fields::{AdapterFields, InputFields, PlanInputs, StageFields};
use crate::api::adapter::Adapter;
use crate::api::checkpoint::Checkpoint;
use crate::api::plan::Plan;
use crate::plan::stack::Stack;

/// The inputs of a job for its [`Summary`](crate::Summary), each under the path or hub id that the
/// user gave for it.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct InputNames<'a> {
    model: Option<(String, &'a Checkpoint)>,
    adapters: Vec<(String, &'a Adapter, f64)>,
}

impl<'a> InputNames<'a> {
    /// No inputs yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the base.
    pub fn model(mut self, name: impl ToString, checkpoint: &'a Checkpoint) -> Self {
        self.model = Some((name.to_string(), checkpoint));
        self
    }

    /// Adds an adapter, with the scale that the user gave it.
    pub fn adapter(mut self, name: impl ToString, adapter: &'a Adapter, scale: f64) -> Self {
        self.adapters.push((name.to_string(), adapter, scale));
        self
    }

    pub(super) fn names(&self) -> InputFields<'a> {
        let adapters = (self.adapters.iter())
            .map(|(name, adapter, scale)| AdapterFields::of(name.clone(), adapter.info(), *scale));
        let model = self.model.as_ref().map(|(name, _)| name.clone());
        InputFields { model, adapters: adapters.collect() }
    }

    pub(super) fn of_plan(&self, plan: &Plan) -> PlanInputs<'a> {
        PlanInputs { inputs: self.names(), stage: Self::stage(plan) }
    }

    pub(super) fn model_warnings(&self) -> &[String] {
        self.model.as_ref().map_or(&[], |(_, checkpoint)| checkpoint.warnings.marked())
    }

    fn stage(plan: &Plan) -> Option<StageFields> {
        let layers = plan.0.options.stage.as_ref()?.layer_range()?;
        let model_layers = Stack::of(&plan.0.base).ok()?.count;
        Some(StageFields { first: layers.start, end: layers.end, model_layers })
    }
}
