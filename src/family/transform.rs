//! How a matrix that a model has in memory is stored in a checkpoint.
//!
//! A checkpoint may cut such a matrix into several tensors, fuse it with others, reorder its rows,
//! transpose it, or stack it with other experts' matrices. The tables of this folder say which, and
//! the planner does the same to an adapter's small factors.

/// What is done to a matrix on its way into one stored tensor, in the order of the fields. The
/// default is to store it as it is.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Transform {
    /// Only these rows of the matrix are in this tensor.
    pub take: Option<Rows>,
    /// They become these rows of a larger or reordered matrix.
    pub put: Option<Rows>,
    pub transposed: bool,
    pub expert: Option<Expert>,
}

/// One matrix of a stack.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Expert {
    pub index: usize,
    /// How many experts the adapter has, if it shows that.
    pub count: Option<usize>,
}

/// `count` of a matrix's `total` rows: `first`, `first + step` and so on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rows {
    pub first: usize,
    pub step: usize,
    pub count: usize,
    pub total: usize,
    /// Within each run of this many, the two halves alternate. Rows 0, 1, 2, 3 of a run of four
    /// are thus at 0, 2, 1, 3.
    pub interleaved: Option<usize>,
}

impl Rows {
    /// Consecutive rows.
    pub fn range(first: usize, count: usize, total: usize) -> Self {
        Self { first, step: 1, count, total, interleaved: None }
    }

    /// The first or the second half of the rows, or else the even or the odd ones.
    pub fn half(is_second: bool, alternates: bool, total: usize) -> Self {
        let (index, count) = (usize::from(is_second), total / 2);
        if alternates {
            Self { step: 2, ..Self::range(index, count, total) }
        } else {
            Self::range(index * count, count, total)
        }
    }

    pub fn are_consecutive(self) -> bool {
        self.step == 1 && self.interleaved.is_none()
    }

    /// Where one of the `count` rows is among the `total`.
    pub fn position(self, row: usize) -> usize {
        let row = self.interleaved.map_or(row, |run| {
            let (within, half) = (row % run, run / 2);
            row - within + 2 * (within % half) + within / half
        });
        self.first + row * self.step
    }
}
