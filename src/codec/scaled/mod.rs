//! The formats of the tools around transformers, in which a value is `(level - zero) * scale`.
//!
//! They differ in how codes are packed, which values share a scale, and how scales and zero points
//! are stored. A [`Scaled`] states those facts for one weight, and each file in `tools/` reads them
//! from one tool's config and tensors. All else here is shared.
//!
//! The values that share a scale are a *cell*. A cell may span rows, so grids are chosen for a whole
//! *band* of rows before any of its values is rounded.

mod cells;
mod fit;
mod grid;
mod levels;
mod packing;
mod reference;
mod scales;
pub mod tools;

use std::fmt;
use std::ops::Range;

use serde_json::Value;

use super::{Codec, Member, Quantization, Span, Storage};
use crate::common::dtype::DType;
use crate::common::error::{Result, ensure};
use crate::common::options;
use crate::common::part::Part;
use crate::io::header::Stored;
use crate::mlx::kernel::Format;
use cells::Cells;
pub use fit::Ranges;
pub use grid::Grid;
use levels::Levels;
use packing::Packing;

/// One weight. Rows and columns are those of the codes as they are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scaled {
    tool: &'static tools::Tool,
    /// How many matrices there are, if the weight is a stack of experts.
    stack: Option<u32>,
    /// Of one matrix.
    rows: u32,
    cols: u32,
    /// Whether the dense weight is the transpose of each matrix.
    is_transposed: bool,
    real: DType,
    levels: Levels,
    packing: Packing,
    cells: Cells,
    scales: Scales,
    zeros: Zeros,
    labels: Labels,
}

/// How scales are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Scales {
    Floats(DType),
    /// Floats that must stay powers of two, or the bytes of their exponents.
    PowersOfTwo(DType),
    /// Floats of F32 that are 127 times the scale.
    Largest,
    /// Bytes that are codes themselves. This many share a scale of their own.
    Nested(u32),
    /// None is stored, and all are 1.
    One,
}

/// How zero points are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Zeros {
    /// Every cell has the middle of the levels.
    None,
    /// A code for each cell, which is `less` below its zero point. If `is_symmetric`, all must stay
    /// the middle of the levels.
    Codes { packing: Packing, less: u8, is_symmetric: bool },
}

/// What a header says of the tensors, beyond what their values need.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Labels {
    codes: DType,
    /// Which of its tool's names the scales have, and how many axes.
    scales_name: u8,
    scales_rank: u8,
    /// The type and length of the tensor that states the shape.
    state: Option<(DType, u32)>,
}

/// What one of a weight's tensors holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Role {
    Codes,
    Scales,
    Zeros,
    /// The cell of each input.
    Order,
    /// The level of each code.
    Table,
    /// For nested scales, the level of each of their codes, and their own scales.
    ScaleTable,
    OuterScales,
    /// The shape, and for nested scales their offset.
    State,
}

/// Fills a buffer from an offset in one of a weight's [`Codec::parts`], given by its index.
pub type Read<'a> = &'a dyn Fn(usize, u64, &mut [u8]) -> Result<()>;
/// Takes the bytes for such a place.
pub type Write<'a> = &'a dyn Fn(usize, u64, &[u8]) -> Result<()>;

impl Scaled {
    /// The same weight, seen as its codes are stored, unless that is how it is seen already.
    pub fn untransposed(self) -> Option<Storage> {
        self.is_transposed.then(|| Self { is_transposed: false, ..self }.into())
    }

    /// The shape of the dense weight.
    pub fn shape(&self) -> Vec<usize> {
        let matrix =
            if self.is_transposed { [self.cols, self.rows] } else { [self.rows, self.cols] };
        self.stack.into_iter().chain(matrix).map(|length| length as usize).collect()
    }

    /// Whether it is one tensor of any number of axes, whose values are only worked on as a matrix.
    fn is_folded(&self) -> bool {
        self.tool.weight.is_empty() && self.scales == Scales::One
    }

    /// The length of its rows, if its tensor's last axis need not be that.
    pub fn folded_cols(&self) -> Option<usize> {
        self.is_folded().then_some(self.cols as usize)
    }

