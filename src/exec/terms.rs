//! Adds up the terms of a weight's updates into the one form that the back ends compute:
//! `W * (row_gain + col_gain) + left . right + extra`.

use std::ops::Range;

use xxhash_rust::xxh3::Xxh3;

use super::backend::Backend;
use super::worker::Worker;
use super::{anchors, mixing};
use crate::common::dtype::DType;
use crate::common::error::{Result, bail};
use crate::mlx::Tensor;
use crate::mlx::kernel::{Block, Format, Rounding, Terms};
use crate::plan::step::{Edit, Step};
use crate::update::Joined;
use crate::update::factor::dense::{Dense, add_scaled};
use crate::update::factor::pair::Left;
use crate::update::term::{self, Add, Mix, Product, Sums, Term};

/// A product whose right factor is laid out for the back end, so that it can be computed alone.
struct Packed {
    left: Left,
    right: Tensor,
    scale: f32,
}

impl Packed {
    fn new(worker: &Worker, left: Left, right: &Dense, scale: f32) -> Result<Self> {
        let rows: Vec<_> = right.values.chunks(right.cols).collect();
        Ok(Self { left, right: worker.backend.right_factor(&rows, right.cols)?, scale })
    }

    fn all(worker: &Worker, products: Vec<Product>) -> Result<Vec<Self>> {
        products.into_iter().map(|it| Self::new(worker, it.left, &it.right, it.scale)).collect()
    }

    /// The terms that add these rows of the product, and nothing else.
    fn terms(&self, worker: &Worker, rows: Range<usize>) -> Result<Terms> {
        let mut left = self.left.rows(rows, worker.cache)?;
        left.values.iter_mut().for_each(|value| *value *= self.scale);
        Ok(Terms { product: Some((tensor(&left)?, self.right.clone())), ..Terms::default() })
    }

    fn values(&self, worker: &Worker, rows: Range<usize>) -> Result<Tensor> {
        let format = Format::Dense(DType::F32);
        let zeros = Block::read(rows.len(), worker.step.cols, format, |bytes| {
            bytes.fill(0);
            Ok(())
        })?;
        let terms = self.terms(worker, rows)?;
        Ok(worker.backend.fuse(zeros, &terms, format, &Rounding::default())?.data)
    }
}

/// What remains to be done with a term in each block.
enum Pending {
    /// The left factor of a product, and its scale. The right factor is already part of the
    /// combined one in [`Prepared`].
    Left(Left, f32),
    /// A product after which each row is rescaled, with the rows' magnitudes and the strength.
    RescaledRows(Packed, Vec<f32>, f64),
    PerBlock(Vec<Packed>, Add),
    Gains(Packed),
    /// With its reach.
    Mixed(Mix, usize),
    /// What a function adds, after which the rows or the columns are rescaled.
    RescaledSum(Vec<Packed>, Add, Rescaling),
}

enum Rescaling {
    /// The magnitudes of the rows, and the strength.
    Rows(Vec<f32>, f64),
    /// What the sum is multiplied by in each column.
    Columns(Vec<f32>),
}

/// Has a function add its contribution to some rows of an update.
fn add_per_block(
    worker: &Worker,
    products: &[Packed],
    add: &Add,
    rows: Range<usize>,
    sums: &mut Sums,
) -> Result<()> {
    let computed = products.iter().map(|product| product.values(worker, rows.clone()));
    let computed = computed.collect::<Result<Vec<_>>>()?;
    let products: Vec<_> =
        computed.iter().map(|values| bytemuck::cast_slice(values.bytes())).collect();
    add(&mut term::Block { rows, products: &products, cache: worker.cache, sums })
}

/// What such a function adds to those rows, by itself and as the terms that add it.
fn sum_alone(
    worker: &Worker,
    products: &[Packed],
    add: &Add,
    rows: Range<usize>,
) -> Result<(Dense, Terms)> {
    let mut sums = Sums::new(rows.len(), worker.step.cols);
    add_per_block(worker, products, add, rows, &mut sums)?;
    let sum = std::mem::replace(sums.extra()?, Dense::zeros(0, 0)?);
    let terms = Terms { extra: Some(tensor(&sum)?), ..Terms::default() };
    Ok((sum, terms))
}

