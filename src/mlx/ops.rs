//! MLX's stock operations, each behind the checks that MLX leaves out.

use std::ops::Range;

use cxx::{Exception, UniquePtr};

use super::tensor::{dims, element};
use super::{Array, Tensor, ffi};
use crate::common::dtype::DType;
use crate::common::error::{Result, ensure};

type Raw = Result<UniquePtr<ffi::Array>, Exception>;

impl Array {
    /// The values converted to another type.
    pub fn astype(&self, dtype: DType) -> Result<Self> {
        let element = element(dtype)?;
        self.derive(dtype, |a, gpu| ffi::astype(a, element, gpu))
    }

    /// The same values, in row-major order, under another shape.
    pub fn reshape(&self, shape: &[usize]) -> Result<Self> {
        let shape = dims(shape)?;
        self.derive(self.dtype(), |a, gpu| ffi::reshape(a, &shape, gpu))
    }

    /// The array repeated along new leading axes, and along axes of length 1.
    pub fn broadcast_to(&self, shape: &[usize]) -> Result<Self> {
        let shape = dims(shape)?;
        self.derive(self.dtype(), |a, gpu| ffi::broadcast_to(a, &shape, gpu))
    }

    /// The axes in the given order.
    pub fn transpose(&self, axes: &[usize]) -> Result<Self> {
        let axes =
            axes.iter().map(|&axis| self.axis("transpose", axis)).collect::<Result<Vec<_>>>()?;
        self.derive(self.dtype(), |a, gpu| ffi::transpose(a, &axes, gpu))
    }

    /// A range of one axis.
    pub fn slice(&self, axis: usize, range: Range<usize>) -> Result<Self> {
        self.axis("slice", axis)?;
        ensure!(
            range.start <= range.end && range.end <= self.shape()[axis],
            InvalidArgument,
            "slice: {range:?} is not within axis {axis} of {:?}",
            self.shape()
        );
        let (mut start, mut stop) = (vec![0; self.shape().len()], dims(self.shape())?);
        (start[axis], stop[axis]) = (range.start as i32, range.end as i32);
        self.derive(self.dtype(), |a, gpu| ffi::slice(a, &start, &stop, gpu))
    }

    /// The given entries of the first axis, as in an embedding lookup.
    pub fn take(&self, indices: &[u32]) -> Result<Self> {
        self.axis("take", 0)?;
        let outside = indices.iter().find(|&&index| index as usize >= self.shape()[0]);
        ensure!(
            outside.is_none(),
            InvalidArgument,
            "take: {outside:?} is past the first axis of {:?}",
            self.shape()
        );
        let indices =
            Tensor::from_bytes(DType::U32, &[indices.len()], bytemuck::cast_slice(indices))?
                .share()?;
        self.derive(self.dtype(), |a, gpu| ffi::take(a, &indices, gpu))
    }

    /// This array followed by `other` along an axis.
    pub fn concatenate(&self, other: &Self, axis: usize) -> Result<Self> {
        let index = self.axis("concatenate", axis)?;
        other.axis("concatenate", axis)?;
        self.same_dtype("concatenate", other)?;
        dims(&[self.shape()[axis] + other.shape()[axis]])?;
        let other = other.raw()?;
        self.derive(self.dtype(), |a, gpu| ffi::concatenate(a, other, index, gpu))
    }

    /// The sum of two float arrays of one shape and type.
    pub fn add(&self, other: &Self) -> Result<Self> {
        self.elementwise("add", other, ffi::add)
    }

    /// The difference of two float arrays of one shape and type.
    pub fn subtract(&self, other: &Self) -> Result<Self> {
        self.elementwise("subtract", other, ffi::subtract)
    }

    /// The element-wise product of two float arrays of one shape and type.
    pub fn multiply(&self, other: &Self) -> Result<Self> {
        self.elementwise("multiply", other, ffi::multiply)
    }

    /// The element-wise quotient of two float arrays of one shape and type.
    pub fn divide(&self, other: &Self) -> Result<Self> {
        self.elementwise("divide", other, ffi::divide)
    }

