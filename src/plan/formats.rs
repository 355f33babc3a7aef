//! The quantised formats that a base uses, for people and programs.

use std::collections::BTreeMap;

use super::quantization::{check_is_native, describe, is_packed};
use crate::Catalog;
use crate::error::{ErrorKind, Result};

/// How a quantised weight is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Quantization {
    mode: &'static str,
    bits: usize,
    group_size: usize,
}

impl Quantization {
    /// MLX's name for the format, such as `affine` or `mxfp4`.
    pub fn mode(&self) -> &str {
        self.mode
    }

    /// The width of a code.
    pub fn bits(&self) -> usize {
        self.bits
    }

    /// How many codes share a scale.
    pub fn group_size(&self) -> usize {
        self.group_size
    }
}

impl Catalog {
    /// The format of each quantised weight, by key, less those in absent shards. It is an error if
    /// the format is not one of MLX's, or if the config contradicts the tensors.
    pub fn quantized_weights(&self) -> Result<BTreeMap<&str, Quantization>> {
        check_is_native(self)?;
        let mut weights = BTreeMap::new();
        for key in self.names().filter(|key| is_packed(self, key)) {
            let (storage, _) = match describe(self, key) {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                described => described?,
            };
            if let Some((mode, bits, group_size)) = storage.quantization() {
                weights.insert(key, Quantization { mode, bits, group_size });
            }
        }
        Ok(weights)
    }
}
