//! Which of a model's layers each quantizing tool takes, where names and shapes do not show it.
//!
//! `tests/interop/test_quantize.py` compares every type here with the tool itself.

use super::{experts, roles};
use crate::common::names;

/// What `mlx_lm.convert -q` does with a model. Source: `quant_predicate` and `sanitize` of the
/// type's file in mlx-lm 0.32.
pub struct MlxFamily {
    /// Values of `model_type` at the top of the config, by which mlx-lm chooses its class.
    types: &'static [&'static str],
    /// Whether `sanitize` changes this tensor of a released model in a way that works only while
    /// the tensor is dense, such as stacking weights and not their scales.
    pub needs_conversion: fn(&str) -> bool,
    /// How the paths end of modules that have a matrix, and are no layer that can be quantized.
    dense: &'static [&'static str],
    /// How the paths end of modules that get [`PRECISE`] codes, whatever the others get.
    precise: &'static [&'static str],
}

/// The bits and the group size of an affine format.
pub const PRECISE: (usize, usize) = (8, 64);

const PLAIN: MlxFamily =
    MlxFamily { types: &[], needs_conversion: |_| false, dense: &[], precise: &[] };
const STACKING: MlxFamily = MlxFamily { needs_conversion: experts::is_in_experts, ..PLAIN };

#[rustfmt::skip]
static MLX_FAMILIES: [MlxFamily; 16] = [
    MlxFamily {
        types: &[
            "apertus", "cohere", "cohere2", "ernie4_5", "exaone4", "falcon_mamba", "gemma", "gemma2",
            "gemma3", "gemma3_text", "glm", "glm4", "gpt_bigcode", "gpt_neox", "gptj", "helium",
            "hunyuan_v1_dense", "internlm3", "lfm2", "llama", "llava", "mamba", "mamba2",
            "ministral3", "mistral", "mistral3", "mixtral", "nemotron", "olmo2", "olmo3", "olmoe",
            "phi", "phi3", "phimoe", "qwen2", "qwen2_5_vl", "qwen2_moe", "qwen2_vl", "qwen3",
            "qwen3_5", "qwen3_vl", "seed_oss", "smollm3", "stablelm", "starcoder2",
        ],
        ..PLAIN
    },
    MlxFamily { types: &["deepseek_v2", "dots1", "glm4_moe"], dense: &["mlp.gate"], ..PLAIN },
    MlxFamily { types: &["afmoe"], precise: &["router.gate"], ..PLAIN },
    MlxFamily { types: &["jamba"], precise: &["router"], ..PLAIN },
    MlxFamily {
        types: &["granite"],
        precise: &["self_attn.o_proj", "mlp.down_proj", "lm_head"],
        ..PLAIN
    },
    MlxFamily { types: &["ernie4_5_moe"], ..STACKING },
    MlxFamily { types: &["nemotron_h"], dense: &["mixer.gate"], ..STACKING },
    MlxFamily { types: &["gemma4", "gemma4_text"], precise: &["router.proj"], ..STACKING },
    MlxFamily { types: &["lfm2_moe"], precise: &["feed_forward.gate"], ..STACKING },
    MlxFamily { types: &["minimax_m2"], precise: &["block_sparse_moe.gate"], ..STACKING },
    MlxFamily { types: &["mellum", "qwen3_moe"], precise: &["mlp.gate"], ..STACKING },
    MlxFamily {
        types: &["qwen3_5_moe", "qwen3_next"],
        precise: &["mlp.gate", "shared_expert_gate"],
        ..STACKING
    },
    MlxFamily {
        types: &["granitemoe"],
        needs_conversion: |key| key.contains("put_linear"),
        precise: &["router.layer", "self_attn.o_proj", "mlp.down_proj", "lm_head"],
        ..PLAIN
    },
    // These split a projection by head, and transpose one half.
    MlxFamily {
        types: &["deepseek_v3", "deepseek_v32", "glm4_moe_lite"],
        needs_conversion: |key| key.contains("kv_b_proj"),
        dense: &["mlp.gate"],
        ..PLAIN
    },
    // This one's projections are transposed.
    MlxFamily { types: &["gpt2"], needs_conversion: super::conv1d::is_projection, ..PLAIN },
    // This one's are multiplied by constants.
    MlxFamily { types: &["falcon_h1"], needs_conversion: |key| key.contains("_proj"), ..PLAIN },
];

impl MlxFamily {
    pub fn of(model_type: &str) -> Option<&'static Self> {
        MLX_FAMILIES.iter().find(|family| family.types.contains(&model_type))
    }

    /// Whether a tensor is the weight of a linear layer, an embedding or a stack of experts that
    /// mlx-lm loads. It leaves out towers, classifiers and the layers that predict further tokens.
    pub fn takes(&self, key: &str, shape: &[usize]) -> bool {
        let module = names::parent(key);
        names::leaf(key) == "weight"
            && matches!(shape.len(), 2 | 3)
            && !(names::leaf(module).starts_with("conv")
                || roles::is_in_tower(module)
                || roles::is_in_classifier(module)
                || roles::is_extra_predictor(module)
                || self.dense.iter().any(|end| module.ends_with(end)))
    }

    pub fn is_precise(&self, key: &str) -> bool {
        self.precise.iter().any(|end| names::parent(key).ends_with(end))
    }
}

/// The types in which [`is_fp8_layer`] finds the layers that transformers 5.27 replaces for
/// `FineGrainedFP8Config`. Others have Conv1D layers, subclasses of `Linear` as Falcon does, or
/// experts that it cannot replace.
#[rustfmt::skip]
pub const FP8_TYPES: &[&str] = &[
    "afmoe", "apertus", "arcee", "cohere", "cohere2", "deepseek_v2", "deepseek_v3", "deepseek_v32",
    "dots1", "ernie4_5", "ernie4_5_moe", "exaone4", "exaone_moe", "gemma", "gemma2", "gemma3",
    "gemma3_text", "gemma4", "gemma4_text", "glm", "glm4", "glm4_moe", "glm4_moe_lite", "glm4v",
    "gpt_bigcode", "gpt_neox", "gptj", "granite", "helium", "hunyuan_v1_dense", "hunyuan_v1_moe",
    "idefics3", "internlm3", "internvl", "lfm2", "llama", "llava", "mellum", "minimax_m2",
    "ministral", "ministral3", "mistral", "mistral3", "mixtral", "nemotron", "olmo", "olmo2",
    "olmo3", "olmoe", "opt", "paligemma", "phi", "phi3", "phimoe", "qwen2", "qwen2_5_vl",
    "qwen2_moe", "qwen2_vl", "qwen3", "qwen3_5", "qwen3_5_moe", "qwen3_moe", "qwen3_next",
    "qwen3_vl", "seed_oss", "smollm3", "solar_open", "stablelm", "starcoder2",
];

/// The head's name in memory, whether or not it is stored.
pub const HEAD: &str = "lm_head";

/// Whether a module with a matrix is an expert or a plain `Linear`, other than a router or a head.
pub fn is_fp8_layer(module: &str) -> bool {
    let is_router = |name| ["gate", "router", "shared_expert_gate"].contains(&name);
    !(module.split('.').any(is_router)
        || roles::is_embedding(module)
        || roles::is_head(module)
        || roles::is_in_classifier(module)
        || roles::is_extra_predictor(module)
        // SigLIP's pooling, which belongs to a `MultiheadAttention`.
        || module.ends_with("head.attention.out_proj"))
}
