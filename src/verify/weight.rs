//! A stored weight, decoded to f64.

use std::ops::Range;

use half::{bf16, f16};

use crate::error::Result;
use crate::format::header::Stored;
use crate::plan::quantization::describe;
use crate::storage::Storage;
use crate::{Checkpoint, DType};

/// How much is read at a time, where rows do not decide that.
const PIECE: usize = 1 << 18;

#[derive(Clone)]
pub struct Weight<'a> {
    pub storage: Storage,
    /// Of the values, as they are read.
    pub shape: Vec<usize>,
    parts: Vec<&'a Stored>,
    is_transposed: bool,
}

impl<'a> Weight<'a> {
    pub fn open(checkpoint: &'a Checkpoint, key: &str) -> Result<Self> {
        let (storage, shape) = describe(checkpoint.catalog(), key)?;
        let parts = storage.parts(key, &shape);
        let parts =
            parts.iter().map(|part| checkpoint.tensor(&part.name)).collect::<Result<_>>()?;
        Ok(Self { storage, shape, parts, is_transposed: false })
    }

    pub fn dense(tensor: &'a Stored) -> Self {
        let (storage, shape) = (Storage::Dense(tensor.dtype), tensor.shape.clone());
        Self { storage, shape, parts: vec![tensor], is_transposed: false }
    }

    /// A matrix, read by columns.
    pub fn transposed(mut self) -> Self {
        self.shape.reverse();
        Self { is_transposed: true, ..self }
    }

    /// How many values are worth reading at once.
    pub fn block_size(&self) -> usize {
        if self.is_transposed { 1 << 21 } else { 1 << 15 }
    }

    pub fn can_decode(&self) -> bool {
        self.storage.real().is_real() || self.storage == Storage::Dense(DType::F64)
    }

    pub fn is_stored_like(&self, other: &Self) -> bool {
        self.storage == other.storage
    }

    /// For weights of the same shape.
    pub fn has_same_bytes(&self, other: &Self) -> Result<bool> {
        if !self.is_stored_like(other) || self.is_transposed || other.is_transposed {
            return Ok(false);
        }
        for (one, other) in self.parts.iter().zip(&other.parts) {
            for piece in pieces(0..one.part().bytes() as usize, PIECE) {
                if bytes(one, piece.clone())? != bytes(other, piece)? {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    /// Some rows of `cols` values each, which must be whole groups.
    pub fn rows(&self, rows: Range<usize>, cols: usize) -> Result<Vec<f64>> {
        if !self.is_transposed {
            return self.decode(rows.start * cols..rows.end * cols);
        }
        let (width, mut values) = (self.shape[0], vec![0.0; rows.len() * cols]);
        for band in pieces(0..cols, PIECE / width) {
            let stored = self.decode(band.start * width..band.end * width)?;
            for (col, line) in band.zip(stored.chunks(width)) {
                for (row, value) in line[rows.clone()].iter().enumerate() {
                    values[row * cols + col] = *value;
                }
            }
        }
        Ok(values)
    }

    fn decode(&self, span: Range<usize>) -> Result<Vec<f64>> {
        let Some((_, bits, group)) = self.storage.quantization() else {
            return floats(self.parts[0], span);
        };
        let packed = bytes(self.parts[0], span.start * bits / 8..span.end * bits / 8)?;
        // Eight codes fill `bits` bytes of a little-endian stream.
        let mut codes = Vec::with_capacity(span.len());
        for run in packed.chunks(bits) {
            let word = run.iter().rfold(0, |word, byte| word << 8 | u64::from(*byte));
            codes.extend((0..8).map(|at| (word >> (at * bits) & ((1 << bits) - 1)) as u8));
        }
        let (groups, mut values) = (span.start / group..span.end / group, Vec::new());
        if let Storage::Affine { .. } = self.storage {
            let scales = floats(self.parts[1], groups.clone())?;
            let grids = scales.into_iter().zip(floats(self.parts[2], groups)?);
            for (codes, (scale, bias)) in codes.chunks(group).zip(grids) {
                values.extend(codes.iter().map(|code| f64::from(*code) * scale + bias));
            }
            return Ok(values);
        }
        let level = if bits == 4 { e2m1 } else { e4m3 };
        let levels: Vec<_> = (0..=u8::MAX).map(level).collect();
        for (codes, scale) in codes.chunks(group).zip(bytes(self.parts[1], groups)?) {
            let scale = if self.storage == Storage::Nvfp4 { e4m3(scale) } else { e8m0(scale) };
            values.extend(codes.iter().map(|code| levels[usize::from(*code)] * scale));
        }
        Ok(values)
    }
}

/// A range in consecutive parts of `size`, or of one if that is zero.
pub fn pieces(all: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    let (size, end) = (size.max(1), all.end);
    all.step_by(size).map(move |start| start..end.min(start + size))
}

fn bytes(tensor: &Stored, span: Range<usize>) -> Result<Vec<u8>> {
    let mut bytes = vec![0; span.len()];
    tensor.read_at(span.start as u64, &mut bytes).map(|()| bytes)
}

fn floats(tensor: &Stored, span: Range<usize>) -> Result<Vec<f64>> {
    fn each<const N: usize>(bytes: &[u8], value: impl Fn([u8; N]) -> f64) -> Vec<f64> {
        bytes.as_chunks().0.iter().copied().map(value).collect()
    }
    let size = tensor.dtype.bits() / 8;
    let bytes = bytes(tensor, span.start * size..span.end * size)?;
    Ok(match tensor.dtype {
        DType::F16 => each(&bytes, |bytes| f16::from_le_bytes(bytes).to_f32_const().into()),
        DType::BF16 => each(&bytes, |bytes| bf16::from_le_bytes(bytes).to_f32().into()),
        DType::F32 => each(&bytes, |bytes| f32::from_le_bytes(bytes).into()),
        _ => each(&bytes, f64::from_le_bytes),
    })
}

/// A float of a sign and these numbers of bits, with subnormals and no infinity.
fn small_float(code: u8, exponent_bits: u8, fraction_bits: u8) -> f64 {
    let fraction = f64::from(code & ((1 << fraction_bits) - 1)) / f64::from(1 << fraction_bits);
    let exponent = i32::from(code >> fraction_bits & ((1 << exponent_bits) - 1));
    let sign = if code >> (exponent_bits + fraction_bits) & 1 == 1 { -1.0 } else { 1.0 };
    let bias = (1 << (exponent_bits - 1)) - 1;
    sign * (f64::from(exponent.min(1)) + fraction) * 2f64.powi(exponent.max(1) - bias)
}

fn e2m1(code: u8) -> f64 {
    small_float(code, 2, 1)
}

fn e4m3(code: u8) -> f64 {
    small_float(code, 4, 3)
}

fn e8m0(code: u8) -> f64 {
    2f64.powi(i32::from(code) - 127)
}
