//! Weighted sums of adapters, and the budgets that they must keep.

use std::collections::BTreeMap;

use super::Member;
use super::lookup::bare;
use crate::common::error::{Problems, Result, ensure, error};
use crate::update::target::Change;

/// How large a blend may be. It is checked from shapes alone, before any value is read.
#[derive(Clone, Debug)]
#[must_use]
pub struct BlendOptions {
    max_rank: usize,
    max_elements: u64,
}

impl Default for BlendOptions {
    fn default() -> Self {
        Self { max_rank: 4096, max_elements: 1 << 30 }
    }
}

impl BlendOptions {
    /// A summed rank of 4,096 for each target, and 2^30 elements in all.
    pub fn new() -> Self {
        Self::default()
    }

    /// Refuses a blend in which the ranks of any one target add up to more than this.
    pub fn max_rank(mut self, limit: usize) -> Self {
        self.max_rank = limit;
        self
    }

    /// Refuses a blend whose parts hold more than this many values together.
    pub fn max_elements(mut self, limit: u64) -> Self {
        self.max_elements = limit;
        self
    }
}

/// The saved adapters in all parts, each with its weight in the blend.
pub fn blend(parts: &[(&[Member], f64)], options: &BlendOptions) -> Result<Vec<Member>> {
    ensure!(!parts.is_empty(), InvalidArgument, "a blend needs at least one adapter");
    let mut members = Vec::new();
    for (adapter, weight) in parts {
        for member in *adapter {
            let weight = member.weight * weight;
            ensure!(
                (weight as f32).is_finite(),
                NotFinite,
                "the weight of {} is {weight:e}, and must be a finite number",
                member.contents.label()
            );
            members.push(Member { weight, ..member.clone() });
        }
    }
    check_elements(&members, options.max_elements)?;
    check_targets(&members, options.max_rank)?;
    Ok(members)
}

fn check_elements(members: &[Member], limit: u64) -> Result<()> {
    let mut tensors = members.iter().flat_map(|member| &member.contents.tensors);
    let count = tensors.try_fold(0_u64, |sum, tensor| sum.checked_add(tensor.count() as u64));
    ensure!(
        count.is_some_and(|count| count <= limit),
        Limit,
        "the blend would have {} elements, past the budget of {limit}; blend fewer adapters",
        count.map_or("more than 2^64".into(), |count| count.to_string())
    );
    Ok(())
}

fn check_targets(members: &[Member], max_rank: usize) -> Result<()> {
    let mut by_path = BTreeMap::<_, Vec<_>>::new();
    for contents in members.iter().map(|member| &member.contents) {
        for target in &contents.targets {
            let path: Vec<_> = bare(&target.module).chain([&*target.parameter]).collect();
            by_path.entry(path).or_default().push((contents, target));
        }
    }
    let mut problems = Problems::default();
    for targets in by_path.values() {
        let module = &targets[0].1.module;
        let ranks = targets.iter().filter_map(|(_, target)| target.rank());
        let rank = ranks.fold(0, usize::saturating_add);
        if rank > max_rank {
            let error = error!(
                Limit,
                "the ranks of {module} add up to {rank}, past the budget of {max_rank}; blend fewer adapters"
            );
            problems.push(error.about(module));
        }
        let mut shapes = targets.iter().filter_map(|(contents, target)| match &target.change {
            Change::Update(update, _) => Some((contents, update.low_rank()?.0.shape().to_vec())),
            Change::Experts(experts) if !experts.may_be_flipped() => {
                Some((contents, [&[experts.count], &experts.pair(0).shape()[..]].concat()))
            }
            Change::Experts(_) | Change::Saved { .. } => None,
        });
        if let Some((one, shape)) = shapes.next()
            && let Some((other, differing)) = shapes.find(|(_, other)| *other != shape)
        {
            let (one, other) = (one.label(), other.label());
            let error = error!(
                Mismatch,
                "the update of {module} is {shape:?} in {one} and {differing:?} in {other}; blend adapters of one base"
            );
            problems.push(error.about(module));
        }
    }
    problems.finish()
}
