//! The storage that the caller asks for, and keeping the config's account of it true.

use serde_json::{Value, json};

use super::quantization::{FIELDS, is_packed, settings};
use super::step::Step;
use crate::checkpoint::config::for_each_level;
use crate::error::{Result, bail, ensure};
use crate::format::json::Object;
use crate::storage::Storage;
use crate::{Catalog, DType, names};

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
