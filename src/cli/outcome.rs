//! What a subcommand has to say, as text and as JSON, and how the process ends.

use std::fmt::{Display, Write as _};
use std::io::{self, Write};

use lorafuse::{Error, ErrorKind};
use serde_json::{Map, Value, json};

use super::terminal::{printable, tell};

#[derive(Default)]
pub struct Outcome {
    text: String,
    fields: Map<String, Value>,
    pub warnings: Vec<String>,
    is_silent: bool,
}

impl Outcome {
    /// A success that another process reports.
    pub fn silent() -> Self {
        Self { is_silent: true, ..Self::default() }
    }

    /// Adds a line of text. All text passes through here, so nothing from a file drives the terminal.
    pub fn line(&mut self, line: impl Display) {
        writeln!(self.text, "{}", printable(&line.to_string())).ok();
    }

    /// Adds a labelled line under the headline.
    pub fn fact(&mut self, label: &str, value: impl Display) {
        self.line(format_args!("  {label:<13}{value}"));
    }

    /// Sets a field of the JSON object.
    pub fn set(&mut self, name: &str, value: impl Into<Value>) {
        self.fields.insert(name.into(), value.into());
    }
}

pub enum Failure {
    Usage(clap::Error),
    /// One error for each input that has any.
    Refused(Vec<Error>),
    /// The work was done, and found these problems in what it examined.
    Found {
        outcome: Box<Outcome>,
        message: String,
        problems: Vec<Value>,
    },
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

    fn take_outcome(&mut self) -> Outcome {
        match self {
            Self::Found { outcome, .. } => std::mem::take(outcome),
            _ => Outcome::default(),
        }
    }

    fn print(&self) {
        match self {
            Self::Usage(error) => drop(error.print()),
            Self::Refused(errors) => errors.iter().for_each(|error| tell("error", error)),
            Self::Found { message, .. } => tell("error", message),
        }
    }

    fn problems(&self) -> Vec<Value> {
        match self {
            Self::Usage(error) => {
                // The first paragraph is the complaint, and the rest is help.
                let text = error.to_string();
                let complaint = text.trim_start_matches("error: ").split("\n\n").next();
                let words: Vec<_> = complaint.unwrap_or("").split_whitespace().collect();
                vec![json!({"kind": "usage", "subject": null, "message": words.join(" ")})]
            }
            Self::Refused(errors) => {
                let problems = errors.iter().flat_map(Error::problems).map(|problem| {
                    let (subject, message) = (problem.subject(), problem.message());
                    json!({"kind": json_name(problem.kind()), "subject": subject, "message": message})
                });
                problems.collect()
            }
            Self::Found { problems, .. } => problems.clone(),
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Refused(vec![error])
    }
}

/// The name of one of the library's enum variants in snake case. Those names are permanent too.
pub fn json_name(variant: impl std::fmt::Debug) -> String {
    let mut name = String::new();
    for letter in format!("{variant:?}").chars() {
        if letter.is_uppercase() && !name.is_empty() {
            name.push('_');
        }
        name.push(letter.to_ascii_lowercase());
    }
    name
}

/// Prints everything, and gives the exit code.
pub fn finish(result: Result<Outcome, Failure>, as_json: bool) -> u8 {
    let (outcome, failure) = match result {
        Ok(outcome) if outcome.is_silent => return 0,
        Ok(outcome) => (outcome, None),
        Err(mut failure) => (failure.take_outcome(), Some(failure)),
    };
    let warnings: Vec<_> = outcome.warnings.iter().map(|warning| printable(warning)).collect();
    warnings.iter().for_each(|warning| tell("warning", warning));
    let text = if as_json {
        let problems = failure.as_ref().map(Failure::problems).unwrap_or_default();
        let mut object = Map::new();
        object.insert("ok".into(), failure.is_none().into());
        object.insert("problems".into(), problems.into());
        object.insert("warnings".into(), warnings.into());
        object.extend(outcome.fields);
        json_text(&object.into())
    } else {
        outcome.text
    };
    let mut stdout = io::stdout().lock();
    let written = stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush());
    failure.iter().for_each(Failure::print);
    match (failure, written) {
        (Some(Failure::Usage(_)), _) => 2,
        (Some(_), _) => 1,
        // A reader such as `head` may leave when it has seen enough.
        (None, Err(error)) if error.kind() != io::ErrorKind::BrokenPipe => {
            tell("error", format_args!("the work is done, but cannot be reported: {error}"));
            1
        }
        (None, _) => 0,
    }
}

/// JSON lets the control characters from U+007F up stand as they are, and terminals obey them.
fn json_text(value: &Value) -> String {
    let mut text = String::new();
    for c in format!("{value:#}\n").chars() {
        if c.is_control() && c != '\n' {
            write!(text, "\\u{:04x}", u32::from(c)).ok();
        } else {
            text.push(c);
        }
    }
    text
}