    /// For each value that [`Codec::decode`] gives, the distance to the next level.
    pub fn gaps(&self, parts: &[&Stored], values: Range<usize>) -> Result<Vec<f64>> {
        reference::read(self, parts, values, reference::gap)
    }

    /// The rows of all the matrices together, and their length.
    fn matrix(&self) -> [usize; 2] {
        [self.stack.unwrap_or(1) as usize * self.rows as usize, self.cols as usize]
    }

    /// Whether these rows of the dense weight can be decoded without the others.
    pub fn can_decode(&self, rows: &Range<usize>) -> bool {
        let (unit, height) = match self.is_transposed {
            true => (8, self.cols as usize),
            false => (self.row_unit(), self.rows as usize),
        };
        [rows.start, rows.end].iter().all(|row| (row % height).is_multiple_of(unit))
    }

    /// The stored rows that hold these rows of the dense weight, if they hold no others.
    pub fn stored_rows(&self, rows: &Range<usize>) -> Option<Range<usize>> {
        if !self.is_transposed {
            return self.can_decode(rows).then(|| rows.clone());
        }
        let mut windows = self.windows(rows.clone());
        let [stored, cols] = windows.next()?;
        (cols.len() == self.cols as usize && windows.next().is_none()).then_some(stored)
    }

    /// Whether the rows before this one share no scale, and no byte, with the others.
    pub fn may_end_band(&self, row: usize) -> bool {
        let [before, after] = [0..row, row..self.matrix()[0]].map(|rows| self.grid_rows(&rows));
        row.is_multiple_of(self.row_unit()) && before.end <= after.start
    }

    /// The fewest rows that fill whole bytes.
    fn row_unit(&self) -> usize {
        self.packing.row_unit(self.cols as usize)
    }

    /// The rows of cells that some rows of values lie in, and any that share their bytes.
    fn grid_rows(&self, rows: &Range<usize>) -> Range<usize> {
        let [count, width] = self.cells.shape(self.matrix());
        let unit = match (self.scales, self.zeros) {
            (Scales::Nested(size), _) => size as usize,
            (_, Zeros::Codes { packing, .. }) => packing.row_unit(width),
            (_, Zeros::None) => 1,
        };
        let Range { start, end } = self.cells.rows_of(self.matrix(), rows);
        start / unit * unit..end.next_multiple_of(unit).min(count)
    }

    fn roles(&self) -> Vec<Role> {
        (self.tool.parts)(self).into_iter().map(|(role, ..)| role).collect()
    }

    fn part(&self, role: Role) -> usize {
        self.roles()
            .iter()
            .position(|own| *own == role)
            .expect("a tool lists each part that it uses")
    }

    /// Reads some bytes of the part with this role.
    fn read(&self, read: Read, role: Role, bytes: Range<usize>) -> Result<Vec<u8>> {
        let mut buffer = vec![0; bytes.len()];
        read(self.part(role), bytes.start as u64, &mut buffer).map(|()| buffer)
    }

    /// The parts that an update leaves as they are, by index.
    pub fn fixed_parts(&self) -> Vec<usize> {
        let written = self.spans(self.matrix(), 0..self.matrix()[0]);
        (0..self.roles().len()).filter(|part| written.iter().all(|it| it.part != *part)).collect()
    }

    /// Some columns of some rows, one code to a byte. The codes come first among the parts.
    pub fn read_codes(
        &self,
        read: Read,
        rows: Range<usize>,
        cols: Range<usize>,
    ) -> Result<Vec<u8>> {
        self.packing.read(|offset, into| read(0, offset, into), self.cols as usize, rows, cols)
    }

    pub fn write_codes(&self, write: Write, rows: Range<usize>, codes: &[u8]) -> Result<()> {
        let cols = self.cols as usize;
        write(0, self.packing.bytes(cols, &rows).start as u64, &self.packing.pack(cols, codes))
    }

