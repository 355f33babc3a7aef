//! What a model is, in totals.

use std::collections::{BTreeMap, HashMap};

use serde::{Serialize, Serializer};

use super::checkpoint::Checkpoint;
use crate::codec::Quantization;
use crate::common::dtype::DType;
use crate::common::error::Result;
use crate::family::diffusion::{self, Family};
use crate::plan::place::layout::Layout;
use crate::record::{FusedAdapter, Fusion};

/// Totals over the tensors of a [`Checkpoint`]. Its [`Catalog`](crate::Catalog) has the other facts.
#[derive(Clone, Debug)]
pub struct ModelInfo {
    checkpoint: Checkpoint,
    missing_shards: Vec<String>,
    bytes: u64,
    dtypes: Vec<(DType, usize)>,
    quantization: Result<Vec<(Quantization, usize)>>,
    family: Option<Family>,
    components: Vec<String>,
}

impl ModelInfo {
    /// Adds up the checkpoint's headers.
    pub fn of(checkpoint: &Checkpoint) -> Self {
        let catalog = checkpoint.catalog();
        let present = catalog.names().filter_map(|key| catalog.dtype(key).zip(catalog.shape(key)));
        let mut bytes = 0;
        let mut dtypes = counted(present.map(|(dtype, shape)| {
            bytes += shape.iter().product::<usize>() as u64 * dtype.bits() as u64 / 8;
            dtype
        }));
        dtypes.sort_by_cached_key(|(dtype, _)| dtype.to_string());
        let quantization = catalog.quantized_weights().map(|weights| {
            let mut formats = counted(weights.into_values());
            formats.sort_by_key(|(it, _)| (it.mode().to_owned(), it.bits(), it.group_size()));
            formats
        });
        let missing_shards = checkpoint.inner.missing_shards();
        let all = if diffusion::is_model(&catalog.0) {
            diffusion::components(&catalog.0)
        } else {
            Vec::new()
        };
        let family = all.iter().find_map(|component| component.family);
        let components = all.into_iter().map(|component| component.name).collect();
        Self {
            checkpoint: checkpoint.clone(),
            missing_shards,
            bytes,
            dtypes,
            quantization,
            family,
            components,
        }
    }

    /// The weight files that the index names and the folder lacks.
    pub fn missing_shards(&self) -> &[String] {
        &self.missing_shards
    }

    /// The size of the tensors that are present.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// How many of those tensors have each type, sorted by the type's name.
    pub fn dtypes(&self) -> &[(DType, usize)] {
        &self.dtypes
    }

    /// How many weights have each quantized format, or `None` if the formats cannot be read.
    /// [`Catalog::quantized_weights`](crate::Catalog::quantized_weights) then says why.
    pub fn quantization(&self) -> Option<&[(Quantization, usize)]> {
        self.quantization.as_deref().ok()
    }

    /// The family of an image or video model, such as `SDXL`, if it is one whose names are known.
    pub fn family(&self) -> Option<&str> {
        self.family.map(Family::name)
    }

    /// The components of an image or video model, by the names of their folders in a pipeline.
    pub fn components(&self) -> &[String] {
        &self.components
    }

    /// The adapters that lorafuse has fused into the model, the earliest first.
    pub fn fused_adapters(&self) -> impl Iterator<Item = &FusedAdapter> {
        self.checkpoint.inner.catalog().provenance.record.adapters()
    }

    /// The name of the model that they were fused into, if its name was known then.
    pub fn fused_base(&self) -> Option<&str> {
        self.checkpoint.inner.catalog().provenance.record.base_name()
    }

    pub(super) fn marked_warnings(&self) -> Vec<String> {
        let unreadable = self.quantization.as_ref().err().map(|error| error.marked());
        unreadable.into_iter().chain(self.checkpoint.warnings.marked().to_vec()).collect()
    }
}

fn counted<T: Eq + std::hash::Hash>(items: impl Iterator<Item = T>) -> Vec<(T, usize)> {
    let mut counts = HashMap::new();
    items.for_each(|item| *counts.entry(item).or_insert(0) += 1);
    counts.into_iter().collect()
}

#[derive(Serialize)]
struct Fields<'a> {
    model_type: Option<&'a str>,
    shards: Vec<String>,
    missing_shards: &'a [String],
    tensor_count: usize,
    bytes: u64,
    dtypes: BTreeMap<String, usize>,
    quantization: Option<Vec<Format<'a>>>,
    layers: Option<usize>,
    layout: Layout,
    layout_evidence: Option<&'a str>,
    tied: bool,
    fusions: &'a [Fusion],
    #[serde(skip_serializing_if = "Option::is_none")]
    family: Option<&'a str>,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    components: &'a [String],
}

#[derive(Serialize)]
struct Format<'a> {
    mode: &'a str,
    bits: usize,
    group_size: usize,
    weights: usize,
}

impl<'a> Format<'a> {
    fn of((format, weights): &'a (Quantization, usize)) -> Self {
        let (mode, bits, group_size) = (format.mode(), format.bits(), format.group_size());
        Self { mode, bits, group_size, weights: *weights }
    }
}

impl Serialize for ModelInfo {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let catalog = self.checkpoint.catalog();
        let fields = Fields {
            model_type: catalog.model_type(),
            shards: self.checkpoint.shards(),
            missing_shards: &self.missing_shards,
            tensor_count: catalog.names().count(),
            bytes: self.bytes,
            dtypes: self.dtypes.iter().map(|(dtype, count)| (dtype.to_string(), *count)).collect(),
            quantization: self.quantization().map(|all| all.iter().map(Format::of).collect()),
            layers: catalog.layer_count().ok(),
            layout: catalog.layout(),
            layout_evidence: catalog.layout_evidence(),
            tied: catalog.is_tied(),
            fusions: &catalog.0.provenance.record.fusions,
            family: self.family(),
            components: &self.components,
        };
        fields.serialize(serializer)
    }
}
