//! The types in which a GGUF file stores its tensors.
//!
//! A quantized weight is one tensor of `U8`, whose last axis is the bytes of a row. Only its
//! [`Entry`] in the catalog says which type those bytes are in. For a tensor in a file's header,
//! [`storage`] gives the format, [`Codec::parts`] the type and shape to read it as, and [`entry`]
//! its entry. [`id`] gives the number to write for a tensor of a result.

mod blocks;

use std::fmt;
use std::ops::Range;

use serde_json::Value;

use super::mlx::mxfp4::MXFP4;
use super::{Codec, Member, Quantization, Quantizer, Span, Storage};
use crate::catalog::{Catalog, Entry};
use crate::common::dtype::DType;
use crate::common::error::{Result, ensure, error};
use crate::common::extremes::{greater, largest};
use crate::common::ggml::{GgmlType, Q8_0};
use crate::common::options;
use crate::common::part::{Part, Shape};
use crate::io::header::Stored;
use crate::mlx::kernel::Format;
use blocks::{Decoder, Levels};

/// What a gap between levels can gain because F16 has no scale between 0 and 2^-24.
const UNDERFLOW: f64 = 1.0 / (1 << 18) as f64;

const DENSE: [(u32, DType); 8] = [
    (0, DType::F32),
    (1, DType::F16),
    (24, DType::I8),
    (25, DType::I16),
    (26, DType::I32),
    (27, DType::I64),
    (28, DType::F64),
    (30, DType::BF16),
];

/// The format that has this number in a GGUF file, unless the number is unknown.
pub fn storage(id: u32) -> Option<Storage> {
    let dense = DENSE.iter().find(|(known, _)| *known == id);
    let dense = dense.map(|(_, dtype)| Storage::dense(*dtype));
    dense.or_else(|| GgmlType::with_id(id).map(quantized))
}

/// The number of a format, unless a GGUF file cannot hold it.
pub fn id(storage: Storage) -> Option<u32> {
    let dense = || DENSE.iter().find(|(_, dtype)| Storage::dense(*dtype) == storage);
    ggml_type(storage).map(|found| found.id).or_else(|| dense().map(|(id, _)| *id))
}

/// The catalog's entry for a tensor whose values have this shape, or `None` if its rows do not
/// fill whole blocks.
pub fn entry(storage: Storage, shape: &[usize]) -> Option<Entry> {
    let Some(found) = ggml_type(storage) else {
        return Some(Entry::Known(storage.real(), shape.into()));
    };
    let fits = shape.last()?.is_multiple_of(found.block_size);
    fits.then(|| Entry::Ggml(found, Ggml(found).stored_shape(shape).into()))
}

fn quantized(found: &'static GgmlType) -> Storage {
    Storage(Member::Ggml(Ggml(found)))
}

fn ggml_type(storage: Storage) -> Option<&'static GgmlType> {
    if let Member::Ggml(Ggml(found)) = storage.0 { Some(found) } else { None }
}

pub(super) struct LlamaCpp;

impl Quantizer for LlamaCpp {
    fn claims(&self, catalog: &Catalog, key: &str) -> bool {
        matches!(catalog.entries.get(key), Some(Entry::Ggml(..)))
    }

    fn owner(&self, _catalog: &Catalog, _key: &str) -> Option<String> {
        None
    }

    fn companions(&self, _catalog: &Catalog, _key: &str) -> Vec<String> {
        Vec::new()
    }

