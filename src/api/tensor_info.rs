//! A tensor without its values.

use crate::common::dtype::DType;
use crate::common::error::{Result, ensure};
use crate::common::limits;
use crate::common::part::Part;

/// The name, type and shape of a tensor whose memory is the caller's, or that has none.
///
/// The values of such a tensor are little-endian and row-major, with no gaps.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct TensorInfo(pub(super) Part);

impl TensorInfo {
    /// Describes a tensor as it is stored. A quantized weight is several tensors, such as `weight`,
    /// `scales` and `biases`. It is an error if no tensor can have this type and shape.
    pub fn new(name: impl Into<String>, dtype: DType, shape: &[usize]) -> Result<Self> {
        let name = name.into();
        // An empty axis must not hide an overflow of the others.
        let widest = shape.iter().try_fold(64_usize, |bits, &axis| bits.checked_mul(axis.max(1)));
        ensure!(
            widest.is_some()
                && shape.len() <= limits::AXES
                && shape.iter().all(|axis| *axis <= limits::AXIS_LENGTH),
            Limit,
            "{name} has the shape {shape:?}, which is too large; a tensor has at most {} axes, each of at most {} elements, and its size fits in 64 bits",
            limits::AXES,
            limits::AXIS_LENGTH
        );
        ensure!(
            dtype.bytes_for(shape).is_some(),
            InvalidArgument,
            "{name} is {dtype} of shape {shape:?}, which does not fill whole bytes"
        );
        Ok(Self(Part { name, dtype, shape: shape.into() }))
    }

    /// Its key in the model.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.0.dtype
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.0.shape
    }

    /// How many bytes its values take.
    pub fn byte_len(&self) -> usize {
        self.0.bytes() as usize
    }
}
