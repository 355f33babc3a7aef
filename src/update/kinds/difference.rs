//! A difference that is as large as its tensor: `W + s D`.

use std::sync::Arc;

use crate::common::error::Result;
use crate::io::header::Stored;
use crate::update::factor::dense::add_scaled;
use crate::update::factor::matrix::Matrix;
use crate::update::reference::{self, Blocks, Reference};
use crate::update::target::{Frame, Target};
use crate::update::term::Term;
use crate::update::{Update, Usage};

/// The target that adds `tensor`, times `scale`, to a parameter of a module. A vector is one row.
pub fn target(module: &str, parameter: &'static str, tensor: &Arc<Stored>, scale: f64) -> Target {
    let (values, frame) = match &tensor.shape[..] {
        [] | [_] => (Matrix::vector(tensor), Frame::Stored),
        [_, _] => (Matrix::of(tensor), Frame::Linear),
        [_, inner @ ..] => (Matrix::of(tensor), Frame::Convolution(inner.into())),
    };
    Target {
        parameter: parameter.into(),
        ..Target::updating(module, Difference(values), frame, scale)
    }
}

#[derive(Debug)]
struct Difference(Matrix);

impl Update for Difference {
    fn name(&self) -> &'static str {
        "a difference"
    }

    fn shape(&self) -> [Option<usize>; 2] {
        [Some(self.0.rows), Some(self.0.cols)]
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
        let (all, scale) =
            (self.0.oriented(usage.transposed), (usage.scale * usage.strength) as f32);
        Ok(Term::per_block(move |block| {
            let own = all.row_range(block.rows.clone()).read(block.cache)?;
            add_scaled(&mut block.sums.extra()?.values, scale, &own.values);
            Ok(())
        }))
    }

    fn reference<'a>(&'a self, usage: Usage<'a>, _: Blocks) -> Result<Reference<'a>> {
        let all = self.0.oriented(usage.transposed);
        Ok(Box::new(move |rows, _| {
            let values = reference::read(&all.row_range(rows), usage)?;
            Ok(values.iter().map(|value| value * usage.scale).collect())
        }))
    }
}
