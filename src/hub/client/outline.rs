//! A temporary model whose shards have their headers, and holes in the place of their values.

use std::fs::{self, File};
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::{FileExt, symlink};
use std::path::Path;
use std::slice;
use std::sync::Arc;

use tempfile::TempDir;

use super::snapshot::Snapshot;
use crate::catalog::is_description;
use crate::common::error::{Error, ErrorKind, Result};
use crate::container::remote::Outline;
use crate::io::header;
use crate::io::input::Input;

/// Links to those of these files that are cached. The others must be shards, which `of_shard` outlines.
pub fn outline(
    snapshot: &Snapshot,
    names: &[impl AsRef<str>],
    of_shard: Option<Outline>,
) -> Result<TempDir> {
    let folder = TempDir::with_prefix("lorafuse-").map_err(failed)?;
    for name in names.iter().map(AsRef::as_ref).filter(|name| snapshot.has(name)) {
        let path = folder.path().join(name);
        path.parent().map_or(Ok(()), fs::create_dir_all).map_err(failed)?;
        if snapshot.has_right_size(name) == Some(true) {
            let cached = fs::canonicalize(snapshot.folder.join(name));
            cached.and_then(|cached| symlink(cached, path)).map_err(failed)?;
        } else if let Some(of_shard) = of_shard {
            let first_bytes =
                |count| Ok(snapshot.ranges(name, slice::from_ref(&(0..count)))?.concat());
            let (start, size) = of_shard(name, snapshot.files[name].size, &first_bytes)?;
            write_sparse(&path, &start, size).map_err(failed)?;
            fill_descriptions(snapshot, name, &path)?;
        }
    }
    Ok(folder)
}

/// Fetches the tiny tensors in which a quantizing tool states the shapes of its weights.
fn fill_descriptions(snapshot: &Snapshot, name: &str, path: &Path) -> Result<()> {
    // If a shard in safetensors is damaged, opening the model will say so.
    let input = Arc::new(Input::at(path)?);
    let Ok(header) = header::read(&input, ErrorKind::InvalidCheckpoint) else { return Ok(()) };
    let mut ranges: Vec<Range<u64>> = Vec::new();
    for tensor in header.tensors.iter().filter(|it| is_description(&it.name, it.dtype, &it.shape)) {
        let end = tensor.offset + tensor.part().bytes();
        match ranges.last_mut() {
            Some(last) if last.end == tensor.offset => last.end = end,
            _ => ranges.push(tensor.offset..end),
        }
    }
    let file = File::options().write(true).open(path).map_err(failed)?;
    let mut fetched = snapshot.ranges(name, &ranges)?.into_iter().zip(&ranges);
    fetched.try_for_each(|(bytes, range)| file.write_all_at(&bytes, range.start).map_err(failed))
}

fn failed(error: io::Error) -> Error {
    Error::new(ErrorKind::Io, format_args!("cannot write a temporary file: {error}"))
}

fn write_sparse(path: &Path, start: &[u8], size: u64) -> io::Result<()> {
    let mut file = File::create(path)?;
    file.write_all(start)?;
    file.set_len(size)
}
