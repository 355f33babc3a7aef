//! The tools that write [`Scaled`] weights. A config's `quant_method` says which one wrote a model.

mod awq;
mod bitsandbytes;
pub mod comfy;
mod compressed_tensors;
pub mod fp8;
mod gpt_oss;
mod gptq;

use std::fmt;

use serde_json::Value;

use super::cells::Cells;
use super::levels::Levels;
use super::packing::Packing;
use super::{Labels, Role, Scaled, Scales, Zeros};
use crate::catalog::Catalog;
use crate::codec::{Codec, Quantizer, Storage};
use crate::common::dtype::DType;
use crate::common::error::{Result, ensure, error};
use crate::common::limits;
use crate::common::part::Shape;
use crate::family::conv1d;
use crate::io::json;

pub const ALL: [&Tool; 7] = [
    &awq::TOOL,
    &bitsandbytes::TOOL,
    &comfy::TOOL,
    &compressed_tensors::TOOL,
    &fp8::TOOL,
    &gpt_oss::TOOL,
    &gptq::TOOL,
];

/// A tensor of a weight: what it holds, the end of its name, its type and its shape.
type Piece = (Role, &'static str, DType, Vec<usize>);

pub struct Tool {
    pub name: &'static str,
    /// Its values of `quant_method`.
    methods: &'static [&'static str],
    /// The end of a dense weight's name. The endings below take its place.
    pub(super) weight: &'static str,
    /// Every ending that a tensor of a weight may have, and those that show a weight to be quantized.
    pub endings: &'static [&'static str],
    pub marks: &'static [&'static str],
    /// The settings that list the layers which stay dense. transformers reads the first.
    pub skip_lists: &'static [&'static str],
    /// Refuses the variants that lorafuse cannot decode, as far as the config shows them.
    pub check: fn(&Value) -> Result<()>,
    describe: fn(&Module) -> Result<Scaled>,
    /// The codes come first.
    pub(super) parts: fn(&Scaled) -> Vec<Piece>,
}

impl PartialEq for Tool {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for Tool {}

impl fmt::Debug for Tool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}

/// The fields of a config that hold a tool's settings. llm-compressor once wrote the second.
pub const SETTINGS: [&str; 2] = ["quantization_config", "compression_config"];

/// The `quant_method` of a model, and the settings beside it.
pub fn method(catalog: &Catalog) -> Option<(String, &Value)> {
    let mut all = SETTINGS.into_iter().flat_map(|field| catalog.config.all(field));
    let (method, settings) = all.find_map(|settings| {
        // transformers once saved only these flags for bitsandbytes.
        let has_flag = || ["load_in_4bit", "load_in_8bit"].iter().any(|it| settings[it] == true);
        let method = settings["quant_method"].as_str();
        Some((method.or_else(|| has_flag().then_some("bitsandbytes"))?.to_lowercase(), settings))
    })?;
    // When mlx-lm converts a model it adds `quantization`, and may leave the old method behind.
    catalog.config.all("quantization").is_empty().then_some((method, settings))
}

/// The tool that quantized a model, and its settings.
pub fn of(catalog: &Catalog) -> Option<(&'static Tool, &Value)> {
    let (method, settings) = method(catalog)?;
    Some((ALL.into_iter().find(|tool| tool.methods.contains(&&*method))?, settings))
}

/// The tensors of one quantized weight, and the settings of its model.
struct Module<'a> {
    catalog: &'a Catalog,
    tool: &'static Tool,
    settings: &'a Value,
    stem: &'a str,
}

impl<'a> Module<'a> {
    fn of(catalog: &'a Catalog, key: &'a str) -> Option<Self> {
        let (tool, settings) = of(catalog)?;
        if *tool == comfy::TOOL && comfy::is_cast(catalog, key) {
            return Some(Self { catalog, tool: &comfy::CAST, settings, stem: key });
        }
        let module = Self { catalog, tool, settings, stem: key.strip_suffix(tool.weight)? };
        (tool.marks.iter().any(|mark| module.has(mark)) || comfy::is_bare(&module))
            .then_some(module)
    }

