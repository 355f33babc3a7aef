//! The scales and zero points of a band of rows.

use std::ops::Range;

use super::cells::{Cells, Order};
use super::scales::{self, Stored};
use super::{Read, Role, Scaled, Scales, Write, Zeros};
use crate::common::dtype::DType;
use crate::common::error::{Result, ensure};
use crate::mlx::cells;
use crate::mlx::kernel::InstructionSet;

#[derive(Clone)]
pub struct Grid<'a> {
    pub(super) weight: &'a Scaled,
    /// Of the matrix of cells.
    rows: Range<usize>,
    pub(super) scales: Stored,
    /// Empty if the weight stores none.
    pub(super) zeros: Vec<f32>,
    pub(super) table: [f32; 16],
    /// The cell of each row or column of the weight, if it lists them.
    order: Vec<u32>,
}

/// The bytes that an update may change for some rows of cells.
pub(super) fn places(weight: &Scaled, rows: &Range<usize>) -> Vec<(Role, Range<usize>)> {
    if weight.scales == Scales::One {
        return Vec::new();
    }
    let width = weight.cells.shape(weight.matrix())[1];
    let row_bytes = width * weight.scales.dtype().bits() / 8;
    let mut places = vec![(Role::Scales, rows.start * row_bytes..rows.end * row_bytes)];
    if let Scales::Nested(size) = weight.scales {
        let [start, end] = [rows.start, rows.end].map(|row| row.div_ceil(size as usize) * 4);
        places.push((Role::OuterScales, start..end));
    }
    if let Zeros::Codes { packing, is_symmetric: false, .. } = weight.zeros {
        places.push((Role::Zeros, packing.bytes(width, rows)));
    }
    places
}

impl<'a> Grid<'a> {
    /// A grid with no scales yet, for rows of a weight that has no zero points and was dense.
    pub fn blank(weight: &'a Scaled, rows: &Range<usize>) -> Self {
        let rows = weight.grid_rows(rows);
        let cells = rows.len() * weight.cells.shape(weight.matrix())[1];
        let scales = Stored::blank(weight.scales, cells);
        Self { weight, rows, scales, zeros: Vec::new(), table: [0.0; 16], order: Vec::new() }
    }

    /// Reads the grid that some stored rows lie on.
    pub fn read(weight: &'a Scaled, read: Read, rows: &Range<usize>) -> Result<Self> {
        let (cell_rows, width) = (weight.grid_rows(rows), weight.cells.shape(weight.matrix())[1]);
        let mut table = [0.0; 16];
        if weight.roles().contains(&Role::Table) {
            table.copy_from_slice(&scales::floats(
                DType::F32,
                &weight.read(read, Role::Table, 0..64)?,
            )?);
            let [lowest, .., highest] = weight.levels.ends(&table);
            ensure!(
                (lowest, highest) == (-1.0, 1.0),
                InvalidCheckpoint,
                "its quant_map does not run from -1 to 1; fetch the model again"
            );
        }
        Ok(Self {
            weight,
            scales: Stored::read(weight, read, cell_rows.start * width..cell_rows.end * width)?,
            zeros: read_zeros(weight, read, cell_rows.clone())?,
            table,
            order: read_order(weight, read, rows)?,
            rows: cell_rows,
        })
    }

    pub fn write(&self, write: Write) -> Result<()> {
        ensure!(
            self.weight.scales != Scales::One
                || self.scales.values.iter().all(|scale| *scale == 1.0),
            NotFinite,
            "a result overflows FP8, which has no scale in this model and ends at 448; check the adapter's scale"
        );
        let width = self.weight.cells.shape(self.weight.matrix())[1];
        for (role, place) in places(self.weight, &self.rows) {
            let bytes = match (role, &self.scales.nested, self.weight.zeros) {
                (Role::OuterScales, Some(nested), _) => bytemuck::cast_slice(&nested.outer),
                (Role::Zeros, _, Zeros::Codes { packing, less, .. }) => {
                    let codes: Vec<_> = self.zeros.iter().map(|zero| *zero as u8 - less).collect();
                    &packing.pack(width, &codes)[..]
                }
                _ => &self.scales.bytes,
            };
            write(self.weight.part(role), place.start as u64, bytes)?;
        }
        Ok(())
    }

