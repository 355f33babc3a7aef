//! A truncated SVD of a matrix that is read in blocks of rows, by randomized subspace iteration.
//!
//! The first pass adds the rows into a few, with random weights. Each later pass multiplies a block
//! by the basis, and the result by the same block again, which is a whole power iteration for one
//! reading. The passes end when one of them gains next to nothing.

use std::ops::Range;

use super::low_rank::{Basis, LowRank, ROUNDING, Rank, Spectrum, gram};
use super::matrix::Matrix;
use crate::common::error::Result;
use crate::mlx::algebra::View;

/// The rows in a block: a multiple of the kernel's six.
const HEIGHT: usize = 96;
/// A matrix with a side this short is decomposed whole.
const SHORT_SIDE: usize = 256;
/// The basis has at least this many vectors beyond the rank, and a multiple of it in all.
const SPARE: usize = 8;
/// The rank that is tried first for a share of the energy.
const FIRST_RANK: usize = 32;
/// A pass is the last if its second half gains less than this share of the energy that is still
/// missing. On power laws, noise and spikes in noise, the error is then within 1% of the least.
const LAST_GAIN: f64 = 0.003;
/// The share of all energy that sums in f32 cannot tell from nothing.
const PRECISION: f64 = 1e-6;
/// Passes at one width, which spectra that converge at all do not come near.
const MOST_PASSES: usize = 16;

/// A matrix that can be read many times over.
pub trait Rows {
    fn shape(&self) -> [usize; 2];

    /// The values of each row must be next to each other, and the same each time.
    fn block(&mut self, rows: Range<usize>) -> Result<View<'_, f32>>;
}

impl LowRank {
    /// An approximation whose error is within about 1% of the best's. It is the best if one side is
    /// short or the rank is high, and the matrix is then held in memory.
    pub fn of_rows(matrix: &mut dyn Rows, wanted: Rank) -> Result<Self> {
        let [rows, cols] = matrix.shape();
        let is_short = |width: usize| rows.min(cols) <= SHORT_SIDE.max(3 * width);
        let first_rank = wanted.among(&[], 0.0).unwrap_or(FIRST_RANK);
        let mut width = (first_rank + SPARE).next_multiple_of(SPARE);
        if is_short(width) {
            return Self::of_whole(&read(matrix)?, wanted);
        }
        let (mut basis, total) = sketch(matrix, width)?;
        let mut passes = 0;
        loop {
            let (images, returns) = multiply(matrix, &widened(basis, width)?)?;
            passes += 1;
            // The matrix is projected on the span of the images, whose basis is `span · imagesᵀ`.
            let products = gram(images.t())?;
            let span = Basis::of(&products, PRECISION)?.combinations;
            let spectrum = Spectrum::of_combinations(&span, returns.view())?;

            let found = wanted.among(&spectrum.squares, total * (1.0 - PRECISION));
            let found = found.or((total == 0.0).then_some(1)).filter(|it| it + SPARE <= width);
            let rank = found.unwrap_or(width - SPARE);
            let kept = spectrum.energy(rank).min(total);
            let gain = kept - Spectrum::of(&products, ROUNDING)?.energy(rank);
            let is_settled =
                gain <= LAST_GAIN * (total - kept) + PRECISION * total || passes == MOST_PASSES;
            if is_settled && found.is_some() {
                tracing::trace!(rows, cols, width, passes, "decomposed");
                let left = spectrum.factor(rank, 0.25, &span, images.t())?;
                let right = spectrum.factor(rank, -0.25, &span, returns.view())?;
                return Ok(Self { left, right, kept, total });
            }
            // A second pass has seen most of what a basis of this width will hold.
            if found.is_none() && (is_settled || passes > 1) {
                (width, passes) = (2 * width, 0);
                if is_short(width) {
                    return Self::of_whole(&read(matrix)?, wanted);
                }
            }
            basis = spectrum.scaled(spectrum.squares.len(), -0.5)?.times(&span)?.times(&returns)?;
        }
    }
}

