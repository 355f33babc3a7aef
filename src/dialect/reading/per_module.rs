//! A setting that patterns override for some modules, as `rank_pattern` does.
//!
//! Some methods save a pattern for each module. Those are plain names, and are looked up in tables,
//! so that reading stays linear in the number of modules.

use std::borrow::Cow;

use foldhash::HashMap;

use crate::common::error::Result;
use crate::io::pattern::{self, Pattern};

/// The length of a plain pattern and the positions of its wildcards. Patterns with the same mask
/// share a table. To look a path up, its ending is cut to that length and gets dots at those
/// positions.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Mask {
    is_anchored: bool,
    len: usize,
    /// The positions of its unescaped dots, each of which matches any character.
    wild: Vec<usize>,
}

impl Mask {
    /// If a pattern has only the characters of a name and perhaps a `^`, gives its mask and that
    /// name.
    fn of(text: &str) -> Option<(Self, Vec<u8>)> {
        let unanchored = text.strip_prefix('^');
        let mut bytes = unanchored.unwrap_or(text).bytes();
        let (mut name, mut wild) = (Vec::with_capacity(text.len()), Vec::with_capacity(8));
        while let Some(byte) = bytes.next() {
            wild.extend((byte == b'.').then_some(name.len()));
            name.push(match byte {
                b'\\' => bytes.next().filter(|escaped| *escaped == b'.')?,
                _ if byte.is_ascii_alphanumeric() || byte == b'_' || byte == b'.' => byte,
                _ => return None,
            });
        }
        Some((Self { is_anchored: unanchored.is_some(), len: name.len(), wild }, name))
    }

    /// The one name with this mask that would match a path. `path` has one byte for each character.
    fn name_for(&self, path: &[u8]) -> Option<Vec<u8>> {
        let (before, ending) = path.split_at(path.len().checked_sub(self.len)?);
        before.last().is_none_or(|last| *last == b'.' && !self.is_anchored).then(|| {
            let mut name = ending.to_vec();
            self.wild.iter().for_each(|at| name[*at] = b'.');
            name
        })
    }
}

/// A pattern matches the whole path, or what follows one of its dots. The first in the file wins.
#[derive(Debug, Default)]
pub struct PerModule<T> {
    pub default: Option<T>,
    field: &'static str,
    /// In file order. The patterns hold indices into this.
    values: Vec<T>,
    /// Whole paths, which are not patterns.
    exact: HashMap<String, usize>,
    plain: HashMap<Mask, HashMap<Vec<u8>, usize>>,
    regular: Vec<(usize, Pattern)>,
}

impl<T: Copy + Default> PerModule<T> {
    pub fn uniform(default: Option<T>) -> Self {
        Self { default, ..Self::default() }
    }

    /// `overrides` are the whole paths and the values in the config field of this name.
    pub fn by_name(default: Option<T>, field: &'static str, overrides: Vec<(String, T)>) -> Self {
        let (names, values): (Vec<_>, _) = overrides.into_iter().unzip();
        let exact = names.into_iter().zip(0..).collect();
        Self { default, field, values, exact, ..Self::default() }
    }

    /// `overrides` are the patterns and values of the config field of this name.
    pub fn new(
        default: Option<T>,
        field: &'static str,
        overrides: Vec<(String, T)>,
    ) -> Result<Self> {
        let mut this = Self { default, field, ..Self::default() };
        let mut regular = Vec::new();
        for (at, (text, value)) in overrides.into_iter().enumerate() {
            this.values.push(value);
            match Mask::of(&text) {
                Some((mask, name)) => {
                    _ = this.plain.entry(mask).or_default().entry(name).or_insert(at)
                }
                None => regular.push((at, text)),
            }
            pattern::check_count(field, this.plain.len() + regular.len())?;
        }
        for (at, text) in regular {
            this.regular.push((at, Pattern::new(field, r"^(?:.*\.)?", &text, "$")?));
        }
        Ok(this)
    }

    /// The value for a path, and the field that overrode the default, if one did.
    pub fn get(&self, path: &str) -> Result<Option<(T, Option<&'static str>)>> {
        // In a plain pattern, only a dot can match a character outside ASCII. So the first byte of
        // such a character can stand for all of it.
        let starts = path.char_indices();
        let bytes = if path.is_ascii() {
            Cow::from(path.as_bytes())
        } else {
            starts.map(|(at, _)| path.as_bytes()[at]).collect()
        };
        let plain =
            self.plain.iter().filter_map(|(mask, names)| names.get(&mask.name_for(&bytes)?));
        let mut first = plain.chain(self.exact.get(path)).min().copied();
        for (at, pattern) in &self.regular {
            if first.is_none_or(|first| *at < first) && pattern.matches(path)? {
                first = Some(*at);
            }
        }
        let overridden = first.map(|at| (self.values[at], Some(self.field)));
        Ok(overridden.or(self.default.map(|value| (value, None))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tables_agree_with_trying_each_regular_expression_in_turn() {
        let texts = [
            r"^1\.q", "^a.1.q", r"a\.1\.k", "1.k", "[xy]", "a.1.y", "1.1", "q", r"1\.k", r"\d", "y",
        ];
        let paths = [
            "1.q", "b.1.q", "a_1_q", "b.a.1.q", "a.1.k", "a_1.k", "b.1ék", "a.1.y", "111", "b.aq",
            "7",
        ];
        for skipped in 0..texts.len() {
            let texts = &texts[skipped..];
            let overrides = texts.iter().map(|text| text.to_string()).zip(0..).collect();
            let setting = PerModule::new(None, "field", overrides).unwrap();
            for path in paths {
                let wanted = texts.iter().position(|text| {
                    regex::Regex::new(&format!(r"^(.*\.)?({text})$")).unwrap().is_match(path)
                });
                assert_eq!(setting.get(path).unwrap().map(|(at, _)| at), wanted, "{path}");
            }
        }
    }
}
