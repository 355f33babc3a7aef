//! Writes tensors into their shards, from many threads, and keeps the disk busy meanwhile.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use super::clones::Clones;
use super::output::Output;
use super::shared::Shared;
use crate::common::error::{IoContext, Result};
use crate::io::header::Stored;
use crate::io::staging::disk;

/// Shards kept open at once. A checkpoint can have more than a process may open.
const OPEN_FILES: usize = 32;
/// Each time this many bytes have been written, the kernel is told to start writing the last
/// `WINDOW` bytes to the disk.
const STRIDE: u64 = 16 << 20;
const WINDOW: u64 = 256 << 20;

/// Makes the folders that any of the shards lie in.
pub fn create_folders(folder: &Path, output: &Output) -> Result<()> {
    let mut inner = output
        .shards
        .iter()
        .filter_map(|shard| Some(folder.join(Path::new(&shard.name).parent()?)));
    inner.try_for_each(|path| std::fs::create_dir_all(&path).or_cannot("create", &path))
}

/// Makes an empty file for every shard that is not a clone.
pub fn create_files(folder: &Path, output: &Output, clones: Option<&Clones>) -> Result<()> {
    for (index, shard) in output.shards.iter().enumerate() {
        if clones.and_then(|clones| clones.original(folder, index)).is_none() {
            let path = folder.join(&shard.name);
            File::create_new(&path).or_cannot("create", &path)?;
        }
    }
    Ok(())
}

pub struct Writer<'a> {
    folder: &'a Path,
    output: &'a Output,
    clones: Option<&'a Clones>,
    shared: &'a Shared,
    open: Mutex<BTreeMap<usize, Arc<File>>>,
    written: AtomicU64,
}

impl<'a> Writer<'a> {
    pub fn new(
        folder: &'a Path,
        output: &'a Output,
        clones: Option<&'a Clones>,
        shared: &'a Shared,
    ) -> Self {
        Self { folder, output, clones, shared, open: Mutex::default(), written: AtomicU64::new(0) }
    }

    /// Gives every shard its full size and its header, and reserves the blocks that it does not share.
    pub fn begin_files(&self) -> Result<()> {
        for (index, shard) in self.output.shards.iter().enumerate() {
            let (file, path) = (self.file(index)?, self.path(index));
            if self.clones.and_then(|clones| clones.original(self.folder, index)).is_none() {
                let gaps = self.shared.gaps(index, 0..shard.len);
                disk::allocate_parts(&file, shard.len, gaps).or_cannot("write", &path)?;
            }
            file.write_all_at(&shard.header, 0).or_cannot("write", &path)?;
        }
        Ok(())
    }

    /// Writes bytes of a tensor, at an offset from its start.
    pub fn write(&self, name: &str, offset: u64, bytes: &[u8]) -> Result<()> {
        let (index, start) = self.output.places[name];
        let file = self.file(index)?;
        file.write_all_at(bytes, start + offset).or_cannot("write", &self.path(index))?;
        self.wrote(&file, start + offset, bytes.len() as u64);
        Ok(())
    }

    /// Those of these bytes of a tensor that are not shared with the base.
    pub fn unshared(&self, name: &str, bytes: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let (index, start) = self.output.places[name];
        let gaps = self.shared.gaps(index, start + bytes.start..start + bytes.end);
        gaps.into_iter().map(move |gap| gap.start - start..gap.end - start)
    }

    /// Has the kernel copy as many of these bytes of a tensor as it will, and says how many that was.
    pub fn copy(&self, name: &str, stored: &Stored, bytes: Range<u64>) -> Result<u64> {
        let (index, start) = self.output.places[name];
        if self.clones.is_some_and(|clones| clones.hold(self.folder, (index, start), stored)) {
            return Ok(bytes.end - bytes.start);
        }
        let (file, to) = (self.file(index)?, start + bytes.start);
        let copied = stored.input.with_file(|from| {
            disk::copy(from, stored.offset + bytes.start, &file, to, bytes.end - bytes.start)
        })?;
        self.wrote(&file, to, copied.unwrap_or(0));
        Ok(copied.unwrap_or(0))
    }

    /// Returns once all that was written is on the disk, asking `proceed` before each file.
    pub fn flush(&self, proceed: &dyn Fn() -> Result<()>) -> Result<()> {
        let open = std::mem::take(&mut *self.open.lock().unwrap_or_else(PoisonError::into_inner));
        open.into_iter().try_for_each(|(index, file)| {
            proceed()?;
            disk::flush(&file).or_cannot("write", &self.path(index))
        })
    }

    /// Counts a write. Now and then it has the kernel start writing to the disk, ahead of the final
    /// flush, and free the pages that are already there. The next writes reuse those pages, so an
    /// export neither fills the page cache nor evicts its input.
    fn wrote(&self, file: &File, offset: u64, len: u64) {
        if self.written.fetch_add(len, Ordering::Relaxed) % STRIDE + len >= STRIDE {
            os::write_behind(file, (offset + len).saturating_sub(WINDOW)..offset + len);
        }
    }

    fn path(&self, index: usize) -> PathBuf {
        self.folder.join(&self.output.shards[index].name)
    }

    fn file(&self, index: usize) -> Result<Arc<File>> {
        let mut open = self.open.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(file) = open.get(&index) {
            return Ok(file.clone());
        }
        let idle =
            open.iter().find(|(_, file)| Arc::strong_count(file) == 1).map(|(index, _)| *index);
        if let Some((index, file)) =
            idle.filter(|_| open.len() >= OPEN_FILES).and_then(|index| open.remove_entry(&index))
        {
            disk::flush(&file).or_cannot("write", &self.path(index))?;
        }
        let path = self.path(index);
        let file = Arc::new(File::options().write(true).open(&path).or_cannot("write", &path)?);
        open.insert(index, file.clone());
        Ok(file)
    }
}

#[cfg(target_os = "linux")]
mod os {
    use std::fs::File;
    use std::num::NonZeroU64;

    use rustix::fs::{self, Advice};

    /// Starts writing the range's dirty pages, and drops its clean ones.
    pub fn write_behind(file: &File, bytes: std::ops::Range<u64>) {
        fs::fadvise(file, bytes.start, NonZeroU64::new(bytes.end - bytes.start), Advice::DontNeed)
            .ok();
    }
}

#[cfg(not(target_os = "linux"))]
mod os {
    use std::fs::File;

    pub fn write_behind(_: &File, _: std::ops::Range<u64>) {}
}
