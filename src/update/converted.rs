//! Updates for a weight that was converted after training, so that its values have moved or changed.
//!
//! They work on the terms of other updates, so every kind can follow such a conversion.

use std::ops::Range;
use std::sync::Arc;

use super::factor::dense::{Dense, add_scaled};
use super::factor::matrix::Matrix;
use super::factor::pair::Left;
use super::reference::{self, Blocks, Leeway, Reference, combine};
use super::term::{Add, Block, Derive, Mix, Patch, Product, Sums, Term};
use super::weight::{Visit, Weight};
use super::{Axis, Fit, Update, Usage};
use crate::common::error::Result;

/// An update of a weight whose stored rows, or else columns, are in another order.
#[derive(Clone, Debug)]
pub struct Reordered {
    pub update: Arc<dyn Update>,
    /// For each stored row or column, the one that `update` means.
    pub sources: Arc<[usize]>,
    pub by_row: bool,
}

/// The order that undoes this one.
pub fn inverse(sources: &[usize]) -> Vec<usize> {
    let mut inverse = vec![0; sources.len()];
    sources.iter().enumerate().for_each(|(at, source)| inverse[*source] = at);
    inverse
}

/// Puts each row of `values` into an order.
fn reorder<T: Copy>(values: &[T], sources: &[usize]) -> Vec<T> {
    values.chunks(sources.len()).flat_map(|row| sources.iter().map(|at| row[*at])).collect()
}

fn reorder_columns(matrix: &Dense, sources: &[usize]) -> Dense {
    Dense { values: reorder(&matrix.values, sources), ..*matrix }
}

impl Reordered {
    /// Shows the update each patch in the order that it means.
    fn mixed(&self, reach: usize, mix: Mix, usage: Usage) -> Term {
        let sources = self.sources.clone();
        if usage.is_by_row(Axis::Out) == self.by_row {
            let mix = move |patch: &Patch| {
                let outputs = &Vec::from_iter(patch.outputs.iter().map(|at| sources[*at]));
                let (inputs, wanted) = (patch.inputs.clone(), patch.wanted.clone());
                mix(&Patch { outputs, inputs, wanted, values: patch.values })
            };
            return Term::Mixed { reach, mix: Box::new(mix) };
        }
        // The inputs of a run may now lie anywhere.
        let (reach, back) = (sources.len(), inverse(&sources));
        let mix = move |patch: &Patch| {
            let (outputs, values) = (patch.outputs, &reorder_columns(patch.values, &back));
            let change = mix(&Patch { outputs, inputs: 0..reach, wanted: 0..reach, values })?;
            Ok(reorder_columns(&change, &sources))
        };
        Term::Mixed { reach, mix: Box::new(mix) }
    }

    /// The same for the whole weight.
    fn derived(self, derive: Derive) -> Derive {
        Box::new(move |weight| {
            let back = inverse(&self.sources);
            let pass = |visit: Visit| {
                (weight.pass)(&mut |rows, values| match self.by_row {
                    true => visit(&Vec::from_iter(rows.iter().map(|at| self.sources[*at])), values),
                    false => visit(rows, &reorder_columns(values, &back)),
                })
            };
            self.product(derive(&Weight { pass: &pass, usage: weight.usage })?, weight.usage)
        })
    }

    fn product(
        &self,
        Product { left, mut right, scale }: Product,
        usage: Usage,
    ) -> Result<Product> {
        if !self.by_row {
            right.values = reorder(&right.values, &self.sources);
            return Ok(Product { left, right, scale });
        }
        let all = left.rows(0..self.sources.len(), usage.cache)?;
        let values = self.sources.iter().flat_map(|at| all.row(*at)).copied().collect();
        Ok(Product { left: Left::Held(Dense { values, ..all }), right, scale })
    }

    /// Reorders a vector that has a value for each row or for each column, if that is what moves.
    fn vector<T: Copy>(&self, values: Vec<T>, by_row: bool) -> Vec<T> {
        if by_row == self.by_row { reorder(&values, &self.sources) } else { values }
    }

    /// Has the update work out each row of a block by itself, wherever that row comes from.
    fn row_by_row(&self, add: Add, cols: usize) -> Add {
        let (sources, by_row) = (self.sources.clone(), self.by_row);
        Box::new(move |block| {
            for (at, row) in block.rows.clone().enumerate() {
                let (source, mut own) =
                    (if by_row { sources[row] } else { row }, Sums::new(1, cols));
                let products = block.products.iter().map(|values| &values[at * cols..][..cols]);
                let (rows, products) = (source..source + 1, &Vec::from_iter(products));
                add(&mut Block { rows, products, cache: block.cache, sums: &mut own })?;
                if let Some(gains) = own.row_gains {
                    block.sums.row_gains()[at] += gains[0] - 1.0;
                }
                if let Some(Dense { values, .. }) = own.extra {
                    let values = if by_row { values } else { reorder(&values, &sources) };
                    add_scaled(block.sums.extra()?.row_mut(at), 1.0, &values);
                }
            }
            Ok(())
        })
    }
}

