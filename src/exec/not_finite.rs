//! Finds out why a block's result is not finite.

use std::ops::Range;

use super::worker::Worker;
use crate::common::dtype::DType;
use crate::common::error::{Error, Result, error};
use crate::common::options;
use crate::mlx::kernel::{Format, Rounding, Terms};
use crate::plan::step::Step;

/// The error for a block whose result is not finite. It blames the base only if the base's own
/// values are not finite.
pub fn not_finite(worker: &Worker, rows: Range<usize>) -> Error {
    let Step { name, to, edits, .. } = worker.step;
    let error = if (!edits.is_empty() || to.is_quantized())
        && matches!(is_source_finite(worker, rows), Ok(false))
    {
        error!(NotFinite, "the base's {name} holds NaN or infinity; fetch the model again")
    } else if to.real() == DType::F16 {
        error!(
            NotFinite,
            "the result for {name} overflows F16, whose largest value is 65504; check the scale, or pass {}",
            options::dtype_bf16_or_f32()
        )
    } else {
        error!(
            NotFinite,
            "the result for {name} is not finite in {to}; check the scale and, for DoRA, that no row of the updated weight is zero"
        )
    };
    error.about(name)
}

fn is_source_finite(worker: &Worker, rows: Range<usize>) -> Result<bool> {
    let (block, to) = (worker.read(rows)?, Format::Dense(DType::F32));
    let decoded = worker.backend.fuse(block, &Terms::default(), to, &Rounding::default())?;
    Ok(decoded.data.bytes().chunks_exact(4).map(bytemuck::pod_read_unaligned).all(f32::is_finite))
}
