//! Decodes one block of each ggml type, a value at a time. It shares nothing with the kernels.
//!
//! A value is `level * scale + bias`. A block of 32 values is one quantization group. A block of
//! 256 has several, whose scales and biases are small integer multiples of the block's own.

use half::f16;

use crate::codec::mlx::small_float::{e2m1, e8m0};

pub struct Decoder {
    /// The scale and the bias of the block's group with this number.
    pub grid: fn(&[u8], usize) -> (f64, f64),
    /// The level of the block's value with this number.
    pub level: fn(&[u8], usize) -> f64,
    pub levels: Levels,
    /// The largest multiple of the block's scale that a group can have.
    pub top_multiplier: f64,
}

/// How far apart the levels are.
#[derive(Clone, Copy)]
pub enum Levels {
    /// They lie about zero, and the nearer end is `gaps` of the widest gap away from it.
    Signed {
        gaps: f64,
    },
    /// They are the integers from 0 to `gaps`, and have a bias.
    Unsigned {
        gaps: f64,
    },
    SmallFloat,
}

/// The levels of IQ4_NL and IQ4_XS.
const UNEVEN: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
const UNEVEN_LEVELS: Levels = Levels::Signed { gaps: 113.0 / 24.0 };

/// The decoder of the type with this name, if it has one.
pub fn decoder(name: &str) -> Option<Decoder> {
    let scale_only = |level, levels| Decoder {
        grid: |block, _| (half(block, 0), 0.0),
        level,
        levels,
        top_multiplier: 1.0,
    };
    let with_bias = |level, gaps| Decoder {
        grid: |block, _| (half(block, 0), half(block, 2)),
        ..scale_only(level, Levels::Unsigned { gaps })
    };
    let six_bit_multipliers = |level, gaps| Decoder {
        grid: six_bit_grid,
        level,
        levels: Levels::Unsigned { gaps },
        top_multiplier: 63.0,
    };
    Some(match name {
        "Q4_0" => scale_only(|b, i| field(&b[2..], 4, 16, i) - 8.0, Levels::Signed { gaps: 7.0 }),
        "Q4_1" => with_bias(|b, i| field(&b[4..], 4, 16, i), 15.0),
        "Q5_0" => scale_only(|b, i| five_bits(&b[2..], i) - 16.0, Levels::Signed { gaps: 15.0 }),
        "Q5_1" => with_bias(|b, i| five_bits(&b[4..], i), 31.0),
        "Q8_0" => scale_only(|b, i| signed(b[2 + i]), Levels::Signed { gaps: 127.0 }),
        "Q2_K" => Decoder {
            grid: |b, j| (half(b, 80) * f64::from(b[j] & 15), -half(b, 82) * f64::from(b[j] >> 4)),
            level: |b, i| field(&b[16..], 2, 32, i),
            levels: Levels::Unsigned { gaps: 3.0 },
            top_multiplier: 15.0,
        },
        "Q3_K" => Decoder {
            grid: |b, j| {
                let multiplier = field(&b[96..], 4, 8, j) + 16.0 * field(&b[104..], 2, 4, j);
                (half(b, 108) * (multiplier - 32.0), 0.0)
            },
            level: |b, i| field(&b[32..], 2, 32, i) + 4.0 * field(b, 1, 32, i) - 4.0,
            levels: Levels::Signed { gaps: 3.0 },
            top_multiplier: 31.0,
        },
        "Q4_K" => six_bit_multipliers(|b, i| field(&b[16..], 4, 32, i), 15.0),
        "Q5_K" => six_bit_multipliers(
            |b, i| field(&b[48..], 4, 32, i) + 16.0 * field(&b[16..], 1, 32, i),
            31.0,
        ),
        "Q6_K" => Decoder {
            grid: |b, j| (half(b, 208) * signed(b[192 + j]), 0.0),
            level: |b, i| field(b, 4, 64, i) + 16.0 * field(&b[128..], 2, 32, i) - 32.0,
            levels: Levels::Signed { gaps: 31.0 },
            top_multiplier: 127.0,
        },
        "IQ4_NL" => scale_only(|b, i| uneven(&b[2..], i), UNEVEN_LEVELS),
        "IQ4_XS" => Decoder {
            grid: |b, j| {
                let multiplier = field(&b[4..], 4, 1, j) + 16.0 * field(&b[2..], 2, 1, j);
                (half(b, 0) * (multiplier - 32.0), 0.0)
            },
            level: |b, i| uneven(&b[8..], i),
            levels: UNEVEN_LEVELS,
            top_multiplier: 31.0,
        },
        "MXFP4" => Decoder {
            grid: |b, _| (e8m0(b[0]), 0.0),
            ..scale_only(|b, i| e2m1(field(&b[1..], 4, 16, i) as u8), Levels::SmallFloat)
        },
        _ => return None,
    })
}

/// Field number `index` of `bits` bits. The first `run` fields are the lowest bits of the first
/// `run` bytes, and the next are the bits above those. When those bytes are full, more follow.
fn field(bytes: &[u8], bits: usize, run: usize, index: usize) -> f64 {
    let (layer, layers) = (index / run, 8 / bits);
    let byte = bytes[layer / layers * run + index % run];
    f64::from(byte >> (layer % layers * bits) & ((1 << bits) - 1))
}

/// Four bytes of fifth bits are followed by the nibbles.
fn five_bits(bytes: &[u8], index: usize) -> f64 {
    field(&bytes[4..], 4, 16, index) + 16.0 * field(bytes, 1, 1, index)
}

fn uneven(bytes: &[u8], index: usize) -> f64 {
    UNEVEN[field(bytes, 4, 16, index) as usize].into()
}

/// Q4_K and Q5_K pack two multipliers of six bits for each of eight groups into twelve bytes.
fn six_bit_grid(block: &[u8], j: usize) -> (f64, f64) {
    let s = &block[4..];
    let (of_scale, of_bias) = if j < 4 {
        (s[j] & 63, s[j + 4] & 63)
    } else {
        (s[j + 4] & 15 | s[j - 4] >> 6 << 4, s[j + 4] >> 4 | s[j] >> 6 << 4)
    };
    (half(block, 0) * f64::from(of_scale), -half(block, 2) * f64::from(of_bias))
}

fn half(block: &[u8], at: usize) -> f64 {
    f16::from_le_bytes([block[at], block[at + 1]]).to_f32_const().into()
}

fn signed(byte: u8) -> f64 {
    (byte as i8).into()
}
