//! Divides steps into jobs of a few megabytes. The division depends on shapes alone.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::backend::Backend;
use super::terms::Prepared;
use crate::common::error::Result;
use crate::plan::step::{Edit, Step};

const COPY_BYTES: u64 = 4 << 20;
/// How many batches ahead a run with anchors is prepared. Choosing them reads whole weights, which
/// takes longer than the small batches that often come before a large one.
const ANCHOR_LEAD: usize = 4;

/// Consecutive rows of a step that have the same edits, such as one expert's. The run's jobs share
/// it, so its factors are freed when the last of them ends.
pub struct Run<'a> {
    pub rows: Range<usize>,
    pub edits: Vec<&'a Edit>,
    pub prepared: OnceLock<Result<Prepared<'a>>>,
}

pub enum Work<'a> {
    /// Copies some bytes of one of the step's parts.
    Copy { part: usize, bytes: Range<u64> },
    /// Reads a run's factors ahead of its blocks, so that no worker waits for them.
    Prepare(Arc<Run<'a>>),
    /// Computes one block of a run.
    Compute(Arc<Run<'a>>, Range<usize>),
}

pub struct Job<'a> {
    /// An index into the steps.
    pub step: usize,
    pub work: Work<'a>,
    /// How many bytes of the output it writes.
    pub bytes: u64,
}

/// The jobs whose first byte of output lies in `share`, in order.
pub fn all<'a>(
    steps: &'a [&'a Step],
    backend: Backend,
    share: Range<u64>,
) -> impl Iterator<Item = Job<'a>> + Send {
    let batches = steps.iter().enumerate().flat_map(move |(index, step)| {
        if step.is_copy() { copies(index, step) } else { runs(index, step, backend.for_step(step)) }
    });
    let mut position = 0;
    let batches = batches.map(move |mut batch| {
        batch.retain(|job| {
            position += job.bytes;
            share.contains(&(position - job.bytes))
        });
        batch
    });
    // Each run is prepared ahead of its own blocks.
    let lead = |job: &Job| if steps[job.step].anchor_group().is_some() { ANCHOR_LEAD } else { 1 };
    let mut batches =
        batches.filter(|batch| !batch.is_empty()).map(move |batch| (lead(&batch[0]), batch));
    let mut coming = VecDeque::new();
    std::iter::from_fn(move || {
        coming.extend(batches.by_ref().take(ANCHOR_LEAD + 1 - coming.len()));
        let (_, batch) = coming.pop_front()?;
        let due = coming.iter().zip(1..).filter(|((lead, _), distance)| lead == distance);
        let ahead = due.filter_map(|((_, next), _)| match &next[0].work {
            Work::Compute(run, _) => {
                Some(Job { step: next[0].step, work: Work::Prepare(run.clone()), bytes: 0 })
            }
            Work::Copy { .. } | Work::Prepare(_) => None,
        });
        Some(Vec::from_iter(ahead).into_iter().chain(batch))
    })
    .flatten()
}

/// The jobs of a step that is copied, in one batch for each of its parts.
fn copies(index: usize, step: &Step) -> Vec<Vec<Job<'_>>> {
    let batch = |(part, len): (usize, u64)| {
        let job = |first: u64| {
            let end = len.min(first + COPY_BYTES);
            Job { step: index, bytes: end - first, work: Work::Copy { part, bytes: first..end } }
        };
        (0..len).step_by(COPY_BYTES as usize).map(job).collect()
    };
    step.outputs().iter().map(|part| part.bytes()).enumerate().map(batch).collect()
}

/// The jobs of a step that is computed, in one batch for each of its runs.
fn runs(index: usize, step: &Step, backend: Backend) -> Vec<Vec<Job<'_>>> {
    let matrix = step.matrix();
    let of_edits = step.edits.iter().flat_map(|edit| [edit.rows.start, edit.rows.end]);
    let edges: BTreeSet<_> = of_edits.chain([0, step.rows()]).collect();
    let batch = |(&start, &end): (&usize, &usize)| {
        let edits = step.edits.iter().filter(|edit| edit.rows.contains(&start)).collect();
        let run = Arc::new(Run { rows: start..end, edits, prepared: OnceLock::new() });
        let job = |rows: Range<usize>| Job {
            step: index,
            bytes: step.to.spans(matrix, rows.clone()).iter().map(|span| span.len as u64).sum(),
            work: Work::Compute(run.clone(), rows),
        };
        backend.blocks(step, start..end).map(job).collect()
    };
    edges.iter().zip(edges.iter().skip(1)).map(batch).collect()
}
