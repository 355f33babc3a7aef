//! Element types.

use std::fmt;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use safetensors::Dtype;

use super::error::{Result, zeros};

macro_rules! dtypes {
    ($($(#[$doc:meta])* $ours:ident = $theirs:ident,)+) => {
        /// The type of a tensor's elements. Fusion computes on `F32`, `F16` and `BF16`; tensors of
        /// the other types are carried byte for byte.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[non_exhaustive]
        pub enum DType {
            $($(#[$doc])* $ours,)+
        }

        impl DType {
            pub(crate) fn from_safetensors(dtype: Dtype) -> Option<Self> {
                match dtype {
                    $(Dtype::$theirs => Some(Self::$ours),)+
                    _ => None,
                }
            }

            pub(crate) fn to_safetensors(self) -> Dtype {
                match self {
                    $(Self::$ours => Dtype::$theirs,)+
                }
            }
        }
    };
}

dtypes! {
    /// A boolean in one byte.
    Bool = BOOL,
    /// An unsigned 8-bit integer.
    U8 = U8,
    /// An unsigned 16-bit integer.
    U16 = U16,
    /// An unsigned 32-bit integer. MLX packs quantized weights into these.
    U32 = U32,
    /// An unsigned 64-bit integer.
    U64 = U64,
    /// A signed 8-bit integer.
    I8 = I8,
    /// A signed 16-bit integer.
    I16 = I16,
    /// A signed 32-bit integer.
    I32 = I32,
    /// A signed 64-bit integer.
    I64 = I64,
    /// IEEE half precision.
    F16 = F16,
    /// bfloat16.
    BF16 = BF16,
    /// IEEE single precision.
    F32 = F32,
    /// IEEE double precision.
    F64 = F64,
    /// A complex number of two `F32`.
    C64 = C64,
    /// A 4-bit float.
    F4 = F4,
    /// A 6-bit float with 2 exponent bits.
    F6E2M3 = F6_E2M3,
    /// A 6-bit float with 3 exponent bits.
    F6E3M2 = F6_E3M2,
    /// An 8-bit float with 4 exponent bits.
    F8E4M3 = F8_E4M3,
    /// The same with no negative zero.
    F8E4M3Fnuz = F8_E4M3FNUZ,
    /// An 8-bit float with 5 exponent bits.
    F8E5M2 = F8_E5M2,
    /// The same with no negative zero.
    F8E5M2Fnuz = F8_E5M2FNUZ,
    /// An 8-bit power of two.
    F8E8M0 = F8_E8M0,
}

impl DType {
    /// The size of one element in bits.
    pub fn bits(self) -> usize {
        self.to_safetensors().bitsize()
    }

    /// Whether fusion can compute on this type.
    pub(crate) fn is_real(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::BF16)
    }

    /// The size of a tensor of this shape, unless it overflows or is not whole bytes.
    pub(crate) fn bytes_for(self, shape: &[usize]) -> Option<usize> {
        let bits = shape.iter().try_fold(self.bits(), |bits, &length| bits.checked_mul(length))?;
        (bits % 8 == 0).then_some(bits / 8)
    }

    /// Reads `count` values of a real type as f32, given a way to fill their bytes.
    pub(crate) fn read_f32(
        self,
        count: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<Vec<f32>> {
        debug_assert!(self.is_real());
        let mut values = zeros::<f32>(count)?;
        if self == Self::F32 {
            fill(bytemuck::cast_slice_mut(&mut values))?;
            return Ok(values);
        }
        let mut halves = zeros::<u16>(count)?;
        fill(bytemuck::cast_slice_mut(&mut halves))?;
        if self == Self::F16 {
            bytemuck::cast_slice::<_, f16>(&halves).convert_to_f32_slice(&mut values);
        } else {
            bytemuck::cast_slice::<_, bf16>(&halves).convert_to_f32_slice(&mut values);
        }
        Ok(values)
    }
}

/// The name that safetensors headers use, such as `BF16`.
/// Its name in safetensors, such as `BF16`.
impl serde::Serialize for DType {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_safetensors().fmt(f)
    }
}
