//! What a base model holds, without its values.

pub mod comparison;
pub mod config;
mod rope;

use std::collections::BTreeMap;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use indexmap::IndexMap;

use crate::common::dtype::DType;
use crate::common::error::{Result, error};
use crate::common::ggml::GgmlType;
use crate::common::part::Shape;
use crate::common::{limits, names};
use crate::io::gguf::metadata::ARCHITECTURE;
use crate::record::Provenance;
use config::Config;

/// The names, types and shapes of a model's tensors, and its config: all that planning needs.
/// Cloning is cheap.
#[derive(Clone, Debug)]
pub struct Catalog {
    pub entries: Arc<Entries>,
    pub config: Config,
    /// The folder of its tokenizer and other side files. A map in memory has none.
    pub folder: Option<Arc<Path>>,
    /// What the files' headers or the caller say. A map that a caller built may leave it unstated.
    pub form: Option<Form>,
    /// Whether every tensor of the model is named. A caller's map may hold just one stage.
    pub is_whole: bool,
    pub provenance: Arc<Provenance>,
}

/// Whether a model's tensors have been converted for MLX.
///
/// mlx-lm's conversion changes some tensors and keeps their names and shapes. For example, it
/// transposes GPT-2's square projections, and adds 1 to Qwen3.5's norms.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Form {
    /// As transformers saves them, which is how models are usually released.
    Original,
    /// As `mlx_lm.convert` saves them, and as mlx-lm holds them once it has loaded a model.
    Mlx,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Entry {
    Known(DType, Shape),
    /// Blocks of this type, held as `U8`. The shape is that of the bytes.
    Ggml(&'static GgmlType, Shape),
    /// Named by the index, in this shard, which is not there.
    Absent(PathBuf),
}

/// A model's tensors, sorted by name. The planner looks each one up many times, so they are hashed too.
#[derive(Clone, Debug, PartialEq)]
pub struct Entries {
    entries: IndexMap<Arc<str>, Entry, foldhash::fast::RandomState>,
    /// The bytes of the tiny tensors that describe others, as far as they are at hand.
    contents: BTreeMap<Arc<str>, Vec<u8>>,
}

impl Entries {
    pub fn content(&self, name: &str) -> Option<&[u8]> {
        self.contents.get(name).map(Vec::as_slice)
    }
}

/// Whether a tensor is one in which a quantizing tool states the shape or layout of a weight.
pub fn is_description(name: &str, dtype: DType, shape: &[usize]) -> bool {
    let leaf = names::leaf(name);
    (["weight_shape", "weight_format"].contains(&leaf) || leaf.starts_with("bitsandbytes__"))
        && dtype.bytes_for(shape).is_some_and(|bytes| bytes <= limits::DESCRIPTION_BYTES)
}

impl FromIterator<(Arc<str>, Entry)> for Entries {
    fn from_iter<I: IntoIterator<Item = (Arc<str>, Entry)>>(entries: I) -> Self {
        let mut entries: IndexMap<_, _, _> = entries.into_iter().collect();
        entries.sort_keys();
        Self { entries, contents: BTreeMap::new() }
    }
}

impl Deref for Entries {
    type Target = IndexMap<Arc<str>, Entry, foldhash::fast::RandomState>;

    fn deref(&self) -> &Self::Target {
        &self.entries
    }
}

impl Catalog {
    /// Takes in the tensors that describe others. `read` gives one's bytes, if it has them.
    pub fn with_descriptions(mut self, read: impl Fn(&str) -> Option<Vec<u8>>) -> Self {
        let is_wanted = |(name, entry): &(&Arc<str>, &Entry)| matches!(entry, Entry::Known(dtype, shape) if is_description(name, *dtype, shape));
        let wanted = self.entries.iter().filter(is_wanted);
        let contents = wanted.filter_map(|(name, _)| Some((name.clone(), read(name)?))).collect();
        Arc::make_mut(&mut self.entries).contents = contents;
        self
    }

    /// The names of all tensors, sorted.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(|name| &**name)
    }

    /// A tensor's type, unless there is no such tensor or its shard is absent.
    pub fn dtype(&self, name: &str) -> Option<DType> {
        self.describe(name).ok().map(|(dtype, _)| dtype)
    }

    /// A tensor's stored shape, unless there is no such tensor or its shard is absent.
    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.describe(name).ok().map(|(_, shape)| shape)
    }

    /// The `model_type` at the top of the config, or a GGUF model's architecture.
    pub fn model_type(&self) -> Option<&str> {
        let fields = self.config.fields().ok()??;
        fields.get("model_type").or_else(|| fields.get(ARCHITECTURE))?.as_str()
    }

    pub fn has(&self, name: &str) -> bool {
        self.entries.contains_key(name)
    }

    /// A copy of a name that shares its memory with the catalog's, if the catalog has the name.
    pub fn shared(&self, name: &str) -> Arc<str> {
        self.entries.get_key_value(name).map_or_else(|| name.into(), |(own, _)| own.clone())
    }

    pub fn is_absent(&self, name: &str) -> bool {
        matches!(self.entries.get(name), Some(Entry::Absent(_)))
    }

    /// The names inside a module, at any depth.
    pub fn names_in(&self, module: &str) -> impl Iterator<Item = &str> {
        let position = |bound: String| self.entries.partition_point(|name, _| **name < *bound);
        let inside = position(format!("{module}."))..position(format!("{module}/"));
        self.entries[inside].keys().map(|name| &**name)
    }

    /// A tensor's name and all names before it, the last first. There are none if it is unknown.
    pub fn names_back_from(&self, name: &str) -> impl Iterator<Item = &str> {
        let end = self.entries.get_index_of(name).map_or(0, |at| at + 1);
        self.entries[..end].keys().rev().map(|name| &**name)
    }

    pub fn describe(&self, name: &str) -> Result<(DType, &[usize])> {
        match self.entries.get(name) {
            Some(Entry::Known(dtype, shape)) => Ok((*dtype, shape)),
            Some(Entry::Ggml(_, shape)) => Ok((DType::U8, shape)),
            Some(Entry::Absent(shard)) => Err(error!(
                NotFound,
                "{} is missing, though the checkpoint's index names it; finish the download",
                shard.display()
            )),
            None => Err(error!(Mismatch, "the base has no tensor {name}").about(name)),
        }
    }
}
