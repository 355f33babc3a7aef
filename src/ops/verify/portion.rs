//! Some values of a weight that another tool has moved into a tensor of their own, or into a stack.

use std::ops::Range;
use std::sync::Arc;

use super::weight::{Weight, pieces};
use crate::common::error::Result;
use crate::family::transform::Rows;
use crate::plan::step::{Edit, Step};

/// Rows of a source weight, which are consecutive rows of the fused tensor `key`.
#[derive(Clone)]
pub struct Portion {
    pub key: Arc<str>,
    /// The first of them in the fused tensor.
    pub at: usize,
    /// The length of a row.
    pub cols: usize,
    /// Where they are in the source. They are never interleaved.
    pub taken: Rows,
    /// If this is set, `taken` counts the columns of these stored rows, and each column is a row of
    /// the fused tensor.
    pub turned: Option<Range<usize>>,
}

impl Portion {
    /// From its first row in the source to its last.
    pub fn rows(&self) -> Range<usize> {
        self.taken.first..self.taken.position(self.taken.count - 1) + 1
    }

    /// Where the fused tensor has those of these rows that belong to the portion.
    pub fn fused_rows(&self, rows: Range<usize>) -> Range<usize> {
        let fused = |row: usize| self.at + (row - self.taken.first).div_ceil(self.taken.step);
        fused(rows.start)..fused(rows.end)
    }

    /// The step's edits that reach the portion, or `None` if one of them does not have its rows.
    pub fn edits(&self, step: &Step) -> Option<Vec<Edit>> {
        let stored = self.turned.clone().unwrap_or_else(|| self.rows());
        let width = if self.turned.is_some() { self.taken.total } else { self.cols };
        if !step.edits.is_empty() && step.cols != width {
            return None;
        }
        let reaches = |edit: &&Edit| edit.rows.start < stored.end && stored.start < edit.rows.end;
        let follow = |edit: &Edit| match &self.turned {
            None => Some(edit.clone()),
            Some(stored) => (edit.rows == *stored && edit.update.replaced_rows().is_none())
                .then(|| Edit { rows: 0..width, transposed: !edit.transposed, ..edit.clone() }),
        };
        step.edits.iter().filter(reaches).map(follow).collect()
    }

    /// How many values are worth reading at once. Each read of columns passes over all their rows.
    pub fn block_size(&self, source: &Weight) -> usize {
        if self.turned.is_some() { 1 << 21 } else { source.block_size() }
    }

    /// Decodes consecutive rows of the source, as `taken` counts them.
    pub fn read(&self, source: &Weight, rows: Range<usize>) -> Result<Vec<f64>> {
        let Some(stored) = &self.turned else { return source.rows(rows, self.cols) };
        let (width, mut values) = (self.taken.total, vec![0.0; rows.len() * self.cols]);
        for band in pieces(stored.clone(), source.block_size() / width) {
            let lines = source.rows(band.clone(), width)?;
            for (line, at) in lines.chunks(width).zip(band) {
                let column = values[at - stored.start..].iter_mut().step_by(self.cols);
                column.zip(&line[rows.clone()]).for_each(|(to, from)| *to = *from);
            }
        }
        Ok(values)
    }
}
