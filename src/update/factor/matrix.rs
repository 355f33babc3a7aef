//! Views of an adapter's tensors. Values are read when a step needs them, so a stage reads only its
//! own, and an adapter is never in memory all at once.

use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::Arc;

use super::cache::Cache;
use super::dense::{Dense, gather};
use crate::common::error::{Problems, Result, error};
use crate::io::header::Stored;

/// How many values are read at a time by a pass over a whole tensor.
const PIECE: usize = 1 << 18;

/// A strided view of a tensor that is not empty and is of a real type.
#[derive(Clone, Debug)]
pub struct Matrix {
    pub tensor: Arc<Stored>,
    start: usize,
    pub rows: usize,
    pub cols: usize,
    strides: [usize; 2],
    /// The length of the tensor's rows, if this view is one of many narrow groups of its columns.
    grouped_width: Option<NonZeroUsize>,
    /// A multiplier for each index of the tensor's first axis.
    gains: Option<Arc<Stored>>,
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
            grouped_width: None,
            gains: None,
        }
    }

    /// The tensor with its first axis as the rows, and all its other axes flattened into columns.
    pub fn of(tensor: &Arc<Stored>) -> Self {
        Self::with_cols(tensor, tensor.shape.iter().skip(1).product())
    }

    /// The same, with each row multiplied by its value in `gains`.
    pub fn with_row_gains(tensor: &Arc<Stored>, gains: &Arc<Stored>) -> Self {
        Self { gains: Some(gains.clone()), ..Self::of(tensor) }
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

    /// Some columns of a view of a whole tensor, whose other columns will be read in their turn.
    /// They are read through the cache, because reading each short row by itself would be slow.
    pub fn column_group(&self, cols: Range<usize>) -> Self {
        Self { grouped_width: NonZeroUsize::new(self.cols), ..self.t().row_range(cols).t() }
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

    /// The transpose if `transposed` is set, and otherwise the same view.
    pub fn oriented(&self, transposed: bool) -> Self {
        if transposed { self.t() } else { self.clone() }
    }

    /// Reads the values, and refuses any that is not finite. The memory that this takes follows the
    /// size of the view, and not that of its tensor.
    pub fn read(&self, cache: &Cache) -> Result<Dense> {
        let mut dense = self.read_stored(cache)?;
        if let Some(gains) = &self.gains {
            let gains = read_span(gains, 0, gains.count())?;
            let (width, [down, across]) = (self.tensor.count() / gains.len(), self.strides);
            for (row, values) in dense.values.chunks_mut(self.cols).enumerate() {
                for (col, value) in values.iter_mut().enumerate() {
                    *value *= gains[(self.start + row * down + col * across) / width];
                }
            }
        }
        Ok(dense)
    }

    fn read_stored(&self, cache: &Cache) -> Result<Dense> {
        let Self { rows, cols, strides, .. } = *self;
        let span = (rows - 1) * strides[0] + (cols - 1) * strides[1] + 1;
        if span <= 2 * rows * cols {
            let values = read_span(&self.tensor, self.start, span)?;
            let is_in_order = span == rows * cols && (strides[1] == 1 || rows == 1 || cols == 1);
            return if is_in_order {
                Ok(Dense { rows, cols, values })
            } else {
                gather(&values, rows, cols, strides)
            };
        }
        match (strides, self.grouped_width.map(NonZeroUsize::get)) {
            ([down, 1], Some(width)) => {
                let mut dense = Dense::zeros(rows, cols)?;
                for col in 0..cols {
                    let column = cache.column(&self.tensor, width, self.start % width + col)?;
                    let column = finite(&self.tensor, column)?;
                    let wanted = column[self.start / width..].iter().step_by(down / width);
                    dense.values[col..]
                        .iter_mut()
                        .step_by(cols)
                        .zip(wanted)
                        .for_each(|(to, from)| *to = *from);
                }
                Ok(dense)
            }
            ([_, 1], None) => {
                let mut dense = Dense::zeros(rows, cols)?;
                for row in 0..rows {
                    let values = read_span(&self.tensor, self.start + row * strides[0], cols)?;
                    dense.row_mut(row).copy_from_slice(&values);
                }
                Ok(dense)
            }
            ([1, _], _) => self.t().read_stored(cache)?.transposed(),
            // This is one expert of an interleaved stack, so the smaller stride divides the larger.
            ([down, across], _) => {
                let period = down.min(across);
                let values = cache.column(&self.tensor, period, self.start % period)?;
                let values = finite(&self.tensor, values)?;
                gather(&values[self.start / period..], rows, cols, [down / period, across / period])
            }
        }
    }

    /// Whether two views hold the same values. They are compared a few rows at a time.
    pub fn equals(&self, other: &Self, cache: &Cache) -> Result<bool> {
        if (self.rows, self.cols) != (other.rows, other.cols) {
            return Ok(false);
        }
        let step = PIECE.div_ceil(self.cols);
        for first in (0..self.rows).step_by(step) {
            let read = |view: &Self| view.row_range(first..self.rows.min(first + step)).read(cache);
            if read(self)? != read(other)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub fn is_zero(&self) -> bool {
        self.is_all(0.0) || self.gains.as_ref().is_some_and(|gains| Self::vector(gains).is_zero())
    }

    /// Whether every value of the whole tensor is this one. Reading stops at the first that is not.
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

/// Reads every value of these tensors, and reports each tensor that holds NaN or infinity.
pub fn check_finite(tensors: &[Arc<Stored>], problems: &mut Problems) {
    let follows = |one: &Arc<Stored>, next: &Arc<Stored>| {
        one.dtype == next.dtype
            && Arc::ptr_eq(&one.input, &next.input)
            && one.offset + (one.count() * one.dtype.bits() / 8) as u64 == next.offset
    };
    let is_finite = |tensor: &Stored| pieces(tensor).try_for_each(|piece| piece.map(drop));
    // Neighbours in the file are read as one, since there may be very many tiny tensors.
    for run in tensors.chunk_by(follows).filter(|run| run[0].dtype.is_real()) {
        let shape = [run.iter().map(|tensor| tensor.count()).sum()][..].into();
        if is_finite(&Stored { shape, ..Stored::clone(&run[0]) }).is_err() {
            run.iter().for_each(|tensor| _ = problems.keep(is_finite(tensor)));
        }
    }
}

/// All of a tensor's values, in pieces that start small.
pub fn pieces(tensor: &Stored) -> impl Iterator<Item = Result<Vec<f32>>> {
    let mut start = 0;
    std::iter::from_fn(move || {
        let count = start.clamp(1 << 10, PIECE).min(tensor.count() - start);
        start += count;
        (count > 0).then(|| read_span(tensor, start - count, count))
    })
}

fn read_span(tensor: &Stored, start: usize, count: usize) -> Result<Vec<f32>> {
    let offset = (start * tensor.dtype.bits() / 8) as u64;
    finite(tensor, tensor.dtype.read_f32(count, |into| tensor.read_at(offset, into))?)
}

fn finite(tensor: &Stored, values: Vec<f32>) -> Result<Vec<f32>> {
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
