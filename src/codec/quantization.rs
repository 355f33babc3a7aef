//! The public description of a quantized format.

/// How a quantized weight is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Quantization {
    pub(super) mode: &'static str,
    pub(super) bits: usize,
    pub(super) group_size: usize,
}

impl Quantization {
    /// MLX's name for the format, such as `affine` or `mxfp4`, or ggml's, such as `Q4_K`. The others
    /// are `fp8`, `nf4`, `fp4`, and for integers `gptq`, `awq`, `bitsandbytes` and `compressed-tensors`.
    pub fn mode(&self) -> &str {
        self.mode
    }

    /// The width of a code.
    pub fn bits(&self) -> usize {
        self.bits
    }

    /// How many codes share a scale.
    pub fn group_size(&self) -> usize {
        self.group_size
    }
}
