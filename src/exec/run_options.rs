//! How a caller follows and stops a run.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::{Observer, Progress};
use crate::common::error::{Result, ensure};

/// How the caller follows and stops one load, fusion in memory, swap or verification.
#[derive(Clone, Default)]
#[must_use]
pub struct RunOptions {
    pub(crate) progress: Option<Arc<Observer>>,
    cancel: Option<Arc<AtomicBool>>,
    writes_files: bool,
}

impl RunOptions {
    /// The work runs to its end, and nothing is reported until then.
    pub fn new() -> Self {
        Self::default()
    }

    /// Calls `progress` as the work goes on, from one worker at a time.
    pub fn progress(mut self, progress: impl Fn(&Progress) + Send + Sync + 'static) -> Self {
        self.progress = Some(Arc::new(progress));
        self
    }

    /// Stops soon after `flag` is set, changes nothing, and returns an error of the kind
    /// [`Cancelled`](crate::ErrorKind::Cancelled). A signal handler may set it.
    pub fn cancel_on(mut self, flag: Arc<AtomicBool>) -> Self {
        self.cancel = Some(flag);
        self
    }

    /// For work whose result is files, which changes only what an interruption says.
    pub(crate) fn writing_files(self) -> Self {
        Self { writes_files: true, ..self }
    }

    pub(crate) fn proceed(&self) -> Result<()> {
        let is_cancelled = self.cancel.as_ref().is_some_and(|flag| flag.load(Ordering::Relaxed));
        let done = if self.writes_files { "written" } else { "changed" };
        ensure!(!is_cancelled, Cancelled, "interrupted; nothing was {done}");
        Ok(())
    }
}

impl fmt::Debug for RunOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RunOptions").finish_non_exhaustive()
    }
}
