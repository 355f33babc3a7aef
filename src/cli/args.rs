//! The command line.

use std::ffi::OsString;
use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgAction, Args, Parser, Subcommand, ValueHint};

use super::values::{self, BlendMethod, Conv1dPolicy, Device, Dialect, Dtype, QuantizedFormat};

const EXAMPLES: &str = "\
Examples:
  lorafuse fuse --model base --adapter adapter --output fused
  lorafuse check --model base --adapter adapter
  lorafuse verify --model base --adapter adapter --fused fused
  lorafuse inspect adapter

The exit code is 0 on success, 1 on a refusal or failure, and 2 on wrong usage.";

const FUSE_EXAMPLES: &str = "\
Examples:
  lorafuse fuse --model base --adapter adapter --output fused

  # Into the base that the adapter declares
  lorafuse fuse --adapter adapter --output fused

  # Two adapters, one at half strength, into a revision of a hub model
  lorafuse fuse --model org/name@v2 --adapter style --adapter code:0.5 --output fused

  # Into a dense base, for mlx-lm at 4 bits
  lorafuse fuse --model base --adapter adapter --quantize 4bit --output fused

  # In mlx-lm's spelling, where these two values are the defaults
  lorafuse fuse --model base --adapter-path adapters --save-path fused_model";

const CHECK_EXAMPLES: &str = "\
Examples:
  lorafuse check --model base --adapter adapter
  lorafuse check --model base --adapter adapter --dequantize --json";

const VERIFY_EXAMPLES: &str = "\
Examples:
  lorafuse verify --model base --adapter adapter --fused fused
  lorafuse verify --model base --adapter adapter:0.5 --fused part --stage 0/4";

const INSPECT_EXAMPLES: &str = "\
Examples:
  lorafuse inspect adapter
  lorafuse inspect org/name --json";

const CONVERT_EXAMPLES: &str = "\
Examples:
  lorafuse convert --adapter adapter --to mlx --output adapters --model base
  lorafuse convert --adapter style:0.7 --adapter code:0.3 --to peft --output blend
  lorafuse convert --adapter adapter --to peft --rank 16 --output smaller
  lorafuse convert --adapter style --adapter code --method ties --density 0.5 --to peft --output blend";

const EXTRACT_EXAMPLES: &str = "\
Examples:
  lorafuse extract --model base --tuned tuned --rank 32 --output adapter
  lorafuse extract --model org/base --tuned org/tuned --energy 0.9 --output adapter";

const COMPLETIONS_EXAMPLES: &str = "\
Examples:
  source <(lorafuse completions bash)
  lorafuse completions fish > ~/.config/fish/completions/lorafuse.fish";

/// Clap would hide `--adapter` and `--output` among the options, since mlx-lm's lines may omit them.
fn usage(command: &str, required: &str) -> String {
    format!(
        "lorafuse {command} [--model <MODEL>] --adapter <ADAPTER[:SCALE]>...{required} [OPTIONS]"
    )
}

/// Fuses LoRA-family adapters into base model weights
#[derive(Parser)]
#[command(name = "lorafuse", after_help = EXAMPLES, max_term_width = 100)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// Print one JSON object on stdout, on failure too
    #[arg(long, global = true, help_heading = "Reporting")]
    pub json: bool,
    /// Log what is being done on stderr; twice for more. RUST_LOG is read too
    #[arg(short, long, global = true, action = ArgAction::Count, help_heading = "Reporting")]
    pub verbose: u8,
}

