//! `lorafuse convert`.

use indicatif::DecimalBytes;
use lorafuse::{Adapter, Dialect, SaveOptions};
use serde_json::Value;

use super::args::ConvertArgs;
use super::describe;
use super::inputs::{Need, Opening};
use super::outcome::{Failure, Outcome};
use super::source::Source;
use super::terminal::counted;

pub fn run(args: &ConvertArgs) -> Result<Outcome, Failure> {
    let mut opening = Opening::of_adapters(&args.adapters)?;
    if let Some(model) = &args.model {
        // Saving compares any whole tensor of an adapter with the base's own.
        let mut methods = opening.adapters.iter().flat_map(|(it, _)| it.item.info().methods());
        let whole = Default::default();
        let needs_values = methods.any(|method| *method == lorafuse::Method::Whole);
        let need = if needs_values { Need::Weights(&whole) } else { Need::Headers };
        opening.base = opening.open_model(Source::of(model), need);
    }
    let Opening { adapters, base, errors, hub } = opening;
    if !errors.is_empty() {
        return Err(Failure::Refused(errors));
    }
    let mut options = SaveOptions::new().overwrite(args.overwrite);
    if let Some(base) = &base {
        options = options.base(&base.item);
    }
    let parts: Vec<_> = adapters.iter().map(|(adapter, scale)| (&adapter.item, *scale)).collect();
    let dialect = Dialect::from(args.to);
    let report = Adapter::blend(&parts)?.save(&args.output, dialect, &options)?;

    let mut outcome = Outcome::default();
    outcome.line(format_args!(
        "Wrote an adapter for {dialect} to {} ({}): {}, rank {}",
        args.output.display(),
        DecimalBytes(report.bytes()),
        counted(report.modules(), "module"),
        report.rank(),
    ));
    outcome.set("output", describe::path_json(&args.output));
    outcome.set("dialect", describe::dialect_json(dialect));
    outcome.set("modules", report.modules());
    outcome.set("rank", report.rank());
    outcome.set("bytes", report.bytes());
    base.iter().for_each(|base| outcome.fact("model", &base.source));
    outcome.set("model", base.map_or(Value::Null, |base| base.source.to_string().into()));
    describe::adapters(&mut outcome, &adapters);
    outcome.warnings = [&hub.warnings, report.warnings()].concat();
    Ok(outcome)
}
