//! A temporary model whose shards have their headers, and holes in the place of their values.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::symlink;
use std::path::Path;

use tempfile::TempDir;

use super::snapshot::Snapshot;
use crate::common::error::{Error, ErrorKind, Result};
use crate::container::remote::HeaderLen;

/// Links to those of these files that are cached. The others must be shards, and `header_len` tells
/// from the start of one where its values begin.
pub fn outline(
    snapshot: &Snapshot,
    names: &[impl AsRef<str>],
    header_len: HeaderLen,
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
        } else {
            let size = snapshot.files[name].size;
            write_sparse(&path, &header(snapshot, name, size, header_len)?, size)
                .map_err(failed)?;
        }
    }
    Ok(folder)
}

/// The start of a shard up to its values. If that makes no sense, opening it will say so.
fn header(snapshot: &Snapshot, name: &str, size: u64, header_len: HeaderLen) -> Result<Vec<u8>> {
    let start = snapshot.first_bytes(name, size.min(1 << 16))?;
    match header_len(&start) {
        Some(length) if length > start.len() as u64 => snapshot.first_bytes(name, size.min(length)),
        _ => Ok(start),
    }
}

fn write_sparse(path: &Path, start: &[u8], size: u64) -> io::Result<()> {
    let mut file = File::create(path)?;
    file.write_all(start)?;
    file.set_len(size)
}