/// Calls `visit` with the number of each block's first row, and the block.
fn each_block(
    matrix: &mut dyn Rows,
    mut visit: impl FnMut(usize, View<f32>) -> Result<()>,
) -> Result<()> {
    let [rows, _] = matrix.shape();
    (0..rows)
        .step_by(HEIGHT)
        .try_for_each(|first| visit(first, matrix.block(first..rows.min(first + HEIGHT))?))
}

fn each_row(matrix: &mut dyn Rows, mut visit: impl FnMut(usize, &[f32])) -> Result<()> {
    each_block(matrix, |first, block| {
        for row in 0..block.rows {
            visit(first + row, &block.values[row * block.strides[0]..][..block.cols]);
        }
        Ok(())
    })
}

fn read(matrix: &mut dyn Rows) -> Result<Matrix> {
    let [rows, cols] = matrix.shape();
    let mut whole = Matrix::zeros(rows, cols)?;
    each_row(matrix, |row, values| {
        let into = whole.values[row * cols..].iter_mut();
        into.zip(values).for_each(|(into, value)| *into = f64::from(*value));
    })?;
    Ok(whole)
}

/// A first basis for the rows, of up to `width` vectors, and the energy of the matrix.
fn sketch(matrix: &mut dyn Rows, width: usize) -> Result<(Matrix, f64)> {
    let [rows, cols] = matrix.shape();
    let weights = Matrix::noise(1, rows, 0)?.values;
    let (mut sums, mut total) = (Matrix::<f32>::zeros(width, cols)?, 0.0);
    each_row(matrix, |row, values| {
        let weight = (weights[row] + weights[row].signum()) as f32;
        let into = sums.values[row % width * cols..].iter_mut();
        into.zip(values).for_each(|(sum, value)| *sum += weight * value);
        total += energy(values);
    })?;
    Ok((orthonormal(&Matrix::from_f32(width, cols, &sums.values)?)?, total))
}

/// The sum of squares, in lanes so that the compiler vectorises it.
fn energy(values: &[f32]) -> f64 {
    let (groups, rest) = values.as_chunks::<16>();
    let mut lanes = [0.0; 16];
    for group in groups {
        lanes.iter_mut().zip(group).for_each(|(lane, value)| *lane += value * value);
    }
    lanes.into_iter().chain(rest.iter().map(|value| value * value)).map(f64::from).sum()
}

fn orthonormal(rows: &Matrix) -> Result<Matrix> {
    Basis::of(&gram(rows.view())?, ROUNDING)?.combinations.times(rows)
}

/// The basis, filled up with random vectors. Its own stay as they are: they are close to singular
/// vectors, and mixing them would drown the small ones in the rounding of the large.
fn widened(mut basis: Matrix, width: usize) -> Result<Matrix> {
    let mut more = Matrix::noise(width - basis.rows, basis.cols, width as u64)?;
    let mut overlap = Matrix::product(more.view(), basis.t())?;
    overlap.values.iter_mut().for_each(|value| *value = -*value);
    overlap.view().add_product(basis.view(), &mut more.values)?;
    let more = orthonormal(&more)?;
    basis.rows += more.rows;
    basis.values.extend(more.values);
    Ok(basis)
}

