//! Divides steps into jobs of a few megabytes. The division depends on shapes alone.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::backend::{Backend, QUANTIZED_STRIP, cut};
use super::terms::Prepared;
use super::worker::Worker;
use crate::codec::scaled::Scaled;
use crate::common::error::{Error, Result};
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
    prepared: OnceLock<Result<Prepared<'a>>>,
}

impl<'a> Run<'a> {
    pub fn prepare(&self, worker: &Worker) -> Result<&Prepared<'a>> {
        let prepare = || Prepared::new(worker, &self.edits, self.rows.clone());
        self.prepared.get_or_init(prepare).as_ref().map_err(Error::clone)
    }
}

pub enum Work<'a> {
    /// Copies some bytes of one of the step's parts.
    Copy { part: usize, bytes: Range<u64> },
    /// Reads a run's factors ahead of its blocks, so that no worker waits for them.
    Prepare(Arc<Run<'a>>),
    /// Computes one block of a run.
    Compute(Arc<Run<'a>>, Range<usize>),
    /// Computes consecutive blocks whose values share scales.
    Band(Vec<(Arc<Run<'a>>, Range<usize>)>),
}

impl<'a> Work<'a> {
    fn first_run(&self) -> Option<&Arc<Run<'a>>> {
        match self {
            Self::Compute(run, _) => Some(run),
            Self::Band(blocks) => Some(&blocks[0].0),
            Self::Copy { .. } | Self::Prepare(_) => None,
        }
    }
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
    let batches = steps.iter().enumerate().flat_map(move |(index, step)| match step.to.scaled() {
        _ if step.is_copy() => copies(index, step, |_| true),
        Some(scaled) => {
            let fixed = scaled.fixed_parts();
            let mut batches = bands(index, step, scaled);
            batches.extend(copies(index, step, |part| fixed.contains(&part)));
            batches
        }
        None => blocks(index, step, backend.for_step(step)),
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
        let ahead = due.filter_map(|((_, next), _)| {
            let work = Work::Prepare(next[0].work.first_run()?.clone());
            Some(Job { step: next[0].step, work, bytes: 0 })
        });
        Some(Vec::from_iter(ahead).into_iter().chain(batch))
    })
    .flatten()
}

/// The jobs that copy some of a step's parts, in one batch for each.
fn copies(index: usize, step: &Step, is_copied: impl Fn(usize) -> bool) -> Vec<Vec<Job<'_>>> {
    let batch = |(part, len): (usize, u64)| {
        let job = |first: u64| {
            let end = len.min(first + COPY_BYTES);
            Job { step: index, bytes: end - first, work: Work::Copy { part, bytes: first..end } }
        };
        (0..len).step_by(COPY_BYTES as usize).map(job).collect()
    };
    let sizes = step.outputs().into_iter().map(|part| part.bytes());
    sizes.enumerate().filter(|(part, _)| is_copied(*part)).map(batch).collect()
}

fn runs(step: &Step) -> Vec<Arc<Run<'_>>> {
    let of_edits = step.edits.iter().flat_map(|edit| [edit.rows.start, edit.rows.end]);
    let edges: BTreeSet<_> = of_edits.chain([0, step.rows()]).collect();
    let run = |(&start, &end): (&usize, &usize)| {
        let edits = step.edits.iter().filter(|edit| edit.rows.contains(&start)).collect();
        Arc::new(Run { rows: start..end, edits, prepared: OnceLock::new() })
    };
    edges.iter().zip(edges.iter().skip(1)).map(run).collect()
}

fn job<'a>(index: usize, step: &Step, rows: Range<usize>, work: Work<'a>) -> Job<'a> {
    let bytes = step.to.spans(step.matrix(), rows).iter().map(|span| span.len as u64).sum();
    Job { step: index, work, bytes }
}

/// The jobs of a step that is computed, in one batch for each of its runs.
fn blocks(index: usize, step: &Step, backend: Backend) -> Vec<Vec<Job<'_>>> {
    let jobs = runs(step).into_iter().map(|run| {
        let compute =
            |rows: Range<usize>| job(index, step, rows.clone(), Work::Compute(run.clone(), rows));
        backend.blocks(step, run.rows.clone()).map(compute).collect()
    });
    jobs.collect()
}

/// The same for a result whose scales may span rows, and even runs.
fn bands<'a>(index: usize, step: &'a Step, scaled: &Scaled) -> Vec<Vec<Job<'a>>> {
    // A block is held twice in f32, and goes through several passes while it is in the cache.
    let size = Backend::block_rows(step, 1 << 17, QUANTIZED_STRIP);
    let (mut batches, mut band, mut first) = (Vec::new(), Vec::new(), 0);
    for run in runs(step) {
        let mut batch = Vec::new();
        let ends = |row| scaled.may_end_band(row);
        for piece in cut(run.rows.clone(), size, ends) {
            let blocks = cut(piece.clone(), size, |row| step.to.may_end_block(step.matrix(), row));
            band.extend(blocks.map(|rows| (run.clone(), rows)));
            if piece.end == step.rows() || ends(piece.end) {
                let rows = std::mem::replace(&mut first, piece.end)..piece.end;
                batch.push(job(index, step, rows, Work::Band(std::mem::take(&mut band))));
            }
        }
        batches.push(batch);
    }
    batches
}
