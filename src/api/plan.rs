//! A checked fusion, and what can be done with it.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use tracing::debug_span;

use super::catalog::Catalog;
use super::checkpoint::Checkpoint;
use super::fused::Fused;
use super::tensor_info::TensorInfo;
use super::weights::WeightMap;
use crate::common::error::Result;
use crate::common::part::Part;
use crate::exec::RunOptions;
use crate::ops::export::{self, ExportOptions};
use crate::ops::layer::Layers;
use crate::ops::load::{self, Computed, InCaller, InMlx};
use crate::ops::verify::{self, Verification};
use crate::plan;
use crate::plan::place::form;
use crate::plan::report::Report;

/// A fusion that has passed every check that needs no arithmetic.
///
/// It can be [loaded](Self::load), [fused into a map](Self::fuse_into) or [exported](Self::export),
/// any number of times, and each gives the same bytes.
#[derive(Clone)]
pub struct Plan(pub(super) plan::Plan);

impl Plan {
    /// What the fusion will do.
    pub fn report(&self) -> &Report {
        &self.0.report
    }

    /// Reads the model, or the stage, and fuses in the same pass. No tensor is held twice.
    pub fn load(&self, checkpoint: &Checkpoint) -> Result<WeightMap> {
        self.load_with(checkpoint, &RunOptions::new())
    }

    /// [`load`](Self::load), with progress and cancelling.
    pub fn load_with(&self, checkpoint: &Checkpoint, options: &RunOptions) -> Result<WeightMap> {
        let _span = debug_span!("load").entered();
        let Computed { tensors, report, .. } =
            load::load(&self.0, &checkpoint.inner, options, InMlx)?;
        Ok(WeightMap {
            tensors: tensors.into_iter().map(|(part, tensor)| (part.name, tensor)).collect(),
            config: self.0.config.clone(),
            provenance: checkpoint.inner.catalog().provenance.clone(),
            form: form::form_of(checkpoint.inner.catalog()),
            report: Some(Arc::new(report)),
        })
    }

    /// Fuses into a map, all or nothing: after any error the map is as it was.
    ///
    /// The changed tensors are held twice until all are done. The plan may be made from the map's
    /// own catalog, or from that of the checkpoint whose stage the map holds.
    pub fn fuse_into(&self, map: &mut WeightMap) -> Result<Report> {
        self.fuse_into_with(map, &RunOptions::new())
    }

    /// [`fuse_into`](Self::fuse_into), with progress and cancelling.
    pub fn fuse_into_with(&self, map: &mut WeightMap, options: &RunOptions) -> Result<Report> {
        let _span = debug_span!("fuse_into").entered();
        let held = map.iter().map(|(name, tensor)| (name, tensor.bytes())).collect();
        let Computed { tensors, removed, report } =
            load::changes(&self.0, &map.catalog().0, &held, options, InMlx)?;
        removed.iter().for_each(|name| drop(map.remove(name)));
        map.tensors.extend(tensors.into_iter().map(|(part, tensor)| (part.name, tensor)));
        map.config = self.0.config.clone();
        map.report = Some(Arc::new(report.clone()));
        Ok(report)
    }

    /// [`load`](Self::load), into buffers that the caller supplies.
    ///
    /// `allocate` is called on this thread for each tensor of the result, in the order of their
    /// names, before any is written. It returns a buffer of exactly [`TensorInfo::byte_len`] bytes,
    /// with any alignment and contents, or an error that ends the load. The buffers come back
    /// filled. After an error they are dropped, and what they hold means nothing.
    pub fn load_into<B: AsMut<[u8]>>(
        &self,
        checkpoint: &Checkpoint,
        options: &RunOptions,
        mut allocate: impl FnMut(&TensorInfo) -> Result<B>,
    ) -> Result<Fused<B>> {
        let _span = debug_span!("load_into").entered();
        let buffers = InCaller(|part: &Part| allocate(&TensorInfo(part.clone())));
        let computed = load::load(&self.0, &checkpoint.inner, options, buffers)?;
        Ok(Fused::of(computed, &self.0.config))
    }

