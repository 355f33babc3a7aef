//! The quantized types of ggml, which is the library under llama.cpp, and their sizes.

/// A type that stores each row as a series of blocks, each with its own codes and scales.
#[derive(Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GgmlType {
    /// Its number in a GGUF file.
    pub id: u32,
    pub name: &'static str,
    /// The width of a code, as the name gives it.
    pub bits: usize,
    /// How many values share a scale.
    pub group_size: usize,
    pub block_size: usize,
    pub block_bytes: usize,
}

const fn row(id: u32, name: &'static str, sizes: [usize; 4]) -> GgmlType {
    let [bits, group_size, block_size, block_bytes] = sizes;
    GgmlType { id, name, bits, group_size, block_size, block_bytes }
}

pub const Q8_0: GgmlType = row(8, "Q8_0", [8, 32, 32, 34]);

/// The types that can be decoded and encoded. They are in the order of cpp/kernel/ggml/types.h.
pub static FUSABLE: [GgmlType; 13] = [
    row(2, "Q4_0", [4, 32, 32, 18]),
    row(3, "Q4_1", [4, 32, 32, 20]),
    row(6, "Q5_0", [5, 32, 32, 22]),
    row(7, "Q5_1", [5, 32, 32, 24]),
    Q8_0,
    row(10, "Q2_K", [2, 16, 256, 84]),
    row(11, "Q3_K", [3, 16, 256, 110]),
    row(12, "Q4_K", [4, 32, 256, 144]),
    row(13, "Q5_K", [5, 32, 256, 176]),
    row(14, "Q6_K", [6, 16, 256, 210]),
    row(20, "IQ4_NL", [4, 32, 32, 18]),
    row(23, "IQ4_XS", [4, 32, 256, 136]),
    row(39, "MXFP4", [4, 32, 32, 17]),
];

/// The types that can only be copied.
static OTHERS: [GgmlType; 12] = [
    row(15, "Q8_K", [8, 256, 256, 292]),
    row(16, "IQ2_XXS", [2, 32, 256, 66]),
    row(17, "IQ2_XS", [2, 16, 256, 74]),
    row(18, "IQ3_XXS", [3, 32, 256, 98]),
    row(19, "IQ1_S", [1, 32, 256, 50]),
    row(21, "IQ3_S", [3, 32, 256, 110]),
    row(22, "IQ2_S", [2, 16, 256, 82]),
    row(29, "IQ1_M", [1, 16, 256, 56]),
    row(34, "TQ1_0", [1, 256, 256, 54]),
    row(35, "TQ2_0", [2, 256, 256, 66]),
    row(40, "NVFP4", [4, 16, 64, 36]),
    row(41, "Q1_0", [1, 128, 128, 18]),
];

impl GgmlType {
    pub fn with_id(id: u32) -> Option<&'static Self> {
        FUSABLE.iter().chain(&OTHERS).find(|known| known.id == id)
    }

    /// The size of this many values, which must fill whole blocks.
    pub fn bytes(&self, values: usize) -> usize {
        values / self.block_size * self.block_bytes
    }
}
