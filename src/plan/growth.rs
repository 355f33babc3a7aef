//! Spends a budget of extra bytes on wider codes, where they remove the most noise.
//!
//! docs/quantization.md has the rule, and the measurements that it rests on.

use super::stack::Stack;
use super::step::Step;
use crate::catalog::{Catalog, Entry};
use crate::codec::Storage;
use crate::common::error::{Result, ensure};
use crate::common::{names, options};
use crate::family::{experts, layers};

/// One weight's move from a format to the next wider one.
struct Widening {
    step: usize,
    from: Storage,
    to: Storage,
    bytes: u64,
    /// The harm that it removes, for each of those bytes.
    worth: f64,
}

/// The choice is made over the whole model, so that its stages agree with each other.
pub fn check_sees_whole_model(catalog: &Catalog) -> Result<()> {
    ensure!(
        catalog.is_whole && !catalog.entries.values().any(|it| matches!(it, Entry::Absent(_))),
        InvalidArgument,
        "{} chooses among all of a model's weights, and only a part of this one is here; plan from the whole checkpoint, or drop it",
        options::max_growth()
    );
    Ok(())
}

/// Widens some of the weights that change, by at most `share` of the bytes of all the steps. If it
/// can widen none, it returns a warning.
pub fn widen(steps: &mut [Step], share: f64, catalog: &Catalog) -> Option<String> {
    let stack = Stack::of(catalog).ok();
    let mut widenings = Vec::new();
    for (index, step) in steps.iter().enumerate().filter(|(_, step)| can_widen(step)) {
        let formats: Vec<_> = (1..=8).filter_map(|bits| wider(step, bits)).collect();
        for &[(from, old), (to, new)] in formats.array_windows() {
            let bytes = to.bytes(&step.shape).saturating_sub(from.bytes(&step.shape));
            // The noise of keeping a small update is in proportion to the gap between levels.
            let harm = sensitivity(&step.name, stack.as_ref()) * (old - new);
            widenings.push(Widening { step: index, from, to, bytes, worth: harm / bytes as f64 });
        }
    }
    widenings.sort_by(|one, other| other.worth.total_cmp(&one.worth));

    let budget = (share * steps.iter().map(Step::output_bytes).sum::<u64>() as f64) as u64;
    let mut spent = 0;
    let limit = if widenings.is_empty() { "in its format" } else { "within that share" };
    for Widening { step, from, to, bytes, .. } in widenings {
        if steps[step].to == from && spent + bytes <= budget {
            steps[step].to = to;
            spent += bytes;
        }
    }
    (share > 0.0 && spent == 0).then(|| {
        let option = options::max_growth_of(share);
        format!("{option} has no effect, as no changed weight can be widened {limit}")
    })
}

/// Loaders stack the experts that are stored one by one, so those must keep one format.
pub fn can_widen(step: &Step) -> bool {
    let is_lone_expert = step.shape.len() == 2 && experts::is_in_experts(&step.name);
    !step.is_copy() && !is_lone_expert && wider(step, 8).is_some_and(|(it, _)| it != step.to)
}

/// The step's format at a width that it has and that is no less than its own, with the relative gap
/// between its levels.
fn wider(step: &Step, bits: usize) -> Option<(Storage, f64)> {
    step.to.quantization().filter(|own| own.bits() <= bits)?;
    let format = step.to.updated(Some(bits)).ok().filter(|it| it.check(step.cols).is_ok())?;
    Some((format, 0.5_f64.powi(bits as i32)))
}

/// How much the same relative noise in a whole weight harms the model's predictions.
fn sensitivity(key: &str, stack: Option<&Stack>) -> f64 {
    let place = stack.and_then(|stack| Some((stack.layer_of(key)?, stack.count)));
    let of_place = match place {
        Some((layer, count)) if layer + 1 == count => 4.0,
        Some((0, _)) => 2.0,
        _ => 1.0,
    };
    if layers::is_query_or_key(names::parent(key)) { of_place / 3.0 } else { of_place }
}
