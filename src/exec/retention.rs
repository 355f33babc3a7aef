//! Says how much of each update survived rounding.

use crate::common::error::{Problems, Result, error};
use crate::common::options;
use crate::mlx::kernel::Sums;
use crate::plan::report::Report;
use crate::plan::step::Step;
use crate::plan::step::request::Request;
use crate::plan::{Plan, growth};

/// The report has a warning if a tensor keeps less than this share of its update.
const WARN_BELOW: f64 = 0.9;
/// It also has one if the noise of quantized tensors is typically this many times their update. At 4
/// bits, that is an update of less than about 1% of the weights.
const WARN_ABOVE: f64 = 5.0;
/// Standard deviations by which chance may move the share that a newly quantized weight retains.
const DEVIATIONS: f64 = 5.0;

/// Whether the caller asked for this weight of a dense base to be quantized.
fn is_newly_quantized(plan: &Plan, step: &Step) -> bool {
    plan.options.request.quantize.is_some() && step.to.is_quantized()
}

/// How to store the step's update more exactly.
fn remedy(plan: &Plan, step: &Step) -> String {
    if is_newly_quantized(plan, step) {
        let is_narrow = step.to.quantization().is_some_and(|format| format.bits() < 8);
        let wider = is_narrow.then(|| format!("pass {}, or ", options::quantize_to(8)));
        return format!("{}drop {}", wider.unwrap_or_default(), options::quantize());
    }
    let wanted = match step.to.quantization().map(|format| format.bits() < 8) {
        Some(true) if step.to.updated(Some(8)).is_ok() => {
            format!("{}, or {}", options::bits_of(8), options::dequantize())
        }
        Some(true) => options::dequantize(),
        Some(false) => options::dequantize_to_f32(),
        None => options::dtype_f32(),
    };
    match plan.options.request.max_growth {
        Some(_) => format!("drop {} and pass {wanted}", options::max_growth()),
        None => format!("pass {wanted}"),
    }
}

/// What rounding did to one step's update.
struct Retention<'a> {
    step: &'a Step,
    retained: f64,
    noise: f64,
}

impl Retention<'_> {
    /// Quantizing a dense weight makes the same error with no adapter. A little of it lies along the
    /// update by chance, and more if the update scales the weight, which coarse codes shrink. That
    /// is no loss. A real one happens if the base's values already lie on the grid, as those of a
    /// dequantized model do.
    fn is_loss(&self, plan: &Plan) -> bool {
        let count = self.step.shape.iter().product::<usize>() as f64;
        let format = self.step.to.quantization().filter(|_| is_newly_quantized(plan, self.step));
        let share = format.map(|it| DEVIATIONS / count.sqrt() + 2_f64.powi(1 - it.bits() as i32));
        self.retained + share.map_or(0.0, |share| share * self.noise) < WARN_BELOW
    }
}

/// The plan's report, with the measurements of these steps added. It is an error if an update kept
/// less than the caller required.
pub fn measured(plan: &Plan, steps: &[&Step], sums: &[Sums]) -> Result<Report> {
    let mut report = plan.report.clone();
    let mut retentions = Vec::new();
    for (step, sums) in
        steps.iter().zip(sums).filter(|(_, sums)| sums.update > 0.0 && sums.update.is_finite())
    {
        if let Ok(at) = report.tensors.binary_search_by(|tensor| tensor.name.cmp(&step.name)) {
            let (retained, noise) = (sums.kept / sums.update, (sums.error / sums.update).sqrt());
            report.tensors[at].retained = Some(retained);
            report.tensors[at].rounding_error = Some(noise);
            retentions.push(Retention { step, retained, noise });
        }
    }
    retentions.sort_by_key(|outcome| &outcome.step.name);

    let mut problems = Problems::default();
    let required = plan.options.min_retained.unwrap_or(f64::NEG_INFINITY);
    for Retention { step, retained, .. } in retentions.iter().filter(|it| it.retained < required) {
        let (name, remedy) = (&step.name, remedy(plan, step));
        problems.push(error!(UpdateLost, "rounding kept {retained:.3} of the update to {name}, less than the {required} required; {remedy}").about(name));
    }
    problems.finish()?;

    report.warnings.extend(loss_warning(plan, &retentions));
    report.warnings.extend(noise_warning(plan, &retentions));
    Ok(report)
}

fn loss_warning(plan: &Plan, retentions: &[Retention]) -> Option<String> {
    let tensor_count = plan.report.tensors.len();
    let lost = retentions.iter().filter(|outcome| outcome.is_loss(plan));
    let worst = lost.clone().min_by(|one, other| one.retained.total_cmp(&other.retained))?;
    Some(format!(
        "rounding kept less than {WARN_BELOW} of the update in {} of {tensor_count} tensors, and only {:.3} in {}; to keep more, {}",
        lost.count(),
        worst.retained,
        worst.step.name,
        remedy(plan, worst.step)
    ))
}

fn noise_warning(plan: &Plan, retentions: &[Retention]) -> Option<String> {
    // A newly quantized weight would have the same noise with no adapter.
    let has_extra_noise = |step: &Step| step.to.is_quantized() && !is_newly_quantized(plan, step);
    let mut quantized: Vec<_> = retentions.iter().filter(|it| has_extra_noise(it.step)).collect();
    quantized.sort_by(|one, other| one.noise.total_cmp(&other.noise));
    let median = quantized.get(quantized.len() / 2).filter(|it| it.noise > WARN_ABOVE)?;
    let Request { bits, max_growth, .. } = plan.options.request;
    let cheaper = (bits.is_none() && max_growth.is_none() && growth::can_widen(median.step))
        .then(|| format!(". {} removes some of it for less size", options::max_growth_of(0.1)));
    Some(format!(
        "the update is small for {}, so rounding adds noise that is typically {:.1} times its size, which can blur the adapter's effect; for less noise, {}{}",
        median.step.to,
        median.noise,
        remedy(plan, median.step),
        cheaper.unwrap_or_default()
    ))
}
