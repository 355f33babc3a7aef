//! Tensors as the `mlx::core::array`s of a program that shares this library's MLX.

use std::ffi::c_void;

use super::tensor::{Memory, dims, dtype_of, element};
use super::{Tensor, checked, ffi};
use crate::common::error::{Result, error};

impl Tensor {
    /// Shares the memory of an `mlx::core::array`. The caller keeps its own handle, and may drop it.
    ///
    /// An array that MLX has not computed yet is evaluated first, on this thread. Its values are
    /// copied only if they are not in row-major order, as those of a transposed view are not.
    ///
    /// # Safety
    ///
    /// `array` must be null, which is an error, or point to a live `mlx::core::array` of the MLX
    /// that this library is linked with. In mlx-c, that pointer is the `ctx` of an `mlx_array`. No
    /// other thread may evaluate the array during the call, and nothing may write to its memory
    /// while the tensor exists. MLX's own operations never do.
    pub unsafe fn from_mlx(array: *const c_void) -> Result<Self> {
        // SAFETY: the caller promises a live array, if the pointer is not null.
        let array = unsafe { array.cast::<ffi::Array>().as_ref() };
        let array = array.ok_or_else(|| error!(InvalidArgument, "the array's handle is null"))?;
        let dtype = dtype_of(checked(ffi::element_of(array))?)?;
        let shape: Vec<_> = checked(ffi::shape(array))?.iter().map(|&axis| axis as usize).collect();
        dims(&shape)?;
        let len = shape.iter().product::<usize>() * dtype.bits() / 8;
        Ok(Self::new(Memory::of(checked(ffi::adopt(array))?, len)?, dtype, shape))
    }

    /// The address of the evaluated `mlx::core::array` that holds the values. It is an error if MLX
    /// has no such element type.
    ///
    /// The pointer is valid while this tensor or a clone of it exists. To keep the array for longer,
    /// copy it in C++, which shares its memory. Do not change, move or delete the array behind it.
    pub fn as_mlx(&self) -> Result<*const c_void> {
        element(self.dtype())?;
        Ok(self.memory().array.as_ptr().cast())
    }
}

#[cfg(test)]
mod tests {
    use std::ptr;

    use super::Tensor;
    use crate::common::dtype::DType;
    use crate::common::error::ErrorKind;
    use crate::mlx::Array;
    use crate::mlx::tensor::ELEMENTS;

    fn take(array: &Array) -> Tensor {
        // SAFETY: the array is alive, and only this thread has it.
        unsafe { Tensor::from_mlx(ptr::from_ref(array.raw().unwrap()).cast()) }.unwrap()
    }

    #[test]
    fn a_handle_of_each_type_shares_memory_and_outlives_its_source() {
        for (dtype, _) in ELEMENTS {
            let bytes: Vec<_> = (0..6 * dtype.bits() / 8).map(|at| u8::from(at % 3 == 1)).collect();
            let source = Tensor::from_bytes(dtype, &[2, 3], &bytes).unwrap();
            // SAFETY: `source` keeps the array alive.
            let taken = unsafe { Tensor::from_mlx(source.as_mlx().unwrap()) }.unwrap();
            assert_eq!(taken.bytes().as_ptr(), source.bytes().as_ptr());
            drop(source);
            assert_eq!(
                (taken.dtype(), taken.shape(), taken.bytes()),
                (dtype, &[2, 3][..], &*bytes)
            );
        }
    }

    #[test]
    fn lazy_arrays_and_views_are_taken_in_row_major_order() {
        let array = Array::from_f32(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0], &[2, 3]).unwrap();
        let values = |array: Array| take(&array).to_f32().unwrap();
        assert_eq!(values(array.add(&array).unwrap()), [2.0, 4.0, 6.0, 8.0, 10.0, 12.0]);
        assert_eq!(values(array.transpose(&[1, 0]).unwrap()), [1.0, 4.0, 2.0, 5.0, 3.0, 6.0]);
        let row = Array::from_f32(&[1.0, 2.0], &[2]).unwrap();
        assert_eq!(values(row.broadcast_to(&[2, 2]).unwrap()), [1.0, 2.0, 1.0, 2.0]);
        assert!(values(Array::from_f32(&[], &[0, 3]).unwrap()).is_empty());
    }

    #[test]
    fn a_null_handle_and_a_type_that_mlx_lacks_are_errors() {
        // SAFETY: null is allowed.
        let error = unsafe { Tensor::from_mlx(ptr::null()) }.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument);
        let small = Tensor::from_bytes(DType::F8E4M3, &[2], &[1, 2]).unwrap();
        assert_eq!(small.as_mlx().unwrap_err().kind(), ErrorKind::Unsupported);
    }
}
