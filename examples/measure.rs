//! The probe that bench/speed.py runs. Each command prints one JSON object.

use std::collections::BTreeSet;
use std::hint::black_box;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use lorafuse::{Adapter, Checkpoint, Fusion, Layer, Split, Stage, WeightMap};
use serde_json::{Value, json};

const WIDTH: usize = 4096;
const RANK: usize = 16;
const SCALE: f32 = 2.0;

/// Times the library in memory.
#[derive(Parser)]
enum Command {
    /// Load a model, or one stage of it, with or without an adapter
    Load {
        model: PathBuf,
        #[arg(long)]
        adapter: Option<PathBuf>,
        #[arg(long, value_name = "I/N")]
        stage: Option<String>,
    },
    /// Apply one layer to one vector, and do the same with two scalar loops
    Apply,
}

fn main() -> Result<()> {
    let figures = match Command::parse() {
        Command::Load { model, adapter, stage } => load(&model, adapter, stage)?,
        Command::Apply => apply()?,
    };
    println!("{figures}");
    Ok(())
}

fn load(model: &Path, adapter: Option<PathBuf>, stage: Option<String>) -> Result<Value> {
    let (read_before, start) = (bytes_read(), Instant::now());
    let checkpoint = Checkpoint::open(model)?;
    let mut fusion = Fusion::new();
    if let Some(adapter) = &adapter {
        fusion = fusion.adapter(&Adapter::open(adapter)?, 1.0);
    }
    if let Some(stage) = stage {
        let (index, count) = stage.split_once('/').context("a stage is I/N")?;
        let stage = Stage::split(checkpoint.catalog(), index.parse()?, count.parse()?, Split::Even);
        fusion = fusion.stage(stage?);
    }
    let weights = fusion.plan(checkpoint.catalog())?.load(&checkpoint)?;
    let seconds = start.elapsed().as_secs_f64();
    let read = bytes_read().zip(read_before).map(|(after, before)| after - before);
    Ok(json!({
        "seconds": seconds,
        "bytes_read": read,
        "bytes_held": weights.iter().map(|(_, tensor)| tensor.bytes().len()).sum::<usize>(),
        "factor_bytes": adapter.map_or(Ok(0), |adapter| factor_bytes(&adapter, &weights))?,
    }))
}

/// What the kernel says that this process has read. Only Linux says.
fn bytes_read() -> Option<u64> {
    let counters = std::fs::read_to_string("/proc/self/io").ok()?;
    counters.lines().find_map(|line| line.strip_prefix("rchar: ")?.parse().ok())
}

/// The stored size of a PEFT adapter's factors for these weights, from the header of its file.
fn factor_bytes(adapter: &Path, weights: &WeightMap) -> Result<usize> {
    let mut file = std::fs::File::open(adapter.join("adapter_model.safetensors"))?;
    let mut length = [0; 8];
    file.read_exact(&mut length)?;
    let header = std::io::BufReader::new(file.take(u64::from_le_bytes(length)));
    let header: safetensors::tensor::Metadata = serde_json::from_reader(header)?;
    let modules: BTreeSet<_> =
        weights.iter().filter_map(|(name, _)| name.strip_suffix(".weight")).collect();
    let is_held = |key: &str| {
        let module = key.trim_start_matches("base_model.model.").split(".lora_").next();
        module.is_some_and(|module| modules.contains(module))
    };
    let held = header.tensors().into_iter().filter(|(key, _)| is_held(key));
    Ok(held.map(|(_, info)| info.data_offsets.1 - info.data_offsets.0).sum())
}

fn apply() -> Result<Value> {
    let wave =
        |count, step: f32| -> Vec<_> { (0..count).map(|at| (at as f32 * step).sin()).collect() };
    let (a, b, input) = (wave(RANK * WIDTH, 0.37), wave(WIDTH * RANK, 1.13), wave(WIDTH, 0.371));
    let layer = Layer::new(&a, &b, RANK, SCALE)?;
    let mut hidden = vec![0.0; RANK];

    let (mut theirs, mut ours) = (vec![0.0; WIDTH], vec![0.0; WIDTH]);
    scalar_loops(&a, &b, &input, &mut hidden, &mut theirs);
    layer.apply(&input, &mut ours)?;
    let size = theirs.iter().fold(0.0, |most: f32, value| most.max(value.abs()));
    let agree = theirs.iter().zip(&ours).all(|(theirs, ours)| (theirs - ours).abs() < 1e-4 * size);
    ensure!(agree, "the two methods give different results");

    let scalar_seconds = seconds_per_call(|| {
        let (hidden, output) = black_box((&mut hidden[..], &mut theirs[..]));
        scalar_loops(black_box(&a), black_box(&b), black_box(&input), hidden, output);
        Ok(())
    })?;
    let lorafuse_seconds =
        seconds_per_call(|| Ok(layer.apply(black_box(&input), black_box(&mut ours))?))?;
    Ok(json!({"scalar_seconds": scalar_seconds, "lorafuse_seconds": lorafuse_seconds}))
}

/// `output += SCALE * B.(A.x)`, as one would first write it.
fn scalar_loops(a: &[f32], b: &[f32], input: &[f32], hidden: &mut [f32], output: &mut [f32]) {
    let dot = |row: &[f32], x: &[f32]| row.iter().zip(x).map(|(w, x)| w * x).sum::<f32>();
    for (value, row) in hidden.iter_mut().zip(a.chunks_exact(input.len())) {
        *value = dot(row, input);
    }
    for (value, row) in output.iter_mut().zip(b.chunks_exact(hidden.len())) {
        *value += SCALE * dot(row, hidden);
    }
}

/// The median over batches of calls.
fn seconds_per_call(mut call: impl FnMut() -> Result<()>) -> Result<f64> {
    const BATCHES: usize = 101;
    const CALLS: u32 = 20;
    let mut times = Vec::new();
    for _ in 0..BATCHES {
        let start = Instant::now();
        (0..CALLS).try_for_each(|_| call())?;
        times.push(start.elapsed() / CALLS);
    }
    times.sort();
    Ok(times[BATCHES / 2].as_secs_f64())
}
