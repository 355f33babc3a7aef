//! The unit of a plan: how one weight of the result is made.

pub mod guard;
pub mod request;
mod upstream;

use std::ops::Range;
use std::sync::Arc;

use crate::codec::Storage;
use crate::common::names;
use crate::common::part::{Part, Shape};
use crate::family::roles;
use crate::io::header::Stored;
use crate::update::Update;
use crate::update::Usage;
use crate::update::factor::cache::Cache;

#[derive(Clone, Debug)]
pub enum Source {
    /// A weight of the base. Its name differs from the step's if the step unties it.
    Base(Arc<str>),
    /// A whole tensor of an adapter.
    Saved(Arc<Stored>),
}

/// One update of one adapter, placed on a weight.
///
/// Each edit's change is worked out from the step's source alone and multiplied by `strength`, and
/// the changes are added. So their order does not matter, and a strength of zero changes nothing.
#[derive(Clone, Debug)]
pub struct Edit {
    pub update: Arc<dyn Update>,
    /// Whether the weight is stored `[in, out]`.
    pub transposed: bool,
    /// The adapter's own scale.
    pub scale: f64,
    /// The caller's.
    pub strength: f64,
    /// The stored rows that it covers: all, or one expert's.
    pub rows: Range<usize>,
}

impl Edit {
    pub fn usage<'a>(&self, cols: usize, cache: &'a Cache) -> Usage<'a> {
        Usage {
            transposed: self.transposed,
            scale: self.scale,
            strength: self.strength,
            rows: self.rows.len(),
            cols,
            cache,
        }
    }

    /// Some of the step's rows, counted from the first that this edit covers.
    pub fn own_rows(&self, rows: Range<usize>) -> Range<usize> {
        rows.start - self.rows.start..rows.end - self.rows.start
    }
}

/// Decode the source, apply the edits, encode once.
#[derive(Clone, Debug)]
pub struct Step {
    pub name: Arc<str>,
    /// Of the values, as opposed to the packed codes.
    pub shape: Shape,
    /// The values are worked on in rows of this many.
    pub cols: usize,
    pub source: Source,
    pub from: Storage,
    pub to: Storage,
    pub edits: Vec<Edit>,
    /// The base's weights that produce this one's inputs, each with one row for each input. They
    /// are only looked for if the step has anchors, which they help to choose.
    pub upstream: Vec<Step>,
}

impl Step {
    /// A step that only reads a weight of the base.
    pub fn reading(name: Arc<str>, from: Storage, shape: Shape, cols: usize) -> Self {
        let (source, edits, upstream) = (Source::Base(name.clone()), Vec::new(), Vec::new());
        Self { name, shape, cols, source, from, to: from, edits, upstream }
    }

    pub fn rows(&self) -> usize {
        self.shape.iter().product::<usize>().checked_div(self.cols).unwrap_or(0)
    }

    /// The weight as the rows and columns that are worked on.
    pub fn matrix(&self) -> [usize; 2] {
        [self.rows(), self.cols]
    }

    /// The size of the quantization groups, if each may have an anchor. That needs a weight that
    /// keeps or subdivides its grid, and multiplies activations, which an embedding does not.
    pub fn anchor_group(&self) -> Option<usize> {
        let is_embedding = || roles::is_embedding(names::parent(&self.name));
        let (from, to) = (self.from.quantization()?, self.to.quantization()?);
        let keeps_grid = from.mode() == to.mode() && from.bits() <= to.bits();
        self.to.anchor_group().filter(|_| keeps_grid && !is_embedding())
    }

    /// The same step on the transposed weight, if that is how it is stored before and after.
    pub fn as_stored(&self) -> Option<Self> {
        let scaled = self.from.scaled().filter(|_| self.from == self.to && !self.is_copy())?;
        let storage = scaled.untransposed()?;
        let turn = |edit: &Edit| {
            let rows = scaled.stored_rows(&edit.rows)?;
            Some(Edit { transposed: !edit.transposed, rows, ..edit.clone() })
        };
        let (edits, shape) =
            (self.edits.iter().map(turn).collect::<Option<_>>()?, storage.scaled()?.shape());
        let cols = *shape.last()?;
        Some(Self { shape: shape.into(), cols, from: storage, to: storage, edits, ..self.clone() })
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
        self.to.bytes(&self.shape)
    }
}
