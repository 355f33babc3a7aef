//! Every kind of update, brought to the one form that the backends compute:
//! `W * (row_gain + col_gain) + left . right + extra`.

use std::ops::Range;
use std::sync::Arc;

use xxhash_rust::xxh3::Xxh3;

use super::Worker;
use super::backend::Backend;
use crate::DType;
use crate::adapter::matrix::{Dense, Matrix};
use crate::adapter::update::{Axis, Pair, Update};
use crate::error::Result;
use crate::mlx::Tensor;
use crate::mlx::kernel::{Block, Rounding, Terms};
use crate::plan::step::Edit;
use crate::storage::Storage;

/// A product of two factors, the right one laid out for the backend.
pub struct Product {
    left: Dense,
    right: Tensor,
    scale: f32,
}

/// What one edit contributes. Rows count from the edit's first.
enum Term {
    /// Its right factor is in the shared one.
    LowRank {
        left: Dense,
        scale: f32,
    },
    /// Likewise, with each row rescaled to its magnitude.
    RowDora {
        product: Product,
        magnitudes: Vec<f32>,
    },
    RowGain(Vec<f32>),
    Hadamard(Product, Product),
    Kronecker(Dense, Dense, usize),
    Add(Matrix),
    Replace(Matrix),
    Rows(Arc<[usize]>, Dense),
}

/// The factors of a run of rows that have the same edits, read and ready.
pub struct Prepared<'a> {
    terms: Vec<(&'a Edit, Term)>,
    /// The right factors of all low-rank terms, one below the other, and their total rank.
    right: Option<(Tensor, usize)>,
    col_gain: Option<Tensor>,
    rounding: Rounding,
}

impl Product {
    fn new(worker: &Worker, (left, right): (Dense, &Dense), scale: f64) -> Result<Self> {
        let rows: Vec<_> = right.values.chunks(right.cols).collect();
        Ok(Self {
            left,
            right: worker.backend.right_factor(&rows, right.cols)?,
            scale: scale as f32,
        })
    }

    fn read(worker: &Worker, edit: &Edit, pair: &Pair, scale: f64) -> Result<Self> {
        let (left, right) = pair.read(edit.transposed, worker.recent)?;
        Self::new(worker, (left, &right), scale)
    }

    fn terms(&self, rows: Range<usize>) -> Result<Terms> {
        let values: Vec<_> = rows
            .clone()
            .flat_map(|row| self.left.row(row))
            .map(|value| value * self.scale)
            .collect();
        let left = Tensor::from_f32(&values, &[rows.len(), self.left.cols])?;
        Ok(Terms { product: Some((left, self.right.clone())), ..Terms::default() })
    }

    fn values(&self, worker: &Worker, rows: Range<usize>) -> Result<Tensor> {
        let storage = Storage::Dense(DType::F32);
        let zeros = Block::read(rows.len(), worker.step.cols, storage, |bytes| {
            bytes.fill(0);
            Ok(())
        })?;
        Ok(worker.backend.fuse(zeros, &self.terms(rows)?, storage, &Rounding::default())?.data)
    }
}

/// Rescaling `V` by `c` changes `W` by `(c - 1) W + c (V - W)`. These are the two coefficients,
/// each times the strength.
fn dora(magnitude: f32, square_sum: f64, strength: f64) -> (f64, f32) {
    let rescale = f64::from(magnitude) / square_sum.sqrt();
    (strength * (rescale - 1.0), (strength * rescale) as f32)
}

