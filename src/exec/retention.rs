//! Says how much of each update survived rounding.

use crate::error::{Problems, Result, error, printable};
use crate::mlx::kernel::Sums;
use crate::plan::step::Step;
use crate::{Plan, Report, TensorReport};

/// Below this share, the user is told.
const WARN_BELOW: f64 = 0.9;

fn remedy(tensor: &TensorReport) -> &'static str {
    match tensor.bits {
        Some(8) => "pass --dequantize --dtype f32",
        Some(_) => "pass --bits 8, or --dequantize",
        None => "pass --dtype f32",
    }
}

impl Plan {
    /// The plan's report with the measurements of these steps, or the error if too little survived.
    pub(crate) fn measured(&self, steps: &[&Step], sums: &[Sums]) -> Result<Report> {
        let mut report = self.report.clone();
        for (step, sums) in
            steps.iter().zip(sums).filter(|(_, sums)| sums.update > 0.0 && sums.update.is_finite())
        {
            if let Ok(at) = report.tensors.binary_search_by(|tensor| tensor.name.cmp(&step.name)) {
                report.tensors[at].retained = Some(sums.kept / sums.update);
                report.tensors[at].rounding_error = Some((sums.error / sums.update).sqrt());
            }
        }
        let below = |share: f64| {
            report.tensors.iter().filter_map(move |tensor| {
                Some((tensor, tensor.retained.filter(|kept| *kept < share)?))
            })
        };

        let mut problems = Problems::default();
        let required = self.fusion.min_retained.unwrap_or(f64::NEG_INFINITY);
        for (tensor, kept) in below(required) {
            let (name, remedy) = (&tensor.name, remedy(tensor));
            problems.push(error!(UpdateLost, "rounding kept {kept:.3} of the update to {name}, less than the {required} required; {remedy}").about(name));
        }
        problems.finish()?;

        let count = below(WARN_BELOW).count();
        if let Some((worst, kept)) =
            below(WARN_BELOW).min_by(|one, other| one.1.total_cmp(&other.1))
        {
            let warning = format!(
                "rounding kept less than {WARN_BELOW} of the update in {count} of {} tensors, and only {kept:.3} in {}; to keep more, {}",
                report.tensors.len(),
                worst.name,
                remedy(worst)
            );
            report.warnings.push(printable(&warning));
        }
        Ok(report)
    }
}
