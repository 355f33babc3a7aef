//! The fields of a fused config that decide how its tensors are loaded.

use serde_json::Value;

use super::outcome::{Finding, FindingKind as Kind};
use crate::catalog::Catalog;
use crate::catalog::config::Config;
use crate::codec::{has_quantized, is_quantized, skipped, traces};
use crate::plan::tying::{FLAG, TiedEmbeddings, Ties};
use crate::plan::{Plan, planner};

fn flags(config: &Config) -> Vec<bool> {
    config.all(FLAG).into_iter().filter_map(Value::as_bool).collect()
}

/// Adds to the findings about tensors.
pub fn check(plan: &Plan, fused: &Catalog, findings: &mut Vec<Finding>) {
    if let Some(pair) = Ties::of(&plan.base).embeddings
        && let Some(what) = wrong_tying(plan, &pair, fused, findings)
    {
        findings
            .retain(|found| (found.kind(), found.subject()) != (Kind::MissingTensor, &pair.head));
        findings.push(Finding::new(Kind::WrongTying, &pair.head, what));
    }
    if traces::is_declared(fused) && has_quantized(&plan.base) && !has_quantized(fused) {
        let what = "in config.json describes weights that are no longer quantized; remove it";
        findings.push(Finding::new(Kind::WrongConfig, "quantization_config", what));
    }
    let mut layers = planner::new_layers(&plan.steps, &plan.base);
    layers.retain(|module| !is_quantized(fused, &format!("{module}.weight")));
    if let Ok(Some(fields)) = fused.config.fields()
        && let Some(change) = skipped::add(fused, &layers, &mut fields.clone()).first()
    {
        let what =
            format!("in config.json takes a dense layer for a quantized one, unless {change}");
        findings.push(Finding::new(Kind::WrongConfig, "quantization_config", what));
    }
    for field in ["vocab_size", "id2label"] {
        let count = |config: &Config| match config.all(field).first()? {
            Value::Object(labels) => Some(labels.len() as u64),
            value => value.as_u64(),
        };
        let (before, found) = (count(&plan.base.config), count(&fused.config));
        // transformers leaves out a count that is its default.
        let is_default = |expected| field == "id2label" && expected == 2;
        if let Some(expected) = count(&plan.config)
            && found != Some(expected)
            && (found.is_some() || (before != Some(expected) && !is_default(expected)))
        {
            let found = found.map_or("nothing".into(), |count| count.to_string());
            let what = format!("in config.json counts {found}, and should count {expected}");
            findings.push(Finding::new(Kind::WrongConfig, field, what));
        }
    }
}

fn wrong_tying(
    plan: &Plan,
    pair: &TiedEmbeddings,
    fused: &Catalog,
    findings: &[Finding],
) -> Option<String> {
    let (found, embedding) = (flags(&fused.config), &pair.embedding);
    let says_tied = |flags: &[bool]| flags.contains(&true);
    // llama.cpp uses any head that is stored.
    let has_flag = plan.config.text().is_some() && plan.config.metadata().is_none();
    if plan.report.is_untied {
        let is_missing =
            |found: &Finding| (found.kind(), found.subject()) == (Kind::MissingTensor, &pair.head);
        let why =
            format!("must differ from {embedding}, since the adapter changes them differently");
        return if findings.iter().any(is_missing) {
            Some(format!("{why}, but it is not stored; fuse with lorafuse, which unties them"))
        } else if says_tied(&found) || (found.is_empty() && has_flag) {
            Some(format!("{why}, but loaders will tie them; set {FLAG} to false in config.json"))
        } else {
            None
        };
    }
    let has_no_head = Ties::of(fused).embeddings.is_some_and(|pair| !fused.has(&pair.head));
    if pair.is_tied == Some(false) && says_tied(&found) && !says_tied(&flags(&plan.config)) {
        Some(format!("is a tensor of its own, but config.json ties it; set {FLAG} to false"))
    } else if Ties::of(&plan.base).is_head_tied()
        && has_no_head
        && !found.is_empty()
        && !says_tied(&found)
    {
        Some(format!(
            "is neither stored nor tied to {embedding}; set {FLAG} to true in config.json"
        ))
        .filter(|_| found != flags(&plan.config))
    } else {
        None
    }
}
