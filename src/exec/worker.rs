//! Moves the blocks of one step between the base, the back end and the sink.

use std::ops::Range;

use super::backend::Backend;
use super::{Base, Origin, Sink};
use crate::codec::scaled::Grid;
use crate::common::error::{Error, Result};
use crate::common::part::Part;
use crate::mlx::Tensor;
use crate::mlx::kernel::{Block, Terms};
use crate::plan::step::{Source, Step};
use crate::update::factor::cache::Cache;
use crate::update::factor::matrix::Matrix;

pub struct Worker<'a> {
    pub step: &'a Step,
    pub backend: Backend,
    pub base: &'a dyn Base,
    pub sink: &'a dyn Sink,
    pub cache: &'a Cache,
}

impl Worker<'_> {
    /// Passes some bytes of one of the step's parts to the sink as they are.
    pub fn copy(&self, part: usize, bytes: Range<u64>) -> Result<()> {
        let origin = match &self.step.source {
            Source::Base(_) => self.base.origin(&self.step.inputs()[part].name)?,
            Source::Saved(tensor) => Origin::File(tensor),
        };
        self.sink.copy(&self.step.outputs()[part].name, origin, bytes)
    }

    /// Reads a block of the step's source.
    pub fn read(&self, rows: Range<usize>) -> Result<Block> {
        let Step { cols, from, .. } = *self.step;
        let format = from.kernel_format();
        if let Source::Saved(tensor) = &self.step.source {
            let matrix = Matrix::with_cols(tensor, cols).row_range(rows.clone());
            let data = Tensor::from_f32(&matrix.read(self.cache)?.values, &[rows.len(), cols])?;
            return Ok(Block { rows: rows.len(), cols, format, data });
        }
        let parts = self.step.inputs();
        Block::read(rows.len(), cols, format, |mut unfilled| {
            if let Some(weight) = from.scaled() {
                let (set, values) =
                    (self.backend.instruction_set(), bytemuck::cast_slice_mut(unfilled));
                let decoded = Grid::decode(weight, &self.reader(&parts), set, rows, values);
                return decoded.map_err(|error| self.in_weight(error));
            }
            for span in from.spans(self.step.matrix(), rows) {
                let bytes;
                (bytes, unfilled) = unfilled.split_at_mut(span.len);
                self.base.origin(&parts[span.part].name)?.read_at(span.offset, bytes)?;
            }
            Ok(())
        })
    }

    /// Reads from an offset in one of these parts of the base, given by its index.
    pub fn reader(&self, parts: &[Part]) -> impl Fn(usize, u64, &mut [u8]) -> Result<()> {
        move |part, offset, into| self.base.origin(&parts[part].name)?.read_at(offset, into)
    }

    /// Names the weight in a codec's error.
    pub fn in_weight(&self, error: Error) -> Error {
        error.within(&self.step.name).about(&self.step.name)
    }

    /// Writes a block of the result, which is in the step's new storage.
    pub fn write(&self, rows: Range<usize>, mut unwritten: &[u8]) -> Result<()> {
        let parts = self.step.outputs();
        for span in self.step.to.spans(self.step.matrix(), rows) {
            let bytes;
            (bytes, unwritten) = unwritten.split_at(span.len);
            self.sink.write(&parts[span.part].name, span.offset, bytes)?;
        }
        Ok(())
    }

    /// The sum of the squares of each column of these rows, after each block's `terms` are applied.
    /// It reads the rows a block at a time, so that the whole weight is never in memory.
    pub fn column_square_sums(
        &self,
        rows: Range<usize>,
        terms: impl Fn(Range<usize>) -> Result<Terms>,
    ) -> Result<Vec<f64>> {
        let mut sums = vec![0.0; self.step.cols];
        for rows in self.backend.blocks(self.step, rows) {
            let terms = terms(rows.clone())?;
            let of_block = self.backend.square_sums(&self.read(rows)?, &terms, true)?;
            sums.iter_mut().zip(of_block).for_each(|(sum, of_block)| *sum += of_block);
        }
        Ok(sums)
    }

    /// The sum of the squares of each row of the step's source.
    pub fn row_square_sums(&self) -> Result<Vec<f64>> {
        let mut sums = Vec::new();
        for rows in self.backend.blocks(self.step, 0..self.step.rows()) {
            sums.extend(self.backend.square_sums(&self.read(rows)?, &Terms::default(), false)?);
        }
        Ok(sums)
    }
}
