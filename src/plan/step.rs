//! The unit of a plan: how one weight of the result is made.

use std::ops::Range;
use std::sync::Arc;

use crate::adapter::update::Update;
use crate::format::header::Stored;
use crate::names;
use crate::storage::{Part, Storage};

#[derive(Clone, Debug)]
pub enum Source {
    /// A weight of the base. Its name differs from the step's if the step unties it.
    Base(String),
    /// A whole tensor of an adapter.
    Saved(Arc<Stored>),
}

/// One update of one adapter, placed on a weight.
///
/// Each edit's change is worked out from the step's source alone and multiplied by `strength`, and
/// the changes are added. So their order does not matter, and a strength of zero changes nothing.
#[derive(Clone, Debug)]
pub struct Edit {
    pub update: Update,
    /// Whether the weight is stored `[in, out]`.
    pub transposed: bool,
    /// The adapter's own scale.
    pub scale: f64,
    /// The caller's.
    pub strength: f64,
    /// The stored rows that it covers: all, or one expert's.
    pub rows: Range<usize>,
}

/// Decode the source, apply the edits, encode once.
#[derive(Clone, Debug)]
pub struct Step {
    pub name: String,
    /// Of the values, as opposed to the packed codes.
    pub shape: Vec<usize>,
    /// The values are worked on in rows of this many.
    pub cols: usize,
    pub source: Source,
    pub from: Storage,
    pub to: Storage,
    pub edits: Vec<Edit>,
    /// The base's weights that scale this one's inputs, a row for each, if rounding can use them.
    pub feeders: Vec<Step>,
}

impl Step {
    pub fn rows(&self) -> usize {
        self.shape.iter().product::<usize>().checked_div(self.cols).unwrap_or(0)
    }

    /// Whether the update is rounded onto the weight's own grid, and its columns meet activations.
    pub fn has_anchors(&self) -> bool {
        matches!(self.to, Storage::Affine { .. })
            && self.from == self.to
            && !names::is_embedding(names::parent(&self.name))
    }

    /// Whether the bytes go through as they are.
    pub fn is_copy(&self) -> bool {
        let needs_checking =
            matches!(&self.source, Source::Saved(tensor) if tensor.dtype.is_real());
        self.edits.is_empty() && self.from == self.to && !needs_checking
    }

    /// Whether the result is the base's own tensor.
    pub fn changes_nothing(&self) -> bool {
        self.is_copy() && matches!(&self.source, Source::Base(name) if *name == self.name)
    }

    /// The base's tensors that the step reads.
    pub fn inputs(&self) -> Vec<Part> {
        match &self.source {
            Source::Base(name) => self.from.parts(name, &self.shape),
            Source::Saved(_) => Vec::new(),
        }
    }

    /// The tensors that it writes.
    pub fn outputs(&self) -> Vec<Part> {
        self.to.parts(&self.name, &self.shape)
    }

    pub fn output_bytes(&self) -> u64 {
        self.outputs().iter().map(Part::bytes).sum()
    }
}
