//! `lorafuse verify`.

use lorafuse::{Source, Summary};

use super::args::VerifyArgs;
use super::describe;
use super::frontend::Frontend;
use super::inputs::Opening;
use super::outcome::{Outcome, Text};
use super::terminal::counted;

pub fn run(args: &VerifyArgs, frontend: &dyn Frontend) -> Outcome {
    let need = &args.part.need();
    let source = Source::parse(&args.fused)?;
    let mut opening = Opening::of(frontend, &args.inputs, need)?;
    let fused = opening.open_model(Ok(source), need);
    let mut fusion = args.inputs.fusion().dequantize(args.dequantize);
    if let Some(threads) = args.threads {
        fusion = fusion.threads(threads.into());
    }
    let planned = opening.plan(fusion, &args.part)?;
    let fused = fused.expect("planning fails if any input did not open");
    let verification = planned.plan.verify_with(
        &planned.base.item,
        &fused.item,
        &frontend.run_options("Comparing"),
    )?;

    let mut text = Text::default();
    let is_or_not = if verification.passed() { "is" } else { "is NOT" };
    text.line(format_args!(
        "{} {is_or_not} the model with the {} fused in: {} compared",
        fused.source,
        if planned.adapters.len() == 1 { "adapter" } else { "adapters" },
        counted(verification.compared(), "weight"),
    ));
    describe::inputs(&mut text, &planned);
    if let Some(median) = verification.median_retained() {
        text.fact("retained", format_args!("median {median:.3}"));
    }

    let sources = describe::sources(Some(&planned.base), &planned.adapters);
    let summary = Summary::of_verification(
        &sources,
        &planned.plan,
        &fused.source,
        &fused.item,
        &verification,
    )
    .with_warnings(&planned.warnings);
    if verification.passed() {
        return Ok(frontend.success(&text, summary));
    }
    let count = counted(summary.problems().len(), "problem");
    Ok(frontend.faults(&text, summary, &format!("{} has {count}, worst first:", fused.source)))
}
