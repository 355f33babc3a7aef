//! Maxima of floats, for loops in which `f64::max` would be the slowest part.

/// The greater of two values. It is one instruction, because it makes no promise about NaN.
#[inline]
pub fn greater(one: f64, other: f64) -> f64 {
    if one > other { one } else { other }
}

/// The largest absolute value, or zero if there is none.
#[inline]
pub fn largest(values: &[f64]) -> f64 {
    let (fours, rest) = values.as_chunks::<4>();
    let lanes = fours.iter().fold([0.0; 4], |most, four| {
        std::array::from_fn(|lane| greater(four[lane].abs(), most[lane]))
    });
    lanes.iter().chain(rest).fold(0.0, |most, value| greater(value.abs(), most))
}
