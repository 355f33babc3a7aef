//! A temporary model whose shards have their headers, and holes in the place of their values.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::symlink;
use std::path::Path;

use tempfile::TempDir;

use super::snapshot::Snapshot;
use crate::common::error::{Error, ErrorKind, Result};
use crate::container::remote::Outline;

/// Links to those of these files that are cached. The others must be shards, which `of_shard` outlines.
pub fn outline(
    snapshot: &Snapshot,
    names: &[impl AsRef<str>],
    of_shard: Option<Outline>,
) -> Result<TempDir> {
    let failed = |error: io::Error| {
        Error::new(ErrorKind::Io, format_args!("cannot write a temporary file: {error}"))
    };
    let folder = TempDir::with_prefix("lorafuse-").map_err(failed)?;
    for name in names.iter().map(AsRef::as_ref).filter(|name| snapshot.has(name)) {
        let path = folder.path().join(name);
        if snapshot.has_right_size(name) == Some(true) {
            path.parent().map_or(Ok(()), fs::create_dir_all).map_err(failed)?;
            let cached = fs::canonicalize(snapshot.folder.join(name));
            cached.and_then(|cached| symlink(cached, path)).map_err(failed)?;
        } else if let Some(of_shard) = of_shard {
            let first_bytes = |count| snapshot.first_bytes(name, count);
            let (start, size) = of_shard(name, snapshot.files[name].size, &first_bytes)?;
            write_sparse(&path, &start, size).map_err(failed)?;
        }
    }
    Ok(folder)
}

fn write_sparse(path: &Path, start: &[u8], size: u64) -> io::Result<()> {
    let mut file = File::create(path)?;
    file.write_all(start)?;
    file.set_len(size)
}
