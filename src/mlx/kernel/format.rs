//! The formats that the kernels can read, and how many bytes they will touch in each.

use crate::common::dtype::DType;
use crate::common::error::{Result, ensure};
use crate::common::ggml::{FUSABLE, GgmlType, Q8_0};
use crate::common::limits;
use crate::mlx::ffi;

/// The widths of code that MLX's affine quantization has.
pub const AFFINE_BITS: [usize; 6] = [2, 3, 4, 5, 6, 8];
/// The sizes that its quantization groups can have.
pub const AFFINE_GROUP_SIZES: [usize; 3] = [32, 64, 128];

/// How a block is laid out: `Format` in cpp/kernel/kernel.h. In MLX's formats it is the codes of
/// all its rows, then their scales, then their biases if it has any.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Dense(DType),
    /// Each `group` codes have a scale and a bias of type `real`.
    Affine {
        bits: usize,
        group: usize,
        real: DType,
    },
    Mxfp4,
    Mxfp8,
    Nvfp4,
    Ggml(&'static GgmlType),
}

impl Format {
    /// The type of the values, if the format is dense.
    pub fn dense_dtype(self) -> Option<DType> {
        if let Self::Dense(dtype) = self { Some(dtype) } else { None }
    }

    /// The type of the floats that the format holds, or would be decoded to.
    pub(super) fn real(self) -> DType {
        match self {
            Self::Dense(real) | Self::Affine { real, .. } => real,
            Self::Mxfp4 | Self::Mxfp8 | Self::Nvfp4 => DType::BF16,
            Self::Ggml(_) => DType::F16,
        }
    }

    /// The bits in a code, the fewest codes that are stored together, and their other bytes.
    fn groups(self) -> Option<(usize, usize, usize)> {
        match self {
            Self::Dense(_) => None,
            Self::Affine { bits, group, real } => Some((bits, group, 2 * real.bits() / 8)),
            Self::Mxfp4 => Some((4, 32, 1)),
            Self::Mxfp8 => Some((8, 32, 1)),
            Self::Nvfp4 => Some((4, 16, 1)),
            Self::Ggml(&GgmlType { bits, block_size, block_bytes, .. }) => {
                Some((bits, block_size, block_bytes - block_size * bits / 8))
            }
        }
    }

    /// How many values share a scale, or in a ggml type a block.
    pub(super) fn group_size(self) -> usize {
        self.groups().map_or(1, |(_, group, _)| group)
    }

    /// Whether the kernels can write this format, given a block in the format `from`.
    pub(super) fn can_be_made_from(self, from: Self) -> bool {
        match (from, self) {
            (Self::Dense(_), _) | (_, Self::Dense(_)) | (Self::Mxfp4, Self::Mxfp8) => true,
            (Self::Affine { group: old, .. }, Self::Affine { group: new, .. }) => old == new,
            (Self::Ggml(_), _) => from == self || self == Self::Ggml(&Q8_0),
            (Self::Affine { .. } | Self::Mxfp4 | Self::Mxfp8 | Self::Nvfp4, _) => from == self,
        }
    }

    /// The size of a block. It is an error if the kernels cannot take such a block.
    pub(super) fn bytes(self, rows: usize, cols: usize) -> Result<usize> {
        let has_kernel = match self {
            Self::Dense(real) => real.is_real(),
            Self::Affine { bits, group, real } => {
                real.is_real() && AFFINE_BITS.contains(&bits) && AFFINE_GROUP_SIZES.contains(&group)
            }
            Self::Mxfp4 | Self::Mxfp8 | Self::Nvfp4 => true,
            Self::Ggml(ggml) => FUSABLE.contains(ggml),
        };
        ensure!(has_kernel, InvalidArgument, "there is no kernel for {self:?}");
        ensure!(
            (1..=limits::ROW_LENGTH).contains(&cols) && cols.is_multiple_of(self.group_size()),
            InvalidArgument,
            "a block of {self:?} cannot have {cols} columns"
        );
        // In every format above, the codes of a group fill whole 32-bit words.
        let row_bytes = match self.groups() {
            Some((bits, group, group_bytes)) => cols * bits / 8 + cols / group * group_bytes,
            None => cols * self.real().bits() / 8,
        };
        let len = rows.saturating_mul(row_bytes);
        ensure!(
            (1..=limits::AXIS_LENGTH).contains(&len),
            InvalidArgument,
            "a block cannot have {rows} rows"
        );
        Ok(len)
    }

    /// The same for C++. The format must have passed [`Format::bytes`].
    pub(super) fn to_ffi(self) -> ffi::Format {
        let coding = match self {
            Self::Dense(_) => 0,
            Self::Affine { .. } => 1,
            Self::Mxfp4 => 2,
            Self::Mxfp8 => 3,
            Self::Nvfp4 => 4,
            Self::Ggml(_) => 5,
        };
        let real = match self.real() {
            DType::F32 => 0,
            DType::F16 => 1,
            _ => 2,
        };
        let (bits, group, _) = self.groups().unwrap_or_default();
        let variant = FUSABLE.iter().position(|ggml| self == Self::Ggml(ggml)).unwrap_or(0) as u8;
        ffi::Format { coding, real, bits: bits as u32, group: group as u32, variant }
    }
}
