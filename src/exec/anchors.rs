//! Chooses anchors. An anchor is the one column of a quantization group whose update is stored
//! almost exactly, at the cost of a little more noise in the group's other columns.
//!
//! A few input channels carry far larger activations than the rest, and rounding noise in their
//! columns does most of the harm. No model runs here, but the weights show two signs of such a
//! channel: its own column is unusually large or small, and the weights that produce it are large.

use std::ops::Range;

use super::worker::Worker;
use crate::common::dtype::DType;
use crate::common::error::Result;
use crate::mlx::Tensor;
use crate::mlx::kernel::Terms;
use crate::plan::step::Step;

/// The score that a column must pass to be worth the noise that an anchor adds. A typical one has 1.
const UNUSUAL: f64 = 5.0;

/// For a run of the step's rows, the position of the anchor in each group, or -1 if it has none.
pub fn choose(worker: &Worker, rows: Range<usize>) -> Result<Option<Tensor>> {
    let Some(group_size) = worker.step.anchor_group() else { return Ok(None) };
    let own = over_median(worker.column_square_sums(rows, |_| Ok(Terms::default()))?);
    let mut scores: Vec<_> = own.map(|ratio| ratio.max(ratio.recip())).collect();
    // A caller's map need not hold the weights that do not change.
    let is_held =
        |step: &&Step| step.inputs().iter().all(|part| worker.base.origin(&part.name).is_ok());
    for step in worker.step.upstream.iter().filter(is_held) {
        let ratios = over_median(Worker { step, ..*worker }.row_square_sums()?);
        scores.iter_mut().zip(ratios).for_each(|(score, ratio)| *score *= ratio);
    }
    let anchor = |group: &[f64]| {
        let unusual = group.iter().enumerate().filter(|(_, score)| **score > UNUSUAL);
        unusual.max_by(|one, other| one.1.total_cmp(other.1)).map_or(-1, |(at, _)| at as i16)
    };
    let anchors: Vec<_> = scores.chunks(group_size).map(anchor).collect();
    Tensor::from_bytes(DType::I16, &[anchors.len()], bytemuck::cast_slice(&anchors)).map(Some)
}

/// Each value divided by the median of all.
fn over_median(values: Vec<f64>) -> impl Iterator<Item = f64> {
    let median = *values.clone().select_nth_unstable_by(values.len() / 2, f64::total_cmp).1;
    values.into_iter().map(move |value| value / median)
}
