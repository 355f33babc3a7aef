//! LoRA: `W + s B·A`.

use std::sync::Arc;

use super::{Kind, Method, Reader, lora_bias};
use crate::common::error::Result;
use crate::io::fields::Fields;
use crate::io::header::Stored;
use crate::update::factor::matrix::Matrix;
use crate::update::factor::pair::Pair;
use crate::update::module::{Module, expect_shape};
use crate::update::reference::{self, Blocks, Reference};
use crate::update::target::{Frame, Target};
use crate::update::term::{Product, Term};
use crate::update::{Update, Usage};

const LINEAR: [&str; 2] = ["lora_A", "lora_B"];
const EMBEDDING: [&str; 2] = ["lora_embedding_A", "lora_embedding_B"];

pub const KIND: Kind = Kind {
    method: Method::Lora,
    peft_type: ("LORA", None),
    tensors: &[LINEAR[0], LINEAR[1], EMBEDDING[0], EMBEDDING[1], lora_bias::TENSOR],
    alpha_field: Some("lora_alpha"),
    is_add_on: false,
    reader: |fields, stated| {
        reader(fields, stated, |module, pair, frame| module.scaled(Lora(pair), frame))
    },
};

/// A reader of LoRA's factors and any bias, for LoRA and for its variants. `finish` makes the update.
pub(super) fn reader(
    fields: &mut Fields,
    stated: Option<Method>,
    finish: fn(&mut Module, Pair, Frame) -> Result<Target>,
) -> Reader {
    let has_bias = stated.map(|_| fields.flag("lora_bias"));
    Box::new(move |module| {
        let (pair, frame) = read_factors(module)?;
        let (outputs, has_bias) = (pair.b.rows, has_bias.filter(|_| frame != Frame::Embedding));
        let weight = finish(module, pair, frame)?;
        let bias = lora_bias::read(module, has_bias, outputs, weight.scale)?;
        Ok([weight].into_iter().chain(bias).collect())
    })
}

/// The factors of a linear layer, an embedding or a convolution.
pub fn read_factors(module: &mut Module) -> Result<(Pair, Frame)> {
    let is_embedding = EMBEDDING.iter().any(|role| module.get(role).is_some());
    factors(module.take(if is_embedding { EMBEDDING } else { LINEAR })?, is_embedding)
}

/// The same from its two tensors, for kinds that save them as LoRA does.
pub(super) fn factors([a, b]: [Arc<Stored>; 2], is_embedding: bool) -> Result<(Pair, Frame)> {
    expect_shape(&a, a.shape.len() == 2 || (a.shape.len() > 2 && !is_embedding), "[rank, in]")?;
    let is_pointwise = b.shape.len() == a.shape.len() && b.shape[2..].iter().all(|taps| *taps == 1);
    expect_shape(&b, is_pointwise, "[out, rank]")?;
    let frame = match a.shape.len() {
        2 if is_embedding => Frame::Embedding,
        2 => Frame::Linear,
        _ => Frame::Convolution(a.shape[1..].into()),
    };
    Ok((Pair::checked(Matrix::of(&b), Matrix::of(&a))?, frame))
}

#[derive(Debug)]
pub struct Lora(pub Pair);

impl Update for Lora {
    fn name(&self) -> &'static str {
        "LoRA"
    }

    fn shape(&self) -> [Option<usize>; 2] {
        self.0.shape().map(Some)
    }

    fn rank(&self) -> Option<usize> {
        Some(self.0.rank())
    }

    fn tensor(&self) -> &Matrix {
        &self.0.a
    }

    fn is_untrained(&self) -> Option<bool> {
        Some(self.0.is_zero())
    }

    fn term(&self, usage: Usage) -> Result<Term> {
        let factors = self.0.open(usage.transposed, usage.cache)?;
        Ok(Term::Product(Product::new(factors, usage.scale * usage.strength)))
    }

    fn reference<'a>(&'a self, usage: Usage<'a>, _: Blocks) -> Result<Reference<'a>> {
        let product = reference::Product::new(&self.0, usage.scale, usage)?;
        Ok(Box::new(move |rows, _| product.rows(rows)))
    }

    fn low_rank(&self) -> Option<(&Pair, Option<&Matrix>)> {
        Some((&self.0, None))
    }
}
