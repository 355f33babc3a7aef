//! The inverse of a matrix that needs no pivoting. Rotations take one for each of thousands of small
//! blocks, where a call to LAPACK through MLX would cost far more than the arithmetic.

use std::ops::Range;

use super::matrix::Matrix;
use crate::common::error::Result;

/// Up to this size, elimination is faster than products of blocks.
const SMALL: usize = 24;

impl Matrix {
    pub fn add_to_diagonal(&mut self, value: f64) {
        self.values.iter_mut().step_by(self.cols + 1).for_each(|own| *own += value);
    }

    /// The inverse of a square matrix whose symmetric part is positive definite, such as the
    /// identity plus a skew-symmetric matrix.
    pub fn inverse(&self) -> Result<Self> {
        let (size, half) = (self.rows, self.rows / 2);
        if size <= SMALL {
            return Ok(self.clone().eliminated());
        }
        let part = |rows: Range<usize>, cols: Range<usize>| {
            Self::from_fn(rows.len(), cols.len(), |i, j| self.at(rows.start + i, cols.start + j))
        };
        let mut first = part(0..half, 0..half)?.inverse()?;
        let (mut right, below) =
            (first.times(&part(0..half, half..size)?)?, part(half..size, 0..half)?);
        right.values.iter_mut().for_each(|value| *value = -*value);
        let mut complement = part(half..size, half..size)?;
        below.view().add_product(right.view(), &mut complement.values)?;

        let last = complement.inverse()?;
        let mut lower = last.times(&below.times(&first)?)?;
        lower.values.iter_mut().for_each(|value| *value = -*value);
        right.view().add_product(lower.view(), &mut first.values)?;
        let parts = [[first, right.times(&last)?], [lower, last]];
        let place = |at: usize| if at < half { (0, at) } else { (1, at - half) };
        Self::from_fn(size, size, |row, col| {
            let ((down, row), (across, col)) = (place(row), place(col));
            parts[down][across].at(row, col)
        })
    }

    /// Gauss-Jordan elimination in place.
    fn eliminated(mut self) -> Self {
        let size = self.rows;
        for k in 0..size {
            let pivot = std::mem::replace(&mut self.values[k * size + k], 1.0);
            let (above, rest) = self.values.split_at_mut(k * size);
            let (own, below) = rest.split_at_mut(size);
            own.iter_mut().for_each(|value| *value /= pivot);
            for row in above.chunks_mut(size).chain(below.chunks_mut(size)) {
                let factor = std::mem::take(&mut row[k]);
                row.iter_mut().zip(&*own).for_each(|(value, own)| *value -= factor * own);
            }
        }
        self
    }
}
