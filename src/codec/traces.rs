//! What the tools around transformers leave in a model, apart from the tensors of its weights.

use super::scaled::tools::{self, UNQUANTIZED};
use super::weights::{is_quantized, weight_of};
use crate::catalog::Catalog;
use crate::common::dtype::DType;
use crate::common::error::{ErrorKind, Result, bail};
use crate::common::names;
use crate::family::biases;
use crate::io::json;

/// Tensors that say how activations and the KV cache are quantized, and how codes were laid out.
const LEAVES: [&str; 17] = [
    "activation_scale",
    "comfy_quant",
    "input_scale",
    "input_scale_ub",
    "input_zero_point",
    "k_scale",
    "k_zero_point",
    "kv_scale",
    "output_scale",
    "output_zero_point",
    "q_scale",
    "q_zero_point",
    "scale_input",
    "scaled_fp8",
    "v_scale",
    "v_zero_point",
    "weight_format",
];

/// The files in which they repeat their settings. Servers read these if the config has none.
pub const FILES: [&str; 4] =
    ["quantize_config.json", "quant_config.json", "quantization_config.json", RECIPE];
const RECIPE: &str = "recipe.yaml";

/// Whether the config says that one of those tools quantized the model.
pub fn is_declared(catalog: &Catalog) -> bool {
    tools::of(catalog).is_some()
}

/// Whether a tensor means nothing once the model is dense.
pub fn is_trace(catalog: &Catalog, key: &str) -> bool {
    (LEAVES.contains(&names::leaf(key)) && is_declared(catalog)) || is_unused_bias(catalog, key)
}

/// Whether a tensor is a bias that GPTQ's tools gave to a layer that has none.
pub fn is_unused_bias(catalog: &Catalog, key: &str) -> bool {
    key.ends_with(".bias")
        && tools::of(catalog).is_some_and(|(tool, _)| tool.name == "gptq")
        && biases::is_unused(catalog, key)
}

/// Refuses to dequantize or quantize a base with quantized tensors that can be copied but not decoded.
pub fn check_can_dequantize(catalog: &Catalog) -> Result<()> {
    let has_tool = is_declared(catalog);
    let is_packed = |key: &&str| {
        let is_float8 =
            catalog.dtype(key).is_some_and(|it| matches!(it, DType::F8E4M3 | DType::F8E5M2));
        // AWQ gives some activation functions scales, which a dense model has no place for.
        let is_scale = || key.ends_with(".scales") || key.ends_with("_scale_inv");
        key.ends_with("_blocks") || is_float8 || (has_tool && is_scale())
    };
    let is_left =
        |key: &&str| !is_quantized(catalog, &weight_of(catalog, key)) && !is_trace(catalog, key);
    match catalog.names().filter(is_packed).find(is_left) {
        Some(key) => bail!(
            Unsupported,
            "{key} belongs to no quantized weight that lorafuse can decode, so the base cannot be made dense; {UNQUANTIZED}"
        ),
        None => Ok(()),
    }
}

/// The method, if any, that multiplied the base's input channels by factors before it was quantized.
/// The factors are divided out of the layers before, and are not saved.
pub fn rescaling_method(catalog: &Catalog) -> Option<&'static str> {
    if tools::of(catalog)?.0.name == "awq" {
        return Some("AWQ");
    }
    // llm-compressor's config does not say, but its recipe does.
    let path = catalog.folder.as_ref()?.join(RECIPE);
    let recipe = json::read_text(&path, ErrorKind::InvalidCheckpoint).ok()?;
    ["AWQ", "SmoothQuant"].into_iter().find(|method| recipe.contains(&format!("{method}Modifier")))
}
