//! What the caller asks for.

use std::num::NonZeroUsize;

use super::request::Request;
use super::{Conv1dPolicy, Plan, Stage, planner};
use crate::error::{Result, ensure};
use crate::mlx::Device;
use crate::{Adapter, Catalog, DType, limits};

/// Adapters and options, to be planned against a base.
///
/// With no adapter, a fusion is a plain load or copy, or a change of storage.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Fusion {
    pub(super) adapters: Vec<(Adapter, f64)>,
    pub(super) stage: Option<Stage>,
    pub(super) conv1d: Conv1dPolicy,
    pub(super) request: Request,
    pub(crate) min_retained: Option<f64>,
    pub(crate) device: Device,
    threads: Option<usize>,
}

impl Fusion {
    /// No adapters yet, the whole model, and the base's own storage.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an adapter. `scale` multiplies the change that it makes, and may be zero or negative.
    ///
    /// Each adapter's change is worked out against the base alone; the changes are then added, and
    /// the sum is rounded once.
    pub fn adapter(mut self, adapter: &Adapter, scale: f64) -> Self {
        self.adapters.push((adapter.clone(), scale));
        self
    }

    /// Produces one stage only. The whole of each adapter is still checked against the base.
    pub fn stage(mut self, stage: Stage) -> Self {
        self.stage = Some(stage);
        self
    }

    /// Sets what to do about Conv1D projections.
    pub fn conv1d(mut self, policy: Conv1dPolicy) -> Self {
        self.conv1d = policy;
        self
    }

    /// Stores every `F32`, `F16` and `BF16` tensor, touched or not, as this one of them. Untouched
    /// vectors that a 16-bit model keeps in `F32`, such as a router's bias, stay as they are.
    pub fn dtype(mut self, dtype: DType) -> Self {
        self.request.dtype = Some(dtype);
        self
    }

    /// Makes every quantised weight dense.
    pub fn dequantize(mut self, dequantize: bool) -> Self {
        self.request.dequantize = dequantize;
        self
    }

    /// Stores the quantised weights that an adapter changes with this many bits: 2, 3, 4, 5, 6 or 8.
    pub fn bits(mut self, bits: usize) -> Self {
        self.request.bits = Some(bits);
        self
    }

    /// Fails, with nothing changed, if any tensor [retains](crate::TensorReport::retained) less.
    pub fn min_retained(mut self, share: f64) -> Self {
        self.min_retained = Some(share);
        self
    }

    /// Computes dense weights on this device. Quantised ones are always computed on the CPU.
    pub fn device(mut self, device: Device) -> Self {
        self.device = device;
        self
    }

    /// Works on this many threads, and not on one for each core. The result is the same.
    pub fn threads(mut self, threads: usize) -> Self {
        self.threads = Some(threads);
        self
    }

    /// Checks everything that names, shapes and configs can show, and reports all problems together.
    /// It computes nothing, and reads a file only to compare two adapters' copies of one frozen weight.
    pub fn plan(&self, catalog: &Catalog) -> Result<Plan> {
        for (_, scale) in &self.adapters {
            ensure!(
                (*scale as f32).is_finite(),
                NotFinite,
                "an adapter's scale is {scale:e}, and must be a finite number"
            );
        }
        let share = self.min_retained.unwrap_or(0.0);
        ensure!(
            (0.0..=1.0).contains(&share),
            InvalidArgument,
            "the share to retain is {share}, and must be from 0 to 1"
        );
        let threads = self.threads.unwrap_or(1);
        ensure!(
            (1..=limits::THREADS).contains(&threads),
            InvalidArgument,
            "{threads} threads were asked for; choose 1 to {}",
            limits::THREADS
        );
        planner::plan(self, catalog)
    }

    /// The options, other than the stage, on which the result depends.
    pub(crate) fn settings(&self) -> String {
        format!("{:?}", (self.conv1d, self.request, self.min_retained, self.device))
    }

    pub(crate) fn thread_count(&self) -> usize {
        self.threads
            .unwrap_or_else(|| std::thread::available_parallelism().map_or(1, NonZeroUsize::get))
    }
}
