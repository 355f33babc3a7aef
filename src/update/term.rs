//! What the executor can compute. It turns a block of rows `W` into
//! `W * (row gains + column gains) + left · right + extra`, and rounds once.

use std::ops::Range;

use super::Usage;
use super::factor::cache::Cache;
use super::factor::dense::{Dense, add_scaled};
use super::factor::pair::Left;
use super::weight::Weight;
use crate::common::error::Result;
use crate::linalg;

/// `scale * left · right`, in the orientation of the stored weight.
pub struct Product {
    pub left: Left,
    pub right: Dense,
    pub scale: f32,
}

impl Product {
    pub fn new((left, right): (Left, Dense), scale: f64) -> Self {
        Self { left, right, scale: scale as f32 }
    }

    /// The product of `[out, rank]` and `[rank, in]`, times the caller's scale.
    pub fn computed([b, a]: [linalg::Matrix<f32>; 2], usage: Usage) -> Result<Self> {
        let sides = if usage.transposed { [a.transposed()?, b.transposed()?] } else { [b, a] };
        let [left, right] =
            sides.map(|linalg::Matrix { rows, cols, values }| Dense { rows, cols, values });
        Ok(Self::new((Left::Held(left), right), usage.strength))
    }
}

/// Adds an update's contribution to one block.
pub type Add = Box<dyn Fn(&mut Block) -> Result<()> + Send + Sync>;

/// Gives the change to a patch, before the caller's scale, in the shape of the patch's values.
pub type Mix = Box<dyn Fn(&Patch) -> Result<Dense> + Send + Sync>;

/// Works out a product from the whole weight.
pub type Derive = Box<dyn FnOnce(&Weight) -> Result<Product>>;

/// One update's part of that sum.
pub enum Term {
    /// The product is added.
    Product(Product),
    /// The product is added, and each row, or else each column, is then rescaled to its magnitude.
    /// The weight moves by `strength` times that change.
    Rescaled { product: Product, magnitudes: Vec<f32>, by_row: bool, strength: f64 },
    /// The same for a sum that a function works out, as in [`Term::PerBlock`]. There may be one magnitude
    /// for each run of neighbouring columns, such as the taps of a channel.
    RescaledSum {
        products: Vec<Product>,
        add: Add,
        magnitudes: Vec<f32>,
        by_row: bool,
        strength: f64,
    },
    /// These are added to the gains of the columns.
    ColumnGains(Vec<f64>),
    /// For each block, the executor multiplies out the products, and then calls the function.
    PerBlock(Vec<Product>, Add),
    /// The weight times the product, value by value, is added.
    Gains(Product),
    /// The change to a value depends on other values of the same output, as in a rotation. The
    /// inputs fall into runs of `reach`, of which the last may be shorter, and runs do not mix.
    Mixed { reach: usize, mix: Mix },
    /// A product is added, which takes a first pass over the weight.
    Derived(Derive),
}

/// A part of the weight, for a [`Term::Mixed`].
pub struct Patch<'a> {
    pub outputs: &'a [usize],
    /// Whole runs.
    pub inputs: Range<usize>,
    /// Those of the inputs whose change is needed.
    pub wanted: Range<usize>,
    /// A row for each of the outputs, however the weight is stored.
    pub values: &'a Dense,
}

impl Term {
    /// A term that the update works out by itself, block by block.
    pub fn per_block(add: impl Fn(&mut Block) -> Result<()> + Send + Sync + 'static) -> Self {
        Self::PerBlock(Vec::new(), Box::new(add))
    }
}

/// What a [`Term::PerBlock`] is given.
pub struct Block<'a> {
    /// The rows of the update that the block covers.
    pub rows: Range<usize>,
    /// The values of each of the term's products in those rows.
    pub products: &'a [&'a [f32]],
    pub cache: &'a Cache,
    pub sums: &'a mut Sums,
}

/// The row gains and the extra values of one block. Each is made when a term first adds to it.
pub struct Sums {
    shape: [usize; 2],
    pub row_gains: Option<Vec<f64>>,
    pub extra: Option<Dense>,
}

impl Sums {
    pub fn new(rows: usize, cols: usize) -> Self {
        Self { shape: [rows, cols], row_gains: None, extra: None }
    }

    /// The gain of each row, which is 1 until a term changes it.
    pub fn row_gains(&mut self) -> &mut [f64] {
        self.row_gains.get_or_insert_with(|| vec![1.0; self.shape[0]])
    }

    /// Adds a multiple of a change that covers the whole block to the extra values.
    pub fn add(&mut self, mut change: Dense, scale: f32) {
        if let Some(extra) = &mut self.extra {
            return add_scaled(&mut extra.values, scale, &change.values);
        }
        if scale != 1.0 {
            change.values.iter_mut().for_each(|value| *value *= scale);
        }
        self.extra = Some(change);
    }

    /// The values to add to the block, which are 0 until a term changes them.
    pub fn extra(&mut self) -> Result<&mut Dense> {
        let [rows, cols] = self.shape;
        let extra = self.extra.take().map_or_else(|| Dense::zeros(rows, cols), Ok)?;
        Ok(self.extra.insert(extra))
    }
}
