//! DoRA on top of any update that only adds: `m V / |V|` with `V = W + s U`. There is one norm for
//! each output, or one for each input channel, which takes in all of a convolution's taps.

use std::sync::Arc;

use crate::common::error::{Result, bail};
use crate::update::factor::dense::add_scaled;
use crate::update::factor::matrix::Matrix;
use crate::update::reference::{self, Blocks, Reference, combine};
use crate::update::term::{Add, Term};
use crate::update::{Axis, Update, Usage};

#[derive(Debug)]
pub struct Decomposed {
    /// It must not depend on the weight.
    pub update: Arc<dyn Update>,
    pub magnitudes: Matrix,
    pub axis: Axis,
}

impl Update for Decomposed {
    fn name(&self) -> &'static str {
        if self.axis == Axis::In { "DoRA along the inputs" } else { "DoRA on LoHa or LoKr" }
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
        let term = self.update.term(Usage { strength: 1.0, ..usage })?;
        let (products, add): (_, Add) = if let Term::PerBlock(products, add) = term {
            (products, add)
        } else if let Term::Product(product) = term {
            let add: Add = Box::new(|block| {
                add_scaled(&mut block.sums.extra()?.values, 1.0, block.products[0]);
                Ok(())
            });
            (vec![product], add)
        } else {
            bail!(Unsupported, "{} cannot be rescaled to magnitudes", self.update.name());
        };
        Ok(Term::RescaledSum {
            products,
            add,
            magnitudes: self.magnitudes.read(usage.cache)?.values,
            by_row: usage.is_by_row(self.axis),
            strength: usage.strength,
        })
    }

    fn reference<'a>(&'a self, usage: Usage<'a>, weight: Blocks) -> Result<Reference<'a>> {
        let change = self.update.reference(usage, &mut std::iter::empty())?;
        let adapted = move |rows, old: &[f64]| Ok(combine(change(rows, old)?, old, |a, b| a + b));
        let magnitudes = reference::read(&self.magnitudes, usage)?;
        let (by_row, taps) = (usage.is_by_row(self.axis), usage.cols / magnitudes.len());
        let square = |values: &[f64]| values.iter().map(|value| value * value).sum::<f64>();
        let mut squares = vec![0.0; magnitudes.len()];
        if !by_row {
            for block in weight {
                let (rows, old) = block?;
                let new: Vec<f64> = adapted(rows, &old)?;
                for (at, run) in new.chunks(taps).enumerate() {
                    squares[at % magnitudes.len()] += square(run);
                }
            }
        }
        Ok(Box::new(move |rows, old| {
            let mut new = adapted(rows.clone(), old)?;
            for (at, run) in new.chunks_mut(if by_row { usage.cols } else { taps }).enumerate() {
                let ratio = match (by_row, at % magnitudes.len()) {
                    (true, _) => magnitudes[rows.start + at] / square(run).sqrt(),
                    (false, channel) => magnitudes[channel] / squares[channel].sqrt(),
                };
                run.iter_mut().for_each(|value| *value *= ratio);
            }
            Ok(combine(new, old, |new, old| new - old))
        }))
    }

    fn fits_transposed(&self, size: usize) -> bool {
        self.magnitudes.cols == size && self.update.fits_transposed(size)
    }

    fn spans_outputs(&self) -> bool {
        self.axis == Axis::In
    }

    fn weight_roundings(&self) -> u8 {
        3
    }
}
