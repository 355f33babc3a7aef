//! Sums of low-rank products. Such a sum is one product of the concatenated factors.

use std::collections::BTreeMap;

use super::Adapter;
use super::matrix::{Dense, Recent};
use super::update::{Change, Pair, Update};
use crate::error::{Result, ensure};

impl Adapter {
    /// The Frobenius norm of the low-rank update that is added to a module, scale included.
    ///
    /// It is worked out from the factors, without forming their product. It is `None` if nothing
    /// low-rank is added there, as with DoRA, whose change depends on the base.
    pub fn update_norm(&self, module: &str) -> Result<Option<f64>> {
        // By parameter and expert: each is a matrix of its own.
        let mut matrices = BTreeMap::<_, Vec<Term>>::new();
        for (member, target) in self.targets_of(module)? {
            let pairs = match &target.change {
                Change::Update(Update::LowRank(pair), _) => vec![pair.clone()],
                Change::Experts(experts) => (0..experts.count).map(|at| experts.pair(at)).collect(),
                _ => Vec::new(),
            };
            for (expert, pair) in pairs.into_iter().enumerate() {
                let term = Term { pair, scale: target.scale * member.weight };
                matrices.entry((&target.parameter, expert)).or_default().push(term);
            }
        }
        let recent = Recent::default();
        let squares = matrices.values().map(|terms| square_norm(terms, &recent));
        let sum: f64 = squares.sum::<Result<_>>()?;
        Ok((!matrices.is_empty()).then(|| sum.max(0.0).sqrt()))
    }
}

/// One scaled product of a sum.
#[derive(Clone)]
pub struct Term {
    pub pair: Pair,
    pub scale: f64,
}

/// The scale that all terms have, which need not be rounded into their factors; or else 1.
pub fn common_scale<'a>(mut terms: impl Iterator<Item = &'a Term>) -> f64 {
    let first = terms.next().map_or(1.0, |term| term.scale);
    if (first as f32).is_normal() && terms.all(|term| term.scale == first) { first } else { 1.0 }
}

fn check_alike(terms: &[Term]) -> Result<[usize; 2]> {
    let first = &terms[0].pair;
    for Term { pair, .. } in terms {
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
pub fn concatenate(terms: &[Term], rank: usize, scale: f64, recent: &Recent) -> Result<[Dense; 2]> {
    let [outputs, inputs] = check_alike(terms)?;
    let (mut all_b, mut all_a) = (Vec::new(), Vec::new());
    for term in terms {
        let (b, a) = (term.pair.b.t().read(recent)?, term.pair.a.read(recent)?);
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
fn square_norm(terms: &[Term], recent: &Recent) -> Result<f64> {
    check_alike(terms)?;
    let read = |term: &Term| Ok((term.pair.b.t().read(recent)?, term.pair.a.read(recent)?));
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

/// In f64, since the terms of a blend may nearly cancel; and in lanes, so that it is vectorised.
fn dot(one: &[f32], other: &[f32]) -> f64 {
    let mut lanes = [0.0; 8];
    for (one, other) in one.chunks(8).zip(other.chunks(8)) {
        for (lane, (one, other)) in lanes.iter_mut().zip(one.iter().zip(other)) {
            *lane += f64::from(*one) * f64::from(*other);
        }
    }
    lanes.iter().sum()
}
