//! Sums of low-rank products. Such a sum is one product of the concatenated factors.

use super::cache::Cache;
use super::dense::Dense;
use super::pair::Pair;
use crate::common::error::{Result, ensure};

/// One scaled product of a sum.
#[derive(Clone)]
pub struct Summand {
    pub pair: Pair,
    pub scale: f64,
}

impl Summand {
    /// `b` transposed, and `a`.
    fn factors(&self, cache: &Cache) -> Result<(Dense, Dense)> {
        let (b, a) = self.pair.read(false, cache)?;
        Ok((b.transposed()?, a))
    }
}

/// The scale that all terms have, or 1 if they differ. A config can state a common scale, so that
/// the factors are saved without rounding.
pub fn common_scale<'a>(mut terms: impl Iterator<Item = &'a Summand>) -> f64 {
    let first = terms.next().map_or(1.0, |term| term.scale);
    if (first as f32).is_normal() && terms.all(|term| term.scale == first) { first } else { 1.0 }
}

fn check_alike(terms: &[Summand]) -> Result<[usize; 2]> {
    let first = &terms[0].pair;
    for Summand { pair, .. } in terms {
        ensure!(
            pair.shape() == first.shape(),
            Mismatch,
            "{} and {} are for weights of different shapes; blend adapters of one base",
            first.a.key(),
            pair.a.key()
        );
    }
    Ok(first.shape())
}

/// `b` transposed, `[rank, out]`, and `a`, `[rank, in]`, such that `scale * b.a` is the sum of one or
/// more terms. Rows past the terms' own are zero.
pub fn concatenate(
    terms: &[Summand],
    rank: usize,
    scale: f64,
    cache: &Cache,
) -> Result<[Dense; 2]> {
    let [outputs, inputs] = check_alike(terms)?;
    let (mut all_b, mut all_a) = (Vec::new(), Vec::new());
    for term in terms {
        let (b, a) = term.factors(cache)?;
        let factor = term.scale / scale;
        all_b.extend(b.values.iter().map(|value| (f64::from(*value) * factor) as f32));
        all_a.extend(a.values);
        ensure!(
            all_b[all_b.len() - b.values.len()..].iter().all(|value| value.is_finite()),
            NotFinite,
            "{} times its scale, {factor:e}, is not finite; give the adapter a smaller weight",
            term.pair.b.key()
        );
    }
    Ok([(all_b, outputs), (all_a, inputs)].map(|(mut values, cols)| {
        values.resize(rank * cols, 0.0);
        Dense { rows: rank, cols, values }
    }))
}

/// The squared norm of `b.a` is the sum of the element-wise product of `b'.b` and `a.a'`.
pub fn square_norm(terms: &[Summand], cache: &Cache) -> Result<f64> {
    check_alike(terms)?;
    let read = |term: &Summand| term.factors(cache);
    let factors: Vec<_> = terms.iter().map(read).collect::<Result<_>>()?;
    let rows = terms.iter().zip(&factors).flat_map(|(term, (b, a))| {
        (0..a.rows).map(move |row| (term.scale, b.row(row), a.row(row)))
    });
    let rows: Vec<_> = rows.collect();
    let mut sum = 0.0;
    for (at, (scale, b, a)) in rows.iter().enumerate() {
        // Both matrices are symmetric.
        for (other_at, (other_scale, other_b, other_a)) in rows[..=at].iter().enumerate() {
            let count = if other_at == at { 1.0 } else { 2.0 };
            sum += count * scale * other_scale * dot(b, other_b) * dot(a, other_a);
        }
    }
    Ok(sum)
}

/// The dot product. It is summed in f64 because the terms of a blend may nearly cancel, and in eight
/// lanes so that the compiler vectorises it.
fn dot(one: &[f32], other: &[f32]) -> f64 {
    let mut lanes = [0.0; 8];
    for (one, other) in one.chunks(8).zip(other.chunks(8)) {
        for (lane, (one, other)) in lanes.iter_mut().zip(one.iter().zip(other)) {
            *lane += f64::from(*one) * f64::from(*other);
        }
    }
    lanes.iter().sum()
}
