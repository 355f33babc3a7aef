//! One part of a model that is split over several machines.

use std::collections::BTreeSet;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use super::stack::Stack;
use super::tying::Ties;
use crate::catalog::Catalog;
use crate::codec::weight_of;
use crate::common::error::{Result, ensure};
use crate::common::names;
use crate::container::Checkpoint;
use crate::family::gguf::is_used_by_every_layer;
use crate::family::layers::is_used_before_layers;
use crate::family::roles;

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
    /// So that the largest stage has as few bytes as it can, counting the tensors outside the layers. This needs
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
    pub fn layers(range: Range<usize>) -> Self {
        Self(Selection::Layers(range, Ownership::Ends))
    }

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
            "{} gives {layers} layers, and the checkpoint has {}; use the whole model, with its own config",
            catalog.config.name(),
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

    pub fn matching(test: impl Fn(&str) -> bool + Send + Sync + 'static) -> Self {
        Self(Selection::Names(Arc::new(test)))
    }

    pub fn ownership(mut self, ownership: Ownership) -> Self {
        if let Selection::Layers(_, own) = &mut self.0 {
            *own = ownership;
        }
        self
    }

    pub fn layer_range(&self) -> Option<Range<usize>> {
        if let Selection::Layers(range, _) = &self.0 { Some(range.clone()) } else { None }
    }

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
        let ties = Ties::of(catalog);
        let is_tied = ties.is_head_tied();
        let pair = ties.embeddings.filter(|pair| is_tied && !catalog.has(&pair.head));
        let tied_embedding = pair.map(|pair| pair.embedding);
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
                None if *ownership == Ownership::Replicated || is_used_by_every_layer(&key) => true,
                None => {
                    let is_for_last = !is_used_before_layers(&key)
                        || self.tied_embedding.as_deref() == Some(&*key);
                    (range.start == 0 && is_used_before_layers(&key))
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
            layer >= stack.count && !roles::is_in_tower(path)
        };
        !self.owns(path)
            && !self.stack.as_ref().zip(names::split_at_layer(path)).is_some_and(is_past_the_end)
    }
}

/// The bytes of each layer, with the other tensors counted in the first layer or the last.
fn layer_bytes(catalog: &Catalog, stack: &Stack) -> Result<Vec<u64>> {
    ensure!(
        stack.count <= catalog.entries.len(),
        InvalidCheckpoint,
        "{} gives {} layers, more than the model has tensors",
        catalog.config.name(),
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
                bytes[0] += size * u64::from(is_used_before_layers(key));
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
