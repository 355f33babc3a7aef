//! Shows notes and the progress of fetching on the terminal.

use std::sync::{Mutex, PoisonError};

use indicatif::ProgressBar;
use lorafuse::Event;

use super::terminal::{progress_bar, tell};

pub fn on_terminal() -> impl Fn(&Event) + Send + Sync {
    let shown = Mutex::new(None::<ProgressBar>);
    move |event| {
        let mut shown = shown.lock().unwrap_or_else(PoisonError::into_inner);
        let (verb, progress) = match (event, &*shown) {
            (Event::Checking(progress), _) => ("Checking", progress),
            (Event::Fetching(progress), _) => ("Fetching", progress),
            (Event::Note(note), Some(bar)) => return bar.suspend(|| tell("note", note)),
            (Event::Note(note), None) => return tell("note", note),
            (Event::Idle, _) => return *shown = None,
            _ => return,
        };
        let bar = shown.get_or_insert_with(|| progress_bar(verb));
        bar.set_length(progress.total_bytes());
        bar.set_position(progress.done_bytes());
    }
}
