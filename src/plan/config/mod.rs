//! The result's config. It follows the tensors, the tokenizer and what training changed.

pub mod class;
pub mod editor;
pub mod tokens;
pub mod trained;

use super::side::Side;
use super::sizes::Sizes;
use crate::catalog::Catalog;
use crate::common::error::Result;
use editor::Editor;
use trained::Trained;

/// What the adapters do to the config, apart from untying the head.
pub struct Effects<'a> {
    pub trained: &'a [Trained],
    pub class: &'a class::Choice,
    pub sizes: &'a Sizes,
}

impl Effects<'_> {
    /// Edits a copy of the base's config, and the generation config in `side`.
    pub fn apply(&self, base: &Catalog, side: &mut Side) -> Result<Editor> {
        let mut editor = Editor::default();
        editor.warnings.extend(self.class.warning.clone());
        editor.warnings.extend(tokens::check_rows(side, self.sizes));
        let fields = base.config.fields().ok().flatten();
        if let Some(fields) = fields {
            editor.fields.clone_from(fields);
            trained::carry(self.trained, fields, self.sizes, &mut editor)?;
            if let Some(class) = &self.class.class {
                editor.set(class::FIELD, vec![class.as_str()].into(), "");
            }
            self.record_sizes(&mut editor);
        }
        tokens::record(base, self.sizes, side, &mut editor);
        match fields {
            Some(fields) => trained::name_others(self.trained, fields, &mut editor),
            None if self.trained.is_empty() => {}
            None => editor.warnings.push(
                "the settings that were saved beside the adapter, as in config.json, were not used, as the base has no config to change".into(),
            ),
        }
        Ok(editor)
    }

    fn record_sizes(&self, editor: &mut Editor) {
        if let Some(tokens) = self.sizes.vocabulary {
            for path in editor.places_of(super::sizes::VOCABULARY) {
                editor.set(&path, tokens.into(), "");
            }
        }
        for (path, size) in &self.sizes.others {
            editor.set(path, (*size).into(), "");
        }
        let labels = self.sizes.labels;
        let named = editor.fields.get("id2label").and_then(|names| Some(names.as_object()?.len()));
        if !self.sizes.has_new_labels || named == Some(labels) {
            return;
        }
        let (all, fields) =
            (|| (0..labels).map(|id| (id, format!("LABEL_{id}"))), &mut editor.fields);
        fields
            .insert("id2label".into(), all().map(|(id, label)| (id.to_string(), label)).collect());
        fields.insert("label2id".into(), all().map(|(id, label)| (label, id)).collect());
        if let Some(value) = fields.get_mut("num_labels") {
            *value = labels.into();
        }
        let change = format!("id2label and label2id have {labels} labels, named LABEL_0 and so on");
        editor.changes.push(change);
    }
}
