//! The bias that LoRA's `B` has with `lora_bias`: the layer's bias becomes `bias + s b`.

use crate::common::error::{Result, bail};
use crate::update::factor::dense::add_scaled;
use crate::update::factor::matrix::Matrix;
use crate::update::module::{CONFIG, Module, expect_shape};
use crate::update::reference::{self, Blocks, Reference};
use crate::update::target::{Frame, Target};
use crate::update::term::Term;
use crate::update::{Update, Usage};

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
    let target = Target::updating(path, Bias(Matrix::vector(&bias)), Frame::Stored, scale);
    Ok(Some(Target { parameter: "bias".into(), ..target }))
}

#[derive(Debug)]
struct Bias(Matrix);

impl Update for Bias {
    fn name(&self) -> &'static str {
        "a lora_bias"
    }

    fn shape(&self) -> [Option<usize>; 2] {
        [Some(1), Some(self.0.cols)]
    }

    fn rank(&self) -> Option<usize> {
        None
    }

    fn tensor(&self) -> &Matrix {
        &self.0
    }

    fn is_untrained(&self) -> Option<bool> {
        Some(self.0.is_zero())
    }

    fn term(&self, usage: Usage) -> Result<Term> {
        let (bias, scale) =
            (self.0.oriented(usage.transposed), (usage.scale * usage.strength) as f32);
        Ok(Term::per_block(move |block| {
            let bias = bias.row_range(block.rows.clone()).read(block.cache)?;
            add_scaled(&mut block.sums.extra()?.values, scale, &bias.values);
            Ok(())
        }))
    }

    fn reference<'a>(&'a self, usage: Usage<'a>, _: Blocks) -> Result<Reference<'a>> {
        let bias = self.0.oriented(usage.transposed);
        Ok(Box::new(move |rows, _| {
            let values = reference::read(&bias.row_range(rows), usage)?;
            Ok(values.iter().map(|value| value * usage.scale).collect())
        }))
    }
}
