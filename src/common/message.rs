//! Text for a person, in which each front end sees the names of its own options.
//!
//! While a message is being put together it is an ordinary `String`, and holds every spelling of an
//! option between marks. We call that *marked* text. It becomes a [`Message`] or one of [`Warnings`]
//! before a caller sees it.

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;

/// How a message spells an option that it names, such as the one that would cure an error.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Spelling {
    /// As a call into this library: `Fusion::dequantize(true)`.
    #[default]
    Rust,
    /// As a flag of the `lorafuse` command.
    Command,
    /// As a keyword argument: `dequantize=True`.
    Python,
}

const SPELLINGS: usize = Spelling::Python as usize + 1;

/// Messages quote names from files, and a name must never pass for an option. So the mark is random,
/// like the boundary of a MIME message: no file can hold it.
static MARK: LazyLock<String> =
    LazyLock::new(|| format!("<option {:016x}>", RandomState::new().hash_one(())));

/// The mark as other processes get it. A message has no control characters of its own.
const SHARED_MARK: &str = "\u{1f}";

/// Marked text for one option, from its spellings in the order of [`Spelling`].
pub(super) fn in_each_spelling(spellings: [String; SPELLINGS]) -> String {
    format!("{mark}{}{mark}", spellings.join(&MARK), mark = *MARK)
}

/// Between the marks, plain text alternates with the spellings of an option.
fn spell(marked: &str, spelling: Spelling) -> String {
    let is_shown = |at: usize| [0, 1 + spelling as usize].contains(&(at % (1 + SPELLINGS)));
    let pieces = marked.split(&*MARK).enumerate();
    pieces.filter_map(|(at, piece)| is_shown(at).then_some(piece)).collect()
}

/// Names come from files, and must not be able to drive the terminal that shows them.
pub(crate) fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() { shown.extend(c.escape_default()) } else { shown.push(c) }
    }
    shown
}

/// One line, with control characters escaped.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Message {
    text: String,
    /// Only if the message names an option.
    marked: Option<Box<str>>,
}

impl Message {
    /// A message in Rust's spelling.
    pub fn new(marked: &str) -> Self {
        let marked = printable(marked);
        if marked.contains(&*MARK) {
            Self { text: spell(&marked, Spelling::Rust), marked: Some(marked.into()) }
        } else {
            Self { text: marked, marked: None }
        }
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// The text to quote in another message.
    pub fn marked(&self) -> &str {
        self.marked.as_deref().unwrap_or(&self.text)
    }

    pub fn spelled(&self, spelling: Spelling) -> Self {
        Self { text: spell(self.marked(), spelling), marked: self.marked.clone() }
    }

    /// The text to send to another process, which has a mark of its own.
    pub fn to_shared(&self) -> String {
        self.marked().replace(&*MARK, SHARED_MARK)
    }

    pub fn from_shared(shared: &str) -> Self {
        Self::new(&shared.replace(SHARED_MARK, &MARK))
    }
}

impl serde::Serialize for Message {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.text.serialize(serializer)
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text.fmt(f)
    }
}

/// Messages that a public type lends out as `&[String]`. They are added as marked text.
#[derive(Clone, Default, PartialEq, Eq)]
pub(crate) struct Warnings {
    in_rust: Vec<String>,
    marked: Vec<String>,
}

impl Warnings {
    pub fn push(&mut self, marked: String) {
        let marked = printable(&marked);
        self.in_rust.push(spell(&marked, Spelling::Rust));
        self.marked.push(marked);
    }

    pub fn in_rust(&self) -> &[String] {
        &self.in_rust
    }

    /// The texts to add to other warnings.
    pub fn marked(&self) -> &[String] {
        &self.marked
    }
}

impl Extend<String> for Warnings {
    fn extend<I: IntoIterator<Item = String>>(&mut self, marked: I) {
        marked.into_iter().for_each(|warning| self.push(warning));
    }
}

impl From<Vec<String>> for Warnings {
    fn from(marked: Vec<String>) -> Self {
        let mut warnings = Self::default();
        warnings.extend(marked);
        warnings
    }
}

impl fmt::Debug for Warnings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.in_rust.fmt(f)
    }
}