impl<'a> Prepared<'a> {
    pub fn new(worker: &Worker, edits: &[&'a Edit], rows_of_run: Range<usize>) -> Result<Self> {
        let (cols, recent) = (worker.step.cols, worker.recent);
        let (mut terms, mut rights, mut col_gain) = (Vec::new(), Vec::new(), None);
        let mut add_col_gains = |gains: &mut dyn Iterator<Item = f64>| {
            col_gain
                .get_or_insert_with(|| vec![0.0; cols])
                .iter_mut()
                .zip(gains)
                .for_each(|(sum, gain)| *sum += gain);
        };
        for &edit in edits {
            let is_by_row = |axis: Axis| (axis == Axis::Out) != edit.transposed;
            let term = match &edit.update {
                Update::LowRank(pair) => {
                    let (left, right) = pair.read(edit.transposed, recent)?;
                    rights.push(right);
                    Term::LowRank { left, scale: (edit.scale * edit.strength) as f32 }
                }
                Update::Dora { pair, magnitudes, axis } => {
                    let (left, mut right) = pair.read(edit.transposed, recent)?;
                    let (product, magnitudes) = (
                        Product::new(worker, (left, &right), edit.scale)?,
                        magnitudes.read(recent)?.values,
                    );
                    let term = if is_by_row(*axis) {
                        Term::RowDora { product, magnitudes }
                    } else {
                        let sums = column_square_sums(worker, edit.rows.clone(), Some(&product))?;
                        let coefficients: Vec<_> = magnitudes
                            .iter()
                            .zip(sums)
                            .map(|(magnitude, sum)| dora(*magnitude, sum, edit.strength))
                            .collect();
                        add_col_gains(&mut coefficients.iter().map(|(gain, _)| *gain));
                        right
                            .values
                            .iter_mut()
                            .zip(coefficients.iter().cycle())
                            .for_each(|(value, (_, rescale))| *value *= rescale);
                        Term::LowRank { left: product.left, scale: product.scale }
                    };
                    rights.push(right);
                    term
                }
                Update::Gain { values, axis } if is_by_row(*axis) => {
                    Term::RowGain(values.read(recent)?.values)
                }
                Update::Gain { values, .. } => {
                    let gains = values.read(recent)?.values;
                    let taps = cols / gains.len();
                    add_col_gains(
                        &mut (0..cols)
                            .map(|col| edit.strength * (f64::from(gains[col / taps]) - 1.0)),
                    );
                    continue;
                }
                Update::Hadamard(one, two) => Term::Hadamard(
                    Product::read(worker, edit, one, edit.scale * edit.strength)?,
                    Product::read(worker, edit, two, 1.0)?,
                ),
                Update::Kronecker(outer, inner, taps) => Term::Kronecker(
                    outer.read(edit.transposed, recent)?,
                    inner.read(edit.transposed, recent)?,
                    *taps,
                ),
                Update::Add(values) => Term::Add(values.clone()),
                Update::Replace(values) => Term::Replace(values.clone()),
                Update::Rows { indices, values } => {
                    Term::Rows(indices.clone(), values.read(recent)?)
                }
            };
            terms.push((edit, term));
        }

        // The factors are in the seed, so that a second adapter does not repeat the first one's draws.
        let mut seed = Xxh3::new();
        seed.update(worker.step.name.as_bytes());
        for right in rights.iter().filter(|_| worker.step.to.is_quantized()) {
            seed.update(bytemuck::cast_slice(&right.values));
        }
        let rows: Vec<_> = rights.iter().flat_map(|right| right.values.chunks(cols)).collect();
        let right =
            (!rows.is_empty()).then(|| worker.backend.right_factor(&rows, cols)).transpose()?;
        Ok(Self {
            terms,
            right: right.map(|right| (right, rows.len())),
            col_gain: col_gain.map(|gains| narrow(&gains, &[1, cols])).transpose()?,
            rounding: Rounding {
                seed: seed.digest(),
                first_row: 0,
                anchors: super::anchors::choose(worker, rows_of_run)?,
            },
        })
    }

    pub fn rounding(&self, first_row: usize) -> Rounding {
        Rounding { first_row, ..self.rounding.clone() }
    }

    /// The terms for a block that starts at row `first` of the step.
    pub fn terms(&self, worker: &Worker, block: &Block, first: usize) -> Result<Terms> {
        // Otherwise the product is computed twice, first for the norms.
        if let ([(edit, Term::RowDora { product, magnitudes })], Backend::Kernel(_), None) =
            (&self.terms[..], worker.backend, &self.col_gain)
            && block.storage == worker.step.to
            && !block.storage.is_quantized()
        {
            let rows = first - edit.rows.start..first - edit.rows.start + block.rows;
            let lengths = Tensor::from_f32(&magnitudes[rows.clone()], &[block.rows, 1])?;
            return Ok(Terms {
                magnitudes: Some((lengths, edit.strength)),
                ..product.terms(rows)?
            });
        }
        let rank = self.right.as_ref().map_or(0, |(_, rank)| *rank);
        let mut sum = Sum {
            left: Dense::zeros(block.rows, rank)?,
            used: 0,
            gains: None,
            extra: None,
            cols: block.cols,
        };
        for (edit, term) in &self.terms {
            let start = first - edit.rows.start;
            sum.add(worker, block, edit, term, start..start + block.rows)?;
        }
        if self.col_gain.is_some() {
            sum.gains();
        }
        let product = self.right.as_ref().map(|(right, _)| {
            Ok::<_, crate::Error>((
                Tensor::from_f32(&sum.left.values, &[block.rows, rank])?,
                right.clone(),
            ))
        });
        Ok(Terms {
            product: product.transpose()?,
            magnitudes: None,
            row_gain: sum.gains.map(|gains| narrow(&gains, &[block.rows, 1])).transpose()?,
            col_gain: self.col_gain.clone(),
            extra: sum
                .extra
                .map(|extra| Tensor::from_f32(&extra.values, &[block.rows, block.cols]))
                .transpose()?,
        })
    }
}

/// The terms of one block, as they add up.
struct Sum {
    left: Dense,
    /// The columns of `left` that are filled.
    used: usize,
    gains: Option<Vec<f64>>,
    extra: Option<Dense>,
    cols: usize,
}

impl Sum {
    fn gains(&mut self) -> &mut [f64] {
        self.gains.get_or_insert_with(|| vec![1.0; self.left.rows])
    }

