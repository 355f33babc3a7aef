//! `lorafuse fuse`.

use std::path::Path;
use std::time::Instant;

use indicatif::DecimalBytes;
use lorafuse::distributed::Group;
use lorafuse::{ExportOptions, HubRepository, Report, RunOptions, Summary};

use super::args::{FuseArgs, MlxLmArgs};
use super::describe;
use super::frontend::Frontend;
use super::inputs::{Opening, Planned};
use super::outcome::{Failure, Outcome, Text};
use super::terminal::counted;

const MLX_LM_OUTPUT: &str = "fused_model";

pub fn run(args: &FuseArgs, frontend: &dyn Frontend) -> Outcome {
    let started = Instant::now();
    refuse_missing_features(&args.mlx_lm)?;
    let output = match &args.output {
        Some(output) => output,
        // A command line without `--adapter` is in mlx-lm's spelling, and gets mlx-lm's default
        // output.
        None if args.inputs.adapters.adapter.is_empty() => Path::new(MLX_LM_OUTPUT),
        None => return Err(Failure::usage("--output <DIR> is required")),
    };
    // The group is joined before the inputs are opened, so that the other processes learn at once
    // if this one cannot open them.
    let group = args.distributed.then(|| Group::join(args.peer_timeout)).transpose()?;
    let is_first = group.as_ref().is_none_or(|group| group.rank() == 0);
    let part = &args.result.part;
    let fusion = args.compute.apply(args.result.storage(args.inputs.fusion()));
    let planned = Opening::of(frontend, &args.inputs, &part.need())?.plan(fusion, part)?;
    let (plan, base) = (&planned.plan, &planned.base.item);
    let is_pipeline = base.path().join("model_index.json").exists();
    if args.upload_repo.is_some() && (base.path().is_file() || is_pipeline) {
        let remedy = "fuse without it, and then run `hf upload` on the output";
        return Err(Failure::usage(format_args!(
            "--upload-repo does not take a GGUF model, a single file or a pipeline; {remedy}"
        )));
    }
    let upload_repo = args.upload_repo.as_ref().filter(|_| is_first);
    let repository = upload_repo.map(|id| HubRepository::create(id, args.private)).transpose()?;
    let stop = frontend.stop_flag()?;
    let mut options = ExportOptions::new().overwrite(args.overwrite).cancel_on(stop.clone());
    if is_first {
        options = options.progress(frontend.progress("Writing"));
    }
    let report = match &group {
        Some(group) => group.export(plan, base, output, &options)?,
        None => plan.export(base, output, &options)?,
    };
    // This erases the progress bar.
    drop(options);
    if !is_first {
        // The first process reports for all.
        return Ok(0);
    }
    let (elapsed, processes) = (started.elapsed(), group.as_ref().map(Group::size));
    let mut text = in_words(&planned, &report, output, elapsed.as_secs_f64());
    processes.iter().for_each(|count| text.fact("processes", count));
    let sources = describe::sources(Some(&planned.base), &planned.adapters);
    let mut summary =
        Summary::of_export(&sources, plan, &report, output, elapsed, processes.unwrap_or(1));
    if let Some(repository) = &repository {
        let options = RunOptions::new().progress(frontend.progress("Uploading")).cancel_on(stop);
        repository.upload(output, &options)?;
        text.fact("uploaded", repository.url());
        summary = summary.with_upload(repository);
    }
    Ok(frontend.success(&text, summary.with_warnings(&planned.warnings)))
}

fn refuse_missing_features(args: &MlxLmArgs) -> Result<(), Failure> {
    let gguf = "give the base's GGUF file as --model and NAME.gguf as --output, or fuse and then run llama.cpp's convert_hf_to_gguf.py on the output";
    let flags = [
        ("--hf-path", args.hf_path.is_some(), "leave it out, as the card names the base by itself"),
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

fn in_words(planned: &Planned, report: &Report, output: &Path, seconds: f64) -> Text {
    let mut text = Text::default();
    text.line(format_args!(
        "Fused {} into {} ({}) in {seconds:.2} s",
        counted(report.tensors().len(), "tensor"),
        output.display(),
        DecimalBytes(report.bytes()),
    ));
    describe::inputs(&mut text, planned);
    describe::retention(&mut text, report);
    describe::changes(&mut text, report);
    text
}
