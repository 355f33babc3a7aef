//! From paths and hub ids to open adapters, an open checkpoint and a plan.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::adapter::Adapter;
use super::catalog::Catalog;
use super::checkpoint::Checkpoint;
use super::fusion::Fusion;
use super::need::{Extent, Need};
use super::plan::Plan;
use super::source::{Place, Source};
use crate::adapter::{ReadOptions, locate};
use crate::common::error::{ErrorKind, Result, bail, ensure};
use crate::common::message::printable;
use crate::common::options;
use crate::common::words::listed;
use crate::hub::{self, Event, Hub, Observer};
use crate::update::kinds::Method;
use crate::{catalog, container};

/// Opens the adapters and models of one job, and fetches from the hub only what the job needs.
///
/// Fetching needs the feature `hub-client`. It uses the cache and the `HF_*` variables of Python's
/// client, and blocks, so call it outside an async runtime.
#[derive(Default)]
pub struct Inputs {
    options: ReadOptions,
    observer: Observer,
    hub: Hub,
    adapters: Vec<(Source, Adapter, f64)>,
}

/// What [`Inputs::open`] found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Opened {
    /// An adapter.
    Adapter(Adapter),
    /// A model, opened as for [`Need::headers`].
    Model(Checkpoint),
}

impl Inputs {
    /// No adapters yet, and nothing is reported on the way.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets how adapters are read.
    #[must_use]
    pub fn read_options(mut self, options: ReadOptions) -> Self {
        self.options = options;
        self
    }

    /// Calls `listener` with notes and progress, on the thread that is opening the inputs.
    #[must_use]
    pub fn on_event(mut self, listener: impl Fn(&Event) + Send + Sync + 'static) -> Self {
        self.observer.listener = Some(Box::new(listener));
        self
    }

    /// Stops soon after `flag` is set, with an error of the kind
    /// [`Cancelled`](ErrorKind::Cancelled). Whole files stay in the cache. A request that gets no
    /// answer first runs to its timeout.
    #[must_use]
    pub fn cancel_on(mut self, flag: Arc<AtomicBool>) -> Self {
        self.observer.cancel = Some(flag);
        self
    }

    /// Opens an adapter, and adds it to the job at this scale.
    pub fn add_adapter(&mut self, source: &Source, scale: f64) -> Result<Adapter> {
        let adapter = Adapter::open_with(self.locate(source, hub::Need::Adapter)?, &self.options)?;
        self.adapters.push((source.clone(), adapter.clone(), scale));
        Ok(adapter)
    }

    /// The base model that the added adapters declare, of which there must be exactly one.
    pub fn declared_base(&self) -> Result<Source> {
        let mut declared = Vec::new();
        for info in self.adapters.iter().map(|(_, adapter, _)| adapter.info()) {
            let base = info.base_model().map(|name| Source::declared(name, info.base_revision()));
            declared.extend(base.transpose()?.filter(|base| !declared.contains(base)));
        }
        match &declared[..] {
            [] => bail!(
                InvalidArgument,
                "no adapter declares its base model; pass {}",
                options::model()
            ),
            [base] => {
                self.observer.note(&format!("using the adapter's declared base, {base}"));
                Ok(base.clone())
            }
            several => bail!(
                InvalidArgument,
                "the adapters declare different bases: {}; pass {}",
                listed(several),
                options::model()
            ),
        }
    }

    /// Opens a model. If only its headers are fetched, its folder may be a temporary one that lasts
    /// as long as `self`.
    pub fn open_model(&mut self, source: &Source, need: &Need) -> Result<Checkpoint> {
        let needs_values = self.needs_values(need);
        let path = match &need.0 {
            Extent::Stage(choose) => {
                let choose = |it: &catalog::Catalog| Ok(choose(&Catalog(it.clone()))?.0);
                self.locate(source, hub::Need::Weights(Some(&choose)))
            }
            _ if needs_values => self.locate(source, hub::Need::Weights(None)),
            _ if self.adapters.iter().any(|(_, adapter, _)| adapter.has_side_files()) => {
                self.locate(source, hub::Need::SideFiles)
            }
            _ => self.locate(source, hub::Need::Headers),
        };
        open_checkpoint(source, &path?, needs_values)
    }

    /// Whether [`open_model`](Self::open_model) may download weights. That can take hours, so a
    /// front end that goes on after an error, to report all of them, should skip such a model.
    pub fn may_fetch_weights(&self, source: &Source, need: &Need) -> bool {
        matches!(source.0, Place::Hub(_)) && self.needs_values(need)
    }

    /// Opens an adapter or a model, whichever is there. An adapter is not added to the job.
    pub fn open(&mut self, source: &Source) -> Result<Opened> {
        let path = self.locate(source, hub::Need::Either)?;
        if locate::is_adapter(&path) {
            Adapter::open_with(path, &self.options).map(Opened::Adapter)
        } else {
            open_checkpoint(source, &path, false).map(Opened::Model)
        }
    }

    /// Plans `fusion` with the added adapters, for the model that was opened from `base`.
    ///
    /// The usual reason for an adapter not to fit is that it is for another model. So if one does
    /// not fit, a note names each other base that is declared.
    pub fn plan(&self, fusion: Fusion, base: &Source, catalog: &Catalog) -> Result<Plan> {
        let fusion = (self.adapters.iter())
            .fold(fusion, |fusion, (_, adapter, scale)| fusion.adapter(adapter, *scale));
        let plan = fusion.plan(catalog);
        if plan.as_ref().is_err_and(|error| error.kind() == ErrorKind::Mismatch) {
            for (source, adapter, _) in &self.adapters {
                let declared = adapter.info().base_model();
                if let Some(other) = declared.filter(|it| *it != base.to_string()) {
                    self.observer.note(&format!("{source} declares {other} as its base"));
                }
            }
        }
        plan
    }

    /// What the user should know about all that was fetched, such as that a cached copy stood in
    /// for the hub's.
    pub fn warnings(&self) -> &[String] {
        &self.hub.warnings
    }

    fn needs_values(&self, need: &Need) -> bool {
        match need.0 {
            Extent::Headers => false,
            Extent::Weights | Extent::Stage(_) => true,
            Extent::Saving => (self.adapters.iter()).any(|(_, adapter, _)| {
                adapter
                    .info()
                    .methods()
                    .iter()
                    .any(|it| [Method::Whole, Method::LnTuning].contains(it))
            }),
        }
    }

    fn locate(&mut self, source: &Source, need: hub::Need) -> Result<PathBuf> {
        ensure!(!self.observer.is_cancelled(), Cancelled, "interrupted before {source} was opened");
        let path = match &source.0 {
            Place::Path(path) => Ok(path.clone()),
            Place::Hub(id) => self.hub.fetch(id, need, &self.observer),
        };
        self.hub.warnings.iter_mut().for_each(|warning| *warning = printable(warning));
        path
    }
}

fn open_checkpoint(source: &Source, path: &Path, fetched_values: bool) -> Result<Checkpoint> {
    let _span = tracing::debug_span!("open", model = ?path).entered();
    let mut checkpoint = container::Checkpoint::open(path)?;
    if let Place::Hub(id) = &source.0 {
        checkpoint.set_name(&id.name);
        checkpoint.headers_of = (!fetched_values).then(|| source.to_string());
    }
    Ok(Checkpoint::of(checkpoint))
}

impl fmt::Debug for Inputs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Inputs").field("adapters", &self.adapters).finish_non_exhaustive()
    }
}
