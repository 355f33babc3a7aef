//! Hub ids, fetched into the cache that the Python tools use.

mod client;
mod select;

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use client::{Fault, Repository, Snapshot};
use lorafuse::{Checkpoint, Error, ErrorKind, Result};
use tempfile::TempDir;

use super::inputs::Need;
use super::source::HubId;
use super::terminal::listed;

/// The most that safetensors allows a header.
const HEADER_LIMIT: u64 = 100_000_000;

#[derive(Default)]
pub struct Hub {
    pub warnings: Vec<String>,
    /// Models that are headers only. They last as long as this does.
    outlines: Vec<TempDir>,
}

fn is_offline() -> bool {
    let value = std::env::var("HF_HUB_OFFLINE").or_else(|_| std::env::var("TRANSFORMERS_OFFLINE"));
    ["1", "on", "yes", "true"].contains(&value.unwrap_or_default().to_ascii_lowercase().as_str())
}

impl Hub {
    /// A folder that has what is needed of a repository.
    pub fn fetch(&mut self, id: &HubId, need: Need) -> Result<PathBuf> {
        let repository = Repository::new(id)?;
        let cached = || repository.cached().filter(|folder| select::has_weights(folder));
        if is_offline() {
            let message = format!(
                "{id} is neither a path here nor in the hub's cache, and HF_HUB_OFFLINE is set; check the path, or unset it"
            );
            let folder = cached().ok_or_else(|| Error::new(ErrorKind::NotFound, message))?;
            return Ok(self.unchecked(id, need, folder));
        }
        let snapshot = match repository.snapshot() {
            Ok(snapshot) => snapshot,
            Err(fault) => {
                let folder = fault.is_outage().then(cached).flatten();
                let folder = folder.ok_or_else(|| fault.explain(id))?;
                self.warnings
                    .push(format!("the hub cannot be reached, so {id} is the cached copy"));
                return Ok(self.unchecked(id, need, folder));
            }
        };
        match need {
            Need::Either if !snapshot.has(select::ADAPTER_CONFIG) => self.model(&snapshot, need),
            Need::Adapter | Need::Either => snapshot.complete(&select::adapter(&snapshot)?),
            Need::Weights(_) | Need::Headers => self.model(&snapshot, need),
        }
    }

    /// A cached copy that nothing can complete. Python's loaders cache only a config and weights.
    fn unchecked(&mut self, id: &HubId, need: Need, folder: PathBuf) -> PathBuf {
        let has_tokenizer =
            ["tokenizer_config.json", "tokenizer.json"].iter().any(|it| folder.join(it).exists());
        if matches!(need, Need::Adapter | Need::Weights(_)) && !has_tokenizer {
            self.warnings.push(format!(
                "the cached copy of {id} has no tokenizer; if its repository has one, run once with the hub in reach"
            ));
        }
        folder
    }

    fn model(&mut self, snapshot: &Snapshot, need: Need) -> Result<PathBuf> {
        let mut indexed;
        let mut shards = select::unindexed_shards(snapshot);
        let index = select::index(snapshot);
        if shards.is_empty() && index.is_none() {
            return Err(select::no_model(snapshot));
        }
        let config = Some(select::MODEL_CONFIG).filter(|file| snapshot.has(file));
        let descriptions: Vec<_> = index.into_iter().chain(config).collect();
        snapshot.download(&descriptions)?;

        let checkpoint = index.map(|_| Checkpoint::open(&snapshot.folder)).transpose()?;
        // An index is stale if it names none of the files, as after a conversion to MLX.
        let is_current = |it: &&Checkpoint| it.shards().iter().any(|shard| snapshot.has(shard));
        if let Some(checkpoint) = checkpoint.as_ref().filter(is_current) {
            indexed = checkpoint.shards();
            if let Need::Weights(part) = need
                && let Some(stage) = part.stage(checkpoint.catalog())?
            {
                indexed = stage.shards(checkpoint)?;
            }
            shards = indexed.iter().map(String::as_str).collect();
        }

        if matches!(need, Need::Weights(_)) {
            let (side, doubtful) = select::side_files(snapshot);
            if !doubtful.is_empty() {
                let (id, files) = (snapshot.id(), listed(doubtful));
                self.warnings.push(format!(
                    "further weights of {id} were not fetched ({files}); if the model needs them, fetch it with `hf download` and give its folder"
                ));
            }
            return snapshot.complete(&[side, shards].concat());
        }
        if shards.iter().all(|shard| snapshot.folder.join(shard).exists()) {
            return Ok(snapshot.folder.clone());
        }
        let outline = outline(snapshot, &descriptions, &shards)?;
        let folder = outline.path().into();
        self.outlines.push(outline);
        Ok(folder)
    }
}

/// A temporary model whose shards have their headers, and holes in the place of their values.
fn outline(snapshot: &Snapshot, descriptions: &[&str], shards: &[&str]) -> Result<TempDir> {
    let failed = |error: io::Error| {
        Error::new(ErrorKind::Io, format_args!("cannot write a temporary file: {error}"))
    };
    let folder = TempDir::with_prefix("lorafuse-").map_err(failed)?;
    for name in descriptions.iter().chain(shards).filter(|name| snapshot.has(name)) {
        let (cached, path) = (snapshot.folder.join(name), folder.path().join(name));
        if let Ok(cached) = fs::canonicalize(cached) {
            symlink(cached, path).map_err(failed)?;
        } else {
            let header = header(snapshot, name).map_err(|fault| fault.explain(snapshot.id()))?;
            write_sparse(&path, &header, snapshot.files[*name]).map_err(failed)?;
        }
    }
    Ok(folder)
}

/// The start of a shard up to its values. If that makes no sense, opening it will say so.
fn header(snapshot: &Snapshot, name: &str) -> Result<Vec<u8>, Fault> {
    let size = snapshot.files[name];
    let start = snapshot.first_bytes(name, size.min(1 << 16))?;
    let length = start.first_chunk().map_or(0, |bytes| u64::from_le_bytes(*bytes));
    if length > HEADER_LIMIT || 8 + length <= start.len() as u64 {
        return Ok(start);
    }
    snapshot.first_bytes(name, size.min(8 + length))
}

fn write_sparse(path: &Path, start: &[u8], size: u64) -> io::Result<()> {
    let mut file = File::create(path)?;
    file.write_all(start)?;
    file.set_len(size)
}
