//! Divides steps into jobs of a few megabytes. The division depends on shapes alone.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::backend::Backend;
use super::terms::Prepared;
use crate::error::Result;
use crate::plan::step::{Edit, Step};

const COPY_BYTES: u64 = 4 << 20;
/// The kernels' strip, so that blocks divide into whole register tiles.
const STRIP: usize = 12;

/// A run of a step's rows that have the same edits. It lives as long as its jobs do.
pub struct Run<'a> {
    pub rows: Range<usize>,
    pub edits: Vec<&'a Edit>,
    pub prepared: OnceLock<Result<Prepared<'a>>>,
}

pub enum Work<'a> {
    /// Bytes of one of the step's parts.
    Copy {
        part: usize,
        bytes: Range<u64>,
    },
    /// Reads a run's factors ahead of its blocks, so that no worker waits for them.
    Prepare(Arc<Run<'a>>),
    Compute(Arc<Run<'a>>, Range<usize>),
}

pub struct Job<'a> {
    /// An index into the steps.
    pub step: usize,
    pub work: Work<'a>,
    /// How much of the output it makes.
    pub bytes: u64,
}

pub fn blocks(
    rows: Range<usize>,
    cols: usize,
    backend: Backend,
) -> impl Iterator<Item = Range<usize>> {
    let most = (backend.block_values() / cols).max(1);
    let size = if most < STRIP { most } else { most / STRIP * STRIP };
    rows.clone().step_by(size).map(move |first| first..rows.end.min(first + size))
}

/// The jobs whose first byte of output lies in `share`, in order.
pub fn all<'a>(
    steps: &'a [&'a Step],
    backend: Backend,
    share: Range<u64>,
) -> impl Iterator<Item = Job<'a>> + Send {
    let mut position = 0;
    let groups = steps
        .iter()
        .enumerate()
        .flat_map(move |(index, step)| groups(index, step, backend.for_step(step)));
    let groups = groups.map(move |mut group| {
        group.retain(|job| {
            position += job.bytes;
            share.contains(&(position - job.bytes))
        });
        group
    });
    let mut groups = groups.filter(|group| !group.is_empty()).peekable();
    std::iter::from_fn(move || {
        let group = groups.next()?;
        let ahead = groups.peek().and_then(|next| match &next[0].work {
            Work::Compute(run, _) => {
                Some(Job { step: next[0].step, work: Work::Prepare(run.clone()), bytes: 0 })
            }
            _ => None,
        });
        Some(ahead.into_iter().chain(group))
    })
    .flatten()
}

/// A step's jobs, by part if it is copied and otherwise by run.
fn groups(index: usize, step: &Step, backend: Backend) -> Vec<Vec<Job<'_>>> {
    if step.is_copy() {
        let copies = |(part, len): (usize, u64)| {
            let ranges = (0..len)
                .step_by(COPY_BYTES as usize)
                .map(|first| first..len.min(first + COPY_BYTES));
            ranges
                .map(|bytes| Job {
                    step: index,
                    bytes: bytes.end - bytes.start,
                    work: Work::Copy { part, bytes },
                })
                .collect()
        };
        return step.outputs().iter().map(|part| part.bytes()).enumerate().map(copies).collect();
    }
    let row_bytes = step.to.row_bytes(step.cols) as u64;
    let edges: BTreeSet<_> = step
        .edits
        .iter()
        .flat_map(|edit| [edit.rows.start, edit.rows.end])
        .chain([0, step.rows()])
        .collect();
    let run = |(&start, &end): (&usize, &usize)| {
        let edits = step.edits.iter().filter(|edit| edit.rows.contains(&start)).collect();
        let run = Arc::new(Run { rows: start..end, edits, prepared: OnceLock::new() });
        let job = |rows: Range<usize>| Job {
            step: index,
            bytes: rows.len() as u64 * row_bytes,
            work: Work::Compute(run.clone(), rows),
        };
        blocks(start..end, step.cols, backend).map(job).collect()
    };
    edges.iter().zip(edges.iter().skip(1)).map(run).collect()
}
