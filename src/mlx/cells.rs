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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mlx::kernel::InstructionSet;

    const COLS: usize = 333;
    const COUNT: usize = 7 * COLS;
    const TABLE: [f32; 16] =
        [0., 0.01, 0.6, 1., 0.3, 0.5, 0.15, 0.25, -0., -0.02, -0.7, -1., -0.35, -0.55, -0.1, -0.2];

    fn noise(count: usize, seed: u64) -> impl Iterator<Item = u8> {
        (0..count)
            .map(move |at| xxhash_rust::xxh3::xxh3_64_with_seed(&at.to_le_bytes(), seed) as u8)
    }

    fn cells<'a>(row_starts: &'a [u64], width: usize, scales: &'a [f32]) -> Cells<'a> {
        Cells {
            cols: COLS,
            row_starts,
            places: &[],
            width,
            scales,
            zeros: &[],
            zero: 0.0,
            levels: LevelSet::Integers,
            lowest: 0.0,
            highest: 15.0,
            table: TABLE,
            set: InstructionSet::Baseline,
        }
    }

    #[test]
    fn every_instruction_set_gives_the_same_ranges_and_codes() {
        let starts: Vec<_> = (0..COUNT as u64).step_by(COLS).collect();
        let scales: Vec<_> = noise(COUNT, 1).map(|byte| 0.5 + f32::from(byte) / 300.0).collect();
        let places: Vec<_> = noise(COLS, 2).map(u32::from).collect();
        let sets = [LevelSet::Integers, LevelSet::E4M3, LevelSet::E2M1, LevelSet::Table];
        for (levels, (width, places)) in sets
            .into_iter()
            .flat_map(|levels| [(1, &[][..]), (50, &[]), (1, &places)].map(|cells| (levels, cells)))
        {
            let outcome = |&set: &InstructionSet| {
                let cells = Cells { levels, places, set, ..cells(&starts, width, &scales) };
                let mut codes: Vec<_> = noise(COUNT, 3).map(|byte| byte & 15).collect();
                let [mut weights, mut lows, mut highs] = [(); 3].map(|()| vec![0.0; COUNT]);
                cells.decode(&codes, &mut weights).unwrap();
                let changes = noise(COUNT, 4).map(|byte| f32::from(byte) / 999.0 - 0.125);
                let targets: Vec<_> = weights.iter().zip(changes).map(|(a, b)| a + b).collect();
                cells.widen_ranges(&targets, &mut lows, &mut highs).unwrap();
                let change = Change {
                    weights: &weights,
                    targets: &targets,
                    is_on_grid: true,
                    seed: 5,
                    first: 6,
                };
                assert!(cells.round(&change, &mut codes).unwrap().unwrap().kept > 0.0);
                (weights, lows, highs, codes)
            };
            let outcomes: Vec<_> = InstructionSet::available().iter().map(outcome).collect();
            assert!(outcomes.iter().all(|it| *it == outcomes[0]), "{levels:?} in cells of {width}");
        }
    }

    #[test]
    fn cells_that_reach_past_an_array_are_refused() {
        let (scales, places) = ([1.0; 3], [500; COLS]);
        let decode = |cells: Cells, len| cells.decode(&vec![0; len], &mut [0.0; COLS]).is_ok();
        assert!(decode(cells(&[0], 111, &scales), COLS));
        for (cells, len) in [
            (cells(&[1], 111, &scales), COLS),
            (cells(&[0], 0, &scales), COLS),
            (cells(&[0], 111, &scales), COLS - 1),
            (Cells { zeros: &[0.0], ..cells(&[0], 111, &scales) }, COLS),
            (Cells { places: &places, ..cells(&[0], 111, &scales) }, COLS),
            (Cells { places: &[0], ..cells(&[0], 111, &scales) }, COLS),
        ] {
            assert!(!decode(cells, len));
        }
        assert!(
            cells(&[0], 111, &scales)
                .widen_ranges(&[0.0; COLS], &mut [0.0; 2], &mut [0.0; 3])
                .is_err()
        );
    }
}
