//! What an adapter does to a weight, in terms that are the same for every dialect.
//!
//! Updates are in the orientation of a linear layer, `[out, in]`, however the weight is stored.

use std::sync::Arc;

use super::matrix::{Dense, Matrix, Recent};
use crate::error::Result;
use crate::format::header::Stored;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Axis {
    Out,
    In,
}

/// The product `b . a`.
#[derive(Clone, Debug)]
pub struct Pair {
    /// `[out, rank]`
    pub b: Matrix,
    /// `[rank, in]`
    pub a: Matrix,
    /// `[rank, rank * taps]`. It turns `a` into `[rank, in * taps]`, for a convolution.
    pub core: Option<Matrix>,
    pub spread: Option<Spread>,
}

/// Where a pair's outputs lie among those of a larger, fused projection.
#[derive(Clone, Copy, Debug)]
pub struct Spread {
    pub first: usize,
    pub step: usize,
    pub total: usize,
}

impl Pair {
    pub fn new(b: Matrix, a: Matrix) -> Self {
        Self { b, a, core: None, spread: None }
    }

    pub fn rank(&self) -> usize {
        self.a.rows
    }

    pub fn shape(&self) -> [usize; 2] {
        let taps = self.core.as_ref().map_or(1, |core| core.cols / self.rank());
        [self.spread.map_or(self.b.rows, |spread| spread.total), self.a.cols * taps]
    }

    /// The factors of the product, or of its transpose.
    pub fn read(&self, transposed: bool, recent: &Recent) -> Result<(Dense, Dense)> {
        if transposed && self.core.is_none() && self.spread.is_none() {
            return Ok((self.a.t().read(recent)?, self.b.t().read(recent)?));
        }
        let (mut b, mut a) = (self.b.read(recent)?, self.a.read(recent)?);
        if let Some(core) = &self.core {
            let (core, across) = (core.read(recent)?, a.transposed()?);
            let (rank, taps) = (a.rows, core.cols / a.rows);
            a = Dense::zeros(rank, a.cols * taps)?;
            for k in 0..rank {
                let slice = Dense { rows: rank, cols: taps, values: core.row(k).into() };
                a.row_mut(k).copy_from_slice(&across.times(&slice)?.values);
            }
        }
        if let Some(Spread { first, step, total }) = self.spread {
            let mut spread = Dense::zeros(total, b.cols)?;
            for row in 0..b.rows {
                spread.row_mut(first + row * step).copy_from_slice(b.row(row));
            }
            b = spread;
        }
        Ok(if transposed { (a.transposed()?, b.transposed()?) } else { (b, a) })
    }
}

/// One side of a Kronecker product.
#[derive(Clone, Debug)]
pub enum Side {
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

    pub fn read(&self, transposed: bool, recent: &Recent) -> Result<Dense> {
        match self {
            Self::Whole(matrix) if transposed => matrix.t().read(recent),
            Self::Whole(matrix) => matrix.read(recent),
            Self::Factored(pair) => {
                pair.read(transposed, recent).and_then(|(left, right)| left.times(&right))
            }
        }
    }

    fn matrices(&self) -> Vec<&Matrix> {
        match self {
            Self::Whole(matrix) => vec![matrix],
            Self::Factored(pair) => vec![&pair.b, &pair.a],
        }
    }
}

/// With `W` the weight and `s` the target's scale. Vectors are matrices of one row.
#[derive(Clone, Debug)]
pub enum Update {
    /// `W + s b.a`
    LowRank(Pair),
    /// `W + s b.a`, with the vector at each index of `axis` rescaled to its magnitude.
    Dora { pair: Pair, magnitudes: Matrix, axis: Axis },
    /// `W + s` times the element-wise product of two pairs.
    Hadamard(Pair, Pair),
    /// `W + s` times the Kronecker product. Each entry of the first side is a run of this many taps.
    Kronecker(Side, Side, usize),
    /// `W` with each index of `axis` multiplied by its value.
    Gain { values: Matrix, axis: Axis },
    /// `W + s values`
    Add(Matrix),
    /// The values instead of `W`.
    Replace(Matrix),
    /// `W` with the listed rows replaced.
    Rows { indices: Arc<[usize]>, values: Matrix },
}

