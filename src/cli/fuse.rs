//! `lorafuse fuse`.

use std::io::Write;

use lorafuse::mlx::Device;
use lorafuse::{Checkpoint, ExportOptions};

use super::args::{self, FuseArgs};

pub fn run(args: &FuseArgs) -> anyhow::Result<()> {
    let checkpoint = Checkpoint::open(&args.inputs.model)?;
    let mut fusion =
        args.result.apply(args.inputs.fusion()?, checkpoint.catalog())?.device(match args.device {
            args::Device::Cpu => Device::Cpu,
            args::Device::Gpu => Device::Gpu,
        });
    if let Some(share) = args.min_retained {
        fusion = fusion.min_retained(share);
    }
    if let Some(threads) = args.threads {
        fusion = fusion.threads(threads.into());
    }
    let options = ExportOptions::new().overwrite(args.overwrite);
    let report = fusion.plan(checkpoint.catalog())?.export(&checkpoint, &args.output, &options)?;
    for warning in report.warnings() {
        writeln!(std::io::stderr(), "warning: {warning}").ok();
    }
    let retained = report.median_retained().unwrap_or(1.0);
    writeln!(
        std::io::stdout(),
        "Fused {} tensors, {retained:.3} of the update retained",
        report.tensors().len()
    )
    .ok();
    Ok(())
}