    /// Fuses from tensors whose bytes the caller lends. They are only read, and are not copied.
    ///
    /// The result has only the tensors that change or are new, in buffers from `allocate`, as with
    /// [`load_into`](Self::load_into). To finish, the caller puts those in place, drops the
    /// [removed](Fused::removed) ones and takes the new [config](Fused::config).
    ///
    /// Lend the whole model or stage. A weight that stays quantized is rounded more accurately if
    /// the weights that produce its input are there too.
    pub fn fuse_from<'a, B: AsMut<[u8]>>(
        &self,
        tensors: impl IntoIterator<Item = (&'a TensorInfo, &'a [u8])>,
        options: &RunOptions,
        mut allocate: impl FnMut(&TensorInfo) -> Result<B>,
    ) -> Result<Fused<B>> {
        let _span = debug_span!("fuse_from").entered();
        let tensors: Vec<_> = tensors.into_iter().collect();
        tensors.iter().try_for_each(|(info, bytes)| info.0.check_len(bytes.len()))?;
        let mut catalog = Catalog::new(tensors.iter().map(|(info, _)| *info))?.0;
        catalog.form = self.0.base.form;
        let held = tensors.iter().map(|(info, bytes)| (info.name(), *bytes)).collect();
        let buffers = InCaller(|part: &Part| allocate(&TensorInfo(part.clone())));
        let computed = load::changes(&self.0, &catalog, &held, options, buffers)?;
        Ok(Fused::of(computed, &self.0.config))
    }

    /// Reads every update as a [`Layer`](crate::Layer), for an engine that applies adapters to each
    /// request and leaves its weights as they are. The base's values are not needed.
    ///
    /// Each layer has the sum of all adapters' updates to one weight, with their scales. It is an
    /// error if the adapters do anything that such layers cannot, so no change goes unapplied.
    pub fn layers(&self) -> Result<Layers> {
        let _span = debug_span!("layers").entered();
        Layers::of(&self.0)
    }

    /// Fails if an export would be refused for a side file, as when two adapters have different
    /// tokenizers or one has a damaged file. A fusion in memory needs no such file, and only warns.
    pub fn check_side_files(&self) -> Result<()> {
        self.0.side.check()
    }

    /// Writes the result as a checkpoint folder, with the base's config, tokenizer and other files.
    ///
    /// Memory use does not depend on the model's size. The folder is written beside its destination,
    /// flushed and then renamed, so after any error or crash the destination is as it was.
    pub fn export(
        &self,
        checkpoint: &Checkpoint,
        folder: impl AsRef<Path>,
        options: &ExportOptions,
    ) -> Result<Report> {
        let _span = debug_span!("export", folder = ?folder.as_ref()).entered();
        export::export(&self.0, &checkpoint.inner, folder.as_ref(), options)
    }

    /// Writes the config, the tokenizer and the other files that an [export](Self::export) has beside
    /// its weights, for an engine that [loads](Self::load) the weights and reads the rest from a
    /// folder. A file that is already there is an error. After an error, some may have been written.
    pub fn write_side_files(
        &self,
        checkpoint: &Checkpoint,
        folder: impl AsRef<Path>,
    ) -> Result<()> {
        export::write_side_files(&self.0, &checkpoint.inner, folder.as_ref())
    }

    /// Checks that `fused`, written by this library or another tool, is `base` with this plan's
    /// adapters merged in. Every value is compared, a block at a time.
    ///
    /// The fused checkpoint may have other shards, key prefixes, types and quantization than the
    /// plan would give it. A wrong one is `Ok`, with findings; `Err` means that an input could not
    /// be read.
    ///
    /// ```
    /// use lorafuse::{Adapter, Checkpoint, FindingKind, Fusion};
    ///
    /// let base = Checkpoint::open("examples/tiny/base")?;
    /// let adapter = Adapter::open("examples/tiny/adapter")?;
    /// let plan = Fusion::new().adapter(&adapter, 1.0).plan(base.catalog())?;
    /// let verification = plan.verify(&base, &base)?;
    /// assert!(!verification.passed());
    /// assert_eq!(verification.findings()[0].kind(), FindingKind::MissingUpdate);
    /// # Ok::<(), lorafuse::Error>(())
    /// ```
    pub fn verify(&self, base: &Checkpoint, fused: &Checkpoint) -> Result<Verification> {
        self.verify_with(base, fused, &RunOptions::new())
    }

    /// [`verify`](Self::verify), with progress and cancelling.
    pub fn verify_with(
        &self,
        base: &Checkpoint,
        fused: &Checkpoint,
        options: &RunOptions,
    ) -> Result<Verification> {
        let _span = debug_span!("verify", fused = ?fused.path()).entered();
        verify::verify(&self.0, &base.inner, &fused.inner, options)
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Plan")
            .field("options", &self.0.options)
            .field("steps", &self.0.steps.len())
            .finish_non_exhaustive()
    }
}