    /// Calls `kernel` with the cells of a window of the band.
    pub fn with_cells<T>(
        &self,
        set: InstructionSet,
        [rows, cols]: [Range<usize>; 2],
        kernel: impl FnOnce(&cells::Cells) -> Result<T>,
    ) -> Result<T> {
        let Scaled { cells, levels, .. } = *self.weight;
        let (matrix, first) = (self.weight.matrix(), self.rows.start);
        let width = match cells {
            Cells::Tiles(_, Order::ByColumn) => 1,
            Cells::Tiles([_, width], _) | Cells::Runs(width) => width as usize,
        };
        let stride = cells.shape(matrix)[1] * width;
        let start_of = |row: usize| match cells {
            Cells::Tiles(_, Order::ByRow { .. }) => {
                (self.order[row] as usize - first) * stride + cols.start
            }
            Cells::Tiles([height, _], Order::ByColumn) => (row / height as usize - first) * stride,
            Cells::Tiles([height, _], Order::Natural) => {
                (row / height as usize - first) * stride + cols.start
            }
            Cells::Runs(_) => row * matrix[1] - first * stride + cols.start,
        };
        let row_starts: Vec<_> = rows.map(|row| start_of(row) as u64).collect();
        let [lowest, .., highest] = levels.ends(&self.table);
        kernel(&cells::Cells {
            cols: cols.len(),
            row_starts: &row_starts,
            places: if cells.order() == Order::ByColumn { &self.order[cols] } else { &[] },
            width,
            scales: &self.scales.values,
            zeros: &self.zeros,
            zero: levels.middle(),
            levels: levels.kernel_set(),
            lowest,
            highest,
            table: self.table,
            set,
        })
    }

    /// Decodes rows of the dense weight.
    pub fn decode(
        weight: &Scaled,
        read: Read,
        set: InstructionSet,
        rows: Range<usize>,
        mut values: &mut [f32],
    ) -> Result<()> {
        if !weight.is_transposed {
            let window = [rows.clone(), 0..weight.cols as usize];
            return Grid::read(weight, read, &rows)?
                .decode_window(read, set, window, values)
                .map(drop);
        }
        for [rows, cols] in weight.windows(rows) {
            let (grid, piece) = (Grid::read(weight, read, &rows)?, rows.len() * cols.len());
            let (out, mut strip);
            (out, values) = std::mem::take(&mut values).split_at_mut(piece);
            // Every packing can start at a multiple of 32 rows, and so many fit in the cache.
            for first in rows.clone().step_by(32) {
                let some = first..rows.end.min(first + 32);
                strip = vec![0.0; some.len() * cols.len()];
                grid.decode_window(read, set, [some, cols.clone()], &mut strip)?;
                for (col, line) in out.chunks_mut(rows.len()).enumerate() {
                    let column = strip[col..].iter().step_by(cols.len());
                    line[first - rows.start..]
                        .iter_mut()
                        .zip(column)
                        .for_each(|(to, from)| *to = *from);
                }
            }
        }
        Ok(())
    }

    /// Decodes a window of the band as it is stored, and returns its codes.
    pub fn decode_window(
        &self,
        read: Read,
        set: InstructionSet,
        [rows, cols]: [Range<usize>; 2],
        values: &mut [f32],
    ) -> Result<Vec<u8>> {
        let codes = self.weight.read_codes(read, rows.clone(), cols.clone())?;
        self.with_cells(set, [rows, cols], |cells| cells.decode(&codes, values))?;
        Ok(codes)
    }
}

fn read_zeros(weight: &Scaled, read: Read, rows: Range<usize>) -> Result<Vec<f32>> {
    let Zeros::Codes { packing, less, is_symmetric } = weight.zeros else { return Ok(Vec::new()) };
    let (width, part) = (weight.cells.shape(weight.matrix())[1], weight.part(Role::Zeros));
    let codes = packing.read(|offset, into| read(part, offset, into), width, rows, 0..width)?;
    let zeros: Vec<_> = codes.iter().map(|code| f32::from(*code) + f32::from(less)).collect();
    let (middle, highest) = (weight.levels.middle(), weight.levels.ends(&[0.0; 16])[3]);
    ensure!(
        !is_symmetric || zeros.iter().fold(true, |all, zero| all & (*zero == middle)),
        InvalidCheckpoint,
        "it counts as symmetric, but not all of its zero points are {middle}; in config.json, set sym to false or correct checkpoint_format"
    );
    ensure!(
        zeros.iter().fold(true, |all, zero| all & (*zero <= highest)),
        Unsupported,
        "one of its zero points has all bits set, which GPTQ's decoders read in two ways; use a model in the gptq_v2 format, or the unquantized one"
    );
    Ok(if is_symmetric { Vec::new() } else { zeros })
}

fn read_order(weight: &Scaled, read: Read, rows: &Range<usize>) -> Result<Vec<u32>> {
    let (matrix, order) = (weight.matrix(), weight.cells.order());
    let axis = match order {
        Order::Natural => return Ok(Vec::new()),
        Order::ByRow { .. } => 0,
        Order::ByColumn => 1,
    };
    let bytes = weight.read(read, Role::Order, 0..matrix[axis] * 4)?;
    let list: Vec<_> = bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect();
    let count = weight.cells.shape(matrix)[axis];
    ensure!(
        list.iter().all(|cell| (*cell as usize) < count),
        InvalidCheckpoint,
        "its g_idx names a group that it does not have; fetch the model again"
    );
    let is_natural =
        |row| weight.cells.rows_of(matrix, &(row..row + 1)).start == list[row] as usize;
    ensure!(
        order != Order::ByRow { is_scattered: false } || rows.clone().all(is_natural),
        InvalidCheckpoint,
        "its g_idx reorders the inputs, but config.json says that none is reordered; set desc_act to true there"
    );
    Ok(list)
}
