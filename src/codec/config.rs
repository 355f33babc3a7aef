//! Keeps what a model's config says about quantization true of the result.
//!
//! Each function edits one level of the config, whose path is `level`, and adds a line to `changes`
//! for each field that it changed.

use super::Storage;
use crate::common::dtype::DType;
use crate::common::names;
use crate::io::json::Object;

/// The fields that describe quantization. Where a config has both, the first counts.
pub(super) const FIELDS: [&str; 2] = ["quantization", "quantization_config"];

/// Removes every description, for a result that is wholly dense.
pub fn remove(level: &str, fields: &mut Object, changes: &mut Vec<String>) {
    for field in FIELDS.into_iter().chain(["compression_config", "_pre_quantization_dtype"]) {
        if fields.shift_remove(field).is_some() {
            changes.push(format!("{} removed", names::join(level, field)));
        }
    }
}

/// Makes every description agree with the storage of these weights, which are given by key.
pub fn record<'a>(
    weights: impl Iterator<Item = (&'a str, Storage)> + Clone,
    level: &str,
    fields: &mut Object,
    changes: &mut Vec<String>,
) {
    for field in FIELDS {
        let Some(description) = fields.get_mut(field) else { continue };
        let count =
            weights.clone().filter(|(key, storage)| storage.record(key, description)).count();
        if count > 0 {
            let path = names::join(level, field);
            changes.push(format!("{path} has new entries for {count} modules"));
        }
    }
}

/// Names a new type for the weights, wherever the config names one.
pub fn set_dtype(dtype: DType, level: &str, fields: &mut Object, changes: &mut Vec<String>) {
    let name = match dtype {
        DType::F32 => "float32",
        DType::F16 => "float16",
        _ => "bfloat16",
    };
    for field in ["dtype", "torch_dtype"] {
        if let Some(value) =
            fields.get_mut(field).filter(|value| value.is_string() && *value != name)
        {
            *value = name.into();
            changes.push(format!("{} = {name}", names::join(level, field)));
        }
    }
}
