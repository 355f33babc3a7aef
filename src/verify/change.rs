//! What an edit adds to a weight, from the formula of each update, in f64.

use std::sync::Arc;

use super::weight::{Weight, pieces};
use crate::DType;
use crate::adapter::matrix::{Dense, Matrix, Recent};
use crate::adapter::update::{Axis, Pair, Side, Update};
use crate::error::Result;
use crate::plan::step::Edit;

/// A matrix that gives one row at a time.
enum Factor {
    Whole(Dense),
    /// The left factor, and the rows of the right one.
    Product(Dense, Vec<Vec<f64>>),
}

impl Factor {
    fn product(pair: &Pair, transposed: bool, recent: &Recent) -> Result<Self> {
        let (left, right) = pair.read(transposed, recent)?;
        Ok(Self::Product(left, right.values.chunks(right.cols).map(widen).collect()))
    }

    fn side(side: &Side, transposed: bool, recent: &Recent) -> Result<Self> {
        match side {
            Side::Whole(matrix) => oriented(matrix, transposed).read(recent).map(Self::Whole),
            Side::Factored(pair) => Self::product(pair, transposed, recent),
        }
    }

    fn height(&self) -> usize {
        let (Self::Whole(left) | Self::Product(left, _)) = self;
        left.rows
    }

    fn row(&self, row: usize) -> Vec<f64> {
        let (left, right) = match self {
            Self::Whole(matrix) => return widen(matrix.row(row)),
            Self::Product(left, right) => (widen(left.row(row)), right),
        };
        let mut sums = vec![0.0; right[0].len()];
        // Four ranks to a pass, since loading and storing the sums is most of the cost.
        let ((fours, rest), (lines, other_lines)) = (left.as_chunks::<4>(), right.as_chunks());
        for (k, [a, b, c, d]) in fours.iter().zip(lines) {
            for ((((sum, a), b), c), d) in sums.iter_mut().zip(a).zip(b).zip(c).zip(d) {
                *sum += k[0] * a + k[1] * b + k[2] * c + k[3] * d;
            }
        }
        for (k, line) in rest.iter().zip(other_lines) {
            sums.iter_mut().zip(line).for_each(|(sum, value)| *sum += k * value);
        }
        sums
    }
}

enum Formula {
    LowRank(Factor),
    /// With the magnitude of each row.
    RowDora(Factor, Vec<f64>),
    /// With each column's magnitude over its norm.
    ColumnDora(Factor, Vec<f64>),
    Hadamard(Factor, Factor),
    Kronecker(Factor, Factor, usize),
    RowGain(Vec<f64>),
    ColumnGain(Vec<f64>),
    Add(Matrix),
    Replace(Matrix),
    Rows(Arc<[usize]>, Matrix),
}

/// An edit with its factors in memory.
pub struct Change<'a> {
    edit: &'a Edit,
    formula: Formula,
    recent: &'a Recent,
}

impl<'a> Change<'a> {
    pub fn new(edit: &'a Edit, source: &Weight, cols: usize, recent: &'a Recent) -> Result<Self> {
        let transposed = edit.transposed;
        let product = |pair| Factor::product(pair, transposed, recent);
        let side = |side| Factor::side(side, transposed, recent);
        let vector = |values: &Matrix| values.read(recent).map(|dense| widen(&dense.values));
        let row_axis = if transposed { Axis::In } else { Axis::Out };
        let formula = match &edit.update {
            Update::LowRank(pair) => Formula::LowRank(product(pair)?),
            Update::Dora { pair, magnitudes, axis } if *axis == row_axis => {
                Formula::RowDora(product(pair)?, vector(magnitudes)?)
            }
            Update::Dora { pair, magnitudes, .. } => {
                let product = product(pair)?;
                let norms = column_norms(edit, &product, source, cols)?;
                let ratios = vector(magnitudes)?.into_iter().zip(norms).map(|(m, norm)| m / norm);
                Formula::ColumnDora(product, ratios.collect())
            }
            Update::Hadamard(one, two) => Formula::Hadamard(product(one)?, product(two)?),
            Update::Kronecker(outer, inner, taps) => {
                Formula::Kronecker(side(outer)?, side(inner)?, *taps)
            }
            Update::Gain { values, axis } if *axis == row_axis => Formula::RowGain(vector(values)?),
            Update::Gain { values, .. } => Formula::ColumnGain(vector(values)?),
            Update::Add(values) => Formula::Add(oriented(values, transposed)),
            Update::Replace(values) => Formula::Replace(oriented(values, transposed)),
            Update::Rows { indices, values } => Formula::Rows(indices.clone(), values.clone()),
        };
        Ok(Self { edit, formula, recent })
    }

