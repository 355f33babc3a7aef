//! When a failed request is made again. Every wait and count has a bound.

use std::time::{Duration, Instant};

use super::fault::Fault;
use crate::hub::event::Observer;

/// The wait before the first retry. Each further one doubles it.
const FIRST_WAIT: Duration = Duration::from_millis(500);
/// The hub counts requests over five minutes, so it has no need to ask for more.
const LONGEST_WAIT: Duration = Duration::from_secs(300);
/// How often a wait looks whether it has been cancelled.
const POLL: Duration = Duration::from_millis(100);

/// How often a request is repeated after this fault.
fn allowance(fault: &Fault) -> u32 {
    match fault {
        Fault::Status { status, .. } if matches!(status.as_u16(), 408 | 429 | 500..) => 4,
        Fault::Connection(_) => 4,
        // Each of these has already cost a timeout or a whole transfer.
        Fault::Silence(_) | Fault::Damaged(_) | Fault::Xet(_) => 1,
        Fault::Status { .. } | Fault::Nonsense(_) | Fault::Cache(_) | Fault::Cancelled => 0,
    }
}

pub struct Retries<'a> {
    /// What is being fetched.
    subject: &'a str,
    observer: &'a Observer,
    /// The retries that have been made, by the kind of fault that caused each.
    made: Vec<std::mem::Discriminant<Fault>>,
}

impl<'a> Retries<'a> {
    pub fn new(subject: &'a str, observer: &'a Observer) -> Self {
        Self { subject, observer, made: Vec::new() }
    }

    /// Waits until the next attempt is due, or gives the fault back if there is to be none.
    pub fn wait(&mut self, fault: Fault) -> Result<(), Fault> {
        let kind = std::mem::discriminant(&fault);
        let count = self.made.iter().filter(|made| **made == kind).count() as u32;
        let wait = match fault {
            Fault::Status { retry_after: Some(wait), .. } => wait,
            _ => FIRST_WAIT * (1 << count),
        };
        if count >= allowance(&fault) || wait > LONGEST_WAIT {
            return Err(fault);
        }
        self.made.push(kind);
        self.observer.note(&format!("{}: {fault}; trying again in {wait:?}", self.subject));
        let due = Instant::now() + wait;
        while !self.observer.is_cancelled() {
            let Some(left) = due.checked_duration_since(Instant::now()) else { return Ok(()) };
            std::thread::sleep(left.min(POLL));
        }
        Err(Fault::Cancelled)
    }

    /// Starts the count afresh, for a transfer that got further than ever before.
    pub fn reset(&mut self) {
        self.made.clear();
    }

    /// Repeats a request until it succeeds or its retries run out.
    pub fn run<T>(mut self, request: impl Fn() -> Result<T, Fault>) -> Result<T, Fault> {
        loop {
            match request() {
                Ok(value) => return Ok(value),
                Err(fault) => self.wait(fault)?,
            }
        }
    }
}
