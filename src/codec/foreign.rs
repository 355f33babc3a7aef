//! Recognizes the quantized formats that have no codec, and refuses them by name. Their tensors
//! would otherwise pass for dense ones.

use crate::catalog::Catalog;
use crate::common::error::{Result, bail, ensure};

struct Foreign {
    name: &'static str,
    /// Its `quant_method` in the config.
    method: &'static str,
    /// Endings that give its tensors away when the config does not.
    endings: &'static [&'static str],
}

/// GPTQ comes before AWQ because it has `.qweight` tensors too.
const FOREIGN: [Foreign; 4] = [
    Foreign { name: "bitsandbytes", method: "bitsandbytes", endings: &[".weight.absmax", ".SCB"] },
    Foreign { name: "GPTQ", method: "gptq", endings: &[".g_idx"] },
    Foreign { name: "AWQ", method: "awq", endings: &[".qweight"] },
    Foreign { name: "block-FP8", method: "fp8", endings: &[".weight_scale_inv"] },
];

impl Foreign {
    fn has_tensors_in(&self, catalog: &Catalog) -> bool {
        catalog.names().any(|key| self.endings.iter().any(|ending| key.ends_with(ending)))
    }
}

/// Refuses a base that was quantized by a tool whose formats cannot be read.
pub fn check_is_supported(catalog: &Catalog) -> Result<()> {
    let configs = catalog.config.all("quantization_config");
    let method = configs.iter().find_map(|config| config.get("quant_method")?.as_str());
    // When mlx-lm converts a model it adds `quantization`, and may leave the old method behind.
    let method = method.filter(|_| catalog.config.all("quantization").is_empty());
    let known = FOREIGN
        .iter()
        .find(|foreign| method == Some(foreign.method))
        .or_else(|| FOREIGN.iter().find(|foreign| foreign.has_tensors_in(catalog)));
    // GPT-OSS stores its mxfp4 experts under names of their own, so they can be copied as they
    // are, and its other weights are dense.
    let unknown = method.filter(|method| *method != "mxfp4");
    if let Some(name) = known.map(|foreign| foreign.name).or(unknown) {
        bail!(
            Unsupported,
            "the base is quantized with {name}, and only dense and MLX-quantized bases can be fused into; use the unquantized model, and quantize the result"
        );
    }
    Ok(())
}

/// Refuses to dequantize a base with quantized tensors that can be copied but not decoded.
pub fn check_can_dequantize(catalog: &Catalog) -> Result<()> {
    ensure!(
        !catalog.names().any(|key| key.ends_with("_blocks")),
        Unsupported,
        "the base's experts are in transformers' mxfp4 format, which cannot be dequantized here; convert it with mlx_lm.convert"
    );
    Ok(())
}
