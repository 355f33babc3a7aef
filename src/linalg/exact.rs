//! Whole decompositions, in f64. A matrix with a value that is not finite is an error.

use super::matrix::Matrix;
use crate::common::error::Result;
use crate::mlx::algebra::{Decomposition, decompose};

/// `u · diag(values) · vt`. The sign of each pair of vectors is arbitrary.
pub struct Svd {
    /// `[rows, k]`, with orthonormal columns.
    pub u: Matrix,
    /// From the largest down.
    pub values: Vec<f64>,
    /// `[k, cols]`, with orthonormal rows.
    pub vt: Matrix,
}

impl Svd {
    /// The first `rank` triplets, or all if there are fewer.
    pub fn truncated(mut self, rank: usize) -> Result<Self> {
        self.values.truncate(rank);
        let u = self.u.columns(0..self.values.len())?;
        Ok(Self { u, vt: self.vt.top(rank), values: self.values })
    }

    /// The decomposition of the transpose.
    pub fn transposed(self) -> Result<Self> {
        Ok(Self { u: self.vt.transposed()?, vt: self.u.transposed()?, values: self.values })
    }
}

impl Matrix {
    /// The thin `Q [rows, k]` and `R [k, cols]`, where `k` is the shorter side.
    ///
    /// The signs are those of LAPACK's Householder reflections, as in `torch.linalg.qr` on a CPU.
    /// Each value on the diagonal of `R` has the sign opposite to that of the value which it
    /// replaces, unless the column is already zero below it. So the diagonal is not made positive.
    /// `Q` is orthonormal even if the columns depend on each other.
    pub fn qr(&self) -> Result<(Self, Self)> {
        let (rows, cols, least) = (self.rows, self.cols, self.rows.min(self.cols));
        let mut q = decompose(Decomposition::Qr, &self.values, rows, cols)?;
        let r = q.split_off(rows * least);
        Ok((Self { rows, cols: least, values: q }, Self { rows: least, cols, values: r }))
    }

    /// The thin SVD. It takes seconds once the shorter side is near 1,000: see [`Self::leading`].
    pub fn svd(&self) -> Result<Svd> {
        let side = self.cols;
        if self.rows < side {
            return self.transposed()?.svd()?.transposed();
        }
        // MLX has only the full SVD, whose `U` would be square.
        if self.rows > side {
            let (q, r) = self.qr()?;
            let svd = r.svd()?;
            return Ok(Svd { u: q.times(&svd.u)?, ..svd });
        }
        let mut u = decompose(Decomposition::Svd, &self.values, side, side)?;
        let vt = u.split_off(side * side + side);
        let values = u.split_off(side * side);
        let square = |values| Self { rows: side, cols: side, values };
        Ok(Svd { u: square(u), values, vt: square(vt) })
    }

    /// The eigenvalues of a symmetric matrix from the largest down, and their vectors as rows.
    pub fn eigen(&self) -> Result<(Vec<f64>, Self)> {
        let side = self.rows;
        let mut values = decompose(Decomposition::Eigen, &self.values, side, self.cols)?;
        let vectors = values.split_off(side);
        values.reverse();
        Ok((values, Self::from_fn(side, side, |row, col| vectors[col * side + side - 1 - row])?))
    }
}
