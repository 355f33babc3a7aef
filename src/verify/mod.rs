//! Checks a fused checkpoint against its base and adapters. docs/verify.md has the tolerances.
//!
//! The plan says which update goes where. The arithmetic is this module's own, in f64, so that a
//! fault in the executor or its kernels cannot vouch for itself.

mod change;
mod compare;
mod config;
mod judge;
mod outcome;
mod pairing;
mod tolerance;
mod weight;

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

pub use outcome::{Finding, FindingKind, Verification};

use crate::adapter::matrix::Recent;
use crate::error::{Result, printable};
use crate::{Checkpoint, Plan};
use compare::Comparison;
use judge::Judgement;
use pairing::Pairing;

impl Plan {
    /// Checks that `fused`, written by this library or another tool, is `base` with this plan's
    /// adapters merged in. Every value is compared, a block at a time.
    ///
    /// The fused checkpoint may have other shards, key prefixes, types and quantisation than the
    /// plan would give it. A wrong one is `Ok`, with findings; `Err` means that an input could not
    /// be read.
    ///
    /// ```
    /// use lorafuse::{Adapter, Checkpoint, FindingKind, Fusion};
    ///
    /// let base = Checkpoint::open("examples/tiny/base")?;
    /// let adapter = Adapter::open("examples/tiny/adapter")?;
    /// let plan = Fusion::new().adapter(&adapter, 1.0).plan(base.catalog())?;
    /// let verification = plan.verify(&base, &base)?;
    /// assert!(!verification.passed());
    /// assert_eq!(verification.findings()[0].kind(), FindingKind::MissingUpdate);
    /// # Ok::<(), lorafuse::Error>(())
    /// ```
    pub fn verify(&self, base: &Checkpoint, fused: &Checkpoint) -> Result<Verification> {
        self.check_base(base.catalog())?;
        self.check_twins(base)?;
        let Pairing { mut comparisons, mut findings, buffers } = Pairing::of(self, base, fused)?;
        config::check(self, fused.catalog(), &mut findings);
        // The longest first, so that the threads finish together.
        comparisons.sort_by_key(|comparison| Reverse(comparison.count()));
        let judgements = judge_all(&comparisons, self.fusion.thread_count())?;

        let (mut compared, mut noisy, mut shares) = (BTreeSet::new(), BTreeSet::new(), Vec::new());
        for (Comparison { name, .. }, judgement) in comparisons.iter().zip(judgements) {
            let kind = judgement.finding.as_ref().map(Finding::kind);
            compared.extend((kind != Some(FindingKind::NotCompared)).then_some(name));
            noisy.extend(judgement.is_noisy.then_some(name));
            shares.extend(judgement.retained);
            findings.extend(judgement.finding);
        }
        findings.sort_by(|one, other| {
            let is_other = |finding: &Finding| finding.kind() != FindingKind::WrongTying;
            (other.severity.total_cmp(&one.severity))
                .then((is_other(one), one.subject()).cmp(&(is_other(other), other.subject())))
        });
        // Of a stack of experts, the worst stands for all.
        let mut seen = BTreeSet::new();
        findings.retain(|found| {
            found.severity.is_infinite() || seen.insert(found.subject().to_owned())
        });

        let mut warnings = Vec::new();
        let mut warn = |what: &str, names: Vec<&String>| {
            if let Some(first) = names.first() {
                warnings.push(printable(&format!("{what} ({}, such as {first})", names.len())));
            }
        };
        warn("buffers that only one checkpoint stores were not compared", buffers.iter().collect());
        warn(
            "some updates are so small beside their rounding noise that a halved one could pass",
            noisy.into_iter().collect(),
        );
        if fused.catalog().config().is_none() && self.config.text().is_some() {
            warnings.push("the fused checkpoint has no config.json that can be read".into());
        }
        let median_retained = crate::plan::report::median(shares);
        Ok(Verification { findings, warnings, compared: compared.len(), median_retained })
    }
}

fn judge_all(comparisons: &[Comparison], threads: usize) -> Result<Vec<Judgement>> {
    let (next, recent) = (AtomicUsize::new(0), Recent::default());
    let results: Vec<_> = comparisons.iter().map(|_| OnceLock::new()).collect();
    let work = || loop {
        let at = next.fetch_add(1, Ordering::Relaxed);
        let Some(comparison) = comparisons.get(at) else { return };
        if results[at].get_or_init(|| judge::judge(comparison, &recent)).is_err() {
            next.store(comparisons.len(), Ordering::Relaxed);
        }
    };
    thread::scope(|scope| {
        for _ in 1..threads.min(comparisons.len()) {
            // If a thread cannot start, the others do its share.
            drop(thread::Builder::new().spawn_scoped(scope, work));
        }
        work();
    });
    // One is unset only after an error.
    results.into_iter().filter_map(OnceLock::into_inner).collect()
}
