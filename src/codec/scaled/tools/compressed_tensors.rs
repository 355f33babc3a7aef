//! compressed-tensors, which llm-compressor writes for vLLM: FP8, 8-bit integers, or narrower ones
//! packed along the rows, with scales by tensor, channel, group or tile.

use serde_json::Value;

use super::{
    Cells, Labels, Levels, Module, Packing, Piece, Role, Scaled, Tool, UNQUANTIZED, Zeros,
};
use crate::codec::scaled::cells::Order;
use crate::common::dtype::DType;
use crate::common::error::{Result, bail, ensure, error};
use crate::common::names;
use crate::io::json;
use crate::io::pattern::Pattern;

const PACKED: &str = ".weight_packed";
const SCALES: &str = ".weight_scale";
const ZEROS: &str = ".weight_zero_point";
const ORDER: &str = ".weight_g_idx";
const SHAPE: &str = ".weight_shape";

pub const TOOL: Tool = Tool {
    name: "compressed-tensors",
    methods: &["compressed-tensors"],
    weight: ".weight",
    endings: &[".weight", PACKED, SCALES, ZEROS, ORDER, SHAPE, ".weight_global_scale"],
    marks: &[SCALES, PACKED],
    skip_lists: &["ignore"],
    check,
    describe,
    parts,
};

const FORMATS: [&str; 6] = [
    "dense",
    "float-quantized",
    "int-quantized",
    "naive-quantized",
    "pack-quantized",
    "mixed-precision",
];

fn groups(settings: &Value) -> impl Iterator<Item = &Value> {
    settings["config_groups"].as_object().into_iter().flat_map(|groups| groups.values())
}

fn check(settings: &Value) -> Result<()> {
    [settings]
        .into_iter()
        .chain(groups(settings))
        .try_for_each(|it| super::allow(it, "format", &FORMATS))?;
    // llm-compressor reported the zeros of any model as sparsity. Kernels rely only on a pattern of
    // zeros, which an update would fill in.
    let sparsity = &settings["sparsity_config"];
    let has_no_pattern = sparsity["format"] == "dense"
        && sparsity["sparsity_structure"]
            .as_str()
            .is_none_or(|it| ["unstructured", "0:0"].contains(&it));
    for (field, what, is_harmless) in
        [("transform_config", "rotated", false), ("sparsity_config", "sparse", has_no_pattern)]
    {
        ensure!(
            is_harmless || json::is_off(&settings[field]),
            Unsupported,
            "the base's weights are {what}, as its {field} says, and cannot take an update; {UNQUANTIZED}"
        );
    }
    Ok(())
}

/// The weight by the scheme of each group that may target it. Only those that fit its tensors count,
/// and they must agree: a target may be a class, which no file tells for a module.
fn describe(module: &Module) -> Result<Scaled> {
    let schemes = || groups(module.settings).filter(|group| group["weights"].is_object());
    let names_it = |group: &&Value| {
        let targets = group["targets"].as_array().into_iter().flatten().filter_map(Value::as_str);
        targets.into_iter().any(|target| match target.strip_prefix("re:") {
            Some(pattern) => {
                Pattern::new("targets", "^", pattern, "").and_then(|it| it.matches(module.stem))
                    == Ok(true)
            }
            None => names::ends_with(module.stem, target),
        })
    };
    let mut readings: Vec<_> =
        schemes().map(|group| (group, read(module, &group["weights"]))).collect();
    let fits = |weight: &Scaled| module.fits(weight);
    if readings.iter().any(|(_, weight)| weight.as_ref().is_ok_and(fits)) {
        readings.retain(|(_, weight)| weight.as_ref().is_ok_and(fits));
        if readings.iter().any(|(_, weight)| *weight != readings[0].1) {
            readings.retain(|(group, _)| names_it(group));
        }
        ensure!(
            !readings.is_empty() && readings.iter().all(|(_, weight)| *weight == readings[0].1),
            Unsupported,
            "several of the config_groups in config.json fit it, and their targets do not decide; {UNQUANTIZED}"
        );
    }
    readings.into_iter().next().map(|(_, weight)| weight).ok_or_else(|| {
        error!(
            InvalidCheckpoint,
            "config.json has no config_groups for weights; use the config that came with them"
        )
    })?
}

