//! A pair of low-rank factors.

use std::ops::Range;

use super::cache::Cache;
use super::dense::Dense;
use super::matrix::Matrix;
use crate::common::error::{Result, ensure};
use crate::family::transform::Rows;

/// A left factor of up to this many values is read once. A larger one is read block by block.
const HELD_VALUES: usize = 1 << 19;

/// The product `b · a`.
#[derive(Clone, Debug)]
pub struct Pair {
    /// `[out, rank]`
    pub b: Matrix,
    /// `[rank, in]`
    pub a: Matrix,
    /// The core of a Tucker decomposition, `[rank, rank * taps]`. It turns `a` into `[rank, in *
    /// taps]`, for a convolution.
    pub core: Option<Box<Matrix>>,
    /// Where the outputs lie among those of a fused or reordered matrix. The others get no update.
    pub slice: Option<Rows>,
}

/// The factor of a product that has a row for each stored row of the weight. An embedding's is as
/// long as the vocabulary, so it may be far too large to hold.
pub enum Left {
    Held(Dense),
    InFile(Matrix),
}

impl Left {
    pub fn rows(&self, rows: Range<usize>, cache: &Cache) -> Result<Dense> {
        match self {
            Self::InFile(matrix) => matrix.row_range(rows).read(cache),
            Self::Held(Dense { cols, values, .. }) => {
                let mut part = Dense::zeros(rows.len(), *cols)?;
                part.values.copy_from_slice(&values[rows.start * cols..rows.end * cols]);
                Ok(part)
            }
        }
    }
}

impl Pair {
    pub fn new(b: Matrix, a: Matrix) -> Self {
        Self { b, a, core: None, slice: None }
    }

    /// A pair of factors from a file. It is an error if their ranks disagree.
    pub fn checked(b: Matrix, a: Matrix) -> Result<Self> {
        ensure!(
            b.cols == a.rows,
            InvalidAdapter,
            "{} has rank {} and {} has rank {}; save the adapter again",
            a.key(),
            a.rows,
            b.key(),
            b.cols
        );
        Ok(Self::new(b, a))
    }

    /// The pair whose product is the transpose of this one's. It must have neither `core` nor
    /// `slice`.
    pub fn t(&self) -> Self {
        Self::new(self.a.t(), self.b.t())
    }

    pub fn rank(&self) -> usize {
        self.a.rows
    }

    pub fn shape(&self) -> [usize; 2] {
        let taps = self.core.as_ref().map_or(1, |core| core.cols / self.rank());
        [self.slice.map_or(self.b.rows, |slice| slice.total), self.a.cols * taps]
    }

    /// Whether either factor is all zeros.
    pub fn is_zero(&self) -> bool {
        self.b.is_zero() || self.a.is_zero()
    }

    /// The left and the right factor of the product, or of its transpose.
    pub fn open(&self, transposed: bool, cache: &Cache) -> Result<(Left, Dense)> {
        let (left, right) =
            if transposed { (self.a.t(), self.b.t()) } else { (self.b.clone(), self.a.clone()) };
        if self.is_plain() && left.rows * left.cols > HELD_VALUES {
            return Ok((Left::InFile(left), right.read(cache)?));
        }
        self.read(transposed, cache).map(|(left, right)| (Left::Held(left), right))
    }

    /// The same two factors, both whole in memory.
    pub fn read(&self, transposed: bool, cache: &Cache) -> Result<(Dense, Dense)> {
        if transposed && self.is_plain() {
            return self.t().read(false, cache);
        }
        let (mut b, mut a) = (self.b.read(cache)?, self.a.read(cache)?);
        if let Some(core) = &self.core {
            let (core, across) = (core.read(cache)?, a.transposed()?);
            let (rank, taps) = (a.rows, core.cols / a.rows);
            a = Dense::zeros(rank, a.cols * taps)?;
            for k in 0..rank {
                let layer = Dense { rows: rank, cols: taps, values: core.row(k).into() };
                a.row_mut(k).copy_from_slice(&across.times(&layer)?.values);
            }
        }
        if let Some(rows) = self.slice {
            let mut padded = Dense::zeros(rows.total, b.cols)?;
            for row in 0..b.rows {
                padded.row_mut(rows.position(row)).copy_from_slice(b.row(row));
            }
            b = padded;
        }
        Ok(if transposed { (a.transposed()?, b.transposed()?) } else { (b, a) })
    }

    fn is_plain(&self) -> bool {
        self.core.is_none() && self.slice.is_none()
    }
}
