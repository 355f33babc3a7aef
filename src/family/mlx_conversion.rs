//! What mlx-lm's conversion changes in a tensor while it keeps the tensor's name.
//!
//! No file records these changes. Each entry was read from the `sanitize` method of a model in mlx-lm.

use super::{Types, conv1d, roles};
use crate::catalog::config::Config;
use crate::catalog::{Catalog, Form};
use crate::common::names;

/// A tensor of the base, and how an adapter changes it.
#[derive(Clone, Copy)]
pub struct Changed<'a> {
    pub key: &'a str,
    pub shape: &'a [usize],
    /// Whether the adapter replaces it.
    pub is_whole: bool,
    /// Whether the adapter's tensors are in the stored orientation, whatever the layer computes.
    pub is_as_stored: bool,
    /// Whether the adapter's tensors treat all axes after the first as one.
    pub is_flattened: bool,
    /// Whether the adapter has a pair of factors for each expert in it.
    pub is_by_expert: bool,
}

pub struct ConversionStep {
    types: Types,
    applies: fn(Changed, &str) -> bool,
    /// What the conversion does, to complete the words "conversion to MLX".
    pub action: &'static str,
    /// Whether a mistake could go unnoticed. That is so if the adapter's change would also fit the
    /// tensor's shape in the other form, and would give other values there.
    pub is_hidden: fn(Changed) -> bool,
}

static DIFFERENCES: [ConversionStep; 5] = [
    // falcon_h1.py
    ConversionStep {
        types: Types::Starting(&["falcon_h1"]),
        applies: |tensor, _| tensor.shape.len() != 1,
        action: "multiplies this model's weights by constants",
        is_hidden: |_| true,
    },
    // baichuan_m1.py
    ConversionStep {
        types: Types::Starting(&["baichuan_m1"]),
        applies: |_, module| roles::is_head(module),
        action: "normalises this model's head",
        is_hidden: |_| true,
    },
    // qwen3_5.py, qwen3_next.py and step3p5.py
    ConversionStep {
        types: Types::Starting(&["qwen3_5", "qwen3_next", "step3p5"]),
        applies: |tensor, module| {
            tensor.is_whole
                && roles::is_norm(module)
                && !module.ends_with("linear_attn.norm")
                && !roles::is_in_tower(module)
        },
        action: "adds 1 to this model's norms",
        is_hidden: |_| true,
    },
    // gpt2.py
    ConversionStep {
        types: Types::Passing(|config| {
            conv1d::is_used_by(config).unwrap_or(config.text().is_none())
        }),
        applies: |tensor, _| tensor.is_as_stored && conv1d::is_projection(tensor.key),
        action: "transposes Conv1D weights",
        is_hidden: |tensor| matches!(tensor.shape, [rows, cols] if rows == cols),
    },
    // Every model with a convolution, such as mamba.py, since MLX puts the channels last.
    ConversionStep {
        types: Types::Any,
        applies: |tensor, _| tensor.shape.len() > 2 && !tensor.is_by_expert,
        action: "reorders the axes of such weights",
        is_hidden: |tensor| {
            let inner = &tensor.shape[1..];
            // Experts get other names when they are converted.
            !tensor.key.contains("experts")
                && inner.iter().filter(|length| **length > 1).count() > 1
                && (tensor.is_flattened || inner.iter().all(|length| *length == inner[0]))
        },
    },
];

/// The step of the conversion, if any, because of which this change means something else in the
/// other form of the model.
pub fn difference(config: &Config, tensor: Changed) -> Option<&'static ConversionStep> {
    let module = names::parent(tensor.key);
    let applies =
        |entry: &&ConversionStep| (entry.applies)(tensor, module) && entry.types.include(config);
    DIFFERENCES.iter().find(applies)
}

/// The form that a tensor's name or shape proves.
pub fn shown_form(catalog: &Catalog, key: &str) -> Option<Form> {
    if key.contains("switch_mlp") {
        return Some(Form::Mlx);
    }
    // A convolution with one channel for each group has its channels last once it is converted.
    match key.ends_with("conv1d.weight").then(|| catalog.shape(key))?? {
        [_, (2..), 1] => Some(Form::Mlx),
        [_, 1, (2..)] => Some(Form::Original),
        _ => None,
    }
}
