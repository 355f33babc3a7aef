//! Codes that are 4-bit floats, in groups of 32 that are scaled by a power of two.

use super::small_float::{SmallFloat, e2m1, e8m0};
use crate::codec::{Member, Quantization};
use crate::mlx::kernel::Format;

pub const MXFP4: SmallFloat = SmallFloat {
    format: Quantization { mode: "mxfp4", bits: 4, group_size: 32 },
    widths: &[(4, Member::Mxfp4), (8, Member::Mxfp8)],
    kernel_format: Format::Mxfp4,
    level: e2m1,
    scale: e8m0,
    gap: |value, largest| (value / 2.0).max(largest / 6.0),
    underflow: 0.0,
};
