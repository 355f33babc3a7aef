//! A stored weight, decoded to f64.

use std::ops::Range;

use crate::codec::scaled::Scaled;
use crate::codec::{Storage, describe};
use crate::common::dtype::DType;
use crate::common::error::Result;
use crate::common::part::Shape;
use crate::container::Checkpoint;
use crate::exec::RunOptions;
use crate::io::header::Stored;
use crate::update::Joined;

/// How many bytes or values are read at a time, where the caller does not ask for certain rows.
const PIECE: usize = 1 << 18;

#[derive(Clone)]
pub struct Weight<'a> {
    pub storage: Storage,
    /// The shape of the decoded values, after any transposing.
    pub shape: Shape,
    parts: Vec<&'a Stored>,
    is_transposed: bool,
}

impl<'a> Weight<'a> {
    pub fn open(checkpoint: &'a Checkpoint, key: &str) -> Result<Self> {
        let (storage, shape) = describe(checkpoint.catalog(), key)?;
        let parts = storage.parts(key, &shape);
        let parts =
            parts.iter().map(|part| checkpoint.tensor(&part.name)).collect::<Result<_>>()?;
        Ok(Self { storage, shape, parts, is_transposed: false })
    }

    pub fn dense(tensor: &'a Stored) -> Self {
        let (storage, shape) = (Storage::dense(tensor.dtype), tensor.shape.clone());
        Self { storage, shape, parts: vec![tensor], is_transposed: false }
    }

    /// The same matrix, with its stored columns read as rows.
    pub fn transposed(mut self) -> Self {
        self.shape.reverse();
        Self { is_transposed: true, ..self }
    }

    /// How many values are worth reading at once.
    pub fn block_size(&self) -> usize {
        match self.storage.scaled().and_then(|scaled| scaled.untransposed()) {
            _ if self.is_transposed => 1 << 21,
            Some(_) => 1 << 20,
            None => 1 << 15,
        }
    }

    pub fn can_decode(&self) -> bool {
        self.storage.real().is_real() || self.storage.real() == DType::F64
    }

    pub fn is_stored_like(&self, other: &Self) -> bool {
        self.storage == other.storage
    }

    /// Whether the stored bytes are equal. The two weights must have the same shape.
    pub fn has_same_bytes(&self, other: &Self, options: &RunOptions) -> Result<bool> {
        if !self.is_stored_like(other) || self.is_transposed || other.is_transposed {
            return Ok(false);
        }
        for (one, other) in self.parts.iter().zip(&other.parts) {
            for piece in pieces(0..one.part().bytes() as usize, PIECE) {
                options.proceed()?;
                if one.read_range(piece.clone())? != other.read_range(piece)? {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    /// Decodes some rows of `cols` values each. A row must hold whole quantization groups.
    pub fn rows(&self, rows: Range<usize>, cols: usize) -> Result<Vec<f64>> {
        self.read(rows, cols, |values| self.storage.decode(&self.parts, values))
    }

    /// For the same values, the gaps in the stored grid, if the values alone cannot show them.
    pub fn gaps(&self, rows: Range<usize>, cols: usize) -> Result<Option<Vec<f64>>> {
        let read =
            |scaled: &Scaled| self.read(rows, cols, |values| scaled.gaps(&self.parts, values));
        self.storage.scaled().map(read).transpose()
    }

    fn read(
        &self,
        rows: Range<usize>,
        cols: usize,
        flattened: impl Fn(Range<usize>) -> Result<Vec<f64>>,
    ) -> Result<Vec<f64>> {
        if !self.is_transposed {
            return flattened(rows.start * cols..rows.end * cols);
        }
        let (width, mut values) = (self.shape[0], vec![0.0; rows.len() * cols]);
        for band in pieces(0..cols, PIECE / width) {
            let stored = flattened(band.start * width..band.end * width)?;
            for (col, line) in band.zip(stored.chunks(width)) {
                for (row, value) in line[rows.clone()].iter().enumerate() {
                    values[row * cols + col] = *value;
                }
            }
        }
        Ok(values)
    }
}

/// All rows of a matrix that the base stores as several weights, a few at a time.
pub fn joined_blocks<'a>(
    base: &'a Checkpoint,
    joined: &Joined,
    cols: usize,
) -> Result<impl Iterator<Item = Result<(Range<usize>, Vec<f64>)>> + use<'a>> {
    let (mut all, mut first) = (Vec::new(), 0);
    for (key, _, count) in &joined.weights {
        all.push((Weight::open(base, key)?, first, *count));
        first += count;
    }
    Ok(all.into_iter().flat_map(move |(weight, first, count)| {
        pieces(0..count, weight.block_size() / cols)
            .map(move |rows| Ok((first + rows.start..first + rows.end, weight.rows(rows, cols)?)))
    }))
}

/// Divides a range into consecutive pieces of `size` elements, or of one element if `size` is zero.
pub fn pieces(all: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    let (size, end) = (size.max(1), all.end);
    all.step_by(size).map(move |start| start..end.min(start + size))
}
