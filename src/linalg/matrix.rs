//! A row-major matrix, and its products.

use std::ops::Range;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::common::error::{Result, zeros};
use crate::mlx::algebra::{Real, View};

#[derive(Clone, Debug, PartialEq)]
pub struct Matrix<T = f64> {
    pub rows: usize,
    pub cols: usize,
    pub values: Vec<T>,
}

impl<T: Real> Matrix<T> {
    pub fn zeros(rows: usize, cols: usize) -> Result<Self> {
        Ok(Self { rows, cols, values: zeros(rows.saturating_mul(cols))? })
    }

    pub fn from_fn(rows: usize, cols: usize, value: impl Fn(usize, usize) -> T) -> Result<Self> {
        let mut matrix = Self::zeros(rows, cols)?;
        for (row, values) in matrix.values.chunks_mut(cols.max(1)).enumerate() {
            values.iter_mut().enumerate().for_each(|(col, into)| *into = value(row, col));
        }
        Ok(matrix)
    }

    pub fn product(left: View<T>, right: View<T>) -> Result<Self> {
        let mut product = Self::zeros(left.rows, right.cols)?;
        left.add_product(right, &mut product.values)?;
        Ok(product)
    }

    pub fn times(&self, right: &Self) -> Result<Self> {
        Self::product(self.view(), right.view())
    }

    pub fn view(&self) -> View<'_, T> {
        View::new(&self.values, self.rows, self.cols)
    }

    /// A view of the transpose.
    pub fn t(&self) -> View<'_, T> {
        self.view().t()
    }

    pub fn transposed(&self) -> Result<Self> {
        Self::from_fn(self.cols, self.rows, |row, col| self.at(col, row))
    }

    pub fn at(&self, row: usize, col: usize) -> T {
        self.values[row * self.cols + col]
    }

    pub fn row(&self, row: usize) -> &[T] {
        &self.values[row * self.cols..][..self.cols]
    }

    pub fn columns(&self, cols: Range<usize>) -> Result<Self> {
        Self::from_fn(self.rows, cols.len(), |row, col| self.at(row, cols.start + col))
    }

    /// The first rows, or all if there are fewer.
    pub fn top(mut self, rows: usize) -> Self {
        self.rows = self.rows.min(rows);
        self.values.truncate(self.rows * self.cols);
        self
    }
}

impl Matrix {
    pub fn from_f32(rows: usize, cols: usize, values: &[f32]) -> Result<Self> {
        Self::from_fn(rows, cols, |row, col| values[row * cols + col].into())
    }

    pub fn to_f32(&self) -> Result<Matrix<f32>> {
        Matrix::from_fn(self.rows, self.cols, |row, col| self.at(row, col) as f32)
    }

    /// Values spread evenly from -1 to 1, which depend on their place and the seed alone.
    pub fn noise(rows: usize, cols: usize, seed: u64) -> Result<Self> {
        let draw = |at: usize| xxh3_64_with_seed(&(at as u64).to_le_bytes(), seed) as i32;
        Self::from_fn(rows, cols, |row, col| {
            f64::from(draw(row * cols + col)) / -f64::from(i32::MIN)
        })
    }
}
