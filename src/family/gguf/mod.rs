//! What llama.cpp's converter does to a model on its way into a GGUF file.
//!
//! It renames every tensor, and changes some while keeping their shapes. The file records none of
//! that, so an architecture that is not in the table cannot be fused into.

mod architectures;
pub mod order;

use serde_json::Value;

use crate::catalog::config::Config;
use crate::common::error::{Result, error};
use crate::common::names;
use crate::io::gguf::metadata::ARCHITECTURE;
use crate::io::json::{self, Object};
use order::Order;

pub const EMBEDDING: &str = "token_embd.weight";
/// If a file lacks it, llama.cpp uses the embedding in its place.
pub const HEAD: &str = "output.weight";
const LAYERS: &str = "blk";
/// Computed tables that lie outside the layers, though every layer uses them.
const FOR_EVERY_LAYER: [&str; 3] =
    ["rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"];

/// The matrices that the converter writes as F32, whatever type it is asked for.
const ALWAYS_F32: [&str; 4] = ["ffn_gate_inp", "ffn_gate_inp_shexp", "position_embd", "ssm_conv1d"];
/// The matrices that llama.cpp uses otherwise than in a product, apart from the embedding.
const WITHOUT_FACTORS: [&str; 2] = ["position_embd", "ssm_conv1d"];

/// Keys of the metadata, after the architecture's name, with their fields in transformers' configs.
const SETTINGS: [(&str, &str); 6] = [
    ("block_count", "num_hidden_layers"),
    ("attention.head_count", order::HEADS),
    ("attention.head_count_kv", order::KEY_VALUE_HEADS),
    ("ssm.group_count", order::LINEAR_KEY_HEADS),
    ("ssm.time_step_rank", order::LINEAR_VALUE_HEADS),
    ("ssm.inner_size", order::LINEAR_VALUE_SIZE),
];

/// One value of `general.architecture`.
#[derive(Debug)]
pub struct Architecture {
    pub name: &'static str,
    /// The types of transformers that become it. The last is that of a model with experts.
    model_types: &'static [&'static str],
    /// What transformers has in the place of `blk`.
    layers: &'static str,
    /// The first entry for a tensor counts.
    names: &'static [Names],
    /// Whether llama.cpp uses a head that is stored beside the embedding.
    pub can_untie: bool,
    /// Whether the converter cuts the rows of the embedding that lie past the last token.
    pub cuts_vocabulary: bool,
}

type Names = &'static [Name];

/// A module, or else one tensor, by its names within a layer or outside the layers.
#[derive(Debug)]
struct Name {
    stored: &'static str,
    /// In transformers. `*` stands for the number of an expert.
    original: &'static str,
    changes: &'static [Change],
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Change {
    Reordered(Order),
    /// The matrices of all experts are stacked.
    Experts,
    /// A Conv1D weight is turned from `[in, out]` to `[out, in]`.
    Conv1d,
    /// A convolution `[channels, 1, taps]` loses its middle axis.
    Depthwise,
    /// A matrix of one row may be stored as a vector.
    OneRow,
    PlusOne,
    /// Each value `x` becomes `-exp(x)`.
    NegatedExp,
}

/// What a tensor of a GGUF file was in transformers.
pub struct Origin {
    /// `*` stands for the number of an expert.
    pub path: String,
    pub layer: usize,
    pub changes: &'static [Change],
}

impl Origin {
    pub fn has(&self, change: Change) -> bool {
        self.changes.contains(&change)
    }

