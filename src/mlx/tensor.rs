//! Memory that MLX owns: a [`Buffer`] while it is being filled, and a [`Tensor`] afterwards.

use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, PoisonError};
use std::{fmt, slice};

use cxx::UniquePtr;

use super::ffi::{self, Element};
use super::{Array, checked};
use crate::common::dtype::DType;
use crate::common::error::{Result, ensure, error};
use crate::common::limits;

pub(super) const ELEMENTS: [(DType, Element); 14] = [
    (DType::Bool, Element::Bool),
    (DType::U8, Element::U8),
    (DType::U16, Element::U16),
    (DType::U32, Element::U32),
    (DType::U64, Element::U64),
    (DType::I8, Element::I8),
    (DType::I16, Element::I16),
    (DType::I32, Element::I32),
    (DType::I64, Element::I64),
    (DType::F16, Element::F16),
    (DType::BF16, Element::BF16),
    (DType::F32, Element::F32),
    (DType::F64, Element::F64),
    (DType::C64, Element::C64),
];

pub(super) fn element(dtype: DType) -> Result<Element> {
    let found = ELEMENTS.into_iter().find_map(|(own, element)| (own == dtype).then_some(element));
    found.ok_or_else(|| error!(Unsupported, "MLX has no {dtype} type; use the tensor's bytes"))
}

pub(super) fn dtype_of(element: Element) -> Result<DType> {
    let found = ELEMENTS.into_iter().find_map(|(dtype, own)| (own == element).then_some(dtype));
    found.ok_or_else(|| error!(Unsupported, "the array has an element type that lorafuse lacks"))
}

/// The shape as MLX takes it. MLX itself would let a negative axis or an overflow through.
pub(super) fn dims(shape: &[usize]) -> Result<Vec<i32>> {
    // Strides skip over an empty axis, so they must not overflow without it either.
    let widest = shape.iter().try_fold(64_usize, |bits, &length| bits.checked_mul(length.max(1)));
    let dims: Option<Vec<_>> = shape.iter().map(|&length| i32::try_from(length).ok()).collect();
    dims.filter(|dims| widest.is_some() && dims.len() <= limits::AXES)
        .ok_or_else(|| error!(InvalidArgument, "the shape {shape:?} is too large for MLX"))
}

/// An evaluated, row-major MLX array, and where its bytes are.
pub(super) struct Memory {
    pub array: UniquePtr<ffi::Array>,
    address: NonNull<u8>,
    len: usize,
}

// SAFETY: the array is evaluated, so it is tied to no stream. MLX counts references to it
// atomically, and may read it, use it as an input and drop it on any thread.
unsafe impl Send for Memory {}
// SAFETY: as above. Its bytes are written only through `Buffer`, which hands out disjoint ranges.
unsafe impl Sync for Memory {}

impl Memory {
    /// `array` must be evaluated, row-major and `len` bytes long.
    pub fn of(array: UniquePtr<ffi::Array>, len: usize) -> Result<Self> {
        let address = NonNull::new(checked(ffi::address(&array))?);
        ensure!(address.is_some() || len == 0, OutOfMemory, "cannot allocate {len} bytes");
        Ok(Self { array, address: address.unwrap_or(NonNull::dangling()), len })
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the array keeps `len` bytes at `address` alive. MLX reuses an array's memory for
        // a result only when it holds the last reference, and `self` is one. A `Buffer` gives up
        // its `Memory` only once every byte is written.
        unsafe { slice::from_raw_parts(self.address.as_ptr(), self.len) }
    }
}

/// A tensor that is being filled, possibly by several threads.
pub(crate) struct Buffer {
    memory: Memory,
    dtype: DType,
    shape: Vec<usize>,
    /// The start and end of each range handed out, and whether it was filled.
    ranges: Mutex<BTreeMap<usize, (usize, bool)>>,
}

impl Buffer {
    pub fn new(dtype: DType, shape: &[usize]) -> Result<Self> {
        let mlx_shape = dims(shape)?;
        let len = dtype.bytes_for(shape).ok_or_else(|| {
            error!(InvalidArgument, "a {dtype} tensor of shape {shape:?} does not fill whole bytes")
        })?;
        let array = match element(dtype) {
            Ok(element) => ffi::allocate(&mlx_shape, element),
            // Types that MLX lacks are held as plain bytes, on two axes so that each fits an i32.
            Err(_) => ffi::allocate(&dims(&[len.div_ceil(256), 256])?, Element::U8),
        };
        let memory = Memory::of(checked(array)?, len)?;
        Ok(Self { memory, dtype, shape: shape.into(), ranges: Mutex::default() })
    }