impl Update {
    /// `[out, in]`, as far as the update fixes them.
    pub fn shape(&self) -> [Option<usize>; 2] {
        match self {
            Self::LowRank(pair) | Self::Dora { pair, .. } | Self::Hadamard(pair, _) => {
                pair.shape().map(Some)
            }
            Self::Kronecker(outer, inner, _) => {
                [0, 1].map(|axis| Some(outer.shape()[axis].saturating_mul(inner.shape()[axis])))
            }
            Self::Gain { values, axis: Axis::Out } => [Some(values.cols), None],
            Self::Gain { values, axis: Axis::In } | Self::Rows { values, .. } => {
                [None, Some(values.cols)]
            }
            Self::Add(values) | Self::Replace(values) => [Some(values.rows), Some(values.cols)],
        }
    }

    pub fn rank(&self) -> Option<usize> {
        match self {
            Self::LowRank(pair)
            | Self::Dora { pair, .. }
            | Self::Hadamard(pair, _)
            | Self::Kronecker(Side::Factored(pair), ..)
            | Self::Kronecker(_, Side::Factored(pair), _) => Some(pair.rank()),
            _ => None,
        }
    }

    /// Whether a factor is all zeros, or the gains are all ones, as they are before training.
    pub fn is_untrained(&self) -> bool {
        let factors = match self {
            Self::LowRank(pair) | Self::Dora { pair, .. } => vec![&pair.b, &pair.a],
            Self::Hadamard(one, two) => vec![&two.a, &two.b, &one.a, &one.b],
            Self::Kronecker(outer, inner, _) => [outer.matrices(), inner.matrices()].concat(),
            Self::Add(values) => vec![values],
            Self::Gain { values, .. } => return values.is_all(1.0),
            Self::Replace(_) | Self::Rows { .. } => vec![],
        };
        factors.into_iter().any(Matrix::is_zero)
    }
}

/// How an update's `[out, in]` relates to the stored weight.
#[derive(Clone, Debug, PartialEq)]
pub enum Frame {
    /// A linear layer: as stored, or transposed if the base's layout says so.
    Linear,
    /// A lookup table, stored `[in, out]`.
    Embedding,
    /// As stored, whatever the layer.
    Stored,
    /// A convolution `[out, in, taps...]`, flattened. These are the axes after `out`.
    Convolution(Vec<usize>),
    /// A linear layer or a convolution; the factors do not say which.
    Flat,
}

#[derive(Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "nearly every value is of the large variant")]
pub enum Change {
    Update(Update, Frame),
    /// One pair for each expert.
    Experts(Experts),
    /// A whole tensor. A frozen one is a copy of the weight that training started from.
    Saved {
        tensor: Arc<Stored>,
        is_frozen: bool,
    },
}

/// The factors of a stack of experts.
#[derive(Clone, Debug)]
pub struct Experts {
    pub count: usize,
    /// `[count * rank, in]`
    pub a: Matrix,
    /// mlx-lm: `[count * out, rank]`. PEFT: `[out, rank * count]`, experts interleaved, and in some
    /// versions with `out` and `in` the other way round.
    pub b: Matrix,
    pub is_interleaved: bool,
}

impl Experts {
    pub fn rank(&self) -> usize {
        self.a.rows / self.count
    }

    pub fn pair(&self, expert: usize) -> Pair {
        let share = |matrix: &Matrix| {
            let rows = matrix.rows / self.count;
            matrix.row_range(expert * rows..(expert + 1) * rows)
        };
        let b = if self.is_interleaved {
            self.b.t().every_row(expert, self.count).t()
        } else {
            share(&self.b)
        };
        Pair::new(b, share(&self.a))
    }
}

/// One parameter of the model, and what the adapter does to it.
#[derive(Clone, Debug)]
pub struct Target {
    /// The module's path in the memory of the tool that trained the adapter.
    pub module: String,
    /// `weight`, `bias`, or the name of another parameter.
    pub parameter: String,
    pub change: Change,
    /// The adapter's own.
    pub scale: f64,
    pub presence: Presence,
}

/// What it means if the base lacks the parameter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    Required,
    /// There is nothing to change, as with IA3 on a layer that has no bias.
    Optional,
    /// The adapter adds it.
    Addable,
}

impl Target {
    pub fn weight(module: &str, change: Change, scale: f64) -> Self {
        Self {
            module: module.into(),
            parameter: "weight".into(),
            change,
            scale,
            presence: Presence::Required,
        }
    }

    pub fn path(&self) -> String {
        crate::names::join(&self.module, &self.parameter)
    }

    pub fn rank(&self) -> Option<usize> {
        match &self.change {
            Change::Update(update, _) => update.rank(),
            Change::Experts(experts) => Some(experts.rank()),
            Change::Saved { .. } => None,
        }
    }
}
