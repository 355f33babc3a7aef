//! Where a tensor is used in the forward pass, as far as its name shows.
//!
//! Source: the names in the checkpoints of the models that transformers and mlx-lm load. A mistake
//! here gives a tensor to the wrong stage or adds a little rounding noise, and changes no update.

use super::roles;
use crate::common::names;

/// What a list of layers is called.
const LISTS: [&str; 5] = ["layers", "layer", "h", "blocks", "block"];

/// The two halves of a sequence-to-sequence model, each of which has its own layers.
pub const HALVES: [&str; 2] = ["encoder", "decoder"];

/// How the names of modules start that are used before the first layer.
const BEFORE_LAYERS: [&str; 17] = [
    // Embeddings: BERT, GPT-2, T5 and OPT.
    "emb",
    "wte",
    "wpe",
    "shared",
    "project_in",
    // The same in GGUF.
    "token_embd",
    "position_embd",
    // Gemma 3n
    "per_layer",
    "altup_projections",
    // What joins a tower to the text model: InternVL, Janus, BLIP-2 and DeepSeek-OCR.
    "mlp1",
    "aligner",
    "qformer",
    "query_tokens",
    "language_projection",
    "projector",
    "sam_model",
    "view_sep",
];

/// Names that look like those, and are used after the layers: LFM2's final norm, Gemma 3n's
/// projections back, and the layers that predict further tokens.
const AFTER_LAYERS: [&str; 3] = ["embedding_norm", "unembed", "mtp"];

/// Projections that end attention or an MLP: in Llama, OPT, GPT-2, GPT-NeoX and InternLM2.
const OUTPUT_PROJECTIONS: [&str; 9] =
    ["o_proj", "out_proj", "c_proj", "dense", "wo", "down_proj", "w2", "fc2", "dense_4h_to_h"];

/// Projections that only steer attention: in Llama, DeepSeek, Mistral's own files, BERT and GGUF.
const QUERIES_AND_KEYS: [&str; 10] =
    ["q_proj", "k_proj", "q_a_proj", "q_b_proj", "wq", "wk", "query", "key", "attn_q", "attn_k"];

/// In Llama, InternLM2 and GPT-2.
const NORMS_BEFORE_ATTENTION: [&str; 3] = ["input_layernorm", "attention_norm", "ln_1"];

/// In Gemma 2, Llama, InternLM2 and GPT-2. A layer may have several of these, and the earliest in
/// this list is then the one before its MLP.
const NORMS_BEFORE_MLP: [&str; 4] =
    ["pre_feedforward_layernorm", "post_attention_layernorm", "ffn_norm", "ln_2"];

/// Whether numbered children of this module are layers.
pub fn is_list(module: &str) -> bool {
    LISTS.contains(&names::leaf(module))
}

/// Whether a tensor outside the text model's layers is used before them.
pub fn is_used_before_layers(key: &str) -> bool {
    let is_input = |name: &str| {
        name.contains("embed") || BEFORE_LAYERS.iter().any(|start| name.starts_with(start))
    };
    let is_output =
        roles::is_head(names::parent(key)) || AFTER_LAYERS.iter().any(|word| key.contains(word));
    roles::is_in_tower(key)
        || (key.split('.').any(is_input)
            && !is_output
            && names::split_at_layer(key).is_none_or(|(stack, ..)| !stack.ends_with("layers")))
}

pub fn is_attention(block: &str) -> bool {
    names::leaf(block).contains("att")
}

pub fn is_output_projection(module: &str) -> bool {
    OUTPUT_PROJECTIONS.contains(&names::leaf(module))
}

pub fn is_query_or_key(module: &str) -> bool {
    QUERIES_AND_KEYS.contains(&names::leaf(module))
}

/// The names that the norm before a block may have, the likeliest first.
pub fn norms_before(block: &str) -> &'static [&'static str] {
    if is_attention(block) { &NORMS_BEFORE_ATTENTION } else { &NORMS_BEFORE_MLP }
}
