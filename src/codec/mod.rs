//! The formats in which a weight's values are stored.
//!
//! A [`Codec`] answers every question about one format, and a [`Storage`] is a handle to one. The
//! functions in `weights.rs` find the storage of each weight in a model. The list of formats is
//! private, so code outside this folder has to ask, and cannot treat a new format as an old one.

pub mod config;
mod dense;
mod foreign;
pub mod ggml;
mod mlx;
mod quantization;
pub mod scaled;
pub mod skipped;
pub mod traces;
mod weights;

use std::fmt;
use std::ops::{Deref, Range};

use serde_json::Value;

use crate::catalog::Catalog;
use crate::common::dtype::DType;
use crate::common::error::Result;
use crate::common::part::{Part, Shape};
use crate::io::header::Stored;
use crate::mlx::kernel::Format;
pub use mlx::affine::check_width;
pub use mlx::{MXFP4, affine_format as affine, description as mlx_description};
pub use quantization::Quantization;
use scaled::Scaled;
pub use scaled::tools::comfy::declared as with_undeclared_fp8;
pub use scaled::tools::fp8::blocks as fp8_blocks;
pub use traces::check_can_dequantize;
pub use weights::{
    checked_dense_view, companions, dense_view, describe, has_quantized, has_weight, is_quantized,
    is_scaled, quantized_weights, weight_of,
};

/// Every format that can be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Member {
    Dense(dense::Dense),
    Affine(mlx::affine::Affine),
    Mxfp4,
    Mxfp8,
    Nvfp4,
    Ggml(ggml::Ggml),
    Scaled(Scaled),
}

/// Every tool whose quantized models can be read. A tensor that none of them claims is dense.
const QUANTIZERS: [&dyn Quantizer; 3] = [&ggml::LlamaCpp, &mlx::Mlx, &scaled::tools::Tools];

/// How one weight is stored. It has all the methods of [`Codec`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Storage(Member);

impl Storage {
    /// One tensor that holds the values themselves.
    pub fn dense(dtype: DType) -> Self {
        Self(Member::Dense(dense::Dense(dtype)))
    }

    pub fn is_quantized(self) -> bool {
        self.quantization().is_some()
    }
}

impl Deref for Storage {
    type Target = dyn Codec;

    fn deref(&self) -> &Self::Target {
        match &self.0 {
            Member::Dense(dense) => dense,
            Member::Affine(affine) => affine,
            Member::Mxfp4 => &mlx::mxfp4::MXFP4,
            Member::Mxfp8 => &mlx::mxfp8::MXFP8,
            Member::Nvfp4 => &mlx::nvfp4::NVFP4,
            Member::Ggml(ggml) => ggml,
            Member::Scaled(scaled) => scaled,
        }
    }
}

impl fmt::Display for Storage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}

/// One stored format. Its `Display` is the name that messages use.
///
/// A `shape` is that of a weight's values, and not of its packed codes. A `matrix` is the same
/// weight seen as `[rows, cols]`, and a block is a range of those rows that is computed at once.
pub trait Codec: fmt::Display {
    /// The element type that the weight has when it is dense.
    fn real(&self) -> DType;

    /// The name, width and group size of a quantized format.
    fn quantization(&self) -> Option<Quantization>;

    /// Refuses a weight with rows of `cols` values if it cannot be computed on in this format.
    fn check(&self, cols: usize) -> Result<()>;

    /// The tensors that hold the weight `key`.
    fn parts(&self, key: &str, shape: &[usize]) -> Vec<Part>;

    /// The size of all those tensors together.
    fn bytes(&self, shape: &[usize]) -> u64;

    /// Whether one block may end, and the next begin, just before this row. Where experts have
    /// different updates, a block also ends with each expert, whatever the answer.
    fn may_end_block(&self, matrix: [usize; 2], row: usize) -> bool;

    /// The stored bytes of a block, in the order in which the kernels expect them.
    fn spans(&self, matrix: [usize; 2], rows: Range<usize>) -> Vec<Span>;

    /// How the kernels read and write those bytes.
    fn kernel_format(&self) -> Format;

    /// The storage of this weight once an update has been added to it, with codes of `bits` bits
    /// if the caller asks for a width. It is an error if the format cannot hold an update.
    fn updated(&self, bits: Option<usize>) -> Result<Storage>;

    /// If rounding can favor one column of each quantization group, called its anchor, the number
    /// of columns in a group.
    fn anchor_group(&self) -> Option<usize>;

    /// Makes a config's description of the quantization true of the weight `key`, and returns
    /// whether that changed it.
    fn record(&self, key: &str, description: &mut Value) -> bool;

    /// Decodes a range of the flattened weight that covers whole rows, given its [`Codec::parts`].
    ///
    /// Verification judges the kernels by this, so it must use neither them nor [`Codec::spans`].
    fn decode(&self, parts: &[&Stored], values: Range<usize>) -> Result<Vec<f64>>;

    /// For each exact value of a row, adds the error that quantizing it can cause to its bound, and
    /// sets its step to the distance between the levels near it. `epsilon` is the relative spacing
    /// of the float type in which the quantizing tool may have worked.
    fn allow_for_grid(&self, row: &[f64], epsilon: f64, bounds: &mut [f64], steps: &mut [f64]);

    /// The format's description, if the executor has to decode and round it in passes of their own.
    fn scaled(&self) -> Option<&Scaled> {
        None
    }
}

/// Consecutive bytes of one of a weight's tensors.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Span {
    /// An index into [`Codec::parts`].
    pub part: usize,
    pub offset: u64,
    pub len: usize,
}

impl Span {
    /// Some rows of a part that stores its rows one after another.
    fn of_rows(part: usize, rows: &Range<usize>, row_bytes: usize) -> Self {
        Self { part, offset: rows.start as u64 * row_bytes as u64, len: rows.len() * row_bytes }
    }
}

/// How one tool names the tensors of a quantized weight, and says which format they are in.
///
/// The planner asks about every tensor, so the first two methods allocate nothing for a dense one.
trait Quantizer {
    /// Whether `key` is a weight that this tool quantized.
    fn claims(&self, catalog: &Catalog, key: &str) -> bool;

    /// The key of the claimed weight that has the tensor `key` as a companion, if there is one.
    fn owner(&self, catalog: &Catalog, key: &str) -> Option<String>;

    /// The names of the other tensors that a claimed weight may be stored with.
    fn companions(&self, catalog: &Catalog, key: &str) -> Vec<String>;

    /// The storage and shape of a claimed weight, once its tensors are found to fit the config.
    fn describe(&self, catalog: &Catalog, key: &str) -> Result<(Storage, Shape)>;
}

#[cfg(test)]
mod tests;
