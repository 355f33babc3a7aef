//! TIES and DARE, which prune each adapter's full update before they combine them.
//!
//! The formulas are those of PEFT's `ties_svd` and `dare_linear_svd`. An update is multiplied out a
//! few rows at a time, as often as it is needed, and is never in memory as a whole.

use std::ops::Range;

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::common::error::{Result, ensure, zeros};
use crate::dialect::writing::Origin;
use crate::linalg::Rows;
use crate::mlx::algebra::View;
use crate::update::factor::cache::Cache;
use crate::update::factor::dense::Dense;
use crate::update::factor::sum::{self, Summand};

/// The rows that are multiplied out together, and stay in the cache while they are pruned.
const STRIP: usize = 12;

/// How the updates of a blend's adapters are combined.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum BlendMethod {
    /// Their weighted sum, which is exact.
    #[default]
    Sum,
    /// TIES: each update keeps its largest values. Each position then gets the mean of the weighted
    /// values that have the sign of the unweighted sum there.
    Ties {
        /// The share of its values that each update keeps.
        density: f64,
    },
    /// DARE: each update keeps values at random, and divides them by the density. The weighted
    /// results are summed. The draws are the same in every run.
    Dare {
        /// The chance that a value is kept.
        density: f64,
    },
}

impl BlendMethod {
    pub(super) fn check(self) -> Result<()> {
        let (Self::Ties { density } | Self::Dare { density }) = self else { return Ok(()) };
        ensure!(
            density > 0.0 && density <= 1.0,
            InvalidArgument,
            "the density is {density}, and must be above 0 and at most 1"
        );
        Ok(())
    }
}

/// One adapter's update, at its own scale.
struct Part {
    /// `[rank, out]`
    b: Dense,
    a: Dense,
    weight: f32,
    /// The rows that were last multiplied out.
    strip: Vec<f32>,
}

impl Part {
    fn multiply(&mut self, rows: Range<usize>) -> Result<&mut [f32]> {
        let Self { b, a, strip, .. } = self;
        let strip = &mut strip[..rows.len() * a.cols];
        strip.fill(0.0);
        let values = &b.values[rows.start..];
        let left = View { values, rows: rows.len(), cols: b.rows, strides: [1, b.cols] };
        left.add_product(View::new(&a.values, a.rows, a.cols), strip)?;
        Ok(strip)
    }

    /// The least size among the largest values. The sizes of floats are in the order of their bits,
    /// so it is found by counting their upper halves, and then the lower halves under one of those.
    fn threshold(&mut self, density: f64, proceed: &dyn Fn() -> Result<()>) -> Result<f32> {
        let count = self.b.cols * self.a.cols;
        let mut wanted = (density * count as f64) as usize;
        if wanted == 0 || wanted == count {
            return Ok(if wanted == 0 { f32::INFINITY } else { 0.0 });
        }
        let mut found = 0;
        for shift in [16, 0] {
            let mut counts = vec![0; 1 << 16];
            for rows in strips(0..self.b.cols) {
                proceed()?;
                for bits in self.multiply(rows)?.iter().map(|value| value.abs().to_bits()) {
                    if shift == 16 || bits >> 16 == found {
                        counts[(bits >> shift & 0xffff) as usize] += 1;
                    }
                }
            }
            let mut half = counts.len() - 1;
            while counts[half] < wanted {
                wanted -= counts[half];
                half -= 1;
            }
            found = found << 16 | half as u32;
        }
        Ok(f32::from_bits(found))
    }
}

/// The terms of each part of a blend at their own scales, and the part's weight. A part has several
/// if it adapts the pieces of a joined layer apart.
pub fn by_part(terms: &[Summand], origins: &[Origin]) -> impl Iterator<Item = (Vec<Summand>, f64)> {
    let mut terms = terms.iter();
    origins.chunk_by(|one, other| one.part == other.part).map(move |own| {
        let unweighted =
            |(origin, term): (&Origin, &Summand)| Summand { scale: origin.scale, ..term.clone() };
        (own.iter().zip(&mut terms).map(unweighted).collect(), own[0].weight)
    })
}

pub fn rank_of(terms: &[Summand]) -> usize {
    terms.iter().map(|term| term.pair.rank()).sum()
}

fn strips(rows: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    rows.clone().step_by(STRIP).map(move |first| first..rows.end.min(first + STRIP))
}

enum Rule {
    /// The threshold of each part.
    Ties(Vec<f32>),
    Dare {
        density: f64,
        seed: u64,
    },
}

