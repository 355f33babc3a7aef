//! `lorafuse convert`.

use indicatif::DecimalBytes;
use lorafuse::{Adapter, BlendMethod, Dialect, Need, SaveOptions, Source, Summary};

use super::args::ConvertArgs;
use super::describe;
use super::frontend::Frontend;
use super::inputs::Opening;
use super::outcome::{Failure, Outcome, Text};
use super::terminal::counted;
use super::values;

pub fn run(args: &ConvertArgs, frontend: &dyn Frontend) -> Outcome {
    let method = method(args)?;
    let mut opening = Opening::of_adapters(frontend, &args.adapters)?;
    if let Some(model) = &args.model {
        opening.base = opening.open_model(Source::parse(model), &Need::saving());
    }
    let Opening { adapters, base, errors, inputs } = opening;
    if !errors.is_empty() {
        return Err(Failure::Refused(errors));
    }
    let mut options = SaveOptions::new().overwrite(args.overwrite).method(method);
    options = args.rank.chosen().into_iter().fold(options, SaveOptions::rank);
    options = args.threads.map(usize::from).into_iter().fold(options, SaveOptions::threads);
    if args.rank.chosen().is_some() || method != BlendMethod::Sum {
        options = options.progress(frontend.progress("Reducing"));
    }
    for (from, to) in &args.rename {
        options = options.rename(from, to);
    }
    if let Some(base) = &base {
        options = options.base(&base.item);
    }
    options = args.adapters.tokenizer.iter().fold(options, SaveOptions::tokenizer);
    let parts: Vec<_> = adapters.iter().map(|(adapter, scale)| (&adapter.item, *scale)).collect();
    let dialect = Dialect::from(args.to);
    let blend = Adapter::blend(&parts)?;
    let report = blend.save(&args.output, dialect, &options.cancel_on(frontend.stop_flag()?))?;

    let mut text = Text::default();
    text.line(format_args!(
        "Wrote an adapter for {dialect} to {} ({}): {}, rank {}",
        args.output.display(),
        DecimalBytes(report.bytes()),
        counted(report.modules(), "module"),
        report.rank(),
    ));
    base.iter().for_each(|base| text.fact("model", &base.source));
    describe::adapters(&mut text, &adapters);
    describe::approximations(&mut text, &report);
    let sources = describe::sources(base.as_ref(), &adapters);
    let summary = Summary::of_save(&sources, &report, &args.output, dialect);
    Ok(frontend.success(&text, summary.with_warnings(inputs.warnings())))
}

fn method(args: &ConvertArgs) -> Result<BlendMethod, Failure> {
    match (args.method, args.density) {
        (values::BlendMethod::Sum, None) => Ok(BlendMethod::Sum),
        (values::BlendMethod::Ties, Some(density)) => Ok(BlendMethod::Ties { density }),
        (values::BlendMethod::Dare, Some(density)) => Ok(BlendMethod::Dare { density }),
        (_, Some(_)) => Err(Failure::usage("--density needs --method set to ties or dare")),
        (_, None) => Err(Failure::usage("ties and dare need --density <SHARE>, such as 0.5")),
    }
}
