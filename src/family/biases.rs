//! Which projections have no bias, in the decoders that AutoGPTQ and AutoRound quantize.
//!
//! Those tools may store a bias of zeros for every layer, which loaders then ignore. The source is
//! each type's model class in transformers.

use crate::catalog::Catalog;
use crate::common::names;

const WITHOUT: [&str; 8] =
    ["gemma", "gemma2", "llama", "mistral", "mixtral", "phi3", "qwen3", "qwen3_moe"];
/// These have biases in their queries, keys and values alone.
const IN_ATTENTION_INPUTS: [&str; 2] = ["qwen2", "qwen2_moe"];

/// Whether the model's class is known to have no place for this bias.
pub fn is_unused(catalog: &Catalog, key: &str) -> bool {
    let Some(module) = key.strip_suffix(".bias") else { return false };
    let is_on = |field| catalog.config.all(field).into_iter().any(|value| value == true);
    let model_type = catalog.model_type().unwrap_or_default();
    let may_have_it = match names::leaf(module) {
        "q_proj" | "k_proj" | "v_proj" | "qkv_proj" => {
            is_on("attention_bias") || IN_ATTENTION_INPUTS.contains(&model_type)
        }
        "o_proj" => is_on("attention_bias"),
        "gate_proj" | "up_proj" | "gate_up_proj" | "down_proj" | "w1" | "w2" | "w3" => {
            is_on("mlp_bias")
        }
        _ => true,
    };
    // Models with code of their own, such as InternLM's Llama, have one field for all layers.
    (WITHOUT.contains(&model_type) || IN_ATTENTION_INPUTS.contains(&model_type))
        && !(may_have_it || is_on("bias"))
}
