//! One pass over some rows of a fused weight, beside the values that they should have.

use std::ops::Range;

use super::portion::Portion;
use super::tolerance::{ARITHMETIC, Tolerance};
use super::weight::{Weight, joined_blocks, pieces};
use crate::common::error::Result;
use crate::common::extremes::{greater, largest};
use crate::container::Checkpoint;
use crate::exec::RunOptions;
use crate::plan::step::Edit;

use crate::update::factor::cache::Cache;
use crate::update::reference::Product;

/// What all comparisons of one verification share.
pub struct Context<'a> {
    pub cache: Cache,
    pub options: &'a RunOptions,
}

/// Rows that have the same edits: all of a weight's, or one expert's.
#[derive(Clone)]
pub struct Comparison<'a> {
    /// The base's key.
    pub name: String,
    pub base: &'a Checkpoint,
    pub source: Weight<'a>,
    /// The base's tensor, if the source is an adapter's replacement for it.
    pub replaced: Option<Weight<'a>>,
    pub fused: Weight<'a>,
    pub is_bystander: bool,
    pub rows: Range<usize>,
    pub cols: usize,
    pub edits: Vec<Edit>,
    /// Which rows of the source are in the fused weight, unless the two have the same rows.
    pub portion: Option<Portion>,
    /// Whether conversion to MLX has added 1 to each value.
    pub has_gained_one: bool,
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
    /// `W D`, with `W` the exact value.
    pub along: f64,
    /// `|W D|`
    pub overlap: f64,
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
        let (mut sums, mut is_changed, mut is_within) = ([0.0; 8], false, true);
        for (((old, new), found), (bound, step)) in values {
            let (update, error) = (new - old, found - new);
            // Random rounding moves a value off its grid point with a probability of `D / step`,
            // which gives the first estimate of the variance. If the tool chose a new grid, the
            // error does not depend on `D`, and the observed error is the second estimate.
            let moved = -greater(-update.abs(), -step / 4.0) * step;
            let seen = -greater(-error * error, -step * step);
            let energy = update * update;
            let variance = energy * greater(moved, seen);
            let (along, drift) = (new * update, error * update);
            let terms = [
                new * new,
                energy,
                error * error,
                drift,
                bound * bound,
                variance,
                along,
                along.abs(),
            ];
            sums = std::array::from_fn(|at| sums[at] + terms[at]);
            is_changed |= found != old;
            is_within &= error.abs() < *bound;
        }
        let Self { size, update, error, drift, allowed, variance, along, overlap, .. } = self;
        let totals = [size, update, error, drift, allowed, variance, along, overlap];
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
        self.fused_rows(self.rows.clone()).len() * self.cols
    }

    /// Whether the fused weight should hold the source's values, in the same places.
    pub fn is_plain(&self) -> bool {
        self.portion.is_none() && !self.has_gained_one
    }

    fn fused_rows(&self, rows: Range<usize>) -> Range<usize> {
        self.portion.as_ref().map_or(rows.clone(), |portion| portion.fused_rows(rows))
    }

    /// The size of the fused values that it reads.
    pub fn bytes(&self) -> u64 {
        self.fused.storage.bytes(&[self.fused_rows(self.rows.clone()).len(), self.cols])
    }

    /// The same comparison with every update transposed. Unless its rows are a whole square matrix,
    /// the caller must transpose the weights too.
    pub fn with_edits_flipped(mut self) -> Self {
        self.edits.iter_mut().for_each(|edit| edit.transposed = !edit.transposed);
        self
    }

    pub fn tally(&self, Context { cache, options }: &Context) -> Result<Tally> {
        let Self { source, fused, cols, .. } = self;
        let is_exact = self.is_bystander && source.is_stored_like(fused) && !self.has_gained_one;
        let tolerance = if is_exact {
            Tolerance::exact()
        } else {
            let base = self.replaced.as_ref().unwrap_or(source).storage.real();
            Tolerance::new(source.storage, base, fused.storage, &self.edits)
        };
        let blocks = |rows: &Range<usize>| {
            let size =
                self.portion.as_ref().map_or(source.block_size(), |it| it.block_size(source));
            pieces(rows.clone(), size / cols).map(|rows| {
                options.proceed()?;
                let values = match &self.portion {
                    Some(portion) => portion.read(source, rows.clone())?,
                    None => source.rows(rows.clone(), *cols)?,
                };
                Ok((rows, values))
            })
        };
        let references = self.edits.iter().map(|edit| {
            let own =
                blocks(&edit.rows).map(|block| block.map(|(rows, old)| (edit.own_rows(rows), old)));
            let mut weight: Box<dyn Iterator<Item = _>> = match edit.update.joined() {
                Some(joined) => Box::new(joined_blocks(self.base, joined, *cols)?),
                None => Box::new(own),
            };
            let usage = edit.usage(*cols, cache);
            let product = edit.update.plain_lora().map(|it| Product::new(it, usage.scale, usage));
            let (reference, leeway) = edit.update.reference_with_leeway(usage, &mut weight)?;
            Ok((edit, reference, leeway, product.transpose()?))
        });
        let references = references.collect::<Result<Vec<_>>>()?;
        let slack: f64 =
            references.iter().map(|(edit, _, it, _)| edit.strength.abs() * it.absolute).sum();

        let mut tally = Tally::default();
        let [mut new, mut bounds, mut steps] = [(); 3].map(|()| vec![0.0; *cols]);
        for block in blocks(&self.rows) {
            let (block, mut old) = block?;
            let fused_rows = self.fused_rows(block.clone());
            if fused_rows.is_empty() {
                continue;
            }
            let found = fused.rows(fused_rows.clone(), *cols)?;
            let gaps = if is_exact { None } else { fused.gaps(fused_rows.clone(), *cols)? };
            let mut gaps = gaps.iter().flat_map(|gaps| gaps.chunks(*cols));
            let changes = references.iter().map(|(edit, reference, leeway, product)| {
                let rows = edit.own_rows(block.clone());
                let terms = product.as_ref().map(|product| product.term_sizes(rows.clone()));
                let terms =
                    terms.transpose()?.or_else(|| leeway.terms.get(rows.clone()).map(Vec::from));
                Ok((edit.strength, reference(rows, &old)?, terms))
            });
            let changes = changes.collect::<Result<Vec<_>>>()?;
            let is_here = |row: &usize| !self.fused_rows(*row..row + 1).is_empty();
            let own = block.clone().filter(is_here).map(|row| row - block.start);
            for ((at, row), found) in own.zip(fused_rows).zip(found.chunks(*cols)) {
                let span = at * cols..(at + 1) * cols;
                let old = &mut old[span.clone()];
                new.copy_from_slice(old);
                // Each adapter's change, and each rank within it, is rounded even if they cancel in
                // the sum. So the tolerance follows their sizes, and not the size of the sum.
                let mut size = 0.0;
                for (strength, change, terms) in &changes {
                    let change = &change[span.clone()];
                    let terms = terms.as_ref().map_or(0.0, |terms| terms[at]);
                    size += strength.abs() * greater(largest(change), terms);
                    new.iter_mut().zip(change).for_each(|(sum, change)| *sum += strength * change);
                }
                tolerance.row(old, &new, size, &mut bounds, &mut steps);
                if let Some(gaps) = gaps.next() {
                    bounds.iter_mut().zip(gaps).for_each(|(bound, gap)| *bound += gap);
                    steps.copy_from_slice(gaps);
                }
                if slack > 0.0 {
                    bounds.iter_mut().for_each(|bound| *bound += slack);
                }
                if self.has_gained_one {
                    // The values are rounded once more, at their new size.
                    let before = bounds.clone();
                    old.iter_mut().chain(&mut new).for_each(|value| *value += 1.0);
                    tolerance.row(old, &new, 0.0, &mut bounds, &mut steps);
                    bounds.iter_mut().zip(before).for_each(|(bound, before)| *bound += before);
                }
                tally.add_row(row * cols, [old, &new, found, &bounds, &steps]);
            }
        }
        Ok(tally)
    }
}
