//! Keeps the config's vocabulary and label counts in step with replaced tensors.

use std::collections::BTreeMap;

use serde_json::Value;

use super::place::{Effect, Placements};
use super::quantization::describe;
use super::tying::Ends;
use crate::checkpoint::config::for_each_level;
use crate::error::{Result, ensure};
use crate::format::json::{self, Object};
use crate::{Catalog, names};

const VOCABULARY: &str = "vocab_size";

/// The counts that differ from the base's.
#[derive(Default)]
pub struct Sizes {
    vocabulary: Option<usize>,
    labels: Option<usize>,
}

/// The shapes of tensors before and after the fusion.
struct Shapes<'a> {
    catalog: &'a Catalog,
    placements: &'a Placements,
    /// Keys that the result gains, each with the key that it starts as a copy of.
    copies: &'a BTreeMap<String, String>,
}

impl Shapes<'_> {
    fn saved(&self, key: &str) -> Option<&[usize]> {
        self.placements.get(key)?.iter().find_map(|placed| match &placed.effect {
            Effect::Saved { tensor, .. } => Some(tensor.shape.as_slice()),
            Effect::Update { .. } => None,
        })
    }

    fn base(&self, key: &str) -> Option<Vec<usize>> {
        let origin = self.copies.get(key).map_or(key, String::as_str);
        describe(self.catalog, origin).ok().map(|(_, shape)| shape)
    }

    fn stated(&self, field: &str) -> Option<usize> {
        json::count(self.catalog.config.all(field).first()?)
    }

    /// Requires that this axis of a tensor, if the result has it, ends up with `count` entries.
    fn check(&self, key: &str, axis: usize, count: usize, noun: &str, remedy: &str) -> Result<()> {
        let shape = self.saved(key).map(Vec::from).or_else(|| self.base(key));
        let found = shape.and_then(|shape| shape.get(axis).copied()).unwrap_or(count);
        ensure!(
            found == count,
            Mismatch,
            "the adapter resizes the model to {count} {noun}, but {key} would have {found}; {remedy}"
        );
        Ok(())
    }

    fn vocabulary(&self, ends: &Ends) -> Result<Option<usize>> {
        let base_rows = |key: &str| self.base(key)?.first().copied();
        let before = base_rows(&ends.embedding).or_else(|| self.stated(VOCABULARY));
        let resized = |key: &str| {
            let rows = *self.saved(key)?.first()?;
            (Some(rows) != base_rows(key).or(before)).then_some(rows)
        };
        let Some(tokens) = resized(&ends.embedding).or_else(|| resized(&ends.head)) else {
            return Ok(None);
        };
        // A masked language model keeps the head's bias one level further out.
        let head = names::parent(&ends.head);
        let biases = [head, names::parent(head)].map(|module| names::join(module, "bias"));
        for key in [&ends.embedding, &ends.head].into_iter().chain(&biases) {
            self.check(key, 0, tokens, "tokens", "save it with save_embedding_layers=True")?;
        }
        self.check(
            "final_logits_bias",
            1,
            tokens,
            "tokens",
            "resize the base in transformers, save it, and fuse into that",
        )?;
        Ok(Some(tokens))
    }

    fn labels(&self) -> Result<Option<usize>> {
        // Of several layers in a classifier, the one that gives the labels sorts last.
        let last = self.placements.keys().rev().find_map(|key| {
            let module =
                key.strip_suffix(".weight").filter(|module| names::is_label_layer(module))?;
            let &[labels, _, ..] = self.saved(key)? else { return None };
            Some((module, labels))
        });
        let Some((module, labels)) = last else { return Ok(None) };
        self.check(&names::join(module, "bias"), 0, labels, "labels", "save the adapter again")?;
        let names = self.catalog.config.all("id2label");
        let named = names.last().and_then(|names| Some(names.as_object()?.len()));
        // transformers assumes two.
        let before = named.or_else(|| self.stated("num_labels")).unwrap_or(2);
        Ok((labels != before).then_some(labels))
    }
}

impl Sizes {
    pub fn of(
        catalog: &Catalog,
        ends: Option<&Ends>,
        placements: &Placements,
        copies: &BTreeMap<String, String>,
    ) -> Result<Self> {
        let shapes = Shapes { catalog, placements, copies };
        let vocabulary = ends.map_or(Ok(None), |ends| shapes.vocabulary(ends))?;
        Ok(Self { vocabulary, labels: shapes.labels()? })
    }

    pub fn are_changed(&self) -> bool {
        self.vocabulary.or(self.labels).is_some()
    }

    /// Edits the config, and says what changed.
    pub fn record(&self, fields: &mut Object, changes: &mut Vec<String>) {
        if let Some(tokens) = self.vocabulary {
            record_vocabulary(tokens, fields, changes);
        }
        if let Some(labels) = self.labels {
            record_labels(labels, fields, changes);
        }
    }
}

fn record_vocabulary(tokens: usize, fields: &mut Object, changes: &mut Vec<String>) {
    let mut is_stated = false;
    for_each_level(fields, "", &mut |_, fields| is_stated |= fields.contains_key(VOCABULARY));
    // If no level states it, it was the class's default, at the text model's level.
    let home =
        if fields.get("text_config").is_some_and(Value::is_object) { "text_config" } else { "" };
    for_each_level(fields, "", &mut |level, fields| {
        if fields.contains_key(VOCABULARY) || (!is_stated && level == home) {
            fields.insert(VOCABULARY.into(), tokens.into());
            changes.push(format!("{} = {tokens}", names::join(level, VOCABULARY)));
        }
    });
}

fn record_labels(labels: usize, fields: &mut Object, changes: &mut Vec<String>) {
    let all = || (0..labels).map(|id| (id, format!("LABEL_{id}")));
    fields.insert("id2label".into(), all().map(|(id, label)| (id.to_string(), label)).collect());
    fields.insert("label2id".into(), all().map(|(id, label)| (label, id)).collect());
    if let Some(value) = fields.get_mut("num_labels") {
        *value = labels.into();
    }
    changes.push(format!("id2label and label2id have {labels} labels, named LABEL_0 and so on"));
}
