//! The kernels for codes that have been unpacked, one to a byte. They trust every size that they
//! are given, so all are checked here.
//!
//! The values that share a scale and a zero point are called a cell.

pub use super::ffi::{CellSpec as Cells, ChangeSpec as Change, LevelSet};
use super::kernel::Sums;
use super::{checked, ffi};
use crate::common::error::{Result, ensure};

impl Cells<'_> {
    /// Turns codes into their values.
    pub fn decode(&self, codes: &[u8], values: &mut [f32]) -> Result<()> {
        self.check(&[codes.len(), values.len()], &[])?;
        checked(ffi::decode_cells(self, codes, values))
    }

    /// Widens the range of each cell, which must hold zero, to take in its values.
    pub fn widen_ranges(&self, values: &[f32], lows: &mut [f32], highs: &mut [f32]) -> Result<()> {
        self.check(&[values.len()], &[lows.len(), highs.len()])?;
        checked(ffi::widen_ranges(self, values, lows, highs))
    }

    /// Replaces the codes with those of the targets. It gives `None` if a result is not finite.
    pub fn round(&self, change: &Change, codes: &mut [u8]) -> Result<Option<Sums>> {
        self.check(&[change.weights.len(), change.targets.len(), codes.len()], &[])?;
        let ffi::Sums { kept, update, error, finite } =
            checked(ffi::round_cells(self, change, codes))?;
        Ok(finite.then_some(Sums { kept, update, error }))
    }

    /// Checks the lengths of arrays with an element for each value, and for each cell.
    fn check(&self, of_values: &[usize], of_cells: &[usize]) -> Result<()> {
        let Self { cols, row_starts, places, width, scales, zeros, .. } = *self;
        let last_place = places.iter().max().map_or(cols.saturating_sub(1), |it| *it as usize);
        let last = row_starts.iter().max().and_then(|start| start.checked_add(last_place as u64));
        let fits = cols > 0
            && [0, cols].contains(&places.len())
            && [0, scales.len()].contains(&zeros.len())
            && last
                .and_then(|it| it.checked_div(width as u64))
                .is_some_and(|it| it < scales.len() as u64)
            && of_values.iter().all(|len| Some(*len) == row_starts.len().checked_mul(cols))
            && of_cells.iter().all(|len| *len == scales.len());
        ensure!(fits, InvalidArgument, "a kernel was given cells that do not fit its values");
        Ok(())
    }
}
