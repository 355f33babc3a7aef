//! How the base's weights are stored, and keeping the config's account of that true.

use serde_json::{Value, json};

use super::step::Step;
use crate::checkpoint::config::for_each_level;
use crate::error::{Result, bail, ensure, error};
use crate::format::json::{self, Object};
use crate::storage::Storage;
use crate::{Catalog, DType, names};

const FIELDS: [&str; 2] = ["quantization", "quantization_config"];

/// Formats that MLX does not have: the name, its `quant_method`, and endings of its keys.
const FOREIGN: [(&str, &str, &[&str]); 4] = [
    ("bitsandbytes", "bitsandbytes", &[".weight.absmax", ".SCB"]),
    ("GPTQ", "gptq", &[".g_idx"]),
    ("AWQ", "awq", &[".qweight"]),
    ("block-FP8", "fp8", &[".weight_scale_inv"]),
];

/// Whether `key` is the codes of a quantised weight.
pub fn is_packed(catalog: &Catalog, key: &str) -> bool {
    key.strip_suffix("weight")
        .is_some_and(|module| catalog.has(key) && catalog.has(&format!("{module}scales")))
}

/// The key of the weight whose scales or biases `key` is, or else `key` itself.
pub fn weight_of(catalog: &Catalog, key: &str) -> String {
    let weight = ["scales", "biases"]
        .contains(&names::leaf(key))
        .then(|| names::join(names::parent(key), "weight"));
    weight.filter(|weight| is_packed(catalog, weight)).unwrap_or_else(|| key.into())
}

/// Refuses a base that another tool quantised.
pub fn check_is_native(catalog: &Catalog) -> Result<()> {
    let configs = catalog.config.all("quantization_config");
    let method = configs.iter().find_map(|config| config.get("quant_method")?.as_str());
    // A conversion to MLX can leave the old description behind.
    let method = method.filter(|_| catalog.config.all("quantization").is_empty());
    let by_method = FOREIGN.iter().find(|(_, name, _)| method == Some(name));
    let by_keys = || {
        FOREIGN
            .iter()
            .find(|(.., ends)| catalog.names().any(|key| ends.iter().any(|end| key.ends_with(end))))
    };
    // GPT-OSS keeps its mxfp4 experts under names of their own, and all else dense.
    let other = method.filter(|method| *method != "mxfp4");
    if let Some(name) = by_method.or_else(by_keys).map(|(name, ..)| *name).or(other) {
        bail!(
            Unsupported,
            "the base is quantised with {name}, and only dense and MLX-quantised bases can be fused into; use the unquantised model, and quantise the result"
        );
    }
    Ok(())
}

/// The mode, bits and group size that one description gives a module.
fn settings<'a>(description: &'a Value, module: &str) -> Option<(&'a str, usize, usize)> {
    let own = description.get(module).filter(|own| own.is_object()).unwrap_or(description);
    let mode = own.get("mode").and_then(Value::as_str).unwrap_or("affine");
    Some((mode, json::count(own.get("bits")?)?, json::count(own.get("group_size")?)?))
}

/// A weight's storage and the shape of its values.
pub fn describe(catalog: &Catalog, key: &str) -> Result<(Storage, Vec<usize>)> {
    let (dtype, shape) = catalog.describe(key)?;
    if !is_packed(catalog, key) {
        return Ok((Storage::Dense(dtype), shape.into()));
    }
    let module = names::parent(key);
    let (real, groups) = catalog.describe(&names::join(module, "scales"))?;
    catalog.config.fields()?;
    let descriptions = FIELDS.iter().flat_map(|field| catalog.config.all(field));
    let (mode, bits, group) = descriptions.filter_map(|description| settings(description, module)).next().ok_or_else(|| {
        error!(InvalidCheckpoint, "{key} is quantised, but config.json gives no bits and group_size for it; use the config that came with the weights")
    })?;
    let known =
        [Storage::Affine { bits, group, real }, Storage::Mxfp4, Storage::Mxfp8, Storage::Nvfp4];
    let storage =
        known.into_iter().find(|storage| storage.quantization() == Some((mode, bits, group)));
    let storage = storage.ok_or_else(|| {
        error!(Unsupported, "{key}: MLX has no {mode} format of {bits} bits in groups of {group}")
    })?;

    let (count, outer) = groups.split_last().unwrap_or((&0, &[]));
    let shape = [outer, &[count * group]].concat();
    storage.check(count * group).map_err(|error| error.within(key))?;
    for part in storage.parts(key, &shape) {
        if catalog.is_absent(&part.name) {
            catalog.describe(&part.name)?;
        }
        let found = catalog.describe(&part.name).ok();
        ensure!(
            found == Some((part.dtype, &part.shape)),
            InvalidCheckpoint,
            "config.json says that {key} is {storage}, so {} should be {} {:?}, but it is {}; use the config that came with the weights",
            part.name,
            part.dtype,
            part.shape,
            found.map_or("missing".into(), |(dtype, shape)| format!("{dtype} {shape:?}"))
        );
    }
    let is_known =
        |name: &&str| ["weight", "scales", "biases", "bias"].contains(&names::leaf(name));
    if let Some(other) =
        catalog.names_in(module).find(|name| names::parent(name) == module && !is_known(name))
    {
        bail!(
            Unsupported,
            "the quantised {key} comes with {other}, which lorafuse cannot decode it with; use the unquantised model, and quantise the result"
        );
    }
    let has_stray_biases =
        !matches!(storage, Storage::Affine { .. }) && catalog.has(&names::join(module, "biases"));
    ensure!(
        !has_stray_biases,
        InvalidCheckpoint,
        "config.json says that {key} is {storage}, but it has biases, as affine weights do"
    );
    Ok((storage, shape))
}

