//! Whether a comparison shows a right merge, and if not, which mistake.

use super::compare::{Comparison, Context, Tally};
use super::outcome::{Finding, FindingKind as Kind};
use crate::common::error::Result;
use crate::common::options;

/// How far the retained share may be from 1, apart from noise. Rounding to the nearest bf16 or
/// 8-bit code costs an ordinary update less than this.
const DRIFT: f64 = 0.25;
/// Standard deviations of noise. A model has thousands of weights, and each must pass.
const DEVIATIONS: f64 = 5.0;

#[derive(Default)]
pub struct Judgement {
    pub finding: Option<Finding>,
    pub retained: Option<f64>,
    /// Whether it passed, but half of the update could have passed too.
    pub is_noisy: bool,
}

/// How far quantizing a dense base may move the retained share, other than by chance.
fn bias_of_quantizing(comparison: &Comparison, tally: &Tally) -> f64 {
    if comparison.source.storage.is_quantized() || !comparison.fused.storage.is_quantized() {
        return 0.0;
    }
    // Rounding shrinks a weight by up to its relative squared error, which counts against an update
    // that scales the weight, as DoRA's does.
    let shrinking = tally.error / tally.size * tally.along.abs();
    // Many 16-bit values lie midway between two levels, where the least update decides the code.
    let ties = if tally.drift > 0.0 { tally.overlap / 256.0 } else { 0.0 };
    (shrinking + ties) / tally.update
}

/// Where the bounds come from the fused weight's own scales, far too large a scale would excuse
/// any value. No grid that suits its values leaves an error of this size.
fn is_too_coarse(comparison: &Comparison, tally: &Tally) -> bool {
    let storage = comparison.fused.storage;
    let format = storage.scaled().and(storage.quantization());
    format.is_some_and(|it| tally.error > tally.size * 3.6 / f64::from(1 << it.bits()))
}

fn is_right(comparison: &Comparison, tally: &Tally) -> bool {
    // Floats are rounded to the nearest value and not at random, so chance cannot explain the loss
    // of nearly all of an update.
    let least = if comparison.fused.storage.is_quantized() { f64::MIN } else { DRIFT };
    let is_kept = |share: f64| {
        tally.is_changed
            && share >= least
            && (share - 1.0).abs()
                <= DRIFT + DEVIATIONS * tally.noise() + bias_of_quantizing(comparison, tally)
    };
    tally.wrong == 0 && !is_too_coarse(comparison, tally) && tally.retained().is_none_or(is_kept)
}

pub fn judge(comparison: &Comparison, context: &Context) -> Result<Judgement> {
    let Comparison { name, source, fused, .. } = comparison;
    let is_whole = comparison.count() == source.shape.iter().product::<usize>();
    let is_copy = comparison.edits.is_empty() && is_whole && comparison.is_plain();
    if is_copy && source.has_same_bytes(fused, context.options)? {
        return Ok(Judgement::default());
    }
    if !(source.can_decode() && fused.can_decode()) {
        let finding = if !source.is_stored_like(fused) {
            let (found, expected) = (fused.storage, source.storage);
            let why = format!("is {found}, which cannot be compared with {expected}");
            Finding::new(Kind::NotCompared, name, why)
        } else if comparison.is_bystander {
            Finding::new(Kind::ChangedBystander, name, "differs from the base's")
        } else {
            Finding::new(Kind::WrongValues, name, "differs from the adapter's")
        };
        return Ok(Judgement { finding: Some(finding), ..Judgement::default() });
    }

    let tally = comparison.tally(context)?;
    let retained = tally.retained();
    if is_right(comparison, &tally) {
        let is_noisy = retained.is_some()
            && DRIFT + DEVIATIONS * tally.noise() + bias_of_quantizing(comparison, &tally) >= 0.5
            && tally.update < 4.0 * tally.allowed;
        return Ok(Judgement { finding: None, retained, is_noisy });
    }
    let (kind, mut what) = diagnose(comparison, &tally, context)?;
    if comparison.has_gained_one {
        what += " (conversion to MLX adds 1 to it)";
    }
    if let Some(portion) = &comparison.portion {
        what = format!(
            "in rows {:?} of {} {what}",
            portion.fused_rows(comparison.rows.clone()),
            portion.key
        );
    } else if !is_whole {
        what = format!("in rows {:?} {what}", comparison.rows);
    }
    let mut finding = Finding::new(kind, name, what);
    finding.retained = retained;
    // `min` also turns NaN into the greatest size.
    finding.severity = (tally.error / tally.size).sqrt().min(f64::MAX);
    Ok(Judgement { finding: Some(finding), retained, is_noisy: false })
}

