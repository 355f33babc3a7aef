//! Performs one job.

use std::ops::Range;

use super::bands;
use super::jobs::Work;
use super::not_finite::not_finite;
use super::terms::Prepared;
use super::worker::Worker;
use crate::common::error::Result;
use crate::mlx::kernel::Sums;

/// Does the work. If that computes a block, it returns the measurements of the block's rounding.
pub fn perform(worker: &Worker, work: Work) -> Result<Option<Sums>> {
    match work {
        Work::Copy { part, bytes } => worker.copy(part, bytes).map(|()| None),
        Work::Prepare(run) => {
            // An error is ignored here. It is stored, and the first block of these rows reports it,
            // so errors come in the order of the jobs.
            run.prepare(worker).ok();
            Ok(None)
        }
        Work::Compute(run, rows) => compute(worker, run.prepare(worker)?, rows).map(Some),
        Work::Band(blocks) => bands::compute(worker, &blocks).map(Some),
    }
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
