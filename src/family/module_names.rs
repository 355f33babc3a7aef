//! What each framework calls a module in memory, for saving an adapter that the other one trained.
//!
//! No file records this, and PEFT passes over a name that it does not have. So names are translated
//! only for the types listed here. Source: the interop test, which loads each in both frameworks.

use super::{Framework, roles};
use crate::common::names;

/// Decoders whose modules have the same names and values in both tools.
const ALIKE: [&str; 16] = [
    "cohere",
    "gemma",
    "gemma2",
    "gemma3_text",
    "granite",
    "llama",
    "mistral",
    "mixtral",
    "olmo2",
    "phi",
    "phi3",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "smollm3",
    "starcoder2",
];

/// Types whose feed-forward parts, being mixtures, are not alike.
const MIXTURES: [&str; 2] = ["mixtral", "qwen3_moe"];

/// Where one tool keeps the parts of a type of model.
#[derive(Clone, Copy)]
struct Places {
    body: &'static str,
    layers: &'static str,
    head: Option<&'static str>,
}

const fn places(body: &'static str, layers: &'static str, head: Option<&'static str>) -> Places {
    Places { body, layers, head }
}

const USUAL: Places = places("model", "layers", Some("lm_head"));
const GPT: Places = places("transformer", "h", Some("lm_head"));

/// In transformers, and then in mlx-lm.
fn places_of(model_type: &str) -> Option<[Places; 2]> {
    Some(match model_type {
        _ if ALIKE.contains(&model_type) => [USUAL; 2],
        "gpt2" => [GPT, places("model", "h", None)],
        // The name of the head depends on the version of transformers.
        "gpt_neox" => [places("gpt_neox", "layers", None), places("model", "h", None)],
        "gemma3" | "mistral3" => [
            places("model.language_model", "layers", Some("lm_head")),
            places("language_model.model", "layers", Some("language_model.lm_head")),
        ],
        _ => return None,
    })
}

/// Whether modules of this type of model can be named at all.
pub fn is_known(model_type: &str) -> bool {
    places_of(model_type).is_some()
}

/// The name that a framework has for a module of the base, if that is certain.
pub fn in_memory(model_type: &str, module: &str, framework: Framework) -> Option<String> {
    let [in_transformers, in_mlx_lm] = places_of(model_type)?;
    let Places { body, layers, head } = match framework {
        Framework::Transformers => in_transformers,
        Framework::MlxLm => in_mlx_lm,
    };
    match names::split_at_layer(module) {
        _ if roles::is_in_tower(module) => None,
        Some((.., inner)) if MIXTURES.contains(&model_type) && !inner.starts_with("self_attn.") => {
            None
        }
        Some((_, layer, inner)) => Some(format!("{body}.{layers}.{layer}.{inner}")),
        None if roles::is_head(module) => head.map(String::from),
        None if roles::is_embedding(module) => Some(names::join(body, names::leaf(module))),
        None => None,
    }
}

/// Whether a module is a projection of a Llama-like decoder, under the name that both tools use.
pub fn is_usual(module: &str) -> bool {
    names::split_at_layer(module).is_some_and(|(stack, _, inner)| {
        stack == "model.layers"
            && match inner.split_once('.') {
                Some(("self_attn", leaf)) => {
                    ["q_proj", "k_proj", "v_proj", "o_proj"].contains(&leaf)
                }
                Some(("mlp", leaf)) => ["gate_proj", "up_proj", "down_proj"].contains(&leaf),
                _ => false,
            }
    })
}
