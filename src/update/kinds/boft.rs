//! BOFT: `diag(s) · W · Rᵀ`, where `R` is a product of butterfly factors, the later ones on the left.
//!
//! Each factor is block-diagonal once the inputs are shuffled. A block is the Cayley transform of
//! the skew-symmetric part of a saved square.

use super::oft::{cayley, cayley_by_definition, check_size};
use super::{Kind, Method, Reader};
use crate::common::error::{Result, ensure};
use crate::io::fields::Fields;
use crate::linalg;
use crate::update::factor::blocks::BlockDiagonal;
use crate::update::factor::matrix::Matrix;
use crate::update::module::{CONFIG, Module, expect_shape, wrong_shape};
use crate::update::reference::{self, Blocks, Reference, dot};
use crate::update::target::{Frame, Target};
use crate::update::term::{Patch, Term};
use crate::update::{Update, Usage};

const TENSORS: [&str; 2] = ["boft_R", "boft_s"];

pub const KIND: Kind = Kind {
    method: Method::Boft,
    peft_type: ("BOFT", None),
    tensors: &TENSORS,
    alpha_field: None,
    is_add_on: false,
    reader,
};

fn reader(fields: &mut Fields, stated: Option<Method>) -> Reader {
    if stated == Some(Method::Boft) {
        // Only the tensors show the sizes: without its CUDA kernel, PEFT trains one factor whatever
        // the config says.
        fields.ignore(&["boft_block_size", "boft_block_num", "boft_n_butterfly_factor"]);
        fields.ignore(&["boft_dropout", "init_weights"]);
    }
    let is_since_0_14 = fields.has("exclude_modules");
    Box::new(move |module| read(module, is_since_0_14))
}

fn read(module: &mut Module, is_since_0_14: bool) -> Result<Vec<Target>> {
    let [squares, gains] = module.take(TENSORS)?;
    let (factors, blocks, size) = match squares.shape[..] {
        [factors, blocks, size, cols] if size == cols => (factors, blocks, size),
        _ => return Err(wrong_shape(&squares, "[factors, blocks, size, size]")),
    };
    let pairs_up =
        factors == 1 || (size % 2 == 0 && blocks.trailing_zeros() as usize >= factors - 1);
    expect_shape(
        &squares,
        pairs_up,
        "an even size, and blocks that halve for each further factor",
    )?;
    let frame = match gains.shape[..] {
        [1, 1] => Frame::Flat,
        [_, 1] => Frame::Linear,
        [1, _] => {
            ensure!(
                is_since_0_14,
                Unsupported,
                "{} is a convolution, whose weight BOFT read in another order before PEFT 0.14, and no {CONFIG} shows a later release by having exclude_modules; merge the adapter with the PEFT that trained it",
                module.path
            );
            Frame::Flat
        }
        _ => return Err(wrong_shape(&gains, "[out, 1], or [1, out] for a convolution")),
    };
    let (squares, gains) = (Matrix::with_cols(&squares, size * size), Matrix::vector(&gains));
    check_size(&squares, size << (factors - 1))?;
    module.unscaled(Boft { squares, gains, factors, size }, frame)
}

#[derive(Debug)]
struct Boft {
    /// A row for each block of each factor.
    squares: Matrix,
    gains: Matrix,
    factors: usize,
    size: usize,
}

impl Boft {
    fn inputs(&self) -> usize {
        self.squares.rows / self.factors * self.size
    }

    /// The blocks of each factor, as a transform makes them of their skew-symmetric parts.
    fn blocks(
        &self,
        usage: Usage,
        transform: fn(linalg::Matrix) -> Result<linalg::Matrix>,
    ) -> Result<Vec<Vec<linalg::Matrix>>> {
        let (values, size) = (reference::read(&self.squares, usage)?, self.size);
        let block = |square: &[f64]| {
            let skew = |i: usize, j: usize| (square[i * size + j] - square[j * size + i]) / 2.0;
            transform(linalg::Matrix::from_fn(size, size, skew)?)
        };
        let factors = values.chunks(values.len() / self.factors);
        factors.map(|factor| factor.chunks(size * size).map(block).collect()).collect()
    }

