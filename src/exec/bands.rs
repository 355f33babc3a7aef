//! Computes a band of rows whose scales span blocks. A first pass finds the range of the updated
//! values in each cell, the grids are fitted to those, and a second pass rounds.

use std::ops::Range;
use std::sync::Arc;

use super::jobs::Run;
use super::not_finite::not_finite;
use super::worker::Worker;
use crate::codec::scaled::{Grid, Ranges};
use crate::common::dtype::DType;
use crate::common::error::{Result, error};
use crate::mlx::Tensor;
use crate::mlx::cells::Change;
use crate::mlx::kernel::{Block, Format, Rounding, Sums, Terms};

/// At most this many values of a band are kept for the second pass. The rest are computed again.
const KEPT: usize = 1 << 20;
const F32: Format = Format::Dense(DType::F32);

/// A block before and after its update, in f32, and its old codes.
struct Updated {
    weights: Tensor,
    targets: Tensor,
    codes: Vec<u8>,
    has_gain: bool,
}

pub fn compute(worker: &Worker, blocks: &[(Arc<Run>, Range<usize>)]) -> Result<Sums> {
    let (step, set) = (worker.step, worker.backend.instruction_set());
    let weight = step.to.scaled().ok_or_else(|| error!(Mlx, "{} has no bands", step.to))?;
    let (inputs, outputs, cols) = (step.inputs(), step.outputs(), step.cols);
    let read = worker.reader(&inputs);
    let write =
        |part: usize, offset, bytes: &[u8]| worker.sink.write(&outputs[part].name, offset, bytes);
    let band = blocks[0].1.start..blocks[blocks.len() - 1].1.end;
    let is_on_grid = step.from == step.to;
    let old = match is_on_grid {
        true => Grid::read(weight, &read, &band).map_err(|error| worker.in_weight(error))?,
        false => Grid::blank(weight, &band),
    };

    let update = |run: &Run, rows: &Range<usize>| {
        let mut codes = Vec::new();
        let block = if is_on_grid {
            Block::read(rows.len(), cols, F32, |bytes| {
                let values = bytemuck::cast_slice_mut(bytes);
                codes = old.decode_window(&read, set, [rows.clone(), 0..cols], values)?;
                Ok(())
            })?
        } else {
            codes.resize(rows.len() * cols, 0);
            worker.read(rows.clone())?
        };
        let terms = run.prepare(worker)?.terms(worker, &block, rows.start)?;
        let apply =
            |terms: &Terms| worker.backend.fuse(block.clone(), terms, F32, &Rounding::default());
        let fused = apply(&terms)?;
        if !fused.is_finite {
            return Err(not_finite(worker, rows.clone()));
        }
        let weights = if is_on_grid { block.data.clone() } else { apply(&Terms::default())?.data };
        Ok(Updated { weights, targets: fused.data, codes, has_gain: terms.row_gain.is_some() })
    };

    let (mut ranges, mut kept) = (Ranges::of(&old), Vec::new());
    for (run, rows) in blocks {
        let updated = update(run, rows)?;
        let targets = bytemuck::cast_slice(updated.targets.bytes());
        old.with_cells(set, [rows.clone(), 0..cols], |cells| {
            cells.widen_ranges(targets, &mut ranges.lows, &mut ranges.highs)
        })?;
        ranges.may_be_smaller |= updated.has_gain;
        // The second pass goes backwards, since the last blocks are still in the cache.
        kept.push(
            ((band.end - rows.start) * cols <= KEPT || rows.end == band.end).then_some(updated),
        );
    }

    let (grid, mut sums) = (ranges.fit(&old), Sums::default());
    for ((run, rows), kept) in blocks.iter().zip(kept).rev() {
        let Updated { weights, targets, mut codes, .. } =
            kept.map_or_else(|| update(run, rows), Ok)?;
        // With the old codes in the seed, fusing an adapter a second time does not repeat its draws.
        let seed = run.prepare(worker)?.rounding(0).seed;
        let change = Change {
            weights: bytemuck::cast_slice(weights.bytes()),
            targets: bytemuck::cast_slice(targets.bytes()),
            is_on_grid,
            seed: xxhash_rust::xxh3::xxh3_64_with_seed(&codes, seed),
            first: (rows.start * cols) as u64,
        };
        let rounded =
            grid.with_cells(set, [rows.clone(), 0..cols], |it| it.round(&change, &mut codes))?;
        sums += rounded.ok_or_else(|| not_finite(worker, rows.clone()))?;
        weight.write_codes(&write, rows.clone(), &codes)?;
    }
    grid.write(&write).map(|()| sums)
}
