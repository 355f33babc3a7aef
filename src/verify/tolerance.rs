//! How far a right merge may be from the exact values. docs/verify.md gives the same rules in words.

use super::change::factor_type;
use crate::DType;
use crate::adapter::update::Update;
use crate::plan::step::Edit;
use crate::storage::Storage;

/// The relative error of a long sum in f32, which is what every tool computes in at best.
pub const ARITHMETIC: f64 = 1.0 / (1 << 18) as f64;

/// The spacing of a type's values, relative to their size.
fn epsilon(dtype: DType) -> f64 {
    match dtype {
        DType::BF16 => 2f64.powi(-7),
        DType::F16 => 2f64.powi(-10),
        _ => 2f64.powi(-23),
    }
}

/// The spacing of its smallest values.
fn tiniest(dtype: DType) -> f64 {
    2f64.powi(if dtype == DType::F16 { -24 } else { -126 })
}

/// It rests on the exact values and on types alone, so a wrong value cannot widen its own bound.
pub struct Tolerance {
    source: Storage,
    fused: Storage,
    epsilon: f64,
    tiniest: f64,
    /// Per unit of the value.
    of_value: f64,
    /// Per unit of the row's largest change.
    of_change: f64,
}

impl Tolerance {
    /// `base` is the type of the base's tensor, in which a tool may have merged before converting.
    pub fn new(source: Storage, base: DType, fused: Storage, edits: &[Edit]) -> Self {
        let epsilon = epsilon(base).max(epsilon(fused.real()));
        let of_factors = edits.iter().map(|edit| self::epsilon(factor_type(&edit.update)));
        let working = of_factors.fold(epsilon.max(ARITHMETIC), f64::max);
        let rounding = |edit: &Edit| match edit.update {
            // The sum, the norm, the ratio and the product may each be rounded.
            Update::Dora { .. } => 3.0 * working,
            Update::Gain { .. } => working,
            _ => epsilon / 2.0 + ARITHMETIC,
        };
        let of_value = edits.iter().map(rounding).sum::<f64>().max(epsilon / 2.0);
        let tiniest = tiniest(base).max(tiniest(fused.real())) * (1 + edits.len()) as f64;
        Self { source, fused, epsilon, tiniest, of_value, of_change: 2.0 * working }
    }

    /// For a tensor that nothing should have touched.
    pub fn exact() -> Self {
        let any = Storage::Dense(DType::F64);
        Self { source: any, fused: any, epsilon: 0.0, tiniest: 0.0, of_value: 0.0, of_change: 0.0 }
    }

    /// Sets, for each value of a row, its bound and the spacing of what can be stored near it.
    pub fn row(
        &self,
        old: &[f64],
        new: &[f64],
        change: f64,
        bounds: &mut [f64],
        steps: &mut [f64],
    ) {
        let floor = self.of_change * change + self.tiniest;
        for (((bound, step), old), new) in bounds.iter_mut().zip(&mut *steps).zip(old).zip(new) {
            *bound = floor + self.of_value * greater(old.abs(), new.abs());
            *step = self.epsilon * new.abs();
        }
        // MLX dequantises in the type of the scales, so each value is rounded at its group's size.
        if let Some((_, _, group)) = self.source.quantization() {
            for (bounds, old) in bounds.chunks_mut(group).zip(old.chunks(group)) {
                let slack = 1.5 * self.epsilon.max(ARITHMETIC) * largest(old);
                bounds.iter_mut().for_each(|bound| *bound += slack);
            }
        }
        if let Some((_, bits, group)) = self.fused.quantization() {
            let groups = bounds.chunks_mut(group).zip(steps.chunks_mut(group));
            for ((bounds, steps), new) in groups.zip(new.chunks(group)) {
                let (step, slack) = self.grid(new, bits);
                steps.fill(step);
                bounds.iter_mut().for_each(|bound| *bound += slack);
            }
        }
    }

    /// The step of a grid that fits a group, and the error that such a grid can cause.
    fn grid(&self, values: &[f64], bits: usize) -> (f64, f64) {
        let (top, size) = (f64::from((1 << bits) - 1), largest(values));
        match self.fused {
            Storage::Affine { .. } => {
                let high = values.iter().copied().fold(f64::MIN, greater);
                let step = (high + values.iter().map(|value| -value).fold(f64::MIN, greater)) / top;
                // A grid that is kept may be two steps too long, and its scale and bias are rounded.
                // MLX makes no step smaller than 1e-7.
                (step, step * (1.0 + 2.0 / top) + 2.0 * self.epsilon * size + 1e-7)
            }
            // Its scale cannot go below 2^-9.
            Storage::Nvfp4 => (size / 6.0, size / 3.0 + 6.0 / 1024.0),
            // A scale that is the nearest power of two clips the largest values by up to 30%.
            _ => (size / top * 2.0, size / 3.0),
        }
    }
}

/// Unlike `f64::max`, one instruction.
pub fn greater(one: f64, other: f64) -> f64 {
    if one > other { one } else { other }
}

pub fn largest(values: &[f64]) -> f64 {
    let (fours, rest) = values.as_chunks::<4>();
    let lanes = fours.iter().fold([0.0; 4], |most, four| {
        std::array::from_fn(|lane| greater(four[lane].abs(), most[lane]))
    });
    lanes.iter().chain(rest).fold(0.0, |most, value| greater(value.abs(), most))
}
