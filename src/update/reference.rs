//! The plain f64 arithmetic in which each kind of update states its formula for `verify`.

use std::ops::Range;

use super::Usage;
use super::factor::matrix::Matrix;
use super::factor::pair::{Left, Pair};
use crate::common::error::Result;
use crate::common::extremes::largest;
use crate::linalg;
use crate::mlx::algebra::View;

/// Gives the change to some rows, before the caller's scale, from the weight's values in them.
/// Rows count from the update's first, and values are in row-major order.
pub type Reference<'a> = Box<dyn Fn(Range<usize>, &[f64]) -> Result<Vec<f64>> + 'a>;

/// All of a weight, as consecutive ranges of rows with their values.
pub type Blocks<'a> = &'a mut dyn Iterator<Item = Result<(Range<usize>, Vec<f64>)>>;

/// The error that a right merge may have, beyond what follows from the size of its change.
#[derive(Default)]
pub struct Leeway {
    /// For each stored row, the size of terms that are rounded and then cancel. It may be empty.
    pub terms: Vec<f64>,
    /// How far any value may be off because a tool decomposes a matrix in f32.
    pub absolute: f64,
}

/// The whole weight, as `[out, in]`.
pub fn whole(usage: Usage, weight: Blocks) -> Result<linalg::Matrix> {
    let mut stored = linalg::Matrix::zeros(usage.rows, usage.cols)?;
    for block in weight {
        let (rows, values) = block?;
        stored.values[rows.start * usage.cols..][..values.len()].copy_from_slice(&values);
    }
    if usage.transposed { stored.transposed() } else { Ok(stored) }
}

/// The reference of a kind that makes each output's new weights from its number and its old ones.
/// If an output is a stored column, the whole weight is held.
pub fn by_output<'a>(
    usage: Usage<'a>,
    weight: Blocks,
    adapt: impl Fn(usize, &[f64]) -> Vec<f64> + 'a,
) -> Result<Reference<'a>> {
    let change = move |output, old: &[f64]| combine(adapt(output, old), old, |new, old| new - old);
    if !usage.transposed {
        return Ok(Box::new(move |rows, old| {
            Ok(rows.zip(old.chunks(usage.cols)).flat_map(|(row, old)| change(row, old)).collect())
        }));
    }
    let mut all = whole(usage, weight)?;
    for (output, values) in all.values.chunks_mut(usage.rows).enumerate() {
        values.copy_from_slice(&change(output, values));
    }
    Ok(Box::new(move |rows, _| Ok(all.columns(rows)?.transposed()?.values)))
}

/// The reference of a kind that adds the product of `[out, rank]` and `[rank, in]`, whose ranks may
/// cancel.
pub fn of_factors<'a>(
    [b, a]: [linalg::Matrix; 2],
    usage: Usage,
) -> Result<(Reference<'a>, Leeway)> {
    let [left, right] = if usage.transposed { [a.transposed()?, b.transposed()?] } else { [b, a] };
    let peaks = Vec::from_iter(right.values.chunks(right.cols).map(largest));
    let size =
        |row: &[f64]| row.iter().zip(&peaks).fold(0.0, |sum, (k, peak)| (k * peak).hypot(sum));
    let terms = left.values.chunks(left.cols).map(size).collect();
    let reference: Reference = Box::new(move |rows, _| {
        let own = View::new(&left.values[rows.start * left.cols..], rows.len(), left.cols);
        Ok(linalg::Matrix::product(own, right.view())?.values)
    });
    Ok((reference, Leeway { terms, absolute: 0.0 }))
}

pub fn dot(one: &[f64], other: &[f64]) -> f64 {
    one.iter().zip(other).map(|(one, other)| one * other).sum()
}

/// The product of a pair of factors, times a scale.
pub struct Product<'a> {
    left: Left,
    /// The rows of the right factor.
    right: Vec<Vec<f64>>,
    /// The mean square of each of those rows.
    mean_squares: Vec<f64>,
    scale: f64,
    usage: Usage<'a>,
}

impl<'a> Product<'a> {
    pub fn new(pair: &Pair, scale: f64, usage: Usage<'a>) -> Result<Self> {
        let (left, right) = pair.open(usage.transposed, usage.cache)?;
        let right: Vec<_> = right.values.chunks(right.cols).map(widen).collect();
        let mean_square =
            |row: &Vec<f64>| row.iter().map(|v| v * v).sum::<f64>() / row.len() as f64;
        Ok(Self {
            left,
            mean_squares: right.iter().map(mean_square).collect(),
            right,
            scale,
            usage,
        })
    }

    pub fn rows(&self, rows: Range<usize>) -> Result<Vec<f64>> {
        let (left, cols) = (self.left.rows(rows, self.usage.cache)?, self.right[0].len());
        let mut values = vec![0.0; left.rows * cols];
        let (lines, other_lines) = self.right.as_chunks();
        for (sums, left) in values.chunks_mut(cols).zip(left.values.chunks(left.cols)) {
            let left: Vec<_> = left.iter().map(|value| f64::from(*value) * self.scale).collect();
            // Four ranks to a pass, since loading and storing the sums is most of the cost.
            let (fours, others) = left.as_chunks::<4>();
            for (k, [a, b, c, d]) in fours.iter().zip(lines) {
                for ((((sum, a), b), c), d) in sums.iter_mut().zip(a).zip(b).zip(c).zip(d) {
                    *sum += k[0] * a + k[1] * b + k[2] * c + k[3] * d;
                }
            }
            for (k, line) in others.iter().zip(other_lines) {
                sums.iter_mut().zip(line).for_each(|(sum, value)| *sum += k * value);
            }
        }
        Ok(values)
    }

    /// For each row, the size that its values would have if their ranks did not cancel: the root of
    /// the sum of the squared terms, averaged over the columns.
    pub fn term_sizes(&self, rows: Range<usize>) -> Result<Vec<f64>> {
        let left = self.left.rows(rows, self.usage.cache)?;
        let size = |row: &[f32]| {
            let terms = row.iter().zip(&self.mean_squares);
            let sum: f64 = terms.map(|(value, mean)| f64::from(*value).powi(2) * mean).sum();
            self.scale.abs() * sum.sqrt()
        };
        Ok(left.values.chunks(left.cols).map(size).collect())
    }
}

pub fn read(matrix: &Matrix, usage: Usage) -> Result<Vec<f64>> {
    matrix.read(usage.cache).map(|dense| widen(&dense.values))
}

/// Replaces each of `values` by a function of it and of its counterpart in `others`.
pub fn combine(mut values: Vec<f64>, others: &[f64], function: fn(f64, f64) -> f64) -> Vec<f64> {
    values.iter_mut().zip(others).for_each(|(value, other)| *value = function(*value, *other));
    values
}

fn widen(values: &[f32]) -> Vec<f64> {
    values.iter().copied().map(f64::from).collect()
}
