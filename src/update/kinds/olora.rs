//! OLoRA that was not converted to plain LoRA: the factors started as the first `r` columns of `Q`
//! and rows of `R`, where `W = Q·R`. So training cut `s Q·Qᵀ·W` out of the weight, and those columns
//! of `Q` follow from the first `r` of `W`.

use super::residual::{self, CONVERT, Cut, Start};
use super::{Kind, Method, Reader, Variant, lora};
use crate::common::error::{Result, ensure};
use crate::common::extremes::largest;
use crate::io::fields::Fields;
use crate::linalg::Matrix;
use crate::update::Axis;
use crate::update::factor::pair::Pair;
use crate::update::weight::Weight;

/// With less of its length left than this, the direction of a column is f32's rounding error.
const LEAST_LEFT: f64 = 1e-6;

pub const KIND: Kind = Kind {
    method: Method::Olora,
    peft_type: ("LORA", Some(Variant::Start("olora"))),
    reader,
    ..lora::KIND
};

fn reader(fields: &mut Fields, stated: Option<Method>) -> Reader {
    if stated == Some(Method::Olora) {
        residual::check_config(fields, Method::Olora);
        if fields.flag("fan_in_fan_out") && fields.version("peft_version") < Some([0, 22, 0]) {
            let message = "fan_in_fan_out is set, and OLoRA before PEFT 0.22 decomposed a Conv1D weight the wrong way round; merge the adapter with the PEFT that trained it";
            fields.refuse("fan_in_fan_out", message);
        }
    }
    lora::reader(fields, stated, |module, pair, frame| {
        residual::target(module, pair, frame, &Start { name: "OLoRA", cut, reference })
    })
}

/// An orthonormal basis of some columns, and the least share of its length that any of them adds.
fn basis(columns: &Matrix, pair: &Pair) -> Result<(Matrix, f64)> {
    let (q, r) = columns.qr()?;
    let share = |k: usize| {
        let length = (0..=k).fold(f64::MIN_POSITIVE, |sum, row| r.at(row, k).hypot(sum));
        r.at(k, k).abs() / length
    };
    let left = (0..r.rows).map(share).fold(1.0, f64::min);
    ensure!(
        left > LEAST_LEFT || q.rows == q.cols,
        Unsupported,
        "in the base's weight for {}, the first {} inputs depend on each other, so they do not determine what OLoRA cut out; {CONVERT}",
        pair.a.key(),
        r.rows
    );
    Ok((q, left.max(LEAST_LEFT)))
}

fn cut(weight: &Weight, pair: &Pair) -> Result<Cut<f32>> {
    let first = Matrix::from_fn(pair.a.cols, pair.rank(), |input, k| f32::from(input == k))?;
    let Matrix { rows, cols, values } = weight.times(Axis::In, &first)?;
    let mut q = basis(&Matrix::from_f32(rows, cols, &values)?, pair)?.0.to_f32()?;
    let r = weight.times(Axis::Out, &q)?.transposed()?;
    q.values.iter_mut().for_each(|value| *value *= weight.usage.scale as f32);
    Ok([q, r])
}

fn reference(weight: &Matrix, pair: &Pair, scale: f64) -> Result<(Cut, f64)> {
    let (q, left) = basis(&weight.columns(0..pair.rank())?, pair)?;
    let mut r = Matrix::product(q.t(), weight.view())?;
    r.values.iter_mut().for_each(|value| *value *= scale);
    let error = 8.0 * f64::from(f32::EPSILON) * largest(&q.values) * largest(&r.values) / left;
    Ok(([q, r], error))
}
