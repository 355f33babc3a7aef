//! What the caller asks for.

use std::path::Path;
use std::sync::Arc;

use tracing::debug_span;

use super::adapter::Adapter;
use super::catalog::Catalog;
use super::checkpoint::Checkpoint;
use super::plan::Plan;
use super::stage::Stage;
use super::weights::WeightMap;
use crate::common::dtype::DType;
use crate::common::error::{Result, ensure};
use crate::mlx::Device;
use crate::plan::allowed::Allowed;
use crate::plan::options::Options;
use crate::plan::place::layout::Conv1dPolicy;
use crate::plan::place::rename::Rename;
use crate::plan::planner;
use crate::plan::step::request::QuantizedFormat;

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

/// Adapters and options, to be planned against a base.
///
/// With no adapter, a fusion is a plain load or copy, or a change of storage.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Fusion {
    adapters: Vec<(Adapter, f64)>,
    options: Options,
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

    /// Gives the result the tokenizer in this folder, whatever tokenizers the adapters have. It
    /// settles a conflict between them. If the folder has no chat template, the base's is kept.
    pub fn tokenizer(mut self, folder: impl AsRef<Path>) -> Self {
        self.options.tokenizer = Some(folder.as_ref().into());
        self
    }

    /// Produces one stage only. The whole of each adapter is still checked against the base.
    pub fn stage(mut self, stage: Stage) -> Self {
        self.options.stage = Some(stage.0);
        self
    }

    /// Renames the adapters' modules, for names that no rule matches with the base's.
    ///
    /// In each path, the first run of whole names that is `from` becomes `to`, which may be empty.
    /// So `rename("student.model", "model")` turns `student.model.layers.0.mlp.up_proj` into
    /// `model.layers.0.mlp.up_proj`. Several renames apply in order. Planning fails if one of them
    /// matches nothing.
    pub fn rename(mut self, from: impl AsRef<str>, to: impl AsRef<str>) -> Self {
        self.options.renames.push(Rename::new(from.as_ref(), to.as_ref()));
        self
    }

    /// Sets what to do about Conv1D projections.
    pub fn conv1d(mut self, policy: Conv1dPolicy) -> Self {
        self.options.conv1d = policy;
        self
    }

    /// Stores every `F32`, `F16` and `BF16` tensor, touched or not, as this one of them. Untouched
    /// vectors that a 16-bit model keeps in `F32`, such as a router's bias, stay as they are.
    pub fn dtype(mut self, dtype: DType) -> Self {
        self.options.request.dtype = Some(dtype);
        self
    }

    /// Makes every quantized weight dense.
    pub fn dequantize(mut self, dequantize: bool) -> Self {
        self.options.request.dequantize = dequantize;
        self
    }

    /// Stores the quantized weights that an adapter changes with this many bits: 2, 3, 4, 5, 6 or 8.
    pub fn bits(mut self, bits: usize) -> Self {
        self.options.request.bits = Some(bits);
        self
    }

    /// Lets the model's tensors grow by at most this share, from 0 to 1, of their bytes. They are
    /// spent on wider codes for the changed weights in which rounding does the most harm.
    pub fn max_growth(mut self, share: f64) -> Self {
        self.options.request.max_growth = Some(share);
        self
    }

    /// Quantizes the result of fusing into a dense base, in the same pass. It takes the layers that
    /// the format's own tool would, touched or not, and rounds them to nearest on that tool's grid.
    pub fn quantize(mut self, format: QuantizedFormat) -> Self {
        self.options.request.quantize = Some(format);
        self
    }

    /// Sets how many values share a scale in [`QuantizedFormat::Affine`]: 32, 128, or by default 64.
    pub fn group_size(mut self, size: usize) -> Self {
        self.options.request.group_size = Some(size);
        self
    }

    /// Fails, with nothing changed, if any tensor [retains](crate::TensorReport::retained) less.
    pub fn min_retained(mut self, share: f64) -> Self {
        self.options.min_retained = Some(share);
        self
    }

    /// Refuses an adapter that would change or add a module whose path does not pass `test`.
    /// Nothing is skipped: planning fails with [`Limit`](crate::ErrorKind::Limit), and names each.
    ///
    /// The path is the base's, such as `model.layers.0.self_attn.q_proj`, whatever the adapter calls
    /// the module. A change that reaches a module through tied embeddings counts too.
    pub fn allow_modules(mut self, test: impl Fn(&str) -> bool + Send + Sync + 'static) -> Self {
        self.options.allowed = Some(Allowed(Arc::new(test)));
        self
    }

    /// Computes dense weights on this device. Quantized ones are always computed on the CPU.
    pub fn device(mut self, device: Device) -> Self {
        self.options.device = device;
        self
    }

    /// Works on this many threads, and not on one for each core. The result is the same.
    pub fn threads(mut self, threads: usize) -> Self {
        self.options.threads = Some(threads);
        self
    }

    /// Checks everything that names, shapes and configs can show, and reports all problems
    /// together. It computes nothing. It reads values only to compare two adapters' copies of one
    /// frozen weight, and to see whether an adapter is one that the base's record lists.
    pub fn plan(&self, catalog: &Catalog) -> Result<Plan> {
        let _span = debug_span!("plan", adapters = self.adapters.len()).entered();
        for (_, scale) in &self.adapters {
            ensure!(
                (*scale as f32).is_finite(),
                NotFinite,
                "an adapter's scale is {scale:e}, and must be a finite number"
            );
        }
        let members = self.adapters.iter().flat_map(|(adapter, scale)| adapter.scaled(*scale));
        let infos = self.adapters.iter().map(|(adapter, scale)| adapter.info().with_scale(*scale));
        planner::plan(&self.options, members.collect(), infos.collect(), &catalog.0).map(Plan)
    }
}
