//! One adapter as it was saved: its tensors and its config, checked against each other.

use std::collections::{BTreeSet, HashMap};
use std::panic::AssertUnwindSafe;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use super::side::Beside;
use super::tied;
use crate::common::error::{Problems, Result, ensure};
use crate::dialect::reading::Parsed;
use crate::dialect::reading::scale::ScaleSource;
use crate::dialect::reading::selection::Selection;
use crate::dialect::reading::settings::{Hints, Settings};
use crate::dialect::{self, Dialect};
use crate::family::diffusion::Family;
use crate::io::header::{Metadata, Stored};
use crate::record::fingerprint;
use crate::update::factor::matrix;
use crate::update::kinds::Method;
use crate::update::target::{Change, Target};

#[derive(Debug)]
pub struct Contents {
    /// The folder or file that the caller named, if it came from one.
    pub path: Option<PathBuf>,
    /// The folder that holds it, where a tokenizer may lie too.
    pub folder: Option<PathBuf>,
    /// The name under which a fused model's record lists it. This does not depend on how the path
    /// was written.
    pub name: Option<String>,
    /// The other files in that folder, if it is the adapter's own.
    pub beside: Option<Beside>,
    /// Those of its main file come first.
    pub tensors: Vec<Arc<Stored>>,
    pub dialect: Dialect,
    pub methods: BTreeSet<Method>,
    pub targets: Vec<Target>,
    pub scale_source: ScaleSource,
    /// The modules that the config selects. Matching a name against them changes only caches, so a
    /// panic cannot leave them inconsistent.
    pub selection: AssertUnwindSafe<Selection>,
    pub hints: Hints,
    /// Whether the token embedding and the head get the same change, and so can stay tied.
    pub keeps_tying: bool,
    pub warnings: Vec<String>,
    /// Indices of the targets, by their modules' paths without wrappers. Made when first needed.
    pub by_bare_path: OnceLock<HashMap<String, Vec<usize>>>,
}

impl Contents {
    pub fn read(
        tensors: Vec<Arc<Stored>>,
        metadata: &Metadata,
        settings: Settings,
    ) -> Result<Self> {
        let (dialect, parsed) = dialect::read(&tensors, metadata, settings)?;
        let Parsed { methods, targets, scale_source, selection, hints, warnings } = parsed;
        Ok(Self {
            path: None,
            folder: None,
            name: None,
            beside: None,
            tensors,
            dialect,
            methods,
            keeps_tying: tied::are_changed_alike(&targets)?,
            targets,
            scale_source,
            selection: AssertUnwindSafe(selection),
            hints,
            warnings,
            by_bare_path: OnceLock::new(),
        })
    }

    /// How messages refer to the adapter.
    pub fn label(&self) -> String {
        self.path.as_ref().map_or_else(|| "the adapter".into(), |path| path.display().to_string())
    }

    /// The family of image models that it seems to be for, by its modules or else by its header.
    pub fn family(&self) -> Option<Family> {
        let inputs = |target: &Target| match &target.change {
            Change::Update(update, _) => update.shape()[1],
            Change::Experts(_) | Change::Saved { .. } => None,
        };
        let modules = self.targets.iter().map(|target| (&*target.module, inputs(target)));
        Family::of_adapter(modules).or(self.hints.stated_family)
    }

    /// Refuses a use of the factors as they are, if their rows are in llama.cpp's order. `purpose`
    /// completes the words "it cannot".
    pub fn check_is_in_own_order(&self, purpose: &str) -> Result<()> {
        ensure!(
            self.hints.converted_to.is_none(),
            Unsupported,
            "{} has llama.cpp's order of rows, so it cannot {purpose}; fuse it, or use the adapter that it was converted from",
            self.label()
        );
        Ok(())
    }

    pub fn fingerprint(&self, threads: Option<usize>) -> Result<String> {
        fingerprint::of(self.tensors.iter().map(Arc::as_ref), threads)
    }

    /// Reads every value, to find those that are not finite.
    pub fn check_values(&self, problems: &mut Problems) {
        matrix::check_finite(&self.tensors, problems);
    }
}
