//! Work that all ranks do at once, and that fails for all if it fails for one.
//!
//! A rank's share can take far longer than the timeout, so the ranks do not wait for each other's
//! results. They exchange a small status several times a second, and the timeout applies to that.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use crate::common::error::{Result, bail, ensure, error};
use crate::common::message::Message;
use crate::mlx::link::Link;

const BEAT: Duration = Duration::from_millis(50);
/// Every status has this length, so ranks that are out of step still read whole ones.
const FRAME: usize = 1024;
const HEAD: usize = 12;

#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    Agree = 1,
    Stage,
    Write,
    Publish,
}

const WORKING: u8 = 0;
const DONE: u8 = 1;
const FAILED: u8 = 2;

struct Status {
    phase: u8,
    state: u8,
    /// Grows while the work advances.
    ticks: u64,
    /// The work's note to the others, or its error.
    text: String,
}

impl Status {
    fn encode(&self) -> Vec<u8> {
        let text = &self.text.as_bytes()[..self.text.len().min(FRAME - HEAD)];
        let mut frame = [
            &[self.phase, self.state][..],
            &(text.len() as u16).to_le_bytes(),
            &self.ticks.to_le_bytes(),
            text,
        ]
        .concat();
        frame.resize(FRAME, 0);
        frame
    }

    fn decode(frame: &[u8]) -> Self {
        let len = usize::from(u16::from_le_bytes([frame[2], frame[3]])).min(FRAME - HEAD);
        let text = String::from_utf8_lossy(&frame[HEAD..HEAD + len]).into_owned();
        Self {
            phase: frame[0],
            state: frame[1],
            ticks: bytemuck::pod_read_unaligned(&frame[4..HEAD]),
            text,
        }
    }
}

/// What work calls as it goes, to show that it is alive and to learn whether it should stop.
pub type Proceed<'a> = &'a (dyn Fn() -> Result<()> + Sync);

/// Runs `work`, which gives a value and a short note. Returns the value and every rank's note.
pub fn together<T: Send>(
    link: &Link,
    phase: Phase,
    work: impl FnOnce(Proceed) -> Result<(T, String)> + Send,
) -> Result<(T, Vec<String>)> {
    let (ticks, should_stop) = (AtomicU64::new(0), AtomicBool::new(false));
    let proceed = || {
        ticks.fetch_add(1, Ordering::Relaxed);
        ensure!(!should_stop.load(Ordering::Relaxed), Distributed, "another rank failed");
        Ok(())
    };
    thread::scope(|scope| {
        let (done, outcomes) = mpsc::channel();
        let worker =
            thread::Builder::new().spawn_scoped(scope, move || drop(done.send(work(&proceed))));
        let mut outcome = None;
        let mut watch = Watch(vec![(0, Instant::now()); link.size]);
        let result = loop {
            match outcome {
                None => match outcomes.recv_timeout(BEAT) {
                    Err(mpsc::RecvTimeoutError::Timeout) => {}
                    ended => {
                        outcome = Some(ended.unwrap_or_else(|_| {
                            Err(error!(Distributed, "a thread could not start, or panicked"))
                        }))
                    }
                },
                Some(_) => thread::sleep(BEAT),
            }
            let (state, text) = match &outcome {
                None => (WORKING, String::new()),
                Some(Ok((_, note))) => (DONE, note.clone()),
                Some(Err(error)) => (FAILED, error.problems()[0].message.to_shared()),
            };
            let own =
                Status { phase: phase as u8, state, ticks: ticks.load(Ordering::Relaxed), text };
            match (watch.exchange(link, &own), outcome.take()) {
                (_, Some(Err(error))) | (Err(error), _) => break Err(error),
                (Ok(Some(notes)), Some(Ok((value, _)))) => break Ok((value, notes)),
                (Ok(_), so_far) => outcome = so_far,
            }
        };
        should_stop.store(true, Ordering::Relaxed);
        worker.map(|worker| worker.join().ok()).ok();
        result
    })
}

/// Each rank's last count of ticks, and when it was first seen.
struct Watch(Vec<(u64, Instant)>);

impl Watch {
    /// All notes, once every rank is done.
    fn exchange(&mut self, link: &Link, own: &Status) -> Result<Option<Vec<String>>> {
        let all: Vec<_> =
            link.all_gather(&own.encode())?.iter().map(|frame| Status::decode(frame)).collect();
        for (rank, (status, (ticks, since))) in all.iter().zip(&mut self.0).enumerate() {
            if status.phase != own.phase {
                return Err(link.abandon(error!(Distributed, "rank {rank} is doing something else; run the same program, of the same version, on all ranks")));
            } else if status.state == FAILED {
                let cause = Message::from_shared(&status.text);
                bail!(Distributed, "rank {rank} failed: {}", cause.marked());
            } else if status.ticks != *ticks || status.state == DONE {
                (*ticks, *since) = (status.ticks, Instant::now());
            } else if since.elapsed() > link.timeout {
                let timeout = link.timeout;
                let error = error!(
                    Distributed,
                    "rank {rank} has made no progress for {timeout:?}; check its disks, or allow more time"
                );
                // Each rank has its own clock, so the others may not know yet.
                let text = error.problems()[0].message.to_shared();
                link.all_gather(&Status { state: FAILED, text, ..*own }.encode()).ok();
                return Err(link.abandon(error));
            }
        }
        Ok(all
            .iter()
            .all(|status| status.state == DONE)
            .then(|| all.into_iter().map(|status| status.text).collect()))
    }
}
