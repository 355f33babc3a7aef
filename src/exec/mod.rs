//! The executor: streams steps from a base to a sink, in blocks, on all cores.

mod anchors;
mod backend;
mod bands;
mod jobs;
mod mixing;
mod not_finite;
mod perform;
pub mod retention;
mod run_options;
mod terms;
pub mod tied;
mod worker;

use std::ops::Range;
use std::sync::Mutex;

pub use run_options::RunOptions;

use crate::common::error::Result;
use crate::common::threads;
use crate::container::Checkpoint;
use crate::io::header::Stored;
use crate::mlx::kernel::Sums;
use crate::plan::options::Options;
use crate::plan::step::Step;
use crate::update::factor::cache::Cache;
use backend::Backend;
use jobs::Job;
use worker::Worker;

/// Where a tensor's bytes are.
#[derive(Clone, Copy)]
pub enum Origin<'a> {
    File(&'a Stored),
    Memory(&'a [u8]),
}

impl Origin<'_> {
    pub fn read_at(self, offset: u64, into: &mut [u8]) -> Result<()> {
        match self {
            Self::File(stored) => stored.read_at(offset, into),
            Self::Memory(bytes) => {
                into.copy_from_slice(&bytes[offset as usize..][..into.len()]);
                Ok(())
            }
        }
    }
}

/// A model that has passed `Plan::check_base`.
pub trait Base: Sync {
    fn origin(&self, name: &str) -> Result<Origin<'_>>;
}

impl Base for Checkpoint {
    fn origin(&self, name: &str) -> Result<Origin<'_>> {
        self.tensor(name).map(Origin::File)
    }
}

/// Takes each byte of each output tensor once, in any order. Offsets count from the tensor's start.
pub trait Sink: Sync {
    fn write(&self, name: &str, offset: u64, bytes: &[u8]) -> Result<()>;
    fn copy(&self, name: &str, origin: Origin, bytes: Range<u64>) -> Result<()>;
}

/// How far some work or a download has come. In a group, an export counts this process's share.
#[derive(Clone, Debug)]
pub struct Progress {
    pub(crate) done: u64,
    pub(crate) total: u64,
}

impl Progress {
    /// The bytes that are done so far. A fusion counts those of the tensors that it writes, and
    /// a verification those of the tensors that it compares.
    pub fn done_bytes(&self) -> u64 {
        self.done
    }

    /// The bytes to do in all.
    pub fn total_bytes(&self) -> u64 {
        self.total
    }
}

pub type Observer = dyn Fn(&Progress) + Send + Sync;

/// Adds up the bytes that workers have done, and tells the caller's observer.
pub struct Meter<'a> {
    observer: Option<&'a Observer>,
    done: Mutex<u64>,
    total: u64,
}

impl<'a> Meter<'a> {
    pub fn new(observer: Option<&'a Observer>, total: u64) -> Self {
        Self { observer, done: Mutex::new(0), total }
    }

    pub fn add(&self, bytes: u64) {
        if let Some(observer) = self.observer {
            let mut done = threads::lock(&self.done);
            *done += bytes;
            observer(&Progress { done: self.total.min(*done), total: self.total });
        }
    }
}

/// How the caller follows and steers a run.
#[derive(Clone, Copy)]
pub struct Control<'a> {
    pub progress: Option<&'a Observer>,
    /// Asked before each job. An error ends the run.
    pub proceed: &'a (dyn Fn() -> Result<()> + Sync),
    /// The index of this process's share of the bytes, and the number of equal shares.
    pub share: (usize, usize),
}

/// Runs the steps. For each, it returns the sums that measure how much of its update survived
/// rounding.
pub fn run(
    options: &Options,
    steps: &[&Step],
    base: &dyn Base,
    sink: &dyn Sink,
    control: Control,
) -> Result<Vec<Sums>> {
    let _span = tracing::debug_span!("execute", steps = steps.len()).entered();
    options.device.check()?;
    let (backend, threads) = (Backend::for_device(options.device), threads::count(options.threads));
    // A weight that keeps a transposed format is worked on as it is stored.
    let turned: Vec<_> = steps.iter().map(|step| step.as_stored().map(Box::new)).collect();
    let steps: Vec<_> =
        turned.iter().zip(steps).map(|(it, step)| it.as_deref().unwrap_or(step)).collect();
    let total: u64 = steps.iter().map(|step| step.output_bytes()).sum();
    let edge = |index: usize| (u128::from(total) * index as u128 / control.share.1 as u128) as u64;
    let share = edge(control.share.0)..edge(control.share.0 + 1);
    let share_bytes = share.end - share.start;
    tracing::debug!(?backend, threads, bytes = share_bytes, "fusing");

    let (cache, meter) = (Cache::default(), Meter::new(control.progress, share_bytes));
    let work = |job: Job| {
        (control.proceed)()?;
        let step = steps[job.step];
        let worker = Worker { step, backend: backend.for_step(step), base, sink, cache: &cache };
        let sums = perform::perform(&worker, job.work)?;
        meter.add(job.bytes);
        Ok(sums.map(|sums| (job.step, sums)))
    };
    let threads = threads.min(steps.len() + (total >> 20) as usize);
    let mut totals = vec![Sums::default(); steps.len()];
    for (step, sums) in threads::filter_map(threads, jobs::all(&steps, backend, share), work)? {
        totals[step] += sums;
    }
    Ok(totals)
}
