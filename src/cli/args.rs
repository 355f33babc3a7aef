//! The command line.

use std::ffi::OsString;
use std::ops::Range;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueEnum};

#[derive(Parser)]
#[command(name = "lorafuse", version, about = "Fuses LoRA-family adapters into base model weights")]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Write a checkpoint with the adapters fused in
    Fuse(FuseArgs),
}

/// The base and the adapters.
#[derive(Args)]
pub struct InputArgs {
    /// The base model's folder
    #[arg(long, value_name = "MODEL")]
    pub model: PathBuf,
    /// An adapter's folder or weights file, and a scale that multiplies its own; repeatable
    #[arg(long, value_name = "ADAPTER[:SCALE]", required = true)]
    pub adapter: Vec<OsString>,
    /// Read the adapter's config as if it lacked this field; repeatable
    #[arg(long, value_name = "NAME")]
    pub ignore_config_field: Vec<String>,
    /// What to do about GPT-2's Conv1D weights, which are stored transposed
    #[arg(long, value_enum, default_value = "auto")]
    pub conv1d: Conv1d,
}

/// What the result is to be.
#[derive(Args)]
pub struct ResultArgs {
    /// Store every float tensor as this type
    #[arg(long, value_enum)]
    pub dtype: Option<Dtype>,
    /// Make a quantised base dense
    #[arg(long)]
    pub dequantize: bool,
    /// Store the quantised weights that change with this many bits: 2, 3, 4, 5, 6 or 8
    #[arg(long, value_name = "N", conflicts_with = "dequantize", value_parser = bits)]
    pub bits: Option<u8>,
    /// Only stage I of N of the layers, counting from 0
    #[arg(long, value_name = "I/N", value_parser = stage)]
    pub stage: Option<(usize, usize)>,
    /// Only the layers from FIRST up to, but not including, END
    #[arg(long, value_name = "FIRST..END", conflicts_with = "stage", value_parser = layers)]
    pub layers: Option<Range<usize>>,
}

#[derive(Args)]
pub struct FuseArgs {
    #[command(flatten)]
    pub inputs: InputArgs,
    /// The folder to write
    #[arg(long, value_name = "DIR")]
    pub output: PathBuf,
    /// Replace the output if it is a checkpoint folder
    #[arg(long)]
    pub overwrite: bool,
    #[command(flatten)]
    pub result: ResultArgs,
    /// Fail, and write nothing, if rounding keeps less than this share of any tensor's update
    #[arg(long, value_name = "SHARE", value_parser = share)]
    pub min_retained: Option<f64>,
    /// Where to compute
    #[arg(long, value_enum, default_value = "cpu")]
    pub device: Device,
    /// How many threads to use [default: one for each core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub threads: Option<u16>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Conv1d {
    /// Fuse a PEFT adapter and refuse an mlx-lm one
    Auto,
    /// Refuse both
    Refuse,
    /// Fuse both, in the stored orientation
    Transpose,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Dtype {
    F32,
    F16,
    Bf16,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Device {
    Cpu,
    Gpu,
}

fn bits(text: &str) -> Result<u8, &'static str> {
    text.parse()
        .ok()
        .filter(|bits| [2, 3, 4, 5, 6, 8].contains(bits))
        .ok_or("MLX has widths of 2, 3, 4, 5, 6 and 8 bits")
}

fn share(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|share| (0.0..=1.0).contains(share))
        .ok_or("expected a number from 0 to 1, such as 0.9")
}

fn ascending(text: &str, separator: &str) -> Option<(usize, usize)> {
    let (low, high) = text.split_once(separator)?;
    Some((low.parse().ok()?, high.parse().ok()?)).filter(|(low, high)| low < high)
}

fn stage(text: &str) -> Result<(usize, usize), &'static str> {
    ascending(text, "/").ok_or("expected I/N with I from 0 to N - 1, such as 0/4")
}

fn layers(text: &str) -> Result<Range<usize>, &'static str> {
    ascending(text, "..")
        .map(|(first, end)| first..end)
        .ok_or("expected FIRST..END with END past FIRST, such as 0..8")
}
