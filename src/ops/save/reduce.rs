//! Replaces each module's sum of updates by one pair of factors of a lower rank.

use super::kept::{self, Approximation};
use super::prune::{BlendMethod, Pruned, by_part, rank_of};
use super::spill::{Spill, Spilled};
use crate::common::error::{Result, ensure};
use crate::common::{limits, options, threads};
use crate::dialect::writing::{Gathered, Origin};
use crate::exec::{Meter, RunOptions};
use crate::io::staging::Staging;
use crate::linalg::{LowRank, Matrix, Rank};
use crate::update::factor::cache::Cache;
use crate::update::factor::sum::{self, Summand};

/// How updates are approximated. By default they are not.
#[derive(Clone, Debug, Default)]
pub struct Reduction {
    pub rank: Option<Rank>,
    pub method: BlendMethod,
    pub threads: Option<usize>,
}

impl Reduction {
    pub fn is_wanted(&self) -> bool {
        self.rank.is_some() || self.method != BlendMethod::Sum
    }

    pub fn check(&self) -> Result<()> {
        self.rank.map_or(Ok(()), Rank::check)?;
        self.method.check()?;
        let (threads, most) = (self.threads.unwrap_or(1), limits::THREADS);
        ensure!(
            (1..=most).contains(&threads),
            InvalidArgument,
            "{threads} threads were asked for; use from 1 to {most}"
        );
        Ok(())
    }

    /// Gives no approximations if none is wanted. Otherwise the scales have to be chosen again.
    pub fn apply(
        &self,
        gathered: &mut Gathered,
        staging: &Staging,
        run: &RunOptions,
    ) -> Result<Vec<Approximation>> {
        if !self.is_wanted() {
            return Ok(Vec::new());
        }
        if gathered.is_dora() {
            ensure!(
                self.method == BlendMethod::Sum,
                Unsupported,
                "TIES and DARE prune an update that is added to the weight, and DoRA's depends on the base; leave out {}",
                options::method()
            );
            gathered.warnings.push("DoRA's magnitudes stay as they are, so the shares that were kept are those of its low-rank part alone".into());
        }
        let parts = gathered
            .factors
            .iter()
            .flat_map(|(module, it)| by_part(&it.sums[0], &gathered.origins[module]));
        let highest = parts.map(|(terms, _)| rank_of(&terms)).max().unwrap_or(1);
        let rank = self.rank.unwrap_or(Rank::Fixed(highest));

        let bytes = |terms: &Vec<Summand>| -> u64 {
            terms
                .iter()
                .map(|it| 4 * it.pair.rank() as u64 * it.pair.shape().iter().sum::<usize>() as u64)
                .sum()
        };
        let total = gathered.factors.values().flat_map(|it| &it.sums).map(bytes).sum();
        let (meter, spill) = (Meter::new(run.progress.as_deref(), total), Spill::beside(staging)?);
        let all = threads::filter_map(
            threads::count(self.threads),
            gathered.factors.iter(),
            |(module, factors)| {
                let matrices = factors.sums.iter().enumerate().map(|(expert, terms)| {
                    let name = format!("{module}/{expert}");
                    let cut = self.cut(&name, terms, &gathered.origins[module], rank, run)?;
                    meter.add(bytes(terms));
                    spill.put(cut)
                });
                let matrices: Result<Vec<Spilled>> = matrices.collect();
                matrices.map(Some).map_err(|error| error.about(module))
            },
        )?;

        let (input, mut approximations) = (spill.finish()?, Vec::new());
        for ((module, factors), matrices) in gathered.factors.iter_mut().zip(all) {
            let sum = |it: &Spilled| vec![Summand { pair: it.pair(module, &input), scale: 1.0 }];
            factors.sums = matrices.iter().map(sum).collect();
            approximations.push(Approximation::of(module, &matrices));
        }
        gathered.has_own_ranks = matches!(rank, Rank::Energy(_));
        let otherwise = match self.method {
            BlendMethod::Sum => "use the adapter as it is".into(),
            _ => {
                gathered.warnings.extend(kept::warn_of_nothing(&approximations));
                format!("raise {}", options::density())
            }
        };
        gathered.warnings.extend(kept::warn_of_little(&approximations, &otherwise));
        Ok(approximations)
    }

    fn cut(
        &self,
        name: &str,
        terms: &[Summand],
        origins: &[Origin],
        rank: Rank,
        run: &RunOptions,
    ) -> Result<LowRank> {
        let proceed = || run.proceed();
        proceed()?;
        if let Some(mut pruned) = Pruned::new(self.method, name, terms, origins, &proceed)? {
            return LowRank::of_rows(&mut pruned, rank);
        }
        let [b, a] = sum::concatenate(terms, rank_of(terms), 1.0, &Cache::default())?
            .map(|factor| Matrix::from_f32(factor.rows, factor.cols, &factor.values));
        LowRank::of_product(&b?, &a?, rank)
    }
}
