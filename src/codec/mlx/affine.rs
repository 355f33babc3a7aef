//! MLX's usual format: a value is `code * scale + bias`, with a scale and a bias for each group.

use std::fmt;
use std::ops::Range;

use serde_json::Value;

use super::packing::{COMPANIONS, Packing};
use super::settings;
use crate::codec::dense::{check_is_real, read_floats};
use crate::codec::{Codec, Member, Quantization, Span, Storage};
use crate::common::dtype::DType;
use crate::common::error::{Result, ensure};
use crate::common::extremes::{greater, largest};
use crate::common::part::Part;
use crate::io::header::Stored;
use crate::mlx::kernel::{AFFINE_BITS, AFFINE_GROUP_SIZES, Format};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Affine {
    pub bits: usize,
    pub group_size: usize,
    /// The type of the scales and biases.
    pub real: DType,
}

/// Refuses a width that no weight can be changed to.
pub fn check_width(bits: usize) -> Result<()> {
    Affine { bits, group_size: 64, real: DType::F32 }.check(64)
}

impl Affine {
    fn format(self) -> Quantization {
        Quantization { mode: "affine", bits: self.bits, group_size: self.group_size }
    }

    fn packing(self) -> Packing {
        let Self { bits, group_size, real } = self;
        Packing { bits, group_size, companions: &COMPANIONS, companion_dtype: real }
    }
}

impl Codec for Affine {
    fn real(&self) -> DType {
        self.real
    }

    fn quantization(&self) -> Option<Quantization> {
        Some(self.format())
    }

    fn check(&self, cols: usize) -> Result<()> {
        let Self { bits, group_size, real } = *self;
        check_is_real(real)?;
        ensure!(
            AFFINE_BITS.contains(&bits) && AFFINE_GROUP_SIZES.contains(&group_size),
            Unsupported,
            "MLX has no affine format of {bits} bits in groups of {group_size}; it has {AFFINE_BITS:?} bits in groups of {AFFINE_GROUP_SIZES:?}"
        );
        self.packing().check(cols)
    }

    fn parts(&self, key: &str, shape: &[usize]) -> Vec<Part> {
        self.packing().parts(key, shape)
    }

    fn bytes(&self, shape: &[usize]) -> u64 {
        self.packing().bytes(shape)
    }

    fn may_end_block(&self, _matrix: [usize; 2], _row: usize) -> bool {
        true
    }

    fn spans(&self, [_, cols]: [usize; 2], rows: Range<usize>) -> Vec<Span> {
        self.packing().spans(cols, rows)
    }

    fn kernel_format(&self) -> Format {
        Format::Affine { bits: self.bits, group: self.group_size, real: self.real }
    }

    fn updated(&self, bits: Option<usize>) -> Result<Storage> {
        Ok(Storage(Member::Affine(Self { bits: bits.unwrap_or(self.bits), ..*self })))
    }

    /// Moving a group's bias can put any one of its values exactly where it should be. But a
    /// BF16 bias moves in steps about as large as those of 8-bit codes, which would undo the move.
    fn anchor_group(&self) -> Option<usize> {
        (self.bits < 8 || self.real != DType::BF16).then_some(self.group_size)
    }

    fn record(&self, key: &str, description: &mut Value) -> bool {
        settings::record(self.format(), key, description)
    }

    fn decode(&self, parts: &[&Stored], values: Range<usize>) -> Result<Vec<f64>> {
        let codes = self.packing().read_codes(parts[0], &values)?;
        let groups = self.packing().groups(&values);
        let scales = read_floats(parts[1], groups.clone())?;
        let grids = scales.into_iter().zip(read_floats(parts[2], groups)?);
        let mut decoded = Vec::with_capacity(codes.len());
        for (codes, (scale, bias)) in codes.chunks(self.group_size).zip(grids) {
            decoded.extend(codes.iter().map(|code| f64::from(*code) * scale + bias));
        }
        Ok(decoded)
    }

    fn allow_for_grid(&self, row: &[f64], epsilon: f64, bounds: &mut [f64], steps: &mut [f64]) {
        let top_code = f64::from((1 << self.bits) - 1);
        for (values, bounds, steps) in self.packing().split(row, bounds, steps) {
            let high = values.iter().copied().fold(f64::MIN, greater);
            let low = -values.iter().map(|value| -value).fold(f64::MIN, greater);
            let step = (high - low) / top_code;
            // A fusion may keep the base's grid, which can be two steps longer than the values
            // need. The scale and the bias are rounded too, and MLX makes no step below 1e-7.
            let error = step * (1.0 + 2.0 / top_code) + 2.0 * epsilon * largest(values) + 1e-7;
            steps.fill(step);
            bounds.iter_mut().for_each(|bound| *bound += error);
        }
    }
}

impl fmt::Display for Affine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-bit affine, group {}", self.bits, self.group_size)
    }
}
