//! The bytes of a Python object, through the buffer protocol.

#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::slice;

use lorafuse::TensorInfo;
use pyo3::buffer::PyBuffer;
use pyo3::exceptions::{PyBufferError, PyMemoryError};
use pyo3::prelude::*;

/// Contiguous bytes, which stay where they are for as long as this lives.
pub struct Buffer(PyBuffer<u8>);

impl Buffer {
    fn address(&self) -> *mut u8 {
        NonNull::new(self.0.buf_ptr().cast()).unwrap_or(NonNull::dangling()).as_ptr()
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the exporter keeps this many contiguous bytes alive until the buffer is released.
        // They are those of an evaluated MLX array, which MLX does not write while others hold it.
        unsafe { slice::from_raw_parts(self.address(), self.0.len_bytes()) }
    }
}

impl FromPyObject<'_, '_> for Buffer {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let buffer = PyBuffer::get(&object)?;
        if !buffer.is_c_contiguous() {
            return Err(PyBufferError::new_err("the buffer is not contiguous"));
        }
        // MLX's allocator for the CPU reports failure in no other way.
        if buffer.buf_ptr().is_null() && buffer.len_bytes() > 0 {
            let bytes = buffer.len_bytes();
            return Err(PyMemoryError::new_err(format!("cannot allocate {bytes} bytes")));
        }
        Ok(Self(buffer))
    }
}

/// A buffer that was made for us to fill.
pub struct NewBuffer(Buffer);

impl NewBuffer {
    /// Has the host allocate a tensor. It must show the memory to nothing else until the job ends.
    pub fn allocate(host: &Bound<PyAny>, tensor: &TensorInfo) -> PyResult<Self> {
        let values = (tensor.name(), tensor.dtype().to_string(), tensor.shape(), tensor.byte_len());
        let buffer: Buffer = host.call_method1("allocate", values)?.extract()?;
        if buffer.0.readonly() {
            return Err(PyBufferError::new_err("the buffer is read-only"));
        }
        Ok(Self(buffer))
    }
}

impl AsMut<[u8]> for NewBuffer {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: the bytes are alive and writable, and nothing else uses a new allocation.
        unsafe { slice::from_raw_parts_mut(self.0.address(), self.0.0.len_bytes()) }
    }
}