fn diagnose(comparison: &Comparison, tally: &Tally, context: &Context) -> Result<(Kind, String)> {
    if tally.wrong == 0 && is_too_coarse(comparison, tally) {
        let share = 100.0 * (tally.error / tally.size).sqrt();
        let what = format!("has so coarse a grid that its error is {share:.0}% of its size");
        return Ok((Kind::WrongValues, what));
    }
    if comparison.is_bystander {
        let values = wrong_values(comparison, tally);
        return Ok((Kind::ChangedBystander, format!("is changed by no adapter, but {values}")));
    }
    if is_transposed(comparison, context)? {
        let what = "has the transpose of its update; the merge mistook the weight's layout";
        return Ok((Kind::Transposed, what.into()));
    }
    if is_not_replaced(comparison, context)? {
        return Ok((Kind::MissingUpdate, "is still the base's, and not the adapter's".into()));
    }
    let (storage, is_within) = (comparison.fused.storage, tally.wrong == 0);
    // Whether the tensor holds a multiple of the update. It does if rounding explains the error
    // that remains once the update is given the scale that fits best.
    let is_a_multiple = |share: &f64| {
        let residual = tally.error - tally.drift * tally.drift / tally.update;
        is_within
            || (residual <= tally.allowed + 1e-9 * tally.error
                && (share - 1.0).abs() > 0.01 + DEVIATIONS * tally.noise())
    };
    let Some(share) = tally.retained().filter(is_a_multiple) else {
        let values = wrong_values(comparison, tally);
        return Ok((Kind::WrongValues, format!("is wrong: {values}")));
    };
    // Quantizing a weight again changes some of its values, even if that erases the update. So a
    // quantized weight with no change at all was skipped.
    let was_skipped = !tally.is_changed && storage.is_quantized();
    Ok(if was_skipped || (!is_within && share.abs() < 0.05) {
        (Kind::MissingUpdate, "does not have its update".into())
    } else if is_within && share < 1.0 {
        let remedy =
            if storage.is_quantized() { options::dequantize() } else { options::dtype_f32() };
        let what = format!(
            "has {share:.2} of its update: rounding to {storage} took the rest, or it was never added; fuse with lorafuse, if need be with {remedy}"
        );
        (Kind::RoundedAway, what)
    } else {
        let what = format!("has {share:.2} times its update; check the scale of the merge");
        (Kind::WrongScale, what)
    })
}

fn is_transposed(comparison: &Comparison, context: &Context) -> Result<bool> {
    let Comparison { rows, cols, edits, .. } = comparison;
    let can_flip = rows.len() == *cols
        && edits.iter().all(|edit| edit.rows == *rows && edit.update.fits_transposed(*cols));
    if edits.is_empty() || !can_flip {
        return Ok(false);
    }
    let flipped = comparison.clone().with_edits_flipped().tally(context)?;
    Ok(is_right(comparison, &flipped) && flipped.retained().is_some_and(|share| share > 0.5))
}

fn is_not_replaced(comparison: &Comparison, context: &Context) -> Result<bool> {
    let base = comparison.replaced.clone();
    let Some(source) =
        base.filter(|base| base.shape == comparison.source.shape && base.can_decode())
    else {
        return Ok(false);
    };
    let untouched =
        Comparison { source, is_bystander: true, edits: Vec::new(), ..comparison.clone() };
    Ok(untouched.tally(context)?.wrong == 0)
}

fn wrong_values(comparison: &Comparison, tally: &Tally) -> String {
    let (mut rest, mut index) = (tally.worst.position, comparison.fused.shape.clone());
    for length in index.iter_mut().rev() {
        (rest, *length) = (rest / *length, rest % *length);
    }
    let (wrong, count) = (tally.wrong, comparison.count());
    let (found, expected) = (tally.worst.found as f32, tally.worst.expected as f32);
    format!(
        "it is off in {wrong} of {count} values; {index:?} is {found}, and should be {expected}"
    )
}