    /// Every value plus a number.
    pub fn add_scalar(&self, value: f32) -> Result<Self> {
        self.add(&self.filled_with(value)?)
    }

    /// Every value times a number.
    pub fn multiply_scalar(&self, value: f32) -> Result<Self> {
        self.multiply(&self.filled_with(value)?)
    }

    /// The matrix product of `[.., m, k]` with `[k, n]`, or with `[.., k, n]` of the same leading axes.
    pub fn matmul(&self, other: &Self) -> Result<Self> {
        self.float("matmul")?;
        self.same_dtype("matmul", other)?;
        let fits = match (self.shape(), other.shape()) {
            ([batch @ .., _, inner], [other_batch @ .., other_inner, _]) => {
                inner == other_inner && (other_batch.is_empty() || batch == other_batch)
            }
            _ => false,
        };
        ensure!(
            fits,
            InvalidArgument,
            "matmul: {:?} cannot multiply {:?}",
            self.shape(),
            other.shape()
        );
        // MLX folds the leading axes into the rows, and counts those in an i32.
        dims(&[self.shape().iter().rev().skip(1).product()])?;
        let other = other.raw()?;
        self.derive(self.dtype(), |a, gpu| ffi::matmul(a, other, gpu))
    }

    /// The square root of each value.
    pub fn sqrt(&self) -> Result<Self> {
        self.derive(self.float("sqrt")?, ffi::sqrt)
    }

    /// The hyperbolic tangent of each value.
    pub fn tanh(&self) -> Result<Self> {
        self.derive(self.float("tanh")?, ffi::tanh)
    }

    /// The sums along an axis, which stays, with length 1.
    pub fn sum(&self, axis: usize) -> Result<Self> {
        let axis = self.axis("sum", axis)?;
        self.derive(self.float("sum")?, |a, gpu| ffi::sum(a, axis, gpu))
    }

    /// The `U32` positions of the largest values along an axis, which stays, with length 1.
    pub fn argmax(&self, axis: usize) -> Result<Self> {
        self.float("argmax")?;
        let axis = self.axis("argmax", axis)?;
        self.derive(DType::U32, |a, gpu| ffi::argmax(a, axis, gpu))
    }

    /// The softmax along an axis.
    pub fn softmax(&self, axis: usize) -> Result<Self> {
        let axis = self.axis("softmax", axis)?;
        self.derive(self.float("softmax")?, |a, gpu| ffi::softmax(a, axis, gpu))
    }

    fn filled_with(&self, value: f32) -> Result<Self> {
        Self::from_f32(&[value], &[])?.astype(self.dtype())?.broadcast_to(self.shape())
    }

    fn elementwise(
        &self,
        name: &str,
        other: &Self,
        operation: fn(&ffi::Array, &ffi::Array, bool) -> Raw,
    ) -> Result<Self> {
        self.same_dtype(name, other)?;
        ensure!(
            self.shape() == other.shape(),
            InvalidArgument,
            "{name}: the shapes {:?} and {:?} differ; use `broadcast_to`",
            self.shape(),
            other.shape()
        );
        let other = other.raw()?;
        self.derive(self.float(name)?, |a, gpu| operation(a, other, gpu))
    }

    fn float(&self, name: &str) -> Result<DType> {
        let dtype = self.dtype();
        ensure!(
            dtype.is_real(),
            InvalidArgument,
            "{name}: {dtype} is not F32, F16 or BF16; use `astype`"
        );
        Ok(dtype)
    }

    fn same_dtype(&self, name: &str, other: &Self) -> Result<()> {
        let (ours, theirs) = (self.dtype(), other.dtype());
        ensure!(
            ours == theirs,
            InvalidArgument,
            "{name}: the types {ours} and {theirs} differ; use `astype`"
        );
        Ok(())
    }

    fn axis(&self, name: &str, axis: usize) -> Result<i32> {
        ensure!(
            axis < self.shape().len(),
            InvalidArgument,
            "{name}: {:?} has no axis {axis}",
            self.shape()
        );
        Ok(axis as i32)
    }
}
