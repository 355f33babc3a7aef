//! A block-diagonal matrix that multiplies a weight's inputs, as a rotation does.

use std::ops::Range;

use super::dense::Dense;
use crate::common::error::Result;
use crate::linalg::Matrix;
use crate::mlx::algebra::View;

/// Smaller blocks are joined to about this size, since a product that is narrower is no faster.
const LEAST: usize = 32;

/// The matrix less the identity, so that a small change keeps its precision.
pub struct BlockDiagonal {
    /// The size of each tile but the last.
    pub reach: usize,
    tiles: Vec<Matrix<f32>>,
}

fn columns(matrix: View<f32>, cols: Range<usize>) -> View<f32> {
    View { values: &matrix.values[cols.start..], cols: cols.len(), ..matrix }
}

impl BlockDiagonal {
    /// The identity for this many inputs, with room for blocks of `size`, which must divide them.
    pub fn identity(inputs: usize, size: usize) -> Result<Self> {
        let reach = size * (LEAST / size).max(1);
        let sides = (0..inputs).step_by(reach).map(|first| reach.min(inputs - first));
        Ok(Self { reach, tiles: sides.map(|it| Matrix::zeros(it, it)).collect::<Result<_>>()? })
    }

    /// Sets the block that starts at input `first`, so that `W` becomes `W · block` there.
    pub fn set(&mut self, first: usize, block: &Matrix) {
        let (tile, at) = (&mut self.tiles[first / self.reach], first % self.reach);
        for row in 0..block.rows {
            let places = &mut tile.values[(at + row) * tile.cols + at..];
            for (col, (place, value)) in places.iter_mut().zip(block.row(row)).enumerate() {
                *place = (value - f64::from(row == col)) as f32;
            }
        }
    }

    /// The change to rows of the weight that hold whole tiles from input `first` on. Only that of
    /// the `wanted` inputs is worked out.
    pub fn change(&self, values: &Dense, first: usize, wanted: Range<usize>) -> Result<Dense> {
        let mut change = Dense::zeros(values.rows, values.cols)?;
        let inputs = View::new(&values.values, values.rows, values.cols);
        for at in wanted.start / self.reach..wanted.end.div_ceil(self.reach) {
            let (tile, start) = (&self.tiles[at], at * self.reach);
            let own = wanted.start.saturating_sub(start)..tile.cols.min(wanted.end - start);
            let left = columns(inputs, start - first..start - first + tile.rows);
            let product = Matrix::product(left, columns(tile.view(), own.clone()))?;
            for row in 0..values.rows {
                change.row_mut(row)[start - first + own.start..][..own.len()]
                    .copy_from_slice(product.row(row));
            }
        }
        Ok(change)
    }
}
