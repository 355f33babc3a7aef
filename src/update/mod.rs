//! The kinds of update: what an adapter does to one weight, in terms that every dialect shares.
//!
//! Each kind is one file in `kinds/`. The file reads and checks the kind's tensors, and implements
//! [`Update`], which is all that the planner, the executor and `verify` know of it.
//!
//! An update is always in the orientation of a linear layer, `[out, in]`, however the weight is
//! stored. In the formulas, `W` is the weight and `s` is the adapter's scale.

pub mod converted;
pub mod cut;
pub mod factor;
pub mod kinds;
pub mod module;
pub mod reference;
pub mod target;
pub mod term;
pub mod weight;

use std::fmt::Debug;
use std::panic::RefUnwindSafe;
use std::sync::Arc;

use crate::codec::Storage;
use crate::common::error::Result;
use factor::cache::Cache;
use factor::matrix::Matrix;
use factor::pair::Pair;
use reference::{Blocks, Leeway, Reference};
use term::Term;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Axis {
    Out,
    In,
}

/// How an update is applied to one stored weight.
#[derive(Clone, Copy)]
pub struct Usage<'a> {
    /// Whether the weight is stored `[in, out]`.
    pub transposed: bool,
    /// The adapter's own scale.
    pub scale: f64,
    /// The caller's scale, which multiplies the whole change.
    pub strength: f64,
    /// How many stored rows the update covers.
    pub rows: usize,
    /// The length of a stored row.
    pub cols: usize,
    pub cache: &'a Cache,
}

impl Usage<'_> {
    /// Whether this axis of the update counts the stored rows, as opposed to the columns.
    pub fn is_by_row(self, axis: Axis) -> bool {
        (axis == Axis::Out) != self.transposed
    }

    /// The weight's `[out, in]`.
    pub fn shape(self) -> [usize; 2] {
        if self.transposed { [self.cols, self.rows] } else { [self.rows, self.cols] }
    }
}

/// What the planner knows of the weight that an update is placed on.
#[derive(Clone, Copy)]
pub struct Fit {
    /// `[out, in]`
    pub shape: [usize; 2],
    /// The size of a convolution's kernel, and otherwise 1.
    pub taps: usize,
    pub is_quantized: bool,
    /// Whether it is a table whose own module multiplies what it looks up.
    pub is_scaled_table: bool,
}

/// An update of a matrix that the base stores as several weights.
#[derive(Debug)]
pub struct Joined {
    pub update: Arc<dyn Update>,
    /// The key, the storage and the number of rows of each of those weights, in order.
    pub weights: Vec<(Arc<str>, Storage, usize)>,
}

/// A change to one weight. The methods that have a default describe what few kinds do.
pub trait Update: Debug + Send + Sync + RefUnwindSafe {
    /// What messages call it.
    fn name(&self) -> &'static str;

    /// The `[out, in]` that the weight must have, as far as the update fixes them.
    fn shape(&self) -> [Option<usize>; 2];

    /// The rank of its factors, if it has any.
    fn rank(&self) -> Option<usize>;

    /// One of its tensors, whose type is the one that a tool may have computed the update in.
    fn tensor(&self) -> &Matrix;

    /// Whether its values are still those from before training, or `None` if they cannot show that.
    fn is_untrained(&self) -> Option<bool>;

    /// What the executor computes.
    fn term(&self, usage: Usage) -> Result<Term>;

    /// The same change from its formula, in f64, for `verify`. This must share no arithmetic with
    /// [`term`](Self::term). `weight` yields the whole weight, for a kind that needs a first pass.
    /// If the update is [`joined`](Self::joined), it yields the whole of that matrix.
    fn reference<'a>(&'a self, usage: Usage<'a>, weight: Blocks) -> Result<Reference<'a>>;

    /// The reference, and the further error that a right merge may have.
    fn reference_with_leeway<'a>(
        &'a self,
        usage: Usage<'a>,
        weight: Blocks,
    ) -> Result<(Reference<'a>, Leeway)> {
        Ok((self.reference(usage, weight)?, Leeway::default()))
    }

    /// Refuses a weight that agrees with [`shape`](Self::shape), and still cannot take the update.
    fn check_fit(&self, _: Fit) -> Result<()> {
        Ok(())
    }

    /// Its factors and any magnitudes, if it is LoRA or DoRA, which are what can be saved again.
    fn low_rank(&self) -> Option<(&Pair, Option<&Matrix>)> {
        None
    }

    /// Its factors, if it does nothing but add their product.
    fn plain_lora(&self) -> Option<&Pair> {
        self.low_rank().and_then(|(pair, magnitudes)| magnitudes.is_none().then_some(pair))
    }

    /// Whether its term is one product and nothing else, even if its factors have been rearranged.
    fn is_product(&self) -> bool {
        self.plain_lora().is_some()
    }

    /// The numbers of the rows that it replaces, and their new values.
    fn replaced_rows(&self) -> Option<(&[usize], &Matrix)> {
        None
    }

    /// Whether it replaces every value of the weight.
    fn replaces_weight(&self) -> bool {
        false
    }

    /// Whether a [`cut::Cut`] can take some of its rows. That needs a term which neither reads the
    /// weight nor takes its size from it.
    fn can_be_cut(&self) -> bool {
        true
    }

    /// Whether the change to one output depends on the weights of the others.
    fn spans_outputs(&self) -> bool {
        false
    }

    /// The update that this one is some rows of, if it spans the outputs of several weights.
    fn joined(&self) -> Option<&Joined> {
        None
    }

    /// Whether its `in` counts a convolution's channels, and not channels times taps.
    fn is_per_channel(&self) -> bool {
        false
    }

    /// Whether it would also fit a square weight of this size the other way round. `verify` tries
    /// that, to tell whether a wrong merge transposed the update.
    fn fits_transposed(&self, _size: usize) -> bool {
        true
    }

    /// How often another tool's merge may round the weight itself to the type of the factors.
    /// A kind that only adds to the weight never does.
    fn weight_roundings(&self) -> u8 {
        0
    }
}
