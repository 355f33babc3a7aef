//! `lorafuse fuse`.

use std::path::{Path, PathBuf};
use std::time::Instant;

use indicatif::DecimalBytes;
use lorafuse::distributed::Group;
use lorafuse::{Fusion, Report, TensorReport};
use serde_json::Value;

use super::args::{FuseArgs, MlxLmArgs};
use super::inputs::{Need, Opening, Planned};
use super::outcome::{Failure, Outcome};
use super::terminal::{counted, listed, rounded};
use super::{describe, signals};

const MLX_LM_OUTPUT: &str = "fused_model";

pub fn run(args: &FuseArgs) -> Result<Outcome, Failure> {
    let started = Instant::now();
    refuse_missing_features(&args.mlx_lm)?;
    let output = match &args.output {
        Some(output) => output,
        // Only a line in mlx-lm's spelling gets its default.
        None if args.inputs.adapters.adapter.is_empty() => Path::new(MLX_LM_OUTPUT),
        None => return Err(Failure::usage("--output <DIR> is required")),
    };
    // Joined first, so that the others learn at once of a process that fails to open its inputs.
    let group = args.distributed.then(|| Group::join(args.peer_timeout)).transpose()?;
    let is_first = group.as_ref().is_none_or(|group| group.rank() == 0);
    let part = &args.result.part;
    let planned = Opening::of(&args.inputs, Need::Weights(part))?.plan(fusion(args), part)?;
    let (plan, base) = (&planned.plan, &planned.base.item);
    let options = signals::interruptible(args.overwrite, is_first)?;
    let report = match &group {
        Some(group) => group.export(plan, base, output, &options)?,
        None => plan.export(base, output, &options)?,
    };
    if !is_first {
        return Ok(Outcome::silent());
    }
    let mut outcome = summary(&planned, &report, output, started.elapsed().as_secs_f64());
    group.iter().for_each(|group| outcome.fact("processes", group.size()));
    outcome.set("processes", group.as_ref().map_or(1, Group::size));
    Ok(outcome)
}

fn refuse_missing_features(args: &MlxLmArgs) -> Result<(), Failure> {
    let upload = "fuse, and then run `hf upload` on the output";
    let gguf = "fuse, and then run llama.cpp's convert_hf_to_gguf.py on the output";
    let flags = [
        ("--upload-repo", args.upload_repo.is_some(), upload),
        ("--hf-path", args.hf_path.is_some(), upload),
        ("--export-gguf", args.export_gguf, gguf),
        ("--gguf-path", args.gguf_path.is_some(), gguf),
    ];
    match flags.iter().find(|(_, is_given, _)| *is_given) {
        Some((flag, _, remedy)) => {
            Err(Failure::usage(format_args!("lorafuse does not have mlx-lm's {flag}; {remedy}")))
        }
        None => Ok(()),
    }
}

fn fusion(args: &FuseArgs) -> Fusion {
    let mut fusion = args.result.storage(args.inputs.fusion()).device(args.device.into());
    if let Some(share) = args.min_retained {
        fusion = fusion.min_retained(share);
    }
    if let Some(threads) = args.threads {
        fusion = fusion.threads(threads.into());
    }
    fusion
}

fn summary(planned: &Planned, report: &Report, output: &Path, seconds: f64) -> Outcome {
    let mut outcome = Outcome::default();
    outcome.line(format_args!(
        "Fused {} into {} ({}) in {seconds:.2} s",
        counted(report.tensors().len(), "tensor"),
        output.display(),
        DecimalBytes(report.bytes()),
    ));
    outcome.set("output", describe::path_json(output));
    outcome.set("seconds", seconds);
    describe::inputs(&mut outcome, planned);

    let (median, worst) = (report.median_retained(), report.least_retained_tensor());
    let least = worst.and_then(TensorReport::retained);
    if let (Some(median), Some(least), Some(worst)) = (median, least, worst) {
        let name = worst.name();
        outcome.fact("retained", format_args!("median {median:.3}, least {least:.3} in {name}"));
    }
    if let Some(error) = report.median_rounding_error() {
        outcome.fact("rounding", format_args!("median error {} times the update", rounded(error)));
    }
    outcome.set("median_rounding_error", report.median_rounding_error());
    outcome.set("median_retained", median);
    outcome.set("least_retained", least);

    let mut files = |label, field, paths: &[PathBuf]| {
        if !paths.is_empty() {
            outcome.fact(label, listed(paths.iter().map(|path| path.display())));
        }
        outcome.set(field, Value::from_iter(paths.iter().map(|path| describe::path_json(path))));
    };
    files("from adapter", "from_adapter", report.files_from_adapter());
    files("left out", "left_out", report.files_left_out());
    describe::changes(&mut outcome, report);
    outcome
}
