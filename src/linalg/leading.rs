//! The largest singular triplets of a large matrix, as exact as those of a whole SVD.
//!
//! This is block Lanczos on `AᵀA`, with full orthogonalization and thick restarts. Bases are rows.

use super::exact::Svd;
use super::matrix::Matrix;
use crate::common::error::{Result, bail};

/// Vectors in a block beyond those that are wanted.
const SPARE: usize = 8;
/// Blocks in a basis when it is full, and after a restart.
const FULL: usize = 8;
const KEPT: usize = 2;
/// The most that `|AᵀA v - σ² v|` may be, as a share of the largest `σ²`.
const TOLERANCE: f64 = 1e-12;
const RESTARTS: usize = 200;

impl Matrix {
    /// The first `rank` triplets of the SVD, or all if there are fewer.
    ///
    /// The vectors are off by about `1e-12 σ₁² / (σᵣ² - σᵣ₊₁²)`. Equal input gives equal output.
    pub fn leading(&self, rank: usize) -> Result<Svd> {
        let width = rank.saturating_add(SPARE);
        if self.rows.min(self.cols) / FULL <= width {
            return self.svd()?.truncated(rank);
        }
        let empty = || Self::zeros(0, self.cols);
        // `images` is `basis · AᵀA`.
        let (mut basis, mut images) = (empty()?, empty()?);
        let mut next = Self::noise(width, self.cols, 1)?;
        for _ in 0..RESTARTS {
            while basis.rows < FULL * width {
                let block = next.stirred(basis.rows as u64)?;
                let block = block.orthonormal_to(&basis)?.orthonormal_to(&basis)?;
                next = Self::product(Self::product(self.view(), block.t())?.t(), self.view())?;
                basis.append(&block);
                images.append(&next);
            }
            let (squares, vectors) = Self::product(basis.view(), images.t())?.eigen()?;
            let vectors = vectors.top(KEPT * width);
            (basis, images) = (vectors.times(&basis)?, vectors.times(&images)?);
            next = Self::from_fn(width, self.cols, |row, col| {
                images.at(row, col) - squares[row] * basis.at(row, col)
            })?;
            let residual = |row| next.row(row).iter().map(|it| it * it).sum::<f64>().sqrt();
            if (0..rank).all(|row| residual(row) <= TOLERANCE * squares[0]) {
                let basis = basis.top(rank);
                let svd = Self::product(self.view(), basis.t())?.svd()?;
                return Ok(Svd { vt: svd.vt.times(&basis)?, ..svd });
            }
        }
        bail!(
            Unsupported,
            "the {rank} largest singular values are too close to the next to be found"
        )
    }

    /// The rows with noise just above their rounding. A matrix of low rank soon gives rows that add
    /// nothing to the basis, and without noise those could not be made orthogonal to it.
    fn stirred(&self, seed: u64) -> Result<Self> {
        let noise = Self::noise(self.rows, self.cols, seed)?;
        let largest = |row| self.row(row).iter().fold(1e-100, |most, it| it.abs().max(most));
        let sizes: Vec<f64> = (0..self.rows).map(largest).collect();
        Self::from_fn(self.rows, self.cols, |row, col| {
            self.at(row, col) + 1e-13 * sizes[row] * noise.at(row, col)
        })
    }

    /// Orthonormal rows that span what these add to `basis`. Cancellation may call for a second turn.
    fn orthonormal_to(&self, basis: &Self) -> Result<Self> {
        let mut overlap = Self::product(self.view(), basis.t())?;
        overlap.values.iter_mut().for_each(|value| *value = -*value);
        let mut rest = self.clone();
        overlap.view().add_product(basis.view(), &mut rest.values)?;
        rest.transposed()?.qr()?.0.transposed()
    }

    fn append(&mut self, rows: &Self) {
        self.rows += rows.rows;
        self.values.extend(&rows.values);
    }
}
