//! The fields of an adapter's config, read one by one, with all problems collected.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;

use super::json::{self, Object};
use crate::common::error::{Problems, Result, ensure, error};
use crate::common::options;

/// A word that begins with one of these suggests a scale, a rank or a layout.
const DECISIVE: [&str; 19] = [
    "scal",
    "alpha",
    "rank",
    "dim",
    "multipl",
    "strength",
    "gain",
    "factor",
    "rslora",
    "layout",
    "order",
    "major",
    "transpos",
    "interleav",
    "permut",
    "pack",
    "group",
    "fan",
    "shard",
];

/// A field with one of these words in its name holds a number that describes the training run.
const OF_TRAINING: [&str; 11] = [
    "lr", "learning", "dropout", "seed", "step", "steps", "epoch", "epochs", "batch", "length",
    "version",
];

/// A config that is being read. It remembers which fields were asked for, so that any which is left
/// at the end can be refused as unknown.
#[derive(Default)]
pub struct Fields {
    object: Object,
    /// What precedes a field's name in messages, if the object is nested.
    prefix: &'static str,
    known: BTreeSet<&'static str>,
    pub problems: Problems,
}

impl Fields {
    pub fn new(object: Object, prefix: &'static str) -> Self {
        Self { object, prefix, ..Self::default() }
    }

    pub fn has(&self, name: &str) -> bool {
        self.object.contains_key(name)
    }

    /// Accepts these fields, whatever their values.
    pub fn ignore(&mut self, names: &[&'static str]) {
        self.known.extend(names);
    }

    /// Hides these fields from whatever reads on, which would give them another meaning.
    pub fn hide(&mut self, names: &[&str]) {
        self.object.retain(|name, _| !names.contains(&name.as_str()));
    }

    /// Adds the problem that a field, as it is set, is not supported.
    pub fn refuse(&mut self, name: &str, message: impl std::fmt::Display) {
        self.problems.push(error!(Unsupported, "{message}").about(name));
    }

    /// The first three numbers of a version.
    pub fn version(&mut self, name: &'static str) -> Option<[usize; 3]> {
        let text = self.get(name)?.as_str()?;
        let mut numbers = text.split(|c: char| !c.is_ascii_digit()).map(|it| it.parse().ok());
        Some([numbers.next()??, numbers.next()??, numbers.next()??])
    }

    /// The field's value, unless it is absent, null, false or empty.
    pub fn get(&mut self, name: &'static str) -> Option<&Value> {
        self.known.insert(name);
        self.object.get(name).filter(|value| !json::is_off(value))
    }

    /// The field as `parse` reads it. An error is added to the problems.
    pub fn parse<T>(
        &mut self,
        name: &'static str,
        parse: impl FnOnce(&'static str, &Value) -> Result<T>,
    ) -> Option<T> {
        let parsed = parse(name, self.get(name)?);
        self.problems.keep(parsed)
    }

    /// The field as `read` reads it. If that fails, the problem says that it must be `expected`.
    pub fn read<T>(
        &mut self,
        name: &'static str,
        expected: &str,
        read: impl FnOnce(&Value) -> Option<T>,
    ) -> Option<T> {
        let prefix = self.prefix;
        self.parse(name, |name, value| {
            read(value).ok_or_else(|| {
                let (name, value) = (format!("{prefix}{name}"), json::show(value));
                error!(InvalidAdapter, "{name} is {value}, and must be {expected}").about(&name)
            })
        })
    }

    pub fn flag(&mut self, name: &'static str) -> bool {
        self.read(name, "true or false", Value::as_bool).unwrap_or(false)
    }

    pub fn text(&mut self, name: &'static str) -> Option<String> {
        self.read(name, "a string", |value| value.as_str().map(String::from))
    }

    pub fn rank(&mut self, name: &'static str) -> Option<usize> {
        self.read(name, "a positive whole number", rank)
    }

    pub fn number(&mut self, name: &'static str) -> Option<f64> {
        let number = self.read(name, "a number", json::number)?;
        self.problems.keep(finite(&format!("{}{name}", self.prefix), number))
    }

    /// The entries of a field that maps names to numbers, in the order of the file.
    pub fn table<T>(
        &mut self,
        name: &'static str,
        read: impl Fn(&Value) -> Option<T>,
    ) -> Vec<(String, T)> {
        let entries = |value: &Value| -> Option<Vec<_>> {
            value
                .as_object()?
                .iter()
                .map(|(key, value)| Some((key.clone(), read(value)?)))
                .collect()
        };
        self.read(name, "a map from patterns or names to finite numbers", entries)
            .unwrap_or_default()
    }

    /// Refuses every field that nothing has asked for, unless it is switched off.
    pub fn refuse_unknown(&mut self) {
        for (name, value) in &self.object {
            if self.known.contains(name.as_str()) || json::is_off(value) {
                continue;
            }
            let is_decisive = may_decide_result(name, value);
            let (name, value) = (format!("{}{name}", self.prefix), json::show(value));
            let error = if is_decisive {
                error!(
                    Unsupported,
                    "the field {name} is {value}, which lorafuse does not know, and which may be a scale, a rank or a layout; merge the adapter with the tool that trained it"
                )
            } else {
                error!(
                    Unsupported,
                    "the field {name} is {value}, and lorafuse does not know what it does to the weights; if it does nothing, pass {}",
                    options::ignore_config_field(&name)
                )
            };
            self.problems.push(error.about(&name));
        }
    }
}

/// Whether a field may hold a scale, a rank or a layout, going by its name and its value. Ignoring
/// such a field would give a wrong model without any sign of it, so no message suggests that.
fn may_decide_result(name: &str, value: &Value) -> bool {
    let is_decisive = |text: &str| {
        words(text).any(|word| word == "r" || DECISIVE.iter().any(|start| word.starts_with(start)))
    };
    let is_of_training = || words(name).any(|word| OF_TRAINING.contains(&word.as_str()));
    is_decisive(name)
        || match value {
            Value::Null | Value::Bool(_) => false,
            Value::Number(_) => !is_of_training(),
            Value::String(text) => {
                let is_number = text.trim().parse::<f64>().is_ok() || json::number(value).is_some();
                is_decisive(text) || (is_number && !is_of_training())
            }
            Value::Array(items) => items.iter().any(|item| may_decide_result(name, item)),
            Value::Object(fields) => {
                fields.iter().any(|(name, value)| may_decide_result(name, value))
            }
        }
}

/// The words of a name in `snake_case` or `camelCase`, in lower case.
fn words(text: &str) -> impl Iterator<Item = String> {
    static WORD: LazyLock<Regex> =
        LazyLock::new(|| Regex::new("[A-Z]?[a-z]+|[A-Z]+").expect("a valid pattern"));
    WORD.find_iter(text).map(|word| word.as_str().to_ascii_lowercase())
}

pub fn finite_number(value: &Value) -> Option<f64> {
    json::number(value).filter(|number| (*number as f32).is_finite())
}

pub fn rank(value: &Value) -> Option<usize> {
    json::count(value).filter(|rank| *rank > 0)
}

/// The arithmetic is in f32, so a number must be finite there.
pub fn finite(name: &str, number: f64) -> Result<f64> {
    ensure!(
        (number as f32).is_finite(),
        NotFinite,
        "{name} is {number:e}, and must be a finite number"
    );
    Ok(number)
}
