//! One part of a model that is split over several machines.

use std::collections::BTreeSet;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use super::quantization::weight_of;
use super::stack::Stack;
use super::tying::Ends;
use crate::error::{Result, ensure};
use crate::{Catalog, Checkpoint, names};

/// Who gets the tensors that are in no layer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Ownership {
    /// The first stage gets embeddings, vision towers and projectors, and the last gets the rest,
    /// such as the final norm and the head. If the head is tied and not stored, it gets the
    /// embedding too.
    #[default]
    Ends,
    /// Every stage gets them all, as mlx-lm and exo expect.
    Replicated,
}

/// How layers are shared among stages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Split {
    /// The same number each; the first stages take those left over.
    #[default]
    Even,
    /// So that the largest stage has as few bytes as it can, counting what the ends own. This needs
    /// the header of every shard.
    Bytes,
    /// As mlx-lm does: stage 0 has the last layers, the low stages take those left over, and the
    /// other tensors are [`Ownership::Replicated`].
    MlxLm,
}

#[derive(Clone)]
enum Selection {
    Layers(Range<usize>, Ownership),
    Names(Arc<dyn Fn(&str) -> bool + Send + Sync>),
}

/// A range of layers, and a rule for the tensors outside the layers. Keys keep their layer numbers.
#[derive(Clone)]
pub struct Stage(Selection);

impl Stage {
    /// These layers of the text model.
    pub fn layers(range: Range<usize>) -> Self {
        Self(Selection::Layers(range, Ownership::Ends))
    }

    /// Stage `index` of `count`, from 0.
    pub fn split(catalog: &Catalog, index: usize, count: usize, split: Split) -> Result<Self> {
        let stack = Stack::of(catalog)?;
        let layers = stack.count;
        ensure!(
            index < count,
            InvalidArgument,
            "there is no stage {index} of {count}; stages count from 0"
        );
        ensure!(
            count <= layers,
            InvalidArgument,
            "the model has {layers} layers, too few for {count} stages"
        );
        ensure!(
            !catalog.is_whole || stack.stored >= layers,
            InvalidCheckpoint,
            "config.json gives {layers} layers, and the checkpoint has {}; use the whole model, with its own config",
            stack.stored
        );
        let even = |index: usize| index * (layers / count) + index.min(layers % count);
        Ok(match split {
            Split::Even => Self::layers(even(index)..even(index + 1)),
            Split::MlxLm => Self::layers(layers - even(index + 1)..layers - even(index))
                .ownership(Ownership::Replicated),
            Split::Bytes => {
                let starts = balance(&layer_bytes(catalog, &stack)?, count);
                Self::layers(starts[index]..starts[index + 1])
            }
        })
    }

    /// The tensors whose keys pass a test, for a model such as T5 that has no single stack. Scales
    /// and biases of a quantised weight go with the weight.
    pub fn matching(test: impl Fn(&str) -> bool + Send + Sync + 'static) -> Self {
        Self(Selection::Names(Arc::new(test)))
    }

    /// Sets who gets the tensors outside the layers. It means nothing after [`Stage::matching`].
    #[must_use]
    pub fn ownership(mut self, ownership: Ownership) -> Self {
        if let Selection::Layers(_, own) = &mut self.0 {
            *own = ownership;
        }
        self
    }

    /// The stage's layers, unless it was chosen by name.
    pub fn layer_range(&self) -> Option<Range<usize>> {
        if let Selection::Layers(range, _) = &self.0 { Some(range.clone()) } else { None }
    }

    /// The sorted names of the weight files that the stage reads. For a sharded checkpoint this
    /// needs only the index and the config, so it can be asked before any shard is fetched.
    pub fn shards(&self, checkpoint: &Checkpoint) -> Result<Vec<String>> {
        let catalog = checkpoint.catalog();
        let filter = self.filter(catalog)?;
        let shards = catalog
            .names()
            .filter(|key| filter.owns(key))
            .filter_map(|key| checkpoint.shard_of(key));
        Ok(shards.collect::<BTreeSet<_>>().into_iter().map(String::from).collect())
    }

    pub(super) fn filter<'a>(&'a self, catalog: &'a Catalog) -> Result<Filter<'a>> {
        let stack = self.layer_range().map(|range| {
            let stack = Stack::of(catalog)?;
            let count = stack.count;
            ensure!(
                !range.is_empty() && range.end <= count,
                InvalidArgument,
                "{range:?} is not a range of the model's layers, 0..{count}"
            );
            Ok(stack)
        });
        let tied_embedding = Ends::of(catalog)
            .filter(|ends| catalog.is_tied() && !catalog.has(&ends.head))
            .map(|ends| ends.embedding);
        Ok(Filter { stage: self, catalog, stack: stack.transpose()?, tied_embedding })
    }
}

