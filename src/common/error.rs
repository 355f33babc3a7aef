//! The library's error: one or more problems, each with a stable kind.

use std::collections::HashMap;
use std::path::Path;
use std::{fmt, io};

pub(crate) use super::message::printable;
use super::message::{Message, Spelling};

/// The result of a call into this library.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, for programs. Messages may be reworded; kinds stay, and so does their order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorKind {
    /// A value passed by the caller is out of range or does not fit another.
    InvalidArgument,
    /// A file or folder that was named does not exist.
    NotFound,
    /// Reading or writing failed, or an input changed while it was in use.
    Io,
    /// The base model's files are damaged or contradict each other.
    InvalidCheckpoint,
    /// The adapter's files are damaged or contradict each other.
    InvalidAdapter,
    /// The input is sound, but cannot be fused, stored or done here.
    Unsupported,
    /// An input is past a stated limit.
    Limit,
    /// The base's Conv1D layout is in doubt, or is not the one that the adapter was made for.
    Layout,
    /// The adapter does not fit this base, or two adapters do not fit each other.
    Mismatch,
    /// A factor, a scale or a result is infinite or not a number.
    NotFinite,
    /// Rounding kept less of the update than the caller required.
    UpdateLost,
    /// The destination exists or may not be replaced.
    Destination,
    /// There is not enough memory for a tensor or a file's contents.
    OutOfMemory,
    /// MLX refused or failed an operation.
    Mlx,
    /// Another process of the group is absent, failed, stalled or disagrees.
    Distributed,
    /// The caller stopped the work.
    Cancelled,
}

/// One thing that is wrong.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
pub struct Problem {
    kind: ErrorKind,
    subject: Option<String>,
    pub(crate) message: Message,
}

impl Problem {
    /// The kind of this problem.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The tensor, module or config field that it is about, if it is about one.
    pub fn subject(&self) -> Option<&str> {
        self.subject.as_deref()
    }

    /// The cause and the remedy, on one line, with control characters escaped.
    pub fn message(&self) -> &str {
        self.message.as_str()
    }

    /// The message without its subject and its numbers. Problems that have the same pattern are
    /// folded into one line.
    fn pattern(&self) -> String {
        let subject = self.subject.as_deref().unwrap_or("\0");
        self.message().replace(subject, "").replace(|c: char| c.is_ascii_digit(), "")
    }
}

/// Everything that stopped a call. Displaying it folds many like problems into one line.
#[derive(Clone, PartialEq, Eq)]
pub struct Error {
    /// Sorted, and never empty.
    problems: Vec<Problem>,
}

