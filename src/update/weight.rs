//! The weight itself, for an update that has to read all of it before it can change any.

use super::factor::dense::Dense;
use super::{Axis, Usage};
use crate::common::error::Result;
use crate::linalg::Matrix;
use crate::mlx::algebra::View;

/// Takes the numbers of some stored rows, and their values.
pub type Visit<'a> = &'a mut dyn FnMut(&[usize], &Dense) -> Result<()>;

pub struct Weight<'a> {
    /// Reads the weight once, and shows each of its rows to the visitor, in any order.
    pub pass: &'a dyn Fn(Visit) -> Result<()>,
    pub usage: Usage<'a>,
}

impl Weight<'_> {
    /// `W · vectors` if they run along the inputs, and `Wᵀ · vectors` if along the outputs. It holds
    /// one block of the weight at a time.
    pub fn times(&self, along: Axis, vectors: &Matrix<f32>) -> Result<Matrix<f32>> {
        let (Usage { rows, cols, .. }, count) = (self.usage, vectors.cols);
        let sums_rows = self.usage.is_by_row(along);
        let mut result = Matrix::zeros(if sums_rows { cols } else { rows }, count)?;
        (self.pass)(&mut |rows, block| {
            let block = View::new(&block.values, block.rows, block.cols);
            if sums_rows {
                let own = Matrix::from_fn(rows.len(), count, |at, k| vectors.at(rows[at], k))?;
                return block.t().add_product(own.view(), &mut result.values);
            }
            let product = Matrix::product(block, vectors.view())?;
            for (at, row) in rows.iter().enumerate() {
                result.values[row * count..][..count].copy_from_slice(product.row(at));
            }
            Ok(())
        })?;
        Ok(result)
    }

    /// All of it, as `[out, in]`.
    pub fn whole(&self) -> Result<Matrix> {
        let [outputs, inputs] = self.usage.shape();
        let [down, across] = if self.usage.transposed { [1, inputs] } else { [inputs, 1] };
        let mut all = Matrix::zeros(outputs, inputs)?;
        (self.pass)(&mut |rows, block| {
            for (at, row) in rows.iter().enumerate() {
                let places = all.values[row * down..].iter_mut().step_by(across);
                places.zip(block.row(at)).for_each(|(place, value)| *place = f64::from(*value));
            }
            Ok(())
        })?;
        Ok(all)
    }
}
