//! The files that training saved beside an adapter, sorted by what they are.

pub mod arguments;
pub mod names;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::common::error::Result;
use crate::container::modules;
use crate::container::tokenizer::Tokenizer;
use crate::io::folder;
use arguments::Arguments;
use names::Role;

/// The other files in an adapter's folder, less its training state. Paths are relative to it.
#[derive(Debug, Default)]
pub struct Beside {
    pub folder: PathBuf,
    pub tokenizer: Arc<Tokenizer>,
    /// The other files that loaders read, with those of sentence-transformers' modules.
    pub settings: BTreeSet<PathBuf>,
    pub arguments: Vec<Arguments>,
    pub trained_weights: Vec<PathBuf>,
    pub unknown_weights: Vec<PathBuf>,
    /// Other files, and whole folders.
    pub unknown: Vec<PathBuf>,
}

impl Beside {
    /// Sorts the files in `folder`, where the adapter's own are `weights`.
    pub fn read(folder: &Path, weights: &Path) -> Result<Self> {
        let mut beside = Self {
            folder: folder.into(),
            tokenizer: Arc::new(Tokenizer::in_folder(folder)),
            settings: modules::files_in(folder).into_iter().collect(),
            ..Self::default()
        };
        let modules = modules::in_folder(folder);
        for name in folder::list(folder)?.into_iter().map(PathBuf::from) {
            let is_module = modules.iter().any(|module| module.path.starts_with(&name));
            if is_module || weights.file_name() == Some(name.as_os_str()) {
                continue;
            }
            match names::role(&name) {
                Role::Known | Role::Tokenizer => {}
                Role::Settings => _ = beside.settings.insert(name),
                Role::Arguments => beside.arguments.extend(Arguments::read(&folder.join(name))),
                Role::TrainedWeights => beside.trained_weights.push(name),
                Role::UnknownWeights => beside.unknown_weights.push(name),
                Role::Unknown => beside.unknown.push(name),
            }
        }
        Ok(beside)
    }
}
