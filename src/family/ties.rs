//! Tied embeddings: what transformers' table does not say about them.

use serde_json::Value;

use super::{Types, gguf, roles};
use crate::catalog::Catalog;
use crate::catalog::config::Config;
use crate::common::names;
use crate::io::json;

pub const FLAG: &str = "tie_word_embeddings";

/// mlx-lm's classes for these have no head to load an untied one into.
const HEADLESS_IN_MLX_LM: Types = Types::Named(&[
    "gpt2",
    "gemma",
    "gemma2",
    "gemma3n",
    "cohere",
    "cohere2",
    "lfm2",
    "lfm2_moe",
    "hunyuan",
    "phi3small",
    "lille-130m",
    "afm7",
]);

/// mlx-lm's minicpm.py assumes that the flag is false, and the model's own code that it is true.
const UNTIED_BY_DEFAULT_IN_MLX_LM: Types = Types::Named(&["minicpm"]);

/// mlx-lm's gemma3_text.py and recurrent_gemma.py use a stored head whatever the flag says.
const STORED_HEAD_WINS_IN_MLX_LM: Types = Types::Named(&["gemma3_text", "recurrent_gemma"]);

/// Words in the names of transformers' classes that predict tokens.
const CLASSES_WITH_HEADS: [&str; 4] = ["LM", "Generation", "PreTraining", "MT"];

/// ZambaModel and Zamba2Model. Their hybrid layers, which are those with a module named `linear`,
/// take turns among a few blocks of this name while the flag is on.
const SHARED_BLOCKS: [(Types, &str); 2] = [
    (Types::Named(&["zamba"]), "shared_transf"),
    (Types::Named(&["zamba2"]), "shared_transformer"),
];

/// The keys of each tensor that several layers share, the first layer's first. The table has only
/// patterns for these, so this gives `None` unless the model is whole and of a type listed above.
pub fn between_layers(catalog: &Catalog) -> Option<Vec<Vec<String>>> {
    let config = &catalog.config;
    let (_, block) =
        SHARED_BLOCKS.iter().find(|(types, _)| catalog.is_whole && types.include(config))?;
    let stated = config.all("num_mem_blocks").first().and_then(|count| json::count(count));
    let count = stated.unwrap_or(1).max(1);
    let layers = catalog.names().filter_map(names::split_at_layer);
    let mut hybrids: Vec<_> = layers.filter(|(.., inner)| *inner == "linear.weight").collect();
    hybrids.sort();
    let blocks: Vec<_> =
        hybrids.iter().map(|(stack, layer, _)| format!("{stack}.{layer}.{block}")).collect();
    let mut tensors = Vec::new();
    for (turn, leader) in blocks.iter().enumerate().take(count) {
        for key in catalog.names_in(leader) {
            let users = blocks[turn..].iter().step_by(count);
            tensors.push(users.map(|user| [user, &key[leader.len()..]].concat()).collect());
        }
    }
    Some(tensors).filter(|tensors| !tensors.is_empty())
}

pub fn can_be_untied_in_mlx_lm(config: &Config) -> bool {
    !HEADLESS_IN_MLX_LM.include(config)
}

/// Whether mlx-lm gives the model a separate head, although transformers would tie it.
pub fn has_own_head_in_mlx_lm(catalog: &Catalog) -> bool {
    let config = &catalog.config;
    (UNTIED_BY_DEFAULT_IN_MLX_LM.include(config) && config.all(FLAG).is_empty())
        || (STORED_HEAD_WINS_IN_MLX_LM.include(config) && stored_head(catalog).is_some())
}

/// Whether the config changes which tensors are tied, as MarianModel's can. The table in
/// `transformers.json` describes only a default config.
pub fn has_other_ties(config: &Config) -> bool {
    config.all("share_encoder_decoder_embeddings").contains(&&Value::Bool(false))
}

