//! One pass over some rows of a fused weight, beside the values that they should have.

use std::ops::Range;

use super::change::Change;
use super::tolerance::{ARITHMETIC, Tolerance, greater, largest};
use super::weight::{Weight, pieces};
use crate::adapter::matrix::Recent;
use crate::error::Result;
use crate::plan::step::Edit;

/// Rows that have the same edits: all of a weight's, or one expert's.
#[derive(Clone)]
pub struct Comparison<'a> {
    /// The base's key.
    pub name: String,
    pub source: Weight<'a>,
    /// The base's tensor, if the source is an adapter's replacement for it.
    pub replaced: Option<Weight<'a>>,
    pub fused: Weight<'a>,
    pub is_bystander: bool,
    pub rows: Range<usize>,
    pub cols: usize,
    pub edits: Vec<Edit>,
}

/// The value that is furthest past its bound.
#[derive(Clone, Copy, Default)]
pub struct Worst {
    /// In the flattened weight.
    pub position: usize,
    pub found: f64,
    pub expected: f64,
    excess: f64,
}

/// Sums over the values, with `D` the update and `e` the fused value less the exact one.
#[derive(Default)]
pub struct Tally {
    /// How many are past their bounds.
    pub wrong: usize,
    pub worst: Worst,
    /// Whether any is not the source's.
    pub is_changed: bool,
    /// Of the exact values, squared.
    pub size: f64,
    /// `D²`
    pub update: f64,
    /// `e²`
    pub error: f64,
    /// `e D`
    pub drift: f64,
    /// Of the bounds, squared.
    pub allowed: f64,
    /// The variance that unbiased rounding gives `drift`.
    pub variance: f64,
}

impl Tally {
    /// `None` if the update is no more than the error of f32, as an untrained DoRA's is.
    pub fn retained(&self) -> Option<f64> {
        let is_measurable = self.update > self.size * (ARITHMETIC / 8.0).powi(2);
        Some(1.0 + self.drift / self.update).filter(|share| is_measurable && share.is_finite())
    }

    /// The standard deviation of `retained`.
    pub fn noise(&self) -> f64 {
        self.variance.sqrt() / self.update
    }

    fn add_row(&mut self, first: usize, [old, new, found, bounds, steps]: [&[f64]; 5]) {
        let values = old.iter().zip(new).zip(found).zip(bounds.iter().zip(steps));
        let (mut sums, mut is_changed, mut is_within) = ([0.0; 6], false, true);
        for (((old, new), found), (bound, step)) in values {
            let (update, error) = (new - old, found - new);
            // Rounding at random moves a value off a grid point with a chance of `D / step`. On a new
            // grid the error does not depend on `D`, and the one that is seen stands for it.
            let moved = -greater(-update.abs(), -step / 4.0) * step;
            let seen = -greater(-error * error, -step * step);
            let energy = update * update;
            let variance = energy * greater(moved, seen);
            let terms = [new * new, energy, error * error, error * update, bound * bound, variance];
            sums = std::array::from_fn(|at| sums[at] + terms[at]);
            is_changed |= found != old;
            is_within &= error.abs() < *bound;
        }
        let Self { size, update, error, drift, allowed, variance, .. } = self;
        let totals = [size, update, error, drift, allowed, variance];
        totals.into_iter().zip(sums).for_each(|(total, sum)| *total += sum);
        self.is_changed |= is_changed;
        if !is_within {
            for (at, ((expected, found), bound)) in new.iter().zip(found).zip(bounds).enumerate() {
                self.check(first + at, *found, *expected, *bound);
            }
        }
    }

    fn check(&mut self, position: usize, found: f64, expected: f64, bound: f64) {
        // Masks hold infinities, which are right only if they are carried.
        if found == expected || (found.is_nan() && expected.is_nan()) {
            return;
        }
        let excess = (found - expected).abs() - bound;
        let excess = if excess.is_nan() { f64::INFINITY } else { excess };
        self.wrong += usize::from(excess > 0.0);
        if excess > self.worst.excess {
            self.worst = Worst { position, found, expected, excess };
        }
    }
}

impl Comparison<'_> {
    pub fn count(&self) -> usize {
        self.rows.len() * self.cols
    }

    /// The same with every update the other way round. The rows must be all of a square, or the
    /// caller must transpose the rest.
    pub fn with_edits_flipped(mut self) -> Self {
        self.edits.iter_mut().for_each(|edit| edit.transposed = !edit.transposed);
        self
    }

    pub fn tally(&self, recent: &Recent) -> Result<Tally> {
        let Self { source, fused, cols, .. } = self;
        let tolerance = if self.is_bystander && source.is_stored_like(fused) {
            Tolerance::exact()
        } else {
            let base = self.replaced.as_ref().unwrap_or(source).storage.real();
            Tolerance::new(source.storage, base, fused.storage, &self.edits)
        };
        let changes = self.edits.iter().map(|edit| Change::new(edit, source, *cols, recent));
        let changes = changes.collect::<Result<Vec<_>>>()?;

        let mut tally = Tally::default();
        let [mut new, mut bounds, mut steps] = [(); 3].map(|()| vec![0.0; *cols]);
        for block in pieces(self.rows.clone(), source.block_size() / cols) {
            let (old, found) =
                (source.rows(block.clone(), *cols)?, fused.rows(block.clone(), *cols)?);
            for (row, (old, found)) in block.zip(old.chunks(*cols).zip(found.chunks(*cols))) {
                new.copy_from_slice(old);
                // Changes that cancel have each been rounded all the same.
                let mut size = 0.0;
                for change in &changes {
                    let change = change.row(row, old)?;
                    size += largest(&change);
                    new.iter_mut().zip(change).for_each(|(sum, change)| *sum += change);
                }
                tolerance.row(old, &new, size, &mut bounds, &mut steps);
                tally.add_row(row * cols, [old, &new, found, &bounds, &steps]);
            }
        }
        Ok(tally)
    }
}
