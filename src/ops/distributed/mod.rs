//! The calls that the processes of a group make together.

mod digest;
mod launch;
mod round;

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use serde_json::json;

use super::export::{Export, ExportOptions};
use super::record;
use crate::common::dtype::DType;
use crate::common::error::{Result, ensure, error};
use crate::common::limits;
use crate::container::Checkpoint;
use crate::mlx::kernel::Sums;
use crate::mlx::link::Link;
use crate::mlx::tensor::Tensor;
use crate::plan::Plan;
use crate::plan::report::Report;
use round::{Phase, together};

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

/// One process's end of a group.
pub struct Group(Link);

impl Group {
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

    pub fn rank(&self) -> usize {
        self.0.rank
    }

    pub fn size(&self) -> usize {
        self.0.size
    }

    pub fn agree(&self, plan: &Plan) -> Result<()> {
        let ((), notes) =
            together(&self.0, Phase::Agree, |proceed| Ok(((), digest::of(plan, None, proceed)?)))?;
        digest::compare(&notes)
    }

    pub fn export(
        &self,
        plan: &Plan,
        checkpoint: &Checkpoint,
        folder: &Path,
        options: &ExportOptions,
    ) -> Result<Report> {
        let (link, is_first) = (&self.0, self.rank() == 0);
        let new_export =
            |record: Option<&str>| Export::new(plan, checkpoint, folder, options, record);
        let ((mut export, record), notes) = together(link, Phase::Agree, |proceed| {
            let record = record::text(plan, checkpoint)?;
            let export = new_export(record.as_deref())?;
            Ok(((export, record), digest::of(plan, Some(checkpoint), proceed)?))
        })?;
        digest::compare(&notes)?;
        // The ranks may know their inputs by different names, and so make different records. The
        // record's length decides where each tensor goes, so all ranks must use the record of rank
        // 0.
        let first = self.of_first_rank(record.as_deref().unwrap_or_default())?;
        if record.is_some_and(|own| own != first) {
            export = new_export(Some(&first))?;
        }

        let ((staging, shared), notes) = together(link, Phase::Stage, |proceed| {
            let (staging, shared) = is_first.then(|| export.stage(proceed)).transpose()?.unzip();
            let name = staging.as_ref().map(|staging| staging.name()).unwrap_or_default();
            Ok(((staging, shared), name))
        })?;
        // A rank that wrote over what is shared with the base would take up space for it after all.
        let shared = self.of_first_rank(&json!(shared).to_string())?;
        let shared = serde_json::from_str(&shared).unwrap_or_default();
        let (sums, _) = together(link, Phase::Write, |proceed| {
            let staged = export.staged_folder(&notes[0]).filter(|staged| staged.is_dir());
            let staged = staged.ok_or_else(|| error!(Distributed, "what rank 0 writes beside {} cannot be seen here; put the output on a file system that all ranks share", folder.display()))?;
            Ok((export.write(&staged, &shared, (link.rank, link.size), proceed)?, String::new()))
        })?;
        let mut report = export.report(&self.total(&sums)?)?;

        // The replaced output is removed only after the other ranks have been told of the success,
        // as removing it can take long.
        let mut published = None;
        let announced = together(link, Phase::Publish, |_| {
            published = staging.map(|staging| export.publish(staging)).transpose()?;
            Ok(((), String::new()))
        });
        let Some(published) = published else { return announced.map(|_| report) };
        // The output is complete by now, even if another rank has stopped listening.
        report.warnings.extend(published.finish());
        Ok(report)
    }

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

    /// The text that rank 0 gives.
    fn of_first_rank(&self, own: &str) -> Result<String> {
        let lengths = self.0.all_gather(&(own.len() as u64).to_le_bytes())?;
        let len = bytemuck::pod_read_unaligned::<u64>(&lengths[0]) as usize;
        // All ranks must send the same number of bytes, and at least one.
        let mut bytes = own.as_bytes().to_vec();
        bytes.resize(len + 1, 0);
        Ok(String::from_utf8_lossy(&self.0.all_gather(&bytes)?[0][..len]).into_owned())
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