/// Whether the checkpoint is of a class that predicts tokens, as far as the class's name says.
pub fn is_named_as_having_head(config: &Config) -> bool {
    let classes = config.all("architectures").into_iter().filter_map(Value::as_array).flatten();
    let mut classes = classes.filter_map(Value::as_str).peekable();
    classes.peek().is_none()
        || classes.any(|class| CLASSES_WITH_HEADS.iter().any(|word| class.contains(word)))
}

/// Whether the keys are a T5's, whose flag also scales the output.
pub fn flag_seems_to_change_output(catalog: &Catalog) -> bool {
    catalog.names().any(|key| key.contains(".SelfAttention."))
}

fn weights(catalog: &Catalog, has_role: fn(&str) -> bool) -> impl Iterator<Item = &str> {
    catalog.names().filter(move |key| {
        let module = key.strip_suffix(".weight");
        module.is_some_and(|module| has_role(module) && !roles::is_extra_predictor(module))
    })
}

pub fn stored_head(catalog: &Catalog) -> Option<&str> {
    weights(catalog, roles::is_head).min_by_key(|key| key.len())
}

/// The ties that the keys suggest, for a model that the table does not describe.
pub struct Usual {
    pub embedding: String,
    pub head: String,
    /// The tables of an encoder and a decoder that share the embedding, as in BART and T5.
    pub tables: Vec<String>,
    /// The head's bias as BERT stores it, and the name that it also has in memory.
    pub biases: Option<[String; 2]>,
}

impl Usual {
    /// `rows` gives the number of rows of a weight.
    pub fn of(catalog: &Catalog, rows: impl Fn(&str) -> Option<usize>) -> Option<Self> {
        if gguf::stated(&catalog.config).is_some() {
            let (embedding, head) = (gguf::EMBEDDING.into(), gguf::HEAD.into());
            let usual = Self { embedding, head, tables: Vec::new(), biases: None };
            return catalog.has(gguf::EMBEDDING).then_some(usual);
        }
        let preference =
            |key: &&str| (!key.ends_with("shared.weight"), key.contains("encoder."), key.len());
        let embedding = weights(catalog, roles::is_token_embedding).min_by_key(preference)?;
        let head = stored_head(catalog)
            .map_or_else(|| usual_head(catalog, embedding, rows(embedding)), String::from);
        let bias = names::join(names::parent(names::parent(&head)), "bias");
        let biases = (head.ends_with(".decoder.weight") && catalog.has(&bias))
            .then(|| [bias, names::join(names::parent(&head), "bias")]);
        let tables = embedding.strip_suffix("shared.weight").into_iter().flat_map(|prefix| {
            ["encoder", "decoder"].map(|half| format!("{prefix}{half}.embed_tokens.weight"))
        });
        Some(Self { embedding: embedding.into(), head, tables: tables.collect(), biases })
    }
}

/// The key that the head would have if it were stored.
fn usual_head(catalog: &Catalog, embedding: &str, tokens: Option<usize>) -> String {
    // A masked language model stores the head's bias, which has a value for each token.
    let is_sized = |key: &&str| catalog.shape(key) == tokens.as_ref().map(std::slice::from_ref);
    let biases = catalog.names().filter(|key| names::leaf(key) == "bias").filter(is_sized);
    for module in biases.map(names::parent) {
        let has_children = catalog.names_in(module).nth(1).is_some();
        let head = if has_children { names::join(module, "decoder") } else { module.into() };
        if roles::is_head(&head) {
            return names::join(&head, "weight");
        }
    }
    let is_neox = embedding.ends_with("embed_in.weight");
    let head = if is_neox { "embed_out.weight" } else { "lm_head.weight" };
    names::join(prefix_of_head(embedding), head)
}

/// The head sits beside the module that holds the text model, which may itself be nested. For
/// `language_model.model.embed_tokens.weight`, this gives `language_model`.
pub fn prefix_of_head(embedding: &str) -> &str {
    let split = [".model.", ".transformer."].iter().find_map(|body| embedding.split_once(body));
    split.map_or("", |(prefix, _)| prefix)
}
