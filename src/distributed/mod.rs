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

mod digest;
mod launch;
mod round;

use std::io::Write;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use round::{Phase, together};

use crate::error::{Result, ensure, error};
use crate::export::Export;
use crate::mlx::kernel::Sums;
use crate::mlx::link::{self, Link};
use crate::{
    Catalog, Checkpoint, DType, ExportOptions, Plan, Report, Split, Stage, Tensor, limits,
};

/// Flushes stdout and ends the process.
///
/// MLX's calls cannot be interrupted, so one that timed out leaves a thread inside MLX, and an
/// ordinary exit may then crash or hang. This one runs destructors only if the code is 0 and no call
/// has failed.
pub fn exit(code: u8) -> ! {
    std::io::stdout().flush().ok();
    link::exit(code)
}

/// The types that can be sent, by their number in a message's header.
const SENDABLE: [DType; 8] = [
    DType::F32,
    DType::F16,
    DType::BF16,
    DType::U8,
    DType::U32,
    DType::I32,
    DType::U64,
    DType::I64,
];
const MARK: u32 = u32::from_le_bytes(*b"lf01");
/// The mark, the type, the number of axes, and their lengths.
const HEADER_WORDS: usize = 3 + limits::AXES;

/// This process's place among those that were started together.
///
/// No call waits longer than the timeout for a peer that is absent, dead or stalled. Once one has
/// failed that way, all later calls fail too.
pub struct Group(Link);

impl Group {
    /// Joins the group that the environment describes. A process can do so once.
    pub fn join(timeout: Duration) -> Result<Self> {
        static HAS_JOINED: AtomicBool = AtomicBool::new(false);
        ensure!(
            !timeout.is_zero(),
            InvalidArgument,
            "the time to wait for other ranks must be more than zero"
        );
        let backend = launch::backend()?;
        ensure!(
            !HAS_JOINED.swap(true, Ordering::Relaxed),
            Distributed,
            "this process has joined its group already; keep that `Group`"
        );
        let link = Link::join(backend, timeout)?;
        tracing::debug!(backend, rank = link.rank, size = link.size, "joined a group");
        Ok(Self(link))
    }

    /// This process's number, from 0.
    pub fn rank(&self) -> usize {
        self.0.rank
    }

    /// The number of processes.
    pub fn size(&self) -> usize {
        self.0.size
    }

    /// This process's stage, with one stage for each.
    pub fn stage(&self, catalog: &Catalog, split: Split) -> Result<Stage> {
        Stage::split(catalog, self.rank(), self.size(), split)
    }

    /// Returns once every rank is known to hold the same adapters, scales, options, tensor names and
    /// config. Their stages may differ. Every rank must call it, and each reads its adapters whole.
    pub fn agree(&self, plan: &Plan) -> Result<()> {
        let ((), notes) =
            together(&self.0, Phase::Agree, |proceed| Ok(((), digest::of(plan, None, proceed)?)))?;
        digest::compare(&notes)
    }

    /// [`Plan::export`], with each rank writing an equal share of the bytes into a folder that all
    /// of them can reach. Every rank must call it with the same plan, and gets the same report.
    ///
    /// The files equal those of a single process, and appear only if every rank wrote its share.
    /// Progress is that of this rank's share.
    pub fn export(
        &self,
        plan: &Plan,
        checkpoint: &Checkpoint,
        folder: impl AsRef<Path>,
        options: &ExportOptions,
    ) -> Result<Report> {
        let (link, folder, is_first) = (&self.0, folder.as_ref(), self.rank() == 0);
        let (export, notes) = together(link, Phase::Agree, |proceed| {
            Ok((
                Export::new(plan, checkpoint, folder, options)?,
                digest::of(plan, Some(checkpoint), proceed)?,
            ))
        })?;
        digest::compare(&notes)?;

        let (staging, notes) = together(link, Phase::Stage, |_| {
            let staging = is_first.then(|| export.stage()).transpose()?;
            let name = staging.as_ref().map(|staging| staging.name()).unwrap_or_default();
            Ok((staging, name))
        })?;
        let (sums, _) = together(link, Phase::Write, |proceed| {
            let staged = export.staged_folder(&notes[0]).filter(|staged| staged.is_dir());
            let staged = staged.ok_or_else(|| error!(Distributed, "what rank 0 writes beside {} cannot be seen here; put the output on a file system that all ranks share", folder.display()))?;
            Ok((export.write(&staged, (link.rank, link.size), proceed)?, String::new()))
        })?;
        let report = export.report(&self.total(&sums)?)?;

        // Held until the others have been told, as removing an earlier output can take long.
        let mut published = None;
        let announced = together(link, Phase::Publish, |_| {
            published = staging.map(|staging| export.publish(staging)).transpose()?;
            Ok(((), String::new()))
        });
        // The output is whole by now, whoever has stopped listening.
        if published.is_some() { Ok(report) } else { announced.map(|_| report) }
    }

    /// Sends a tensor, such as a stage's activations. On the ring, `to` must be a neighbour; the
    /// first and the last rank are neighbours too.
    pub fn send(&self, tensor: &Tensor, to: usize) -> Result<()> {
        let dtype = SENDABLE.iter().position(|dtype| *dtype == tensor.dtype());
        let dtype = dtype.ok_or_else(|| {
            error!(
                InvalidArgument,
                "a {} tensor cannot be sent; convert it to one of {SENDABLE:?}",
                tensor.dtype()
            )
        })?;
        // MLX moves bare bytes, and would read them as whatever the receiver expects.
        let mut header = vec![MARK, dtype as u32, tensor.shape().len() as u32];
        header.extend(tensor.shape().iter().map(|length| *length as u32));
        header.resize(HEADER_WORDS, 0);
        self.0.send(
            &Tensor::from_bytes(DType::U32, &[HEADER_WORDS], bytemuck::cast_slice(&header))?,
            to,
        )?;
        if tensor.bytes().is_empty() { Ok(()) } else { self.0.send(tensor, to) }
    }

    /// Receives the next tensor that `from` sends, with its type and shape.
    pub fn recv(&self, from: usize) -> Result<Tensor> {
        let header = self.0.recv(DType::U32, &[HEADER_WORDS], from)?;
        let words: Vec<_> = header
            .bytes()
            .chunks(4)
            .map(|word| bytemuck::pod_read_unaligned::<u32>(word) as usize)
            .collect();
        let described = SENDABLE
            .get(words[1])
            .zip(words[3..].get(..words[2]))
            .filter(|_| words[0] == MARK as usize);
        let (&dtype, shape) = described.ok_or_else(|| {
            self.0.abandon(error!(
                Distributed,
                "rank {from} sent something other than a tensor; the ranks are out of step"
            ))
        })?;
        if shape.contains(&0) {
            Tensor::from_bytes(dtype, shape, &[])
        } else {
            self.0.recv(dtype, shape, from)
        }
    }

    /// The sums of each step, over all ranks' shares of it.
    fn total(&self, own: &[Sums]) -> Result<Vec<Sums>> {
        let flat: Vec<_> = own.iter().map(|sums| [sums.kept, sums.update, sums.error]).collect();
        let mut totals = vec![Sums::default(); own.len()];
        for bytes in self.0.all_gather(bytemuck::cast_slice(&flat))? {
            for (total, [kept, update, error]) in totals
                .iter_mut()
                .zip(bytes.chunks(24).map(bytemuck::pod_read_unaligned::<[f64; 3]>))
            {
                *total += Sums { kept, update, error };
            }
        }
        Ok(totals)
    }
}

impl std::fmt::Debug for Group {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Group(rank {} of {})", self.rank(), self.size())
    }
}
