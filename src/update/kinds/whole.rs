//! A whole tensor of an adapter, which takes the place of the weight.
//!
//! Usually such a tensor is simply copied. It becomes this update when it has to be measured against
//! the base: at a scale other than 1, beside another adapter's change, or if it will be rounded.

use crate::common::error::Result;
use crate::update::factor::dense::add_scaled;
use crate::update::factor::matrix::Matrix;
use crate::update::reference::{self, Blocks, Reference, combine};
use crate::update::term::Term;
use crate::update::{Update, Usage};

#[derive(Debug)]
pub struct Whole(pub Matrix);

impl Update for Whole {
    fn name(&self) -> &'static str {
        "a whole tensor"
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
        None
    }

    fn term(&self, usage: Usage) -> Result<Term> {
        let (values, strength) = (self.0.oriented(usage.transposed), usage.strength);
        Ok(Term::per_block(move |block| {
            let new = values.row_range(block.rows.clone()).read(block.cache)?;
            add_scaled(&mut block.sums.extra()?.values, strength as f32, &new.values);
            block.sums.row_gains().iter_mut().for_each(|gain| *gain -= strength);
            Ok(())
        }))
    }

    fn reference<'a>(&'a self, usage: Usage<'a>, _: Blocks) -> Result<Reference<'a>> {
        let values = self.0.oriented(usage.transposed);
        Ok(Box::new(move |rows, old| {
            Ok(combine(reference::read(&values.row_range(rows), usage)?, old, |new, old| new - old))
        }))
    }

    fn replaces_weight(&self) -> bool {
        true
    }
}