impl Update for Reordered {
    fn name(&self) -> &'static str {
        self.update.name()
    }

    fn shape(&self) -> [Option<usize>; 2] {
        self.update.shape()
    }

    fn rank(&self) -> Option<usize> {
        self.update.rank()
    }

    fn tensor(&self) -> &Matrix {
        self.update.tensor()
    }

    fn is_untrained(&self) -> Option<bool> {
        self.update.is_untrained()
    }

    fn term(&self, usage: Usage) -> Result<Term> {
        // Columns are moved afterwards, in what a term's function adds.
        let moved = |products: Vec<Product>| {
            let one = |it| if self.by_row { self.product(it, usage) } else { Ok(it) };
            products.into_iter().map(one).collect::<Result<_>>()
        };
        Ok(match self.update.term(usage)? {
            Term::Product(product) => Term::Product(self.product(product, usage)?),
            Term::Rescaled { product, magnitudes, by_row, strength } => Term::Rescaled {
                product: self.product(product, usage)?,
                magnitudes: self.vector(magnitudes, by_row),
                by_row,
                strength,
            },
            Term::ColumnGains(gains) => Term::ColumnGains(self.vector(gains, false)),
            Term::PerBlock(products, add) => {
                Term::PerBlock(moved(products)?, self.row_by_row(add, usage.cols))
            }
            Term::RescaledSum { products, add, magnitudes, by_row, strength } => {
                Term::RescaledSum {
                    products: moved(products)?,
                    add: self.row_by_row(add, usage.cols),
                    magnitudes: self.vector(magnitudes, by_row),
                    by_row,
                    strength,
                }
            }
            Term::Gains(product) => Term::Gains(self.product(product, usage)?),
            Term::Mixed { reach, mix } => self.mixed(reach, mix, usage),
            Term::Derived(derive) => Term::Derived(self.clone().derived(derive)),
        })
    }

    fn reference<'a>(&'a self, usage: Usage<'a>, weight: Blocks) -> Result<Reference<'a>> {
        Ok(self.reference_with_leeway(usage, weight)?.0)
    }

    fn reference_with_leeway<'a>(
        &'a self,
        usage: Usage<'a>,
        weight: Blocks,
    ) -> Result<(Reference<'a>, Leeway)> {
        let back = if self.by_row { Vec::from_iter(0..usage.cols) } else { inverse(&self.sources) };
        // Each stored row, as the row and the values that the update means.
        let originals = move |rows: Range<usize>, old: &[f64]| {
            let original = |(row, old): (usize, &[f64])| {
                let row = if self.by_row { self.sources[row] } else { row };
                (row..row + 1, back.iter().map(|at| old[*at]).collect::<Vec<_>>())
            };
            Vec::from_iter(rows.zip(old.chunks(usage.cols)).map(original))
        };
        let mut weight = weight.flat_map(|block| match block {
            Ok((rows, old)) => originals(rows, &old).into_iter().map(Ok).collect(),
            Err(error) => vec![Err(error)],
        });
        let (change, leeway) = self.update.reference_with_leeway(usage, &mut weight)?;
        drop(weight);
        let reference: Reference = Box::new(move |rows, old| {
            let mut values = Vec::with_capacity(old.len());
            for (row, old) in originals(rows, old) {
                let new = change(row, &old)?;
                let source = |col: usize| if self.by_row { col } else { self.sources[col] };
                values.extend((0..usage.cols).map(|col| new[source(col)]));
            }
            Ok(values)
        });
        Ok((reference, Leeway { terms: self.vector(leeway.terms, true), ..leeway }))
    }

    fn check_fit(&self, fit: Fit) -> Result<()> {
        self.update.check_fit(fit)
    }

    fn is_product(&self) -> bool {
        self.update.is_product()
    }

    fn replaces_weight(&self) -> bool {
        self.update.replaces_weight()
    }

    fn fits_transposed(&self, size: usize) -> bool {
        self.update.fits_transposed(size)
    }

    fn weight_roundings(&self) -> u8 {
        self.update.weight_roundings()
    }
}

/// A whole vector of an adapter, which takes the weight's place once a function has been applied to
/// each of its values.
#[derive(Debug)]
pub struct Mapped(pub Matrix, pub fn(f64) -> f64);

impl Update for Mapped {
    fn name(&self) -> &'static str {
        "a whole tensor"
    }

    fn shape(&self) -> [Option<usize>; 2] {
        [Some(self.0.rows), Some(self.0.cols)]
    }

    fn rank(&self) -> Option<usize> {
        None
    }

    fn tensor(&self) -> &Matrix {
        &self.0
    }

    fn is_untrained(&self) -> Option<bool> {
        None
    }

    fn term(&self, usage: Usage) -> Result<Term> {
        let (values, function, strength) = (self.0.clone(), self.1, usage.strength);
        Ok(Term::per_block(move |block| {
            let saved = values.row_range(block.rows.clone()).read(block.cache)?.values;
            let new = Vec::from_iter(saved.into_iter().map(|value| function(value.into()) as f32));
            add_scaled(&mut block.sums.extra()?.values, strength as f32, &new);
            block.sums.row_gains().iter_mut().for_each(|gain| *gain -= strength);
            Ok(())
        }))
    }

    fn reference<'a>(&'a self, usage: Usage<'a>, _: Blocks) -> Result<Reference<'a>> {
        Ok(Box::new(move |rows, old| {
            let new = reference::read(&self.0.row_range(rows), usage)?.into_iter().map(self.1);
            Ok(combine(new.collect(), old, |new, old| new - old))
        }))
    }

    fn replaces_weight(&self) -> bool {
        true
    }
}
