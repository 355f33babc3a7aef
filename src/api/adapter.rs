//! An open adapter, or a blend of several.

use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use tracing::debug_span;

use super::checkpoint::Checkpoint;
use crate::adapter::blend::{self, BlendOptions};
use crate::adapter::contents::Contents;
use crate::adapter::info::AdapterInfo;
use crate::adapter::norm::{self, UpdateNorm};
use crate::adapter::{self, Member, ReadOptions};
use crate::common::error::{Problems, Result};
use crate::dialect::Dialect;
use crate::exec::Progress;
use crate::linalg::Rank;
use crate::ops::layer::{self, Layer};
use crate::ops::save::prune::BlendMethod;
use crate::ops::save::{self, SaveReport};
use crate::plan::place::rename::Rename;

/// An adapter as PEFT or mlx-lm saved it, or a blend of several. Cloning is cheap.
///
/// Opening checks names, shapes and the config. The file stays open, and values are read when they
/// are used; if it has been written to by then, that is an error.
#[derive(Clone)]
pub struct Adapter {
    members: Arc<[Member]>,
    info: Arc<AdapterInfo>,
}

impl Adapter {
    /// Opens an adapter's folder, or its weights file together with the config beside it.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_with(path, &ReadOptions::new())
    }

    /// [`open`](Self::open), with options.
    pub fn open_with(path: impl AsRef<Path>, options: &ReadOptions) -> Result<Self> {
        let _span = debug_span!("open", adapter = ?path.as_ref()).entered();
        adapter::open(path.as_ref(), options).map(Self::of)
    }

    /// Reads the bytes of a weights file, and the text of `adapter_config.json` if there is one.
    /// The bytes are copied, after the size limit has been checked.
    pub fn from_bytes(weights: &[u8], config: Option<&str>, options: &ReadOptions) -> Result<Self> {
        let _span = debug_span!("open", bytes = weights.len()).entered();
        adapter::from_bytes(weights, config, options).map(Self::of)
    }

    /// Makes a LoRA adapter of factors in memory, each under its module's path, such as
    /// `model.layers.0.self_attn.q_proj`. The factors are copied, and padded with zeros to one rank.
    ///
    /// The adapter acts like one that `dialect`'s tool saved, so give the tool whose names and form
    /// of the model the factors were made for. An embedding's layer has the tokens as its outputs.
    pub fn from_layers<S: Into<String>>(
        layers: impl IntoIterator<Item = (S, Layer)>,
        dialect: Dialect,
    ) -> Result<Self> {
        let layers = layers.into_iter().map(|(module, layer)| (module.into(), layer));
        layer::assemble(layers, dialect).map(Self::of)
    }

    /// The adapter whose change is the weighted sum of these adapters' changes.
    ///
    /// They may differ in rank, dialect and targets. Nothing is approximated and no value is read:
    /// fusing a blend gives the same bytes as fusing its parts together.
    pub fn blend(parts: &[(&Self, f64)]) -> Result<Self> {
        Self::blend_with(parts, &BlendOptions::new())
    }

    /// [`blend`](Self::blend), with other budgets.
    pub fn blend_with(parts: &[(&Self, f64)], options: &BlendOptions) -> Result<Self> {
        let _span = debug_span!("blend", parts = parts.len()).entered();
        let parts: Vec<_> = parts.iter().map(|(part, weight)| (&*part.members, *weight)).collect();
        blend::blend(&parts, options).map(Self::of_members)
    }

    /// What the adapter is.
    pub fn info(&self) -> &AdapterInfo {
        &self.info
    }

    /// Reads all values, and names every tensor that holds NaN or infinity. Fusing does the same
    /// for the values that it uses, so this is for checking an adapter ahead of time.
    pub fn check_values(&self) -> Result<()> {
        let _span = debug_span!("check_values").entered();
        let mut problems = Problems::default();
        for member in self.members.iter() {
            member.contents.check_values(&mut problems);
        }
        problems.finish()
    }

    /// The Frobenius norm of the low-rank update that is added to a module, scale included.
    ///
    /// It is worked out from the factors, without forming their product. It is `None` if nothing
    /// low-rank is added there, as with DoRA, whose change depends on the base.
    pub fn update_norm(&self, module: &str) -> Result<Option<f64>> {
        norm::of_module(&self.members, module)
    }

    /// The same for each layer, and for each module outside the layers, sorted by path and number.
    /// Updates whose size depends on the base are left out.
    pub fn update_norms(&self) -> Result<Vec<UpdateNorm>> {
        let _span = debug_span!("update_norms").entered();
        norm::by_layer(&self.members, &self.info)
    }

    /// Reads the update of one linear layer, with the adapter's own scale or the blend's weights.
    ///
    /// `module` is as in [`TargetInfo::module`](crate::TargetInfo::module), with or without prefixes
    /// such as `model.`. A module that the adapter changes in any way but plain LoRA is refused.
    pub fn layer(&self, module: &str) -> Result<Layer> {
        layer::layer(&self.members, module)
    }

    /// Writes the adapter, or the blend as one adapter, for PEFT or mlx-lm to load.
    ///
    /// Ranks are concatenated and factors are stored as f32, so the tool computes what the parts do
    /// together. Whatever its format cannot hold, or has no certain name in it, is refused by name.
    /// The tokenizer and configs beside a part are copied. The folder appears whole or not at all.
    pub fn save(
        &self,
        folder: impl AsRef<Path>,
        dialect: Dialect,
        options: &SaveOptions,
    ) -> Result<SaveReport> {
        let _span = debug_span!("save", folder = ?folder.as_ref()).entered();
        save::save(&self.members, &self.info, folder.as_ref(), dialect, &options.0)
    }

    /// Whether a tokenizer or a config was saved beside any part.
    pub(super) fn has_side_files(&self) -> bool {
        let mut beside = self.members.iter().filter_map(|member| member.contents.beside.as_ref());
        beside.any(|beside| !beside.settings.is_empty() || !beside.tokenizer.files.is_empty())
    }

    /// The saved adapters that it consists of, with their weights multiplied by `scale`.
    pub(super) fn scaled(&self, scale: f64) -> impl Iterator<Item = Member> {
        let scaled =
            move |member: &Member| Member { weight: member.weight * scale, ..member.clone() };
        self.members.iter().map(scaled)
    }

    fn of(contents: Contents) -> Self {
        Self::of_members(vec![Member { contents: Arc::new(contents), weight: 1.0 }])
    }

    fn of_members(members: Vec<Member>) -> Self {
        Self { info: Arc::new(AdapterInfo::of(&members)), members: members.into() }
    }
}

