//! The one way in which the library spreads work over threads.

use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{panic, thread};

use rustix::process::{Resource, getrlimit};

use super::error::Result;

/// The address space that one thread is allowed. Most of it is the arena that glibc reserves.
const ADDRESS_SPACE_PER_THREAD: u64 = 256 << 20;

/// How many threads to work on: as many as were asked for, or else one for each core.
///
/// Under `ulimit -v` the number is lowered to what fits in the address space, because a small
/// allocation that fails ends the process.
pub fn count(wanted: Option<usize>) -> usize {
    let cores = || thread::available_parallelism().map_or(1, NonZeroUsize::get);
    let fitting = getrlimit(Resource::As).current.unwrap_or(u64::MAX) / ADDRESS_SPACE_PER_THREAD;
    wanted.unwrap_or_else(cores).min(fitting.max(1) as usize)
}

/// Locks a mutex whose value stays valid even if a thread panicked while holding it.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Applies `work` to every item on up to `threads` threads, and keeps the results that are `Some`.
///
/// The results are in the order of the items. After a failure no further item is started, and the
/// error is that of the earliest item that failed, so neither outcome depends on timing. All threads
/// have ended when this returns, since a process that exits with a thread inside MLX may crash.
pub fn filter_map<I: Iterator + Send, T: Send>(
    threads: usize,
    items: I,
    work: impl Fn(I::Item) -> Result<Option<T>> + Sync,
) -> Result<Vec<T>> {
    let (queue, has_failed) = (Mutex::new(items.enumerate()), AtomicBool::new(false));
    let span = tracing::Span::current();
    let serve = || {
        let _span = span.enter();
        let mut results = Vec::new();
        while !has_failed.load(Ordering::Relaxed) {
            let Some((number, item)) = lock(&queue).next() else { break };
            let result = work(item);
            has_failed.fetch_or(result.is_err(), Ordering::Relaxed);
            results.extend(result.transpose().map(|result| (number, result)));
        }
        results
    };
    let mut results = thread::scope(|scope| {
        // The caller works too, so a thread that cannot be started only costs time.
        let start = |_| thread::Builder::new().name("lorafuse".into()).spawn_scoped(scope, serve);
        let helpers: Vec<_> = (1..threads).flat_map(start).collect();
        let mut results = serve();
        for helper in helpers {
            results.extend(helper.join().unwrap_or_else(|cause| panic::resume_unwind(cause)));
        }
        results
    });
    results.sort_by_key(|(number, _)| *number);
    results.into_iter().map(|(_, result)| result).collect()
}
