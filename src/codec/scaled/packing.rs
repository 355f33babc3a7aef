//! How a matrix of codes lies in bytes. Unpacked, each code is an unsigned byte.
//!
//! The loops are written so that the compiler can vectorize them.

use std::ops::Range;

use crate::common::error::Result;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packing {
    Bytes,
    /// In two's complement. Unpacked, each is 128 more.
    SignedBytes,
    /// Each row is a stream of codes of this width from the low end, padded to 32-bit words.
    AlongRows(u8),
    /// Each column is such a stream, and the words of all columns lie side by side.
    DownColumns(u8),
    /// Two codes to a byte, the first in the high nibble, with nothing between rows.
    HighNibbleFirst,
    /// From the low end, a word has the codes 0, 2, 4, 6, 1, 3, 5 and 7 of its eight.
    EvenNibblesFirst,
}

impl Packing {
    fn bits(self) -> usize {
        match self {
            Self::Bytes | Self::SignedBytes => 8,
            Self::AlongRows(bits) | Self::DownColumns(bits) => bits.into(),
            Self::HighNibbleFirst | Self::EvenNibblesFirst => 4,
        }
    }

    /// The fewest rows that share no byte with any others.
    pub fn row_unit(self, cols: usize) -> usize {
        match self {
            Self::DownColumns(bits) => 32 >> bits.trailing_zeros(),
            Self::HighNibbleFirst => 1 + cols % 2,
            Self::Bytes | Self::SignedBytes | Self::AlongRows(_) | Self::EvenNibblesFirst => 1,
        }
    }

    /// The bytes of some rows, the first of which starts a unit.
    pub fn bytes(self, cols: usize, rows: &Range<usize>) -> Range<usize> {
        let words = |codes: usize| (codes * self.bits()).div_ceil(32);
        let start_of = |row: usize| match self {
            Self::Bytes | Self::SignedBytes => row * cols,
            Self::AlongRows(_) | Self::EvenNibblesFirst => row * words(cols) * 4,
            Self::DownColumns(_) => words(row) * cols * 4,
            Self::HighNibbleFirst => (row * cols).div_ceil(2),
        };
        start_of(rows.start)..start_of(rows.end)
    }

    /// Reads and unpacks a window of a matrix that is `width` wide. Unless it has whole rows, each
    /// of its rows must start a word.
    pub fn read(
        self,
        read: impl Fn(u64, &mut [u8]) -> Result<()>,
        width: usize,
        rows: Range<usize>,
        cols: Range<usize>,
    ) -> Result<Vec<u8>> {
        let whole = self.bytes(width, &rows);
        let mut bytes = vec![0; self.bytes(cols.len(), &(0..rows.len())).len()];
        if cols.len() == width {
            read(whole.start as u64, &mut bytes)?;
        } else {
            // A line is a row of codes, or of words if they are packed down the columns.
            let line = |cols: usize| self.bytes(cols, &(0..1)).len();
            for (at, piece) in bytes.chunks_mut(line(cols.len())).enumerate() {
                read((whole.start + at * line(width) + line(cols.start)) as u64, piece)?;
            }
        }
        Ok(self.unpack(bytes, rows.len(), cols.len()))
    }

    fn unpack(self, mut bytes: Vec<u8>, rows: usize, cols: usize) -> Vec<u8> {
        let mut codes = match self {
            Self::Bytes => return bytes,
            Self::SignedBytes => {
                bytes.iter_mut().for_each(|byte| *byte ^= 0x80);
                return bytes;
            }
            Self::HighNibbleFirst => map(&bytes, |[byte]| [byte >> 4, byte & 15]),
            Self::AlongRows(4) => map(&bytes, |[byte]| [byte & 15, byte >> 4]),
            Self::EvenNibblesFirst => map(&bytes, |word| {
                // Swapping the middle bytes and then the middle nibbles of each half interleaves.
                swap_nibbles(swap_bytes(u32::from_le_bytes(word))).to_le_bytes()
            }),
            Self::AlongRows(8) => bytes,
            Self::AlongRows(bits) => unpack_rows(&bytes, bits.into(), cols),
            Self::DownColumns(bits) => unpack_columns(&bytes, bits.into(), rows, cols),
        };
        if self == Self::EvenNibblesFirst {
            return Self::AlongRows(4).unpack(codes, rows, cols);
        }
        let padded = codes.len() / rows;
        if matches!(self, Self::AlongRows(_)) && padded > cols {
            codes = codes.chunks(padded).flat_map(|row| &row[..cols]).copied().collect();
        }
        codes.truncate(rows * cols);
        codes
    }

