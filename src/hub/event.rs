//! What a front end is told while its inputs are opened, and how it stops that work.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::common::message::printable;
use crate::exec::Progress;

/// Something to show while inputs are opened. Errors and warnings are returned instead.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// A line for the user, such as which base was chosen or why a download is waiting. Control
    /// characters are escaped.
    Note(String),
    /// Cached files are being compared with their hashes.
    Checking(Progress),
    /// Files are being downloaded.
    Fetching(Progress),
    /// The checking or fetching that was last reported has ended, whether or not it succeeded.
    Idle,
}

type Listener = dyn Fn(&Event) + Send + Sync;

#[derive(Default)]
pub struct Observer {
    pub listener: Option<Box<Listener>>,
    pub cancel: Option<Arc<AtomicBool>>,
}

impl Observer {
    pub fn tell(&self, event: Event) {
        self.listener.iter().for_each(|listener| listener(&event));
    }

    pub fn note(&self, text: &str) {
        self.tell(Event::Note(printable(text)));
    }

    pub fn is_cancelled(&self) -> bool {
        self.cancel.as_ref().is_some_and(|flag| flag.load(Ordering::Relaxed))
    }
}
