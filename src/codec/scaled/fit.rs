//! Chooses the grids for updated values.
//!
//! The old values lie exactly on the old grid, and on a new one every value is rounded afresh,
//! however small its update. So a grid stays unless a value is over half a step past its ends, or
//! a gain has made half of it enough.

use super::grid::Grid;
use super::scales::Wish;
use super::{Scales, Zeros};

/// The least and the greatest value of each cell of a grid. Each range holds zero, as each grid does.
pub struct Ranges {
    pub lows: Vec<f32>,
    pub highs: Vec<f32>,
    /// Whether the values may have shrunk. A tool may have had reasons for a coarse grid, such as a
    /// scale that several weights share, so a range that is merely short does not move it.
    pub may_be_smaller: bool,
}

impl Ranges {
    pub fn of(grid: &Grid) -> Self {
        let zeros = vec![0.0; grid.scales.values.len()];
        Self { lows: zeros.clone(), highs: zeros, may_be_smaller: false }
    }

    /// A grid for values in these ranges, as much like `old` as they allow.
    pub fn fit<'a>(&self, old: &Grid<'a>) -> Grid<'a> {
        let (levels, scales) = (old.weight.levels, &old.scales.values);
        let [lowest, next, before_last, highest] = levels.ends(&old.table);
        let reach = [lowest - (next - lowest) / 2.0, highest + (highest - before_last) / 2.0];
        let zero_of = |cell: usize| old.zeros.get(cell).copied().unwrap_or(levels.middle());
        // How far a cell's values go below and above its zero point. A negative scale mirrors them.
        let extent = |cell: usize| {
            let (below, above) = (-self.lows[cell], self.highs[cell]);
            if scales[cell] < 0.0 { [above, below] } else { [below, above] }
        };
        let fits = |[below, above]: [f32; 2], size: f32, zero: f32| {
            below <= (zero - reach[0]) * size && above <= (reach[1] - zero) * size
        };
        let size_for = |[below, above]: [f32; 2], zero: f32, [low, high]: [f32; 2]| {
            // An end that is the zero point itself has only its reach to offer.
            (below / (zero - low).max(0.5)).max(above / (high - zero).max(0.5))
        };

        let (mut grid, mut wishes) = (old.clone(), Vec::new());
        for (cell, scale) in scales.iter().enumerate() {
            let (extent, size, mut zero) = (extent(cell), scale.abs(), zero_of(cell));
            let [below, above] = extent;
            let is_coarse = self.may_be_smaller
                && old.weight.scales != Scales::One
                && below + above > 0.0
                && fits(extent, size / 2.0, zero);
            if fits(extent, size, zero) && !is_coarse {
                continue;
            }
            let mut covering = size_for(extent, zero, [lowest, highest]);
            if let Zeros::Codes { less, is_symmetric: false, .. } = old.weight.zeros {
                let centered = |size: f32| {
                    let zero = (highest + (below - above) / size) / 2.0;
                    zero.round_ties_even().max(less.into()).min(highest)
                };
                // Another zero point with the same scale keeps the old values on the grid.
                if !is_coarse && fits(extent, size, centered(size)) {
                    grid.zeros[cell] = centered(size);
                    continue;
                }
                covering = (below + above) / highest;
                zero = centered(covering);
                covering = covering.max(size_for(extent, zero, reach));
                grid.zeros[cell] = zero;
            }
            wishes.push((cell, Wish { covering, least: size_for(extent, zero, reach) }));
        }
        grid.scales.grant(&wishes, |cell| size_for(extent(cell), zero_of(cell), reach));
        grid
    }
}
