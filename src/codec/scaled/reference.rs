//! Decodes in f64, one value at a time, for `verify`. It shares only the description of the weight
//! with the code that fuses.

use std::ops::Range;

use super::cells::{Cells, Order};
use super::levels::Levels;
use super::packing::Packing;
use super::{Role, Scaled, Scales, Zeros};
use crate::codec::dense::read_floats;
use crate::codec::mlx::small_float::{e2m1, e4m3, e8m0};
use crate::common::dtype::DType;
use crate::common::error::{Result, error};
use crate::io::header::Stored;

/// A code's level, and the wider of the gaps on its two sides.
#[derive(Clone, Copy)]
pub struct Level {
    level: f64,
    gap: f64,
}

pub fn value(code: Level, zero: f64, scale: f64) -> f64 {
    (code.level - zero) * scale
}

pub fn gap(code: Level, _zero: f64, scale: f64) -> f64 {
    code.gap * scale.abs()
}

/// Applies `each` to a range of the flattened dense weight that covers whole rows.
pub fn read(
    weight: &Scaled,
    parts: &[&Stored],
    values: Range<usize>,
    each: impl Fn(Level, f64, f64) -> f64,
) -> Result<Vec<f64>> {
    let part = |role| parts[weight.part(role)];
    let (levels, matrix) = (levels(weight, part)?, weight.matrix());
    let width = if weight.is_transposed { weight.rows } else { weight.cols } as usize;
    let rows = values.start / width..values.end / width;
    let windows: Vec<_> =
        if weight.is_transposed { weight.windows(rows).collect() } else { vec![[rows, 0..width]] };
    let order = match weight.cells.order() {
        Order::Natural => Vec::new(),
        _ => part(Role::Order).read_range(0..part(Role::Order).count() * 4)?,
    };
    let listed = |at: usize| u32::from_le_bytes(order.as_chunks().0[at]) as usize;
    let across = weight.cells.shape(matrix)[1];
    let cell_of = |row: usize, col: usize| match weight.cells {
        Cells::Runs(length) => (row * matrix[1] + col) / length as usize,
        Cells::Tiles([height, width], order) => {
            let down =
                if let Order::ByRow { .. } = order { listed(row) } else { row / height as usize };
            down * across
                + if order == Order::ByColumn { listed(col) } else { col / width as usize }
        }
    };

    let mut decoded = Vec::with_capacity(values.len());
    for [rows, cols] in windows {
        let codes =
            codes(weight.packing, part(Role::Codes), matrix[1], rows.clone(), cols.clone())?;
        let cell_rows = weight.grid_rows(&rows);
        let first = cell_rows.start * across;
        let scales = scales(weight, part, first..cell_rows.end * across)?;
        let zeros: Vec<_> = match weight.zeros {
            Zeros::None => vec![f64::from(weight.levels.middle()); scales.len()],
            Zeros::Codes { packing, less, .. } => {
                let codes = self::codes(packing, part(Role::Zeros), across, cell_rows, 0..across)?;
                codes.into_iter().map(|code| f64::from(code) + f64::from(less)).collect()
            }
        };
        let at = |row: usize, col: usize| {
            let code = codes[(row - rows.start) * cols.len() + col - cols.start];
            let cell = cell_of(row, col).wrapping_sub(first);
            let grid = zeros.get(cell).zip(scales.get(cell));
            grid.map_or(f64::NAN, |(zero, scale)| each(levels[usize::from(code)], *zero, *scale))
        };
        if weight.is_transposed {
            cols.clone().for_each(|col| decoded.extend(rows.clone().map(|row| at(row, col))));
        } else {
            rows.clone().for_each(|row| decoded.extend(cols.clone().map(|col| at(row, col))));
        }
    }
    Ok(decoded)
}

