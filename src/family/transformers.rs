//! What transformers says about each type of model.
//!
//! The facts are in `transformers.json`, which `tools/transformers_facts/extract.py` writes and
//! documents. The file has one entry to a line, and an entry is parsed when it is first asked for.

use std::collections::{BTreeMap, HashMap};
use std::sync::{LazyLock, OnceLock};

use serde::Deserialize;

use super::pattern::Pattern;

const DATA: &str = include_str!("transformers.json");

/// One section of the file: the text of each entry, and its value once that is needed.
pub(super) struct Section<T>(HashMap<&'static str, (&'static str, OnceLock<T>)>);

impl<T: Deserialize<'static>> Section<T> {
    pub fn read(name: &str) -> Self {
        let heading = format!("\"{name}\":{{");
        let lines = DATA.lines().skip_while(|line| *line != heading).skip(1);
        let entries = lines.map_while(|line| line.strip_prefix('"')?.split_once("\":"));
        let entry =
            |(name, text): (_, &'static str)| (name, (text.trim_end_matches(','), OnceLock::new()));
        Self(entries.map(entry).collect())
    }

    /// The entry of this name, with the name as the file has it.
    pub fn get(&self, name: &str) -> Option<(&'static str, &T)> {
        let (name, (text, value)) = self.0.get_key_value(name)?;
        let parse = || serde_json::from_str(text).expect("a test parses every entry");
        Some((name, value.get_or_init(parse)))
    }

    #[cfg(test)]
    pub fn all(&self) -> impl Iterator<Item = (&'static str, &T)> {
        self.0.keys().filter_map(|name| self.get(name))
    }
}

static TYPES: LazyLock<Section<ModelType>> = LazyLock::new(|| Section::read("types"));

/// The facts of one `model_type`.
#[derive(Deserialize, Default)]
#[serde(default, deny_unknown_fields)]
pub struct ModelType {
    /// The default of `tie_word_embeddings`.
    pub tied: Tied,
    /// Nested configs whose flag, if it is true, switches this level's flag on.
    #[serde(borrow)]
    pub also_tied_by: Vec<&'static str>,
    /// Whether the flag also changes the forward pass, so that it must be left as it is.
    pub flag_changes_output: bool,
    /// The class for each task, such as `sequence_classification`. `base` has no head.
    pub tasks: BTreeMap<&'static str, &'static str>,
    pub classes: BTreeMap<&'static str, Class>,
}

#[derive(Deserialize, Clone, Copy, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum Tied {
    /// The flag is ignored.
    Always,
    #[serde(untagged)]
    ByDefault(bool),
}

impl Default for Tied {
    fn default() -> Self {
        Self::ByDefault(false)
    }
}

/// A model class. Its names are those in memory, and start at the class itself.
#[derive(Deserialize, Default)]
#[serde(default, deny_unknown_fields)]
pub struct Class {
    prefix: Option<&'static str>,
    /// The models nested in it, by path.
    pub parts: BTreeMap<&'static str, Nested>,
    /// The modules that it has beside its base model.
    pub head: Vec<&'static str>,
    /// Pairs of tensors that are one while the flag is on: a follower and its leader.
    pub ties: BTreeMap<&'static str, &'static str>,
    /// Patterns for tensors that the flag ties between layers.
    pub shared: Vec<Pattern>,
    /// For each table or output layer outside the layers, the config field that states its rows.
    pub sizes: BTreeMap<&'static str, Size>,
    /// Embeddings that normalise what they look up.
    pub normed_tables: Vec<&'static str>,
    /// The type under which the class is described, if it is not this one.
    pub see: Option<&'static str>,
    /// Whether only its prefix and its own ties are known.
    pub incomplete: bool,
}

/// A model inside another.
#[derive(Deserialize, Clone, Copy)]
#[serde(untagged)]
pub enum Nested {
    /// A class that shares the outer model's type and config.
    Class(&'static str),
    /// A class, its default type, and the field that holds its config, which may be empty.
    Configured(&'static str, &'static str, &'static str),
}

/// The config field that states a number of rows. `num_labels` is the size of `id2label`.
#[derive(Deserialize, Clone, Copy)]
#[serde(untagged)]
pub enum Size {
    Field(&'static str),
    /// The tensor has this many rows more than the field states.
    Plus(&'static str, usize),
}

impl ModelType {
    pub fn named(name: &str) -> Option<(&'static str, &'static Self)> {
        TYPES.get(name)
    }
}

impl Class {
    /// Its `base_model_prefix`, which may be empty.
    pub fn prefix(&self) -> &'static str {
        self.prefix.unwrap_or("model")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_type_is_read_and_its_patterns_compile() {
        let whole: serde_json::Value = serde_json::from_str(DATA).unwrap();
        assert_eq!(TYPES.all().count(), whole["types"].as_object().unwrap().len());
        for (_, facts) in TYPES.all() {
            for pattern in facts.classes.values().flat_map(|class| &class.shared) {
                pattern.regex();
            }
        }
    }
}