impl Error {
    /// An error of one problem, for implementations of this crate's traits.
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        let message = Message::new(&message.to_string());
        Self { problems: vec![Problem { kind, subject: None, message }] }
    }

    /// The kind of the first problem.
    pub fn kind(&self) -> ErrorKind {
        self.problems[0].kind
    }

    /// Every problem, sorted by kind and subject. There is at least one.
    pub fn problems(&self) -> &[Problem] {
        &self.problems
    }

    /// The same error, with the options that its messages name spelled for another front end.
    #[must_use]
    pub fn spelled(&self, spelling: Spelling) -> Self {
        let spelled = |problem: &Problem| Problem {
            message: problem.message.spelled(spelling),
            ..problem.clone()
        };
        Self { problems: self.problems.iter().map(spelled).collect() }
    }

    /// The text to quote in another message. Unlike `Display`, it keeps every spelling of an option.
    pub(crate) fn marked(&self) -> String {
        self.folded(Message::marked)
    }

    /// All problems, with many like ones folded into one line.
    fn folded(&self, text: fn(&Message) -> &str) -> String {
        let mut groups: Vec<Vec<&Problem>> = Vec::new();
        let mut places = HashMap::new();
        for problem in &self.problems {
            let at = *places.entry(problem.pattern()).or_insert(groups.len());
            if at == groups.len() {
                groups.push(Vec::new());
            }
            groups[at].push(problem);
        }
        let mut lines = Vec::new();
        for group in groups {
            if group.len() <= 4 {
                lines.extend(group.iter().map(|problem| text(&problem.message).to_owned()));
                continue;
            }
            let others = group[1..].iter().filter_map(|problem| problem.subject());
            let examples = printable(&others.take(3).collect::<Vec<_>>().join(", "));
            let (first, more) = (text(&group[0].message), group.len() - 1);
            lines.push(format!("{first} (and {more} more like it, such as {examples})"));
        }
        match lines.as_slice() {
            [only] => only.clone(),
            _ => format!("{} problems:\n  - {}", self.problems.len(), lines.join("\n  - ")),
        }
    }

    pub(crate) fn about(mut self, subject: &str) -> Self {
        for problem in &mut self.problems {
            problem.subject.get_or_insert_with(|| subject.to_owned());
        }
        self
    }

    /// Says which file or adapter the problems are in.
    pub(crate) fn within(mut self, place: impl fmt::Display) -> Self {
        for problem in &mut self.problems {
            problem.message = Message::new(&format!("{place}: {}", problem.message.marked()));
        }
        self
    }

    /// Like `within`, but asks `place_of` for the place of each problem's subject, and leaves the
    /// problem alone if there is none.
    pub(crate) fn within_by_subject<P: fmt::Display>(
        mut self,
        place_of: impl Fn(&str) -> Option<P>,
    ) -> Self {
        for problem in &mut self.problems {
            if let Some(place) = problem.subject().and_then(&place_of) {
                problem.message = Message::new(&format!("{place}: {}", problem.message.marked()));
            }
        }
        self
    }

    pub(crate) fn out_of_memory(cause: impl fmt::Display) -> Self {
        let remedy = "free some, or work on one stage or with fewer threads";
        Self::new(ErrorKind::OutOfMemory, format_args!("memory ran out ({cause}); {remedy}"))
    }

    pub(crate) fn io(action: &str, path: &Path, error: &io::Error) -> Self {
        let (kind, remedy) = match error.kind() {
            io::ErrorKind::NotFound => (ErrorKind::NotFound, "; check the path"),
            io::ErrorKind::PermissionDenied => (ErrorKind::Io, "; check its permissions"),
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
                (ErrorKind::Io, "; free some space, or use another disk")
            }
            io::ErrorKind::ReadOnlyFilesystem => (ErrorKind::Io, "; choose another output"),
            io::ErrorKind::FileTooLarge => {
                (ErrorKind::Io, "; raise `ulimit -f`, or use another file system")
            }
            _ => (ErrorKind::Io, ""),
        };
        Self::new(kind, format_args!("cannot {action} {}: {error}{remedy}", path.display()))
    }
}

/// A vector whose size comes from a file. `vec!` would abort the process if it did not fit.
pub(crate) fn zeros<T: bytemuck::Zeroable>(count: usize) -> Result<Vec<T>> {
    bytemuck::try_zeroed_vec(count).map_err(|()| {
        let bytes = count.saturating_mul(size_of::<T>());
        Error::out_of_memory(format_args!("cannot allocate {bytes} bytes"))
    })
}

/// Joins the problems of several errors, or gives `None` if there are none.
fn joined(errors: Vec<Error>) -> Option<Error> {
    let mut problems: Vec<_> = errors.into_iter().flat_map(|error| error.problems).collect();
    problems.sort();
    problems.dedup();
    (!problems.is_empty()).then_some(Error { problems })
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.folded(Message::as_str))
    }
}

/// `main` prints a returned error with `Debug`, so that has to be readable too.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl std::error::Error for Error {}

/// Collects errors, so that all of them are reported together.
#[derive(Default)]
pub(crate) struct Problems(Vec<Error>);

impl Problems {
    pub fn push(&mut self, error: Error) {
        self.0.push(error);
    }

    /// The value, or `None` with the error noted.
    pub fn keep<T>(&mut self, result: Result<T>) -> Option<T> {
        result.map_err(|error| self.push(error)).ok()
    }

    pub fn finish(self) -> Result<()> {
        joined(self.0).map_or(Ok(()), Err)
    }
}

/// Names the path in the error of a file operation.
pub(crate) trait IoContext<T> {
    fn or_cannot(self, action: &str, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> IoContext<T> for Result<T, E> {
    fn or_cannot(self, action: &str, path: &Path) -> Result<T> {
        self.map_err(|error| Error::io(action, path, &error.into()))
    }
}

/// An [`Error`] of the named kind with a formatted message.
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::common::error::Error::new(
            $crate::common::error::ErrorKind::$kind,
            format_args!($($message)+),
        )
    };
}

/// Returns that error.
macro_rules! bail {
    ($($error:tt)+) => { return Err($crate::common::error::error!($($error)+)) };
}

/// Returns that error unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            $crate::common::error::bail!($($error)+);
        }
    };
}

pub(crate) use {bail, ensure, error};