    fn describe(&self, catalog: &Catalog, key: &str) -> Result<(Storage, Shape)> {
        let Some(Entry::Ggml(found, stored)) = catalog.entries.get(key) else {
            return Err(error!(InvalidArgument, "{key} is not of a ggml type"));
        };
        let mut shape = stored.clone();
        if let Some(cols) = shape.last_mut() {
            *cols = *cols / found.block_bytes * found.block_size;
        }
        Ok((quantized(found), shape))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Ggml(pub &'static GgmlType);

impl Ggml {
    fn stored_shape(self, shape: &[usize]) -> Vec<usize> {
        let (&cols, outer) = shape.split_last().unwrap_or((&0, &[]));
        [outer, &[self.0.bytes(cols)]].concat()
    }

    fn decode_blocks(self, bytes: &[u8]) -> Result<Vec<f64>> {
        let Decoder { grid, level, .. } = self.decoder()?;
        let GgmlType { group_size, block_size, block_bytes, .. } = *self.0;
        let mut decoded = Vec::with_capacity(bytes.len() / block_bytes * block_size);
        for block in bytes.chunks_exact(block_bytes) {
            for group in 0..block_size / group_size {
                let (scale, bias) = grid(block, group);
                let places = group * group_size..(group + 1) * group_size;
                decoded.extend(places.map(|at| level(block, at) * scale + bias));
            }
        }
        Ok(decoded)
    }

    fn decoder(self) -> Result<Decoder> {
        blocks::decoder(self.0.name).ok_or_else(|| {
            error!(
                Unsupported,
                "it is stored as {self}, which can be copied but not decoded; use a base in another type, such as Q4_K_M or Q8_0"
            )
        })
    }
}

impl Codec for Ggml {
    /// F16 is the type of the scales. MXFP4's have a wider range, but no model's weights need it,
    /// and BF16 would round an update eight times as coarsely.
    fn real(&self) -> DType {
        DType::F16
    }

    fn quantization(&self) -> Option<Quantization> {
        let GgmlType { name, bits, group_size, .. } = *self.0;
        Some(Quantization { mode: name, bits, group_size })
    }

    fn check(&self, cols: usize) -> Result<()> {
        self.decoder()?;
        ensure!(
            cols.is_multiple_of(self.0.block_size),
            Unsupported,
            "rows of {cols} values do not divide into the blocks of {self}; pass {}",
            options::dequantize()
        );
        Ok(())
    }

    fn parts(&self, key: &str, shape: &[usize]) -> Vec<Part> {
        vec![Part { name: key.into(), dtype: DType::U8, shape: self.stored_shape(shape) }]
    }

    fn bytes(&self, shape: &[usize]) -> u64 {
        self.0.bytes(shape.iter().product()) as u64
    }

    fn may_end_block(&self, _matrix: [usize; 2], _row: usize) -> bool {
        true
    }

    fn spans(&self, [_, cols]: [usize; 2], rows: Range<usize>) -> Vec<Span> {
        vec![Span::of_rows(0, &rows, self.0.bytes(cols))]
    }

    fn kernel_format(&self) -> Format {
        Format::Ggml(self.0)
    }

    fn updated(&self, bits: Option<usize>) -> Result<Storage> {
        self.decoder()?;
        let bits = bits.unwrap_or(self.0.bits);
        [self.0, &Q8_0].into_iter().find(|to| to.bits == bits).map(quantized).ok_or_else(|| {
            error!(
                Unsupported,
                "it is stored as {self}, which can be widened to 8 bits but not changed to {bits}; drop {}, or make it 8",
                options::bits()
            )
        })
    }

    /// A block has one scale, and perhaps one offset, that can move in fine steps. So it can favor
    /// one value, however many groups it has. The scale of MXFP4 is a power of two, and cannot.
    fn anchor_group(&self) -> Option<usize> {
        let levels = blocks::decoder(self.0.name)?.levels;
        (!matches!(levels, Levels::SmallFloat)).then_some(self.0.block_size)
    }

    fn record(&self, _key: &str, _description: &mut Value) -> bool {
        false
    }

    fn decode(&self, parts: &[&Stored], values: Range<usize>) -> Result<Vec<f64>> {
        let bytes = parts[0].read_range(self.0.bytes(values.start)..self.0.bytes(values.end))?;
        self.decode_blocks(&bytes)
    }

    fn allow_for_grid(&self, row: &[f64], epsilon: f64, bounds: &mut [f64], steps: &mut [f64]) {
        let Ok(Decoder { levels, top_multiplier, .. }) = self.decoder() else { return };
        let GgmlType { group_size, block_size, .. } = *self.0;
        for (group, values) in row.chunks(group_size).enumerate() {
            let (first, has_multipliers) = (group * group_size, block_size > group_size);
            let step = match levels {
                Levels::SmallFloat => return MXFP4.allow_for_grid(row, epsilon, bounds, steps),
                Levels::Signed { gaps } => largest(values) / gaps,
                Levels::Unsigned { gaps } => {
                    // A new grid never starts above zero.
                    let low = -values.iter().map(|value| -value).fold(0.0, greater);
                    (values.iter().copied().fold(f64::MIN, greater) - low) / gaps
                }
            };
            // A fusion may keep a grid that is half as coarse again as the values need. A group's
            // scale and offset are multiples of the block's, which its largest value decides.
            let block = &row[first - first % block_size..][..block_size];
            let of_block = if has_multipliers { 1.0 / top_multiplier } else { epsilon };
            let error = 1.5 * step + 2.0 * of_block * largest(block) + UNDERFLOW;
            steps[first..][..group_size].fill(step);
            bounds[first..][..group_size].iter_mut().for_each(|bound| *bound += error);
        }
    }
}

impl fmt::Display for Ggml {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0.name)
    }
}

#[cfg(test)]
mod tests;
