//! Some rows of an update, for a base that stores the adapted matrix as several tensors.

use std::ops::Range;

use super::factor::matrix::Matrix;
use super::factor::pair::Left;
use super::reference::{Blocks, Reference};
use super::term::{Add, Block, Product, Term};
use super::{Joined, Update, Usage};
use crate::common::error::{Result, bail};

#[derive(Debug)]
pub struct Cut {
    pub whole: Joined,
    /// Of the stored rows.
    pub rows: Range<usize>,
    /// Whether those are the update's second axis.
    pub transposed: bool,
}

fn shifted(rows: &Range<usize>, first: usize) -> Range<usize> {
    first + rows.start..first + rows.end
}

impl Cut {
    fn product(&self, product: Product, usage: Usage) -> Result<Product> {
        let left = match &product.left {
            Left::InFile(matrix) => Left::InFile(matrix.row_range(self.rows.clone())),
            held @ Left::Held(_) => Left::Held(held.rows(self.rows.clone(), usage.cache)?),
        };
        Ok(Product { left, ..product })
    }

    fn products(&self, products: Vec<Product>, usage: Usage) -> Result<Vec<Product>> {
        products.into_iter().map(|product| self.product(product, usage)).collect()
    }

    fn add(&self, add: Add) -> Add {
        let first = self.rows.start;
        Box::new(move |block| {
            let (rows, products) = (shifted(&block.rows, first), block.products);
            add(&mut Block { rows, products, cache: block.cache, sums: block.sums })
        })
    }
}

impl Update for Cut {
    fn name(&self) -> &'static str {
        self.whole.update.name()
    }

    fn shape(&self) -> [Option<usize>; 2] {
        let mut shape = self.whole.update.shape();
        shape[usize::from(self.transposed)] = Some(self.rows.len());
        shape
    }

    fn rank(&self) -> Option<usize> {
        self.whole.update.rank()
    }

    fn tensor(&self) -> &Matrix {
        self.whole.update.tensor()
    }

    fn is_untrained(&self) -> Option<bool> {
        self.whole.update.is_untrained()
    }

    fn term(&self, usage: Usage) -> Result<Term> {
        let own =
            |all: Vec<f32>, by_row| if by_row { all[self.rows.clone()].to_vec() } else { all };
        Ok(match self.whole.update.term(usage)? {
            Term::Product(product) => Term::Product(self.product(product, usage)?),
            Term::Rescaled { product, magnitudes, by_row, strength } => Term::Rescaled {
                product: self.product(product, usage)?,
                magnitudes: own(magnitudes, by_row),
                by_row,
                strength,
            },
            Term::RescaledSum { products, add, magnitudes, by_row, strength } => {
                Term::RescaledSum {
                    products: self.products(products, usage)?,
                    add: self.add(add),
                    magnitudes: own(magnitudes, by_row),
                    by_row,
                    strength,
                }
            }
            Term::Gains(_) | Term::Mixed { .. } | Term::Derived(_) => {
                bail!(Unsupported, "{} cannot span several weights", self.name())
            }
            gains @ Term::ColumnGains(_) => gains,
            Term::PerBlock(products, add) => {
                Term::PerBlock(self.products(products, usage)?, self.add(add))
            }
        })
    }

    fn reference<'a>(&'a self, usage: Usage<'a>, weight: Blocks) -> Result<Reference<'a>> {
        let change = self.whole.update.reference(usage, weight)?;
        Ok(Box::new(move |rows, old| change(shifted(&rows, self.rows.start), old)))
    }

    fn is_product(&self) -> bool {
        self.whole.update.is_product()
    }

    fn joined(&self) -> Option<&Joined> {
        self.whole.update.spans_outputs().then_some(&self.whole)
    }

    fn is_per_channel(&self) -> bool {
        self.whole.update.is_per_channel()
    }

    fn fits_transposed(&self, _: usize) -> bool {
        false
    }

    fn weight_roundings(&self) -> u8 {
        self.whole.update.weight_roundings()
    }
}