    /// Has `write` set all `len` bytes from `start`. No byte is handed out twice.
    pub fn fill(
        &self,
        start: usize,
        len: usize,
        write: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let lock = || self.ranges.lock().unwrap_or_else(PoisonError::into_inner);
        let end = start.saturating_add(len);
        if len == 0 {
            return Ok(());
        }
        {
            let mut ranges = lock();
            let is_free = ranges.range(..end).next_back().is_none_or(|(_, last)| last.0 <= start);
            ensure!(
                is_free && end <= self.memory.len,
                Mlx,
                "bytes {start}..{end} of a tensor are not free"
            );
            ranges.insert(start, (end, false));
        }
        // SAFETY: the range lies inside the allocation and was claimed above, so nothing else
        // refers to it, and MLX has not been given the array to read.
        write(unsafe { slice::from_raw_parts_mut(self.memory.address.as_ptr().add(start), len) })?;
        lock().insert(start, (end, true));
        Ok(())
    }

    pub fn finish(self) -> Result<Tensor> {
        let ranges = self.ranges.into_inner().unwrap_or_else(PoisonError::into_inner);
        let filled =
            ranges.iter().filter(|(_, range)| range.1).map(|(start, range)| range.0 - start);
        ensure!(
            filled.sum::<usize>() == self.memory.len,
            Mlx,
            "a tensor was not completely filled"
        );
        Ok(Tensor::new(self.memory, self.dtype, self.shape))
    }
}

struct Inner {
    memory: Memory,
    dtype: DType,
    shape: Vec<usize>,
}

/// Values in MLX's memory: computed, in row-major order and never changed.
///
/// Cloning shares the memory. Two tensors are equal if their type, shape and bytes are.
#[derive(Clone)]
pub struct Tensor(Arc<Inner>);

impl Tensor {
    pub(super) fn new(memory: Memory, dtype: DType, shape: Vec<usize>) -> Self {
        Self(Arc::new(Inner { memory, dtype, shape }))
    }

    /// Copies little-endian, row-major bytes into a tensor.
    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<Self> {
        ensure!(
            dtype.bytes_for(shape) == Some(bytes.len()),
            InvalidArgument,
            "{} bytes are not a {dtype} tensor of shape {shape:?}",
            bytes.len()
        );
        // C++ may assume that a boolean is 0 or 1.
        ensure!(
            dtype != DType::Bool || bytes.iter().all(|byte| *byte <= 1),
            InvalidArgument,
            "a BOOL tensor holds a byte that is neither 0 nor 1"
        );
        let buffer = Buffer::new(dtype, shape)?;
        buffer.fill(0, bytes.len(), |into| {
            into.copy_from_slice(bytes);
            Ok(())
        })?;
        buffer.finish()
    }

    /// Copies row-major values into an `F32` tensor.
    pub fn from_f32(values: &[f32], shape: &[usize]) -> Result<Self> {
        Self::from_bytes(DType::F32, shape, bytemuck::cast_slice(values))
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.0.dtype
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.0.shape
    }

    /// The values, little-endian and row-major, with no copy.
    pub fn bytes(&self) -> &[u8] {
        self.0.memory.bytes()
    }

    /// A copy of the values of an `F32`, `F16` or `BF16` tensor.
    pub fn to_f32(&self) -> Result<Vec<f32>> {
        let dtype = self.dtype();
        ensure!(
            dtype.is_real(),
            InvalidArgument,
            "a {dtype} tensor is not read as f32; convert it with `astype`"
        );
        dtype.read_f32(self.shape().iter().product(), |into| {
            into.copy_from_slice(self.bytes());
            Ok(())
        })
    }

    /// The same memory as the input of a computation.
    pub fn to_array(&self) -> Result<Array> {
        element(self.dtype())?;
        Array::leaf(self.share()?, self.dtype())
    }

    pub(super) fn memory(&self) -> &Memory {
        &self.0.memory
    }

    pub(super) fn share(&self) -> Result<UniquePtr<ffi::Array>> {
        checked(ffi::share(&self.0.memory.array))
    }

    /// MLX's handle. If this was the last reference, MLX may now overwrite the memory.
    pub(super) fn into_raw(self) -> Result<UniquePtr<ffi::Array>> {
        Arc::try_unwrap(self.0)
            .map_or_else(|shared| Self(shared).share(), |inner| Ok(inner.memory.array))
    }
}

impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
            || (self.dtype(), self.shape(), self.bytes())
                == (other.dtype(), other.shape(), other.bytes())
    }
}

impl Eq for Tensor {}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({} {:?})", self.dtype(), self.shape())
    }
}
