//! GPTQ, as AutoGPTQ, GPTQModel and AutoRound write it: integers stored as `[in, out]` and packed
//! along the inputs, with a scale and a zero point for each group of inputs.

use std::collections::BTreeSet;

use serde_json::Value;

use super::{Cells, Levels, Module, Packing, Piece, Role, Scaled, Tool, UNQUANTIZED, Zeros};
use crate::codec::scaled::cells::Order;
use crate::common::dtype::DType;
use crate::common::error::{Result, ensure};

pub const TOOL: Tool = Tool {
    name: "gptq",
    methods: &["gptq"],
    weight: ".weight",
    endings: &[".qweight", ".qzeros", ".scales", ".g_idx"],
    marks: &[".qweight"],
    skip_lists: &[],
    check,
    describe,
    parts,
};

/// Newer tools call it by the second name.
const FORMAT: [&str; 2] = ["checkpoint_format", "format"];

fn check(settings: &Value) -> Result<()> {
    FORMAT.iter().try_for_each(|field| super::allow(settings, field, &["gptq", "gptq_v2"]))?;
    super::allow(settings, "pack_dtype", &["int32"])?;
    let others = ["is_marlin_format", "rotation", "adapter"];
    others.iter().try_for_each(|field| super::allow(settings, field, &[]))?;
    // A module's shapes show its width and its groups, but none of these.
    let hidden = FORMAT.iter().chain(&others).chain(&["sym", "desc_act", "pack_dtype"]);
    for field in hidden {
        ensure!(
            overrides(settings).all(|it| it[field].is_null() || it[field] == settings[field]),
            Unsupported,
            "the base's dynamic gives some modules another {field}, which lorafuse cannot decode; {UNQUANTIZED}"
        );
    }
    width(settings).map(drop)
}

/// The settings that patterns give some modules in the place of the model's.
fn overrides(settings: &Value) -> impl Iterator<Item = &Value> {
    settings["dynamic"].as_object().into_iter().flat_map(|patterns| patterns.values())
}

fn width(settings: &Value) -> Result<usize> {
    let bits = super::positive(settings, "bits")?;
    ensure!(
        [2, 3, 4, 8].contains(&bits),
        Unsupported,
        "the base is quantized with gptq to {bits} bits, and only 2, 3, 4 and 8 can be decoded; {UNQUANTIZED}"
    );
    Ok(bits)
}

/// The weight by whichever settings fit its tensors. Tools differ in how they match the patterns.
fn describe(module: &Module) -> Result<Scaled> {
    let all = || [module.settings].into_iter().chain(overrides(module.settings));
    let sizes = |own: &Value| {
        let stating = |field: &str| if own[field].is_null() { module.settings } else { own };
        let grouped = stating("group_size");
        let is_by_row = grouped["group_size"] == -1;
        let group = (!is_by_row).then(|| super::positive(grouped, "group_size")).transpose()?;
        Ok((width(stating("bits"))?, group))
    };
    let (usual, distinct) = (sizes(module.settings)?, all().map(sizes));
    let readings = distinct.collect::<Result<BTreeSet<_>>>()?.into_iter();
    let mut fitting = readings.flat_map(|it| read(module, it)).filter(|it| module.fits(it));
    let Some(weight) = fitting.next() else { return read(module, usual) };
    ensure!(
        fitting.all(|other| other == weight),
        Unsupported,
        "several entries of dynamic in config.json fit it; {UNQUANTIZED}"
    );
    Ok(weight)
}

fn read(module: &Module, (bits, group): (usize, Option<usize>)) -> Result<Scaled> {
    let (settings, (_, [words, cols])) = (module.settings, module.matrix(".qweight")?);
    let has_order = module.has(".g_idx");
    let rows = match has_order {
        true => module.tensor(".g_idx")?.1.iter().product(),
        false => words.saturating_mul(32) / bits,
    };
    let packing = Packing::DownColumns(bits as u8);
    let weight = module.weight([rows, cols], Levels::integers(bits), packing, DType::I32)?;
    let group = group.map_or(rows, |group| group.min(rows));
    let is_scattered = settings["desc_act"] != false;
    let order = if has_order { Order::ByRow { is_scattered } } else { Order::Natural };
    let format = FORMAT.iter().find_map(|field| settings[field].as_str());
    let is_v2 = format.is_some_and(|format| format.eq_ignore_ascii_case("gptq_v2"));
    Ok(Scaled {
        is_transposed: !weight.is_transposed,
        cells: Cells::tiles(group, 1).in_order(order),
        zeros: Zeros::Codes {
            packing: Packing::AlongRows(bits as u8),
            less: u8::from(!is_v2),
            // Loaders take a config that does not say for a symmetric one.
            is_symmetric: settings["sym"] != false,
        },
        ..module.with_scales(weight, ".scales")?
    })
}

fn parts(weight: &Scaled) -> Vec<Piece> {
    let ([rows, cols], [groups, _]) = (weight.matrix(), weight.cells.shape(weight.matrix()));
    let words = |codes: usize| (codes * weight.levels.bits()).div_ceil(32);
    let mut parts = vec![
        (Role::Codes, ".qweight", DType::I32, vec![words(rows), cols]),
        (Role::Zeros, ".qzeros", DType::I32, vec![groups, words(cols)]),
        super::scales(weight, ".scales"),
    ];
    if weight.cells.order() != Order::Natural {
        parts.push((Role::Order, ".g_idx", DType::I32, vec![rows]));
    }
    parts
}
