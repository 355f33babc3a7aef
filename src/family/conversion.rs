//! The renames, splits and joins that transformers applies to a checkpoint as it loads it.
//!
//! Source: the `rules` of `transformers.json`. They run from a key on disk to a name in memory, and
//! cannot be inverted, since several spellings on disk give one name. So they are run over the
//! base's keys, and an adapter's names are looked up among the results.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use serde::Deserialize;

use super::architecture::Architecture;
use super::pattern::Pattern;
use super::transformers::Section;
use crate::catalog::Catalog;
use crate::common::names;

static RULES: LazyLock<Section<Entry>> = LazyLock::new(|| Section::read("rules"));

/// The entry whose rules apply to every model.
const FOR_ALL: &str = "legacy";

#[derive(Deserialize)]
#[serde(untagged)]
enum Entry {
    SameAs(String),
    Rules(Vec<Rule>),
}

/// A rename if it has `from`, and otherwise a join.
#[derive(Deserialize, Default)]
#[serde(default, deny_unknown_fields)]
struct Rule {
    from: Option<Pattern>,
    to: String,
    divide: Option<usize>,
    #[serde(rename = "if")]
    condition: Option<Pattern>,
    unsupported: Option<String>,
    join: Vec<Pattern>,
    into: Vec<String>,
    steps: Vec<Operation>,
}

/// One operation of a join. The extraction script describes each.
#[derive(Deserialize, PartialEq)]
#[serde(tag = "op", rename_all = "snake_case")]
pub enum Operation {
    Stack,
    Concatenate { axis: usize },
    Chunk { axis: usize },
    Split { axis: usize },
    Transpose { axes: [usize; 2] },
    TransposeIfNeeded,
    Deinterleave { axis: usize },
    DeinterleaveHeads { heads: String, only: Option<Vec<String>> },
    Truncate,
    Dequantize,
    Unsupported,
}

/// What a tensor in memory is loaded from.
#[derive(Clone)]
pub enum LoadedFrom {
    /// One stored tensor, as it is.
    Key(Arc<str>),
    Joined(Arc<Joined>),
}

impl LoadedFrom {
    /// The key of the tensor, or of the first that it is computed from.
    pub fn first_key(&self) -> Option<&Arc<str>> {
        match self {
            Self::Key(key) => Some(key),
            Self::Joined(joined) => joined.inputs.iter().flatten().next(),
        }
    }

    pub fn is_unsupported(&self) -> bool {
        matches!(self, Self::Joined(joined) if joined.steps.contains(&Operation::Unsupported))
    }
}

/// A tensor in memory that transformers computes from stored ones.
#[derive(Clone)]
pub struct Joined {
    /// The keys that match each of the rule's patterns.
    pub inputs: Vec<Vec<Arc<str>>>,
    pub steps: &'static [Operation],
    /// The names of all that the steps give, and which of them this tensor is.
    pub outputs: Vec<String>,
    pub output: usize,
}

/// A rule of the whole model, or of a part of it.
struct PartRule {
    rule: &'static Rule,
    /// It applies only below one of these prefixes, and its pattern starts after the prefix.
    prefixes: [String; 2],
    /// False if it has a condition that this checkpoint does not meet.
    is_active: bool,
    /// Whether the part's class only borrows the config of the type that the rule is for, and has
    /// none of the names that the rule gives.
    is_borrowed: bool,
}

/// The rules of one model.
pub struct Conversion {
    renames: Vec<PartRule>,
    joins: Vec<PartRule>,
}

fn rules_named(name: &str) -> Option<&'static [Rule]> {
    match RULES.get(name)?.1 {
        Entry::SameAs(other) => rules_named(other),
        Entry::Rules(rules) => Some(rules),
    }
}

impl Rule {
    /// Whether the rule only stacks or transposes experts. The planner sees that from the shapes of
    /// a mixture's tensors, in any form of the base, so it needs no rule for each expert.
    fn is_for_experts(&self) -> bool {
        self.steps
            .iter()
            .any(|step| matches!(step, Operation::Stack | Operation::TransposeIfNeeded))
    }
}

