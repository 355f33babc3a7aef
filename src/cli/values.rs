//! The values that flags take.

use std::ops::Range;
use std::time::Duration;

use clap::ValueEnum;
use clap::builder::RangedI64ValueParser;

#[derive(Clone, Copy, ValueEnum)]
pub enum Conv1dPolicy {
    /// Fuse a PEFT adapter and refuse an mlx-lm one
    Auto,
    /// Refuse both
    Refuse,
    /// Fuse both, in the stored orientation
    Transpose,
}

impl From<Conv1dPolicy> for lorafuse::Conv1dPolicy {
    fn from(policy: Conv1dPolicy) -> Self {
        match policy {
            Conv1dPolicy::Auto => Self::Auto,
            Conv1dPolicy::Refuse => Self::Refuse,
            Conv1dPolicy::Transpose => Self::Transpose,
        }
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Dtype {
    #[value(alias = "float32")]
    F32,
    #[value(alias = "float16")]
    F16,
    #[value(alias = "bfloat16")]
    Bf16,
}

impl From<Dtype> for lorafuse::DType {
    fn from(dtype: Dtype) -> Self {
        match dtype {
            Dtype::F32 => Self::F32,
            Dtype::F16 => Self::F16,
            Dtype::Bf16 => Self::BF16,
        }
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub enum QuantizedFormat {
    #[value(name = "2bit")]
    Bits2,
    #[value(name = "3bit")]
    Bits3,
    #[value(name = "4bit")]
    Bits4,
    #[value(name = "5bit")]
    Bits5,
    #[value(name = "6bit")]
    Bits6,
    #[value(name = "8bit")]
    Bits8,
    Mxfp4,
    Fp8,
}

impl From<QuantizedFormat> for lorafuse::QuantizedFormat {
    fn from(format: QuantizedFormat) -> Self {
        match format {
            QuantizedFormat::Bits2 => Self::Affine(2),
            QuantizedFormat::Bits3 => Self::Affine(3),
            QuantizedFormat::Bits4 => Self::Affine(4),
            QuantizedFormat::Bits5 => Self::Affine(5),
            QuantizedFormat::Bits6 => Self::Affine(6),
            QuantizedFormat::Bits8 => Self::Affine(8),
            QuantizedFormat::Mxfp4 => Self::Mxfp4,
            QuantizedFormat::Fp8 => Self::Fp8,
        }
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Device {
    Cpu,
    Gpu,
}

impl From<Device> for lorafuse::mlx::Device {
    fn from(device: Device) -> Self {
        match device {
            Device::Cpu => Self::Cpu,
            Device::Gpu => Self::Gpu,
        }
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Dialect {
    Peft,
    #[value(alias = "mlx-lm")]
    Mlx,
    /// One file for llama.cpp and Ollama; --model must be the GGUF base
    Gguf,
    /// One file for ComfyUI and most other image tools
    Kohya,
    /// A folder for diffusers, or one file if the output is named as one
    Diffusers,
}

impl From<Dialect> for lorafuse::Dialect {
    fn from(dialect: Dialect) -> Self {
        match dialect {
            Dialect::Peft => Self::Peft,
            Dialect::Mlx => Self::MlxLm,
            Dialect::Gguf => Self::Gguf,
            Dialect::Kohya => Self::Kohya,
            Dialect::Diffusers => Self::Diffusers,
        }
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub enum BlendMethod {
    /// The exact weighted sum
    Sum,
    /// Keep each update's largest values, and average those whose signs agree
    Ties,
    /// Keep values at random, rescale them, and sum
    Dare,
}

pub fn bits(text: &str) -> Result<usize, &'static str> {
    text.parse()
        .ok()
        .filter(|bits| [2, 3, 4, 5, 6, 8].contains(bits))
        .ok_or("MLX has widths of 2, 3, 4, 5, 6 and 8 bits")
}

pub fn group_size(text: &str) -> Result<usize, &'static str> {
    text.parse()
        .ok()
        .filter(|size| [32, 64, 128].contains(size))
        .ok_or("MLX has groups of 32, 64 and 128 values")
}

pub fn rename(text: &str) -> Result<(String, String), &'static str> {
    let pair = text.split_once('=').filter(|(from, _)| !from.is_empty());
    pair.map(|(from, to)| (from.into(), to.into()))
        .ok_or("expected FROM=TO, such as student.model=model")
}

pub fn share(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|share| (0.0..=1.0).contains(share))
        .ok_or("expected a number from 0 to 1, such as 0.1 for a tenth")
}

pub fn positive_share(text: &str) -> Result<f64, &'static str> {
    share(text)
        .ok()
        .filter(|share| *share > 0.0)
        .ok_or("expected a number above 0 and at most 1, such as 0.9")
}

pub fn threads() -> RangedI64ValueParser<u16> {
    clap::value_parser!(u16).range(1..=1024)
}

pub fn seconds(text: &str) -> Result<Duration, &'static str> {
    text.parse()
        .ok()
        .filter(|seconds| (1e-3..=1e7).contains(seconds))
        .map(Duration::from_secs_f64)
        .ok_or("expected a number of seconds from 0.001 to 10000000")
}

fn ascending(text: &str, separator: &str) -> Option<(usize, usize)> {
    let (low, high) = text.split_once(separator)?;
    Some((low.parse().ok()?, high.parse().ok()?)).filter(|(low, high)| low < high)
}

pub fn stage(text: &str) -> Result<(usize, usize), &'static str> {
    ascending(text, "/").ok_or("expected I/N with I from 0 to N - 1, such as 0/4")
}

pub fn layers(text: &str) -> Result<Range<usize>, &'static str> {
    ascending(text, "..")
        .map(|(first, end)| first..end)
        .ok_or("expected FIRST..END with END past FIRST, such as 0..8")
}
