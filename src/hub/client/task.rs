//! Reports the work on several files as one count of bytes, and stops it if it is cancelled.

use std::cell::Cell;

use super::fault::{Fault, Proceed};
use super::listing::Entry;
use crate::exec::Progress;
use crate::hub::event::{Event, Observer};

pub struct Task<'a> {
    event: fn(Progress) -> Event,
    observer: &'a Observer,
    total: u64,
    done: Cell<u64>,
}

impl<'a> Task<'a> {
    pub fn new<'e>(
        event: fn(Progress) -> Event,
        entries: impl Iterator<Item = &'e Entry>,
        observer: &'a Observer,
    ) -> Self {
        let total = entries.map(|entry| entry.size).fold(0, u64::saturating_add);
        Self { event, observer, total, done: Cell::new(0) }
    }

    /// Does the work on one file, which says how many of the file's bytes it has done.
    pub fn step<T>(
        &self,
        entry: &Entry,
        work: impl FnOnce(Proceed) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        let before = self.done.replace(self.done.get().saturating_add(entry.size));
        let proceed = |bytes: u64| {
            let done = before.saturating_add(bytes.min(entry.size));
            self.observer.tell((self.event)(Progress { done, total: self.total }));
            if self.observer.is_cancelled() { Err(Fault::Cancelled) } else { Ok(()) }
        };
        proceed(0)?;
        work(&proceed)
    }
}

impl Drop for Task<'_> {
    fn drop(&mut self) {
        self.observer.tell(Event::Idle);
    }
}
