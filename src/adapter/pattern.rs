//! The ways in which a PEFT config names modules.

use std::collections::BTreeSet;

use fancy_regex::{Regex, RegexBuilder};
use serde_json::Value;

use crate::error::{Result, ensure, error};
use crate::format::json;
use crate::limits;

/// A regular expression in Python's syntax, which has look-around.
#[derive(Debug)]
pub struct Pattern {
    field: &'static str,
    regex: Regex,
}

impl Pattern {
    /// Compiles `text`, from the config field of this name, between two fixed pieces of pattern.
    pub fn new(field: &'static str, before: &str, text: &str, after: &str) -> Result<Self> {
        ensure!(
            text.len() <= limits::PATTERN_BYTES,
            Limit,
            "a pattern in {field} is longer than the limit of {} bytes",
            limits::PATTERN_BYTES
        );
        let regex = RegexBuilder::new(&format!("{before}(?:{text}){after}"))
            .backtrack_limit(limits::PATTERN_STEPS)
            .build();
        let shown = || json::show(&text.into());
        let regex = regex.map_err(|error| {
            error!(
                InvalidAdapter,
                "{field} has the pattern {}, which is not valid ({error}); correct it",
                shown()
            )
        })?;
        Ok(Self { field, regex })
    }

    pub fn matches(&self, path: &str) -> Result<bool> {
        self.regex.is_match(path).map_err(|_| self.too_costly())
    }

    /// The text that the group named `number` matched, as a number.
    pub fn number(&self, path: &str) -> Result<Option<usize>> {
        let captures = self.regex.captures(path).map_err(|_| self.too_costly())?;
        Ok(captures.and_then(|captures| captures.name("number")?.as_str().parse().ok()))
    }

    fn too_costly(&self) -> crate::Error {
        error!(
            Limit,
            "a pattern in {} takes more than the limit of {} steps to match; simplify it",
            self.field,
            limits::PATTERN_STEPS
        )
    }
}

/// A list of path endings, or one pattern for the whole path.
#[derive(Debug)]
pub enum Modules {
    List(BTreeSet<String>),
    Whole(Pattern),
}

impl Modules {
    pub fn parse(field: &'static str, value: &Value) -> Result<Self> {
        match value {
            Value::String(text) => Pattern::new(field, "^", text, "$").map(Self::Whole),
            _ => Ok(Self::List(strings(field, value)?.into_iter().collect())),
        }
    }

    pub fn matches(&self, path: &str) -> Result<bool> {
        match self {
            Self::List(entries) => Ok(endings(path).any(|ending| entries.contains(ending))),
            Self::Whole(pattern) => pattern.matches(path),
        }
    }

    /// The same, but an entry of a list may begin in the middle of a name.
    pub fn matches_loosely(&self, path: &str) -> Result<bool> {
        match self {
            Self::List(entries) => Ok(entries.iter().any(|entry| path.ends_with(entry.as_str()))),
            Self::Whole(pattern) => pattern.matches(path),
        }
    }
}

/// A pattern for the whole path, or for what follows one of its dots.
#[derive(Debug)]
pub enum Ending {
    /// No special character but the dot. Some methods save one of these for each module, too many
    /// to compile.
    Plain(&'static str, String),
    Regular(Pattern),
}

impl Ending {
    pub fn new(field: &'static str, text: &str) -> Result<Self> {
        if text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.".contains(&byte)) {
            return Ok(Self::Plain(field, text.into()));
        }
        Pattern::new(field, r"^(?:.*\.)?", text, "$").map(Self::Regular)
    }

    fn field(&self) -> &'static str {
        match self {
            Self::Plain(field, _) | Self::Regular(Pattern { field, .. }) => field,
        }
    }

    fn matches(&self, path: &str) -> Result<bool> {
        match self {
            Self::Plain(_, text) => {
                let mut rest = path.chars().rev();
                let fits =
                    |wanted| rest.next().is_some_and(|found| wanted == '.' || wanted == found);
                Ok(text.chars().rev().all(fits) && rest.next().is_none_or(|before| before == '.'))
            }
            Self::Regular(pattern) => pattern.matches(path),
        }
    }
}

/// The path, and what follows each of its dots.
fn endings(path: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(path), |rest| rest.split_once('.').map(|(_, rest)| rest))
}

/// One string or a list of them.
pub fn strings(field: &str, value: &Value) -> Result<Vec<String>> {
    let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    let strings: Option<_> = items.iter().map(|item| item.as_str().map(String::from)).collect();
    strings.ok_or_else(|| {
        error!(InvalidAdapter, "{field} is {}, and must be a list of names", json::show(value))
    })
}

/// A value that patterns override for some modules. The first that matches, in file order, wins.
#[derive(Debug)]
pub struct PerModule<T> {
    pub default: Option<T>,
    pub overrides: Vec<(Ending, T)>,
}

impl<T> Default for PerModule<T> {
    fn default() -> Self {
        Self { default: None, overrides: Vec::new() }
    }
}

impl<T: Copy> PerModule<T> {
    /// The value for a path, and the field that overrode the default, if one did.
    pub fn get(&self, path: &str) -> Result<Option<(T, Option<&'static str>)>> {
        for (pattern, value) in &self.overrides {
            if pattern.matches(path)? {
                return Ok(Some((*value, Some(pattern.field()))));
            }
        }
        Ok(self.default.map(|value| (value, None)))
    }
}
