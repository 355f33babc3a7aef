//! `lorafuse check`.

use indicatif::DecimalBytes;
use lorafuse::Action;

use super::args::CheckArgs;
use super::describe;
use super::inputs::{Need, Opening};
use super::outcome::{Failure, Outcome};
use super::terminal::{counted, listed};

pub fn run(args: &CheckArgs) -> Result<Outcome, Failure> {
    let mut opening = Opening::of(&args.inputs, Need::Headers)?;
    let values = opening.adapters.iter().map(|(adapter, _)| adapter.item.check_values());
    opening.errors.extend(values.filter_map(Result::err));
    let planned = opening.plan(args.result.storage(args.inputs.fusion()), &args.result.part)?;
    let report = planned.plan.report();

    let mut outcome = Outcome::default();
    outcome.line(format_args!(
        "No problems: fusing would change {} and write {}",
        counted(report.tensors().len(), "tensor"),
        DecimalBytes(report.bytes()),
    ));
    describe::inputs(&mut outcome, &planned);
    describe::layout(&mut outcome, report.layout(), report.layout_evidence());
    let names = |action| {
        let tensors = report.tensors().iter().filter(move |tensor| tensor.action() == action);
        Some(tensors.map(|tensor| tensor.name()).collect::<Vec<_>>()).filter(|all| !all.is_empty())
    };
    if let Some(names) = names(Action::Updated) {
        let modules = names.into_iter().map(|name| name.trim_end_matches(".weight"));
        outcome.fact("updated", describe::targets(modules));
    }
    for (label, action) in [("replaced", Action::Replaced), ("added", Action::Added)] {
        if let Some(names) = names(action) {
            outcome.fact(label, listed(names));
        }
    }
    describe::changes(&mut outcome, report);
    outcome.warnings.extend_from_slice(planned.base.item.warnings());
    Ok(outcome)
}