impl fmt::Debug for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Selection::Layers(range, ownership) => write!(f, "Stage({range:?}, {ownership:?})"),
            Selection::Names(_) => f.write_str("Stage(by name)"),
        }
    }
}

/// A stage applied to one model.
pub(super) struct Filter<'a> {
    stage: &'a Stage,
    catalog: &'a Catalog,
    stack: Option<Stack>,
    /// The embedding, if the last stage needs it as its head.
    pub tied_embedding: Option<String>,
}

impl Filter<'_> {
    pub fn owns(&self, key: &str) -> bool {
        let key = weight_of(self.catalog, key);
        match (&self.stage.0, &self.stack) {
            (Selection::Layers(range, ownership), Some(stack)) => match stack.layer_of(&key) {
                Some(layer) => range.contains(&layer),
                None if *ownership == Ownership::Replicated => true,
                None => {
                    let is_for_last =
                        !is_for_first(&key) || self.tied_embedding.as_ref() == Some(&key);
                    (range.start == 0 && is_for_first(&key))
                        || (range.end == stack.count && is_for_last)
                }
            },
            (Selection::Names(test), _) => test(&key),
            (Selection::Layers(..), None) => false,
        }
    }

    /// Whether a path is in the model, as far as its name shows, but not in this stage.
    pub fn is_elsewhere(&self, path: &str) -> bool {
        let is_past_the_end = |(stack, (_, layer, _)): (&Stack, (_, usize, _))| {
            layer >= stack.count && !names::is_in_tower(path)
        };
        !self.owns(path)
            && !self.stack.as_ref().zip(names::split_at_layer(path)).is_some_and(is_past_the_end)
    }
}

/// Whether a tensor outside the layers is used before them.
fn is_for_first(key: &str) -> bool {
    let starts = [
        "emb",
        "wte",
        "wpe",
        "shared",
        "project_in",
        "per_layer",
        "altup_projections",
        "mlp1",
        "aligner",
        "qformer",
        "query_tokens",
        "language_projection",
        "projector",
        "sam_model",
        "view_sep",
    ];
    let is_input = key
        .split('.')
        .any(|part| part.contains("embed") || starts.iter().any(|start| part.starts_with(start)));
    // LFM2 calls its final norm `embedding_norm`.
    let is_output = names::is_head(names::parent(key))
        || ["embedding_norm", "unembed", "mtp"].iter().any(|word| key.contains(word));
    names::is_in_tower(key)
        || (is_input
            && !is_output
            && names::split_at_layer(key).is_none_or(|(stack, ..)| !stack.ends_with("layers")))
}

/// The bytes of each layer, with what the ends own counted in the first and the last.
fn layer_bytes(catalog: &Catalog, stack: &Stack) -> Result<Vec<u64>> {
    ensure!(
        stack.count <= catalog.entries.len(),
        InvalidCheckpoint,
        "config.json gives {} layers, more than the model has tensors",
        stack.count
    );
    let last = Stage::layers(stack.count - 1..stack.count);
    let last = last.filter(catalog)?;
    let mut bytes = vec![0; stack.count];
    for key in catalog.names() {
        let (dtype, shape) = catalog.describe(key)?;
        let size = dtype.bytes_for(shape).unwrap_or(0) as u64;
        match stack.layer_of(key) {
            Some(layer) => bytes[layer] += size,
            None => {
                bytes[0] += size * u64::from(is_for_first(key));
                bytes[stack.count - 1] += size * u64::from(last.owns(key));
            }
        }
    }
    Ok(bytes)
}

/// The first layer of each of `count` stages, then the end, such that the largest is least.
fn balance(bytes: &[u64], count: usize) -> Vec<usize> {
    // Fills each stage up to `most`, while leaving a layer for every later one.
    let fill = |most: u64| {
        let (mut starts, mut held) = (vec![0], 0);
        for (layer, size) in bytes.iter().enumerate() {
            if layer > 0 && (held + size > most || bytes.len() - layer + starts.len() <= count) {
                starts.push(layer);
                held = 0;
            }
            held += size;
        }
        starts
    };
    let (mut low, mut high) = (bytes.iter().copied().max().unwrap_or(0), bytes.iter().sum());
    while low < high {
        let middle = low.midpoint(high);
        if fill(middle).len() <= count { high = middle } else { low = middle + 1 }
    }
    fill(low).into_iter().chain([bytes.len()]).collect()
}
