//! A tensor's name, type and shape, without its values.

use super::dtype::DType;
use super::error::{Result, ensure};

/// The length of each axis. A vector's or a matrix's needs no allocation.
pub type Shape = smallvec::SmallVec<[usize; 2]>;

/// A stored tensor. A dense weight is one part, and a quantized weight is several.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Part {
    pub name: String,
    pub dtype: DType,
    pub shape: Vec<usize>,
}

impl Part {
    pub fn bytes(&self) -> u64 {
        self.shape.iter().product::<usize>() as u64 * self.dtype.bits() as u64 / 8
    }

    /// Confirms that a caller's buffer has the size of this tensor.
    pub fn check_len(&self, len: usize) -> Result<()> {
        let Self { name, dtype, shape } = self;
        ensure!(
            len as u64 == self.bytes(),
            InvalidArgument,
            "the buffer for {name} has {len} bytes, but {dtype} of shape {shape:?} takes {}",
            self.bytes()
        );
        Ok(())
    }
}