    /// The matrix and the stored columns of each piece of some rows of a transposed weight.
    fn windows(&self, rows: Range<usize>) -> impl Iterator<Item = [Range<usize>; 2]> {
        let (height, width) = (self.rows as usize, self.cols as usize);
        (rows.start / width..rows.end.div_ceil(width)).map(move |at| {
            let cols = rows.start.max(at * width) - at * width..width.min(rows.end - at * width);
            [at * height..(at + 1) * height, cols]
        })
    }
}

impl From<Scaled> for Storage {
    fn from(scaled: Scaled) -> Self {
        Self(Member::Scaled(scaled))
    }
}

impl Codec for Scaled {
    fn real(&self) -> DType {
        self.real
    }

    fn quantization(&self) -> Option<Quantization> {
        let mode = self.levels.name().unwrap_or(self.tool.name);
        let group_size = self.cells.size(self.matrix());
        Some(Quantization { mode, bits: self.levels.bits(), group_size })
    }

    fn check(&self, _cols: usize) -> Result<()> {
        Ok(())
    }

    fn parts(&self, key: &str, shape: &[usize]) -> Vec<Part> {
        if self.is_folded() {
            return vec![Part { name: key.into(), dtype: self.labels.codes, shape: shape.into() }];
        }
        let stem = key.strip_suffix(self.tool.weight).unwrap_or(key);
        let part =
            |(_, ending, dtype, shape)| Part { name: format!("{stem}{ending}"), dtype, shape };
        (self.tool.parts)(self).into_iter().map(part).collect()
    }

    fn bytes(&self, shape: &[usize]) -> u64 {
        let whole: u64 = self.parts("", &self.matrix()).iter().map(Part::bytes).sum();
        let [rows, cols] = self.matrix().map(|length| length as u128);
        let values: u128 = shape.iter().map(|length| *length as u128).product();
        (u128::from(whole) * values / (rows * cols)) as u64
    }

    fn may_end_block(&self, _matrix: [usize; 2], row: usize) -> bool {
        // A transposed block takes a read for each stored row, so it had better be tall.
        match self.is_transposed {
            true => (row % self.cols as usize).is_multiple_of(256),
            false => row.is_multiple_of(self.row_unit()),
        }
    }

    /// Those that an update changes. The rows are stored ones, and make a band.
    fn spans(&self, _matrix: [usize; 2], rows: Range<usize>) -> Vec<Span> {
        let codes = (Role::Codes, self.packing.bytes(self.cols as usize, &rows));
        let span = |(role, bytes): (Role, Range<usize>)| Span {
            part: self.part(role),
            offset: bytes.start as u64,
            len: bytes.len(),
        };
        [codes].into_iter().chain(grid::places(self, &self.grid_rows(&rows))).map(span).collect()
    }

    /// A block is decoded before the kernels add anything to it.
    fn kernel_format(&self) -> Format {
        Format::Dense(DType::F32)
    }

    fn updated(&self, bits: Option<usize>) -> Result<Storage> {
        let bits = bits.unwrap_or(self.levels.bits());
        ensure!(
            bits == self.levels.bits(),
            Unsupported,
            "it is stored as {self}, which cannot be changed to {bits} bits; drop {}, or pass {} in its place",
            options::bits(),
            options::dequantize()
        );
        Ok((*self).into())
    }

    fn anchor_group(&self) -> Option<usize> {
        None
    }

    fn record(&self, _key: &str, _description: &mut Value) -> bool {
        false
    }

    fn decode(&self, parts: &[&Stored], values: Range<usize>) -> Result<Vec<f64>> {
        reference::read(self, parts, values, reference::value)
    }

    /// A row does not show its cells' scales, so [`Scaled::gaps`] gives the allowance.
    fn allow_for_grid(&self, _row: &[f64], _epsilon: f64, _bounds: &mut [f64], _steps: &mut [f64]) {
    }

    fn scaled(&self) -> Option<&Scaled> {
        Some(self)
    }
}

impl fmt::Display for Scaled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.levels.name() {
            Some(name) => f.write_str(name),
            None => write!(f, "{}-bit {}", self.levels.bits(), self.tool.name),
        }
    }
}
