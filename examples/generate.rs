//! Greedy decoding with GPT-2, with an adapter fused in as the model loads.
//!
//! ```sh
//! cargo run --release --example generate -- --model gpt2 --adapter my-adapter --prompt "Once" --count 12
//! ```

mod gpt2;

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Parser;
use gpt2::Gpt2;
use lorafuse::{Checkpoint, Fusion, HotSwap, Slot, WeightMap};

/// Prints GPT-2's greedy continuation of a prompt.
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
    /// Then unload the adapter, and continue the prompt again
    #[arg(long, requires = "adapter")]
    unload: bool,
    /// Print the tokens' numbers and not their text
    #[arg(long)]
    ids: bool,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    // This encoding is GPT-2's vocabulary.
    let tokenizer = tiktoken_rs::r50k_base()?;
    let prompt = tokenizer.encode_with_special_tokens(&arguments.prompt);
    ensure!(!prompt.is_empty(), "the prompt is empty");
    let print = |tokens: Vec<u32>| -> Result<()> {
        let text = if arguments.ids {
            format!("{tokens:?}")
        } else {
            String::from_utf8_lossy(&tokenizer.decode_bytes(&tokens)?).into_owned()
        };
        Ok(writeln!(std::io::stdout(), "{text}")?)
    };

    let checkpoint = Checkpoint::open(&arguments.model)?;
    let mut slot = Slot::new(Fusion::new().plan(checkpoint.catalog())?.load(&checkpoint)?);
    if let Some(adapter) = &arguments.adapter {
        slot.load_adapter(adapter, 1.0)?;
    }
    for warning in slot.weights().report().iter().flat_map(|report| report.warnings()) {
        eprintln!("warning: {warning}");
    }
    print(generate(slot.weights(), &prompt, arguments.count)?)?;
    if arguments.unload {
        slot.unload_adapter()?;
        print(generate(slot.weights(), &prompt, arguments.count)?)?;
    }
    Ok(())
}

fn generate(weights: &WeightMap, prompt: &[u32], count: usize) -> Result<Vec<u32>> {
    let mut model = Gpt2::new(weights)?;
    let (mut tokens, mut seen) = (prompt.to_vec(), 0);
    for _ in 0..count {
        let hidden = model.run(model.embed(&tokens[seen..], seen)?, model.layers())?;
        seen = tokens.len();
        tokens.push(model.head(&hidden)?);
    }
    Ok(tokens.split_off(prompt.len()))
}
