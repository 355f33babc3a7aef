//! What a module's name says about its role. No file records roles, so this is the only evidence.
//!
//! Source: the names that the classes of transformers and mlx-lm give their modules.

use crate::common::names::{ends_with, leaf, split_at_layer};

/// Modules that only hold others, and that classes and tools add, drop and reorder.
const WRAPPERS: [&str; 4] = ["model", "language_model", "transformer", "base_model"];

const TOKEN_EMBEDDINGS: [&str; 11] = [
    "embed_tokens",
    "wte",
    "word_embeddings",
    "word_embedding",
    "tok_embeddings",
    "token_embeddings",
    "tokens_embed",
    "embed_in",
    "embeddings",
    "embedding",
    "shared",
];

/// How a head's path ends: in Llama, GPT-NeoX, BERT, RoBERTa, DistilBERT, ELECTRA, Whisper and BioGPT.
const HEADS: [&str; 8] = [
    "lm_head",
    "embed_out",
    "predictions.decoder",
    "lm_head.decoder",
    "vocab_projector",
    "generator_lm_head",
    "proj_out",
    "output_projection",
];

const CLASSIFIERS: [&str; 4] = ["score", "classifier", "classification_head", "qa_outputs"];

pub fn is_wrapper(part: &str) -> bool {
    WRAPPERS.contains(&part)
}

/// Whether the path is in an encoder of images or sound, or in the projector that follows one.
pub fn is_in_tower(path: &str) -> bool {
    const WORDS: [&str; 13] = [
        "vision",
        "visual",
        "image",
        "video",
        "audio",
        "speech",
        "tower",
        "vpm",
        "vit",
        "modal",
        "mm",
        "connector",
        "resampler",
    ];
    let outer = split_at_layer(path).map_or(path, |(stack, ..)| stack);
    // A name that is just `vit` is the root of a model that has only images, and so is no tower.
    outer
        .split('.')
        .filter(|part| *part != "vit")
        .flat_map(|part| part.split('_'))
        .any(|word| WORDS.contains(&word))
}

/// Whether the path is in the layers that predict further tokens, as in Qwen3-Next.
pub fn is_extra_predictor(path: &str) -> bool {
    path.split('.').any(|name| name.starts_with("mtp"))
}

fn is_outer_text(module: &str) -> bool {
    split_at_layer(module).is_none() && !is_in_tower(module)
}

/// The table of token vectors, which a head may be tied to.
pub fn is_token_embedding(module: &str) -> bool {
    is_outer_text(module) && TOKEN_EMBEDDINGS.contains(&leaf(module))
}

/// Any lookup table. mlx-lm's factors for one are oriented unlike a linear layer's.
pub fn is_embedding(module: &str) -> bool {
    let name = leaf(module);
    TOKEN_EMBEDDINGS.contains(&name)
        || ["wpe", "embed", "embed_positions", "embed_tokens_per_layer"].contains(&name)
        || ["_embd", "_embeddings", "_embedding", "_embedding_table", "_embed"]
            .iter()
            .any(|end| name.ends_with(end))
}

/// The layer that turns the last hidden state into a score for each token.
pub fn is_head(module: &str) -> bool {
    is_outer_text(module)
        && (module == "decoder" || HEADS.iter().any(|head| ends_with(module, head)))
}

/// Any part of the head that a classification task puts on a model.
pub fn is_in_classifier(module: &str) -> bool {
    let root = module.split('.').find(|part| !is_wrapper(part));
    root.is_some_and(|root| CLASSIFIERS.contains(&root) || root == "pre_classifier")
}

/// The layer of such a head, or of one for segmentation, that has one row for each label.
pub fn is_label_layer(module: &str) -> bool {
    (is_in_classifier(module) && !["dense", "pre_classifier"].contains(&leaf(module)))
        || module == "decode_head.classifier"
}

pub fn is_norm(module: &str) -> bool {
    let name = leaf(module).to_ascii_lowercase();
    name.contains("norm") || name.starts_with("ln_")
}

/// Whether a module's matrix may be something to look up or add, and not a linear layer's weight.
pub fn may_be_table(module: &str) -> bool {
    const WORDS: [&str; 7] = ["emb", "pe_k", "bias", "token", "table", "codebook", "queries"];
    is_embedding(module) || WORDS.iter().any(|word| leaf(module).contains(word))
}

/// The layer that chooses experts. In transformers 5 it has a class of its own, and is not linear.
pub fn is_router(module: &str) -> bool {
    ["gate", "router"].contains(&leaf(module))
}

/// Whether a tensor is one that the model computes, and that older versions saved all the same.
pub fn is_computed_buffer(key: &str, shape: &[usize]) -> bool {
    let is_causal_mask = leaf(key) == "bias" && matches!(shape, [1, 1, _, _]);
    is_causal_mask || ["inv_freq", "position_ids", "masked_bias"].contains(&leaf(key))
}
