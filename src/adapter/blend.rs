//! Weighted sums of adapters. A sum of low-rank products is one product of their concatenated factors.

use std::collections::{BTreeMap, BTreeSet};

use super::contents::Contents;
use super::matrix::{Dense, Recent};
use super::update::{Change, Pair, Target, Update};
use super::{Adapter, Member};
use crate::error::{Problems, Result, ensure, error};
use crate::names;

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

impl Adapter {
    /// The adapter whose change is the weighted sum of these adapters' changes.
    ///
    /// They may differ in rank, dialect and targets. Nothing is approximated and no value is read:
    /// fusing a blend gives the same bytes as fusing its parts together.
    pub fn blend(parts: &[(&Self, f64)]) -> Result<Self> {
        Self::blend_with(parts, &BlendOptions::new())
    }

    /// [`blend`](Self::blend), with other budgets.
    pub fn blend_with(parts: &[(&Self, f64)], options: &BlendOptions) -> Result<Self> {
        ensure!(!parts.is_empty(), InvalidArgument, "a blend needs at least one adapter");
        let mut members = Vec::new();
        for (adapter, weight) in parts {
            for member in adapter.members.iter() {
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
        Ok(Self::of_members(members))
    }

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

    /// What each member does to a module, under any of the prefixes that tools give it.
    pub(crate) fn targets_of(&self, module: &str) -> Result<Vec<(&Member, &Target)>> {
        let mut found = Vec::new();
        for member in self.members.iter() {
            let own = own_targets(&member.contents, module)?;
            found.extend(own.into_iter().map(|target| (member, target)));
        }
        Ok(found)
    }
}

fn own_targets<'a>(contents: &'a Contents, module: &str) -> Result<Vec<&'a Target>> {
    let key = |path| bare(path).collect::<Vec<_>>().join(".");
    let index = contents.by_bare_path.get_or_init(|| {
        let mut index = std::collections::HashMap::<_, Vec<_>>::new();
        for (at, target) in contents.targets.iter().enumerate() {
            index.entry(key(&target.module)).or_default().push(at);
        }
        index
    });
    let mut own: Vec<_> =
        index.get(&key(module)).into_iter().flatten().map(|at| &contents.targets[*at]).collect();
    if own.iter().any(|target| target.module == module) {
        own.retain(|target| target.module == module);
    }
    let spellings: BTreeSet<_> = own.iter().map(|target| &target.module).collect();
    ensure!(
        spellings.len() < 2,
        InvalidArgument,
        "{module} could be any of {spellings:?} in {}; give the whole name",
        contents.label()
    );
    Ok(own)
}

/// The parts of a path, without those that tools and classes add and drop.
pub fn bare(path: &str) -> impl Iterator<Item = &str> {
    path.split('.').filter(|part| !names::is_wrapper(part))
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
            let path: Vec<_> = bare(&target.module).chain([target.parameter.as_str()]).collect();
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
            Change::Update(Update::LowRank(pair) | Update::Dora { pair, .. }, _) => {
                Some((contents, pair.shape().to_vec()))
            }
            Change::Experts(experts) if !experts.is_interleaved => {
                Some((contents, [&[experts.count], &experts.pair(0).shape()[..]].concat()))
            }
            _ => None,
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
