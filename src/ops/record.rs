//! The record of a planned fusion, which an export writes and a verification compares.

use std::collections::BTreeSet;

use crate::common::error::Result;
use crate::container::Checkpoint;
use crate::plan::step::Step;
use crate::plan::{Plan, provenance};
use crate::record::{Base, FusedAdapter, Fusion, fingerprint};

/// The base's record with this fusion added, or `None` if neither has any adapters.
pub fn text(plan: &Plan, base: &Checkpoint) -> Result<Option<String>> {
    let mut record = base.catalog().provenance.record.clone();
    if !plan.members.is_empty() {
        record.fusions.push(fusion(plan, base)?);
    }
    Ok((!record.fusions.is_empty()).then(|| record.text()))
}

pub fn fusion(plan: &Plan, base: &Checkpoint) -> Result<Fusion> {
    let adapters = plan.members.iter().map(|member| {
        let fingerprint = member.contents.fingerprint(plan.options.threads)?;
        Ok(FusedAdapter { name: member.contents.name.clone(), fingerprint, scale: member.weight })
    });
    Ok(Fusion { base: describe_base(plan, base)?, adapters: adapters.collect::<Result<_>>()? })
}

fn describe_base(plan: &Plan, base: &Checkpoint) -> Result<Base> {
    let catalog = base.catalog();
    // The fingerprint of a stage covers only its own tensors, as the shards of other stages may be
    // absent.
    let inputs = || plan.steps.iter().flat_map(Step::inputs).map(|part| part.name);
    let stage: Option<BTreeSet<_>> = plan.is_stage().then(|| inputs().collect());
    let stage = stage.filter(|names| names.len() < catalog.entries.len());
    let names = catalog.names().filter(|it| stage.as_ref().is_none_or(|names| names.contains(*it)));
    let tensors = names.filter_map(|name| base.tensor(name).ok());
    Ok(Base {
        name: provenance::base_name(catalog),
        fingerprint: fingerprint::of(tensors, plan.options.threads)?,
        stage: stage.map(|names| fingerprint::of_names(names.iter().map(String::as_str))),
    })
}
