//! `lorafuse verify`.

use lorafuse::{Checkpoint, Finding};
use serde_json::json;

use super::args::VerifyArgs;
use super::describe;
use super::inputs::{Need, Opening};
use super::outcome::{Failure, Outcome, json_name};
use super::source::Source;
use super::terminal::{counted, printable};

/// How many findings are shown as text.
const SHOWN: usize = 10;

pub fn run(args: &VerifyArgs) -> Result<Outcome, Failure> {
    let need = Need::Weights(&args.part);
    let source = Source::of(&args.fused)?;
    let mut opening = Opening::of(&args.inputs, need)?;
    let fused = opening.open_model(Ok(source), need);
    // Small-float formats can only be fused dense. The storage that counts is the fused model's own.
    let has_small_floats = opening.base.iter().any(|base| {
        let weights = base.item.catalog().quantized_weights().unwrap_or_default();
        weights.values().any(|format| format.mode() != "affine")
    });
    let mut fusion = args.inputs.fusion().dequantize(has_small_floats);
    if let Some(threads) = args.threads {
        fusion = fusion.threads(threads.into());
    }
    let planned = opening.plan(fusion, &args.part)?;
    let fused = fused.expect("planning fails if any input did not open");
    let verification = planned.plan.verify(&planned.base.item, &fused.item)?;

    let mut outcome = Outcome::default();
    let verdict = if verification.passed() { "is" } else { "is NOT" };
    outcome.line(format_args!(
        "{} {verdict} the model with the {} fused in: {} compared",
        fused.source,
        if planned.adapters.len() == 1 { "adapter" } else { "adapters" },
        counted(verification.compared(), "weight"),
    ));
    outcome.set("fused", fused.source.to_string());
    outcome.set("compared", verification.compared());
    describe::inputs(&mut outcome, &planned);
    if let Some(median) = verification.median_retained() {
        outcome.fact("retained", format_args!("median {median:.3}"));
    }
    outcome.set("median_retained", verification.median_retained());

    // What the plan assumes, the verification assumes too.
    let of_plan = planned.plan.report().warnings().iter();
    let of_models = [&planned.base.item, &fused.item].into_iter().flat_map(Checkpoint::warnings);
    outcome.warnings.extend(of_plan.chain(of_models).chain(verification.warnings()).cloned());
    if verification.passed() {
        return Ok(outcome);
    }
    let problems = verification.findings().iter().map(|finding| {
        json!({
            "kind": json_name(finding.kind()),
            "subject": finding.subject(),
            "message": finding.message(),
            "retained": finding.retained(),
        })
    });
    let message = worst(&fused.source, verification.findings());
    Err(Failure::Found { outcome: Box::new(outcome), message, problems: problems.collect() })
}

fn worst(fused: &Source, findings: &[Finding]) -> String {
    let count = counted(findings.len(), "problem");
    let mut lines = vec![printable(&format!("{fused} has {count}, worst first:"))];
    lines.extend(findings.iter().take(SHOWN).map(|finding| finding.message().into()));
    let rest = findings.len().saturating_sub(SHOWN);
    lines.extend((rest > 0).then(|| format!("and {rest} more; --json lists them all")));
    lines.join("\n  - ")
}
