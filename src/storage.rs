//! The ways in which a weight's values are stored.

use std::fmt;

use crate::error::{Result, ensure};
use crate::{DType, names};

/// The widths that MLX's affine quantisation has.
pub const AFFINE_BITS: [usize; 6] = [2, 3, 4, 5, 6, 8];
const AFFINE_GROUPS: [usize; 3] = [32, 64, 128];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Storage {
    Dense(DType),
    /// `code * scale + bias`, with a scale and a bias of type `real` for each group.
    Affine {
        bits: usize,
        group: usize,
        real: DType,
    },
    /// Small floats with a one-byte scale for each group.
    Mxfp4,
    Mxfp8,
    Nvfp4,
}

/// One of the tensors that together store a weight.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Part {
    pub name: String,
    pub dtype: DType,
    pub shape: Vec<usize>,
}

impl Part {
    pub fn bytes(&self) -> u64 {
        self.shape.iter().product::<usize>() as u64 * self.dtype.bits() as u64 / 8
    }
}

impl Storage {
    pub fn is_quantized(self) -> bool {
        !matches!(self, Self::Dense(_))
    }

    /// MLX's name for the mode, the bits in a code and the codes in a group.
    pub fn quantization(self) -> Option<(&'static str, usize, usize)> {
        match self {
            Self::Dense(_) => None,
            Self::Affine { bits, group, .. } => Some(("affine", bits, group)),
            Self::Mxfp4 => Some(("mxfp4", 4, 32)),
            Self::Mxfp8 => Some(("mxfp8", 8, 32)),
            Self::Nvfp4 => Some(("nvfp4", 4, 16)),
        }
    }

    /// The float type that the weight has when it is dense.
    pub fn real(self) -> DType {
        match self {
            Self::Dense(real) | Self::Affine { real, .. } => real,
            Self::Mxfp4 | Self::Mxfp8 | Self::Nvfp4 => DType::BF16,
        }
    }

    /// Refuses what the kernels cannot decode in rows of `cols` values.
    pub fn check(self, cols: usize) -> Result<()> {
        ensure!(
            self.real().is_real(),
            Unsupported,
            "it is stored as {}, and only F32, F16 and BF16 can be computed on; use a base in one of those",
            self.real()
        );
        if let Self::Affine { bits, group, .. } = self {
            ensure!(
                AFFINE_BITS.contains(&bits) && AFFINE_GROUPS.contains(&group),
                Unsupported,
                "MLX has no affine format of {bits} bits in groups of {group}; it has {AFFINE_BITS:?} bits in groups of {AFFINE_GROUPS:?}"
            );
        }
        if let Some((_, bits, group)) = self.quantization() {
            ensure!(
                cols.is_multiple_of(group) && (cols % 32 * bits).is_multiple_of(32),
                Unsupported,
                "rows of {cols} values do not divide into groups of {group}; pass --dequantize"
            );
        }
        Ok(())
    }

    /// The tensors that hold the weight `name` of this shape, in the order that a block has them.
    pub fn parts(self, name: &str, shape: &[usize]) -> Vec<Part> {
        let Some((_, bits, group)) = self.quantization() else {
            return vec![Part { name: name.into(), dtype: self.real(), shape: shape.into() }];
        };
        let (&cols, outer) = shape.split_last().unwrap_or((&0, &[]));
        let part = |name, dtype, last| Part { name, dtype, shape: [outer, &[last]].concat() };
        let beside =
            |leaf, dtype| part(names::join(names::parent(name), leaf), dtype, cols / group);
        let codes = part(name.into(), DType::U32, cols * bits / 32);
        match self {
            Self::Affine { real, .. } => {
                vec![codes, beside("scales", real), beside("biases", real)]
            }
            _ => vec![codes, beside("scales", DType::U8)],
        }
    }

    /// The bytes that one row takes, over all parts.
    pub fn row_bytes(self, cols: usize) -> usize {
        self.parts("", &[cols]).iter().map(|part| part.bytes() as usize).sum()
    }
}

impl fmt::Display for Storage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self, self.quantization()) {
            (Self::Affine { bits, group, .. }, _) => write!(f, "{bits}-bit affine, group {group}"),
            (_, Some((mode, ..))) => f.write_str(mode),
            _ => self.real().fmt(f),
        }
    }
}
