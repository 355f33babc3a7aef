//! Finds which of a model's tensors make up each weight, and how that weight is stored.
//!
//! A dense weight is one tensor. A quantized weight also has companions, such as its scales.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use super::foreign::check_is_supported;
use super::scaled::tools::{self, Tools};
use super::{QUANTIZERS, Quantization, Quantizer, Storage};
use crate::catalog::{Catalog, Entry};
use crate::common::error::{ErrorKind, Problems, Result};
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
    quantizer(catalog, key).map_or_else(Vec::new, |quantizer| quantizer.companions(catalog, key))
}

/// A weight's storage and the shape of its values.
pub fn describe(catalog: &Catalog, key: &str) -> Result<(Storage, Shape)> {
    match quantizer(catalog, key) {
        Some(quantizer) => quantizer.describe(catalog, key),
        None => catalog.describe(key).map(|(dtype, shape)| (Storage::dense(dtype), shape.into())),
    }
}

/// Whether a weight of this name is stored, even if none of its tensors has the name.
pub fn has_weight(catalog: &Catalog, key: &str) -> bool {
    catalog.has(key) || is_scaled(catalog, key)
}

/// Whether `key` names a weight that one of the tools around transformers quantized.
pub fn is_scaled(catalog: &Catalog, key: &str) -> bool {
    Tools.claims(catalog, key)
}

/// The model as it was before one of those tools quantized it, which is how adapters name it.
pub fn dense_view(catalog: &Catalog) -> Result<Cow<'_, Catalog>> {
    if tools::of(catalog).is_none() {
        return Ok(Cow::Borrowed(catalog));
    }
    let (mut entries, mut problems) = (BTreeMap::new(), Problems::default());
    for (name, entry) in catalog.entries.iter() {
        let key = weight_of(catalog, name);
        if !is_scaled(catalog, &key) {
            entries.insert(name.clone(), Some(entry.clone()));
        } else if catalog.is_absent(name) {
            entries.insert(catalog.shared(&key), Some(entry.clone()));
        } else if !entries.contains_key(&*key) {
            let described = match describe(catalog, &key) {
                Err(error) if error.kind() == ErrorKind::NotFound => None,
                described => problems.keep(described.map_err(|error| error.about(&key))),
            };
            let entry = described.map(|(storage, shape)| Entry::Known(storage.real(), shape));
            entries.insert(catalog.shared(&key), entry);
        }
    }
    problems.finish()?;
    let entries = entries.into_iter().filter_map(|(key, entry)| Some((key, entry?)));
    Ok(Cow::Owned(Catalog { entries: Arc::new(entries.collect()), ..catalog.clone() }))
}

/// The format of each quantized weight, by key, except those in absent shards.
pub fn quantized_weights(catalog: &Catalog) -> Result<BTreeMap<&str, Quantization>> {
    check_is_supported(catalog)?;
    let mut weights = BTreeMap::new();
    for key in catalog.names() {
        // A weight with no tensor of its own name goes by that of its first.
        let weight = weight_of(catalog, key);
        let is_first = || {
            let mut own = companions(catalog, &weight).into_iter();
            !catalog.has(&weight) && own.find(|it| catalog.has(it)).is_some_and(|it| it == key)
        };
        if !is_quantized(catalog, &weight) || (weight != key && !is_first()) {
            continue;
        }
        let (storage, _) = match describe(catalog, &weight) {
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            described => described?,
        };
        weights.extend(storage.quantization().map(|quantization| (key, quantization)));
    }
    Ok(weights)
}