    fn name(&self, ending: &str) -> String {
        format!("{}{ending}", self.stem)
    }

    fn has(&self, ending: &str) -> bool {
        self.catalog.has(&self.name(ending))
    }

    fn tensor(&self, ending: &str) -> Result<(DType, &'a [usize])> {
        let name = self.name(ending);
        ensure!(
            self.catalog.has(&name),
            InvalidCheckpoint,
            "it has no {name}; fetch the model again"
        );
        self.catalog.describe(&name)
    }

    /// Whether the module has all the tensors that such a weight has.
    fn fits(&self, weight: &Scaled) -> bool {
        let parts = weight.parts(&self.name(self.tool.weight), &[]);
        parts.iter().all(|it| self.catalog.describe(&it.name).ok() == Some((it.dtype, &it.shape)))
    }

    fn matrix(&self, ending: &str) -> Result<(DType, [usize; 2])> {
        let (dtype, shape) = self.tensor(ending)?;
        let matrix = shape.try_into().map_err(|_| {
            error!(
                Unsupported,
                "{} is {shape:?}, and only a matrix can be decoded; {UNQUANTIZED}",
                self.name(ending)
            )
        });
        Ok((dtype, matrix?))
    }

    /// A weight of `[rows, cols]` that is stored as a linear layer's is, with a float scale for each
    /// row and no zero points. A tool changes what differs.
    fn weight(
        &self,
        [rows, cols]: [usize; 2],
        levels: Levels,
        packing: Packing,
        codes: DType,
    ) -> Result<Scaled> {
        ensure!(
            [rows, cols].iter().all(|length| (1..=limits::ROW_LENGTH).contains(length)),
            Limit,
            "it is {:?}, and each axis must have 1 to {} values",
            [rows, cols],
            limits::ROW_LENGTH
        );
        let config = &self.catalog.config;
        let is_conv1d = conv1d::is_projection(&self.name(self.tool.weight))
            && conv1d::is_used_by(config) == Some(true);
        let mut named = ["dtype", "torch_dtype"].into_iter().flat_map(|field| config.all(field));
        let real = named.find_map(|name| match name.as_str()? {
            "float32" => Some(DType::F32),
            "float16" => Some(DType::F16),
            "bfloat16" => Some(DType::BF16),
            _ => None,
        });
        Ok(Scaled {
            is_transposed: is_conv1d,
            ..plain(self.tool, [rows, cols], real.unwrap_or(DType::BF16), levels, packing, codes)
        })
    }

    /// Such a weight of E4M3. MLX has no type for that, and holds the bytes as U8.
    fn float8(&self) -> Result<Scaled> {
        let (dtype, matrix) = self.matrix(".weight")?;
        let codes = if dtype == DType::U8 { dtype } else { DType::F8E4M3 };
        self.weight(matrix, Levels::E4M3, Packing::Bytes, codes)
    }

    /// Gives a weight the scales with this ending, which are floats.
    fn with_scales(&self, weight: Scaled, ending: &str) -> Result<Scaled> {
        let (dtype, shape) = self.tensor(ending)?;
        ensure!(
            dtype.is_real(),
            Unsupported,
            "its scales are {dtype}, which cannot be decoded; {UNQUANTIZED}"
        );
        let labels = Labels { scales_rank: shape.len().min(2) as u8, ..weight.labels };
        Ok(Scaled { scales: Scales::Floats(dtype), labels, ..weight })
    }
}

/// The remedy for a variant that cannot be decoded.
pub const UNQUANTIZED: &str = "use the unquantized model, and quantize the result";

fn plain(
    tool: &'static Tool,
    [rows, cols]: [usize; 2],
    real: DType,
    levels: Levels,
    packing: Packing,
    codes: DType,
) -> Scaled {
    Scaled {
        tool,
        stack: None,
        rows: rows as u32,
        cols: cols as u32,
        is_transposed: false,
        real,
        levels,
        packing,
        cells: Cells::tiles(1, cols),
        scales: Scales::Floats(DType::F32),
        zeros: Zeros::None,
        labels: Labels { codes, scales_name: 0, scales_rank: 2, state: None },
    }
}

