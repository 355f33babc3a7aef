//! Fusing into memory, from a checkpoint or from a map.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use crate::error::{Result, error};
use crate::exec::{self, Base, Control, Origin, Sink};
use crate::mlx::Buffer;
use crate::plan::quantization::is_packed;
use crate::plan::step::Step;
use crate::storage::Part;
use crate::{Adapter, Checkpoint, Fusion, Plan, Report, Tensor, WeightMap, names};

/// Loads a model with an adapter fused in, at the adapter's own scale.
///
/// Warnings are in the map's [`report`](WeightMap::report). For anything more, use a [`Fusion`].
pub fn load(model: impl AsRef<Path>, adapter: impl AsRef<Path>) -> Result<WeightMap> {
    let checkpoint = Checkpoint::open(model)?;
    Fusion::new()
        .adapter(&Adapter::open(adapter)?, 1.0)
        .plan(checkpoint.catalog())?
        .load(&checkpoint)
}

impl Plan {
    /// Reads the model, or the stage, and fuses in the same pass. No tensor is held twice.
    pub fn load(&self, checkpoint: &Checkpoint) -> Result<WeightMap> {
        self.check_base(checkpoint.catalog())?;
        let mut steps: Vec<_> = self.steps.iter().collect();
        steps.sort_by_cached_key(|step| {
            checkpoint.tensor(&step.name).ok().map(|tensor| (tensor.input.path(), tensor.offset))
        });
        let (tensors, mut report) = self.compute(&steps, checkpoint)?;
        report.warnings.extend(checkpoint.warnings.iter().cloned());
        let is_from_mlx = checkpoint.catalog().is_from_mlx;
        Ok(WeightMap {
            tensors,
            config: self.config.clone(),
            is_from_mlx,
            report: Some(Arc::new(report)),
        })
    }

    /// Fuses into a map, all or nothing: after any error the map is as it was.
    ///
    /// The changed tensors are held twice until all are done. The plan may be made from the map's
    /// own catalog, or from that of the checkpoint whose stage the map holds.
    pub fn fuse_into(&self, map: &mut WeightMap) -> Result<Report> {
        self.check_base(&map.catalog())?;
        let steps: Vec<_> = self.steps.iter().filter(|step| !step.changes_nothing()).collect();
        let (tensors, report) = self.compute(&steps, map)?;
        // A weight that is now dense must not leave its scales and biases behind.
        for step in steps.iter().filter(|step| is_packed(&self.base, &step.name)) {
            for leaf in ["scales", "biases"] {
                map.remove(&names::join(names::parent(&step.name), leaf));
            }
        }
        map.tensors.extend(tensors);
        map.config = self.config.clone();
        map.report = Some(Arc::new(report.clone()));
        Ok(report)
    }

    fn compute(
        &self,
        steps: &[&Step],
        base: &dyn Base,
    ) -> Result<(BTreeMap<String, Tensor>, Report)> {
        self.check_twins(base)?;
        let allocate = |part: Part| Ok((part.name, Buffer::new(part.dtype, &part.shape)?));
        let buffers = Buffers(
            steps.iter().flat_map(|step| step.outputs()).map(allocate).collect::<Result<_>>()?,
        );
        let sums = exec::run(&self.fusion, steps, base, &buffers, Control::default())?;
        let report = self.measured(steps, &sums)?;
        let tensors = buffers.0.into_iter().map(|(name, buffer)| Ok((name, buffer.finish()?)));
        Ok((tensors.collect::<Result<_>>()?, report))
    }
}

impl Base for WeightMap {
    fn origin(&self, name: &str) -> Result<Origin<'_>> {
        self.get(name)
            .map(Origin::Memory)
            .ok_or_else(|| error!(Mismatch, "the map has no tensor {name}"))
    }
}

struct Buffers(BTreeMap<String, Buffer>);

impl Sink for Buffers {
    fn write(&self, name: &str, offset: u64, bytes: &[u8]) -> Result<()> {
        self.0[name].fill(offset as usize, bytes.len(), |into| {
            into.copy_from_slice(bytes);
            Ok(())
        })
    }

    fn copy(&self, name: &str, origin: Origin, bytes: Range<u64>) -> Result<()> {
        self.0[name].fill(bytes.start as usize, (bytes.end - bytes.start) as usize, |into| {
            origin.read_at(bytes.start, into)
        })
    }
}
