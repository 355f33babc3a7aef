//! Codes that are 8-bit floats, in groups of 32 that are scaled by a power of two.

use super::small_float::{SmallFloat, e4m3, e8m0};
use crate::codec::{Member, Quantization};
use crate::mlx::kernel::Format;

pub const MXFP8: SmallFloat = SmallFloat {
    format: Quantization { mode: "mxfp8", bits: 8, group_size: 32 },
    widths: &[(8, Member::Mxfp8)],
    kernel_format: Format::Mxfp8,
    level: e4m3,
    scale: e8m0,
    gap: |value, largest| (value / 8.0).max(largest / 65536.0),
    underflow: 0.0,
};
