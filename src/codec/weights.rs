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

/// Whether the model has any quantized weight.
pub fn has_quantized(catalog: &Catalog) -> bool {
    catalog.names().any(|key| is_quantized(catalog, &weight_of(catalog, key)))
}

/// The model as it was before one of those tools quantized it, which is how adapters name it. A
/// weight that cannot be decoded has the type and shape of one of its tensors.
pub fn dense_view(catalog: &Catalog) -> Cow<'_, Catalog> {
    view(catalog, &mut Problems::default())
}

/// The same, but every weight that cannot be decoded is an error.
pub fn checked_dense_view(catalog: &Catalog) -> Result<Cow<'_, Catalog>> {
    check_is_supported(catalog)?;
    let mut problems = Problems::default();
    let view = view(catalog, &mut problems);
    problems.finish().map(|()| view)
}

fn view<'a>(catalog: &'a Catalog, problems: &mut Problems) -> Cow<'a, Catalog> {
    if tools::of(catalog).is_none() {
        return Cow::Borrowed(catalog);
    }
    let mut entries = BTreeMap::new();
    for (name, entry) in catalog.entries.iter() {
        let key = weight_of(catalog, name);
        if !is_scaled(catalog, &key) || catalog.is_absent(name) {
            entries.insert(catalog.shared(&key), entry.clone());
        } else if !entries.contains_key(&*key) {
            let described = match describe(catalog, &key) {
                Err(error) if error.kind() == ErrorKind::NotFound => None,
                described => problems.keep(described.map_err(|error| error.about(&key))),
            };
            let dense = described.map(|(storage, shape)| Entry::Known(storage.real(), shape));
            entries.insert(catalog.shared(&key), dense.unwrap_or_else(|| entry.clone()));
        }
    }
    Cow::Owned(Catalog { entries: Arc::new(entries.into_iter().collect()), ..catalog.clone() })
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
