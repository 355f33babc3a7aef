//! Gives the weight's own values to the updates that are worked out from them.

use std::ops::Range;

use super::not_finite::not_finite;
use super::worker::Worker;
use crate::common::dtype::DType;
use crate::common::error::Result;
use crate::mlx::kernel::{Block, Format, Rounding, Terms};
use crate::plan::step::Edit;
use crate::update::factor::dense::{Dense, gather};
use crate::update::term::{Derive, Mix, Patch, Product};
use crate::update::weight::{Visit, Weight};

/// The values of a block that starts at row `first` of the step.
pub fn decode(worker: &Worker, block: Block, first: usize) -> Result<Dense> {
    let (rows, cols, to) = (block.rows, block.cols, Format::Dense(DType::F32));
    let decoded = worker.backend.fuse(block, &Terms::default(), to, &Rounding::default())?;
    let values: &[f32] = bytemuck::cast_slice(decoded.data.bytes());
    if !values.iter().fold(true, |all, value| all & value.is_finite()) {
        return Err(not_finite(worker, first..first + rows));
    }
    let mut dense = Dense::zeros(rows, cols)?;
    dense.values.copy_from_slice(values);
    Ok(dense)
}

fn read(worker: &Worker, rows: Range<usize>) -> Result<Dense> {
    decode(worker, worker.read(rows.clone())?, rows.start)
}

/// Lets an edit make its passes over the weight, a block at a time.
pub fn derive(worker: &Worker, edit: &Edit, derive: Derive) -> Result<Product> {
    let pass = |visit: Visit| {
        worker.backend.blocks(worker.step, edit.rows.clone()).try_for_each(|rows| {
            visit(&Vec::from_iter(edit.own_rows(rows.clone())), &read(worker, rows)?)
        })
    };
    derive(&Weight { pass: &pass, usage: edit.usage(worker.step.cols, worker.cache) })
}

/// The change that an edit makes to a block which starts at row `first`, before the caller's scale.
pub fn change(
    worker: &Worker,
    edit: &Edit,
    block: &Block,
    first: usize,
    reach: usize,
    mix: &Mix,
) -> Result<Dense> {
    let (rows, cols) = (edit.own_rows(first..first + block.rows), block.cols);
    if !edit.transposed {
        let (outputs, values) = (&Vec::from_iter(rows), &decode(worker, block.clone(), first)?);
        return mix(&Patch { outputs, inputs: 0..cols, wanted: 0..cols, values });
    }
    // The stored rows are inputs, so the block is read again with the rest of its runs.
    let Range { start, end } = edit.rows;
    let may_cut = |row: &usize| {
        (row - start).is_multiple_of(reach)
            && worker.step.from.may_end_block(worker.step.matrix(), *row)
    };
    let around = (start..=first).rfind(may_cut).unwrap_or(start)
        ..(first + block.rows..end).find(may_cut).unwrap_or(end);
    let (outputs, inputs) = (&Vec::from_iter(0..cols), edit.own_rows(around.clone()));
    let values = &read(worker, around.clone())?.transposed()?;
    let change = mix(&Patch { outputs, inputs, wanted: rows, values })?;
    gather(&change.values[first - around.start..], block.rows, cols, [1, change.cols])
}
