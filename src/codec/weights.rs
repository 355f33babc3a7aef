//! Finds which of a model's tensors make up each weight, and how that weight is stored.
//!
//! A dense weight is one tensor. A quantized weight also has companions, such as its scales.

use std::borrow::Cow;
use std::collections::BTreeMap;

use super::foreign::check_is_supported;
use super::{QUANTIZERS, Quantization, Quantizer, Storage};
use crate::catalog::Catalog;
use crate::common::error::{ErrorKind, Result};
use crate::common::part::Shape;

fn quantizer(catalog: &Catalog, key: &str) -> Option<&'static dyn Quantizer> {
    QUANTIZERS.into_iter().find(|quantizer| quantizer.claims(catalog, key))
}

/// Whether `key` names a quantized weight.
pub fn is_quantized(catalog: &Catalog, key: &str) -> bool {
    quantizer(catalog, key).is_some()
}

/// The key of the weight that the tensor `key` belongs to. Unless the tensor is a companion, that
/// is `key` itself.
pub fn weight_of<'a>(catalog: &Catalog, key: &'a str) -> Cow<'a, str> {
    let owner = QUANTIZERS.iter().find_map(|quantizer| quantizer.owner(catalog, key));
    owner.map_or(Cow::Borrowed(key), Cow::Owned)
}

/// The names of the other tensors that the weight `key` may be stored with.
pub fn companions(catalog: &Catalog, key: &str) -> Vec<String> {
    quantizer(catalog, key).map_or_else(Vec::new, |quantizer| quantizer.companions(key))
}

/// A weight's storage and the shape of its values.
pub fn describe(catalog: &Catalog, key: &str) -> Result<(Storage, Shape)> {
    match quantizer(catalog, key) {
        Some(quantizer) => quantizer.describe(catalog, key),
        None => catalog.describe(key).map(|(dtype, shape)| (Storage::dense(dtype), shape.into())),
    }
}

/// The format of each quantized weight, by key, except those in absent shards.
pub fn quantized_weights(catalog: &Catalog) -> Result<BTreeMap<&str, Quantization>> {
    check_is_supported(catalog)?;
    let mut weights = BTreeMap::new();
    for key in catalog.names().filter(|key| is_quantized(catalog, key)) {
        let (storage, _) = match describe(catalog, key) {
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            described => described?,
        };
        weights.extend(storage.quantization().map(|quantization| (key, quantization)));
    }
    Ok(weights)
}
