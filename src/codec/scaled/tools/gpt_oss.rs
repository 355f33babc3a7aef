//! gpt-oss's experts in MXFP4: 4-bit floats, with a power of two for each 32. Each expert is stored
//! as the transpose of its dense parameter, which has no `.weight` in its name.

use super::{Cells, Levels, Module, Packing, Piece, Role, Scaled, Scales, Tool};
use crate::common::dtype::DType;
use crate::common::error::{Result, bail};

pub const TOOL: Tool = Tool {
    name: "mxfp4",
    methods: &["mxfp4"],
    weight: "",
    endings: &["_blocks", "_scales"],
    marks: &["_blocks"],
    skip_lists: &[],
    check: |_| Ok(()),
    describe,
    parts,
};

fn describe(module: &Module) -> Result<Scaled> {
    let (_, shape) = module.tensor("_blocks")?;
    let &[count @ 1..=0xffff, rows, groups, _] = shape else {
        bail!(
            InvalidCheckpoint,
            "its blocks are {shape:?}, and not a stack of experts; fetch the model again"
        )
    };
    let matrix = [rows, groups.saturating_mul(32)];
    Ok(Scaled {
        stack: Some(count as u32),
        is_transposed: true,
        cells: Cells::tiles(1, 32),
        scales: Scales::PowersOfTwo(DType::U8),
        ..module.weight(matrix, Levels::E2M1, Packing::AlongRows(4), DType::U8)?
    })
}

fn parts(weight: &Scaled) -> Vec<Piece> {
    let groups = [weight.stack.unwrap_or(1), weight.rows, weight.cols / 32].map(|it| it as usize);
    vec![
        (Role::Codes, "_blocks", DType::U8, [&groups[..], &[16]].concat()),
        (Role::Scales, "_scales", DType::U8, groups.into()),
    ]
}
