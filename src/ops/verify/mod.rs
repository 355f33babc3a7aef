//! Checks a fused checkpoint against its base and adapters. docs/verify.md has the tolerances.
//!
//! The plan says which update goes where. The arithmetic is this module's own, in f64, so that a
//! fault in the executor or its kernels cannot vouch for itself.

mod classifier;
mod compare;
mod config;
mod inputs;
mod judge;
mod outcome;
mod pairing;
mod portion;
mod restacked;
mod settings;
mod side;
mod tolerance;
mod weight;

use std::cmp::Reverse;
use std::collections::BTreeSet;

pub use outcome::{Finding, FindingKind, Verification};

use crate::common::error::{Result, ensure, printable};
use crate::common::threads;
use crate::container::Checkpoint;
use crate::exec::{Meter, RunOptions, tied};
use crate::plan::Plan;
use crate::update::factor::cache::Cache;
use compare::{Comparison, Context};
use pairing::Pairing;

pub fn verify(
    plan: &Plan,
    base: &Checkpoint,
    fused: &Checkpoint,
    options: &RunOptions,
) -> Result<Verification> {
    options.proceed()?;
    plan.check_base(base.catalog())?;
    let [is_gguf, is_fused_gguf] = [base, fused].map(|it| it.catalog().config.metadata().is_some());
    ensure!(
        is_gguf == is_fused_gguf,
        InvalidArgument,
        "only one of the base and the fused model is GGUF, so their tensors cannot be compared; give the base in the fused model's format"
    );
    tied::check(plan, base)?;
    let Pairing { mut comparisons, mut findings, buffers, left_out } =
        Pairing::of(plan, base, fused)?;
    config::check(plan, fused.catalog(), &mut findings);
    classifier::excuse_unused(plan, fused.catalog(), &mut findings);
    let mut side_warnings = settings::check(plan, fused.catalog(), &mut findings);
    side_warnings.extend(side::check(plan, base, fused, &mut findings)?);
    // The longest first, so that the threads finish together.
    comparisons.sort_by_key(|comparison| Reverse(comparison.count()));
    let threads = threads::count(plan.options.threads);
    let context = Context { cache: Cache::default(), options };
    let total = comparisons.iter().map(Comparison::bytes).sum();
    let meter = Meter::new(options.progress.as_deref(), total);
    let judge = |comparison| {
        judge::judge(comparison, &context).inspect(|_| meter.add(comparison.bytes())).map(Some)
    };
    let judgements =
        threads::filter_map(threads.min(comparisons.len()), comparisons.iter(), judge)?;
    options.proceed()?;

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
    // A stack of experts is reported once, with the finding of its worst expert.
    let mut seen = BTreeSet::new();
    findings
        .retain(|found| found.severity.is_infinite() || seen.insert(found.subject().to_owned()));

    let mut warnings = Vec::from_iter(inputs::explain(plan, base, fused, &mut findings)?);
    let mut warn = |what: &str, names: Vec<&String>| {
        if let Some(first) = names.first() {
            warnings.push(printable(&format!("{what} ({}, such as {first})", names.len())));
        }
    };
    warn("buffers that only one checkpoint stores were not compared", buffers.iter().collect());
    warn("the fused checkpoint lacks tensors that mlx-lm does not use", left_out.iter().collect());
    warn(
        "some updates are so small beside their rounding noise that a halved one could pass",
        noisy.into_iter().collect(),
    );
    if fused.catalog().config.text().is_none() && plan.config.text().is_some() {
        warnings.push("the fused checkpoint has no config.json that can be read".into());
    }
    warnings.extend(side_warnings);
    let median_retained = crate::plan::report::median(shares);
    Ok(Verification {
        findings,
        warnings: warnings.into(),
        compared: compared.len(),
        median_retained,
    })
}
