//! The two ways to compute a block: our kernels on the CPU, or MLX's stock operations anywhere.

use std::ops::Range;

use crate::common::dtype::DType;
use crate::common::error::{Result, bail};
use crate::mlx::kernel::{self, Block, Format, Fused, InstructionSet, Rounding, Sums, Terms};
use crate::mlx::{Array, Device, Tensor};
use crate::plan::step::Step;

/// The rows of a dense weight that the kernels compute together: `kStrip` in cpp/kernel/kernel.h.
const DENSE_STRIP: usize = 12;
/// The same for a quantized weight: `kTileRows`.
pub const QUANTIZED_STRIP: usize = 16;

#[derive(Clone, Copy, Debug)]
pub enum Backend {
    Kernel(InstructionSet),
    /// It takes only dense weights. Tests also use it as a reference for the kernels.
    Stock(Device),
}

impl Backend {
    pub fn for_device(device: Device) -> Self {
        if device == Device::Cpu {
            Self::Kernel(InstructionSet::best())
        } else {
            Self::Stock(device)
        }
    }

    /// The back end for one step. The kernels take every quantized weight, because MLX has no
    /// operation for our rounding, and every step that only converts a type.
    pub fn for_step(self, step: &Step) -> Self {
        match self {
            Self::Stock(_) if is_quantized(step) || step.edits.is_empty() => {
                Self::for_device(Device::Cpu)
            }
            _ => self,
        }
    }

    /// Divides some of a step's rows into blocks, at places that both of its formats allow.
    pub fn blocks(self, step: &Step, rows: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        // A block should fit in the processor's cache, or else be large enough to occupy a GPU.
        let values = if matches!(self, Self::Stock(Device::Gpu)) { 1 << 22 } else { 1 << 19 };
        let strip = if is_quantized(step) { QUANTIZED_STRIP } else { DENSE_STRIP };
        let size = Self::block_rows(step, values, strip);
        let matrix = step.matrix();
        cut(rows, size, move |row| {
            step.from.may_end_block(matrix, row) && step.to.may_end_block(matrix, row)
        })
    }

    /// How many rows make a block of at most this many values, in whole strips if it has any.
    pub fn block_rows(step: &Step, values: usize, strip: usize) -> usize {
        // A block comes with its rows of the left factor, which may be the longer ones.
        let ranks = step.edits.iter().filter_map(|edit| edit.update.rank());
        let most = (values / ranks.fold(step.cols, usize::max)).max(1);
        if most < strip { most } else { most / strip * strip }
    }

    /// The instruction set for what only the kernels can do.
    pub fn instruction_set(self) -> InstructionSet {
        if let Self::Kernel(set) = self { set } else { InstructionSet::best() }
    }

    /// The rows of a right factor, laid out as [`Terms::product`] needs them here.
    pub fn right_factor(self, rows: &[&[f32]], cols: usize) -> Result<Tensor> {
        match self {
            Self::Kernel(_) => kernel::pack(rows, cols),
            Self::Stock(_) => Tensor::from_f32(&rows.concat(), &[rows.len(), cols]),
        }
    }

    pub fn fuse(
        self,
        block: Block,
        terms: &Terms,
        to: Format,
        rounding: &Rounding,
    ) -> Result<Fused> {
        let device = match self {
            Self::Kernel(set) => return kernel::fuse(set, block, terms, to, rounding),
            Self::Stock(device) => device,
        };
        let Some(dtype) = to.dense_dtype() else {
            bail!(InvalidArgument, "MLX's stock operations cannot write {to:?}")
        };
        let Applied { weight, change, target } = apply(device, &block, terms)?;
        let data = target.astype(dtype)?.eval()?;
        let stored = data.to_array()?.on(device)?.astype(DType::F32)?;
        let moved = stored.subtract(&weight)?;
        let off = moved.subtract(&change)?;
        let total = |values: Array| -> Result<f64> { Ok(sums(&values, 1)?.iter().sum()) };
        let sums = Sums {
            kept: total(moved.multiply(&change)?)?,
            update: total(change.multiply(&change)?)?,
            error: total(off.multiply(&off)?)?,
        };
        // A GPU's fast arithmetic may assume that there are no infinities, so the CPU looks for them.
        let is_finite = data.to_f32()?.iter().fold(true, |all, value| all & value.is_finite());
        Ok(Fused { data, sums, is_finite })
    }