/// What the caller asked the result to be stored as.
#[derive(Clone, Copy, Debug, Default)]
pub struct Request {
    pub dtype: Option<DType>,
    pub dequantize: bool,
    pub bits: Option<usize>,
}

impl Request {
    pub fn check(self, catalog: &Catalog) -> Result<()> {
        let is_quantized = catalog.names().any(|key| is_packed(catalog, key));
        if let Some(dtype) = self.dtype {
            ensure!(
                dtype.is_real(),
                InvalidArgument,
                "the result cannot be {dtype}; choose F32, F16 or BF16"
            );
            ensure!(
                !is_quantized || self.dequantize,
                InvalidArgument,
                "the base is quantised, so a dtype needs --dequantize too"
            );
        }
        if let Some(bits) = self.bits {
            ensure!(
                !self.dequantize,
                InvalidArgument,
                "a result cannot be both dequantised and of {bits} bits"
            );
            Storage::Affine { bits, group: 64, real: DType::F32 }.check(64)?;
            ensure!(
                is_quantized,
                InvalidArgument,
                "the base is not quantised, so there is no width to change; drop --bits, and quantise the result with mlx_lm.convert"
            );
        }
        let has_foreign_blocks = catalog.names().any(|key| key.ends_with("_blocks"));
        ensure!(
            !(self.dequantize && has_foreign_blocks),
            Unsupported,
            "the base's experts are in transformers' mxfp4 format, which cannot be dequantised here; convert it with mlx_lm.convert"
        );
        Ok(())
    }

    /// The storage of a weight that is stored as `from`, and that an adapter does or does not change.
    pub fn storage(self, from: Storage, is_touched: bool) -> Result<Storage> {
        Ok(match from {
            Storage::Dense(dtype) if !dtype.is_real() => from,
            _ if self.dequantize || !from.is_quantized() => {
                Storage::Dense(self.dtype.unwrap_or(from.real()))
            }
            _ if !is_touched => from,
            Storage::Affine { bits, group, real } => {
                Storage::Affine { bits: self.bits.unwrap_or(bits), group, real }
            }
            _ => bail!(
                Unsupported,
                "it is stored as {from}, whose few levels would lose the update; pass --dequantize"
            ),
        })
    }

    /// Edits the config to match the steps, and says what changed.
    pub fn record(self, steps: &[Step], fields: &mut Object, changes: &mut Vec<String>) {
        for_each_level(fields, "", &mut |level, fields| {
            for field in FIELDS {
                let path = names::join(level, field);
                if self.dequantize && fields.shift_remove(field).is_some() {
                    changes.push(format!("{path} removed"));
                } else if let Some(description) =
                    fields.get_mut(field).filter(|description| settings(description, "").is_some())
                {
                    let count = steps.iter().filter(|step| record_step(step, description)).count();
                    changes.extend(
                        (count > 0).then(|| format!("{path} has new entries for {count} modules")),
                    );
                }
            }
            let Some(dtype) = self.dtype else { return };
            let name = match dtype {
                DType::F32 => "float32",
                DType::F16 => "float16",
                _ => "bfloat16",
            };
            for field in ["dtype", "torch_dtype"] {
                if let Some(value) =
                    fields.get_mut(field).filter(|value| value.is_string() && *value != name)
                {
                    *value = name.into();
                    changes.push(format!("{} = {name}", names::join(level, field)));
                }
            }
        });
    }
}

fn record_step(step: &Step, description: &mut Value) -> bool {
    let module = names::parent(&step.name);
    let Some((mode, bits, group)) = step.to.quantization() else { return false };
    let is_stale = settings(description, module) != Some((mode, bits, group));
    if is_stale {
        description[module] = json!({"group_size": group, "bits": bits, "mode": mode});
    }
    is_stale
}
