//! What a base model holds, without its values.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::config::Config;
use crate::DType;
use crate::error::{Result, error};

/// The names, types and shapes of a model's tensors, and its config: all that planning needs.
///
/// Get one from [`Checkpoint::catalog`](crate::Checkpoint::catalog) or
/// [`WeightMap::catalog`](crate::WeightMap::catalog).
#[derive(Clone, Debug)]
pub struct Catalog {
    pub(crate) entries: BTreeMap<String, Entry>,
    pub(crate) config: Config,
    /// Whether MLX wrote the files. Its conversions change some values as well as names.
    pub(crate) is_from_mlx: bool,
    /// Whether every tensor of the model is named. A caller's map may hold just one stage.
    pub(crate) is_whole: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Entry {
    Known(DType, Vec<usize>),
    /// Named by the index, in this shard, which is not there.
    Absent(PathBuf),
}

impl Catalog {
    /// The names of all tensors, sorted.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(String::as_str)
    }

    /// A tensor's type, unless there is no such tensor or its shard is absent.
    pub fn dtype(&self, name: &str) -> Option<DType> {
        self.describe(name).ok().map(|(dtype, _)| dtype)
    }

    /// A tensor's stored shape, unless there is no such tensor or its shard is absent.
    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.describe(name).ok().map(|(_, shape)| shape)
    }

    /// The text of the model's `config.json`, if it has one that can be read.
    pub fn config(&self) -> Option<&str> {
        self.config.text()
    }

    /// The `model_type` at the top of that config.
    pub fn model_type(&self) -> Option<&str> {
        self.config.fields().ok()??.get("model_type")?.as_str()
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.entries.contains_key(name)
    }

    pub(crate) fn is_absent(&self, name: &str) -> bool {
        matches!(self.entries.get(name), Some(Entry::Absent(_)))
    }

    /// The names inside a module, at any depth.
    pub(crate) fn names_in(&self, module: &str) -> impl Iterator<Item = &str> {
        self.entries
            .range(format!("{module}.")..format!("{module}/"))
            .map(|(name, _)| name.as_str())
    }

    pub(crate) fn describe(&self, name: &str) -> Result<(DType, &[usize])> {
        match self.entries.get(name) {
            Some(Entry::Known(dtype, shape)) => Ok((*dtype, shape)),
            Some(Entry::Absent(shard)) => Err(error!(
                NotFound,
                "{} is missing, though the checkpoint's index names it; finish the download",
                shard.display()
            )),
            None => Err(error!(Mismatch, "the base has no tensor {name}").about(name)),
        }
    }
}
