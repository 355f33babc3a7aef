//! The command's front end: text or JSON on stdout, everything else on stderr, and an exit code.

use std::io::{self, BufWriter, Write};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use lorafuse::{Inputs, RunOptions, Spelling, Summary};
use serde::Serialize;

use super::frontend::{Frontend, ProgressView};
use super::outcome::{Failure, Text, first_problems, usage_summary};
use super::terminal::{progress_bar, tell};
use super::{events, signals};

/// Prints an outcome in the form that the user asked for. Each method gives the exit code.
#[derive(Clone, Copy)]
pub struct Printer {
    pub as_json: bool,
}

impl Frontend for Printer {
    fn inputs(&self) -> Inputs {
        Inputs::new().on_event(events::on_terminal())
    }

    fn progress(&self, verb: &'static str) -> ProgressView {
        let bar = progress_bar(verb);
        Box::new(move |progress| {
            bar.set_length(progress.total_bytes());
            bar.set_position(progress.done_bytes());
        })
    }

    fn stop_flag(&self) -> lorafuse::Result<Arc<AtomicBool>> {
        signals::stop_flag()
    }

    fn run_options(&self, verb: &'static str) -> RunOptions {
        RunOptions::new().progress(self.progress(verb))
    }

    fn success(&self, text: &Text, summary: Summary) -> u8 {
        let summary = summary.spelled(Spelling::Command);
        summary.warnings().for_each(|warning| tell("warning", warning));
        self.done(text, &summary)
    }

    fn faults(&self, text: &Text, summary: Summary, headline: &str) -> u8 {
        let summary = summary.spelled(Spelling::Command);
        summary.warnings().for_each(|warning| tell("warning", warning));
        self.write(text, &summary).ok();
        tell("error", first_problems(headline, &summary, "--json"));
        1
    }
}

impl Printer {
    /// Work that could not be done.
    pub fn failure(self, failure: &Failure) -> u8 {
        match failure {
            Failure::Usage(error) => {
                self.write(&Text::default(), &usage_summary(error)).ok();
                error.print().ok();
                2
            }
            Failure::Refused(errors) => {
                if self.as_json {
                    write_json(&Summary::of_errors(errors).spelled(Spelling::Command)).ok();
                }
                errors.iter().for_each(|error| tell("error", error.spelled(Spelling::Command)));
                1
            }
        }
    }

    /// A success with no warnings, whose object is the command's own.
    pub fn done(self, text: &Text, object: &impl Serialize) -> u8 {
        match self.write(text, object) {
            // A reader such as `head` may leave when it has seen enough.
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                tell("error", format_args!("the work is done, but cannot be reported: {error}"));
                1
            }
            _ => 0,
        }
    }

    fn write(self, text: &Text, object: &impl Serialize) -> io::Result<()> {
        if self.as_json {
            return write_json(object);
        }
        let mut stdout = io::stdout().lock();
        stdout.write_all(text.as_str().as_bytes())?;
        stdout.flush()
    }
}

fn write_json(object: &impl Serialize) -> io::Result<()> {
    let mut stdout = Escaping(BufWriter::new(io::stdout().lock()));
    serde_json::to_writer_pretty(&mut stdout, object)?;
    writeln!(stdout)?;
    stdout.flush()
}

/// JSON lets the control characters from U+007F up stand as they are, and terminals obey them.
struct Escaping<W>(W);

impl<W: Write> Write for Escaping<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        // serde_json never cuts a character in two.
        let text = str::from_utf8(bytes).map_err(io::Error::other)?;
        let mut written = 0;
        for (at, c) in text.char_indices().filter(|(_, c)| c.is_control() && *c != '\n') {
            write!(self.0, "{}\\u{:04x}", &text[written..at], u32::from(c))?;
            written = at + c.len_utf8();
        }
        self.0.write_all(&bytes[written..])?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}