/// The images `matrix · basisᵀ`, and `imagesᵀ · matrix`.
fn multiply(matrix: &mut dyn Rows, basis: &Matrix) -> Result<(Matrix, Matrix)> {
    let ([rows, cols], width) = (matrix.shape(), basis.rows);
    let columns = basis.to_f32()?.transposed()?;
    let (mut images, mut returns) = (Matrix::zeros(rows, width)?, Matrix::zeros(width, cols)?);
    each_block(matrix, |first, block| {
        let image = Matrix::product(block, columns.view())?;
        let into = images.values[first * width..].iter_mut();
        into.zip(&image.values).for_each(|(into, value)| *into = f64::from(*value));
        image.t().add_product(block, &mut returns.values)
    })?;
    Ok((images, Matrix::from_f32(width, cols, &returns.values)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Rows for Matrix<f32> {
        fn shape(&self) -> [usize; 2] {
            [self.rows, self.cols]
        }

        fn block(&mut self, rows: Range<usize>) -> Result<View<'_, f32>> {
            Ok(View::new(&self.values[rows.start * self.cols..], rows.len(), self.cols))
        }
    }

    const SIDE: usize = 300;

    /// The rank, the share that is said to be kept, and the share that the result truly misses.
    fn cut(matrix: &Matrix, wanted: Rank) -> (usize, f64, f64) {
        let found = LowRank::of_rows(&mut matrix.to_f32().unwrap(), wanted).unwrap();
        let product = Matrix::product(found.left.t(), found.right.view()).unwrap();
        let errors = matrix.values.iter().zip(product.values).map(|(a, b)| a - f64::from(b));
        let missed: f64 = errors.map(|error| error * error).sum();
        let total: f64 = matrix.values.iter().map(|value| value * value).sum();
        (found.left.rows, found.kept / found.total, missed / total)
    }

    /// Makes a matrix with these singular values, and gives the share of its energy past each rank.
    fn with_spectrum(value: fn(usize) -> f64) -> (Matrix, Vec<f64>) {
        let turn = |rows, seed| Matrix::noise(rows, SIDE, seed).unwrap().qr().unwrap().0;
        let (u, v) = (turn(SIDE + 37, 7), turn(SIDE, 8));
        let values: Vec<_> = (0..SIDE).map(value).collect();
        let scaled = Matrix::from_fn(u.rows, SIDE, |i, k| u.at(i, k) * values[k]).unwrap();
        let tail = |rank: usize| values[rank..].iter().map(|it| it * it).sum::<f64>();
        (scaled.times(&v).unwrap(), (0..SIDE).map(|rank| tail(rank) / tail(0)).collect())
    }

    #[test]
    fn the_error_is_within_a_hundredth_of_the_least_and_is_reported_truly() {
        let spectra: [fn(usize) -> f64; 4] = [
            |k| (k as f64 + 1.0).powf(-0.25),
            |k| 1.0 / (k as f64 + 1.0),
            |k| (SIDE - k) as f64,
            |k| if k < 16 { 2.0 } else { 1.0 },
        ];
        for (matrix, least) in spectra.map(with_spectrum) {
            let (rank, kept, missed) = cut(&matrix, Rank::Fixed(16));
            assert_eq!(rank, 16);
            assert!((missed / least[16]).sqrt() < 1.01, "{missed} against {}", least[16]);
            assert!((kept + missed - 1.0).abs() < 1e-5);
        }
    }

    #[test]
    fn a_low_rank_comes_back_whole_even_if_it_is_steep_or_in_a_few_rows() {
        let steep = with_spectrum(|k| if k < 8 { 0.2_f64.powi(k as i32) } else { 0.0 }).0;
        // These rows all fall into one row of the sketch.
        let mut sparse = Matrix::noise(SIDE, SIDE + 5, 3).unwrap();
        for (row, values) in sparse.values.chunks_mut(SIDE + 5).enumerate() {
            if row % 48 != 0 {
                values.fill(0.0);
            }
        }
        for matrix in [steep, sparse] {
            let (.., missed) = cut(&matrix, Rank::Fixed(8));
            assert!(missed.sqrt() < 1e-5, "{missed}");
        }
        let zeros = LowRank::of_rows(&mut Matrix::zeros(SIDE, SIDE).unwrap(), Rank::Energy(0.5));
        assert_eq!(zeros.unwrap().right.values, [0.0; SIDE]);
    }

    #[test]
    fn a_share_of_the_energy_gets_about_the_least_rank_that_holds_it() {
        let (matrix, least) = with_spectrum(|k| (k as f64 + 1.0).powf(-0.5));
        // These need the first width, twice that, and the whole matrix.
        for share in [0.5, 0.7, 0.95] {
            let (rank, _, missed) = cut(&matrix, Rank::Energy(share));
            let needed = least.iter().position(|tail| *tail <= 1.0 - share).unwrap();
            assert!(missed <= 1.0 - share + 1e-5 && rank <= needed + 1, "{rank} for {needed}");
        }
    }
}
