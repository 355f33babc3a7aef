//! LoKr: `W + s kron(W₁, W₂)`, where either side may itself be a product of two factors.

use super::loha::{LYCORIS_TRAINING_FIELDS, lycoris_pair};
use super::{Kind, Method};
use crate::common::error::Result;
use crate::update::factor::dense::{Dense, add_scaled};
use crate::update::factor::matrix::Matrix;
use crate::update::factor::pair::Pair;
use crate::update::module::{Module, expect_shape};
use crate::update::reference::{self, Blocks, Reference};
use crate::update::target::{Frame, Target};
use crate::update::term::Term;
use crate::update::{Update, Usage};

pub const KIND: Kind = Kind {
    method: Method::LoKr,
    peft_type: ("LOKR", None),
    tensors: &["lokr_w1", "lokr_w1_a", "lokr_w1_b", "lokr_w2", "lokr_w2_a", "lokr_w2_b", "lokr_t2"],
    alpha_field: Some("alpha"),
    is_add_on: false,
    reader: |fields, _| {
        fields.ignore(&LYCORIS_TRAINING_FIELDS);
        fields.ignore(&["rank_dropout_scale", "decompose_both", "decompose_factor"]);
        Box::new(read)
    },
};

fn read(module: &mut Module) -> Result<Vec<Target>> {
    let taps = module.get("lokr_w2").filter(|w2| w2.shape.len() == 3).map(|w2| w2.shape[2]);
    let mut side = |whole: &str, roles, core| match module.take_optional(whole) {
        Some(tensor) => expect_shape(&tensor, tensor.shape.len() >= 2, "a matrix")
            .map(|()| Side::Whole(Matrix::of(&tensor))),
        None => lycoris_pair(module, roles, core).map(Side::Factored),
    };
    let first = side("lokr_w1", ["lokr_w1_a", "lokr_w1_b"], "")?;
    let second = side("lokr_w2", ["lokr_w2_a", "lokr_w2_b"], "lokr_t2")?;
    // For a whole one-dimensional kernel, PEFT lines `w1` up with the last two axes of `w2`. It
    // trains with the product that this gives, in which the two sides have changed places.
    let update = match taps {
        Some(taps) => LoKr { outer: second, inner: first, taps },
        None => LoKr { outer: first, inner: second, taps: 1 },
    };
    Ok(vec![module.scaled(update, Frame::Flat)?])
}

#[derive(Debug)]
struct LoKr {
    outer: Side,
    inner: Side,
    /// Each entry of the outer side is a run of this many values.
    taps: usize,
}

#[derive(Debug)]
enum Side {
    Whole(Matrix),
    Factored(Pair),
}

impl Side {
    fn shape(&self) -> [usize; 2] {
        match self {
            Self::Whole(matrix) => [matrix.rows, matrix.cols],
            Self::Factored(pair) => pair.shape(),
        }
    }

    fn rank(&self) -> Option<usize> {
        if let Self::Factored(pair) = self { Some(pair.rank()) } else { None }
    }

    fn is_zero(&self) -> bool {
        match self {
            Self::Whole(matrix) => matrix.is_zero(),
            Self::Factored(pair) => pair.is_zero(),
        }
    }

    fn read(&self, Usage { transposed, cache, .. }: Usage) -> Result<Dense> {
        match self {
            Self::Whole(matrix) => matrix.oriented(transposed).read(cache),
            Self::Factored(pair) => pair.read(transposed, cache).and_then(|(b, a)| b.times(&a)),
        }
    }

    /// Its rows, in f64.
    fn reference(&self, usage: Usage) -> Result<Vec<Vec<f64>>> {
        let rows = self.shape()[usize::from(usage.transposed)];
        let values = match self {
            Self::Whole(matrix) => reference::read(&matrix.oriented(usage.transposed), usage)?,
            Self::Factored(pair) => reference::Product::new(pair, 1.0, usage)?.rows(0..rows)?,
        };
        Ok(values.chunks(values.len() / rows).map(Vec::from).collect())
    }
}

impl Update for LoKr {
    fn name(&self) -> &'static str {
        "LoKr"
    }

    fn shape(&self) -> [Option<usize>; 2] {
        [0, 1].map(|axis| Some(self.outer.shape()[axis].saturating_mul(self.inner.shape()[axis])))
    }

    fn rank(&self) -> Option<usize> {
        self.outer.rank().or(self.inner.rank())
    }

    fn tensor(&self) -> &Matrix {
        let (Side::Whole(tensor) | Side::Factored(Pair { a: tensor, .. })) = &self.outer;
        tensor
    }

    fn is_untrained(&self) -> Option<bool> {
        Some(self.outer.is_zero() || self.inner.is_zero())
    }

    fn term(&self, usage: Usage) -> Result<Term> {
        let (outer, inner) = (self.outer.read(usage)?, self.inner.read(usage)?);
        let (taps, scale) = (self.taps, (usage.scale * usage.strength) as f32);
        Ok(Term::per_block(move |block| {
            for (at, row) in block.rows.clone().enumerate() {
                let (outer, inner) = (outer.row(row / inner.rows), inner.row(row % inner.rows));
                let sums = block.sums.extra()?.row_mut(at);
                for (sums, entry) in sums.chunks_mut(inner.len() * taps).zip(outer.chunks(taps)) {
                    if let [factor] = entry {
                        add_scaled(sums, scale * factor, inner);
                        continue;
                    }
                    for (sums, factor) in sums.chunks_mut(taps).zip(inner) {
                        add_scaled(sums, scale * factor, entry);
                    }
                }
            }
            Ok(())
        }))
    }

    fn reference<'a>(&'a self, usage: Usage<'a>, _: Blocks) -> Result<Reference<'a>> {
        let (outer, inner) = (self.outer.reference(usage)?, self.inner.reference(usage)?);
        let value = move |row: usize, col: usize| {
            let (outer, inner) = (&outer[row / inner.len()], &inner[row % inner.len()]);
            let (channel, tap) = (col / self.taps, col % self.taps);
            usage.scale
                * outer[channel / inner.len() * self.taps + tap]
                * inner[channel % inner.len()]
        };
        Ok(Box::new(move |rows, _| {
            let places = rows.flat_map(|row| (0..usage.cols).map(move |col| (row, col)));
            Ok(places.map(|(row, col)| value(row, col)).collect())
        }))
    }

    fn fits_transposed(&self, _: usize) -> bool {
        self.taps == 1
    }
}
