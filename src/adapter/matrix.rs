//! Views of an adapter's tensors. Values are read when a step needs them, so a stage reads only its
//! own, and an adapter is never in memory all at once.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use crate::error::{Result, error, zeros};
use crate::format::header::Stored;

/// Row-major values in memory.
#[derive(Clone, Debug, PartialEq)]
pub struct Dense {
    pub rows: usize,
    pub cols: usize,
    pub values: Vec<f32>,
}

impl Dense {
    pub fn zeros(rows: usize, cols: usize) -> Result<Self> {
        Ok(Self { rows, cols, values: zeros(rows * cols)? })
    }

    pub fn row(&self, row: usize) -> &[f32] {
        &self.values[row * self.cols..][..self.cols]
    }

    pub fn row_mut(&mut self, row: usize) -> &mut [f32] {
        &mut self.values[row * self.cols..][..self.cols]
    }

    pub fn transposed(&self) -> Result<Self> {
        gather(&self.values, self.cols, self.rows, [1, self.cols])
    }

    /// The matrix product, for factors that are small on both sides.
    pub fn times(&self, other: &Self) -> Result<Self> {
        let mut product = Self::zeros(self.rows, other.cols)?;
        for row in 0..self.rows {
            for (k, factor) in self.row(row).iter().enumerate() {
                for (sum, value) in product.row_mut(row).iter_mut().zip(other.row(k)) {
                    *sum += factor * value;
                }
            }
        }
        Ok(product)
    }
}

/// Copies a strided view, in bands of columns so that a transposition stays in the cache.
fn gather(source: &[f32], rows: usize, cols: usize, strides: [usize; 2]) -> Result<Dense> {
    const BAND: usize = 16;
    let mut dense = Dense::zeros(rows, cols)?;
    for first in (0..cols).step_by(BAND) {
        for row in 0..rows {
            let band = &mut dense.row_mut(row)[first..cols.min(first + BAND)];
            for (col, value) in (first..).zip(band) {
                *value = source[row * strides[0] + col * strides[1]];
            }
        }
    }
    Ok(dense)
}

/// A strided view of a tensor that is not empty and is of a real type.
#[derive(Clone, Debug)]
pub struct Matrix {
    pub tensor: Arc<Stored>,
    start: usize,
    pub rows: usize,
    pub cols: usize,
    strides: [usize; 2],
}

impl Matrix {
    /// The tensor's values in rows of `cols`.
    pub fn with_cols(tensor: &Arc<Stored>, cols: usize) -> Self {
        Self {
            tensor: tensor.clone(),
            start: 0,
            rows: tensor.count() / cols,
            cols,
            strides: [cols, 1],
        }
    }

    /// The first axis against all the others.
    pub fn of(tensor: &Arc<Stored>) -> Self {
        Self::with_cols(tensor, tensor.shape.iter().skip(1).product())
    }

    /// All values in one row.
    pub fn vector(tensor: &Arc<Stored>) -> Self {
        Self::with_cols(tensor, tensor.count())
    }

    /// The key in the adapter's file.
    pub fn key(&self) -> &str {
        &self.tensor.name
    }

    pub fn t(&self) -> Self {
        let [down, across] = self.strides;
        Self { rows: self.cols, cols: self.rows, strides: [across, down], ..self.clone() }
    }

    pub fn row_range(&self, rows: Range<usize>) -> Self {
        Self { start: self.start + rows.start * self.strides[0], rows: rows.len(), ..self.clone() }
    }

    /// Rows `first`, `first + step`, and so on.
    pub fn every_row(&self, first: usize, step: usize) -> Self {
        let rest = self.row_range(first..self.rows);
        Self {
            rows: rest.rows.div_ceil(step),
            strides: [self.strides[0] * step, self.strides[1]],
            ..rest
        }
    }

    /// Reads the values, and refuses any that is not finite.
    pub fn read(&self, recent: &Recent) -> Result<Dense> {
        let Self { rows, cols, strides, .. } = *self;
        let span = (rows - 1) * strides[0] + (cols - 1) * strides[1] + 1;
        if span > 2 * rows * cols {
            return gather(&recent.whole(&self.tensor)?[self.start..], rows, cols, strides);
        }
        let values = read_span(&self.tensor, self.start, span)?;
        let is_in_order = span == rows * cols && (strides[1] == 1 || rows == 1 || cols == 1);
        if is_in_order {
            Ok(Dense { rows, cols, values })
        } else {
            gather(&values, rows, cols, strides)
        }
    }

    pub fn is_zero(&self) -> bool {
        self.is_all(0.0)
    }

    /// Whether every value of the tensor is this one. If not, that shows almost at once.
    pub fn is_all(&self, wanted: f32) -> bool {
        pieces(&self.tensor)
            .all(|piece| piece.is_ok_and(|values| values.iter().all(|value| *value == wanted)))
    }
}

/// Whether two tensors are of real types and hold the same values.
pub fn are_equal(one: &Stored, other: &Stored) -> Result<bool> {
    if one.shape != other.shape || !one.dtype.is_real() || !other.dtype.is_real() {
        return Ok(false);
    }
    for (ours, theirs) in pieces(one).zip(pieces(other)) {
        if ours? != theirs? {
            return Ok(false);
        }
    }
    Ok(true)
}

/// All of a tensor's values, in pieces that start small.
pub fn pieces(tensor: &Stored) -> impl Iterator<Item = Result<Vec<f32>>> {
    let mut start = 0;
    std::iter::from_fn(move || {
        let count = start.clamp(1 << 10, 1 << 18).min(tensor.count() - start);
        start += count;
        (count > 0).then(|| read_span(tensor, start - count, count))
    })
}

fn read_span(tensor: &Stored, start: usize, count: usize) -> Result<Vec<f32>> {
    let offset = (start * tensor.dtype.bits() / 8) as u64;
    let values = tensor.dtype.read_f32(count, |into| tensor.read_at(offset, into))?;
    // Without an early exit the test is vectorised.
    if values.iter().fold(true, |all, value| all & value.is_finite()) {
        return Ok(values);
    }
    let (path, key) = (tensor.input.path().display(), &tensor.name);
    Err(error!(
        NotFinite,
        "{path}: {key} holds NaN or infinity, so its training diverged; use an earlier checkpoint of the adapter"
    )
    .about(key))
}

type Kept = (Arc<Stored>, Arc<Vec<f32>>);

/// The last few tensors that were read whole. PEFT interleaves the factors of all experts of a
/// layer in one tensor, which would otherwise be read once for each expert.
#[derive(Default)]
pub struct Recent(Mutex<VecDeque<Kept>>);

impl Recent {
    fn whole(&self, tensor: &Arc<Stored>) -> Result<Arc<Vec<f32>>> {
        let mut kept = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, values)) = kept.iter().find(|(other, _)| Arc::ptr_eq(other, tensor)) {
            return Ok(values.clone());
        }
        kept.truncate(3);
        let values = Arc::new(read_span(tensor, 0, tensor.count())?);
        kept.push_front((tensor.clone(), values.clone()));
        Ok(values)
    }
}
