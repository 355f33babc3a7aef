//! What a subcommand has to say.

use std::fmt::{Display, Write as _};

use lorafuse::{Error, ErrorKind, Summary};
use serde_json::{Value, json};

use super::terminal::printable;

/// The exit code of a subcommand that has reported its outcome.
pub type Outcome = Result<u8, Failure>;

/// An outcome in words.
#[derive(Default)]
pub struct Text(String);

impl Text {
    /// Adds a line. All text passes through here, so nothing from a file drives the terminal.
    pub fn line(&mut self, line: impl Display) {
        writeln!(self.0, "{}", printable(&line.to_string())).ok();
    }

    /// Adds a labelled line under the headline.
    pub fn fact(&mut self, label: &str, value: impl Display) {
        self.line(format_args!("  {label:<13}{value}"));
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

pub enum Failure {
    Usage(clap::Error),
    /// One error for each input that has any.
    Refused(Vec<Error>),
}

impl Failure {
    pub fn usage(message: impl Display) -> Self {
        let message = printable(&message.to_string());
        let message = format!("{message}\n\nFor more information, try '--help'.\n");
        Self::Usage(clap::Error::raw(clap::error::ErrorKind::InvalidValue, message))
    }

    pub fn is_cancelled(&self) -> bool {
        matches!(self, Self::Refused(errors) if errors[0].kind() == ErrorKind::Cancelled)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Refused(vec![error])
    }
}

/// The headline and the first few problems. `whole_list` says where the user finds all of them.
pub fn first_problems(headline: &str, summary: &Summary, whole_list: &str) -> String {
    const SHOWN: usize = 10;
    let mut lines = vec![printable(headline)];
    lines.extend(summary.problems().take(SHOWN).map(String::from));
    let rest = summary.problems().len().saturating_sub(SHOWN);
    lines.extend((rest > 0).then(|| format!("and {rest} more; {whole_list} lists them all")));
    lines.join("\n  - ")
}

/// Wrong usage, in the form of a [`Summary`].
pub fn usage_summary(error: &clap::Error) -> Value {
    let problem = json!({"kind": "usage", "subject": null, "message": complaint(error)});
    json!({"ok": false, "problems": [problem], "warnings": []})
}

/// The first paragraph of a usage error, on one line. The paragraphs after it are only help.
fn complaint(error: &clap::Error) -> String {
    let text = error.to_string();
    let complaint = text.trim_start_matches("error: ").split("\n\n").next();
    complaint.unwrap_or("").split_whitespace().collect::<Vec<_>>().join(" ")
}
