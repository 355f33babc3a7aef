//! A base model on disk: its headers, index and config.

mod catalog;
pub(crate) mod config;
mod locate;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use catalog::Catalog;
pub(crate) use catalog::Entry;
pub(crate) use locate::{INDEX, Index, SINGLE_FILE};

use crate::error::{ErrorKind, Problems, Result, ensure, error, printable};
use crate::format::header::{self, Header, Stored};
use crate::format::input::Input;
use config::Config;

/// A folder of safetensors weights, in one file or in shards with an index.
///
/// Opening reads headers only. Shards may be absent, which is an error once a plan needs them.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    folder: PathBuf,
    catalog: Catalog,
    tensors: BTreeMap<String, Arc<Stored>>,
    /// Those that are present, by file name.
    pub(crate) shards: BTreeMap<String, Header>,
    pub(crate) index: Option<Index>,
    pub(crate) warnings: Vec<String>,
}

impl Checkpoint {
    /// Opens a model's folder.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let locate::Located { folder, shards: files, index, warnings } =
            locate::locate(path.as_ref())?;
        let mut problems = Problems::default();
        let mut shards = BTreeMap::new();
        for file in files {
            let header = match Input::at(&folder.join(&file)) {
                Err(error) if error.kind() == ErrorKind::NotFound && index.is_some() => continue,
                input => input
                    .and_then(|input| header::read(&Arc::new(input), ErrorKind::InvalidCheckpoint)),
            };
            shards.extend(problems.keep(header).map(|header| (file, header)));
        }
        problems.finish()?;

        let tensors = gather(&shards, index.as_ref())?;
        let known = tensors
            .iter()
            .map(|(name, tensor)| (name.clone(), Entry::Known(tensor.dtype, tensor.shape.clone())));
        let mut entries: BTreeMap<_, _> = known.collect();
        let mut problems = Problems::default();
        for (name, file) in index.iter().flat_map(|index| &index.places) {
            if !shards.contains_key(file) {
                entries.insert(name.clone(), Entry::Absent(folder.join(file)));
            } else if !tensors.contains_key(name) {
                let shard = folder.join(file);
                let error = error!(
                    InvalidCheckpoint,
                    "the index puts {name} in {}, which lacks it; fetch the model again",
                    shard.display()
                );
                problems.push(error.about(name));
            }
        }
        problems.finish()?;
        ensure!(!entries.is_empty(), InvalidCheckpoint, "{} holds no tensor", folder.display());

        let is_from_mlx = shards
            .values()
            .any(|shard| shard.metadata.get("format").is_some_and(|format| format == "mlx"));
        let catalog =
            Catalog { entries, config: Config::read(&folder), is_from_mlx, is_whole: true };
        tracing::debug!(folder = ?folder, shards = shards.len(), tensors = tensors.len(), "opened a checkpoint");
        let warnings = warnings.iter().map(|warning| printable(warning)).collect();
        Ok(Self { folder, catalog, tensors, shards, index, warnings })
    }

    /// The folder.
    pub fn path(&self) -> &Path {
        &self.folder
    }

    /// What the checkpoint holds.
    pub fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    /// The sorted names of its weight files, including those that the index names and are absent.
    pub fn shards(&self) -> Vec<String> {
        let indexed = self.index.iter().flat_map(|index| index.places.values());
        let files: BTreeSet<_> = self.shards.keys().chain(indexed).map(String::as_str).collect();
        files.into_iter().map(String::from).collect()
    }

    /// What its user should know, such as that a weight file in the folder was not read.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    pub(crate) fn tensor(&self, name: &str) -> Result<&Stored> {
        self.catalog.describe(name)?;
        Ok(&self.tensors[name])
    }

    /// The name of the file that holds a tensor, present or not.
    pub(crate) fn shard_of(&self, name: &str) -> Option<&str> {
        match self.tensors.get(name) {
            Some(tensor) => tensor.input.path().file_name()?.to_str(),
            None => self.index.as_ref()?.places.get(name).map(String::as_str),
        }
    }
}

/// Loaders read all of a shard, so a tensor that the index omits counts. Of two copies, the index
/// says which does.
fn gather(
    shards: &BTreeMap<String, Header>,
    index: Option<&Index>,
) -> Result<BTreeMap<String, Arc<Stored>>> {
    let mut tensors = BTreeMap::<_, Arc<Stored>>::new();
    let mut problems = Problems::default();
    for (file, header) in shards {
        for tensor in &header.tensors {
            let name = &tensor.name;
            let is_stale =
                index.and_then(|index| index.places.get(name)).is_some_and(|place| place != file);
            if !is_stale && let Some(other) = tensors.insert(name.clone(), tensor.clone()) {
                let other = other.input.path().display();
                problems.push(
                    error!(
                        InvalidCheckpoint,
                        "{name} is in both {other} and {file}; remove the stale shard"
                    )
                    .about(name),
                );
            }
        }
    }
    problems.finish().map(|()| tensors)
}