    /// The input that is at this place once a factor has shuffled them. Of each `2^factor` blocks,
    /// the first half of the inputs go to the first halves of the blocks, and the rest to the second.
    fn input_at(&self, factor: usize, place: usize) -> usize {
        if factor == 0 {
            return place;
        }
        let (half, group) = (self.size / 2, self.size << factor);
        let run = place % group / half;
        place - place % group + run % 2 * (group / 2) + run / 2 * half + place % half
    }
}

impl Update for Boft {
    fn name(&self) -> &'static str {
        "BOFT"
    }

    fn shape(&self) -> [Option<usize>; 2] {
        [Some(self.gains.cols), Some(self.inputs())]
    }

    fn rank(&self) -> Option<usize> {
        None
    }

    fn tensor(&self) -> &Matrix {
        &self.squares
    }

    fn is_untrained(&self) -> Option<bool> {
        Some(self.squares.is_zero() && self.gains.is_all(1.0))
    }

    fn can_be_cut(&self) -> bool {
        false
    }

    fn term(&self, usage: Usage) -> Result<Term> {
        // The product is block-diagonal too, with blocks that span the last factor's butterflies.
        let (size, span) = (self.size, self.size << (self.factors - 1));
        let factors = self.blocks(usage, cayley)?;
        let mut all = BlockDiagonal::identity(self.inputs(), span)?;
        for first in (0..self.inputs()).step_by(span) {
            let mut product = linalg::Matrix::from_fn(span, span, |i, j| f64::from(i == j))?;
            for (factor, blocks) in factors.iter().enumerate() {
                for (at, block) in blocks[first / size..][..span / size].iter().enumerate() {
                    let rows =
                        Vec::from_iter((0..size).map(|k| self.input_at(factor, at * size + k)));
                    let old =
                        linalg::Matrix::from_fn(size, span, |k, col| product.at(rows[k], col))?;
                    for (row, new) in rows.iter().zip(block.times(&old)?.values.chunks(span)) {
                        product.values[row * span..][..span].copy_from_slice(new);
                    }
                }
            }
            all.set(first, &product.transposed()?);
        }
        let (reach, gains) = (all.reach, self.gains.read(usage.cache)?.values);
        let mix = move |Patch { outputs, inputs, wanted, values }: &Patch| {
            let mut change = all.change(values, inputs.start, wanted.clone())?;
            for (row, gain) in outputs.iter().map(|output| gains[*output]).enumerate() {
                for (change, old) in change.row_mut(row).iter_mut().zip(values.row(row)) {
                    *change = gain * *change + (gain - 1.0) * old;
                }
            }
            Ok(change)
        };
        Ok(Term::Mixed { reach, mix: Box::new(mix) })
    }

    fn reference<'a>(&'a self, usage: Usage<'a>, weight: Blocks) -> Result<Reference<'a>> {
        let factors = self.blocks(usage, |skew| cayley_by_definition(&skew))?;
        let (gains, size) = (reference::read(&self.gains, usage)?, self.size);
        // Where each input goes: within a group, to the even runs of half a block, then to the odd.
        let order = |factor: usize| {
            let mut places = Vec::from_iter(0..self.inputs());
            for group in places.chunks_mut(size << factor).filter(|_| factor > 0) {
                group.sort_by_key(|place| place / (size / 2) % 2);
            }
            places
        };
        let orders = Vec::from_iter((0..self.factors).map(order));
        reference::by_output(usage, weight, move |output, old| {
            let (mut new, mut shuffled) = (old.to_vec(), old.to_vec());
            for (blocks, order) in factors.iter().zip(&orders) {
                order.iter().zip(&new).for_each(|(place, value)| shuffled[*place] = *value);
                for (place, value) in order.iter().zip(&mut new) {
                    let (block, row) = (place / size, place % size);
                    *value = dot(blocks[block].row(row), &shuffled[block * size..]);
                }
            }
            new.into_iter().map(|value| value * gains[output]).collect()
        })
    }

    /// A tool may round the rotation, its product with the weight, and the product with the gains.
    fn weight_roundings(&self) -> u8 {
        3
    }
}