/// The sum of the squares of each column of an updated matrix that the base stores as several weights.
fn joined_square_sums(worker: &Worker, edit: &Edit, joined: &Joined) -> Result<Vec<f64>> {
    let cols = worker.step.cols;
    let Term::RescaledSum { products, add, .. } =
        joined.update.term(edit.usage(cols, worker.cache))?
    else {
        bail!(Unsupported, "{} cannot span several weights", joined.update.name());
    };
    let products = Packed::all(worker, products)?;
    let (mut sums, mut first) = (vec![0.0; cols], 0);
    for (key, storage, count) in &joined.weights {
        let step = &Step::reading(key.clone(), *storage, [*count, cols].into(), cols);
        step.from.check(cols).map_err(|error| error.within(key))?;
        let terms = |rows: Range<usize>| {
            Ok(sum_alone(worker, &products, &add, first + rows.start..first + rows.end)?.1)
        };
        let own = Worker { step, backend: worker.backend.for_step(step), ..*worker };
        sums.iter_mut()
            .zip(own.column_square_sums(0..*count, terms)?)
            .for_each(|(sum, own)| *sum += own);
        first += count;
    }
    Ok(sums)
}

/// The factors of a run of rows that have the same edits, ready for the run's blocks.
pub struct Prepared<'a> {
    pending: Vec<(&'a Edit, Pending)>,
    /// The right factors of all products that are added, one below the other, and their total rank.
    right: Option<(Tensor, usize)>,
    col_gain: Option<Tensor>,
    rounding: Rounding,
}

/// Rescaling `V` by `c` changes `W` by `(c - 1) W + c (V - W)`. These are the two coefficients,
/// each times the strength.
fn rescaling(magnitude: f32, square_sum: f64, strength: f64) -> (f64, f32) {
    let ratio = f64::from(magnitude) / square_sum.sqrt();
    (strength * (ratio - 1.0), (strength * ratio) as f32)
}

