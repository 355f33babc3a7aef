//! Our own primitives. The kernels trust every size that they are given, so all are checked here.

use std::sync::LazyLock;

use cxx::UniquePtr;

pub use super::ffi::InstructionSet;
use super::tensor::Memory;
use super::{Buffer, Tensor, checked, ffi};
use crate::error::{Result, ensure};
use crate::storage::Storage;
use crate::{DType, limits};

/// Columns in one panel of a packed factor: `kPanel` in cpp/kernel/kernel.h.
const PANEL: usize = 64;

impl InstructionSet {
    /// Those that this processor has, the fastest last.
    pub fn available() -> &'static [Self] {
        static SETS: LazyLock<Vec<InstructionSet>> = LazyLock::new(|| {
            let all = [InstructionSet::Baseline, InstructionSet::Avx2, InstructionSet::Avx512];
            all.into_iter().filter(|set| ffi::can_run(*set).unwrap_or(false)).collect()
        });
        &SETS
    }

    pub fn best() -> Self {
        Self::available().last().copied().unwrap_or(Self::Baseline)
    }
}

/// Some rows of a weight, as stored.
#[derive(Clone)]
pub struct Block {
    pub rows: usize,
    pub cols: usize,
    pub storage: Storage,
    /// `[rows, cols]` if dense. Otherwise bytes: each part of the storage in turn.
    pub data: Tensor,
}

impl Block {
    /// Has `fill` write the block's bytes straight into MLX's memory.
    pub fn read(
        rows: usize,
        cols: usize,
        storage: Storage,
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<Self> {
        let len = bytes(rows, cols, storage)?;
        let buffer = match storage {
            Storage::Dense(dtype) => Buffer::new(dtype, &[rows, cols])?,
            _ => Buffer::new(DType::U8, &[len])?,
        };
        buffer.fill(0, len, fill)?;
        Ok(Self { rows, cols, storage, data: buffer.finish()? })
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
    /// A lone DoRA in one pass: `[rows, 1]` lengths to rescale the rows of `W + left . right` to, and
    /// the share of that change to make. Only the kernels take it, for a dense block that keeps its type.
    pub magnitudes: Option<(Tensor, f64)>,
}

/// With `D` the intended change and `S` the stored one.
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
    /// The block's bytes in the new storage.
    pub data: Tensor,
    pub sums: Sums,
    pub is_finite: bool,
}

/// All that rounding to codes depends on. How rows fall into blocks is no part of it.
#[derive(Clone, Default)]
pub struct Rounding {
    pub seed: u64,
    pub first_row: usize,
    /// For each group, as `I8`, the position whose update its bias is to carry, or -1.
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

/// Applies the terms and rounds once to `to`, in place if the storage stays and `block` is unshared.
pub fn fuse(
    set: InstructionSet,
    block: Block,
    terms: &Terms,
    to: Storage,
    rounding: &Rounding,
) -> Result<Fused> {
    ensure!(
        matches!(to, Storage::Dense(_) | Storage::Affine { .. }),
        InvalidArgument,
        "the kernels cannot write {to}"
    );
    let len = bytes(block.rows, block.cols, to)?;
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
    let to = Storage::Dense(block.storage.real());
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

fn bytes(rows: usize, cols: usize, storage: Storage) -> Result<usize> {
    storage.check(cols)?;
    ensure!(
        (1..=limits::ROW_LENGTH).contains(&cols),
        InvalidArgument,
        "a block cannot have {cols} columns"
    );
    let len = rows.saturating_mul(storage.row_bytes(cols));
    ensure!(
        (1..=limits::AXIS_LENGTH).contains(&len),
        InvalidArgument,
        "a block cannot have {rows} rows"
    );
    Ok(len)
}

fn describe(
    set: InstructionSet,
    block: &Block,
    terms: &Terms,
    to: Storage,
    rounding: &Rounding,
) -> Result<(ffi::BlockSpec, ffi::Operands)> {
    let Block { rows, cols, storage, ref data } = *block;
    ensure!(
        data.bytes().len() == bytes(rows, cols, storage)?,
        InvalidArgument,
        "{data:?} is not {rows} rows of {cols} {storage} values"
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
    let group = to.quantization().map_or(1, |(.., group)| group);
    let keeps_groups = !to.is_quantized()
        || storage.quantization().is_none_or(|(mode, _, size)| (mode, size) == ("affine", group));
    ensure!(keeps_groups, InvalidArgument, "the kernels cannot turn {storage} into {to}");
    let anchors_fit = rounding.anchors.as_ref().is_none_or(|anchors| {
        let is_in_group = |anchor: &u8| i32::from(*anchor as i8) < group as i32;
        anchors.dtype() == DType::I8
            && anchors.shape() == [cols / group]
            && anchors.bytes().iter().all(is_in_group)
    });
    ensure!(anchors_fit, InvalidArgument, "a kernel was given anchors that do not fit its groups");
    let (magnitudes, strength) =
        terms.magnitudes.as_ref().map(|(lengths, strength)| (lengths, *strength)).unzip();
    let is_plain = storage == to
        && !to.is_quantized()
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
    let (from, to) = (format(storage), format(to));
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

fn format(storage: Storage) -> ffi::Format {
    let coding = match storage {
        Storage::Dense(_) => 0,
        Storage::Affine { .. } => 1,
        Storage::Mxfp4 => 2,
        Storage::Mxfp8 => 3,
        Storage::Nvfp4 => 4,
    };
    let real = match storage.real() {
        DType::F32 => 0,
        DType::F16 => 1,
        _ => 2,
    };
    let (_, bits, group) = storage.quantization().unwrap_or_default();
    ffi::Format { coding, real, bits: bits as u32, group: group as u32 }
}

#[cfg(test)]
mod tests;
