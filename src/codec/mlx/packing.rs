//! The layout that all of MLX's formats share.
//!
//! `M.weight` holds each row's codes as a little-endian stream of bits, in words of `U32`. A row
//! divides into quantization groups, and each companion tensor has one value for each group.

use std::ops::Range;

use crate::codec::Span;
use crate::common::dtype::DType;
use crate::common::error::{Result, ensure};
use crate::common::names;
use crate::common::options;
use crate::common::part::Part;
use crate::io::header::Stored;

pub const SCALES: &str = "scales";
pub const BIASES: &str = "biases";
/// The last parts of the companions' names, in the order that a block has them.
pub const COMPANIONS: [&str; 2] = [SCALES, BIASES];

#[derive(Clone, Copy)]
pub struct Packing {
    pub bits: usize,
    pub group_size: usize,
    /// Those of [`COMPANIONS`] that the format has.
    pub companions: &'static [&'static str],
    pub companion_dtype: DType,
}

impl Packing {
    pub fn check(self, cols: usize) -> Result<()> {
        let Self { bits, group_size, .. } = self;
        ensure!(
            cols.is_multiple_of(group_size) && (cols % 32 * bits).is_multiple_of(32),
            Unsupported,
            "rows of {cols} values do not divide into groups of {group_size}; pass {}",
            options::dequantize()
        );
        Ok(())
    }

    pub fn parts(self, key: &str, shape: &[usize]) -> Vec<Part> {
        let (&cols, outer) = shape.split_last().unwrap_or((&0, &[]));
        let companions = self.companions.iter().map(|leaf| names::join(names::parent(key), leaf));
        let part = |(name, (dtype, len))| Part { name, dtype, shape: [outer, &[len]].concat() };
        [key.into()].into_iter().chain(companions).zip(self.row(cols)).map(part).collect()
    }

    pub fn bytes(self, shape: &[usize]) -> u64 {
        let (&cols, outer) = shape.split_last().unwrap_or((&0, &[]));
        outer.iter().product::<usize>() as u64 * self.row_bytes(cols).sum::<usize>() as u64
    }

    pub fn spans(self, cols: usize, rows: Range<usize>) -> Vec<Span> {
        let parts = self.row_bytes(cols).enumerate();
        parts.map(|(part, row_bytes)| Span::of_rows(part, &rows, row_bytes)).collect()
    }

    /// For each part, its type and how many of its elements belong to one row of the weight.
    fn row(self, cols: usize) -> impl Iterator<Item = (DType, usize)> {
        let companion = (self.companion_dtype, cols / self.group_size);
        let companions = std::iter::repeat_n(companion, self.companions.len());
        [(DType::U32, cols * self.bits / 32)].into_iter().chain(companions)
    }

    fn row_bytes(self, cols: usize) -> impl Iterator<Item = usize> {
        self.row(cols).map(|(dtype, len)| len * dtype.bits() / 8)
    }

    /// The codes of a range of the flattened weight, one to a byte.
    pub fn read_codes(self, codes: &Stored, values: &Range<usize>) -> Result<Vec<u8>> {
        let bits = self.bits;
        let packed = codes.read_range(values.start * bits / 8..values.end * bits / 8)?;
        let mut codes = Vec::with_capacity(values.len());
        // Eight codes fill exactly `bits` bytes.
        for run in packed.chunks(bits) {
            let word = run.iter().rfold(0, |word, byte| word << 8 | u64::from(*byte));
            codes.extend((0..8).map(|at| (word >> (at * bits) & ((1 << bits) - 1)) as u8));
        }
        Ok(codes)
    }

    /// The quantization groups that a range of the flattened weight covers.
    pub fn groups(self, values: &Range<usize>) -> Range<usize> {
        values.start / self.group_size..values.end / self.group_size
    }

    /// Divides a row's values, bounds and steps into quantization groups.
    pub fn split<'a>(
        self,
        row: &'a [f64],
        bounds: &'a mut [f64],
        steps: &'a mut [f64],
    ) -> impl Iterator<Item = (&'a [f64], &'a mut [f64], &'a mut [f64])> {
        let size = self.group_size;
        let groups = row.chunks(size).zip(bounds.chunks_mut(size)).zip(steps.chunks_mut(size));
        groups.map(|((values, bounds), steps)| (values, bounds, steps))
    }
}
