//! An engine that has an MLX of its own. `fuse.rs` is the part to copy into yours.

mod check;
mod fuse;
mod mlx;
mod model;

use std::env;
use std::ops::Range;
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use lorafuse::{Adapter, Form};
use model::Model;

const USAGE: &str = "usage: engine MODEL ADAPTER [FIRST..END], for a model that is not converted \
                     to MLX; or engine check, in examples/tiny";

fn main() -> Result<()> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    match &arguments[..] {
        [word] if word == "check" => check::run(),
        [model, adapter] => run(model, adapter, None),
        [model, adapter, layers] => {
            let (first, end) = layers.split_once("..").context(USAGE)?;
            run(model, adapter, Some(first.parse()?..end.parse()?))
        }
        _ => bail!(USAGE),
    }
}

/// Loads a model or some of its layers, fuses, and prints what that took as JSON.
fn run(folder: &str, adapter: &str, layers: Option<Range<usize>>) -> Result<()> {
    let mut model = Model::open(Path::new(folder), layers)?;
    model.arrays.values().try_for_each(|array| mlx::evaluate(array))?;
    let map_bytes: usize = model.arrays.values().map(|array| mlx::byte_len(array)).sum();

    let start = Instant::now();
    let report = fuse::fuse(&mut model, Form::Original, &Adapter::open(adapter)?, 1.0)?;
    let seconds = start.elapsed().as_secs_f64();
    report.warnings().iter().for_each(|warning| eprintln!("warning: {warning}"));

    let changed = report.tensors().iter().map(|tensor| mlx::byte_len(&model.arrays[tensor.name()]));
    let changed_bytes: usize = changed.sum();
    println!(r#"{{"seconds":{seconds},"map_bytes":{map_bytes},"changed_bytes":{changed_bytes}}}"#);
    Ok(())
}
