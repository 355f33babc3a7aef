//! How much of each update an adapter of a lower rank keeps.

use serde::Serialize;

use super::spill::Spilled;
use crate::common::options;
use crate::common::words::listed;

/// A module that keeps less than this share of its energy gets a warning.
const LITTLE: f64 = 0.5;

/// What became of one module's update when it was cut to a rank.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Approximation {
    module: String,
    rank: usize,
    kept: f64,
    #[serde(skip)]
    energy: f64,
}

impl Approximation {
    /// `matrices` has one for each expert, or just one.
    pub(crate) fn of(module: &str, matrices: &[Spilled]) -> Self {
        let kept: f64 = matrices.iter().map(|it| it.kept).sum();
        let energy = matrices.iter().map(|it| it.total).sum();
        let rank = matrices.iter().map(|it| it.rank).max().unwrap_or(0);
        Self { module: module.into(), rank, kept: share(kept, energy), energy }
    }

    /// The module's name in the adapter that was written.
    pub fn module(&self) -> &str {
        &self.module
    }

    /// Its rank, without any padding.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The share of the update's energy, the sum of the squares of its values, that was kept. The
    /// error, as a share of the update's norm, is the root of the rest.
    pub fn kept(&self) -> f64 {
        self.kept
    }
}

fn share(kept: f64, energy: f64) -> f64 {
    if energy > 0.0 { kept / energy } else { 1.0 }
}

pub fn overall(all: &[Approximation]) -> Option<f64> {
    let kept = all.iter().map(|it| it.kept * it.energy).sum();
    (!all.is_empty()).then(|| share(kept, all.iter().map(|it| it.energy).sum()))
}

pub fn worst(all: &[Approximation]) -> Option<&Approximation> {
    all.iter().min_by(|one, other| one.kept.total_cmp(&other.kept))
}

/// A warning if some modules keep little. `otherwise` is a remedy beside a higher rank.
pub fn warn_of_little(all: &[Approximation], otherwise: &str) -> Option<String> {
    let count = all.iter().filter(|it| it.kept < LITTLE).count();
    let Approximation { module, kept, .. } = worst(all).filter(|_| count > 0)?;
    Some(format!(
        "{count} of the {} modules keep less than half of their update, and {module} keeps only {kept:.3}, so the adapter may act quite differently; raise {}, or {otherwise}",
        all.len(),
        options::rank_or_energy()
    ))
}

/// A warning if nothing is left of some pruned blends, which by their shares alone would look whole.
pub fn warn_of_nothing(all: &[Approximation]) -> Option<String> {
    let empty: Vec<_> = all.iter().filter(|it| it.energy == 0.0).map(|it| &it.module).collect();
    (!empty.is_empty()).then(|| {
        format!(
            "the pruned blend is zero in {}; if the adapters change those modules, raise {}",
            listed(empty),
            options::density()
        )
    })
}

/// A warning if the ranks differ. `is_padded` says whether the files have one rank all the same.
pub fn warn_of_ranks(all: &[Approximation], is_padded: bool) -> Option<String> {
    let ranks = all.iter().map(Approximation::rank);
    let (least, most) =
        ranks.clone().min().zip(ranks.max()).filter(|(least, most)| least < most)?;
    let consequence = if is_padded {
        "but this format has one for all, so the lower ones are padded with zeros; the same size keeps more with"
    } else {
        "and some servers need one rank for all; for those, use"
    };
    Some(format!(
        "the modules have ranks from {least} to {most}, {consequence} {}",
        options::rank_of(most)
    ))
}
