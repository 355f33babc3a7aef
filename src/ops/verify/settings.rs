//! The fields of a fused config that decide what the model does with its tensors.

use std::collections::BTreeSet;

use serde_json::Value;

use super::outcome::{Finding, FindingKind};
use crate::catalog::Catalog;
use crate::catalog::comparison::{Difference, differences};
use crate::io::json::{self, Object};
use crate::plan::Plan;
use crate::plan::tying::FLAG;

/// Fields without which the model gives the same outputs for one text.
const MINOR: [&str; 3] = ["pad_token_id", "bos_token_id", "problem_type"];

/// Adds a finding for each field that the plan changes and the fused config has otherwise, and for
/// each trainable setting that the fused config contradicts. Returns warnings.
pub fn check(plan: &Plan, fused: &Catalog, findings: &mut Vec<Finding>) -> Vec<String> {
    let configs =
        [&plan.config, &plan.base.config, &fused.config].map(|it| it.fields().ok().flatten());
    let [Some(wanted), Some(base), Some(found)] = configs else { return Vec::new() };
    let name = |it: &Difference| if it.is_rotary() { "rope".into() } else { it.field.clone() };
    let changed: BTreeSet<_> = differences(wanted, base).iter().map(name).collect();

    let mut warnings = Vec::new();
    for difference in differences(wanted, found) {
        let is_contradicted = !difference.found.is_null() || difference.is_rotary();
        let matters =
            changed.contains(&name(&difference)) || (difference.is_trainable() && is_contradicted);
        if !matters || is_checked_elsewhere(&difference) || is_met(&difference) {
            continue;
        }
        let show =
            |value: &Value| if value.is_null() { "nothing".into() } else { json::show(value) };
        let (found, wanted) = (show(&difference.found), show(&difference.wanted));
        let what = format!("in {} is {found}, and should be {wanted}", fused.config.name());
        if MINOR.contains(&&*difference.field) || may_be_default(&difference) {
            warnings.push(format!("{} {what}", difference.path()));
        } else {
            findings.push(Finding::new(FindingKind::WrongConfig, &difference.path(), what));
        }
    }
    warnings
}

/// A config need not state a setting for positions that is its class's default, which we do not know.
fn may_be_default(difference: &Difference) -> bool {
    let is_plain = difference.wanted.is_number() || difference.wanted.is_boolean();
    difference.found.is_null() && is_plain && difference.is_trainable() && !difference.is_token()
}

/// Tying, the vocabulary and the number of labels have checks of their own.
fn is_checked_elsewhere(difference: &Difference) -> bool {
    let Difference { field, wanted, found, .. } = difference;
    match field.as_str() {
        FLAG | "label2id" | "num_labels" => true,
        "vocab_size" => difference.is_of_text_model(),
        "id2label" => {
            let is_unnamed = |(id, label): (&String, &Value)| *label == format!("LABEL_{id}");
            let (wanted, found) = (wanted.as_object(), found.as_object());
            wanted.is_none_or(|labels| {
                labels.iter().all(is_unnamed) || labels.len() != found.map_or(2, Object::len)
            })
        }
        _ => false,
    }
}

/// A model may stop at more tokens than the main one. mlx-lm adds those of the generation config.
fn is_met(Difference { field, wanted, found, .. }: &Difference) -> bool {
    let main = wanted.get(0).unwrap_or(wanted);
    field == "eos_token_id"
        && (found == main || found.as_array().is_some_and(|it| it.contains(main)))
}
