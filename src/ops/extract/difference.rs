//! Reads a tensor of the tuned model beside the base's, a block at a time.

use std::ops::Range;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::common::dtype::DType;
use crate::common::error::{Result, error, zeros};
use crate::exec::RunOptions;
use crate::io::header::Stored;
use crate::linalg::Rows;
use crate::mlx::algebra::View;

/// The values that are read together, and are still in the cache when they are subtracted.
const PIECE: usize = 1 << 16;
/// Values between the rows of a block, which keep the rows from falling into the same cache sets.
const GAP: usize = 16;

/// Reads runs of a tensor of a real type as f32, always into the same memory.
struct Reader<'a> {
    tensor: &'a Stored,
    halves: Vec<u16>,
    values: Vec<f32>,
}

impl<'a> Reader<'a> {
    fn new(tensor: &'a Stored, most: usize) -> Result<Self> {
        let most = most.min(tensor.count());
        Ok(Self { tensor, halves: zeros(most)?, values: zeros(most)? })
    }

    fn read(&mut self, run: Range<usize>) -> Result<&[f32]> {
        let (tensor, values) = (self.tensor, &mut self.values[..run.len()]);
        let offset = run.start as u64 * (tensor.dtype.bits() / 8) as u64;
        if tensor.dtype == DType::F32 {
            tensor.read_at(offset, bytemuck::cast_slice_mut(values))?;
            return Ok(values);
        }
        let halves = &mut self.halves[..run.len()];
        tensor.read_at(offset, bytemuck::cast_slice_mut(halves))?;
        if tensor.dtype == DType::F16 {
            bytemuck::cast_slice::<_, f16>(halves).convert_to_f32_slice(values);
        } else {
            // This is vectorised, and half's own conversion, which looks out for NaN, is not.
            let widen = |half: &u16| f32::from_bits(u32::from(*half) << 16);
            values.iter_mut().zip(&*halves).for_each(|(value, half)| *value = widen(half));
        }
        Ok(values)
    }
}

fn runs(all: Range<usize>, length: usize) -> impl Iterator<Item = Range<usize>> {
    all.clone().step_by(length).map(move |start| start..all.end.min(start + length))
}

/// Whether training changed a tensor. One that was only saved in another float type is unchanged.
pub fn is_changed(base: &Stored, tuned: &Stored, run: &RunOptions) -> Result<bool> {
    if base.shape != tuned.shape {
        return Ok(true);
    }
    if base.dtype == tuned.dtype {
        for bytes in runs(0..base.part().bytes() as usize, 4 * PIECE) {
            run.proceed()?;
            if base.read_range(bytes.clone())? != tuned.read_range(bytes)? {
                return Ok(true);
            }
        }
        return Ok(false);
    }
    if !base.dtype.is_real() || !tuned.dtype.is_real() {
        return Ok(true);
    }
    let round: fn(f32) -> f32 = match tuned.dtype {
        DType::F16 => |value| f16::from_f32(value).into(),
        DType::BF16 => |value| bf16::from_f32(value).into(),
        _ => |value| value,
    };
    let (mut old, mut new) = (Reader::new(base, PIECE)?, Reader::new(tuned, PIECE)?);
    for values in runs(0..base.count(), PIECE) {
        run.proceed()?;
        let mut pairs = old.read(values.clone())?.iter().zip(new.read(values)?);
        if pairs.any(|(old, new)| round(*old) != *new) {
            return Ok(true);
        }
    }
    Ok(false)
}

fn are_finite(values: &[f32]) -> bool {
    // Without an early exit the test is vectorised.
    values.iter().fold(true, |all, value| all & value.is_finite())
}

pub fn check_is_finite(tensor: &Stored) -> Result<()> {
    let mut reader = Reader::new(tensor, PIECE)?;
    for values in runs(0..tensor.count(), PIECE).filter(|_| tensor.dtype.is_real()) {
        if !are_finite(reader.read(values)?) {
            let (path, key) = (tensor.input.path().display(), &tensor.name);
            let error = error!(
                NotFinite,
                "{path}: {key} holds NaN or infinity; use another checkpoint of that model"
            );
            return Err(error.about(key));
        }
    }
    Ok(())
}

/// `tuned - base`, for two matrices of one shape and of real types.
pub struct Difference<'a> {
    readers: [Reader<'a>; 2],
    shape: [usize; 2],
    block: Vec<f32>,
    /// The rows before this one are known to be finite.
    checked: usize,
    run: &'a RunOptions,
}

impl<'a> Difference<'a> {
    pub fn new(base: &'a Stored, tuned: &'a Stored, run: &'a RunOptions) -> Result<Self> {
        let shape = [base.shape[0], base.shape[1]];
        let reader = |tensor| Reader::new(tensor, PIECE.max(shape[1]));
        let readers = [reader(base)?, reader(tuned)?];
        Ok(Self { readers, shape, block: Vec::new(), checked: 0, run })
    }
}

impl Rows for Difference<'_> {
    fn shape(&self) -> [usize; 2] {
        self.shape
    }

    fn block(&mut self, rows: Range<usize>) -> Result<View<'_, f32>> {
        self.run.proceed()?;
        let ([_, cols], [base, tuned]) = (self.shape, &mut self.readers);
        let stride = cols + GAP;
        if self.block.len() < rows.len() * stride {
            self.block = zeros(rows.len() * stride)?;
        }
        let mut lines = self.block.chunks_mut(stride);
        for piece in runs(rows.clone(), (PIECE / cols).max(1)) {
            let values = piece.start * cols..piece.end * cols;
            let pairs =
                base.read(values.clone())?.chunks(cols).zip(tuned.read(values)?.chunks(cols));
            for ((old, new), line) in pairs.zip(&mut lines) {
                line.iter_mut()
                    .zip(old.iter().zip(new))
                    .for_each(|(it, (old, new))| *it = new - old);
            }
        }
        let values = &self.block[..rows.len() * stride];
        if rows.end > self.checked && !are_finite(values) {
            check_is_finite(tuned.tensor)?;
            check_is_finite(base.tensor)?;
        }
        self.checked = self.checked.max(rows.end);
        Ok(View { values, rows: rows.len(), cols, strides: [stride, 1] })
    }
}
