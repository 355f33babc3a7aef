//! FP8 as DeepSeek, Qwen, vLLM and FBGEMM store it: E4M3, times a scale for each tile, each row or
//! the whole tensor. `weight_scale_inv` multiplies too, despite its name.

use serde_json::Value;

use super::{Cells, Labels, Levels, Module, Packing, Piece, Role, Scaled, Scales, Tool};
use crate::codec::Storage;
use crate::common::dtype::DType;
use crate::common::error::Result;

const SCALES: [&str; 2] = [".weight_scale_inv", ".weight_scale"];

pub const TOOL: Tool = Tool {
    name: "fp8",
    methods: &["fp8", "fbgemm_fp8"],
    weight: ".weight",
    endings: &[".weight", SCALES[0], SCALES[1]],
    marks: &SCALES,
    skip_lists: &["modules_to_not_convert", "ignored_layers"],
    check,
    describe,
    parts,
};

/// What transformers makes of a dense matrix: tiles of 128 by 128, with scales of F32.
pub fn blocks(real: DType, shape: [usize; 2]) -> Storage {
    let weight = super::plain(&TOOL, shape, real, Levels::E4M3, Packing::Bytes, DType::F8E4M3);
    Scaled { cells: Cells::tiles(128, 128), ..weight }.into()
}

fn check(settings: &Value) -> Result<()> {
    super::allow(settings, "fmt", &["e4m3"])?;
    // GPTQModel writes the same tensors with scales that divide, and only this field shows it.
    super::allow(settings, "weight_scale_semantics", &[])?;
    super::allow(settings, "scale_fmt", &["float", "ue8m0"])
}

fn describe(module: &Module) -> Result<Scaled> {
    let settings = module.settings;
    let scales_name = u8::from(!module.has(SCALES[0]));
    let ending = SCALES[usize::from(scales_name)];
    let (dtype, shape) = module.tensor(ending)?;
    let mut weight = module.float8()?;
    if !settings["weight_block_size"].is_null() {
        weight.cells = super::tile(settings, "weight_block_size")?;
    } else if shape.iter().all(|length| *length == 1) {
        weight.cells = Cells::tiles(weight.rows as usize, weight.cols as usize);
    }
    let is_exponent = [DType::U8, DType::F8E8M0].contains(&dtype);
    if !is_exponent {
        weight = module.with_scales(weight, ending)?;
    }
    if is_exponent || settings["scale_fmt"] == "ue8m0" {
        weight.scales = Scales::PowersOfTwo(dtype);
    }
    Ok(Scaled { labels: Labels { scales_name, ..weight.labels }, ..weight })
}

fn parts(weight: &Scaled) -> Vec<Piece> {
    let scales = super::scales(weight, SCALES[usize::from(weight.labels.scales_name)]);
    vec![(Role::Codes, ".weight", weight.labels.codes, weight.matrix().into()), scales]
}
