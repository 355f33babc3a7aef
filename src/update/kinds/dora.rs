//! DoRA: `W + s B·A`, with the vector at each index of one axis rescaled to a trained magnitude.

use std::sync::Arc;

use super::{Kind, Method, Variant, lora};
use crate::common::error::Result;
use crate::io::header::Stored;
use crate::update::factor::matrix::Matrix;
use crate::update::factor::pair::Pair;
use crate::update::module::expect_shape;
use crate::update::reference::{self, Blocks, Reference, combine};
use crate::update::term::{Product, Term};
use crate::update::{Axis, Update, Usage};

const MAGNITUDES: &str = "lora_magnitude_vector";

pub const KIND: Kind = Kind {
    method: Method::Dora,
    peft_type: ("LORA", Some(Variant::Flag("use_dora"))),
    tensors: &[MAGNITUDES],
    reader: |fields, stated| {
        lora::reader(fields, stated, |module, pair, frame| {
            let [magnitudes] = module.take([MAGNITUDES])?;
            module.scaled(Dora::new(pair, &magnitudes, Axis::Out)?, frame)
        })
    },
    ..lora::KIND
};

#[derive(Debug)]
pub struct Dora {
    pair: Pair,
    magnitudes: Matrix,
    axis: Axis,
}

impl Dora {
    /// There must be a magnitude for each index of `axis`.
    pub fn new(pair: Pair, magnitudes: &Arc<Stored>, axis: Axis) -> Result<Self> {
        let expected = pair.shape()[usize::from(axis == Axis::In)];
        expect_shape(
            magnitudes,
            magnitudes.count() == expected,
            format_args!("{expected} values"),
        )?;
        Ok(Self { pair, magnitudes: Matrix::vector(magnitudes), axis })
    }
}

impl Update for Dora {
    fn name(&self) -> &'static str {
        "DoRA"
    }

    fn shape(&self) -> [Option<usize>; 2] {
        self.pair.shape().map(Some)
    }

    fn rank(&self) -> Option<usize> {
        Some(self.pair.rank())
    }

    fn tensor(&self) -> &Matrix {
        &self.pair.a
    }

    fn is_untrained(&self) -> Option<bool> {
        Some(self.pair.is_zero())
    }

    fn term(&self, usage: Usage) -> Result<Term> {
        Ok(Term::Rescaled {
            product: Product::new(self.pair.open(usage.transposed, usage.cache)?, usage.scale),
            magnitudes: self.magnitudes.read(usage.cache)?.values,
            by_row: usage.is_by_row(self.axis),
            strength: usage.strength,
        })
    }

    fn reference<'a>(&'a self, usage: Usage<'a>, weight: Blocks) -> Result<Reference<'a>> {
        let product = reference::Product::new(&self.pair, usage.scale, usage)?;
        let adapted = move |rows, old: &[f64]| Ok(combine(product.rows(rows)?, old, |a, b| a + b));
        let magnitudes = reference::read(&self.magnitudes, usage)?;
        if usage.is_by_row(self.axis) {
            return Ok(Box::new(move |rows, old| {
                let mut new = adapted(rows.clone(), old)?;
                for (row, magnitude) in new.chunks_mut(usage.cols).zip(&magnitudes[rows]) {
                    let ratio = magnitude / row.iter().map(|v| v * v).sum::<f64>().sqrt();
                    row.iter_mut().for_each(|value| *value *= ratio);
                }
                Ok(combine(new, old, |new, old| new - old))
            }));
        }
        let mut squares = vec![0.0; usage.cols];
        for block in weight {
            let (rows, old) = block?;
            for row in adapted(rows, &old)?.chunks(usage.cols) {
                squares = combine(squares, row, |sum, value| sum + value * value);
            }
        }
        let ratios = combine(magnitudes, &squares, |magnitude, square| magnitude / square.sqrt());
        Ok(Box::new(move |rows, old| {
            let mut new = adapted(rows, old)?;
            new.iter_mut().zip(ratios.iter().cycle()).for_each(|(value, ratio)| *value *= ratio);
            Ok(combine(new, old, |new, old| new - old))
        }))
    }

    fn low_rank(&self) -> Option<(&Pair, Option<&Matrix>)> {
        Some((&self.pair, Some(&self.magnitudes)))
    }

    /// A tool may round the sum, the ratio of magnitude to norm, and their product.
    fn weight_roundings(&self) -> u8 {
        3
    }
}
