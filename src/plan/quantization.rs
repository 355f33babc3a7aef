//! How the base's weights are stored, by its tensors and its config.

use serde_json::Value;

use crate::error::{Result, bail, ensure, error};
use crate::format::json;
use crate::storage::Storage;
use crate::{Catalog, names};

pub const FIELDS: [&str; 2] = ["quantization", "quantization_config"];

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
pub fn settings<'a>(description: &'a Value, module: &str) -> Option<(&'a str, usize, usize)> {
    let own = description.get(module).filter(|own| own.is_object());
    let entry = own.unwrap_or(description);
    let mode = entry.get("mode").and_then(Value::as_str).unwrap_or("affine");
    // mlx-lm's mixed recipes leave a module's group size null, which MLX reads as the mode's usual one.
    let (bits, group) = match mode {
        "mxfp4" => (4, 32),
        "mxfp8" => (8, 32),
        "nvfp4" => (4, 16),
        _ => (4, 64),
    };
    let read = |field, usual| match &entry[field] {
        Value::Null => own.map(|_| usual),
        value => json::count(value),
    };
    Some((mode, read("bits", bits)?, read("group_size", group)?))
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
