//! Changing the adapter of a model that stays loaded.

use std::mem;
use std::path::Path;
use std::sync::Arc;

use super::adapter::Adapter;
use super::fusion::Fusion;
use super::weights::WeightMap;
use crate::adapter::info::AdapterInfo;
use crate::common::error::{Error, Result, ensure, error};
use crate::exec::RunOptions;

/// An engine whose adapter can be changed without reloading its model.
///
/// Each method's default is an error of the kind [`Unsupported`](crate::ErrorKind::Unsupported), so
/// an engine that cannot do this implements the trait with no methods.
pub trait HotSwap {
    /// Makes the adapter at `path` the active one. `scale` multiplies its own, and a negative one
    /// inverts the update. After an error the previous adapter, or none, is still active.
    fn load_adapter(&mut self, path: &Path, scale: f64) -> Result<()> {
        let _ = (path, scale);
        Err(unsupported())
    }

    /// Returns to the base model. With no adapter active, it does nothing.
    fn unload_adapter(&mut self) -> Result<()> {
        Err(unsupported())
    }

    /// The active adapter, if there is one.
    fn active_adapter(&self) -> Result<Option<AdapterInfo>> {
        Err(unsupported())
    }
}

fn unsupported() -> Error {
    error!(Unsupported, "this engine cannot change adapters while its model is loaded")
}

/// A base model and at most one adapter fused into it.
///
/// The base's tensors are kept, and every adapter is fused from them, so unloading restores the base
/// bit for bit. Only the tensors that the adapter touches are held twice, and a third time while
/// one adapter takes over from another.
#[derive(Clone, Debug)]
pub struct Slot {
    base: Arc<WeightMap>,
    options: Fusion,
    fused: Option<WeightMap>,
}

impl Slot {
    /// A slot with no adapter active.
    pub fn new(base: WeightMap) -> Self {
        Self { base: Arc::new(base), options: Fusion::new(), fused: None }
    }

    /// A slot that fuses with the options of `options`, which has no adapter. A map that holds one
    /// stage needs its [`stage`](Fusion::stage) given here.
    pub fn with_options(base: WeightMap, options: Fusion) -> Result<Self> {
        let plan = options.plan(&base.catalog())?.0;
        ensure!(
            plan.members.is_empty(),
            InvalidArgument,
            "a slot's options cannot have an adapter; use `swap`"
        );
        ensure!(
            plan.steps.iter().all(|step| step.changes_nothing()),
            InvalidArgument,
            "a slot's options cannot convert the base, which unloading would undo; convert it when loading"
        );
        Ok(Self { base: Arc::new(base), options, fused: None })
    }

    /// The weights to compute with now. Their [`report`](WeightMap::report) has the adapter's warnings.
    pub fn weights(&self) -> &WeightMap {
        self.fused.as_ref().unwrap_or(&self.base)
    }

    /// [`HotSwap::load_adapter`], for an adapter that is already open or is a blend.
    pub fn swap(&mut self, adapter: &Adapter, scale: f64) -> Result<()> {
        let prepared = self.prepare(adapter, scale, &RunOptions::new())?;
        self.commit(prepared).map(drop)
    }

    /// Does the slow half of a swap, which fuses the adapter. The slot is only read, so requests
    /// can go on using its weights. A clone of the slot can prepare for it, with no lock held.
    pub fn prepare(&self, adapter: &Adapter, scale: f64, options: &RunOptions) -> Result<Swap> {
        let plan = self.options.clone().adapter(adapter, scale).plan(&self.base.catalog())?;
        let mut fused = WeightMap::clone(&self.base);
        plan.fuse_into_with(&mut fused, options)?;
        Ok(Swap { base: self.base.clone(), fused: Some(fused) })
    }

    /// Makes prepared weights the active ones. It computes, allocates and frees nothing.
    ///
    /// It returns the weights that were active. Drop them once requests no longer wait for the
    /// slot, or commit them to go back. It is an error if another slot prepared `swap`.
    pub fn commit(&mut self, mut swap: Swap) -> Result<Swap> {
        ensure!(
            Arc::ptr_eq(&self.base, &swap.base),
            InvalidArgument,
            "this swap was prepared for the base of another slot; prepare it with this one"
        );
        mem::swap(&mut self.fused, &mut swap.fused);
        Ok(swap)
    }

    /// The base, as it was given.
    pub fn into_base(self) -> WeightMap {
        Arc::unwrap_or_clone(self.base)
    }
}

/// Weights that are ready for [`Slot::commit`].
#[derive(Clone, Debug)]
pub struct Swap {
    base: Arc<WeightMap>,
    fused: Option<WeightMap>,
}

impl Swap {
    /// The weights that committing makes active. Their [`report`](WeightMap::report) has the
    /// adapter's warnings.
    pub fn weights(&self) -> &WeightMap {
        self.fused.as_ref().unwrap_or(&self.base)
    }
}

impl HotSwap for Slot {
    fn load_adapter(&mut self, path: &Path, scale: f64) -> Result<()> {
        self.swap(&Adapter::open(path)?, scale)
    }

    fn unload_adapter(&mut self) -> Result<()> {
        self.fused = None;
        Ok(())
    }

    fn active_adapter(&self) -> Result<Option<AdapterInfo>> {
        Ok(self.fused.as_ref().and_then(|fused| fused.report()?.adapters().first().cloned()))
    }
}
