//! What each tool calls a module in memory.
//!
//! No file records this, and PEFT passes over a name that it does not have. So names are translated
//! only for the types of model listed here, each of which the interop test loads in both tools.

use crate::adapter::lookup::bare;
use crate::error::{Result, bail};
use crate::{Catalog, Dialect, names};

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

/// In PEFT, then in mlx-lm.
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

/// The name that `tool` has for a module of the base.
pub fn in_memory(catalog: &Catalog, module: &str, tool: Dialect) -> Result<String> {
    catalog.config.fields()?;
    let types = catalog.config.all("model_type");
    let model_type = types.last().and_then(|name| name.as_str()).unwrap_or("unknown");
    let Some(both) = places_of(model_type) else {
        bail!(
            Unsupported,
            "lorafuse does not know what {tool} calls {module} in a model of the type {model_type}; fuse the adapter instead"
        );
    };
    let Places { body, layers, head } = both[usize::from(tool == Dialect::MlxLm)];
    let name = match names::split_at_layer(module) {
        _ if names::is_in_tower(module) => None,
        Some((.., inner)) if MIXTURES.contains(&model_type) && !inner.starts_with("self_attn.") => {
            None
        }
        Some((_, layer, inner)) => Some(format!("{body}.{layers}.{layer}.{inner}")),
        None if names::is_head(module) => head.map(String::from),
        None if names::is_embedding(module) => Some(names::join(body, names::leaf(module))),
        None => None,
    };
    match name {
        Some(name) => Ok(name),
        None => bail!(
            Unsupported,
            "{module} has no certain counterpart in {tool}'s {model_type}; fuse the adapter instead"
        ),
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

/// Two of these modules that show one part of a model under two prefixes, as when one adapter was
/// trained through a class with a head and another through one without.
pub fn disagreement<'a>(modules: impl Iterator<Item = &'a str>) -> Option<[&'a str; 2]> {
    let mut seen = std::collections::HashMap::new();
    for module in modules {
        let scope = names::split_at_layer(module).map_or(module, |(stack, ..)| stack);
        let (first_scope, first) =
            *seen.entry(bare(scope).collect::<Vec<_>>()).or_insert((scope, module));
        if first_scope != scope {
            return Some([first, module]);
        }
    }
    None
}