    /// Packs whole rows.
    pub fn pack(self, cols: usize, codes: &[u8]) -> Vec<u8> {
        let pairs = |codes, join: fn(u16) -> u16| {
            map(codes, move |pair| [join(u16::from_le_bytes(pair)) as u8])
        };
        match self {
            Self::Bytes => codes.into(),
            Self::SignedBytes => codes.iter().map(|code| code ^ 0x80).collect(),
            Self::HighNibbleFirst => {
                let mut bytes = pairs(codes, |pair| pair << 4 | pair >> 8);
                bytes.extend(codes.as_chunks::<2>().1.first().map(|last| last << 4));
                bytes
            }
            Self::AlongRows(4) if cols.is_multiple_of(8) => pairs(codes, |pair| pair | pair >> 4),
            Self::EvenNibblesFirst => map(&Self::AlongRows(4).pack(cols, codes), |word| {
                swap_bytes(swap_nibbles(u32::from_le_bytes(word))).to_le_bytes()
            }),
            Self::AlongRows(8) if cols.is_multiple_of(4) => codes.into(),
            Self::AlongRows(bits) => pack_rows(codes, bits.into(), cols),
            Self::DownColumns(bits) => pack_columns(codes, bits.into(), cols),
        }
    }
}

/// Turns each `N` bytes into `M`.
#[inline(always)]
fn map<const N: usize, const M: usize>(bytes: &[u8], each: impl Fn([u8; N]) -> [u8; M]) -> Vec<u8> {
    bytes.as_chunks().0.iter().copied().map(each).collect::<Vec<_>>().into_flattened()
}

fn swap_bytes(word: u32) -> u32 {
    word & 0xff00_00ff | (word & 0x00ff_0000) >> 8 | (word & 0x0000_ff00) << 8
}

fn swap_nibbles(word: u32) -> u32 {
    word & 0xf00f_f00f | (word & 0x0f00_0f00) >> 4 | (word & 0x00f0_00f0) << 4
}

/// Eight codes fill exactly `bits` bytes.
fn unpack_rows(bytes: &[u8], bits: usize, cols: usize) -> Vec<u8> {
    let eight = |run: &[u8]| {
        let word = run.iter().rfold(0, |word, byte| word << 8 | u64::from(*byte));
        std::array::from_fn::<_, 8, _>(|at| (word >> (at * bits)) as u8 & u8::MAX >> (8 - bits))
    };
    let rows = bytes.chunks((cols * bits).div_ceil(32) * 4);
    rows.flat_map(|row| row.chunks(bits).flat_map(eight)).collect()
}

fn pack_rows(codes: &[u8], bits: usize, cols: usize) -> Vec<u8> {
    let eight = |run: &[u8]| {
        let word = run.iter().rfold(0, |word, code| word << bits | u64::from(*code));
        word.to_le_bytes().into_iter().take(bits)
    };
    let len = (cols * bits).div_ceil(32) * 4;
    let row = |row| <[u8]>::chunks(row, 8).flat_map(eight).chain(std::iter::repeat(0)).take(len);
    codes.chunks(cols).flat_map(row).collect()
}

fn unpack_columns(bytes: &[u8], bits: usize, rows: usize, cols: usize) -> Vec<u8> {
    let line = |at: usize| {
        bytes.as_chunks().0[at * cols..][..cols].iter().map(|it| u32::from_le_bytes(*it))
    };
    let (mut codes, mask) = (vec![0; rows * cols], u8::MAX >> (8 - bits));
    for (row, codes) in codes.chunks_mut(cols).enumerate() {
        let (at, shift) = (row * bits / 32, row * bits % 32);
        codes
            .iter_mut()
            .zip(line(at))
            .for_each(|(code, word)| *code = (word >> shift) as u8 & mask);
        if shift + bits > 32 {
            let rest = line(at + 1).map(|word| (word << (32 - shift)) as u8 & mask);
            codes.iter_mut().zip(rest).for_each(|(code, rest)| *code |= rest);
        }
    }
    codes
}

fn pack_columns(codes: &[u8], bits: usize, cols: usize) -> Vec<u8> {
    let mut words = vec![0_u32; (codes.len() / cols * bits).div_ceil(32) * cols];
    for (row, codes) in codes.chunks(cols).enumerate() {
        let (at, shift) = (row * bits / 32, row * bits % 32);
        let line = words[at * cols..].iter_mut().zip(codes);
        line.for_each(|(word, code)| *word |= u32::from(*code) << shift);
        if shift + bits > 32 {
            let line = words[(at + 1) * cols..].iter_mut().zip(codes);
            line.for_each(|(word, code)| *word |= u32::from(*code) >> (32 - shift));
        }
    }
    words.into_iter().map(u32::to_le_bytes).collect::<Vec<_>>().into_flattened()
}
