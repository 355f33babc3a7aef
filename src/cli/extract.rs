//! `lorafuse extract`.

use indicatif::DecimalBytes;
use lorafuse::{ExtractOptions, InputNames, Need, RunOptions, Source, Summary};

use super::args::ExtractArgs;
use super::describe;
use super::frontend::Frontend;
use super::inputs::Opening;
use super::outcome::{Failure, Outcome, Text};
use super::terminal::counted;

pub fn run(args: &ExtractArgs, frontend: &dyn Frontend) -> Outcome {
    let rank = args
        .rank
        .chosen()
        .ok_or_else(|| Failure::usage("--rank <N> or --energy <SHARE> is required"))?;
    // Both are parsed first, so that a mistyped path is found before the other model is fetched.
    let sources = [Source::parse(&args.model)?, Source::parse(&args.tuned)?];
    let mut opening =
        Opening { adapters: Vec::new(), base: None, errors: Vec::new(), inputs: frontend.inputs() };
    let [Some(base), Some(tuned)] = sources.map(|it| opening.open_model(Ok(it), &Need::weights()))
    else {
        return Err(Failure::Refused(opening.errors));
    };
    let run = RunOptions::new()
        .progress(frontend.progress("Extracting"))
        .cancel_on(frontend.stop_flag()?);
    let options =
        ExtractOptions::new().overwrite(args.overwrite).declare_base(&base.source).run(run);
    let options = args.threads.map(usize::from).into_iter().fold(options, ExtractOptions::threads);
    let report = lorafuse::extract(&base.item, &tuned.item, rank, &args.output, &options)?;
    // This erases the progress bar.
    drop(options);

    let mut text = Text::default();
    text.line(format_args!(
        "Extracted an adapter for PEFT to {} ({}): {}, rank {}",
        args.output.display(),
        DecimalBytes(report.bytes()),
        counted(report.modules(), "module"),
        report.rank(),
    ));
    text.fact("model", &base.source);
    text.fact("tuned", &tuned.source);
    describe::approximations(&mut text, &report);
    if !report.whole().is_empty() {
        let modules =
            report.whole().iter().map(|name| name.strip_suffix(".weight").unwrap_or(name));
        text.fact("whole", describe::targets(modules));
    }
    let sources = InputNames::new().model(&base.source, &base.item);
    let summary = Summary::of_extraction(&sources, &tuned.source, &report, &args.output);
    Ok(frontend.success(&text, summary.with_warnings(opening.inputs.warnings())))
}
