//! Keeps the configs in step with the result's tokenizer, as transformers' Trainer does in memory.
//! Generation stops at the ids that the configs give, and never asks the tokenizer.

use std::path::Path;

use serde_json::Value;

use super::editor::{Editor, value_at};
use crate::catalog::Catalog;
use crate::common::error::ErrorKind;
use crate::container::output::SideFiles;
use crate::container::tokenizer::Tokenizer;
use crate::io::json::{self, Object};
use crate::plan::side::Side;
use crate::plan::sizes::Sizes;

const GENERATION: &str = "generation_config.json";
const END: &str = "eos_token";
const ROLES: [&str; 3] = [END, "pad_token", "bos_token"];

/// A warning if the result's tokenizer can give an id that the embedding has no row for.
pub fn check_rows(side: &Side, sizes: &Sizes) -> Option<String> {
    let of_base = Some(&side.base_tokenizer).filter(|_| sizes.vocabulary.is_some());
    let (tokenizer, rows) = (side.new_tokenizer.as_ref().or(of_base)?, sizes.rows?);
    let (token, id) = tokenizer.tokens().last.as_ref().filter(|(_, id)| *id >= rows)?;
    Some(format!(
        "the tokenizer of {} needs {} rows, as it gives {token} the id {id}, but the model's vocabulary has {rows}; a text with such a token will fail, so if training used it, save the adapter with save_embedding_layers=True",
        tokenizer.folder.display(),
        id.saturating_add(1)
    ))
}

/// Writes the ids of new end, pad and start tokens into the config and the generation config.
pub fn record(base: &Catalog, sizes: &Sizes, side: &mut Side, editor: &mut Editor) {
    let Some(tokenizer) = &side.new_tokenizer else { return };
    let of_base = base.config.fields().ok().flatten();
    for role in ROLES {
        let field = format!("{role}_id");
        let Some(id) = new_id(role, tokenizer, &side.base_tokenizer, editor) else { continue };
        // transformers cannot build an embedding whose pad token lies outside it.
        if sizes.rows.is_some_and(|rows| id >= rows) {
            continue;
        }
        if let Some(of_base) = of_base {
            for path in editor.places_of(&field) {
                let (now, before) = (value_at(&editor.fields, &path), value_at(of_base, &path));
                if let Some(value) = updated(role, id, now, before, now.is_array()) {
                    editor.set(&path, value, " (from the tokenizer)");
                }
            }
        }
        editor.changes.extend(record_for_generation(role, id, base, &mut side.files));
    }
}

/// The id of the token in this role, if it is another than in the base's tokenizer.
fn new_id(role: &str, own: &Tokenizer, base: &Tokenizer, editor: &mut Editor) -> Option<usize> {
    let (token, id) = own.tokens().roles.get(role)?;
    let is_as_in_base = base.tokens().roles.get(role).is_some_and(|(before, before_id)| {
        before == token && id.zip(*before_id).is_none_or(|(id, before)| id == before)
    });
    if id.is_none() && !is_as_in_base && base.tokens().roles.contains_key(role) {
        editor.warnings.push(format!(
            "the {role} of {} is now {token}, and its files do not give that token's id; set {role}_id in the result's config.json and {GENERATION}",
            own.folder.display()
        ));
    }
    id.filter(|_| !is_as_in_base)
}

/// The new value for the field of a special token, or `None` if the field is to stay as it is.
/// Earlier end tokens stay in the list if `keeps_end_tokens` is set.
fn updated(
    role: &str,
    id: usize,
    now: &Value,
    in_base: &Value,
    keeps_end_tokens: bool,
) -> Option<Value> {
    let ids = now.as_array().map_or(std::slice::from_ref(now), Vec::as_slice);
    let is_trained = now != in_base && !now.is_null();
    if ids.iter().any(|own| json::count(own) == Some(id)) {
        None
    } else if role == END && (keeps_end_tokens || is_trained) && !now.is_null() {
        Some([&[id.into()], ids].concat().into())
    } else {
        // For the other special tokens, a value from the adapter's own config is kept.
        (!is_trained).then(|| id.into())
    }
}

/// A model without a generation config needs none, as transformers then reads its config.
fn record_for_generation(
    role: &str,
    id: usize,
    base: &Catalog,
    side: &mut SideFiles,
) -> Option<String> {
    let (name, field) = (Path::new(GENERATION), format!("{role}_id"));
    let mut fields = side.object(name)?;
    let read = |root: &Path| json::read_object(&root.join(name), ErrorKind::InvalidCheckpoint).ok();
    let of_base: Object = base.folder.as_deref().and_then(read).unwrap_or_default();
    let value = updated(role, id, value_at(&fields, &field), value_at(&of_base, &field), true)?;
    let change = format!("{field} = {} in {GENERATION} (from the tokenizer)", json::show(&value));
    fields.insert(field, value);
    side.rewrite(name, &fields);
    Some(change)
}
