//! Chooses, in each group of a quantised weight, the column whose update is stored most exactly.
//!
//! A few input channels carry activations far larger than the rest, and rounding noise in their
//! columns does most of the harm. With no data to run, there are two signs of such a channel: the
//! weights that feed it are large, and its own column is unusually large or small.

use std::ops::Range;

use super::terms::column_square_sums;
use super::{Worker, jobs};
use crate::DType;
use crate::error::Result;
use crate::mlx::Tensor;
use crate::mlx::kernel::Terms;
use crate::plan::step::Step;
use crate::storage::Storage;

/// An anchor adds noise to the rest of its group, so it must stand out by this much.
const UNUSUAL: f64 = 5.0;

/// The position of each group's anchor, or -1, for a run of the step's rows.
pub fn choose(worker: &Worker, rows: Range<usize>) -> Result<Option<Tensor>> {
    let (Storage::Affine { group, .. }, true) = (worker.step.to, worker.step.has_anchors()) else {
        return Ok(None);
    };
    let own = over_median(column_square_sums(worker, rows, None)?);
    let mut scores: Vec<_> = own.map(|ratio| ratio.max(ratio.recip())).collect();
    // A caller's map need not hold the weights that do not change.
    let is_held =
        |step: &&Step| step.inputs().iter().all(|part| worker.base.origin(&part.name).is_ok());
    for step in worker.step.feeders.iter().filter(is_held) {
        let ratios = over_median(row_square_sums(&Worker { step, ..*worker })?);
        scores.iter_mut().zip(ratios).for_each(|(score, ratio)| *score *= ratio);
    }
    let anchor = |group: &[f64]| {
        let unusual = group.iter().enumerate().filter(|(_, score)| **score > UNUSUAL);
        unusual.max_by(|one, other| one.1.total_cmp(other.1)).map_or(-1, |(at, _)| at as i8)
    };
    let anchors: Vec<_> = scores.chunks(group).map(anchor).collect();
    Tensor::from_bytes(DType::I8, &[anchors.len()], bytemuck::cast_slice(&anchors)).map(Some)
}

fn over_median(values: Vec<f64>) -> impl Iterator<Item = f64> {
    let median = *values.clone().select_nth_unstable_by(values.len() / 2, f64::total_cmp).1;
    values.into_iter().map(move |value| value / median)
}

fn row_square_sums(worker: &Worker) -> Result<Vec<f64>> {
    let mut sums = Vec::new();
    for rows in jobs::blocks(0..worker.step.rows(), worker.step.cols, worker.backend) {
        sums.extend(worker.backend.square_sums(&worker.read(rows)?, &Terms::default(), false)?);
    }
    Ok(sums)
}
