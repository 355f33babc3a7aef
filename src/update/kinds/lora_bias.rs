//! The bias that LoRA's `B` has with `lora_bias`: the layer's bias becomes `bias + s b`.

use super::difference::Difference;
use crate::common::error::{Result, bail};
use crate::update::factor::matrix::Matrix;
use crate::update::module::{CONFIG, Module, expect_shape};
use crate::update::target::{Frame, Target};

pub const TENSOR: &str = "lora_B.bias";

/// `is_stated` is what the config says about there being such a bias.
pub fn read(
    module: &mut Module,
    is_stated: Option<bool>,
    outputs: usize,
    scale: f64,
) -> Result<Option<Target>> {
    let (path, bias) = (module.path, module.take_optional(TENSOR));
    if let Some(stated) = is_stated.filter(|stated| *stated != bias.is_some()) {
        let has = if stated { "has no" } else { "has" };
        bail!(
            InvalidAdapter,
            "{path} {has} {TENSOR}, but lora_bias in {CONFIG} is {stated}; use the config that was saved with these weights"
        );
    }
    let Some(bias) = bias else { return Ok(None) };
    expect_shape(&bias, bias.shape[..] == [outputs], "[out]")?;
    let update = Difference { name: "a lora_bias", values: Matrix::vector(&bias) };
    let target = Target::updating(path, update, Frame::Stored, scale);
    Ok(Some(Target { parameter: "bias".into(), ..target }))
}
