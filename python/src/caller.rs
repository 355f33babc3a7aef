//! The front end for a call from Python.
//!
//! The job runs on a thread of its own. The calling thread waits without the GIL, and takes it only
//! to look for signals and to do what the job asks: it alone gets Ctrl-C, and MLX's streams and a
//! notebook's output belong to it.

use std::cell::RefCell;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{panic, thread};

use lorafuse::{
    Error, ErrorKind, Event, Inputs, Progress, Result, RunOptions, Spelling, Summary, TensorInfo,
};
use pyo3::prelude::*;
use serde::Serialize;

use crate::buffer::NewBuffer;
use crate::cli::frontend::{Frontend, ProgressView};
use crate::cli::outcome::{Failure, Text, first_problems, usage_summary};

/// How often signals are looked for, and progress is shown.
const TICK: Duration = Duration::from_millis(50);
/// As much as the command's main thread has.
const STACK_BYTES: usize = 8 << 20;

/// The summary as JSON, the outcome in words and, if the job failed, the message that says why.
#[derive(Default, IntoPyObject)]
pub struct Answer(Option<String>, String, String);

impl Answer {
    fn new(summary: &impl Serialize, text: &Text, complaint: String) -> Self {
        let json = serde_json::to_string(summary).expect("a summary's keys are strings");
        Self(Some(json), text.as_str().into(), complaint)
    }

    fn of_failure(failure: &Failure) -> Self {
        match failure {
            Failure::Usage(error) => Self::new(&usage_summary(error), &Text::default(), "".into()),
            Failure::Refused(errors) => {
                let lines = errors.iter().map(|it| it.spelled(Spelling::Python).to_string());
                let summary = Summary::of_errors(errors).spelled(Spelling::Python);
                Self::new(&summary, &Text::default(), lines.collect::<Vec<_>>().join("\n"))
            }
        }
    }
}

/// Something to do on the calling thread with the host, which is the package's `Host`.
type Request = Box<dyn FnOnce(&Bound<PyAny>) -> PyResult<()> + Send>;

#[derive(Clone)]
struct Requests(Sender<Request>);

impl Requests {
    fn send(&self, request: impl FnOnce(&Bound<PyAny>) -> PyResult<()> + Send + 'static) {
        self.0.send(Box::new(request)).ok();
    }
}

/// A line of progress, which is erased when this is dropped.
struct Bar {
    requests: Requests,
    verb: &'static str,
    shown_at: Mutex<Option<Instant>>,
}

impl Bar {
    fn new(requests: &Requests, verb: &'static str) -> Self {
        Self { requests: requests.clone(), verb, shown_at: Mutex::default() }
    }

    fn show(&self, progress: &Progress) {
        let mut shown_at = self.shown_at.lock().unwrap_or_else(PoisonError::into_inner);
        if shown_at.is_none_or(|time| time.elapsed() >= TICK) {
            *shown_at = Some(Instant::now());
            let values = (self.verb, progress.done_bytes(), progress.total_bytes());
            self.requests.send(move |host| host.call_method1("progress", values).map(drop));
        }
    }
}

impl Drop for Bar {
    fn drop(&mut self) {
        self.requests.send(|host| host.call_method0("erase").map(drop));
    }
}

pub struct Caller {
    requests: Requests,
    stop: Arc<AtomicBool>,
    answer: RefCell<Answer>,
}

impl Caller {
    /// Runs a job to its end. An exception, such as `KeyboardInterrupt`, stops the job, and is
    /// raised once the job has cleaned up.
    pub fn serve<T: Send>(
        host: &Bound<PyAny>,
        job: impl FnOnce(&Self) -> Result<T, Failure> + Send,
    ) -> PyResult<(Answer, Option<T>)> {
        let (sender, mut receiver) = mpsc::channel::<Request>();
        let stop = Arc::new(AtomicBool::new(false));
        let caller =
            Self { requests: Requests(sender), stop: stop.clone(), answer: RefCell::default() };
        let work = move || match job(&caller) {
            Ok(value) => (caller.answer.take(), Some(value)),
            Err(failure) => (Answer::of_failure(&failure), None),
        };
        thread::scope(|scope| {
            let worker =
                thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, work)?;
            let (py, mut raised) = (host.py(), None);
            loop {
                let receiver = &mut receiver;
                let done = match py.detach(move || receiver.recv_timeout(TICK)) {
                    Ok(request) => request(host),
                    Err(RecvTimeoutError::Timeout) if !worker.is_finished() => Ok(()),
                    Err(RecvTimeoutError::Timeout | RecvTimeoutError::Disconnected) => break,
                };
                if let Err(exception) = done.and_then(|()| py.check_signals()) {
                    stop.store(true, Ordering::Relaxed);
                    raised.get_or_insert(exception);
                }
            }
            let outcome = py.detach(|| worker.join()).unwrap_or_else(|it| panic::resume_unwind(it));
            raised.map_or(Ok(outcome), Err)
        })
    }

    /// The memory for a tensor of the result.
    pub fn allocate(&self, tensor: &TensorInfo) -> Result<NewBuffer> {
        let ((sender, receiver), tensor) = (mpsc::channel(), tensor.clone());
        self.requests.send(move |host| {
            sender.send(NewBuffer::allocate(host, &tensor)?).ok();
            Ok(())
        });
        // If the host raises an exception, the user sees that and not this error.
        receiver.recv().map_err(|_| Error::new(ErrorKind::Cancelled, "interrupted"))
    }
}

impl Frontend for Caller {
    fn inputs(&self) -> Inputs {
        let (requests, shown) = (self.requests.clone(), Mutex::new(None::<Bar>));
        Inputs::new().cancel_on(self.stop.clone()).on_event(move |event| {
            let mut shown = shown.lock().unwrap_or_else(PoisonError::into_inner);
            let (verb, progress) = match event.clone() {
                Event::Checking(progress) => ("Checking", progress),
                Event::Fetching(progress) => ("Fetching", progress),
                Event::Note(note) => {
                    return requests.send(|host| host.call_method1("note", (note,)).map(drop));
                }
                Event::Idle => return *shown = None,
                _ => return,
            };
            shown.get_or_insert_with(|| Bar::new(&requests, verb)).show(&progress);
        })
    }

    fn progress(&self, verb: &'static str) -> ProgressView {
        let bar = Bar::new(&self.requests, verb);
        Box::new(move |progress| bar.show(progress))
    }

    fn stop_flag(&self) -> Result<Arc<AtomicBool>> {
        Ok(self.stop.clone())
    }

    fn run_options(&self, verb: &'static str) -> RunOptions {
        RunOptions::new().progress(self.progress(verb)).cancel_on(self.stop.clone())
    }

    fn success(&self, text: &Text, summary: Summary) -> u8 {
        self.answer.replace(Answer::new(&summary.spelled(Spelling::Python), text, "".into()));
        0
    }

    fn faults(&self, text: &Text, summary: Summary, headline: &str) -> u8 {
        let summary = summary.spelled(Spelling::Python);
        let complaint = first_problems(headline, &summary, "Error.problems");
        self.answer.replace(Answer::new(&summary, text, complaint));
        1
    }
}