    pub fn order(&self) -> Option<Order> {
        self.changes.iter().find_map(|change| {
            if let Change::Reordered(order) = change { Some(*order) } else { None }
        })
    }
}

/// The architecture that a GGUF model states, or `None` for any other model.
pub fn stated(config: &Config) -> Option<&str> {
    config.fields().ok()??.get(ARCHITECTURE)?.as_str()
}

/// The number of layers that a GGUF model states.
pub fn layer_count(config: &Config) -> Option<usize> {
    json::count(config.all(&names::join(stated(config)?, SETTINGS[0].0)).first()?)
}

/// Whether llama.cpp computes with this tensor only if it is F32.
pub fn needs_f32(key: &str, shape: &[usize]) -> bool {
    let module = names::leaf(names::parent(key));
    shape.len() < 2 || names::leaf(key) != "weight" || ALWAYS_F32.contains(&module)
}

/// Whether llama.cpp applies an adapter's factors to this matrix.
pub fn takes_factors(key: &str) -> bool {
    !WITHOUT_FACTORS.contains(&names::leaf(names::parent(key)))
}

/// The modules of a layer that produce a projection's inputs, and so decide how large each is.
pub enum Producers {
    /// The first of these that the layer has.
    Norm(&'static [&'static str]),
    Projections([&'static str; 2]),
}

pub fn producers(projection: &str) -> Option<Producers> {
    Some(match projection {
        "attn_q" | "attn_k" | "attn_v" | "attn_qkv" | "attn_gate" | "ssm_alpha" | "ssm_beta" => {
            Producers::Norm(&["attn_norm"])
        }
        "ffn_gate" | "ffn_up" | "ffn_gate_shexp" | "ffn_up_shexp" => {
            Producers::Norm(&["ffn_norm", "post_attention_norm"])
        }
        "ffn_down" => Producers::Projections(["ffn_gate", "ffn_up"]),
        "ffn_down_shexp" => Producers::Projections(["ffn_gate_shexp", "ffn_up_shexp"]),
        _ => return None,
    })
}

pub fn is_used_by_every_layer(key: &str) -> bool {
    FOR_EVERY_LAYER.contains(&key)
}

impl Architecture {
    pub fn named(name: &str) -> Result<&'static Self> {
        architectures::ALL.iter().find(|known| known.name == name).ok_or_else(|| {
            let known = architectures::ALL.each_ref().map(|known| known.name).join(", ");
            error!(
                Unsupported,
                "lorafuse does not know what conversion to GGUF does to the tensors of the architecture {name}, only to those of {known}; fuse the trainer's own adapter into the safetensors model, and convert the result with llama.cpp's convert_hf_to_gguf.py"
            )
        })
    }

    /// Whether a model with this config of transformers becomes this architecture.
    pub fn is_made_from(&self, config: &Config) -> bool {
        config.is_type(|name| self.model_types.contains(&name))
    }

    /// What planning needs of a GGUF model's metadata, as a config of transformers.
    pub fn config(&self, metadata: &Config) -> Object {
        let stated = |key: &str| metadata.all(&names::join(self.name, key)).first().copied();
        let has_experts = stated("expert_count").and_then(Value::as_u64) > Some(0);
        let model_type = self.model_types[if has_experts { self.model_types.len() - 1 } else { 0 }];
        let settings = SETTINGS
            .iter()
            .filter_map(|(key, field)| Some(((*field).into(), stated(key)?.clone())));
        settings.chain([("model_type".into(), model_type.into())]).collect()
    }

    /// `None` for a tensor that transformers does not have, such as a table of rotary frequencies.
    pub fn origin(&self, key: &str) -> Option<Origin> {
        let (prefix, layer, inner) = match names::split_at_layer(key) {
            Some((LAYERS, layer, inner)) => (format!("{}.{layer}", self.layers), layer, inner),
            _ => (String::new(), 0, key),
        };
        self.names.iter().copied().flatten().find_map(|name| {
            let parameter = inner.strip_prefix(name.stored)?;
            let changes = match parameter {
                ".bias" if name.changes == [Change::Conv1d] => &[],
                "" | ".weight" | ".bias" => name.changes,
                _ => return None,
            };
            let path = names::join(&prefix, name.original) + parameter;
            Some(Origin { path, layer, changes })
        })
    }
}
