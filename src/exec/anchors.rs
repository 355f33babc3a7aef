//! Chooses, in each group of a quantised weight, the column whose update is stored most exactly.
//!
//! A few input channels carry activations far larger than the rest, and rounding noise in their
//! columns does most of the harm. With no data to run, their best sign is a column of weights that
//! is unusually large or small. A group's bias can carry the update of one such column.

use crate::DType;
use crate::error::Result;
use crate::mlx::Tensor;

/// How many times the median's energy, up or down, makes a column unusual.
const UNUSUAL: f64 = 1.5;

/// The position of each group's anchor, or -1, from the sums of squares of the weight's columns.
pub fn choose(energies: &[f64], group: usize) -> Result<Tensor> {
    let median = *energies.to_vec().select_nth_unstable_by(energies.len() / 2, f64::total_cmp).1;
    let anchor = |group: &[f64]| {
        let ratios = group.iter().map(|energy| (energy / median).max(median / energy)).enumerate();
        let most = ratios
            .filter(|(_, ratio)| *ratio > UNUSUAL)
            .max_by(|one, other| one.1.total_cmp(&other.1));
        most.map_or(-1, |(at, _)| at as i8)
    };
    let anchors: Vec<_> = energies.chunks(group).map(anchor).collect();
    Tensor::from_bytes(DType::I8, &[anchors.len()], bytemuck::cast_slice(&anchors))
}