/// The scales of a weight, with as many axes as it labels them with.
fn scales(weight: &Scaled, ending: &'static str) -> Piece {
    let [rows, cols] = weight.cells.shape(weight.matrix());
    let shape = match (weight.labels.scales_rank, rows * cols) {
        (0, 1) => vec![],
        (1, count) => vec![count],
        _ => vec![rows, cols],
    };
    (Role::Scales, ending, weight.scales.dtype(), shape)
}

/// A setting that must be a whole number above zero.
fn positive(settings: &Value, field: &str) -> Result<usize> {
    json::count(&settings[field]).filter(|count| *count > 0).ok_or_else(|| {
        let found = json::show(&settings[field]);
        error!(InvalidCheckpoint, "config.json gives {found} as the quantization's {field}; use the config that came with the weights")
    })
}

/// A pair of such numbers.
fn tile(settings: &Value, field: &str) -> Result<Cells> {
    let side = |at: usize| positive(&serde_json::json!({ field: settings[field][at] }), field);
    Ok(Cells::tiles(side(0)?, side(1)?))
}

/// Refuses a setting that is in use with a value that is not one of these.
fn allow(settings: &Value, field: &str, values: &[&str]) -> Result<()> {
    let value = &settings[field];
    ensure!(
        json::is_off(value)
            || value.as_str().is_some_and(|it| values.contains(&&*it.to_lowercase())),
        Unsupported,
        "the base is quantized with {} and the {field} {}, which lorafuse cannot decode; {UNQUANTIZED}",
        settings["quant_method"].as_str().unwrap_or("compressed-tensors"),
        json::show(value)
    );
    Ok(())
}

/// All of the tools, as one quantizer.
pub struct Tools;

impl Quantizer for Tools {
    fn claims(&self, catalog: &Catalog, key: &str) -> bool {
        Module::of(catalog, key).is_some()
    }

    fn owner(&self, catalog: &Catalog, key: &str) -> Option<String> {
        let (tool, _) = of(catalog)?;
        let stems = tool.endings.iter().filter_map(|ending| key.strip_suffix(ending));
        stems
            .map(|stem| format!("{stem}{}", tool.weight))
            .find(|weight| self.claims(catalog, weight))
    }

    fn companions(&self, catalog: &Catalog, key: &str) -> Vec<String> {
        let Some(module) = Module::of(catalog, key) else { return Vec::new() };
        module
            .tool
            .endings
            .iter()
            .map(|ending| module.name(ending))
            .filter(|it| it != key)
            .collect()
    }

    fn describe(&self, catalog: &Catalog, key: &str) -> Result<(Storage, Shape)> {
        let module = Module::of(catalog, key).ok_or_else(|| error!(Mismatch, "{key} is dense"))?;
        let mut present = self.companions(catalog, key);
        present.push(key.into());
        present.retain(|name| catalog.has(name));
        // An absent shard is the only problem worth telling.
        present.iter().try_for_each(|name| catalog.describe(name).map(drop))?;
        (module.tool.check)(module.settings)?;
        let weight = (module.tool.describe)(&module).map_err(|error| error.within(key))?;
        if weight.is_folded() {
            return Ok((weight.into(), catalog.describe(key)?.1.into()));
        }

        let parts = weight.parts(key, &[]);
        for part in &parts {
            let found = catalog.describe(&part.name).ok();
            ensure!(
                found == Some((part.dtype, &part.shape)),
                InvalidCheckpoint,
                "config.json says that {key} is {weight}, so {} should be {} {:?}, but it is {}; use the config that came with the weights",
                part.name,
                part.dtype,
                part.shape,
                found.map_or("missing".into(), |(dtype, shape)| format!("{dtype} {shape:?}"))
            );
        }
        if let Some(other) = present.iter().find(|name| parts.iter().all(|it| it.name != **name)) {
            return Err(error!(
                Unsupported,
                "{key} is {weight}, but it comes with {other}, which lorafuse cannot decode it with; {UNQUANTIZED}"
            ));
        }
        Ok((weight.into(), weight.shape().into()))
    }
}
