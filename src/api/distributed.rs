//! Fusion across machines, on MLX's own distributed layer.
//!
//! Start the processes with `mlx.launch --backend ring`, with `mpirun`, or by hand with `MLX_RANK`
//! and `MLX_HOSTFILE`. The ring has no authentication and no encryption, so use it only on a network
//! that you trust.
//!
//! ```no_run
//! use std::time::Duration;
//!
//! use lorafuse::distributed::Group;
//! use lorafuse::{Adapter, Checkpoint, Fusion, Split};
//!
//! let group = Group::join(Duration::from_secs(60))?;
//! let base = Checkpoint::open("model")?;
//! let stage = group.stage(base.catalog(), Split::Even)?;
//! let plan = Fusion::new().adapter(&Adapter::open("adapter")?, 1.0).stage(stage).plan(base.catalog())?;
//! group.agree(&plan)?;
//! let weights = plan.load(&base)?;
//! # Ok::<(), lorafuse::Error>(())
//! ```
//!
//! After an error of the kind [`Distributed`](crate::ErrorKind::Distributed), report it and end the
//! process with [`exit`].

use std::io::Write;
use std::path::Path;
use std::time::Duration;

use super::catalog::Catalog;
use super::checkpoint::Checkpoint;
use super::plan::Plan;
use super::stage::Stage;
use crate::common::error::Result;
use crate::mlx::link;
use crate::mlx::tensor::Tensor;
use crate::ops::distributed;
use crate::ops::export::ExportOptions;
use crate::plan::report::Report;
use crate::plan::stage::Split;

/// Flushes stdout and ends the process.
///
/// MLX's calls cannot be interrupted, so one that timed out leaves a thread inside MLX, and an
/// ordinary exit may then crash or hang. This one runs destructors only if the code is 0 and no call
/// has failed.
pub fn exit(code: u8) -> ! {
    std::io::stdout().flush().ok();
    link::exit(code)
}

/// This process's place among those that were started together.
///
/// No call waits longer than the timeout for a peer that is absent, dead or stalled. Once one has
/// failed that way, all later calls fail too.
pub struct Group(distributed::Group);

impl Group {
    /// Joins the group that the environment describes. A process can do so once.
    pub fn join(timeout: Duration) -> Result<Self> {
        let _span = tracing::debug_span!("join").entered();
        distributed::Group::join(timeout).map(Self)
    }

    /// This process's number, from 0.
    pub fn rank(&self) -> usize {
        self.0.rank()
    }

    /// The number of processes.
    pub fn size(&self) -> usize {
        self.0.size()
    }

    /// This process's stage, with one stage for each.
    pub fn stage(&self, catalog: &Catalog, split: Split) -> Result<Stage> {
        Stage::split(catalog, self.rank(), self.size(), split)
    }

    /// Returns once every rank is known to hold the same adapters, scales, options, tensor names and
    /// config. Their stages may differ. Every rank must call it, and each reads its adapters whole.
    pub fn agree(&self, plan: &Plan) -> Result<()> {
        self.0.agree(&plan.0)
    }

    /// [`Plan::export`], with each rank writing an equal share of the bytes into a folder that all
    /// of them can reach. Every rank must call it with the same plan, and gets the same report.
    ///
    /// The files equal those of a single process, and appear only if every rank wrote its share.
    /// Progress is that of this rank's share, and only rank 0 warns of what it could not remove.
    pub fn export(
        &self,
        plan: &Plan,
        checkpoint: &Checkpoint,
        folder: impl AsRef<Path>,
        options: &ExportOptions,
    ) -> Result<Report> {
        let _span = tracing::debug_span!("export", rank = self.rank()).entered();
        self.0.export(&plan.0, &checkpoint.inner, folder.as_ref(), options)
    }

    /// Sends a tensor, such as a stage's activations. On the ring, `to` must be a neighbour; the
    /// first and the last rank are neighbours too.
    pub fn send(&self, tensor: &Tensor, to: usize) -> Result<()> {
        self.0.send(tensor, to)
    }

    /// Receives the next tensor that `from` sends, with its type and shape.
    pub fn recv(&self, from: usize) -> Result<Tensor> {
        self.0.recv(from)
    }
}

impl std::fmt::Debug for Group {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Group(rank {} of {})", self.rank(), self.size())
    }
}
