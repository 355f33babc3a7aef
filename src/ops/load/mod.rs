//! Fusing into memory, from a checkpoint or from tensors that the caller holds.

mod destination;

use std::collections::BTreeMap;

pub use destination::{InCaller, InMlx, OutputMemory};

use crate::catalog::Catalog;
use crate::codec;
use crate::common::error::{Result, error};
use crate::common::part::Part;
use crate::container::Checkpoint;
use crate::exec::{self, Base, Control, Origin, RunOptions};
use crate::exec::{retention, tied};
use crate::plan::Plan;
use crate::plan::report::Report;
use crate::plan::step::Step;

/// The bytes of tensors that the caller holds, by name.
pub type Held<'a> = BTreeMap<&'a str, &'a [u8]>;

/// The tensors that a run made, sorted by name.
pub struct Computed<T> {
    pub tensors: Vec<(Part, T)>,
    /// The base's tensors that the result does not have.
    pub removed: Vec<String>,
    pub report: Report,
}

/// Reads every tensor of the result from a checkpoint, and fuses in the same pass.
pub fn load<D: OutputMemory>(
    plan: &Plan,
    checkpoint: &Checkpoint,
    options: &RunOptions,
    destination: D,
) -> Result<Computed<D::Tensor>> {
    plan.check_base(checkpoint.catalog())?;
    let mut steps: Vec<_> = plan.steps.iter().collect();
    steps.sort_by_cached_key(|step| {
        let codes = checkpoint.tensor(&step.from.parts(&step.name, &step.shape)[0].name).ok();
        codes.map(|tensor| (tensor.input.path(), tensor.offset))
    });
    let mut computed = compute(plan, &steps, checkpoint, options, destination)?;
    computed.report.warnings.extend(checkpoint.warnings.iter().cloned());
    Ok(computed)
}

/// Makes the tensors that differ from the held ones, which `catalog` describes.
pub fn changes<D: OutputMemory>(
    plan: &Plan,
    catalog: &Catalog,
    held: &Held,
    options: &RunOptions,
    destination: D,
) -> Result<Computed<D::Tensor>> {
    plan.check_base(catalog)?;
    let steps: Vec<_> = plan.steps.iter().filter(|step| !step.changes_nothing()).collect();
    let mut computed = compute(plan, &steps, held, options, destination)?;
    // A weight that is now dense must not leave the other tensors of its old format behind.
    let is_made =
        |name: &String| computed.tensors.binary_search_by(|(part, _)| part.name.cmp(name)).is_ok();
    let companions = steps.iter().flat_map(|step| codec::companions(&plan.base, &step.name));
    let unused = companions.chain(plan.left_out.iter().cloned());
    computed.removed = unused.filter(|name| catalog.has(name) && !is_made(name)).collect();
    computed.removed.sort();
    Ok(computed)
}

fn compute<D: OutputMemory>(
    plan: &Plan,
    steps: &[&Step],
    base: &dyn Base,
    options: &RunOptions,
    destination: D,
) -> Result<Computed<D::Tensor>> {
    let proceed = || options.proceed();
    proceed()?;
    tied::check(plan, base)?;
    let mut parts: Vec<_> = steps.iter().flat_map(|step| step.outputs()).collect();
    parts.sort_by(|one, other| one.name.cmp(&other.name));
    let control =
        Control { progress: options.progress.as_deref(), proceed: &proceed, share: (0, 1) };
    let (tensors, sums) =
        destination.fill(&parts, |sink| exec::run(&plan.options, steps, base, sink, control))?;
    proceed()?;
    let report = retention::measured(plan, steps, &sums)?;
    Ok(Computed { tensors: parts.into_iter().zip(tensors).collect(), removed: Vec::new(), report })
}

impl Base for Held<'_> {
    fn origin(&self, name: &str) -> Result<Origin<'_>> {
        let bytes = self.get(name).ok_or_else(|| error!(Mismatch, "the map has no tensor {name}"));
        bytes.map(|bytes| Origin::Memory(bytes))
    }
}
