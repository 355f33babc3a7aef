//! A matrix in memory.

use crate::common::error::{Result, zeros};

/// Row-major values in memory.
#[derive(Clone, Debug, PartialEq)]
pub struct Dense {
    pub rows: usize,
    pub cols: usize,
    pub values: Vec<f32>,
}

impl Dense {
    pub fn zeros(rows: usize, cols: usize) -> Result<Self> {
        Ok(Self { rows, cols, values: zeros(rows * cols)? })
    }

    pub fn row(&self, row: usize) -> &[f32] {
        &self.values[row * self.cols..][..self.cols]
    }

    pub fn row_mut(&mut self, row: usize) -> &mut [f32] {
        &mut self.values[row * self.cols..][..self.cols]
    }

    pub fn transposed(&self) -> Result<Self> {
        gather(&self.values, self.cols, self.rows, [1, self.cols])
    }

    /// The matrix product, for factors that are small on both sides.
    pub fn times(&self, other: &Self) -> Result<Self> {
        let mut product = Self::zeros(self.rows, other.cols)?;
        for row in 0..self.rows {
            for (k, factor) in self.row(row).iter().enumerate() {
                for (sum, value) in product.row_mut(row).iter_mut().zip(other.row(k)) {
                    *sum += factor * value;
                }
            }
        }
        Ok(product)
    }
}

/// Copies a strided view, in bands of columns so that a transposition stays in the cache.
pub fn gather(source: &[f32], rows: usize, cols: usize, strides: [usize; 2]) -> Result<Dense> {
    const BAND: usize = 16;
    let mut dense = Dense::zeros(rows, cols)?;
    for first in (0..cols).step_by(BAND) {
        for row in 0..rows {
            let band = &mut dense.row_mut(row)[first..cols.min(first + BAND)];
            for (col, value) in (first..).zip(band) {
                *value = source[row * strides[0] + col * strides[1]];
            }
        }
    }
    Ok(dense)
}

/// Adds `scale * values` to the start of `sums`.
pub fn add_scaled(sums: &mut [f32], scale: f32, values: &[f32]) {
    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += scale * value);
}
