//! How far a correct merge may be from the exact values. docs/verify.md explains the same rules.

use crate::codec::Storage;
use crate::common::dtype::DType;
use crate::common::extremes::{greater, largest};
use crate::plan::step::Edit;

/// The relative error of a long sum in f32. No tool computes a merge in a wider type.
pub const ARITHMETIC: f64 = 1.0 / (1 << 18) as f64;

/// The spacing of a type's values, relative to their size.
fn epsilon(dtype: DType) -> f64 {
    match dtype {
        DType::BF16 => 2f64.powi(-7),
        DType::F16 => 2f64.powi(-10),
        _ => 2f64.powi(-23),
    }
}

/// The spacing of a type's smallest values.
fn tiniest(dtype: DType) -> f64 {
    2f64.powi(if dtype == DType::F16 { -24 } else { -126 })
}

/// The bounds for one weight. They depend only on the exact values and on types, so a wrong value
/// cannot widen its own bound.
pub struct Tolerance {
    source: Storage,
    fused: Storage,
    epsilon: f64,
    tiniest: f64,
    /// The error that is allowed, as a share of the value itself.
    of_value: f64,
    /// The further error that is allowed, as a share of the row's largest change.
    of_change: f64,
}

impl Tolerance {
    /// `base` is the type of the base's tensor, in which a tool may have merged before converting.
    pub fn new(source: Storage, base: DType, fused: Storage, edits: &[Edit]) -> Self {
        let epsilon = epsilon(base).max(epsilon(fused.real()));
        let of_factors = edits.iter().map(|edit| self::epsilon(edit.update.tensor().tensor.dtype));
        let working = of_factors.fold(epsilon.max(ARITHMETIC), f64::max);
        let rounding = |edit: &Edit| match edit.update.weight_roundings() {
            0 => epsilon / 2.0 + ARITHMETIC,
            count => f64::from(count) * working,
        };
        let of_value = edits.iter().map(rounding).sum::<f64>().max(epsilon / 2.0);
        let tiniest = tiniest(base).max(tiniest(fused.real())) * (1 + edits.len()) as f64;
        Self { source, fused, epsilon, tiniest, of_value, of_change: 2.0 * working }
    }

    /// Allows no error, for a tensor that nothing should have touched.
    pub fn exact() -> Self {
        let any = Storage::dense(DType::F64);
        Self { source: any, fused: any, epsilon: 0.0, tiniest: 0.0, of_value: 0.0, of_change: 0.0 }
    }

    /// For each value of a row, sets its bound, and its step: the spacing of the values that can be
    /// stored near it. `change` is the size of the row's largest change, or of its terms if they cancel.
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
        // A tool may dequantize in the type of the scales. The rounding error of each value is then
        // in proportion to the largest value of its quantization group.
        if let Some(size) = self.source.quantization().map(|format| format.group_size()) {
            for (bounds, old) in bounds.chunks_mut(size).zip(old.chunks(size)) {
                let slack = 1.5 * self.epsilon.max(ARITHMETIC) * largest(old);
                bounds.iter_mut().for_each(|bound| *bound += slack);
            }
        }
        self.fused.allow_for_grid(new, self.epsilon, bounds, steps);
    }
}