    fn extra(&mut self) -> Result<&mut Dense> {
        let extra =
            self.extra.take().map_or_else(|| Dense::zeros(self.left.rows, self.cols), Ok)?;
        Ok(self.extra.insert(extra))
    }

    fn push_left(&mut self, left: &Dense, rows: Range<usize>, scale: impl Fn(usize) -> f32) {
        for (at, row) in rows.enumerate() {
            add_scaled(&mut self.left.row_mut(at)[self.used..], scale(at), left.row(row));
        }
        self.used += left.cols;
    }

    fn add(
        &mut self,
        worker: &Worker,
        block: &Block,
        edit: &Edit,
        term: &Term,
        rows: Range<usize>,
    ) -> Result<()> {
        let (strength, scale) = (edit.strength, (edit.scale * edit.strength) as f32);
        match term {
            Term::LowRank { left, scale } => self.push_left(left, rows, |_| *scale),
            Term::RowDora { product, magnitudes } => {
                let sums =
                    worker.backend.square_sums(block, &product.terms(rows.clone())?, false)?;
                let coefficients: Vec<_> = rows
                    .clone()
                    .zip(sums)
                    .map(|(row, sum)| dora(magnitudes[row], sum, strength))
                    .collect();
                self.gains()
                    .iter_mut()
                    .zip(&coefficients)
                    .for_each(|(sum, (gain, _))| *sum += gain);
                self.push_left(&product.left, rows, |at| product.scale * coefficients[at].1);
            }
            Term::RowGain(gains) => {
                self.gains()
                    .iter_mut()
                    .zip(&gains[rows])
                    .for_each(|(sum, gain)| *sum += strength * (f64::from(*gain) - 1.0));
            }
            Term::Hadamard(one, two) => {
                let (one, two) = (one.values(worker, rows.clone())?, two.values(worker, rows)?);
                let products = one.bytes().chunks_exact(4).zip(two.bytes().chunks_exact(4));
                let read = bytemuck::pod_read_unaligned::<f32>;
                self.extra()?
                    .values
                    .iter_mut()
                    .zip(products)
                    .for_each(|(sum, (one, two))| *sum += read(one) * read(two));
            }
            Term::Kronecker(outer, inner, taps @ 2..) => {
                for (at, row) in rows.enumerate() {
                    let pairs = outer.row(row / inner.rows).chunks(*taps).flat_map(|kernel| {
                        inner.row(row % inner.rows).iter().map(move |factor| (kernel, factor))
                    });
                    for (part, (kernel, factor)) in
                        self.extra()?.row_mut(at).chunks_mut(*taps).zip(pairs)
                    {
                        add_scaled(part, scale * factor, kernel);
                    }
                }
            }
            Term::Kronecker(outer, inner, _) => {
                for (at, row) in rows.enumerate() {
                    for (part, factor) in self
                        .extra()?
                        .row_mut(at)
                        .chunks_mut(inner.cols)
                        .zip(outer.row(row / inner.rows))
                    {
                        add_scaled(part, scale * factor, inner.row(row % inner.rows));
                    }
                }
            }
            Term::Add(values) | Term::Replace(values) => {
                add_scaled(
                    &mut self.extra()?.values,
                    scale,
                    &values.row_range(rows).read(worker.recent)?.values,
                );
                if matches!(term, Term::Replace(_)) {
                    self.gains().iter_mut().for_each(|sum| *sum -= strength);
                }
            }
            Term::Rows(indices, values) => {
                for (source, index) in
                    indices.iter().enumerate().filter(|(_, index)| rows.contains(index))
                {
                    self.gains()[index - rows.start] -= strength;
                    add_scaled(
                        self.extra()?.row_mut(index - rows.start),
                        scale,
                        values.row(source),
                    );
                }
            }
        }
        Ok(())
    }
}

fn add_scaled(sums: &mut [f32], scale: f32, values: &[f32]) {
    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += scale * value);
}

fn narrow(values: &[f64], shape: &[usize]) -> Result<Tensor> {
    Tensor::from_f32(&values.iter().map(|value| *value as f32).collect::<Vec<_>>(), shape)
}

/// A pass of its own over the weight, so that no more than a block of it is ever in memory.
pub fn column_square_sums(
    worker: &Worker,
    all: Range<usize>,
    product: Option<&Product>,
) -> Result<Vec<f64>> {
    let mut sums = vec![0.0; worker.step.cols];
    for rows in super::jobs::blocks(all.clone(), worker.step.cols, worker.backend) {
        let terms = product
            .map(|product| product.terms(rows.start - all.start..rows.end - all.start))
            .transpose()?
            .unwrap_or_default();
        let part = worker.backend.square_sums(&worker.read(rows)?, &terms, true)?;
        sums.iter_mut().zip(part).for_each(|(sum, part)| *sum += part);
    }
    Ok(sums)
}
