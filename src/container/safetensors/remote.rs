//! The rules of `locate` and `side`, applied to a repository's list of files.

use std::path::Path;

use super::locate;
use crate::catalog::config;
use crate::common::error::Result;
use crate::common::limits;
use crate::container::Checkpoint;
use crate::container::files::{self, Weights};
use crate::container::remote::{Fetch, FirstBytes, Selection, at_top};

/// The publisher's own format and a trainer's records. No loader reads them, so they are not
/// worth fetching, though an export copies their small files if they are there.
const NOT_FETCHED: [&str; 4] = ["original", "runs", "last-checkpoint", "training_args.bin"];

pub fn select(names: &[String], fetch: Fetch) -> Result<Option<Selection>> {
    let top = at_top(names);
    let index = locate::index_among(&top);
    let config = Some(config::FILE).filter(|file| top.iter().any(|name| name == file));
    let settings: Vec<_> = index.into_iter().chain(config).collect();

    // The index is read apart from any cached shards, which have not been checked yet.
    let indexed = index.map(|_| Checkpoint::open(fetch(&settings)?.path())).transpose()?;
    let indexed = indexed.filter(|indexed| {
        !locate::is_stale(&top, indexed.shards.iter().any(|shard| top.contains(shard)))
    });
    let shards = (indexed.as_ref().map(|indexed| indexed.shards.clone()))
        .or_else(|| locate::unindexed_shards(&top).map(Vec::from_iter));
    let settings = settings.into_iter().map(String::from).collect();
    let (side, doubtful) = side_files(names);
    Ok(shards.map(|shards| Selection { settings, shards, indexed, side, doubtful, outline }))
}

/// The files that an export copies, and further weights that may or may not be among them.
pub fn side_files(names: &[String]) -> (Vec<String>, Vec<String>) {
    let (mut side, mut doubtful) = (Vec::new(), Vec::new());
    for name in names {
        let path = Path::new(name);
        if path.ancestors().any(files::is_unwanted)
            || NOT_FETCHED.iter().any(|it| path.starts_with(it))
        {
            continue;
        }
        let may_be_other_model = name.contains('/') && name.ends_with(".safetensors");
        // Some formats are folders, such as `model.mlpackage`.
        let weights = path.ancestors().filter_map(files::weights).last();
        match weights.filter(|_| !files::is_in_module(path)) {
            None => side.push(name.clone()),
            Some(Weights::Surely) if !may_be_other_model => {}
            Some(Weights::Surely | Weights::Perhaps) => doubtful.push(name.clone()),
        }
    }
    (side, doubtful)
}

/// The start of a shard up to its values. If that makes no sense, opening it will say so.
pub fn outline(_: &str, len: u64, first_bytes: FirstBytes) -> Result<(Vec<u8>, u64)> {
    let start = first_bytes(len.min(1 << 16))?;
    let header = start.first_chunk().map(|bytes| u64::from_le_bytes(*bytes));
    match header.filter(|header| *header <= limits::HEADER_BYTES).map(|header| 8 + header) {
        Some(end) if end > start.len() as u64 => Ok((first_bytes(len.min(end))?, len)),
        _ => Ok((start, len)),
    }
}
