//! A small, safe part of MLX: enough to run a model on the weights that this crate loads.
//!
//! MLX is lazy. An [`Array`] describes a computation, and [`Array::eval`] performs it and gives a
//! [`Tensor`]. A description belongs to the thread that made it; a tensor can go
//! anywhere. Every operation returns a `Result`, and none broadcasts or changes type unasked.
//!
//! ```
//! use lorafuse::mlx::Array;
//!
//! let x = Array::from_f32(&[1.0, 2.0], &[1, 2])?;
//! let w = Array::from_f32(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0], &[3, 2])?;
//! let y = x.matmul(&w.transpose(&[1, 0])?)?;
//! assert_eq!(y.eval()?.to_f32()?, [5.0, 11.0, 17.0]);
//! assert!(x.add(&w).is_err());
//! # Ok::<(), lorafuse::Error>(())
//! ```

#![allow(unsafe_code)]

mod array;
mod ffi;
pub(crate) mod kernel;
pub(crate) mod link;
mod ops;
pub(crate) mod tensor;

pub use array::Array;
pub(crate) use tensor::{Buffer, Tensor};

use crate::error::{Error, Result, ensure, error};

/// Where MLX computes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Device {
    /// The processor.
    #[default]
    Cpu,
    /// Metal on Apple silicon, or CUDA if this crate was built against MLX's CUDA wheel.
    Gpu,
}

impl Device {
    /// Whether this build of MLX can use the device on this machine.
    pub fn is_available(self) -> bool {
        self == Self::Cpu || ffi::has_gpu().unwrap_or(false)
    }

    pub(crate) fn check(self) -> Result<()> {
        ensure!(
            self.is_available(),
            Unsupported,
            "this build of MLX has no GPU; use the CPU, or build with MLX_DIR set to MLX's CUDA wheel"
        );
        Ok(())
    }
}

/// The version of the MLX library in use.
pub fn version() -> String {
    ffi::version().unwrap_or_default()
}

/// The one place where a C++ exception becomes an [`Error`].
fn checked<T>(result: Result<T, cxx::Exception>) -> Result<T, Error> {
    result.map_err(|exception| match exception.what() {
        // Metal's, CUDA's, the bridge's and `std::bad_alloc`'s words have only this in common.
        cause if cause.contains("alloc") => Error::out_of_memory(cause),
        cause => error!(Mlx, "MLX: {cause}"),
    })
}