impl std::fmt::Debug for Adapter {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let info = self.info();
        f.debug_struct("Adapter")
            .field("path", &info.path())
            .field("methods", &info.methods())
            .finish_non_exhaustive()
    }
}

/// How an adapter is saved.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct SaveOptions(save::Options);

// Callers may hold these options across `catch_unwind`. Saving changes nothing in them.
impl UnwindSafe for SaveOptions {}
impl RefUnwindSafe for SaveOptions {}

impl SaveOptions {
    /// Nothing is replaced, and there is no base.
    pub fn new() -> Self {
        Self::default()
    }

    /// Lets the result replace a folder that is empty, or that opens as an adapter and has only
    /// files that are part of one or are in the result too. An input is never replaced.
    pub fn overwrite(mut self, overwrite: bool) -> Self {
        self.0.overwrite = overwrite;
        self
    }

    /// Gives the model that the adapter is for. The adapter is checked against it, and it shows what
    /// the other tool calls each module and whether the head is tied. Of its values, only those
    /// that the adapter has a copy of are read.
    pub fn base(mut self, checkpoint: &Checkpoint) -> Self {
        self.0.base = Some(checkpoint.inner.clone());
        self
    }

    /// Renames the adapter's modules, as [`Fusion::rename`](crate::Fusion::rename) does. The saved
    /// adapter has the new names. This needs the [base](Self::base).
    pub fn rename(mut self, from: impl AsRef<str>, to: impl AsRef<str>) -> Self {
        self.0.renames.push(Rename::new(from.as_ref(), to.as_ref()));
        self
    }

    /// Saves the tokenizer in this folder with the adapter, whatever tokenizers its parts have.
    pub fn tokenizer(mut self, folder: impl AsRef<Path>) -> Self {
        self.0.tokenizer = Some(folder.as_ref().into());
        self
    }

    /// Saves the best approximation of each module's update that has this rank. The
    /// [report](SaveReport::approximations) says how much of each was kept.
    pub fn rank(mut self, rank: Rank) -> Self {
        self.0.reduction.rank = Some(rank);
        self
    }

    /// Combines the parts of a blend in another way than their sum. The result is cut to the
    /// [rank](Self::rank), which by default is the highest of any part.
    pub fn method(mut self, method: BlendMethod) -> Self {
        self.0.reduction.method = method;
        self
    }

    /// Cuts ranks on this many threads, from 1 to 1,024. The default is one for each core, and the
    /// result does not depend on it.
    pub fn threads(mut self, threads: usize) -> Self {
        self.0.reduction.threads = Some(threads);
        self
    }

    /// Calls `progress` while ranks are cut, from one worker at a time.
    pub fn progress(mut self, progress: impl Fn(&Progress) + Send + Sync + 'static) -> Self {
        self.0.run = self.0.run.progress(progress);
        self
    }

    /// Stops soon after `flag` is set, removes what was written, and returns an error of the kind
    /// [`Cancelled`](crate::ErrorKind::Cancelled). A signal handler may set it.
    pub fn cancel_on(mut self, flag: Arc<AtomicBool>) -> Self {
        self.0.run = self.0.run.cancel_on(flag).writing_files();
        self
    }
}
