//! `lorafuse check`.

use indicatif::DecimalBytes;
use lorafuse::{Action, Need, Summary};

use super::args::CheckArgs;
use super::describe;
use super::frontend::Frontend;
use super::inputs::Opening;
use super::outcome::{Outcome, Text};
use super::terminal::{counted, listed};

pub fn run(args: &CheckArgs, frontend: &dyn Frontend) -> Outcome {
    let mut opening = Opening::of(frontend, &args.inputs, &Need::headers())?;
    let values = opening.adapters.iter().map(|(adapter, _)| adapter.item.check_values());
    opening.errors.extend(values.filter_map(Result::err));
    let planned = opening.plan(args.result.storage(args.inputs.fusion()), &args.result.part)?;
    planned.plan.check_side_files()?;
    let report = planned.plan.report();

    let mut text = Text::default();
    text.line(format_args!(
        "No problems: fusing would change {} and write {}",
        counted(report.tensors().len(), "tensor"),
        DecimalBytes(report.bytes()),
    ));
    describe::inputs(&mut text, &planned);
    describe::layout(&mut text, report.layout(), report.layout_evidence());
    let names = |action| {
        let tensors = report.tensors().iter().filter(move |tensor| tensor.action() == action);
        Some(tensors.map(|tensor| tensor.name()).collect::<Vec<_>>()).filter(|all| !all.is_empty())
    };
    if let Some(names) = names(Action::Updated) {
        let modules = names.into_iter().map(|name| name.trim_end_matches(".weight"));
        text.fact("updated", describe::targets(modules));
    }
    for (label, action) in [("replaced", Action::Replaced), ("added", Action::Added)] {
        if let Some(names) = names(action) {
            text.fact(label, listed(names));
        }
    }
    describe::changes(&mut text, report);
    let sources = describe::sources(Some(&planned.base), &planned.adapters);
    let summary = Summary::of_check(&sources, &planned.plan);
    Ok(frontend.success(&text, summary.with_warnings(&planned.warnings)))
}
