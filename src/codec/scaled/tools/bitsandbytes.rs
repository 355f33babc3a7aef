//! bitsandbytes. With 4 bits, runs of the flattened weight share a scale, and a tensor of JSON gives
//! the shape. With 8 bits, each row has a scale.

use serde_json::Value;

use super::{
    Cells, Labels, Levels, Module, Packing, Piece, Role, Scaled, Scales, Tool, UNQUANTIZED,
};
use crate::catalog::is_description;
use crate::common::dtype::DType;
use crate::common::error::{Result, bail, ensure, error};
use crate::common::limits;
use crate::io::json;

const STATES: [&str; 2] =
    [".weight.quant_state.bitsandbytes__nf4", ".weight.quant_state.bitsandbytes__fp4"];
const ABSMAX: &str = ".weight.absmax";
const TABLE: &str = ".weight.quant_map";
const NESTED: [&str; 2] = [".weight.nested_absmax", ".weight.nested_quant_map"];

pub const TOOL: Tool = Tool {
    name: "bitsandbytes",
    methods: &["bitsandbytes"],
    weight: ".weight",
    endings: &[".weight", ".SCB", ABSMAX, TABLE, NESTED[0], NESTED[1], STATES[0], STATES[1]],
    marks: &[ABSMAX, ".SCB"],
    skip_lists: &["llm_int8_skip_modules"],
    check: |_| Ok(()),
    describe,
    parts,
};

fn describe(module: &Module) -> Result<Scaled> {
    if module.has(ABSMAX) { four_bits(module) } else { eight_bits(module) }
}

fn eight_bits(module: &Module) -> Result<Scaled> {
    let layout = module.catalog.entries.content(&module.name(".weight_format"));
    ensure!(
        layout.is_none_or(|layout| layout == [0]),
        Unsupported,
        "its weight_format says that its codes are tiled for one kind of GPU; {UNQUANTIZED}"
    );
    let (matrix, levels) = (module.matrix(".weight")?.1, Levels::Integers { bits: 8, lowest: 1 });
    let weight = module.weight(matrix, levels, Packing::SignedBytes, DType::I8)?;
    Ok(Scaled {
        scales: Scales::Largest,
        labels: Labels { scales_rank: 1, ..weight.labels },
        ..weight
    })
}

fn four_bits(module: &Module) -> Result<Scaled> {
    let (levels, ending) =
        if module.has(STATES[1]) { (Levels::Fp4, STATES[1]) } else { (Levels::Nf4, STATES[0]) };
    let (name, (dtype, shape)) = (module.name(ending), module.tensor(ending)?);
    ensure!(
        is_description(&name, dtype, shape),
        Limit,
        "{name} is past the limit of {} bytes; fetch the model again",
        limits::DESCRIPTION_BYTES
    );
    let Some(text) = module.catalog.entries.content(&name) else {
        bail!(
            Unsupported,
            "only the values of {name} give its shape, and they are not at hand; use the model's files, or call Catalog::read_descriptions"
        )
    };
    let damaged = || error!(InvalidCheckpoint, "{name} is damaged; fetch the model again");
    let state: Value = serde_json::from_slice(text).map_err(|_| damaged())?;
    let count = |value: &Value| json::count(value).filter(|count| *count > 0).ok_or_else(damaged);
    let shape = state["shape"].as_array().ok_or_else(damaged)?;
    let [rows, cols] = &shape[..] else {
        bail!(
            Unsupported,
            "it is {}, and only a matrix can be decoded; {UNQUANTIZED}",
            json::show(&state["shape"])
        )
    };
    let codes = module.tensor(".weight")?.0;
    let weight =
        module.weight([count(rows)?, count(cols)?], levels, Packing::HighNibbleFirst, codes)?;
    ensure!(
        !weight.is_transposed || weight.cols.is_multiple_of(2),
        Unsupported,
        "it is a Conv1D with an odd number of inputs; {UNQUANTIZED}"
    );
    let scales = match state["nested_blocksize"] {
        Value::Null => Scales::Floats(DType::F32),
        ref size => Scales::Nested(count(size)? as u32),
    };
    let labels =
        Labels { scales_rank: 1, state: Some((DType::U8, text.len() as u32)), ..weight.labels };
    Ok(Scaled { cells: Cells::Runs(count(&state["blocksize"])? as u32), scales, labels, ..weight })
}

fn parts(weight: &Scaled) -> Vec<Piece> {
    let ([rows, cols], codes) = (weight.matrix(), weight.labels.codes);
    let Some((_, len)) = weight.labels.state else {
        return vec![
            (Role::Codes, ".weight", codes, vec![rows, cols]),
            super::scales(weight, ".SCB"),
        ];
    };
    // With another storage type than U8, the same bytes only have another label.
    let words = ((rows * cols).div_ceil(2) * 8).div_ceil(codes.bits());
    let mut parts = vec![
        (Role::Codes, ".weight", codes, vec![words, 1]),
        super::scales(weight, ABSMAX),
        (Role::Table, TABLE, DType::F32, vec![16]),
        (
            Role::State,
            STATES[usize::from(weight.levels == Levels::Fp4)],
            DType::U8,
            vec![len as usize],
        ),
    ];
    if let Scales::Nested(size) = weight.scales {
        let outer = weight.cells.shape([rows, cols])[0].div_ceil(size as usize);
        parts.push((Role::OuterScales, NESTED[0], DType::F32, vec![outer]));
        parts.push((Role::ScaleTable, NESTED[1], DType::F32, vec![256]));
    }
    parts
}
