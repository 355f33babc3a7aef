//! Which values share a scale. The scales of a weight make a matrix, with one for each cell.

use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cells {
    /// Rectangles of `[rows, cols]`. Those at the far edges may be smaller.
    Tiles([u32; 2], Order),
    /// Runs of this many values of the flattened weight, which may cross rows.
    Runs(u32),
}

/// Whether a tensor lists the cell of each row or column, as GPTQ's `g_idx` does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    Natural,
    /// Unless `is_scattered`, the list is expected to give the natural order.
    ByRow {
        is_scattered: bool,
    },
    ByColumn,
}

impl Cells {
    pub fn tiles(rows: usize, cols: usize) -> Self {
        Self::Tiles([rows as u32, cols as u32], Order::Natural)
    }

    pub fn in_order(self, order: Order) -> Self {
        if let Self::Tiles(tile, _) = self { Self::Tiles(tile, order) } else { self }
    }

    pub fn order(self) -> Order {
        if let Self::Tiles(_, order) = self { order } else { Order::Natural }
    }

    /// How many values a whole cell has.
    pub fn size(self, [rows, cols]: [usize; 2]) -> usize {
        match self {
            Self::Tiles([height, width], _) => rows.min(height as usize) * cols.min(width as usize),
            Self::Runs(length) => length as usize,
        }
    }

    /// The shape of the matrix of cells.
    pub fn shape(self, [rows, cols]: [usize; 2]) -> [usize; 2] {
        match self {
            Self::Tiles([height, width], _) => {
                [rows.div_ceil(height as usize), cols.div_ceil(width as usize)]
            }
            Self::Runs(length) => [(rows * cols).div_ceil(length as usize), 1],
        }
    }

    /// The rows of that matrix in which some rows of values lie.
    pub fn rows_of(self, matrix: [usize; 2], rows: &Range<usize>) -> Range<usize> {
        let (per_row, length) = match self {
            Self::Tiles(_, Order::ByRow { is_scattered: true }) => return 0..self.shape(matrix)[0],
            Self::Tiles([height, _], _) => (1, height as usize),
            Self::Runs(length) => (matrix[1], length as usize),
        };
        rows.start * per_row / length..(rows.end * per_row).div_ceil(length)
    }
}