#[derive(Subcommand)]
#[expect(clippy::large_enum_variant, reason = "there is only ever one")]
pub enum Command {
    #[command(flatten)]
    Job(Job),
    /// Print a script that completes this command in a shell
    #[command(after_help = COMPLETIONS_EXAMPLES)]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

/// The subcommands that work on models and adapters.
#[derive(Subcommand)]
pub enum Job {
    /// Write a checkpoint with the adapters fused in
    #[command(after_help = FUSE_EXAMPLES, override_usage = usage("fuse", " --output <DIR>"))]
    Fuse(FuseArgs),
    /// Say what fusing would do, or list every problem; writes nothing
    #[command(after_help = CHECK_EXAMPLES, override_usage = usage("check", ""))]
    Check(CheckArgs),
    /// Check a fused checkpoint, from any tool, against its base and adapters
    #[command(after_help = VERIFY_EXAMPLES, override_usage = usage("verify", " --fused <DIR>"))]
    Verify(VerifyArgs),
    /// Describe an adapter or a model
    #[command(after_help = INSPECT_EXAMPLES)]
    Inspect(InspectArgs),
    /// Write an adapter, or a blend of several, for another tool or at a lower rank
    #[command(after_help = CONVERT_EXAMPLES)]
    #[command(override_usage = usage("convert", " --to <TOOL> --output <DIR>"))]
    Convert(ConvertArgs),
    /// Turn a fine-tuned model into an adapter for PEFT
    #[command(after_help = EXTRACT_EXAMPLES)]
    #[command(
        override_usage = "lorafuse extract --model <MODEL> --tuned <MODEL> <--rank <N>|--energy <SHARE>> --output <DIR> [OPTIONS]"
    )]
    Extract(ExtractArgs),
}

/// The adapters, and how they are read.
#[derive(Args)]
#[command(next_help_heading = "Inputs")]
pub struct AdapterArgs {
    /// An adapter's folder, weights file or hub id, and a scale that multiplies its own; repeatable
    #[arg(long, value_name = "ADAPTER[:SCALE]", value_hint = ValueHint::AnyPath)]
    pub adapter: Vec<OsString>,
    /// mlx-lm's name for --adapter
    #[arg(long, conflicts_with = "adapter", value_name = "ADAPTER[:SCALE]", value_hint = ValueHint::AnyPath)]
    pub adapter_path: Vec<OsString>,
    /// A common guess, to which clap would suggest `--stage`.
    #[arg(long, hide = true, allow_negative_numbers = true)]
    pub scale: Option<String>,
    /// Give the result the tokenizer in this folder, whatever tokenizers the adapters have
    #[arg(long, value_name = "PATH", value_hint = ValueHint::DirPath)]
    pub tokenizer: Option<PathBuf>,
    /// Read the adapter's config as if it lacked this field; repeatable
    #[arg(long, value_name = "NAME")]
    pub ignore_config_field: Vec<String>,
}

/// The base and the adapters.
#[derive(Args)]
#[command(next_help_heading = "Inputs")]
pub struct InputArgs {
    /// The base model: a folder, a GGUF file, an image model's single file, or a hub id as
    /// ORG/NAME[@REVISION][:GGUF_TAG]. Without it, the base that the adapter declares
    #[arg(long, value_name = "MODEL", value_hint = ValueHint::AnyPath)]
    pub model: Option<OsString>,
    #[command(flatten)]
    pub adapters: AdapterArgs,
    /// Rename FROM to TO in the adapter's paths, where no rule matches them with the base's; repeatable
    #[arg(long, value_name = "FROM=TO", value_parser = values::rename)]
    pub rename: Vec<(String, String)>,
    /// What to do about GPT-2's Conv1D weights, which are stored transposed
    #[arg(long, value_enum, value_name = "POLICY", default_value = "auto")]
    pub conv1d: Conv1dPolicy,
}

