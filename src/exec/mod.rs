//! The executor: streams steps from a base to a sink, in blocks, on all cores.

mod anchors;
mod backend;
mod jobs;
mod retention;
mod terms;
mod twins;
mod worker;

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;

use backend::Backend;
use worker::Worker;

use crate::adapter::matrix::Recent;
use crate::error::{Error, Result, error};
use crate::format::header::Stored;
use crate::mlx::Tensor;
use crate::mlx::kernel::Sums;
use crate::plan::step::Step;
use crate::{Checkpoint, Fusion};

/// Where a tensor's bytes are.
#[derive(Clone, Copy)]
pub enum Origin<'a> {
    File(&'a Stored),
    Memory(&'a Tensor),
}

impl Origin<'_> {
    pub fn read_at(self, offset: u64, into: &mut [u8]) -> Result<()> {
        match self {
            Self::File(stored) => stored.read_at(offset, into),
            Self::Memory(tensor) => {
                into.copy_from_slice(&tensor.bytes()[offset as usize..][..into.len()]);
                Ok(())
            }
        }
    }
}

/// A model that has passed [`Plan::check_base`](crate::Plan::check_base).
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

/// How far an export has come. In a group, it counts this process's share.
#[derive(Clone, Debug)]
pub struct Progress {
    done: u64,
    total: u64,
}

impl Progress {
    /// The bytes of tensors written so far.
    pub fn done_bytes(&self) -> u64 {
        self.done
    }

    /// The bytes of tensors to write in all.
    pub fn total_bytes(&self) -> u64 {
        self.total
    }
}

pub type Observer = dyn Fn(&Progress) + Send + Sync;

/// How the caller follows and steers a run.
#[derive(Clone, Copy)]
pub struct Control<'a> {
    pub progress: Option<&'a Observer>,
    /// Asked before each job. An error ends the run.
    pub proceed: &'a (dyn Fn() -> Result<()> + Sync),
    /// Which of how many equal shares of the bytes to do.
    pub share: (usize, usize),
}

impl Default for Control<'_> {
    fn default() -> Self {
        Self { progress: None, proceed: &|| Ok(()), share: (0, 1) }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs the steps, and gives the sums of each.
pub fn run(
    fusion: &Fusion,
    steps: &[&Step],
    base: &dyn Base,
    sink: &dyn Sink,
    control: Control,
) -> Result<Vec<Sums>> {
    fusion.device.check()?;
    run_on(Backend::for_device(fusion.device), fusion.thread_count(), steps, base, sink, control)
}

fn run_on(
    backend: Backend,
    threads: usize,
    steps: &[&Step],
    base: &dyn Base,
    sink: &dyn Sink,
    control: Control,
) -> Result<Vec<Sums>> {
    let total: u64 = steps.iter().map(|step| step.output_bytes()).sum();
    let edge = |index: usize| (u128::from(total) * index as u128 / control.share.1 as u128) as u64;
    let share = edge(control.share.0)..edge(control.share.0 + 1);
    let share_bytes = share.end - share.start;
    tracing::debug!(?backend, threads, bytes = share_bytes, "fusing");

    let queue = Mutex::new(jobs::all(steps, backend, share).enumerate());
    let (recent, has_failed, done) = (Recent::default(), AtomicBool::new(false), Mutex::new(0));
    // By job number, so that neither the totals nor the error reported depend on timing.
    let measured = Mutex::new(Vec::<(usize, usize, Sums)>::new());
    let failures = Mutex::new(Vec::<(usize, Error)>::new());
    let work = || {
        while !has_failed.load(Ordering::Relaxed) {
            let Some((number, job)) = lock(&queue).next() else { break };
            let step = steps[job.step];
            let worker =
                Worker { step, backend: backend.for_step(step), base, sink, recent: &recent };
            match (control.proceed)().and_then(|()| worker.perform(job.work)) {
                Ok(sums) => lock(&measured).extend(sums.map(|sums| (number, job.step, sums))),
                Err(error) => {
                    has_failed.store(true, Ordering::Relaxed);
                    lock(&failures).push((number, error));
                }
            }
            if let Some(progress) = control.progress {
                let mut done = lock(&done);
                *done += job.bytes;
                progress(&Progress { done: share_bytes.min(*done), total: share_bytes });
            }
        }
    };
    let has_panicked = thread::scope(|scope| {
        // The caller works too, so a thread that cannot be started only costs time.
        let start =
            |_| thread::Builder::new().name("lorafuse".into()).spawn_scoped(scope, work).ok();
        let helpers: Vec<_> =
            (1..threads.min(steps.len() + (total >> 20) as usize)).filter_map(start).collect();
        work();
        // Joining waits until each has handed its MLX stream back.
        helpers.into_iter().filter_map(|helper| helper.join().err()).count() > 0
    });
    if has_panicked {
        return Err(error!(Mlx, "a worker thread panicked"));
    }
    if let Some((_, error)) = lock(&failures).iter().min_by_key(|(number, _)| *number) {
        return Err(error.clone());
    }

    let mut measured = lock(&measured);
    measured.sort_by_key(|(number, ..)| *number);
    let mut totals = vec![Sums::default(); steps.len()];
    for (_, step, sums) in measured.iter() {
        totals[*step] += *sums;
    }
    Ok(totals)
}
