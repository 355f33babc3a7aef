//! FP8 as ComfyUI and other image tools store it: E4M3, with one scale for the whole tensor or, if the
//! weight was simply cast, with none. No config describes it.

use std::sync::Arc;

use serde_json::json;

use super::{Cells, Labels, Levels, Module, Packing, Piece, Role, Scaled, Scales, Tool};
use crate::catalog::Catalog;
use crate::catalog::config::Config;
use crate::common::dtype::DType;
use crate::common::error::{Result, bail, ensure};
use crate::common::{limits, names};

const METHOD: &str = "comfy_fp8";
/// The tensor by which ComfyUI knows that there are scales. Its values mean nothing.
const MARKER: &str = "scaled_fp8";
const SCALES: [&str; 2] = [".scale_weight", ".weight_scale"];

pub const TOOL: Tool = Tool {
    name: METHOD,
    methods: &[METHOD],
    weight: ".weight",
    endings: &[".weight", SCALES[0], SCALES[1]],
    marks: &SCALES,
    skip_lists: &[],
    check: |_| Ok(()),
    describe,
    parts,
};

/// Any other tensor that was cast, such as a bias or a convolution's kernel. It is worked on as a matrix.
pub(super) const CAST: Tool = Tool {
    weight: "",
    endings: &[""],
    marks: &[],
    describe: describe_cast,
    parts: |it| vec![(Role::Codes, "", it.labels.codes, it.matrix().into())],
    ..TOOL
};

/// An image model, with a config that names this format if its tensors show it and it names no other.
pub fn declared(catalog: Catalog) -> Catalog {
    let is_sign = |key: &str| {
        catalog.dtype(key) == Some(DType::F8E4M3) || SCALES.iter().any(|it| key.ends_with(it))
    };
    let is_stated = super::SETTINGS
        .iter()
        .chain(&["quantization"])
        .any(|it| !catalog.config.all(it).is_empty());
    let Ok(fields) = catalog.config.fields() else { return catalog };
    if is_stated || !catalog.names().any(is_sign) {
        return catalog;
    }
    let mut fields = fields.cloned().unwrap_or_default();
    fields.insert("quantization_config".into(), json!({"quant_method": METHOD}));
    // The text stays the model's own, since no loader knows this method.
    let text = catalog.config.text().unwrap_or("{}").into();
    Catalog { config: Config::Parsed(Arc::new((text, fields))), ..catalog }
}

/// Whether a module is a matrix of this format that has no scale.
pub(super) fn is_bare(module: &Module) -> bool {
    module.tool.name == METHOD
        && matches!(module.catalog.describe(&module.name(".weight")), Ok((DType::F8E4M3, [_, _])))
}

/// Whether a tensor of a model of this format is [`CAST`]'s.
pub(super) fn is_cast(catalog: &Catalog, key: &str) -> bool {
    let Ok((DType::F8E4M3, shape)) = catalog.describe(key) else { return false };
    let has_scale = |stem| SCALES.iter().any(|it| catalog.has(&format!("{stem}{it}")));
    let is_weight = key.strip_suffix(".weight").is_some_and(|it| shape.len() == 2 || has_scale(it));
    let is_scale = SCALES.iter().any(|it| key.ends_with(it));
    !(is_weight || is_scale || shape.contains(&0) || names::leaf(key) == MARKER)
}

fn describe_cast(module: &Module) -> Result<Scaled> {
    let (dtype, shape) = module.tensor("")?;
    if let Some(stem) = module.stem.strip_suffix(".weight") {
        check_has_no_scale(module.catalog, stem)?;
    }
    // Its rows are those of an update, unless they are too long for one, as in a table of positions.
    let cols = match shape {
        [_, rest @ ..] if rest.iter().product::<usize>() <= limits::ROW_LENGTH => {
            rest.iter().product()
        }
        _ => shape.last().copied().unwrap_or(1),
    };
    let matrix = [shape.iter().product::<usize>() / cols, cols];
    let weight = module.weight(matrix, Levels::E4M3, Packing::Bytes, dtype)?;
    Ok(Scaled { scales: Scales::One, is_transposed: false, ..weight })
}

/// Codes that have a scale under some other name are not the weight's values.
fn check_has_no_scale(catalog: &Catalog, module: &str) -> Result<()> {
    let is_scale = |key: &&str| {
        let rest = &key[module.len() + 1..];
        let rest = rest.strip_prefix("weight.").unwrap_or(rest);
        !rest.contains('.') && rest.contains("scale") && !rest.contains("input")
    };
    if let Some(other) = catalog.names_in(module).find(is_scale) {
        bail!(
            Unsupported,
            "it comes with {other}, which lorafuse cannot decode it with; {}",
            super::UNQUANTIZED
        );
    }
    Ok(())
}

fn describe(module: &Module) -> Result<Scaled> {
    let (dtype, _) = module.tensor(".weight")?;
    let Some(at) = SCALES.iter().position(|ending| module.has(ending)) else {
        check_has_no_scale(module.catalog, module.stem)?;
        return Ok(Scaled { scales: Scales::One, ..module.float8()? });
    };
    let (_, shape) = module.tensor(SCALES[at])?;
    ensure!(
        dtype == DType::F8E4M3 && shape.iter().all(|length| *length == 1),
        Unsupported,
        "it is {dtype} with scales of {shape:?}, and only F8_E4M3 with one scale can be decoded; {}",
        super::UNQUANTIZED
    );
    let weight = module.with_scales(module.float8()?, SCALES[at])?;
    Ok(Scaled {
        cells: Cells::tiles(weight.rows as usize, weight.cols as usize),
        labels: Labels { scales_name: at as u8, ..weight.labels },
        ..weight
    })
}

fn parts(weight: &Scaled) -> Vec<Piece> {
    let codes = (Role::Codes, ".weight", weight.labels.codes, weight.matrix().into());
    let scales = super::scales(weight, SCALES[usize::from(weight.labels.scales_name)]);
    [codes].into_iter().chain((weight.scales != Scales::One).then_some(scales)).collect()
}