    /// The sum of the squares of each row or column of the block with the terms applied.
    pub fn square_sums(self, block: &Block, terms: &Terms, by_column: bool) -> Result<Vec<f64>> {
        match self {
            Self::Kernel(set) => kernel::square_sums(set, block, terms, by_column),
            Self::Stock(device) => {
                let target = apply(device, block, terms)?.target;
                sums(&target.multiply(&target)?, usize::from(!by_column))
            }
        }
    }
}

fn is_quantized(step: &Step) -> bool {
    step.from.is_quantized() || step.to.is_quantized()
}

/// Cuts rows into blocks of `size`, and extends each one until it `may_end`.
pub fn cut(
    mut rows: Range<usize>,
    size: usize,
    may_end: impl Fn(usize) -> bool,
) -> impl Iterator<Item = Range<usize>> {
    std::iter::from_fn(move || {
        let end = (rows.start + size..rows.end).find(|row| may_end(*row)).unwrap_or(rows.end);
        let block = std::mem::replace(&mut rows.start, end)..end;
        (!block.is_empty()).then_some(block)
    })
}

struct Applied {
    weight: Array,
    change: Array,
    target: Array,
}

fn apply(device: Device, block: &Block, terms: &Terms) -> Result<Applied> {
    let array = |tensor: &Tensor| tensor.to_array()?.on(device);
    let sum = |parts: Vec<Array>| {
        parts.into_iter().map(Ok).reduce(|sum, part| sum?.add(&part?)).transpose()
    };
    let shape = [block.rows, block.cols];
    let weight = array(&block.data)?.astype(DType::F32)?;

    let product =
        terms.product.iter().map(|(left, right)| exact_matmul(&array(left)?, &array(right)?));
    let added = match sum(product.chain(terms.extra.iter().map(array)).collect::<Result<_>>()?)? {
        Some(added) => added,
        None => Array::from_f32(&[0.0], &[])?.on(device)?.broadcast_to(&shape)?,
    };

    let gains =
        terms.row_gain.iter().chain(&terms.col_gain).map(|gain| array(gain)?.broadcast_to(&shape));
    let (change, target) = match sum(gains.collect::<Result<_>>()?)? {
        Some(gain) => (
            weight.multiply(&gain.add_scalar(-1.0)?)?.add(&added)?,
            weight.multiply(&gain)?.add(&added)?,
        ),
        None => (added.clone(), weight.add(&added)?),
    };
    Ok(Applied { weight, change, target })
}

/// Newer GPUs multiply f32 matrices as TF32, which keeps 11 bits of each input. Splitting each
/// factor into its leading bits and the remainder restores nearly all of f32's.
fn exact_matmul(left: &Array, right: &Array) -> Result<Array> {
    let split = |factor: &Array| -> Result<_> {
        let high = factor.astype(DType::BF16)?.astype(DType::F32)?;
        Ok((factor.subtract(&high)?, high))
    };
    let ((left_low, left_high), (right_low, right_high)) = (split(left)?, split(right)?);
    let corrections =
        left_high.concatenate(&left_low, 1)?.matmul(&right_low.concatenate(right, 0)?)?;
    left_high.matmul(&right_high)?.add(&corrections)
}

fn sums(values: &Array, axis: usize) -> Result<Vec<f64>> {
    Ok(values.sum(axis)?.eval()?.to_f32()?.into_iter().map(f64::from).collect())
}

#[cfg(test)]
mod tests;
