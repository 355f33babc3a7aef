//! One job: read, update, write.

use std::ops::Range;

use super::backend::Backend;
use super::jobs::{Run, Work};
use super::terms::Prepared;
use super::{Base, Origin, Sink};
use crate::DType;
use crate::adapter::matrix::{Matrix, Recent};
use crate::error::{Error, Result, error};
use crate::mlx::Tensor;
use crate::mlx::kernel::{Block, Rounding, Sums};
use crate::plan::step::{Source, Step};
use crate::storage::{Part, Storage};

pub struct Worker<'a> {
    pub step: &'a Step,
    pub backend: Backend,
    pub base: &'a dyn Base,
    pub sink: &'a dyn Sink,
    pub recent: &'a Recent,
}

impl Worker<'_> {
    pub fn perform(&self, work: Work) -> Result<Option<Sums>> {
        match work {
            Work::Copy { part, bytes } => {
                let origin = match &self.step.source {
                    Source::Base(_) => self.base.origin(&self.step.inputs()[part].name)?,
                    Source::Saved(tensor) => Origin::File(tensor),
                };
                self.sink.copy(&self.step.outputs()[part].name, origin, bytes).map(|()| None)
            }
            Work::Prepare(run) => {
                // A failure is reported in its turn, by the run's first block.
                self.prepare(&run).ok();
                Ok(None)
            }
            Work::Compute(run, rows) => self.compute(self.prepare(&run)?, rows).map(Some),
        }
    }

    fn prepare<'r, 'e>(&self, run: &'r Run<'e>) -> Result<&'r Prepared<'e>> {
        run.prepared
            .get_or_init(|| Prepared::new(self, &run.edits, run.rows.clone()))
            .as_ref()
            .map_err(Error::clone)
    }

    /// Each part, with where these rows start in it and where they are in a block.
    fn spans(&self, parts: Vec<Part>, rows: &Range<usize>) -> Vec<(Part, u64, Range<usize>)> {
        let mut end = 0;
        let span = |part: Part| {
            let row_bytes = part.bytes() / self.step.rows() as u64;
            let start = end;
            end += row_bytes as usize * rows.len();
            (part, row_bytes * rows.start as u64, start..end)
        };
        parts.into_iter().map(span).collect()
    }

    pub fn read(&self, rows: Range<usize>) -> Result<Block> {
        let Step { cols, from, .. } = *self.step;
        if let Source::Saved(tensor) = &self.step.source {
            let values =
                Matrix::with_cols(tensor, cols).row_range(rows.clone()).read(self.recent)?.values;
            return Ok(Block {
                rows: rows.len(),
                cols,
                storage: from,
                data: Tensor::from_f32(&values, &[rows.len(), cols])?,
            });
        }
        Block::read(rows.len(), cols, from, |bytes| {
            let mut spans = self.spans(self.step.inputs(), &rows).into_iter();
            spans.try_for_each(|(part, offset, span)| {
                self.base.origin(&part.name)?.read_at(offset, &mut bytes[span])
            })
        })
    }

    fn compute(&self, prepared: &Prepared, rows: Range<usize>) -> Result<Sums> {
        let block = self.read(rows.clone())?;
        let terms = prepared.terms(self, &block, rows.start)?;
        let fused =
            self.backend.fuse(block, &terms, self.step.to, &prepared.rounding(rows.start))?;
        if !fused.is_finite {
            return Err(self.not_finite(rows));
        }
        for (part, offset, span) in self.spans(self.step.outputs(), &rows) {
            self.sink.write(&part.name, offset, &fused.data.bytes()[span])?;
        }
        Ok(fused.sums)
    }

    /// Finds out whose fault a value that is not finite is.
    fn not_finite(&self, rows: Range<usize>) -> Error {
        let Step { name, to, .. } = self.step;
        let decoded = self.read(rows).and_then(|block| {
            self.backend.fuse(
                block,
                &Default::default(),
                Storage::Dense(DType::F32),
                &Rounding::default(),
            )
        });
        let is_base_sound = |data: Tensor| {
            data.bytes().chunks_exact(4).map(bytemuck::pod_read_unaligned).all(f32::is_finite)
        };
        let error = if !self.step.edits.is_empty()
            && decoded.is_ok_and(|decoded| !is_base_sound(decoded.data))
        {
            error!(NotFinite, "the base's {name} holds NaN or infinity; fetch the model again")
        } else if to.real() == DType::F16 {
            error!(
                NotFinite,
                "the result for {name} overflows F16, whose largest value is 65504; check the scale, or pass --dtype bf16 or f32"
            )
        } else {
            error!(
                NotFinite,
                "the result for {name} is not finite in {to}; check the scale and, for DoRA, that no row of the updated weight is zero"
            )
        };
        error.about(name)
    }
}
