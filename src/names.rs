//! What a module's name says about its role. No file records roles, so this is the only evidence.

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

/// Whole paths, wrappers aside, or their ends.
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

/// The part after the last dot.
pub fn leaf(path: &str) -> &str {
    path.rsplit('.').next().unwrap_or(path)
}

/// The part before the last dot: the module that owns a tensor, or a module's parent.
pub fn parent(path: &str) -> &str {
    path.rsplit_once('.').map_or("", |(parent, _)| parent)
}

/// `parent.child`, where either may be empty.
pub fn join(parent: &str, child: &str) -> String {
    let dot = if parent.is_empty() || child.is_empty() { "" } else { "." };
    format!("{parent}{dot}{child}")
}

/// Whether `path` is `end`, or ends with it after a dot.
pub fn ends_with(path: &str, end: &str) -> bool {
    path.strip_suffix(end).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

/// A path divided at its first number: `model.layers`, 3 and `mlp.up_proj`.
pub fn split_at_layer(path: &str) -> Option<(&str, usize, &str)> {
    let mut start = 0_usize;
    for part in path.split('.') {
        let end = start + part.len();
        if let Some(layer) = number(part) {
            return Some((
                &path[..start.saturating_sub(1)],
                layer,
                path.get(end + 1..).unwrap_or(""),
            ));
        }
        start = end + 1;
    }
    None
}

pub fn number(part: &str) -> Option<usize> {
    part.bytes().all(|byte| byte.is_ascii_digit()).then(|| part.parse().ok())?
}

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
    // `vit` alone is the root of a model that has nothing else.
    outer
        .split('.')
        .filter(|part| *part != "vit")
        .flat_map(|part| part.split('_'))
        .any(|word| WORDS.contains(&word))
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
        || ["_embeddings", "_embedding", "_embedding_table", "_embed"]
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

/// The layer of such a head that has one row for each label.
pub fn is_label_layer(module: &str) -> bool {
    is_in_classifier(module) && !["dense", "pre_classifier"].contains(&leaf(module))
}

pub fn is_norm(module: &str) -> bool {
    let name = leaf(module).to_ascii_lowercase();
    name.contains("norm") || name.starts_with("ln_")
}
