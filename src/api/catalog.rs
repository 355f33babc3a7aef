//! The public view of what a model holds.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use super::tensor_info::TensorInfo;
use crate::catalog::config::{self, Config};
use crate::catalog::{self, Entry, Form};
use crate::codec::{self, Quantization};
use crate::common::dtype::DType;
use crate::common::error::{Result, ensure};
use crate::plan::place::layout::{Layout, LayoutGuard};
use crate::plan::stack::Stack;
use crate::plan::tying::Ties;

/// The names, types and shapes of a model's tensors, and its config: all that planning needs.
///
/// Get one from [`Checkpoint::catalog`](crate::Checkpoint::catalog) or
/// [`WeightMap::catalog`](crate::WeightMap::catalog), or describe a model with [`Catalog::new`].
#[derive(Clone, Debug)]
pub struct Catalog(pub(super) catalog::Catalog);

impl Catalog {
    /// Describes a model that has no files here, or one stage of it. It is an error if two tensors
    /// have the same name. The catalog has no config until one is [set](Self::set_config).
    pub fn new<'a>(tensors: impl IntoIterator<Item = &'a TensorInfo>) -> Result<Self> {
        let mut entries = BTreeMap::new();
        for tensor in tensors {
            let (name, entry) =
                (tensor.name(), Entry::Known(tensor.dtype(), tensor.shape().into()));
            ensure!(
                entries.insert(name.into(), entry).is_none(),
                InvalidArgument,
                "two tensors have the name {name}; give each once"
            );
        }
        Ok(Self(catalog::Catalog {
            folder: None,
            entries: Arc::new(entries.into_iter().collect()),
            config: Config::Missing,
            form: None,
            is_whole: false,
            provenance: Arc::default(),
        }))
    }

    /// Sets the text of the model's `config.json`, as
    /// [`WeightMap::set_config`](crate::WeightMap::set_config) does.
    pub fn set_config(&mut self, text: impl Into<String>) {
        self.0.config = Config::parse(text.into(), Path::new(config::FILE));
    }

    /// Reads the few tiny tensors in which bitsandbytes and compressed-tensors state the shapes of
    /// their weights. `bytes` is called with the name of each, and gives its contents.
    ///
    /// Only a catalog from [`Catalog::new`] needs this, and only for a model in those formats.
    pub fn read_descriptions(&mut self, bytes: impl Fn(&str) -> Option<Vec<u8>>) {
        self.0 = self.0.clone().with_descriptions(bytes);
    }

    /// States whether the tensors have been converted for MLX, as
    /// [`WeightMap::set_form`](crate::WeightMap::set_form) does.
    pub fn set_form(&mut self, form: Form) {
        self.0.form = Some(form);
    }

    /// The names of all tensors, sorted.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.names()
    }

    /// A tensor's type, unless there is no such tensor or its shard is absent.
    pub fn dtype(&self, name: &str) -> Option<DType> {
        self.0.dtype(name)
    }

    /// A tensor's stored shape, unless there is no such tensor or its shard is absent.
    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.0.shape(name)
    }

    /// The text of the model's `config.json`, if it has one that can be read.
    pub fn config(&self) -> Option<&str> {
        self.0.config.text()
    }

    /// The `model_type` at the top of that config.
    pub fn model_type(&self) -> Option<&str> {
        self.0.model_type()
    }

    /// How many layers the text model has. It is an error if there is no single stack of them.
    pub fn layer_count(&self) -> Result<usize> {
        Stack::of(&self.0).map(|stack| stack.count)
    }

    /// Whether the model's head is its token embedding, and not a tensor of its own.
    pub fn is_tied(&self) -> bool {
        Ties::of(&codec::dense_view(&self.0)).is_head_tied()
    }

    /// How the model stores its projections, judging by the shapes of its fused QKV weights.
    pub fn layout(&self) -> Layout {
        LayoutGuard::of(&codec::dense_view(&self.0)).layout()
    }

    /// The first key whose shape shows that layout, if any does.
    pub fn layout_evidence(&self) -> Option<&str> {
        let dense = codec::dense_view(&self.0);
        let key = LayoutGuard::of(&dense).evidence()?;
        self.0.entries.get_key_value(key).map(|(key, _)| &**key)
    }

    /// The format of each quantized weight, by the name of its codes, except those in absent shards.
    /// It is an error if the format cannot be decoded, or if the config contradicts the tensors.
    pub fn quantized_weights(&self) -> Result<BTreeMap<&str, Quantization>> {
        codec::quantized_weights(&self.0)
    }
}
