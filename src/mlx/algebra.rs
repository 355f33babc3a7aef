//! Our kernel for matrix products, and LAPACK's decompositions as MLX links them. Both trust what
//! they are given, so all of it is checked here.

pub use super::ffi::Decomposition;
use super::ffi::{self, InstructionSet, ProductSpec};
use super::{Tensor, checked};
use crate::common::dtype::DType;
use crate::common::error::{Result, ensure, zeros};

type Kernel<T> = fn(&ProductSpec, &[T], &[T], &mut [T]) -> Result<(), cxx::Exception>;

/// A float type that the kernel multiplies in.
pub trait Real: bytemuck::Pod + Into<f64> + Send + Sync {
    const KERNEL: Kernel<Self>;
}

impl Real for f32 {
    const KERNEL: Kernel<Self> = ffi::add_float_product;
}

impl Real for f64 {
    const KERNEL: Kernel<Self> = ffi::add_double_product;
}

/// A matrix within a slice.
#[derive(Clone, Copy)]
pub struct View<'a, T> {
    pub values: &'a [T],
    pub rows: usize,
    pub cols: usize,
    /// From one row to the next, and from one column to the next.
    pub strides: [usize; 2],
}

impl<'a, T: Real> View<'a, T> {
    /// Row-major values.
    pub fn new(values: &'a [T], rows: usize, cols: usize) -> Self {
        Self { values, rows, cols, strides: [cols, 1] }
    }

    /// The transpose.
    pub fn t(self) -> Self {
        let [down, across] = self.strides;
        Self { rows: self.cols, cols: self.rows, strides: [across, down], ..self }
    }

    /// Adds the product of this matrix and `right` to the row-major `out`.
    pub fn add_product(self, right: Self, out: &mut [T]) -> Result<()> {
        self.add_product_with(InstructionSet::best(), right, out)
    }

    fn add_product_with(self, set: InstructionSet, right: Self, out: &mut [T]) -> Result<()> {
        let (rows, inner, cols) = (self.rows, self.cols, right.cols);
        let fits = self.is_within_its_slice()
            && right.is_within_its_slice()
            && right.rows == inner
            && rows.checked_mul(cols) == Some(out.len());
        ensure!(fits, InvalidArgument, "a kernel was given matrices that do not fit each other");
        let spec = ProductSpec { rows, inner, cols, left: self.strides, right: right.strides, set };
        checked(T::KERNEL(&spec, self.values, right.values, out))
    }

    fn is_within_its_slice(self) -> bool {
        let reach = |length: usize, stride| (length - 1).saturating_mul(stride);
        let [down, across] = self.strides;
        self.rows.min(self.cols) == 0
            || reach(self.rows, down).saturating_add(reach(self.cols, across)) < self.values.len()
    }
}

/// The row-major factors of a row-major matrix, one after the other.
///
/// | Kind | Factors, with `k` the lesser of `rows` and `cols` |
/// |---|---|
/// | `Qr` | `Q [rows, k]`, `R [k, cols]` |
/// | `Svd` | `U [rows, rows]`, `k` values from the largest down, `Vᵀ [cols, cols]` |
/// | `Eigen` | `k` values from the least up, and their vectors as the columns of `[k, k]` |
pub fn decompose(
    kind: Decomposition,
    values: &[f64],
    rows: usize,
    cols: usize,
) -> Result<Vec<f64>> {
    // LAPACK may never return from these, or end the process.
    ensure!(
        values.iter().all(|value| value.is_finite()),
        NotFinite,
        "a matrix to be decomposed holds a value that is infinite or not a number"
    );
    let matrix = Tensor::from_bytes(DType::F64, &[rows, cols], bytemuck::cast_slice(values))?;
    let least = rows.min(cols);
    let mut factors = zeros(match kind {
        Decomposition::Qr => least * (rows + cols),
        Decomposition::Svd => rows * rows + least + cols * cols,
        _ => least + rows * cols,
    })?;
    if least > 0 {
        checked(ffi::decompose(&matrix.memory().array, kind, &mut factors))?;
    }
    Ok(factors)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Small integers, whose sums of products are exact in both types.
    fn check_products<T: Real + From<i8>>() {
        let values: Vec<T> = (0..70_000_u32).map(|at| T::from((at % 251 % 13) as i8 - 6)).collect();
        let at = |view: View<T>, row: usize, col: usize| -> f64 {
            view.values[row * view.strides[0] + col * view.strides[1]].into()
        };
        for [rows, inner, cols] in [[1, 1, 1], [11, 300, 83], [203, 5, 32], [3, 0, 2]] {
            let lefts = [View::new(&values, rows, inner), View::new(&values, inner, rows).t()];
            let rights =
                [View::new(&values[7..], inner, cols), View::new(&values[7..], cols, inner).t()];
            for (left, right) in lefts.into_iter().zip(rights) {
                let sum = |i: usize| -> f64 {
                    (0..inner).map(|k| at(left, i / cols, k) * at(right, k, i % cols)).sum()
                };
                let expected: Vec<_> =
                    (0..rows * cols).map(|i| sum(i) + values[i].into()).collect();
                for &set in InstructionSet::available() {
                    let mut out = values[..rows * cols].to_vec();
                    left.add_product_with(set, right, &mut out).unwrap();
                    assert!(out.into_iter().map(Into::<f64>::into).eq(expected.clone()), "{set:?}");
                }
            }
        }
    }

    #[test]
    fn every_instruction_set_adds_the_product() {
        check_products::<f32>();
        check_products::<f64>();
    }

    #[test]
    fn matrices_that_do_not_fit_are_refused() {
        let view = |rows, cols| View::new(&[1.0_f32; 6], rows, cols);
        assert!(view(2, 3).add_product(view(3, 2), &mut [0.0; 4]).is_ok());
        assert!(view(2, 3).add_product(view(3, 2), &mut [0.0; 3]).is_err());
        assert!(view(2, 3).add_product(view(2, 2), &mut [0.0; 4]).is_err());
        assert!(view(2, 4).add_product(view(4, 1), &mut [0.0; 2]).is_err());
        assert!(view(1, 4).add_product(view(4, 2), &mut [0.0; 2]).is_err());
        assert!(decompose(Decomposition::Svd, &[1.0, f64::NAN, 2.0, 3.0], 2, 2).is_err());
    }
}
