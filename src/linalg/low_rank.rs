//! The best approximation of a low rank, by way of small Gram matrices in f64.
//!
//! Squaring halves the digits, which still leaves all that f32 factors can hold. In exchange the
//! long sides meet only our own kernel, and LAPACK gets matrices as small as the rank.

use super::matrix::Matrix;
use crate::common::error::{Result, ensure};
use crate::common::limits;
use crate::mlx::algebra::View;

/// An eigenvalue of a Gram matrix is rounding if it is less than this share of the largest.
pub(super) const ROUNDING: f64 = 1e-14;

/// The rank that each update is cut to.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Rank {
    /// This rank at most.
    Fixed(usize),
    /// For each module, the least rank that keeps this share of its update's energy, which is the sum
    /// of the squares of its values.
    Energy(f64),
}

impl Rank {
    pub(crate) fn check(self) -> Result<()> {
        match self {
            Self::Fixed(rank) => {
                let most = limits::RANK;
                ensure!(
                    (1..=most).contains(&rank),
                    InvalidArgument,
                    "the rank is {rank}, and must be from 1 to {most}"
                );
            }
            Self::Energy(share) => {
                ensure!(
                    share > 0.0 && share <= 1.0,
                    InvalidArgument,
                    "the energy is {share}, and must be above 0 and at most 1"
                );
            }
        }
        Ok(())
    }

    /// How many of these squared singular values to keep, or `None` if they all hold too little.
    pub(super) fn among(self, squares: &[f64], total: f64) -> Option<usize> {
        match self {
            Self::Fixed(rank) => Some(rank),
            Self::Energy(share) => {
                let mut sum = 0.0;
                let is_enough = |square: &f64| {
                    sum += square;
                    sum >= share * total
                };
                squares.iter().position(is_enough).map(|last| last + 1)
            }
        }
    }
}

/// The approximation `leftᵀ · right`. Both factors carry the root of each singular value.
pub struct LowRank {
    /// `[rank, rows]`. The rank is at least 1.
    pub left: Matrix<f32>,
    /// `[rank, cols]`
    pub right: Matrix<f32>,
    /// The energy of the approximation, and of what it stands for.
    pub kept: f64,
    pub total: f64,
}

impl LowRank {
    /// The best approximation of `leftᵀ · right`, which is never formed.
    pub fn of_product(left: &Matrix, right: &Matrix, rank: Rank) -> Result<Self> {
        let basis = Basis::of(&gram(left.view())?, ROUNDING)?;
        let spectrum = Spectrum::of_combinations(&basis.coordinates, right.view())?;
        let total = spectrum.energy(usize::MAX);
        let rank = spectrum.rank(rank, left.rows.min(left.cols).min(right.cols));
        Ok(Self {
            left: spectrum.factor(rank, 0.25, &basis.combinations, left.view())?,
            right: spectrum.factor(rank, -0.25, &basis.coordinates, right.view())?,
            kept: spectrum.energy(rank),
            total,
        })
    }

    /// The best approximation of a matrix, whose shorter side should be short.
    pub(super) fn of_whole(matrix: &Matrix, rank: Rank) -> Result<Self> {
        let is_wide = matrix.rows <= matrix.cols;
        let wide = if is_wide { matrix.view() } else { matrix.t() };
        let spectrum = Spectrum::of(&gram(wide)?, ROUNDING)?;
        let rank = spectrum.rank(rank, wide.rows);
        let short = spectrum.scaled(rank, 0.25)?.to_f32()?;
        let long = Matrix::product(spectrum.scaled(rank, -0.25)?.view(), wide)?.to_f32()?;
        let (left, right) = if is_wide { (short, long) } else { (long, short) };
        Ok(Self { left, right, kept: spectrum.energy(rank), total: spectrum.energy(usize::MAX) })
    }
}

/// The inner products of all pairs of rows.
pub(super) fn gram(rows: View<f64>) -> Result<Matrix> {
    Matrix::product(rows, rows.t())
}

/// The eigenvalues of a Gram matrix that are not negligible, and their vectors as rows.
pub(super) struct Spectrum {
    pub squares: Vec<f64>,
    vectors: Matrix,
}

impl Spectrum {
    /// `floor` is a share of the largest eigenvalue.
    pub fn of(gram: &Matrix, floor: f64) -> Result<Self> {
        let (mut squares, vectors) = gram.eigen()?;
        let least = floor * squares.first().map_or(0.0, |largest| largest.max(0.0));
        squares.retain(|square| *square > least);
        Ok(Self { vectors: vectors.top(squares.len()), squares })
    }

    /// That of the rows `combinations · rows`, which are never formed.
    pub fn of_combinations(combinations: &Matrix, rows: View<f64>) -> Result<Self> {
        let half = combinations.times(&gram(rows)?)?;
        Self::of(&Matrix::product(half.view(), combinations.t())?, ROUNDING)
    }

    pub fn energy(&self, rank: usize) -> f64 {
        self.squares.iter().take(rank).sum()
    }

    /// The rank that is wanted, if this is the whole spectrum of a matrix of the rank `most` at most.
    fn rank(&self, wanted: Rank, most: usize) -> usize {
        let found = wanted.among(&self.squares, self.energy(usize::MAX));
        found.unwrap_or(self.squares.len()).min(most).max(1)
    }

    /// The first vectors, each times its eigenvalue to this power, and zeros if there are too few.
    pub fn scaled(&self, rank: usize, power: f64) -> Result<Matrix> {
        let scales: Vec<_> = self.squares.iter().map(|square| square.powf(power)).collect();
        Matrix::from_fn(rank, self.vectors.cols, |row, col| {
            scales.get(row).map_or(0.0, |scale| scale * self.vectors.at(row, col))
        })
    }

    /// Those vectors times `combinations · rows`.
    pub fn factor(
        &self,
        rank: usize,
        power: f64,
        combinations: &Matrix,
        rows: View<f64>,
    ) -> Result<Matrix<f32>> {
        Matrix::product(self.scaled(rank, power)?.times(combinations)?.view(), rows)?.to_f32()
    }
}

/// An orthonormal basis of some rows. It is `combinations · rows`, and the rows are
/// `coordinatesᵀ · basis`.
pub(super) struct Basis {
    pub combinations: Matrix,
    pub coordinates: Matrix,
}

impl Basis {
    /// Rows count alike whatever their length. Directions under the `floor` are left out.
    pub fn of(gram: &Matrix, floor: f64) -> Result<Self> {
        let side = gram.rows;
        let lengths: Vec<_> = (0..side).map(|row| gram.at(row, row).sqrt()).collect();
        let inverse = |row: usize| if lengths[row] == 0.0 { 0.0 } else { 1.0 / lengths[row] };
        let cosines = Matrix::from_fn(side, side, |i, j| gram.at(i, j) * inverse(i) * inverse(j))?;
        let spectrum = Spectrum::of(&cosines, floor)?;
        let rank = spectrum.squares.len();
        let (shrunk, grown) = (spectrum.scaled(rank, -0.5)?, spectrum.scaled(rank, 0.5)?);
        Ok(Self {
            combinations: Matrix::from_fn(rank, side, |i, j| shrunk.at(i, j) * inverse(j))?,
            coordinates: Matrix::from_fn(rank, side, |i, j| grown.at(i, j) * lengths[j])?,
        })
    }
}
