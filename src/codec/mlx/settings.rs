//! How mlx-lm describes quantization in a config.
//!
//! A description gives `mode`, `bits` and `group_size` for the whole model. A module that differs
//! has an entry of its own, with the same three fields, under its path.

use serde_json::{Value, json};

use super::FIXED;
use crate::codec::Quantization;
use crate::common::names;
use crate::io::json;

/// What a config says about one module. It need not be a format that exists.
#[derive(Clone, Copy, PartialEq)]
pub struct Settings<'a> {
    pub mode: &'a str,
    pub bits: usize,
    pub group_size: usize,
}

/// What MLX assumes when it is told nothing.
pub const DEFAULT: Settings = Settings { mode: "affine", bits: 4, group_size: 64 };

impl<'a> Settings<'a> {
    /// The settings that a description gives a module, if it gives any.
    pub fn read(description: &'a Value, module: &str) -> Option<Self> {
        let own = description.get(module).filter(|own| own.is_object());
        let entry = own.unwrap_or(description);
        let mode = entry.get("mode").and_then(Value::as_str).unwrap_or(DEFAULT.mode);
        // mlx-lm's mixed recipes leave the group size null in a module's own entry. MLX then uses
        // the mode's default, and not the size that the rest of the model has.
        let mut fixed = FIXED.iter().filter_map(|format| format.quantization());
        let default = fixed.find(|format| format.mode == mode).map_or(DEFAULT, Settings::from);
        let read = |field, default| match &entry[field] {
            Value::Null => own.map(|_| default),
            value => json::count(value),
        };
        let bits = read("bits", default.bits)?;
        Some(Self { mode, bits, group_size: read("group_size", default.group_size)? })
    }
}

impl From<Quantization> for Settings<'_> {
    fn from(Quantization { mode, bits, group_size }: Quantization) -> Self {
        Self { mode, bits, group_size }
    }
}

/// A format, as a description or a module's entry has it.
pub fn entry(Quantization { mode, bits, group_size, .. }: Quantization) -> Value {
    json!({"group_size": group_size, "bits": bits, "mode": mode})
}

/// Gives the module of the weight `key` an entry of its own if the description is wrong about it,
/// and returns whether it did. A description that is not in mlx-lm's form is left alone.
pub fn record(format: Quantization, key: &str, description: &mut Value) -> bool {
    let module = names::parent(key);
    let is_stale = Settings::read(description, "").is_some()
        && Settings::read(description, module) != Some(format.into());
    if is_stale {
        description[module] = entry(format);
    }
    is_stale
}
