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

pub(crate) mod algebra;
mod array;
pub(crate) mod cells;
mod ffi;
mod handle;
pub(crate) mod kernel;
pub(crate) mod link;
mod ops;
pub(crate) mod tensor;

pub use array::Array;
pub(crate) use tensor::{Buffer, Tensor};

use crate::common::error::{Error, Result, ensure, error};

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
        let remedy = if cfg!(target_os = "macos") {
            "use an MLX that is built with Metal, outside any sandbox that hides the GPU"
        } else {
            "build with MLX_DIR set to MLX's CUDA wheel"
        };
        ensure!(
            self.is_available(),
            Unsupported,
            "this build of MLX has no GPU; use the CPU, or {remedy}"
        );
        Ok(())
    }
}

/// The version of the MLX library in use.
pub fn version() -> String {
    ffi::version().unwrap_or_default()
}

/// Gives the memory of dropped tensors back to the system.
///
/// MLX keeps freed memory to use it again: a little on Linux, but up to most of the machine's on a
/// Mac. Call this after dropping a model that nothing replaces. The cache is shared with any other
/// user of MLX in the process, so the library never empties it unasked.
pub fn clear_cache() -> Result<()> {
    checked(ffi::clear_cache())
}

/// Limits how much freed memory MLX keeps, for the whole process. The library never calls this.
pub fn set_cache_limit(bytes: usize) -> Result<()> {
    checked(ffi::set_cache_limit(bytes))
}

/// The one place where a C++ exception becomes an [`Error`].
fn checked<T>(result: Result<T, cxx::Exception>) -> Result<T, Error> {
    result.map_err(|exception| explain(exception.what()))
}

fn explain(cause: &str) -> Error {
    if cause.contains("[metal::load_device]") {
        error!(
            Unsupported,
            "MLX finds no Metal device, and on a Mac it needs one even to work on the CPU; run \
             outside the sandbox or virtual machine that hides the GPU (MLX: {cause})"
        )
    } else if cause.contains("alloc") {
        // Metal's, CUDA's, the bridge's and `std::bad_alloc`'s words have only this in common.
        Error::out_of_memory(cause)
    } else {
        error!(Mlx, "MLX: {cause}")
    }
}

#[cfg(test)]
mod tests {
    use super::explain;
    use crate::common::error::ErrorKind;

    #[test]
    fn a_missing_metal_device_is_explained() {
        // These are the words of MLX's library for macOS.
        let error = explain("[metal::load_device] No Metal device available.");
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert!(error.to_string().contains("even to work on the CPU; run outside the sandbox"));
    }
}
