//! Keeps the config's vocabulary and label counts in step with replaced tensors.

use serde_json::Value;

use super::place::{Effect, Placements};
use super::quantization::describe;
use super::tying::Ends;
use crate::checkpoint::config::for_each_level;
use crate::error::{Result, ensure};
use crate::format::json::{self, Object};
use crate::{Catalog, names};

#[derive(Default)]
pub struct Sizes {
    vocabulary: Option<usize>,
    labels: Option<usize>,
}

fn saved_rows(placements: &Placements, key: &str) -> Option<usize> {
    placements.get(key)?.iter().find_map(|placed| match &placed.effect {
        Effect::Saved { tensor, .. } => tensor.shape.first().copied(),
        Effect::Update { .. } => None,
    })
}

impl Sizes {
    /// The counts that differ from the base's.
    pub fn of(catalog: &Catalog, ends: Option<&Ends>, placements: &Placements) -> Result<Self> {
        let base_rows = |key: &str| describe(catalog, key).ok()?.1.first().copied();
        let stated = |field| catalog.config.all(field).first().and_then(|value| json::count(value));
        let mut sizes = Self::default();
        if let Some(ends) = ends {
            let before = base_rows(&ends.embedding).or_else(|| stated("vocab_size"));
            let resized = |key| {
                saved_rows(placements, key).filter(|rows| Some(*rows) != base_rows(key).or(before))
            };
            sizes.vocabulary = resized(&ends.embedding).or_else(|| resized(&ends.head));
            let biases = [names::parent(&ends.head), names::parent(names::parent(&ends.head))]
                .map(|module| names::join(module, "bias"));
            for key in [&ends.embedding, &ends.head].into_iter().chain(&biases) {
                let untied_rows = before.filter(|_| {
                    *key == ends.head
                        && placements.contains_key(&ends.embedding)
                        && ends.is_tied == Some(true)
                });
                if let (Some(tokens), Some(rows)) = (
                    sizes.vocabulary,
                    saved_rows(placements, key)
                        .or_else(|| base_rows(key))
                        .or(untied_rows.filter(|_| placements.contains_key(key))),
                ) {
                    ensure!(
                        rows == tokens,
                        Mismatch,
                        "the adapter resizes the vocabulary to {tokens} tokens, but {key} would have {rows}; save it with save_embedding_layers=True"
                    );
                }
            }
        }
        let is_label_weight =
            |key: &&String| key.strip_suffix(".weight").is_some_and(names::is_label_layer);
        let labels = placements
            .keys()
            .filter(is_label_weight)
            .filter_map(|key| saved_rows(placements, key))
            .next_back();
        let named =
            catalog.config.all("id2label").last().and_then(|names| Some(names.as_object()?.len()));
        // transformers assumes two.
        sizes.labels =
            labels.filter(|labels| *labels != named.or_else(|| stated("num_labels")).unwrap_or(2));
        Ok(sizes)
    }

    pub fn are_changed(&self) -> bool {
        self.vocabulary.or(self.labels).is_some()
    }

    /// Edits the config, and says what changed.
    pub fn record(&self, fields: &mut Object, changes: &mut Vec<String>) {
        if let Some(tokens) = self.vocabulary {
            let earlier = changes.len();
            for_each_level(fields, "", &mut |level, fields| {
                if let Some(value) = fields.get_mut("vocab_size") {
                    *value = tokens.into();
                    changes.push(format!("{} = {tokens}", names::join(level, "vocab_size")));
                }
            });
            if changes.len() == earlier {
                // The count was the class's default, at the text model's level if there is one.
                let level = if fields.get("text_config").is_some_and(Value::is_object) {
                    "text_config"
                } else {
                    ""
                };
                for_each_level(fields, "", &mut |at, fields| {
                    drop((at == level).then(|| fields.insert("vocab_size".into(), tokens.into())))
                });
                changes.push(format!("{} = {tokens}", names::join(level, "vocab_size")));
            }
        }
        if let Some(labels) = self.labels {
            let all = || (0..labels).map(|id| (id, format!("LABEL_{id}")));
            fields.insert(
                "id2label".into(),
                all().map(|(id, label)| (id.to_string(), label)).collect(),
            );
            fields.insert("label2id".into(), all().map(|(id, label)| (label, id)).collect());
            if let Some(value) = fields.get_mut("num_labels") {
                *value = labels.into();
            }
            changes.push(format!(
                "id2label and label2id have {labels} labels, named LABEL_0 and so on"
            ));
        }
    }
}