/// What the result is to be.
#[derive(Args)]
#[command(next_help_heading = "Result")]
pub struct ResultArgs {
    /// Store the f32, f16 and bf16 tensors as this type
    #[arg(long, value_enum)]
    pub dtype: Option<Dtype>,
    /// Make a quantized base dense
    #[arg(long, alias = "de-quantize")]
    pub dequantize: bool,
    /// Store the quantized weights that change with this many bits: 2, 3, 4, 5, 6 or 8
    #[arg(long, value_name = "N", conflicts_with = "dequantize", value_parser = values::bits)]
    pub bits: Option<usize>,
    /// Let a quantized model grow by at most this share, for wider codes where noise harms most
    #[arg(long, value_name = "SHARE", conflicts_with_all = ["dequantize", "bits"], value_parser = values::share)]
    pub max_growth: Option<f64>,
    /// Quantize the result of fusing into a dense base, for mlx-lm or, with fp8, for transformers
    #[arg(long, value_enum, value_name = "FORMAT", conflicts_with_all = ["dequantize", "bits", "max_growth"])]
    pub quantize: Option<QuantizedFormat>,
    /// How many values share a scale in the formats 2bit to 8bit: 32, 64 or 128 [default: 64]
    #[arg(long, value_name = "N", requires = "quantize", value_parser = values::group_size)]
    pub group_size: Option<usize>,
    #[command(flatten)]
    pub part: PartArgs,
}

/// Which part of the model is meant.
#[derive(Args, Default)]
pub struct PartArgs {
    /// Only stage I of N of the layers, counting from 0
    #[arg(long, value_name = "I/N", value_parser = values::stage)]
    pub stage: Option<(usize, usize)>,
    /// Only the layers from FIRST up to, but not including, END
    #[arg(long, value_name = "FIRST..END", conflicts_with = "stage", value_parser = values::layers)]
    pub layers: Option<Range<usize>>,
}

/// How the fusion is computed.
#[derive(Args)]
pub struct ComputeArgs {
    /// Fail, and write nothing, if rounding keeps less than this share of any tensor's update
    #[arg(long, value_name = "SHARE", value_parser = values::share, help_heading = "Result")]
    pub min_retained: Option<f64>,
    /// Where to compute
    #[arg(long, value_enum, default_value = "cpu", help_heading = "Running")]
    pub device: Device,
    /// How many threads to use [default: one for each core]
    #[arg(long, value_name = "N", value_parser = values::threads(), help_heading = "Running")]
    pub threads: Option<u16>,
}

#[derive(Args)]
pub struct FuseArgs {
    #[command(flatten)]
    pub inputs: InputArgs,
    /// The folder to write, or the file if the base is GGUF
    #[arg(long, visible_alias = "save-path", value_name = "DIR", value_hint = ValueHint::DirPath)]
    #[arg(help_heading = "Result")]
    pub output: Option<PathBuf>,
    /// Replace the output if it holds a checkpoint and nothing else
    #[arg(long, help_heading = "Result")]
    pub overwrite: bool,
    #[command(flatten)]
    pub result: ResultArgs,
    #[command(flatten)]
    pub compute: ComputeArgs,
    /// Share the writing among the processes that mlx.launch or mpirun started
    #[arg(long, help_heading = "Running")]
    pub distributed: bool,
    /// How long to wait for a process that is absent, dead or stalled
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = values::seconds)]
    #[arg(requires = "distributed", help_heading = "Running")]
    pub peer_timeout: Duration,
    /// Then publish the output on the Hugging Face hub, in this repository
    #[arg(long, value_name = "ORG/NAME", help_heading = "Uploading")]
    #[arg(conflicts_with_all = ["stage", "layers"])]
    pub upload_repo: Option<String>,
    /// Make that repository private, and refuse one that is public
    #[arg(long, requires = "upload_repo", help_heading = "Uploading")]
    pub private: bool,
    #[command(flatten)]
    pub mlx_lm: MlxLmArgs,
}

/// Flags of `mlx_lm.fuse` that are known here only so that they can be answered by name.
#[derive(Args)]
pub struct MlxLmArgs {
    #[arg(long, hide = true)]
    pub hf_path: Option<OsString>,
    #[arg(long, hide = true)]
    pub export_gguf: bool,
    #[arg(long, hide = true)]
    pub gguf_path: Option<OsString>,
    /// Has no effect, since no code of a model is ever run.
    #[arg(long, hide = true)]
    trust_remote_code: bool,
}