fn levels<'a>(weight: &Scaled, part: impl Fn(Role) -> &'a Stored) -> Result<Vec<Level>> {
    let all = 0..=u8::MAX >> (8 - weight.levels.bits());
    let levels: Vec<_> = match weight.levels {
        Levels::Integers { .. } => all.map(f64::from).collect(),
        Levels::E4M3 => {
            all.map(|code| if code & 127 == 127 { f64::NAN } else { e4m3(code) }).collect()
        }
        Levels::E2M1 => all.map(e2m1).collect(),
        Levels::Nf4 | Levels::Fp4 => read_floats(part(Role::Table), 0..16)?,
    };
    let mut sorted: Vec<_> = levels.iter().copied().filter(|level| !level.is_nan()).collect();
    sorted.sort_by(f64::total_cmp);
    sorted.dedup();
    let with_gap = |level: f64| {
        let at = sorted.partition_point(|other| *other < level);
        let around = &sorted[at.saturating_sub(1)..sorted.len().min(at + 2)];
        Level { level, gap: around.windows(2).map(|pair| pair[1] - pair[0]).fold(0.0, f64::max) }
    };
    Ok(levels.into_iter().map(with_gap).collect())
}

fn scales<'a>(
    weight: &Scaled,
    part: impl Fn(Role) -> &'a Stored,
    cells: Range<usize>,
) -> Result<Vec<f64>> {
    let stored = part(if weight.scales == Scales::One { Role::Codes } else { Role::Scales });
    Ok(match weight.scales {
        Scales::PowersOfTwo(DType::U8 | DType::F8E8M0) => {
            stored.read_range(cells)?.into_iter().map(e8m0).collect()
        }
        Scales::Floats(_) | Scales::PowersOfTwo(_) => read_floats(stored, cells)?,
        Scales::One => vec![1.0; cells.len()],
        Scales::Largest => read_floats(stored, cells)?.iter().map(|size| size / 127.0).collect(),
        Scales::Nested(size) => {
            let (size, state) = (size as usize, part(Role::State));
            let fields =
                serde_json::from_slice::<serde_json::Value>(&state.read_range(0..state.count())?);
            let offset = fields.ok().and_then(|fields| fields.get("nested_offset")?.as_f64());
            let offset =
                offset.ok_or_else(|| error!(InvalidCheckpoint, "{} is damaged", state.name))?;
            let table = read_floats(part(Role::ScaleTable), 0..256)?;
            let outer =
                read_floats(part(Role::OuterScales), cells.start / size..cells.end.div_ceil(size))?;
            let scale =
                |(at, code): (usize, u8)| table[usize::from(code)] * outer[at / size] + offset;
            stored.read_range(cells)?.into_iter().enumerate().map(scale).collect()
        }
    })
}

/// A window of a packed matrix that is `width` wide.
fn codes(
    packing: Packing,
    stored: &Stored,
    width: usize,
    rows: Range<usize>,
    cols: Range<usize>,
) -> Result<Vec<u8>> {
    let mut codes = Vec::with_capacity(rows.len() * cols.len());
    for row in rows {
        // The place of a code's lowest bit, given which bit of the code it is.
        let place = |col: usize, bit: usize| match packing {
            Packing::Bytes | Packing::SignedBytes => (row * width + col) * 8 + bit,
            Packing::AlongRows(bits) => {
                let bits = usize::from(bits);
                row * (width * bits).next_multiple_of(32) + col * bits + bit
            }
            Packing::DownColumns(bits) => {
                let down = row * usize::from(bits) + bit;
                (down / 32 * width + col) * 32 + down % 32
            }
            Packing::HighNibbleFirst => ((row * width + col) ^ 1) * 4 + bit,
            Packing::EvenNibblesFirst => {
                (row * width + col / 8 * 8 + col % 2 * 4 + col % 8 / 2) * 4 + bit
            }
        };
        let bits = match packing {
            Packing::Bytes | Packing::SignedBytes => 8,
            Packing::AlongRows(bits) | Packing::DownColumns(bits) => usize::from(bits),
            Packing::HighNibbleFirst | Packing::EvenNibblesFirst => 4,
        };
        // Codes may lie out of order within a word, so whole words are read.
        let start = place(cols.start, 0) / 32 * 4;
        let end = (place(cols.end - 1, bits - 1) / 32 * 4 + 4).min(stored.part().bytes() as usize);
        let bytes = stored.read_range(start..end)?;
        let field = |place: usize| bytes[place / 8 - start] >> (place % 8);
        for col in cols.clone() {
            let code = match bits.is_power_of_two() {
                true => field(place(col, 0)) & u8::MAX >> (8 - bits),
                false => (0..bits).map(|bit| (field(place(col, bit)) & 1) << bit).sum(),
            };
            codes.push(if packing == Packing::SignedBytes { code.wrapping_add(128) } else { code });
        }
    }
    Ok(codes)
}
