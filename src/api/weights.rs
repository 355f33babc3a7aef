//! A model in memory.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use super::catalog::Catalog;
use crate::catalog::config::{self, Config};
use crate::catalog::{self, Entry, Form};
use crate::mlx::tensor::Tensor;
use crate::plan::report::Report;
use crate::record::Provenance;

/// Tensors by name, and the model's config. Cloning shares the tensors' memory.
#[derive(Clone, Debug, Default)]
pub struct WeightMap {
    pub(super) tensors: BTreeMap<String, Tensor>,
    pub(super) config: Config,
    pub(super) form: Option<Form>,
    pub(super) provenance: Arc<Provenance>,
    pub(super) report: Option<Arc<Report>>,
}

impl WeightMap {
    /// A map with no tensors and no config.
    pub fn new() -> Self {
        Self::default()
    }

    /// The tensor of this name.
    pub fn get(&self, name: &str) -> Option<&Tensor> {
        self.tensors.get(name)
    }

    /// Adds a tensor, and returns the one that had its name.
    pub fn insert(&mut self, name: impl Into<String>, tensor: Tensor) -> Option<Tensor> {
        self.tensors.insert(name.into(), tensor)
    }

    /// Takes a tensor out.
    pub fn remove(&mut self, name: &str) -> Option<Tensor> {
        self.tensors.remove(name)
    }

    /// All tensors, sorted by name.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        self.tensors.iter().map(|(name, tensor)| (name.as_str(), tensor))
    }

    /// The number of tensors.
    pub fn len(&self) -> usize {
        self.tensors.len()
    }

    /// Whether there are no tensors.
    pub fn is_empty(&self) -> bool {
        self.tensors.is_empty()
    }

    /// The text of the model's config, with any change that fusing made, such as untying the head.
    pub fn config(&self) -> Option<&str> {
        self.config.text()
    }

    /// Gives a map that the caller built the text of its `config.json`. Quantized weights need it,
    /// and so do stages. Text that cannot be parsed is an error only once an adapter needs it.
    pub fn set_config(&mut self, text: impl Into<String>) {
        self.config = Config::parse(text.into(), Path::new(config::FILE));
    }

    /// States whether the tensors of a map that the caller built have been converted for MLX.
    ///
    /// Most adapters fuse the same way into both forms, and the tensors' shapes often show the
    /// form. A change that depends on it is refused while nothing shows or states it.
    pub fn set_form(&mut self, form: Form) {
        self.form = Some(form);
    }

    /// The report of the last fusion into this map, with its warnings.
    pub fn report(&self) -> Option<&Report> {
        self.report.as_deref()
    }

    /// What the map holds now, to plan against.
    pub fn catalog(&self) -> Catalog {
        let entries = self.iter().map(|(name, tensor)| {
            (name.into(), Entry::Known(tensor.dtype(), tensor.shape().into()))
        });
        let catalog = catalog::Catalog {
            entries: Arc::new(entries.collect()),
            config: self.config.clone(),
            folder: None,
            form: self.form,
            is_whole: false,
            provenance: self.provenance.clone(),
        };
        Catalog(catalog.with_descriptions(|name| Some(self.get(name)?.bytes().into())))
    }
}

impl<S: Into<String>> FromIterator<(S, Tensor)> for WeightMap {
    fn from_iter<I: IntoIterator<Item = (S, Tensor)>>(tensors: I) -> Self {
        Self {
            tensors: tensors.into_iter().map(|(name, tensor)| (name.into(), tensor)).collect(),
            ..Self::default()
        }
    }
}