/// The combined update of one matrix.
pub struct Pruned<'a> {
    parts: Vec<Part>,
    rule: Rule,
    block: Vec<f32>,
    proceed: &'a dyn Fn() -> Result<()>,
}

impl<'a> Pruned<'a> {
    /// `None` for the plain sum. `name` tells this matrix's draws from those of the others.
    pub fn new(
        method: BlendMethod,
        name: &str,
        terms: &[Summand],
        origins: &[Origin],
        proceed: &'a dyn Fn() -> Result<()>,
    ) -> Result<Option<Self>> {
        let read = |(own, weight): (Vec<Summand>, f64)| {
            let [b, a] = sum::concatenate(&own, rank_of(&own), 1.0, &Cache::default())?;
            Ok(Part { strip: zeros(STRIP * a.cols)?, b, a, weight: weight as f32 })
        };
        let read_all = || by_part(terms, origins).map(read).collect::<Result<Vec<_>>>();
        let (parts, rule) = match method {
            BlendMethod::Sum => return Ok(None),
            BlendMethod::Ties { density } => {
                let mut parts = read_all()?;
                let thresholds = parts.iter_mut().map(|part| part.threshold(density, proceed));
                let rule = Rule::Ties(thresholds.collect::<Result<_>>()?);
                (parts, rule)
            }
            BlendMethod::Dare { density } => {
                (read_all()?, Rule::Dare { density, seed: xxh3_64(name.as_bytes()) })
            }
        };
        Ok(Some(Self { parts, rule, block: Vec::new(), proceed }))
    }
}

impl Rows for Pruned<'_> {
    fn shape(&self) -> [usize; 2] {
        [self.parts[0].b.cols, self.parts[0].a.cols]
    }

    fn block(&mut self, rows: Range<usize>) -> Result<View<'_, f32>> {
        (self.proceed)()?;
        let [_, cols] = self.shape();
        self.block = zeros(rows.len() * cols)?;
        for (strip, sums) in strips(rows.clone()).zip(self.block.chunks_mut(STRIP * cols)) {
            match &self.rule {
                Rule::Ties(thresholds) => ties(&mut self.parts, thresholds, strip, sums)?,
                Rule::Dare { density, seed } => {
                    dare(&mut self.parts, *density, *seed, strip, sums)?
                }
            }
        }
        ensure!(
            self.block.iter().fold(true, |all, value| all & value.is_finite()),
            NotFinite,
            "the combined update is not finite; give the adapters smaller weights"
        );
        Ok(View::new(&self.block, rows.len(), cols))
    }
}

fn ties(
    parts: &mut [Part],
    thresholds: &[f32],
    rows: Range<usize>,
    sums: &mut [f32],
) -> Result<()> {
    let (mut votes, mut counts) = (zeros::<f32>(sums.len())?, zeros::<f32>(sums.len())?);
    for (part, threshold) in parts.iter_mut().zip(thresholds) {
        for (value, vote) in part.multiply(rows.clone())?.iter_mut().zip(&mut votes) {
            *value = if value.abs() < *threshold { 0.0 } else { *value };
            *vote += *value;
        }
    }
    for part in parts {
        let totals = sums.iter_mut().zip(&mut counts);
        for ((sum, count), (value, vote)) in totals.zip(part.strip.iter().zip(&votes)) {
            let agrees = (*value != 0.0) & ((*value < 0.0) == (*vote < 0.0));
            let share = if agrees { 1.0 } else { 0.0 };
            *sum += share * part.weight * value;
            *count += share;
        }
    }
    sums.iter_mut().zip(counts).for_each(|(sum, count)| *sum /= count.max(1.0));
    Ok(())
}

fn dare(
    parts: &mut [Part],
    density: f64,
    seed: u64,
    rows: Range<usize>,
    sums: &mut [f32],
) -> Result<()> {
    let limit = (density * u64::MAX as f64) as u64;
    for (number, part) in parts.iter_mut().enumerate() {
        let (scale, first) = ((f64::from(part.weight) / density) as f32, rows.start * part.a.cols);
        let seed = xxh3_64_with_seed(&(number as u64).to_le_bytes(), seed);
        let values = part.multiply(rows.clone())?;
        for (at, (sum, value)) in (first as u64..).zip(sums.iter_mut().zip(values)) {
            let is_kept = xxh3_64_with_seed(&at.to_le_bytes(), seed) <= limit;
            *sum += f32::from(u8::from(is_kept)) * scale * *value;
        }
    }
    Ok(())
}
