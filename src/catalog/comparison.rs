//! Compares two configs by what they say, though different versions of transformers saved them.

use serde_json::Value;

use super::config::NESTED;
use super::rope;
use crate::common::names;
use crate::io::json::Object;

/// Fields that say how a file was saved or the model was run, and not what the model does.
const INCIDENTAL: [&str; 12] = [
    "__version__",
    "_from_model_config",
    "_name_or_path",
    "auto_map",
    "dtype",
    "output_attentions",
    "output_hidden_states",
    "quantization",
    "quantization_config",
    "torch_dtype",
    "transformers_version",
    "use_cache",
];
/// With the rotary settings, these decide which positions a token sees and how.
const POSITIONS: [&str; 7] = [
    "max_position_embeddings",
    "original_max_position_embeddings",
    "rope_local_base_freq",
    "sliding_window",
    "use_sliding_window",
    "is_causal",
    "use_bidirectional_attention",
];
pub const LABELS: [&str; 4] = ["id2label", "label2id", "num_labels", "problem_type"];
const TOKEN_ENDINGS: [&str; 3] = ["_token_id", "_token_ids", "_token_index"];

/// A field of the wanted config that the found config lacks, or has with another value.
pub struct Difference {
    /// The path of the nested config in which the found config has the field, or should have it.
    pub level: String,
    pub field: String,
    pub wanted: Value,
    /// Null if the found config lacks the field.
    pub found: Value,
}

impl Difference {
    pub fn path(&self) -> String {
        names::join(&self.level, &self.field)
    }

    /// Whether it is about the text model or the whole model, and not about a part such as a tower.
    pub fn is_of_text_model(&self) -> bool {
        self.level.split('.').all(|name| name.is_empty() || NESTED.contains(&name))
    }

    pub fn is_rotary(&self) -> bool {
        rope::FIELDS.contains(&&*self.field)
    }

    pub fn is_token(&self) -> bool {
        TOKEN_ENDINGS.iter().any(|ending| self.field.ends_with(ending))
    }

    /// Whether it is one of the settings that training changes: positions, labels and special tokens.
    pub fn is_trainable(&self) -> bool {
        let is_listed = POSITIONS.iter().chain(&LABELS).any(|field| *field == self.field);
        self.is_of_text_model() && (is_listed || self.is_rotary() || self.is_token())
    }
}

/// The fields of `wanted` that `found` lacks, or has with another value.
pub fn differences(wanted: &Object, found: &Object) -> Vec<Difference> {
    let mut all = Vec::new();
    compare(wanted, found, "", &mut all);
    all
}

fn text_config(config: &Object) -> Option<(&'static str, &Object)> {
    NESTED.iter().find_map(|name| Some((*name, config.get(*name)?.as_object()?)))
}

fn compare(wanted: &Object, found: &Object, level: &str, all: &mut Vec<Difference>) {
    // Some versions keep the text model's settings at the top, and others nest them.
    let nested = text_config(found).filter(|_| text_config(wanted).is_none());
    let locate = |is_stated: &dyn Fn(&Object) -> bool| match nested {
        Some((name, nested)) if is_stated(nested) || !is_stated(found) => {
            (names::join(level, name), nested)
        }
        _ => (level.to_owned(), found),
    };
    let mut note = |(level, config): (String, &Object), field: &str, wanted: Value| {
        let found = config.get(field).cloned().unwrap_or_default();
        if !say_the_same(&wanted, &found) {
            all.push(Difference { level, field: field.into(), wanted, found });
        }
    };
    if rope::is_stated(wanted) {
        let (level, config) = locate(&rope::is_stated);
        for (field, value) in rope::differences(wanted, config, say_the_same) {
            note((level.clone(), config), field, value);
        }
    }
    let is_config =
        |field: &str| field.ends_with("_config") || ["encoder", "decoder"].contains(&field);
    let stated = wanted.iter().filter(|(field, value)| {
        !value.is_null() && !is_incidental(field) && !rope::FIELDS.contains(&field.as_str())
    });
    let (configs, plain): (Vec<_>, Vec<_>) =
        stated.partition(|(field, value)| value.is_object() && is_config(field));
    for (field, value) in plain {
        let is_outer = LABELS.contains(&field.as_str()) || field == "architectures";
        let place =
            if is_outer { (level.into(), found) } else { locate(&|it| it.contains_key(field)) };
        note(place, field, value.clone());
    }
    for (field, own) in configs.into_iter().filter_map(|(it, own)| Some((it, own.as_object()?))) {
        match found.get(field).and_then(Value::as_object) {
            Some(theirs) => compare(own, theirs, &names::join(level, field), all),
            None if NESTED.contains(&field.as_str()) => {
                let mut own = own.clone();
                own.retain(|field, _| !["model_type", "architectures"].contains(&field.as_str()));
                compare(&own, found, level, all);
            }
            None => {}
        }
    }
}

/// Whether two values are equal but for incidental fields, nulls and the spelling of numbers.
pub fn say_the_same(one: &Value, other: &Value) -> bool {
    match (one, other) {
        (Value::Object(own), Value::Object(theirs)) => {
            let only_theirs = theirs.keys().filter(|field| !own.contains_key(*field));
            let mut fields = own.keys().chain(only_theirs);
            fields.all(|field| is_incidental(field) || say_the_same(&one[field], &other[field]))
        }
        (Value::Array(own), Value::Array(theirs)) => {
            own.len() == theirs.len() && own.iter().zip(theirs).all(|(a, b)| say_the_same(a, b))
        }
        (Value::Number(own), Value::Number(theirs)) => own.as_f64() == theirs.as_f64(),
        _ => one == other,
    }
}

fn is_incidental(field: &str) -> bool {
    INCIDENTAL.contains(&field)
}
