//! GPT-2 as a pipeline: each process loads one stage, with the adapter fused in, and passes its
//! hidden states to the next through MLX.
//!
//! ```sh
//! cargo build --release --example pipeline
//! mlx.launch --backend ring --hosts 127.0.0.1 -n 2 -- \
//!     target/release/examples/pipeline --model gpt2 --adapter my-adapter --prompt "Once"
//! ```

#[expect(dead_code, reason = "a stage runs its own layers, and not the whole model's")]
mod gpt2;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use gpt2::Gpt2;
use lorafuse::distributed::{self, Group};
use lorafuse::{Adapter, Checkpoint, DType, Fusion, Split, Tensor};

/// Prints GPT-2's greedy continuation of a prompt, on rank 0.
#[derive(Parser)]
struct Arguments {
    /// A GPT-2 checkpoint folder
    #[arg(long, value_name = "DIR")]
    model: PathBuf,
    /// An adapter to fuse in
    #[arg(long, value_name = "DIR")]
    adapter: Option<PathBuf>,
    /// The text to continue
    #[arg(long, value_name = "TEXT")]
    prompt: String,
    /// How many tokens to generate
    #[arg(long, value_name = "N", default_value_t = 20)]
    count: usize,
}

fn main() {
    if let Err(error) = run(&Arguments::parse()) {
        eprintln!("error: {error:#}");
        distributed::exit(1);
    }
}

fn run(arguments: &Arguments) -> Result<()> {
    let group = Group::join(Duration::from_secs(60))?;
    let (rank, last) = (group.rank(), group.size() - 1);
    let checkpoint = Checkpoint::open(&arguments.model)?;
    let stage = group.stage(checkpoint.catalog(), Split::Even)?;
    let layers = stage.layer_range().context("a split stage has layers")?;
    let mut fusion = Fusion::new().stage(stage);
    if let Some(adapter) = &arguments.adapter {
        fusion = fusion.adapter(&Adapter::open(adapter)?, 1.0);
    }
    let plan = fusion.plan(checkpoint.catalog())?;
    group.agree(&plan)?;
    let weights = plan.load(&checkpoint)?;
    eprintln!("rank {rank} holds layers {layers:?}: {} tensors", weights.len());

    let tokenizer = tiktoken_rs::r50k_base()?;
    let mut tokens = tokenizer.encode_with_special_tokens(&arguments.prompt);
    ensure!(!tokens.is_empty(), "the prompt is empty");
    let (mut model, prompt_len, mut seen) = (Gpt2::new(&weights)?, tokens.len(), 0);
    for _ in 0..arguments.count {
        let input = match rank {
            0 => model.embed(&tokens[seen..], seen)?,
            _ => group.recv(rank - 1)?.to_array()?,
        };
        let hidden = model.run(input, layers.clone())?;
        if rank == last {
            let token = model.head(&hidden)?.to_le_bytes();
            group.send(&Tensor::from_bytes(DType::U32, &[], &token)?, 0)?;
        } else {
            group.send(&hidden.eval()?, rank + 1)?;
        }
        if rank == 0 {
            seen = tokens.len();
            tokens.push(u32::from_le_bytes(group.recv(last)?.bytes().try_into()?));
        }
    }
    if rank == 0 {
        println!("{}", String::from_utf8_lossy(&tokenizer.decode_bytes(&tokens[prompt_len..])?));
    }
    Ok(())
}
