//! Which files of a repository make up its model, judging by their names.

use std::path::Path;

use tempfile::TempDir;

use super::{Checkpoint, files};
use crate::catalog::config;
use crate::common::error::Result;
use crate::io::folder;

/// How the names of the files end that loaders read. A model loads without its card or pictures.
const LOADED: [&str; 9] =
    [".safetensors", ".bin", ".json", ".jsonl", ".jinja", ".model", ".tiktoken", ".txt", ".py"];

/// Fetches these small files, and gives a folder that holds them and nothing else.
pub type Fetch<'a> = &'a dyn Fn(&[&str]) -> Result<TempDir>;

/// Fetches so many bytes from the start of a shard.
pub type FirstBytes<'a> = &'a dyn Fn(u64) -> Result<Vec<u8>>;

/// For a shard of this name and length: the start and the length of a file that opens as it does,
/// and whose rest is a hole.
pub type Outline = fn(&str, u64, FirstBytes) -> Result<(Vec<u8>, u64)>;

/// The files of a repository's model.
pub struct Selection {
    /// The small files without which the model cannot be opened.
    pub settings: Vec<String>,
    pub shards: Vec<String>,
    /// The model without its shards, if the settings say which tensor is in which.
    pub indexed: Option<Checkpoint>,
    /// The files that an export copies.
    pub side: Vec<String>,
    /// Further weights, which an export may or may not copy. Only their content can tell.
    pub doubtful: Vec<String>,
    pub outline: Outline,
}

/// The names that [`folder::list`] would give for a copy of the repository, less its folders.
pub fn at_top(names: &[String]) -> Vec<String> {
    names.iter().filter(|name| !name.contains('/') && !name.starts_with('.')).cloned().collect()
}

/// Whether a folder has any weights. The Python tools often cache just a config.
pub fn has_weights(path: &Path) -> bool {
    let is_weights =
        |name: &String| files::weights(Path::new(name)).is_some() && !name.ends_with(".json");
    let has_own = |path: &Path| folder::list(path).is_ok_and(|names| names.iter().any(is_weights));
    // A pipeline's are in the folders of its components.
    let mut inner = folder::list(path).into_iter().flatten().map(|name| path.join(name));
    has_own(path) || (path.join(config::PIPELINE_FILE).exists() && inner.any(|it| has_own(&it)))
}

/// Whether a loader may read this file.
pub fn is_loaded(name: &str) -> bool {
    LOADED.iter().any(|ending| name.ends_with(ending))
}
