//! Whether a verification was given what the fusion had, according to the fused model's record.

use super::outcome::{Finding, FindingKind as Kind};
use crate::common::error::Result;
use crate::common::words::listed;
use crate::container::Checkpoint;
use crate::ops::record;
use crate::plan::Plan;
use crate::record::Fusion;

/// Compares the fused model's record with the inputs. Against another base even a correct merge
/// looks wrong, so one finding that says so replaces all others. If the adapters or scales differ,
/// the findings stay, and a warning gives that as their likely cause.
pub fn explain(
    plan: &Plan,
    base: &Checkpoint,
    fused: &Checkpoint,
    findings: &mut Vec<Finding>,
) -> Result<Option<String>> {
    let [inherited, recorded] = [base, fused].map(|it| &it.catalog().provenance.record.fusions);
    // Another tool may copy the base's metadata, and the base's record with it. That part of the
    // record says nothing about this merge.
    let recorded = recorded.strip_prefix(&inherited[..]).unwrap_or(recorded);
    if findings.is_empty() || recorded.is_empty() {
        return Ok(None);
    }
    let given = record::fusion(plan, base)?;
    let has_given_adapter = |fusion: &&Fusion| {
        let mut adapters = fusion.adapters.iter();
        adapters.any(|one| given.adapters.iter().any(|it| it.fingerprint == one.fingerprint))
    };
    // The model may have been fused in several runs, each with a base of its own.
    let mut candidates: Vec<_> = recorded.iter().filter(has_given_adapter).collect();
    if candidates.is_empty() {
        candidates.extend(recorded);
    }
    let is_other = |fusion: &&Fusion| {
        fusion.base.stage == given.base.stage && fusion.base.fingerprint != given.base.fingerprint
    };
    if candidates.iter().all(is_other) {
        let name = candidates[0].base.name.as_ref().map(|name| format!(" ({name})"));
        let what = format!(
            "is not the one that the fused model was made from{}, as that model's record shows; the merge cannot be judged against another base, so verify again with that one",
            name.unwrap_or_default()
        );
        *findings = vec![Finding::new(Kind::OtherBase, "the base", what)];
        return Ok(None);
    }
    Ok((scaled_fingerprints(recorded) != scaled_fingerprints(&[given])).then(|| {
        let adapters = recorded.iter().flat_map(|fusion| &fusion.adapters);
        let adapters = adapters.map(|adapter| {
            format!("{} at the scale {}", adapter.name().unwrap_or("an adapter"), adapter.scale)
        });
        format!(
            "the fused model's record shows other adapters or scales than those given: {}",
            listed(adapters)
        )
    }))
}

fn scaled_fingerprints(fusions: &[Fusion]) -> Vec<(&str, u64)> {
    let adapters = fusions.iter().flat_map(|fusion| &fusion.adapters);
    let mut pairs: Vec<_> = adapters.map(|it| (it.fingerprint(), it.scale.to_bits())).collect();
    pairs.sort_unstable();
    pairs
}
