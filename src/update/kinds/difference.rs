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
        ..Target::updating(module, Difference { name: "a difference", values }, frame, scale)
    }
}

#[derive(Debug)]
pub struct Difference {
    /// What messages call it.
    pub name: &'static str,
    pub values: Matrix,
}

impl Update for Difference {
    fn name(&self) -> &'static str {
        self.name
    }

    fn shape(&self) -> [Option<usize>; 2] {
        [Some(self.values.rows), Some(self.values.cols)]
    }

    fn rank(&self) -> Option<usize> {
        None
    }

    fn tensor(&self) -> &Matrix {
        &self.values
    }

    fn is_untrained(&self) -> Option<bool> {
        Some(self.values.is_zero())
    }

    fn term(&self, usage: Usage) -> Result<Term> {
        let (all, scale) =
            (self.values.oriented(usage.transposed), (usage.scale * usage.strength) as f32);
        Ok(Term::per_block(move |block| {
            let own = all.row_range(block.rows.clone()).read(block.cache)?;
            add_scaled(&mut block.sums.extra()?.values, scale, &own.values);
            Ok(())
        }))
    }

    fn reference<'a>(&'a self, usage: Usage<'a>, _: Blocks) -> Result<Reference<'a>> {
        let all = self.values.oriented(usage.transposed);
        Ok(Box::new(move |rows, _| {
            let values = reference::read(&all.row_range(rows), usage)?;
            Ok(values.iter().map(|value| value * usage.scale).collect())
        }))
    }
}
