//! Our own kernels. They trust every size that they are given, so all are checked here.

mod format;

use std::sync::LazyLock;

use cxx::UniquePtr;

pub use super::ffi::InstructionSet;
use super::tensor::Memory;
use super::{Buffer, Tensor, checked, ffi};
use crate::common::dtype::DType;
use crate::common::error::{Result, ensure};
use crate::common::limits;
pub use format::{AFFINE_BITS, AFFINE_GROUP_SIZES, Format};

/// Columns in one panel of a packed factor: `kPanel` in cpp/kernel/kernel.h.
const PANEL: usize = 64;

impl InstructionSet {
    /// The instruction sets that this processor has, with the fastest last.
    pub fn available() -> &'static [Self] {
        static SETS: LazyLock<Vec<InstructionSet>> = LazyLock::new(|| {
            let all = [InstructionSet::Baseline, InstructionSet::Avx2, InstructionSet::Avx512];
            all.into_iter().filter(|set| ffi::can_run(*set).unwrap_or(false)).collect()
        });
        &SETS
    }

    /// The fastest of those. The benchmark sets `LORAFUSE_DISABLE_AVX512` to time AVX2 as well.
    pub fn best() -> Self {
        static BEST: LazyLock<InstructionSet> = LazyLock::new(|| {
            let is_disabled =
                std::env::var_os("LORAFUSE_DISABLE_AVX512").is_some_and(|it| it == "1");
            let mut sets = InstructionSet::available().iter().copied();
            sets.rfind(|set| !is_disabled || *set != InstructionSet::Avx512)
                .unwrap_or(InstructionSet::Baseline)
        });
        *BEST
    }
}

/// Some rows of a weight, as stored.
#[derive(Clone)]
pub struct Block {
    pub rows: usize,
    pub cols: usize,
    pub format: Format,
    /// A dense block has the shape `[rows, cols]`. Any other is a vector of bytes.
    pub data: Tensor,
}

impl Block {
    /// Has `fill` write the block's bytes straight into MLX's memory.
    pub fn read(
        rows: usize,
        cols: usize,
        format: Format,
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<Self> {
        let len = format.bytes(rows, cols)?;
        let buffer = match format.dense_dtype() {
            Some(dtype) => Buffer::new(dtype, &[rows, cols])?,
            None => Buffer::new(DType::U8, &[len])?,
        };
        buffer.fill(0, len, fill)?;
        Ok(Self { rows, cols, format, data: buffer.finish()? })
    }
}

/// Turns a block `W` into `W * (row_gain + col_gain) + left . right + extra`, all `F32`. With
/// neither gain, `W` counts once.
#[derive(Clone, Default)]
pub struct Terms {
    /// `left` as `[rows, rank]`, and `right` as `[rank, cols]` or, for the kernels, [`pack`]ed.
    pub product: Option<(Tensor, Tensor)>,
    /// `[rows, 1]`
    pub row_gain: Option<Tensor>,
    /// `[1, cols]`
    pub col_gain: Option<Tensor>,
    /// `[rows, cols]`
    pub extra: Option<Tensor>,
    /// Applies a single DoRA in one pass. The rows of `W + left . right` are rescaled to these
    /// `[rows, 1]` lengths, and `W` moves the given share of the way to the result. Only the kernels
    /// take this term, and only for a dense block that keeps its type.
    pub magnitudes: Option<(Tensor, f64)>,
}

/// Inner products that measure rounding. `D` is the intended change, and `S` the one that was stored.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Sums {
    /// `<S, D>`
    pub kept: f64,
    /// `<D, D>`
    pub update: f64,
    /// `<S - D, S - D>`
    pub error: f64,
}

impl std::ops::AddAssign for Sums {
    fn add_assign(&mut self, other: Self) {
        self.kept += other.kept;
        self.update += other.update;
        self.error += other.error;
    }
}

pub struct Fused {
    /// The block's bytes in the new format.
    pub data: Tensor,
    pub sums: Sums,
    pub is_finite: bool,
}

/// What steers the random rounding to codes. A row is rounded alike in whichever block it falls.
#[derive(Clone, Default)]
pub struct Rounding {
    pub seed: u64,
    pub first_row: usize,
    /// One `I16` for each quantization group of a row: the position of the value that the group's
    /// grid should make exact, or -1 for none.
    pub anchors: Option<Tensor>,
}

/// Lays the rows of `[rank, cols]` out as `[panels, rank, PANEL]`, the order the kernels read.
pub fn pack(rows: &[&[f32]], cols: usize) -> Result<Tensor> {
    ensure!(
        rows.iter().all(|row| row.len() == cols),
        InvalidArgument,
        "a factor's rows differ in length"
    );
    let shape = [cols.div_ceil(PANEL), rows.len(), PANEL];
    let buffer = Buffer::new(DType::F32, &shape)?;
    buffer.fill(0, shape.iter().product::<usize>() * 4, |bytes| {
        for (at, line) in bytes.chunks_exact_mut(PANEL * 4).enumerate() {
            let first = at / rows.len() * PANEL;
            let values = &rows[at % rows.len()][first..cols.min(first + PANEL)];
            let (used, padding) = line.split_at_mut(values.len() * 4);
            used.copy_from_slice(bytemuck::cast_slice(values));
            padding.fill(0);
        }
        Ok(())
    })?;
    buffer.finish()
}