    /// The change to a row of the weight, given the source's values there.
    pub fn row(&self, row: usize, old: &[f64]) -> Result<Vec<f64>> {
        let (row, scale) = (row - self.edit.rows.start, self.edit.scale);
        let read = |values: &Matrix, row: usize| {
            values.row_range(row..row + 1).read(self.recent).map(|dense| widen(&dense.values))
        };
        let less_old = |new: Vec<f64>| new.iter().zip(old).map(|(new, old)| new - old).collect();
        let adapted = |product: &Factor| plus(old, scale, &product.row(row));
        let (mut change, factor): (Vec<f64>, _) = match &self.formula {
            Formula::LowRank(product) => (product.row(row), scale),
            Formula::RowDora(product, magnitudes) => {
                let adapted = adapted(product);
                let ratio = magnitudes[row] / adapted.iter().map(|v| v * v).sum::<f64>().sqrt();
                (less_old(adapted.iter().map(|value| value * ratio).collect()), 1.0)
            }
            Formula::ColumnDora(product, ratios) => {
                (less_old(times(&adapted(product), ratios)), 1.0)
            }
            Formula::Hadamard(one, two) => (times(&one.row(row), &two.row(row)), scale),
            Formula::Kronecker(outer, inner, taps) => {
                let (outer, inner) =
                    (outer.row(row / inner.height()), inner.row(row % inner.height()));
                let value = |col: usize| {
                    let (channel, tap) = (col / taps, col % taps);
                    outer[channel / inner.len() * taps + tap] * inner[channel % inner.len()]
                };
                ((0..old.len()).map(value).collect(), scale)
            }
            Formula::RowGain(gains) => (old.to_vec(), gains[row] - 1.0),
            Formula::ColumnGain(gains) => {
                let channels = old.chunks(old.len() / gains.len()).zip(gains);
                let gained = channels.flat_map(|(taps, gain)| taps.iter().map(move |v| v * gain));
                (less_old(gained.collect()), 1.0)
            }
            Formula::Add(values) => (read(values, row)?, scale),
            Formula::Replace(values) => (less_old(read(values, row)?), 1.0),
            Formula::Rows(indices, values) => match indices.iter().position(|at| *at == row) {
                Some(at) => (less_old(read(values, at)?), 1.0),
                None => (vec![0.0; old.len()], 1.0),
            },
        };
        change.iter_mut().for_each(|value| *value *= factor * self.edit.strength);
        Ok(change)
    }
}

/// The type of an update's factors, in which a tool may have multiplied them.
pub fn factor_type(update: &Update) -> DType {
    match update {
        Update::LowRank(pair)
        | Update::Dora { pair, .. }
        | Update::Hadamard(pair, _)
        | Update::Kronecker(Side::Factored(pair), ..) => pair.a.tensor.dtype,
        Update::Kronecker(Side::Whole(values), ..)
        | Update::Gain { values, .. }
        | Update::Add(values)
        | Update::Replace(values)
        | Update::Rows { values, .. } => values.tensor.dtype,
    }
}

fn column_norms(edit: &Edit, product: &Factor, source: &Weight, cols: usize) -> Result<Vec<f64>> {
    let mut sums = vec![0.0; cols];
    for block in pieces(edit.rows.clone(), source.block_size() / cols) {
        for (row, old) in block.clone().zip(source.rows(block, cols)?.chunks(cols)) {
            let adapted = plus(old, edit.scale, &product.row(row - edit.rows.start));
            sums.iter_mut().zip(adapted).for_each(|(sum, value)| *sum += value * value);
        }
    }
    Ok(sums.into_iter().map(f64::sqrt).collect())
}

fn oriented(matrix: &Matrix, transposed: bool) -> Matrix {
    if transposed { matrix.t() } else { matrix.clone() }
}

fn widen(values: &[f32]) -> Vec<f64> {
    values.iter().copied().map(f64::from).collect()
}

fn plus(one: &[f64], scale: f64, other: &[f64]) -> Vec<f64> {
    one.iter().zip(other).map(|(one, other)| one + scale * other).collect()
}

fn times(one: &[f64], other: &[f64]) -> Vec<f64> {
    one.iter().zip(other).map(|(one, other)| one * other).collect()
}
