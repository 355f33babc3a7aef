//! Codes that are 4-bit floats, in groups of 16 that are scaled by an 8-bit float.

use super::small_float::{SmallFloat, e2m1, e4m3};
use crate::codec::{Member, Quantization};
use crate::mlx::kernel::Format;

pub const NVFP4: SmallFloat = SmallFloat {
    format: Quantization { mode: "nvfp4", bits: 4, group_size: 16 },
    widths: &[(4, Member::Nvfp4)],
    kernel_format: Format::Nvfp4,
    level: e2m1,
    scale: e4m3,
    gap: |value, largest| (value / 2.0).max(largest / 6.0).max(1.0 / 1024.0),
    // A scale under 2^-10 is rounded to zero.
    underflow: 6.0 / 1024.0,
};
