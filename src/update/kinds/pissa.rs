//! PiSSA that was not converted to plain LoRA: the factors started as the weight's `r` largest
//! singular triplets, from an exact SVD. Training cut their sum out, whatever the scale.

use super::residual::{self, CONVERT, Cut, Start};
use super::{Kind, Method, Variant, lora};
use crate::common::error::{Result, ensure};
use crate::common::extremes::largest;
use crate::linalg::{Matrix, Svd};
use crate::update::factor::pair::Pair;
use crate::update::weight::Weight;

/// As a share of the largest singular value, the least difference that an SVD in f32 can see.
const RESOLUTION: f64 = 1e-6;

pub const KIND: Kind = Kind {
    method: Method::Pissa,
    peft_type: ("LORA", Some(Variant::Start("pissa"))),
    reader: |fields, stated| {
        if stated == Some(Method::Pissa) {
            residual::check_config(fields, Method::Pissa);
        }
        lora::reader(fields, stated, |module, pair, frame| {
            residual::target(module, pair, frame, &Start { name: "PiSSA", cut, reference })
        })
    },
    ..lora::KIND
};

/// The largest triplets, and how many times an error in the weight their sum may be off by.
fn leading(weight: &Matrix, pair: &Pair) -> Result<(Svd, f64)> {
    let rank = pair.rank();
    let svd = weight.leading(rank + 1)?;
    let (last, next) = (svd.values[rank - 1], svd.values.get(rank).copied().unwrap_or(0.0));
    let least = RESOLUTION * svd.values[0];
    // Triplets that are next to nothing may be any.
    let is_negligible = last <= 2.0 * least;
    ensure!(
        is_negligible || last - next > least,
        Unsupported,
        "the base's weight for {} has equal singular values {rank} and {}, so rounding decided which of them PiSSA cut out; {CONVERT}",
        pair.a.key(),
        rank + 1
    );
    Ok((svd.truncated(rank)?, if is_negligible { 1.0 } else { last / (last - next) }))
}

fn cut(weight: &Weight, pair: &Pair) -> Result<Cut<f32>> {
    let (Svd { u, values, vt }, _) = leading(&weight.whole()?, pair)?;
    let left = Matrix::from_fn(u.rows, u.cols, |row, k| (u.at(row, k) * values[k]) as f32)?;
    Ok([left, vt.to_f32()?])
}

fn reference(weight: &Matrix, pair: &Pair, _: f64) -> Result<(Cut, f64)> {
    let (Svd { u, values, vt }, sensitivity) = leading(weight, pair)?;
    let error = 8.0 * f64::from(f32::EPSILON) * values[0] * sensitivity;
    let error = error * largest(&u.values) * largest(&vt.values);
    Ok(([Matrix::product(weight.view(), vt.t())?, vt], error))
}