impl PartRule {
    fn split<'n>(&self, name: &'n str) -> Option<(&'n str, &'n str)> {
        // The usual prefix is empty, and glibc is very slow to compare with an empty string.
        let is_start = |prefix: &&String| prefix.is_empty() || name.starts_with(*prefix);
        let prefix = self.prefixes.iter().find(is_start)?;
        Some(name.split_at(prefix.len()))
    }

    fn matches(&self, pattern: &Pattern, name: &str) -> bool {
        self.split(name).is_some_and(|(_, inner)| pattern.find(inner).is_some())
    }

    /// The name with `text` in the place of the pattern's first match.
    fn replace(&self, pattern: &Pattern, name: &str, text: &str) -> Option<String> {
        let (prefix, inner) = self.split(name)?;
        let found = pattern.find(inner)?;
        let (whole, group) = (found.get(0)?, found.get(1).map_or("", |group| group.as_str()));
        let text = match self.rule.divide {
            Some(divisor) => text.replace("${1}", &(names::number(group)? / divisor).to_string()),
            None => text.replace("${1}", group),
        };
        Some([prefix, &inner[..whole.start()], &text, &inner[whole.end()..]].concat())
    }

    /// Whether it renames this key to something that the model cannot have. That is so if the key
    /// already has what the rule adds, as `attn.q_norm` has for a rule from `q_norm` to that.
    fn spoils(&self, key: &str) -> bool {
        let Some(((_, inner), from)) = self.split(key).zip(self.rule.from.as_ref()) else {
            return false;
        };
        let Some(found) = from.find(inner) else { return false };
        let Some(whole) = found.get(0) else { return false };
        let to = self.rule.to.replace("${1}", found.get(1).map_or("", |group| group.as_str()));
        let is_there = |start| inner.get(start..start + to.len()) == Some(&to);
        let mut starts = whole.end().saturating_sub(to.len())..=whole.start();
        self.is_borrowed || (to.len() > whole.as_str().len() && starts.any(is_there))
    }
}

/// Applies the renames in order. The second result says whether the key matched a rename that
/// lorafuse cannot express.
fn rename<'n>(renames: &[PartRule], key: &'n str) -> (Cow<'n, str>, bool) {
    let (mut name, mut is_unsupported) = (Cow::Borrowed(key), false);
    for applied in renames.iter().filter(|applied| applied.is_active) {
        let Rule { from: Some(from), to, unsupported, .. } = applied.rule else { continue };
        match applied.replace(from, &name, to) {
            Some(_) if unsupported.is_some() => is_unsupported = true,
            Some(renamed) => name = renamed.into(),
            None => {}
        }
    }
    (name, is_unsupported)
}

impl Conversion {
    /// Collects the rules as transformers' `get_model_conversion_mapping` does.
    pub fn of(model: Option<&Architecture>, catalog: &Catalog) -> Self {
        let mut conversion = Self { renames: Vec::new(), joins: Vec::new() };
        let own_prefix = model.map_or("", |model| model.whole().class.prefix());
        let mut taken: Vec<(&str, &str)> = Vec::new();
        for part in model.iter().flat_map(|model| &model.parts) {
            let has_own = rules_named(part.class_name).is_some();
            let entry = if has_own { part.class_name } else { part.type_name };
            let is_taken = taken.iter().any(|(name, outer)| {
                [entry, part.class_name].contains(name) && names::is_within(&part.path, outer)
            });
            let Some(rules) = rules_named(entry).filter(|_| !is_taken) else { continue };
            taken.extend([(entry, &*part.path), (part.class_name, &part.path)]);
            let inner = part.path.strip_prefix(own_prefix).unwrap_or(&part.path);
            let inner = inner.trim_start_matches('.');
            let full = if part.path.is_empty() { "" } else { &names::join(own_prefix, inner) };
            // An example is MaskFormer's own backbone, whose config is Swin's.
            let tasks = &part.model_type.tasks;
            let is_borrowed = !has_own
                && !part.config_path.is_empty()
                && !tasks.is_empty()
                && !tasks.values().any(|class| *class == part.class_name);
            conversion.add(rules, [full, inner], is_borrowed, catalog);
        }
        conversion.add(rules_named(FOR_ALL).unwrap_or_default(), ["", ""], false, catalog);
        conversion
    }

    fn add(
        &mut self,
        rules: &'static [Rule],
        paths: [&str; 2],
        is_borrowed: bool,
        catalog: &Catalog,
    ) {
        for rule in rules {
            let dotted =
                |path: &str| if path.is_empty() { String::new() } else { format!("{path}.") };
            let mut applied =
                PartRule { rule, prefixes: paths.map(dotted), is_active: true, is_borrowed };
            if let Some(condition) = &rule.condition {
                let meets = |key| applied.matches(condition, &rename(&self.renames, key).0);
                applied.is_active = catalog.names().any(meets);
            }
            if rule.from.is_some() { &mut self.renames } else { &mut self.joins }.push(applied);
        }
    }

