//! A weight that is one tensor of its values.

use std::fmt;
use std::ops::Range;

use half::{bf16, f16};
use serde_json::Value;

use super::{Codec, Quantization, Span, Storage};
use crate::common::dtype::DType;
use crate::common::error::{Result, ensure};
use crate::common::part::Part;
use crate::io::header::Stored;
use crate::mlx::kernel::Format;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dense(pub DType);

impl Codec for Dense {
    fn real(&self) -> DType {
        self.0
    }

    fn quantization(&self) -> Option<Quantization> {
        None
    }

    fn check(&self, _cols: usize) -> Result<()> {
        check_is_real(self.0)
    }

    fn parts(&self, key: &str, shape: &[usize]) -> Vec<Part> {
        vec![Part { name: key.into(), dtype: self.0, shape: shape.into() }]
    }

    fn bytes(&self, shape: &[usize]) -> u64 {
        shape.iter().product::<usize>() as u64 * self.0.bits() as u64 / 8
    }

    fn may_end_block(&self, _matrix: [usize; 2], _row: usize) -> bool {
        true
    }

    fn spans(&self, [_, cols]: [usize; 2], rows: Range<usize>) -> Vec<Span> {
        vec![Span::of_rows(0, &rows, cols * self.0.bits() / 8)]
    }

    fn kernel_format(&self) -> Format {
        Format::Dense(self.0)
    }

    fn updated(&self, _bits: Option<usize>) -> Result<Storage> {
        Ok(Storage::dense(self.0))
    }

    fn anchor_group(&self) -> Option<usize> {
        None
    }

    fn record(&self, _key: &str, _description: &mut Value) -> bool {
        false
    }

    fn decode(&self, parts: &[&Stored], values: Range<usize>) -> Result<Vec<f64>> {
        read_floats(parts[0], values)
    }

    fn allow_for_grid(&self, _row: &[f64], _epsilon: f64, _bounds: &mut [f64], _steps: &mut [f64]) {
    }
}

impl fmt::Display for Dense {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Refuses an element type that cannot be computed on.
pub fn check_is_real(dtype: DType) -> Result<()> {
    ensure!(
        dtype.is_real(),
        Unsupported,
        "it is stored as {dtype}, and only F32, F16 and BF16 can be computed on; use a base in one of those"
    );
    Ok(())
}

/// A range of the values of a tensor of F16, BF16, F32 or F64.
pub fn read_floats(tensor: &Stored, values: Range<usize>) -> Result<Vec<f64>> {
    fn each<const N: usize>(bytes: &[u8], value: impl Fn([u8; N]) -> f64) -> Vec<f64> {
        bytes.as_chunks().0.iter().copied().map(value).collect()
    }
    let size = tensor.dtype.bits() / 8;
    let bytes = tensor.read_range(values.start * size..values.end * size)?;
    Ok(match tensor.dtype {
        DType::F16 => each(&bytes, |bytes| f16::from_le_bytes(bytes).to_f32_const().into()),
        DType::BF16 => each(&bytes, |bytes| bf16::from_le_bytes(bytes).to_f32().into()),
        DType::F32 => each(&bytes, |bytes| f32::from_le_bytes(bytes).into()),
        _ => each(&bytes, f64::from_le_bytes),
    })
}