#[derive(Args)]
pub struct CheckArgs {
    #[command(flatten)]
    pub inputs: InputArgs,
    #[command(flatten)]
    pub result: ResultArgs,
}

#[derive(Args)]
pub struct VerifyArgs {
    #[command(flatten)]
    pub inputs: InputArgs,
    /// The checkpoint to check: a folder or a hub id
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    pub fused: OsString,
    /// Expect a dense result of a quantized base; needed only if the fusion needed it
    #[arg(long)]
    pub dequantize: bool,
    #[command(flatten)]
    pub part: PartArgs,
    /// How many threads to use [default: one for each core]
    #[arg(long, value_name = "N", value_parser = values::threads(), help_heading = "Running")]
    pub threads: Option<u16>,
}

#[derive(Args)]
pub struct InspectArgs {
    /// A folder, a weights file, or a hub id as ORG/NAME[@REVISION]
    #[arg(value_hint = ValueHint::AnyPath)]
    pub path: OsString,
    /// Read an adapter's config as if it lacked this field; repeatable
    #[arg(long, value_name = "NAME")]
    pub ignore_config_field: Vec<String>,
}

#[derive(Args)]
pub struct ConvertArgs {
    #[command(flatten)]
    pub adapters: AdapterArgs,
    /// The base model, which shows what the other tool calls each module
    #[arg(long, value_name = "MODEL", value_hint = ValueHint::DirPath)]
    pub model: Option<OsString>,
    /// Rename FROM to TO in the adapter's paths, where no rule matches them with the base's; repeatable
    #[arg(long, value_name = "FROM=TO", value_parser = values::rename, requires = "model")]
    pub rename: Vec<(String, String)>,
    /// The tool that is to load the result
    #[arg(long, value_enum, value_name = "TOOL", help_heading = "Result")]
    pub to: Dialect,
    /// The folder to write, or the file for gguf and kohya
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath, help_heading = "Result")]
    pub output: PathBuf,
    /// Replace the output if it holds an adapter and nothing else
    #[arg(long, help_heading = "Result")]
    pub overwrite: bool,
    #[command(flatten)]
    pub rank: RankArgs,
    /// How the adapters are combined
    #[arg(long, value_enum, default_value = "sum", help_heading = "Result")]
    pub method: BlendMethod,
    /// The share of each update's values that ties or dare keeps
    #[arg(long, value_name = "SHARE", value_parser = values::positive_share, help_heading = "Result")]
    pub density: Option<f64>,
    /// How many threads to cut ranks on [default: one for each core]
    #[arg(long, value_name = "N", value_parser = values::threads(), help_heading = "Running")]
    pub threads: Option<u16>,
}

/// The rank that updates are cut to.
#[derive(Args)]
#[command(next_help_heading = "Result")]
pub struct RankArgs {
    /// Keep the best approximation of this rank
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=65536))]
    pub rank: Option<u32>,
    /// Give each module the least rank that keeps this share of its update's sum of squares
    #[arg(long, value_name = "SHARE", conflicts_with = "rank", value_parser = values::positive_share)]
    pub energy: Option<f64>,
}

#[derive(Args)]
pub struct ExtractArgs {
    /// The base model: a folder, or a hub id as ORG/NAME[@REVISION]
    #[arg(long, value_name = "MODEL", value_hint = ValueHint::DirPath, help_heading = "Inputs")]
    pub model: OsString,
    /// The model that was trained from it
    #[arg(long, value_name = "MODEL", value_hint = ValueHint::DirPath, help_heading = "Inputs")]
    pub tuned: OsString,
    #[command(flatten)]
    pub rank: RankArgs,
    /// The folder to write
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath, help_heading = "Result")]
    pub output: PathBuf,
    /// Replace the output if it holds an adapter and nothing else
    #[arg(long, help_heading = "Result")]
    pub overwrite: bool,
    /// How many threads to use [default: one for each core]
    #[arg(long, value_name = "N", value_parser = values::threads(), help_heading = "Running")]
    pub threads: Option<u16>,
}
