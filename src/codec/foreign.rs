//! Refuses by name the quantized formats that have no codec. Their tensors would otherwise pass for
//! dense ones.

use super::Quantizer;
use super::scaled::tools::{self, Tools, UNQUANTIZED};
use crate::catalog::Catalog;
use crate::common::dtype::DType;
use crate::common::error::{Result, bail};

/// Each tool, its `quant_method`, and endings that give it away when the config does not. GPTQ has
/// `.qweight` tensors too.
const GIVEAWAYS: [(&str, &str, &[&str]); 5] = [
    ("bitsandbytes", "bitsandbytes", &[".weight.absmax", ".SCB"]),
    ("GPTQ", "gptq", &[".g_idx"]),
    ("AWQ", "awq", &[".qweight"]),
    ("block-FP8", "fp8", &[".weight_scale_inv"]),
    ("compressed-tensors", "compressed-tensors", &[".weight_packed"]),
];

/// Refuses a base that was quantized in a way that cannot be read.
pub fn check_is_supported(catalog: &Catalog) -> Result<()> {
    let tool = tools::of(catalog);
    if let Some((tool, settings)) = tool {
        (tool.check)(settings)?;
        let is_codes =
            |key: &&str| key.ends_with(".weight") && catalog.dtype(key) == Some(DType::U8);
        if let Some(key) = catalog.names().filter(is_codes).find(|it| !Tools.claims(catalog, it)) {
            bail!(
                Unsupported,
                "{key} holds codes, but not the scales that transformers expects of {}, so it cannot be decoded; {UNQUANTIZED}",
                tool.name
            );
        }
    } else if let Some((method, _)) = tools::method(catalog) {
        bail!(
            Unsupported,
            "the base is quantized with {method}, which lorafuse cannot decode; {UNQUANTIZED}"
        );
    }
    let is_explained = |ending: &str| tool.is_some_and(|(it, _)| it.endings.contains(&ending));
    for (name, method, endings) in GIVEAWAYS {
        let endings: Vec<_> = endings.iter().filter(|ending| !is_explained(ending)).collect();
        if let Some(key) = catalog.names().find(|key| endings.iter().any(|it| key.ends_with(**it)))
        {
            catalog.config.fields()?;
            bail!(
                Unsupported,
                "{key} shows that the base is quantized with {name}, but config.json has no quantization_config that says so; use the config that came with the weights, or add one with \"quant_method\": \"{method}\" and the tool's settings, such as bits and group_size"
            );
        }
    }
    Ok(())
}
