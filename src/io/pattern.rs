//! The ways in which a PEFT config names modules.

use std::collections::BTreeSet;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use fancy_regex::{CompileError, Regex, RegexBuilder};
use foldhash::{HashMap, HashSet};
use serde_json::Value;

use super::json;
use crate::common::error::{Result, ensure, error};
use crate::common::limits;

/// A regular expression in Python's syntax, which has look-around.
#[derive(Debug)]
pub struct Pattern {
    field: &'static str,
    regex: Regex,
    /// Set once a match has passed the limit on steps, so that the matches after it fail at once.
    is_too_costly: AtomicBool,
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
            .delegate_size_limit(limits::PATTERN_COMPILED_BYTES)
            .build();
        let shown = || json::show(&text.into());
        let regex = regex.map_err(|error| {
            if let fancy_regex::Error::CompileError(cause) = &error
                && matches!(&**cause, CompileError::InnerError(inner) if inner.size_limit().is_some())
            {
                let limit = limits::PATTERN_COMPILED_BYTES;
                return error!(Limit, "a pattern in {field} compiles to more than the limit of {limit} bytes; simplify it");
            }
            error!(
                InvalidAdapter,
                "{field} has the pattern {}, which is not valid ({error}); correct it",
                shown()
            )
        })?;
        Ok(Self { field, regex, is_too_costly: AtomicBool::new(false) })
    }

    pub fn matches(&self, path: &str) -> Result<bool> {
        self.within_limit(|regex| regex.is_match(path).ok())
    }

    /// The text that the group named `number` matched, as a number.
    pub fn number(&self, path: &str) -> Result<Option<usize>> {
        let captures = self.within_limit(|regex| regex.captures(path).ok())?;
        Ok(captures.and_then(|captures| captures.name("number")?.as_str().parse().ok()))
    }

    fn within_limit<'a, T>(&'a self, search: impl FnOnce(&'a Regex) -> Option<T>) -> Result<T> {
        let found = if self.is_too_costly.load(Relaxed) { None } else { search(&self.regex) };
        found.ok_or_else(|| {
            self.is_too_costly.store(true, Relaxed);
            error!(
                Limit,
                "a pattern in {} takes more than the limit of {} steps to match; simplify it",
                self.field,
                limits::PATTERN_STEPS
            )
        })
    }
}

pub fn check_count(field: &str, count: usize) -> Result<()> {
    ensure!(
        count <= limits::PATTERNS,
        Limit,
        "{field} has more patterns than the limit of {}; use plain module names",
        limits::PATTERNS
    );
    Ok(())
}

/// A list of path endings, or one pattern for the whole path.
#[derive(Debug)]
pub enum Modules {
    List(HashSet<String>),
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
            Self::List(entries) => {
                Ok(path.char_indices().any(|(at, _)| entries.contains(&path[at..])))
            }
            Self::Whole(pattern) => pattern.matches(path),
        }
    }
}

/// Plain text that a path may end with, in the middle of a name too. Finding a match takes one
/// look-up for each length, however many suffixes there are.
#[derive(Debug, Default)]
pub struct Suffixes {
    positions: HashMap<String, usize>,
    lengths: BTreeSet<usize>,
}

impl Suffixes {
    pub fn is_empty(&self) -> bool {
        self.positions.is_empty()
    }

    /// The position of the first suffix in the list that `path` ends with.
    pub fn first_match(&self, path: &str) -> Option<usize> {
        let endings =
            self.lengths.range(..=path.len()).filter_map(|len| path.get(path.len() - len..));
        endings.filter_map(|ending| self.positions.get(ending)).min().copied()
    }
}

impl FromIterator<String> for Suffixes {
    fn from_iter<I: IntoIterator<Item = String>>(suffixes: I) -> Self {
        let mut all = Self::default();
        for (position, suffix) in suffixes.into_iter().enumerate() {
            all.lengths.insert(suffix.len());
            all.positions.entry(suffix).or_insert(position);
        }
        all
    }
}

/// The path, and what follows each of its dots.
pub fn endings(path: &str) -> impl Iterator<Item = &str> {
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