    /// Adds the names in memory of those of these keys that a rule changes.
    pub fn index<'k>(
        &self,
        keys: impl Iterator<Item = &'k Arc<str>>,
        sources: &mut HashMap<String, LoadedFrom>,
    ) {
        let has_joins = self.joins.iter().any(|applied| !applied.rule.is_for_experts());
        for key in keys {
            let (name, is_unsupported) = rename(&self.renames, key);
            let is_joined = has_joins && self.join(key, &name, sources);
            if is_joined || (*name == **key && !is_unsupported) {
                continue;
            }
            // Nothing says which of two keys that get one name is loaded.
            let source = if is_unsupported || sources.contains_key(&*name) {
                let (inputs, outputs) = (vec![vec![key.clone()]], vec![name.to_string()]);
                let steps = &[Operation::Unsupported];
                LoadedFrom::Joined(Arc::new(Joined { inputs, steps, outputs, output: 0 }))
            } else {
                LoadedFrom::Key(key.clone())
            };
            sources.insert(name.into_owned(), source);
        }
    }

    /// Whether transformers loads a key under that very name although a rename matches it. It does
    /// where the model has no tensor of the new name.
    pub fn keeps(&self, key: &str) -> bool {
        self.renames.iter().any(|applied| applied.is_active && applied.spoils(key))
    }

    /// Notes a key as an input of the first join that matches its name, if one does.
    fn join(&self, key: &Arc<str>, name: &str, sources: &mut HashMap<String, LoadedFrom>) -> bool {
        let found = self.joins.iter().find_map(|applied| {
            let at = applied.rule.join.iter().position(|pattern| applied.matches(pattern, name))?;
            Some((applied, at))
        });
        let Some((applied, at)) = found.filter(|(applied, _)| !applied.rule.is_for_experts())
        else {
            return false;
        };
        let Rule { join, into, steps, .. } = applied.rule;
        let outputs: Vec<_> =
            into.iter().filter_map(|text| applied.replace(&join[at], name, text)).collect();
        for (output, name) in outputs.iter().enumerate() {
            let source = sources.entry(name.clone()).or_insert_with(|| {
                let (inputs, outputs) = (vec![Vec::new(); join.len()], outputs.clone());
                LoadedFrom::Joined(Arc::new(Joined { inputs, steps, outputs, output }))
            });
            if let LoadedFrom::Joined(joined) = source
                && let Some(keys) = Arc::make_mut(joined).inputs.get_mut(at)
            {
                keys.push(key.clone());
            }
        }
        true
    }

    /// Today's name for one that an older transformers had in memory, if it differs and is certain.
    pub fn modern_name(&self, name: &str) -> Option<String> {
        let is_in_doubt = |applied: &PartRule| {
            let from = applied.rule.from.as_ref().filter(|_| applied.rule.condition.is_some());
            from.is_some_and(|from| applied.matches(from, name))
        };
        match rename(&self.renames, name) {
            (Cow::Owned(name), false) if !self.renames.iter().any(is_in_doubt) => Some(name),
            _ => None,
        }
    }

    /// The key under which transformers would save a tensor. Each plain rename is tried backwards,
    /// and is kept if running the rules forwards gives the name again.
    pub fn saved_name(&self, name: &str) -> String {
        let for_all = rules_named(FOR_ALL).map_or(0, <[Rule]>::len);
        let mut key = name.to_owned();
        for applied in self.renames.iter().rev().skip(for_all) {
            let candidate = applied.split(&key).and_then(|(prefix, inner)| {
                let (from, to) = (applied.rule.from.as_ref()?.plain_text()?, &applied.rule.to);
                inner.contains(to).then(|| format!("{prefix}{}", inner.replacen(to, &from, 1)))
            });
            if let Some(other) = candidate.filter(|other| rename(&self.renames, other).0 == name) {
                key = other;
            }
        }
        key
    }

    /// For each rule that stacks experts: the name of the stack, and the names of the projections of
    /// one expert that go into it. An example is `gate_up_proj`, with `w1` and `w3`.
    pub fn expert_stacks(&self) -> impl Iterator<Item = (&'static str, Vec<&'static str>)> {
        let rules = self.joins.iter().map(|applied| applied.rule);
        rules.filter(|rule| rule.steps.contains(&Operation::Stack)).map(|rule| {
            let modules = rule.join.iter().map(|pattern| names::leaf(names::parent(&pattern.text)));
            (names::leaf(&rule.into[0]), modules.collect())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_rule_is_read_and_its_patterns_compile() {
        assert!(RULES.all().count() > 200);
        for (name, _) in RULES.all() {
            for rule in rules_named(name).unwrap() {
                assert!(rule.from.is_some() == rule.into.is_empty(), "{name}");
                for pattern in rule.from.iter().chain(&rule.condition).chain(&rule.join) {
                    pattern.regex();
                }
                if rule.steps.contains(&Operation::Stack) {
                    let stack = (names::leaf(&rule.into[0]), rule.join.len());
                    let known = [("gate_up_proj", 2), ("up_proj", 1), ("down_proj", 1)];
                    assert!(known.contains(&stack), "{name} stacks its experts in a new way");
                }
            }
        }
    }
}
