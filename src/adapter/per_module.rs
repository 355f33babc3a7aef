//! A setting that patterns override for some modules, as `rank_pattern` does.
//!
//! Some methods save a pattern for each module. Those are plain names, and are looked up in tables,
//! so that reading stays linear in the number of modules.

use std::collections::HashMap;

use super::pattern::{self, Pattern};
use crate::error::Result;

/// What plain patterns have in common if one table can hold them.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Form {
    is_anchored: bool,
    /// For each character, whether it is an unescaped dot, which matches any.
    wild: Vec<bool>,
}

impl Form {
    /// The form and the characters of a pattern that has only a name's own, and perhaps a `^`.
    fn of(text: &str) -> Option<(Self, Vec<char>)> {
        let rest = text.strip_prefix('^');
        let (mut chars, mut name, mut wild) = (rest.unwrap_or(text).chars(), vec![], vec![]);
        while let Some(c) = chars.next() {
            wild.push(c == '.');
            name.push(match c {
                '\\' => chars.next().filter(|escaped| *escaped == '.')?,
                _ if c.is_ascii_alphanumeric() || c == '_' || c == '.' => c,
                _ => return None,
            });
        }
        Some((Self { is_anchored: rest.is_some(), wild }, name))
    }

    /// The one name of this form that would match the path.
    fn name_for(&self, path: &[char]) -> Option<Vec<char>> {
        let (before, ending) = path.split_at(path.len().checked_sub(self.wild.len())?);
        let can_start = before.last().is_none_or(|last| *last == '.' && !self.is_anchored);
        let masked = ending.iter().zip(&self.wild).map(|(c, wild)| if *wild { '.' } else { *c });
        can_start.then(|| masked.collect())
    }
}

/// A pattern matches the whole path, or what follows one of its dots. The first in the file wins.
#[derive(Debug, Default)]
pub struct PerModule<T> {
    pub default: Option<T>,
    field: &'static str,
    /// In file order. The patterns hold indices into this.
    values: Vec<T>,
    plain: HashMap<Form, HashMap<Vec<char>, usize>>,
    regular: Vec<(usize, Pattern)>,
}

impl<T: Copy + Default> PerModule<T> {
    pub fn uniform(default: Option<T>) -> Self {
        Self { default, ..Self::default() }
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
            match Form::of(&text) {
                Some((form, name)) => {
                    _ = this.plain.entry(form).or_default().entry(name).or_insert(at)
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
        let chars: Vec<_> = path.chars().collect();
        let plain =
            self.plain.iter().filter_map(|(form, names)| names.get(&form.name_for(&chars)?));
        let mut first = plain.min().copied();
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
