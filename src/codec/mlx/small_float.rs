//! What mxfp4, mxfp8 and nvfp4 share: each code is a small float, which is multiplied by a one-byte
//! scale for its group.

use std::fmt;
use std::ops::Range;

use serde_json::Value;

use super::packing::{Packing, SCALES};
use super::settings;
use crate::codec::{Codec, Member, Quantization, Span, Storage};
use crate::common::dtype::DType;
use crate::common::error::{Result, error};
use crate::common::extremes::largest;
use crate::common::options;
use crate::common::part::Part;
use crate::io::header::Stored;
use crate::mlx::kernel::Format;

pub struct SmallFloat {
    pub format: Quantization,
    /// The formats that an updated weight can have, by width.
    pub(in crate::codec) widths: &'static [(usize, Member)],
    pub kernel_format: Format,
    /// The value of a code.
    pub level: fn(u8) -> f64,
    /// The value of a scale's byte.
    pub scale: fn(u8) -> f64,
    /// The widest gap that the levels can have at a value of the first size, in a group whose
    /// largest value has the second.
    pub gap: fn(f64, f64) -> f64,
    /// A tool may store a group as zeros if all of its values are smaller than this.
    pub underflow: f64,
}

impl SmallFloat {
    fn packing(&self) -> Packing {
        let Quantization { bits, group_size, .. } = self.format;
        Packing { bits, group_size, companions: &[SCALES], companion_dtype: DType::U8 }
    }
}

impl Codec for SmallFloat {
    fn real(&self) -> DType {
        DType::BF16
    }

    fn quantization(&self) -> Option<Quantization> {
        Some(self.format)
    }

    fn check(&self, cols: usize) -> Result<()> {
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
        self.kernel_format
    }

    fn updated(&self, bits: Option<usize>) -> Result<Storage> {
        let bits = bits.unwrap_or(self.format.bits);
        let found = self.widths.iter().find(|(width, _)| *width == bits);
        found.map(|(_, member)| Storage(*member)).ok_or_else(|| {
            error!(
                Unsupported,
                "it is stored as {self}, which cannot be changed to {bits} bits; drop {}, or pass {} in its place",
                options::bits(),
                options::dequantize()
            )
        })
    }

    fn anchor_group(&self) -> Option<usize> {
        None
    }

    fn record(&self, key: &str, description: &mut Value) -> bool {
        settings::record(self.format, key, description)
    }

    fn decode(&self, parts: &[&Stored], values: Range<usize>) -> Result<Vec<f64>> {
        let codes = self.packing().read_codes(parts[0], &values)?;
        let scales = parts[1].read_range(self.packing().groups(&values))?;
        let levels: Vec<_> = (0..=u8::MAX).map(self.level).collect();
        let mut decoded = Vec::with_capacity(codes.len());
        for (codes, scale) in codes.chunks(self.format.group_size).zip(scales) {
            let scale = (self.scale)(scale);
            decoded.extend(codes.iter().map(|code| levels[usize::from(*code)] * scale));
        }
        Ok(decoded)
    }

    fn allow_for_grid(&self, row: &[f64], _epsilon: f64, bounds: &mut [f64], steps: &mut [f64]) {
        for (values, bounds, steps) in self.packing().split(row, bounds, steps) {
            let size = largest(values);
            let lost = if size < self.underflow { size } else { 0.0 };
            for ((value, bound), step) in values.iter().zip(bounds).zip(steps) {
                *step = (self.gap)(value.abs(), size);
                // A tool that rounds the scale down clips the largest values by up to a third.
                let clipped = if value.abs() > size * 0.6 { value.abs() / 3.0 } else { 0.0 };
                *bound += step.max(clipped).max(lost);
            }
        }
    }
}

impl fmt::Display for SmallFloat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.format.mode)
    }
}

/// A 4-bit float with two exponent bits and one fraction bit.
pub fn e2m1(code: u8) -> f64 {
    float(code, 2, 1)
}

/// An 8-bit float with four exponent bits and three fraction bits.
pub fn e4m3(code: u8) -> f64 {
    float(code, 4, 3)
}

/// An 8-bit power of two.
pub fn e8m0(code: u8) -> f64 {
    2f64.powi(i32::from(code) - 127)
}

/// A float with a sign bit and these other bits. It has subnormal values and no infinity.
fn float(code: u8, exponent_bits: u8, fraction_bits: u8) -> f64 {
    let fraction = f64::from(code & ((1 << fraction_bits) - 1)) / f64::from(1 << fraction_bits);
    let exponent = i32::from(code >> fraction_bits & ((1 << exponent_bits) - 1));
    let sign = if code >> (exponent_bits + fraction_bits) & 1 == 1 { -1.0 } else { 1.0 };
    let bias = (1 << (exponent_bits - 1)) - 1;
    sign * (f64::from(exponent.min(1)) + fraction) * 2f64.powi(exponent.max(1) - bias)
}
