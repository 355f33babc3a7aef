//! Performs one job.

use std::ops::Range;

use super::jobs::{Run, Work};
use super::terms::Prepared;
use super::worker::Worker;
use crate::common::dtype::DType;
use crate::common::error::{Error, Result, error};
use crate::common::options;
use crate::mlx::kernel::{Format, Rounding, Sums, Terms};
use crate::plan::step::Step;

/// Does the work. If that computes a block, it returns the measurements of the block's rounding.
pub fn perform(worker: &Worker, work: Work) -> Result<Option<Sums>> {
    match work {
        Work::Copy { part, bytes } => worker.copy(part, bytes).map(|()| None),
        Work::Prepare(run) => {
            // An error is ignored here. It is stored, and the first block of these rows reports it,
            // so errors come in the order of the jobs.
            prepare(worker, &run).ok();
            Ok(None)
        }
        Work::Compute(run, rows) => compute(worker, prepare(worker, &run)?, rows).map(Some),
    }
}

fn prepare<'r, 'e>(worker: &Worker, run: &'r Run<'e>) -> Result<&'r Prepared<'e>> {
    run.prepared
        .get_or_init(|| Prepared::new(worker, &run.edits, run.rows.clone()))
        .as_ref()
        .map_err(Error::clone)
}

fn compute(worker: &Worker, prepared: &Prepared, rows: Range<usize>) -> Result<Sums> {
    let block = worker.read(rows.clone())?;
    let terms = prepared.terms(worker, &block, rows.start)?;
    let to = worker.step.to.kernel_format();
    let fused = worker.backend.fuse(block, &terms, to, &prepared.rounding(rows.start))?;
    if !fused.is_finite {
        return Err(not_finite(worker, rows));
    }
    worker.write(rows, fused.data.bytes())?;
    Ok(fused.sums)
}

/// The error for a block whose result is not finite. It blames the base only if the base's own
/// values are not finite.
fn not_finite(worker: &Worker, rows: Range<usize>) -> Error {
    let Step { name, to, edits, .. } = worker.step;
    let error = if !edits.is_empty() && matches!(is_source_finite(worker, rows), Ok(false)) {
        error!(NotFinite, "the base's {name} holds NaN or infinity; fetch the model again")
    } else if to.real() == DType::F16 {
        error!(
            NotFinite,
            "the result for {name} overflows F16, whose largest value is 65504; check the scale, or pass {}",
            options::dtype_bf16_or_f32()
        )
    } else {
        error!(
            NotFinite,
            "the result for {name} is not finite in {to}; check the scale and, for DoRA, that no row of the updated weight is zero"
        )
    };
    error.about(name)
}

fn is_source_finite(worker: &Worker, rows: Range<usize>) -> Result<bool> {
    let (block, to) = (worker.read(rows)?, Format::Dense(DType::F32));
    let decoded = worker.backend.fuse(block, &Terms::default(), to, &Rounding::default())?;
    Ok(decoded.data.bytes().chunks_exact(4).map(bytemuck::pod_read_unaligned).all(f32::is_finite))
}
