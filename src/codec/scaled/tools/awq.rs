//! AWQ's `gemm` format: 4-bit integers stored as `[in, out]` and packed along the outputs, with a
//! scale and a zero point for each group of inputs.

use serde_json::Value;

use super::{Cells, Levels, Module, Packing, Piece, Role, Scaled, Tool, UNQUANTIZED, Zeros};
use crate::common::dtype::DType;
use crate::common::error::{Result, ensure};

pub const TOOL: Tool = Tool {
    name: "awq",
    methods: &["awq"],
    weight: ".weight",
    endings: &[".qweight", ".qzeros", ".scales"],
    marks: &[".qweight"],
    skip_lists: &["modules_to_not_convert"],
    check,
    describe,
    parts,
};

const PACKING: Packing = Packing::EvenNibblesFirst;

fn check(settings: &Value) -> Result<()> {
    for field in ["version", "format", "checkpoint_format"] {
        super::allow(settings, field, &["gemm"])?;
    }
    super::allow(settings, "rotation", &[])?;
    let is_other_backend = settings["backend"] == "llm-awq";
    ensure!(
        super::positive(settings, "bits")? == 4 && !is_other_backend,
        Unsupported,
        "the base is quantized with awq, but not with 4 bits in AutoAWQ's packing; {UNQUANTIZED}"
    );
    Ok(())
}

fn describe(module: &Module) -> Result<Scaled> {
    let (_, [rows, words]) = module.matrix(".qweight")?;
    let weight =
        module.weight([rows, words.saturating_mul(8)], Levels::integers(4), PACKING, DType::I32)?;
    let settings = module.settings;
    let group =
        if settings["group_size"] == -1 { rows } else { super::positive(settings, "group_size")? };
    let is_symmetric = settings["zero_point"] == false || settings["sym"] == true;
    Ok(Scaled {
        is_transposed: !weight.is_transposed,
        cells: Cells::tiles(group, 1),
        zeros: Zeros::Codes { packing: PACKING, less: 0, is_symmetric },
        ..module.with_scales(weight, ".scales")?
    })
}

fn parts(weight: &Scaled) -> Vec<Piece> {
    let ([rows, cols], [groups, _]) = (weight.matrix(), weight.cells.shape(weight.matrix()));
    vec![
        (Role::Codes, ".qweight", DType::I32, vec![rows, cols / 8]),
        (Role::Zeros, ".qzeros", DType::I32, vec![groups, cols / 8]),
        super::scales(weight, ".scales"),
    ]
}
