//! A cache for the factors of experts that are interleaved in one tensor.
//!
//! PEFT stores the `B` factors of a layer's `E` experts so that every `E`th value belongs to the
//! same expert. Seen as a matrix of `E` columns, each expert is one column, and reading it means
//! reading the whole tensor. So each pass keeps a band of neighbouring columns for the experts
//! that come next. The same serves a tensor in which each expert has a few adjacent columns.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use crate::common::error::{Result, zeros};
use crate::common::threads::lock;
use crate::io::header::Stored;

/// The size of a band, unless a single column is larger.
const BAND_BYTES: usize = 6 << 20;
/// How many bands are kept. A layer has two or three such tensors, and each may need a second band,
/// because a shard that is sorted by name has its experts out of order.
const BANDS: usize = 6;
const READ_BYTES: usize = 1 << 18;

/// The bands that were used last, the latest first.
#[derive(Default)]
pub struct Cache(Mutex<VecDeque<Band>>);

struct Band {
    tensor: Arc<Stored>,
    width: usize,
    columns: Range<usize>,
    /// Those columns of each row, in the tensor's own type.
    bytes: Vec<u8>,
}

impl Cache {
    /// One column of a tensor that is seen as a matrix of `width` columns.
    pub fn column(&self, tensor: &Arc<Stored>, width: usize, column: usize) -> Result<Vec<f32>> {
        let mut bands = lock(&self.0);
        let found = bands.iter().position(|band| {
            Arc::ptr_eq(&band.tensor, tensor)
                && band.width == width
                && band.columns.contains(&column)
        });
        let band = match found.and_then(|at| bands.remove(at)) {
            Some(band) => band,
            None => {
                let oldest = bands.remove(BANDS - 1).map(|band| band.bytes);
                Band::read(tensor, width, column, oldest.unwrap_or_default())?
            }
        };
        let values = band.column(column);
        bands.push_front(band);
        values
    }
}

impl Band {
    /// It reuses `spare` if it can. An allocator would keep freed bands apart for each thread.
    fn read(tensor: &Arc<Stored>, width: usize, column: usize, spare: Vec<u8>) -> Result<Self> {
        let (size, rows) = (tensor.dtype.bits() / 8, tensor.count() / width);
        let count = (BAND_BYTES / (rows * size)).max(1);
        let first = column / count * count;
        let columns = first..width.min(first + count);

        let (row_bytes, kept_bytes) = (width * size, columns.len() * size);
        let step = READ_BYTES.div_ceil(row_bytes);
        let (len, mut buffer) = (rows * kept_bytes, zeros(step * row_bytes)?);
        let mut bytes = if spare.capacity() < len { zeros(len)? } else { spare };
        bytes.resize(len, 0);
        for (piece, kept) in bytes.chunks_mut(step * kept_bytes).enumerate() {
            let buffer = &mut buffer[..kept.len() / kept_bytes * row_bytes];
            tensor.read_at((piece * step * row_bytes) as u64, buffer)?;
            for (kept, row) in kept.chunks_mut(kept_bytes).zip(buffer.chunks(row_bytes)) {
                kept.copy_from_slice(&row[first * size..][..kept_bytes]);
            }
        }
        Ok(Self { tensor: tensor.clone(), width, columns, bytes })
    }

    fn column(&self, column: usize) -> Result<Vec<f32>> {
        let (dtype, rows) = (self.tensor.dtype, self.tensor.count() / self.width);
        let size = dtype.bits() / 8;
        let values = self.bytes.chunks(size).skip(column - self.columns.start);
        dtype.read_f32(rows, |into| {
            for (into, value) in into.chunks_mut(size).zip(values.step_by(self.columns.len())) {
                into.copy_from_slice(value);
            }
            Ok(())
        })
    }
}
