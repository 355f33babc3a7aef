//! The scales of some cells, as they are stored and as floats.

use std::ops::Range;

use half::{bf16, f16};

use super::{Read, Role, Scaled, Scales};
use crate::common::dtype::DType;
use crate::common::error::{Result, error};

/// A cell's request for a new scale.
#[derive(Clone, Copy)]
pub struct Wish {
    /// The least size that covers all of its values.
    pub covering: f32,
    /// The least size that they are still within reach of.
    pub least: f32,
}

#[derive(Clone)]
pub struct Stored {
    format: Scales,
    pub values: Vec<f32>,
    pub bytes: Vec<u8>,
    pub nested: Option<Nested>,
}

/// bitsandbytes' double quantization: a scale is `table[code] * outer + offset`. The offset is part
/// of a JSON text whose length would change with it, so it stays.
#[derive(Clone)]
pub struct Nested {
    /// How many scales share an outer one.
    size: usize,
    table: Vec<f32>,
    pub outer: Vec<f32>,
    offset: f32,
}

impl Scales {
    pub(super) fn dtype(self) -> DType {
        match self {
            Self::Floats(dtype) | Self::PowersOfTwo(dtype) => dtype,
            Self::Largest | Self::One => DType::F32,
            Self::Nested(_) => DType::U8,
        }
    }
}

pub fn floats(dtype: DType, bytes: &[u8]) -> Result<Vec<f32>> {
    if !dtype.is_real() {
        let power = |exponent: &u8| match exponent {
            0 => f32::MIN_POSITIVE / 2.0,
            _ => f32::from_bits(u32::from(*exponent) << 23),
        };
        return Ok(bytes.iter().map(power).collect());
    }
    dtype.read_f32(bytes.len() * 8 / dtype.bits(), |into| {
        into.copy_from_slice(bytes);
        Ok(())
    })
}

/// The offset of a weight's nested scales.
pub fn offset(weight: &Scaled, read: Read) -> Result<f32> {
    let len = weight.labels.state.map_or(0, |(_, len)| len as usize);
    let state =
        serde_json::from_slice::<serde_json::Value>(&weight.read(read, Role::State, 0..len)?);
    let offset = state.ok().and_then(|state| state.get("nested_offset")?.as_f64());
    offset.map(|offset| offset as f32).ok_or_else(|| {
        error!(InvalidCheckpoint, "its quant_state gives no nested_offset; fetch the model again")
    })
}

impl Stored {
    /// Scales that no value but zero fits. A cell of zeros stores 1, which loaders can divide by.
    pub fn blank(format: Scales, cells: usize) -> Self {
        let bytes = vec![0; cells * format.dtype().bits() / 8];
        let mut blank = Self { format, values: vec![0.0; cells], bytes, nested: None };
        (0..cells).for_each(|cell| blank.set(cell, 1.0));
        blank.values.fill(0.0);
        blank
    }

    pub fn read(weight: &Scaled, read: Read, cells: Range<usize>) -> Result<Self> {
        let (format, size) = (weight.scales, weight.scales.dtype().bits() / 8);
        if format == Scales::One {
            return Ok(Self { values: vec![1.0; cells.len()], ..Self::blank(format, cells.len()) });
        }
        let bytes = weight.read(read, Role::Scales, cells.start * size..cells.end * size)?;
        let Scales::Nested(size) = format else {
            let mut values = floats(format.dtype(), &bytes)?;
            if format == Scales::Largest {
                values.iter_mut().for_each(|value| *value /= 127.0);
            }
            return Ok(Self { format, values, bytes, nested: None });
        };
        let size = size as usize;
        let of_f32 = |role, at: Range<usize>| {
            floats(DType::F32, &weight.read(read, role, at.start * 4..at.end * 4)?)
        };
        let table = of_f32(Role::ScaleTable, 0..256)?;
        let outer = of_f32(Role::OuterScales, cells.start / size..cells.end.div_ceil(size))?;
        let nested = Nested { size, table, outer, offset: offset(weight, read)? };
        let mut values = Vec::with_capacity(bytes.len());
        for (codes, outer) in bytes.chunks(size).zip(&nested.outer) {
            values.extend(codes.iter().map(|code| nested.scale(*code, *outer)));
        }
        Ok(Self { format, values, bytes, nested: Some(nested) })
    }

