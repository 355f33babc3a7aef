//! What the executor can compute. It turns a block of rows `W` into
//! `W * (row gains + column gains) + left · right + extra`, and rounds once.

use std::ops::Range;

use super::factor::cache::Cache;
use super::factor::dense::Dense;
use super::factor::pair::Left;
use crate::common::error::Result;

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
}

/// Adds an update's contribution to one block.
pub type Add = Box<dyn Fn(&mut Block) -> Result<()> + Send + Sync>;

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

    /// The values to add to the block, which are 0 until a term changes them.
    pub fn extra(&mut self) -> Result<&mut Dense> {
        let [rows, cols] = self.shape;
        let extra = self.extra.take().map_or_else(|| Dense::zeros(rows, cols), Ok)?;
        Ok(self.extra.insert(extra))
    }
}
