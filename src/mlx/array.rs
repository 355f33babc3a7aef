//! The lazy array: construction, evaluation, and what happens after an evaluation fails.

use std::cell::Cell;
use std::fmt;
use std::rc::Rc;

use cxx::UniquePtr;

use super::tensor::{Memory, dims};
use super::{Device, Tensor, checked, ffi};
use crate::common::dtype::DType;
use crate::common::error::{Result, ensure};

thread_local! {
    /// Counts this thread's failed evaluations. MLX marks the arrays of a failed graph as done, and
    /// would return their garbage if asked again, so arrays from before a failure are refused.
    static FAILURES: Cell<u64> = const { Cell::new(0) };
}

/// A computation that MLX has not performed yet. Cloning is cheap.
///
/// An array stays on the thread that made it:
///
/// ```compile_fail
/// let array = lorafuse::mlx::Array::from_f32(&[1.0], &[1]).unwrap();
/// std::thread::spawn(move || drop(array));
/// ```
#[derive(Clone)]
pub struct Array {
    raw: Rc<UniquePtr<ffi::Array>>,
    dtype: DType,
    shape: Vec<usize>,
    device: Device,
    /// `FAILURES` when the array was described. Arrays that hold given values have none.
    made_after: Option<u64>,
}

impl Array {
    /// Copies row-major values into an `F32` array.
    pub fn from_f32(values: &[f32], shape: &[usize]) -> Result<Self> {
        Tensor::from_f32(values, shape)?.to_array()
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The same array, with operations on it and on their results done by `device`. Arrays start
    /// on the CPU, and an operation on two runs where its `self` does. Nothing is copied.
    pub fn on(&self, device: Device) -> Result<Self> {
        device.check()?;
        Ok(Self { device, ..self.clone() })
    }

    /// Computes the values.
    ///
    /// After an error, every array that an operation on this thread had returned is refused, since
    /// it may hold part of the failed work. Describe the computation again from tensors.
    ///
    /// An operation whose result does not fit in memory is an error. MLX's build for the CPU alone
    /// does not report that, so the memory is looked for just beforehand. If another thread takes
    /// the last of it in between, the process crashes inside MLX.
    pub fn eval(&self) -> Result<Tensor> {
        let done = checked(ffi::evaluate(self.raw()?, self.is_on_gpu()));
        let done = done.inspect_err(|_| FAILURES.set(FAILURES.get() + 1))?;
        let len = self.shape.iter().product::<usize>() * self.dtype.bits() / 8;
        Ok(Tensor::new(Memory::of(done, len)?, self.dtype, self.shape.clone()))
    }

    pub(super) fn leaf(raw: UniquePtr<ffi::Array>, dtype: DType) -> Result<Self> {
        let shape: Vec<_> =
            checked(ffi::shape(&raw))?.iter().map(|&length| length as usize).collect();
        // Sizes are safe to multiply from here on.
        dims(&shape)?;
        Ok(Self { raw: Rc::new(raw), dtype, shape, device: Device::Cpu, made_after: None })
    }

    /// The result of an operation on this array.
    pub(super) fn derive(
        &self,
        dtype: DType,
        operation: impl FnOnce(&ffi::Array, bool) -> Result<UniquePtr<ffi::Array>, cxx::Exception>,
    ) -> Result<Self> {
        let raw = checked(operation(self.raw()?, self.is_on_gpu()))?;
        Ok(Self {
            device: self.device,
            made_after: Some(FAILURES.get()),
            ..Self::leaf(raw, dtype)?
        })
    }

    pub(super) fn raw(&self) -> Result<&ffi::Array> {
        ensure!(
            self.made_after.is_none_or(|failures| failures == FAILURES.get()),
            Mlx,
            "this array was made before an evaluation that failed; make it again from tensors"
        );
        Ok(&self.raw)
    }

    fn is_on_gpu(&self) -> bool {
        self.device == Device::Gpu
    }
}

impl fmt::Debug for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Array({} {:?})", self.dtype, self.shape)
    }
}