    /// Gives these cells, which are in order, scales of the sizes that they wish for or a little
    /// more. `least` tells how small any other cell's scale could be.
    pub fn grant(&mut self, wishes: &[(usize, Wish)], least: impl Fn(usize) -> f32) {
        let Some(nested) = &mut self.nested else {
            return wishes.iter().for_each(|(cell, wish)| self.set(*cell, wish.covering));
        };
        let size = nested.size;
        for wishes in wishes.chunk_by(|one, other| one.0 / size == other.0 / size) {
            let (group, mut wishes) = (wishes[0].0 / size, wishes.to_vec());
            let top = nested.table.iter().copied().fold(f32::MIN_POSITIVE, f32::max);
            let reach = nested.outer[group] * top + nested.offset;
            if wishes.iter().any(|(_, wish)| wish.least > reach) {
                // The outer scale must grow, so every cell under it needs a new code.
                let most = wishes.iter().map(|(_, wish)| wish.covering).fold(0.0, f32::max);
                nested.outer[group] = (most - nested.offset) / top;
                let cells = group * size..self.values.len().min((group + 1) * size);
                let keep = |cell| (cell, Wish { covering: self.values[cell], least: least(cell) });
                wishes = cells.map(keep).chain(wishes).collect();
            }
            for (cell, wish) in wishes {
                self.bytes[cell] = nested.closest(wish, nested.outer[group]);
                self.values[cell] = nested.scale(self.bytes[cell], nested.outer[group]);
            }
        }
    }

    /// Sets a scale to the least that can be stored and has at least this size. It keeps its sign.
    fn set(&mut self, cell: usize, size: f32) {
        let size = match self.format {
            Scales::PowersOfTwo(_) => {
                let size = size.max(f32::MIN_POSITIVE);
                f32::from_bits((size.to_bits() + 0x7f_ffff) & 0x7f80_0000)
            }
            Scales::Largest => size * 127.0,
            Scales::Floats(_) | Scales::Nested(_) | Scales::One => size,
        };
        let sign = u16::from(self.values[cell] < 0.0) << 15;
        let mut put = |bytes: &[u8], value: f32| {
            self.bytes[cell * bytes.len()..][..bytes.len()].copy_from_slice(bytes);
            self.values[cell] = if self.format == Scales::Largest { value / 127.0 } else { value };
        };
        match self.format.dtype() {
            DType::F16 => {
                let near = f16::from_f32(size);
                let bits = (near.to_bits() + u16::from(near.to_f32() < size)) | sign;
                put(&bits.to_le_bytes(), f16::from_bits(bits).to_f32());
            }
            DType::BF16 => {
                let near = bf16::from_f32(size);
                let bits = (near.to_bits() + u16::from(near.to_f32() < size)) | sign;
                put(&bits.to_le_bytes(), bf16::from_bits(bits).to_f32());
            }
            DType::F32 => {
                let value = if sign == 0 { size } else { -size };
                put(&value.to_le_bytes(), value);
            }
            _ => put(&[(size.to_bits() >> 23) as u8], size),
        }
    }
}

impl Nested {
    fn scale(&self, code: u8, outer: f32) -> f32 {
        self.table[usize::from(code)] * outer + self.offset
    }

    /// The code whose scale is closest to the wish, among those that are large enough if any is.
    fn closest(&self, wish: Wish, outer: f32) -> u8 {
        // Floats that are not negative sort as their bits do.
        let cost = |code: &u8| {
            let scale = self.scale(*code, outer);
            (scale < wish.least, (scale - wish.covering).abs().to_bits())
        };
        (0..=u8::MAX).min_by_key(cost).unwrap_or(0)
    }
}
