//! One parameter of a model, and what an adapter does to it.

use std::borrow::Cow;
use std::sync::Arc;

use super::Update;
use super::factor::matrix::Matrix;
use super::factor::pair::Pair;
use crate::common::names;
use crate::io::header::Stored;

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
pub enum Change {
    Update(Arc<dyn Update>, Frame),
    /// One pair for each expert.
    Experts(Box<Experts>),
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
    /// `[count * rank, in]`, with each expert's rows together, or `[rank, in]` if it is shared.
    pub a: Matrix,
    /// Its shape depends on the packing.
    pub b: Matrix,
    pub packing: Packing,
}

/// How the factors of all experts are arranged in two tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packing {
    /// `b` is `[count * out, rank]`, with each expert's rows together.
    Stacked,
    /// `b` is stacked, and all experts use the same `a`.
    SharedA,
    /// All experts use the same `b`, of `[out, rank]`.
    SharedB,
    /// `b` is `[out, rank * count]`, and expert `e` has its column `j` at `j * count + e`.
    RankMajor,
    /// `b` is `[out, count * rank]`, and expert `e` has its column `j` at `e * rank + j`.
    GroupedByExpert,
}

impl Experts {
    pub fn rank(&self) -> usize {
        if self.packing == Packing::SharedA { self.a.rows } else { self.a.rows / self.count }
    }

    /// Whether each product may be `[in, out]`. That is so for the factors of PEFT's
    /// `target_parameters`, whose orientation depends on the version of PEFT.
    pub fn may_be_flipped(&self) -> bool {
        matches!(self.packing, Packing::RankMajor | Packing::GroupedByExpert)
    }

    pub fn pair(&self, expert: usize) -> Pair {
        let own =
            |length: usize| expert * (length / self.count)..(expert + 1) * (length / self.count);
        let own_rows = |matrix: &Matrix| matrix.row_range(own(matrix.rows));
        let b = match self.packing {
            Packing::Stacked | Packing::SharedA => own_rows(&self.b),
            Packing::SharedB => self.b.clone(),
            Packing::RankMajor => self.b.t().every_row(expert, self.count).t(),
            Packing::GroupedByExpert => self.b.column_group(own(self.b.cols)),
        };
        let a = if self.packing == Packing::SharedA { self.a.clone() } else { own_rows(&self.a) };
        Pair::new(b, a)
    }
}

/// One parameter of the model, and what the adapter does to it.
#[derive(Clone, Debug)]
pub struct Target {
    /// The module's path in the memory of the tool that trained the adapter.
    pub module: Arc<str>,
    /// `weight`, `bias`, or the name of another parameter.
    pub parameter: Cow<'static, str>,
    pub change: Change,
    /// The adapter's own scale, without the caller's.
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

    /// An update of a module's weight.
    pub fn updating(module: &str, update: impl Update + 'static, frame: Frame, scale: f64) -> Self {
        Self::weight(module, Change::Update(Arc::new(update), frame), scale)
    }

    pub fn path(&self) -> String {
        names::join(&self.module, &self.parameter)
    }

    pub fn rank(&self) -> Option<usize> {
        match &self.change {
            Change::Update(update, _) => update.rank(),
            Change::Experts(experts) => Some(experts.rank()),
            Change::Saved { .. } => None,
        }
    }
}