fn read(module: &Module, scheme: &Value) -> Result<Scaled> {
    let bits = super::positive(scheme, "num_bits")?;
    let is_float = scheme["type"] == "float";
    ensure!(
        bits == 8 || (!is_float && (2..8).contains(&bits)),
        Unsupported,
        "its codes are {} of {bits} bits, which cannot be decoded; {UNQUANTIZED}",
        if is_float { "floats" } else { "integers" }
    );
    let mut weight = if module.has(PACKED) {
        packed(module, bits)?
    } else if is_float {
        module.float8()?
    } else {
        ensure!(bits == 8, Unsupported, "its {bits}-bit codes are not packed; {UNQUANTIZED}");
        module.weight(
            module.matrix(".weight")?.1,
            Levels::integers(8),
            Packing::SignedBytes,
            DType::I8,
        )?
    };
    let [rows, cols] = weight.matrix();
    let is_grouped = json::count(&scheme["group_size"]).is_some_and(|size| size > 0);
    weight.cells = match scheme["strategy"].as_str() {
        Some("tensor") => Cells::tiles(rows, cols),
        Some("channel") => Cells::tiles(1, cols),
        Some("block") => super::tile(scheme, "block_structure")?,
        Some("group") | None if is_grouped => {
            Cells::tiles(1, super::positive(scheme, "group_size")?)
        }
        _ => bail!(
            Unsupported,
            "its strategy is {}, which cannot be decoded; {UNQUANTIZED}",
            json::show(&scheme["strategy"])
        ),
    };
    if module.has(ORDER) {
        weight.cells = weight.cells.in_order(Order::ByColumn);
    }
    let is_symmetric = scheme["symmetric"] != false;
    if !is_float && (module.has(ZEROS) || !is_symmetric) {
        // Zero points are packed if the codes are, unless one serves the whole tensor.
        let packing = match module.tensor(ZEROS)?.0 {
            DType::I32 => Packing::DownColumns(bits as u8),
            _ if bits == 8 => Packing::SignedBytes,
            dtype => bail!(
                Unsupported,
                "its {bits}-bit zero points are {dtype}, and not packed; {UNQUANTIZED}"
            ),
        };
        weight.zeros = Zeros::Codes { packing, less: 0, is_symmetric };
    }
    module.with_scales(weight, SCALES)
}

fn packed(module: &Module, bits: usize) -> Result<Scaled> {
    let (_, [rows, words]) = module.matrix(PACKED)?;
    let dtype = module.tensor(SHAPE)?.0;
    // The last word of a row may be padded, which only the values of `weight_shape` show.
    let stated = module.catalog.entries.content(&module.name(SHAPE)).and_then(|bytes| {
        bytes[bytes.len() / 2..].first_chunk().map(|bytes| u32::from_le_bytes(*bytes) as usize)
    });
    let cols = stated.unwrap_or(words.saturating_mul(32) / bits);
    let packing = Packing::AlongRows(bits as u8);
    let weight = module.weight([rows, cols], Levels::integers(bits), packing, DType::I32)?;
    Ok(Scaled { labels: Labels { state: Some((dtype, 2)), ..weight.labels }, ..weight })
}

fn parts(weight: &Scaled) -> Vec<Piece> {
    let ([rows, cols], scales) = (weight.matrix(), super::scales(weight, SCALES));
    let words = |codes: usize| (codes * weight.levels.bits()).div_ceil(32);
    let mut parts = match weight.labels.state {
        Some((dtype, _)) => vec![
            (Role::Codes, PACKED, DType::I32, vec![rows, words(cols)]),
            (Role::State, SHAPE, dtype, vec![2]),
        ],
        None => vec![(Role::Codes, ".weight", weight.labels.codes, vec![rows, cols])],
    };
    if let Zeros::Codes { packing, .. } = weight.zeros {
        let [down, across] = weight.cells.shape([rows, cols]);
        parts.push(match packing {
            Packing::SignedBytes => (Role::Zeros, ZEROS, DType::I8, scales.3.clone()),
            _ => (Role::Zeros, ZEROS, DType::I32, vec![words(down), across]),
        });
    }
    if weight.cells.order() != Order::Natural {
        parts.push((Role::Order, ORDER, DType::I32, vec![cols]));
    }
    parts.push(scales);
    parts
}