impl<'a> Prepared<'a> {
    pub fn new(worker: &Worker, edits: &[&'a Edit], rows_of_run: Range<usize>) -> Result<Self> {
        let cols = worker.step.cols;
        let (mut pending, mut rights, mut col_gain) = (Vec::new(), Vec::new(), None);
        let mut add_col_gains = |gains: Vec<f64>| {
            let sums = col_gain.get_or_insert_with(|| vec![0.0; cols]);
            sums.iter_mut().zip(gains).for_each(|(sum, gain)| *sum += gain);
        };
        for &edit in edits {
            match edit.update.term(edit.usage(cols, worker.cache))? {
                Term::Product(Product { left, right, scale }) => {
                    rights.push(right);
                    pending.push((edit, Pending::Left(left, scale)));
                }
                Term::Rescaled { product, magnitudes, by_row, strength } => {
                    let Product { left, mut right, scale } = product;
                    let packed = Packed::new(worker, left, &right, scale)?;
                    if by_row {
                        pending.push((edit, Pending::RescaledRows(packed, magnitudes, strength)));
                    } else {
                        // The norms of the columns take a first pass over the weight.
                        let terms = |rows| packed.terms(worker, edit.own_rows(rows));
                        let sums = worker.column_square_sums(edit.rows.clone(), terms)?;
                        let each = magnitudes.into_iter().zip(sums);
                        let (gains, ratios): (_, Vec<_>) = each
                            .map(|(magnitude, sum)| rescaling(magnitude, sum, strength))
                            .unzip();
                        add_col_gains(gains);
                        let values = right.values.iter_mut().zip(ratios.iter().cycle());
                        values.for_each(|(value, ratio)| *value *= ratio);
                        pending.push((edit, Pending::Left(packed.left, scale)));
                    }
                    rights.push(right);
                }
                Term::Derived(derive) => {
                    let Product { left, right, scale } = mixing::derive(worker, edit, derive)?;
                    rights.push(right);
                    pending.push((edit, Pending::Left(left, scale)));
                }
                Term::RescaledSum { products, add, magnitudes, by_row, strength } => {
                    let products = Packed::all(worker, products)?;
                    let rescaled = if by_row {
                        Rescaling::Rows(magnitudes, strength)
                    } else {
                        let terms =
                            |rows| Ok(sum_alone(worker, &products, &add, edit.own_rows(rows))?.1);
                        let squares = match edit.update.joined() {
                            Some(joined) => joined_square_sums(worker, edit, joined)?,
                            None => worker.column_square_sums(edit.rows.clone(), terms)?,
                        };
                        let runs = squares.chunks(cols / magnitudes.len()).zip(magnitudes);
                        let each = runs.flat_map(|(run, magnitude)| {
                            std::iter::repeat_n(
                                rescaling(magnitude, run.iter().sum(), strength),
                                run.len(),
                            )
                        });
                        let (gains, ratios) = each.unzip();
                        add_col_gains(gains);
                        Rescaling::Columns(ratios)
                    };
                    pending.push((edit, Pending::RescaledSum(products, add, rescaled)));
                }
                Term::ColumnGains(gains) => add_col_gains(gains),
                Term::Gains(Product { left, right, scale }) => {
                    pending.push((edit, Pending::Gains(Packed::new(worker, left, &right, scale)?)));
                }
                Term::Mixed { reach, mix } => pending.push((edit, Pending::Mixed(mix, reach))),
                Term::PerBlock(products, add) => {
                    let products = Packed::all(worker, products)?;
                    pending.push((edit, Pending::PerBlock(products, add)));
                }
            }
        }

        // The random rounding is seeded with the factors too, so that fusing a second adapter later
        // does not draw the same random numbers as the first.
        let mut seed = Xxh3::new();
        seed.update(worker.step.name.as_bytes());
        for right in rights.iter().filter(|_| worker.step.to.is_quantized()) {
            seed.update(bytemuck::cast_slice(&right.values));
        }
        let rows: Vec<_> = rights.iter().flat_map(|right| right.values.chunks(cols)).collect();
        let right =
            (!rows.is_empty()).then(|| worker.backend.right_factor(&rows, cols)).transpose()?;
        let anchors = anchors::choose(worker, rows_of_run)?;
        Ok(Self {
            pending,
            right: right.map(|right| (right, rows.len())),
            col_gain: col_gain.map(|gains| narrow(&gains, &[1, cols])).transpose()?,
            rounding: Rounding { seed: seed.digest(), first_row: 0, anchors },
        })
    }

    pub fn rounding(&self, first_row: usize) -> Rounding {
        Rounding { first_row, ..self.rounding.clone() }
    }

    /// The terms for a block that starts at row `first` of the step.
    pub fn terms(&self, worker: &Worker, block: &Block, first: usize) -> Result<Terms> {
        let rows = first..first + block.rows;
        // The kernels rescale the rows of a lone product in one pass. Otherwise the product is
        // computed twice, the first time for the norms.
        if let [(edit, Pending::RescaledRows(product, magnitudes, strength))] = &self.pending[..]
            && matches!((worker.backend, &self.col_gain), (Backend::Kernel(_), None))
            && worker.step.from == worker.step.to
            && !worker.step.to.is_quantized()
        {
            let rows = edit.own_rows(rows);
            let lengths = Tensor::from_f32(&magnitudes[rows.clone()], &[block.rows, 1])?;
            return Ok(Terms {
                magnitudes: Some((lengths, *strength)),
                ..product.terms(worker, rows)?
            });
        }
        let rank = self.right.as_ref().map_or(0, |(_, rank)| *rank);
        let mut lefts = Lefts { all: Dense::zeros(block.rows, rank)?, filled: 0 };
        let mut sums = Sums::new(block.rows, block.cols);
        for (edit, pending) in &self.pending {
            pending.add(worker, edit, block, first, &mut lefts, &mut sums)?;
        }
        if self.col_gain.is_some() {
            // The column gains hold only changes, so the row gains must supply the weight itself.
            sums.row_gains();
        }
        let product =
            self.right.clone().map(|(right, _)| tensor(&lefts.all).map(|left| (left, right)));
        Ok(Terms {
            product: product.transpose()?,
            magnitudes: None,
            row_gain: sums.row_gains.map(|gains| narrow(&gains, &[block.rows, 1])).transpose()?,
            col_gain: self.col_gain.clone(),
            extra: sums.extra.as_ref().map(tensor).transpose()?,
        })
    }
}

impl Pending {
    /// Adds this term's contribution to a block that starts at row `first` of the step.
    fn add(
        &self,
        worker: &Worker,
        edit: &Edit,
        block: &Block,
        first: usize,
        lefts: &mut Lefts,
        sums: &mut Sums,
    ) -> Result<()> {
        let rows = edit.own_rows(first..first + block.rows);
        match self {
            Self::Left(left, scale) => lefts.push(&left.rows(rows, worker.cache)?, |_| *scale),
            Self::RescaledRows(product, magnitudes, strength) => {
                let terms = product.terms(worker, rows.clone())?;
                let squares = worker.backend.square_sums(block, &terms, false)?;
                let each = magnitudes[rows.clone()].iter().zip(squares);
                let (gains, ratios): (Vec<_>, Vec<_>) =
                    each.map(|(magnitude, sum)| rescaling(*magnitude, sum, *strength)).unzip();
                sums.row_gains().iter_mut().zip(gains).for_each(|(sum, gain)| *sum += gain);
                lefts.push(&product.left.rows(rows, worker.cache)?, |row| {
                    product.scale * ratios[row]
                });
            }
            Self::PerBlock(products, add) => add_per_block(worker, products, add, rows, sums)?,
            Self::RescaledSum(products, add, Rescaling::Rows(magnitudes, strength)) => {
                let (sum, terms) = sum_alone(worker, products, add, rows.clone())?;
                let squares = worker.backend.square_sums(block, &terms, false)?;
                for (row, (magnitude, square)) in magnitudes[rows].iter().zip(squares).enumerate() {
                    let (gain, ratio) = rescaling(*magnitude, square, *strength);
                    sums.row_gains()[row] += gain;
                    add_scaled(sums.extra()?.row_mut(row), ratio, sum.row(row));
                }
            }
            Self::RescaledSum(products, add, Rescaling::Columns(ratios)) => {
                let (sum, _) = sum_alone(worker, products, add, rows)?;
                let scaled = sum.values.iter().zip(ratios.iter().cycle());
                sums.extra()?
                    .values
                    .iter_mut()
                    .zip(scaled)
                    .for_each(|(to, (value, ratio))| *to += value * ratio);
            }
            Self::Gains(product) => {
                let mut change = mixing::decode(worker, block.clone(), first)?;
                let gains = product.values(worker, rows)?;
                let gains: &[f32] = bytemuck::cast_slice(gains.bytes());
                change.values.iter_mut().zip(gains).for_each(|(value, gain)| *value *= gain);
                sums.add(change, 1.0);
            }
            Self::Mixed(mix, reach) => {
                let change = mixing::change(worker, edit, block, first, *reach, mix)?;
                sums.add(change, edit.strength as f32);
            }
        }
        Ok(())
    }
}

/// The left factors of one block, side by side.
struct Lefts {
    all: Dense,
    /// How many columns have been filled.
    filled: usize,
}

impl Lefts {
    fn push(&mut self, left: &Dense, scale_of_row: impl Fn(usize) -> f32) {
        for row in 0..left.rows {
            add_scaled(&mut self.all.row_mut(row)[self.filled..], scale_of_row(row), left.row(row));
        }
        self.filled += left.cols;
    }
}

fn tensor(dense: &Dense) -> Result<Tensor> {
    Tensor::from_f32(&dense.values, &[dense.rows, dense.cols])
}

fn narrow(values: &[f64], shape: &[usize]) -> Result<Tensor> {
    Tensor::from_f32(&values.iter().map(|value| *value as f32).collect::<Vec<_>>(), shape)
}
