//! What mlx-lm's conversion changes in a tensor while it keeps the tensor's name, and which tensors it
//! leaves out.
//!
//! No file records these changes. Each entry was read from the `sanitize` method of a model in mlx-lm.

use super::{Types, conv1d, roles};
use crate::catalog::config::Config;
use crate::catalog::{Catalog, Form};
use crate::common::names;
use crate::io::json;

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

/// What the conversion does to a tensor's values.
#[derive(Clone, Copy, PartialEq)]
pub enum Alteration {
    PlusOne,
    Transposed,
    /// A convolution's input channels move from its second axis to its last.
    ChannelsLast,
    Rescaled,
}

pub struct ConversionStep {
    types: Types,
    pub alteration: Alteration,
    applies: fn(Changed, &str) -> bool,
    /// What the conversion does, to complete the words "conversion to MLX".
    pub action: &'static str,
    /// Whether a mistake could go unnoticed. That is so if the adapter's change would also fit the
    /// tensor's shape in the other form, and would give other values there.
    pub is_hidden: fn(Changed) -> bool,
}

static DIFFERENCES: [ConversionStep; 6] = [
    // falcon_h1.py
    ConversionStep {
        types: Types::Starting(&["falcon_h1"]),
        alteration: Alteration::Rescaled,
        applies: |tensor, _| tensor.shape.len() != 1,
        action: "multiplies this model's weights by constants",
        is_hidden: |_| true,
    },
    // baichuan_m1.py
    ConversionStep {
        types: Types::Starting(&["baichuan_m1"]),
        alteration: Alteration::Rescaled,
        applies: |_, module| roles::is_head(module),
        action: "normalises this model's head",
        is_hidden: |_| true,
    },
    // qwen3_5.py, qwen3_next.py and step3p5.py
    ConversionStep {
        types: Types::Starting(&["qwen3_5", "qwen3_next", "step3p5"]),
        alteration: Alteration::PlusOne,
        applies: |tensor, module| is_text_norm(tensor) && !module.ends_with("linear_attn.norm"),
        action: "adds 1 to this model's norms",
        is_hidden: |_| true,
    },
    // muse_spark.py
    ConversionStep {
        types: Types::Starting(&["muse_spark"]),
        alteration: Alteration::PlusOne,
        applies: |tensor, module| {
            let centred = [
                "input_layernorm",
                "pre_feedforward_layernorm",
                "post_feedforward_layernorm",
                "pre_expert_norm",
                "post_expert_norm",
            ];
            is_text_norm(tensor) && centred.contains(&names::leaf(module))
        },
        action: "adds 1 to this model's norms",
        is_hidden: |_| true,
    },
    // gpt2.py
    ConversionStep {
        types: Types::Passing(|config| {
            conv1d::is_used_by(config).unwrap_or(config.text().is_none())
        }),
        alteration: Alteration::Transposed,
        applies: |tensor, _| tensor.is_as_stored && conv1d::is_projection(tensor.key),
        action: "transposes Conv1D weights",
        is_hidden: |tensor| matches!(tensor.shape, [rows, cols] if rows == cols),
    },
    // Every model with a convolution, such as mamba.py, since MLX puts the channels last.
    ConversionStep {
        types: Types::Any,
        alteration: Alteration::ChannelsLast,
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

fn is_text_norm(tensor: Changed) -> bool {
    let module = names::parent(tensor.key);
    tensor.is_whole
        && names::leaf(tensor.key) == "weight"
        && roles::is_norm(module)
        && !roles::is_in_tower(module)
}

/// The step of the conversion, if any, because of which this change means something else in the
/// other form of the model.
pub fn difference(config: &Config, tensor: Changed) -> Option<&'static ConversionStep> {
    let module = names::parent(tensor.key);
    let applies =
        |entry: &&ConversionStep| (entry.applies)(tensor, module) && entry.types.include(config);
    DIFFERENCES.iter().find(applies)
}

/// Whether the conversion adds 1 to each value of this tensor.
pub fn adds_one(config: &Config, key: &str, shape: &[usize]) -> bool {
    let (is_flattened, is_by_expert) = (false, false);
    let whole =
        Changed { key, shape, is_whole: true, is_as_stored: true, is_flattened, is_by_expert };
    difference(config, whole).is_some_and(|step| step.alteration == Alteration::PlusOne)
}

/// Whether two shapes are the two forms of a convolution with one channel for each group. Its values
/// have the same order in both.
pub fn is_depthwise(one: &[usize], other: &[usize]) -> bool {
    let moves = |from: &[usize], to: &[usize]| match from {
        [out, 1, taps @ ..] => !taps.is_empty() && [&[*out], taps, &[1]].concat() == to,
        _ => false,
    };
    moves(one, other) || moves(other, one)
}

/// Whether the conversion can give a tensor this other shape, and leave its values in their order.
/// apertus.py makes scalars of its activations' parameters.
pub fn keeps_order(original: &[usize], converted: &[usize]) -> bool {
    is_depthwise(original, converted) || (original == [1] && converted.is_empty())
}

/// For the types whose values change, what `sanitize` takes as the sign of an unconverted model.
type Sign = fn(&Catalog, &str) -> bool;
const UNCONVERTED: [(Types, Sign); 3] = [
    (Types::Starting(&["falcon_h1", "qwen3_5", "qwen3_next"]), |catalog, key| {
        shown_form(catalog, key) == Some(Form::Original)
    }),
    (Types::Starting(&["step3p5"]), |_, key| key.contains(".moe.")),
    (Types::Starting(&["muse_spark"]), |_, key| key.ends_with("_residual_gate.gate")),
];

/// Whether mlx-lm would change this model's values as it loads it, whichever tool saved or
/// quantized it.
pub fn awaits_conversion(catalog: &Catalog) -> bool {
    let mut own = UNCONVERTED.iter().filter(|(types, _)| types.include(&catalog.config));
    own.any(|(_, sign)| catalog.names().any(|key| sign(catalog, key) && !roles::is_in_tower(key)))
}

/// Whether a converted model may lack this tensor, because mlx-lm does not use it. It leaves out
/// towers, the layers that predict further tokens, and the keys and values of layers that share
/// those of an earlier one (gemma4_text.py).
pub fn leaves_out(config: &Config, key: &str) -> bool {
    let layer = names::split_at_layer(key).map(|(_, layer, _)| layer);
    let is_from = |first: usize| layer.is_some_and(|layer| layer >= first);
    let count = |field| config.all(field).first().and_then(|it| json::count(it)).unwrap_or(0);
    let is_shareable = ["k_proj", "v_proj", "k_norm"].contains(&names::leaf(names::parent(key)));
    let shared = if is_shareable { count("num_kv_shared_layers") } else { 0 };
    roles::is_in_tower(key)
        || roles::is_extra_predictor(key)
        || config.layer_count().is_some_and(|layers| is_from(layers.saturating_sub(shared)))
}

/// deepseek_v3.py and the models like it cut the first of these into two stacks, with a matrix for
/// each head. The second has the head's first rows, transposed, and the third has the others.
pub const LATENT_ATTENTION: [&str; 3] =
    ["kv_b_proj.weight", "embed_q.weight", "unembed_out.weight"];

/// gpt_oss.py cuts the first of these into its even and its odd values.
pub const ALTERNATING_BIASES: [&str; 3] = ["gate_up_proj_bias", "gate_proj.bias", "up_proj.bias"];

/// The form that a tensor's name or shape proves.
pub fn shown_form(catalog: &Catalog, key: &str) -> Option<Form> {
    if key.contains("switch_mlp") {
        return Some(Form::Mlx);
    }
    // A convolution with one channel for each group has its channels last once it is converted.
    let is_depthwise =
        ["conv1d.weight", "conv_1d.weight", "conv.conv.weight"].map(|end| key.ends_with(end));
    match is_depthwise.contains(&true).then(|| catalog.shape(key))?? {
        // Encoders of sound also have pointwise convolutions, which have this shape from the start.
        [_, (2..), 1] if roles::is_in_tower(key) && !key.contains("depthwise") => None,
        [_, (2..), 1] => Some(Form::Mlx),
        [_, 1, (2..)] => Some(Form::Original),
        _ => None,
    }
}