/// Applies the terms and rounds once to `to`. It reuses the block's memory if the format stays the
/// same and nobody else holds the block.
pub fn fuse(
    set: InstructionSet,
    block: Block,
    terms: &Terms,
    to: Format,
    rounding: &Rounding,
) -> Result<Fused> {
    let len = to.bytes(block.rows, block.cols)?;
    let (spec, operands) = describe(set, &block, terms, to, rounding)?;
    let mut sums = ffi::Sums::default();
    let raw = checked(ffi::fuse(block.data.into_raw()?, &spec, &operands, len, &mut sums))?;
    Ok(Fused {
        data: Tensor::new(Memory::of(raw, len)?, DType::U8, vec![len]),
        sums: Sums { kept: sums.kept, update: sums.update, error: sums.error },
        is_finite: sums.finite,
    })
}

/// The sum of the squares of each row or column of the block with the terms applied.
pub fn square_sums(
    set: InstructionSet,
    block: &Block,
    terms: &Terms,
    by_column: bool,
) -> Result<Vec<f64>> {
    // Nothing is encoded, so any block that can be decoded will do.
    let to = Format::Dense(block.format.real());
    let (spec, operands) = describe(set, block, terms, to, &Rounding::default())?;
    let len = if by_column { block.cols } else { block.rows } * 8;
    ensure!(
        len <= limits::AXIS_LENGTH,
        InvalidArgument,
        "a block of {} rows is too large",
        block.rows
    );
    let raw = checked(ffi::square_sums(&*block.data.share()?, &spec, &operands, by_column))?;
    Ok(Memory::of(raw, len)?.bytes().chunks_exact(8).map(bytemuck::pod_read_unaligned).collect())
}

/// Checks every size, and puts the arguments in the form that C++ takes.
fn describe(
    set: InstructionSet,
    block: &Block,
    terms: &Terms,
    to: Format,
    rounding: &Rounding,
) -> Result<(ffi::BlockSpec, ffi::Operands)> {
    let Block { rows, cols, format, ref data } = *block;
    ensure!(
        data.bytes().len() == format.bytes(rows, cols)?,
        InvalidArgument,
        "{data:?} is not {rows} rows of {cols} {format:?} values"
    );
    let operand = |tensor: Option<&Tensor>, shape: &[usize]| {
        let Some(tensor) = tensor else { return Ok(UniquePtr::null()) };
        ensure!(
            tensor.dtype() == DType::F32 && tensor.shape() == shape,
            InvalidArgument,
            "a kernel was given {tensor:?} for an F32 operand of shape {shape:?}"
        );
        tensor.share()
    };
    let (left, right) = terms.product.as_ref().map(|(left, right)| (left, right)).unzip();
    let rank = left.and_then(|left| left.shape().get(1).copied()).unwrap_or(0);
    ensure!(
        to.can_be_made_from(format),
        InvalidArgument,
        "the kernels cannot turn {format:?} into {to:?}"
    );
    let group = to.group_size();
    let anchors_fit = rounding.anchors.as_ref().is_none_or(|anchors| {
        let is_in_group = |anchor: &[u8; 2]| i32::from(i16::from_le_bytes(*anchor)) < group as i32;
        anchors.dtype() == DType::I16
            && anchors.shape() == [cols / group]
            && anchors.bytes().as_chunks().0.iter().all(is_in_group)
    });
    ensure!(anchors_fit, InvalidArgument, "a kernel was given anchors that do not fit its groups");
    let (magnitudes, strength) =
        terms.magnitudes.as_ref().map(|(lengths, strength)| (lengths, *strength)).unzip();
    let is_plain = format == to
        && to.dense_dtype().is_some()
        && [&terms.row_gain, &terms.col_gain, &terms.extra].iter().all(|term| term.is_none());
    ensure!(
        magnitudes.is_none() || is_plain,
        InvalidArgument,
        "a kernel cannot rescale these rows"
    );
    let operands = ffi::Operands {
        magnitudes: operand(magnitudes, &[rows, 1])?,
        anchors: rounding.anchors.as_ref().map_or(Ok(UniquePtr::null()), Tensor::share)?,
        left: operand(left, &[rows, rank.max(1)])?,
        right: operand(right, &[cols.div_ceil(PANEL), rank, PANEL])?,
        row_gain: operand(terms.row_gain.as_ref(), &[rows, 1])?,
        col_gain: operand(terms.col_gain.as_ref(), &[1, cols])?,
        extra: operand(terms.extra.as_ref(), &[rows, cols])?,
    };
    let (from, to) = (format.to_ffi(), to.to_ffi());
    let first_row = rounding.first_row as u64;
    Ok((
        ffi::BlockSpec {
            rows,
            cols,
            rank,
            from,
            to,
            seed: rounding.seed,
            first_row,
            strength: strength.unwrap_or(1.0),
            set,
        },
        operands,
    ))
}

#[cfg(test)]
mod tests;
