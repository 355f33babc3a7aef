//! Writes tensors into their shards, from many threads, and keeps the disk busy meanwhile.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use super::shards::Shards;
use crate::error::{IoContext, Result, zeros};
use crate::exec::{Origin, Sink};

/// Shards kept open at once. A checkpoint can have more than a process may open.
const OPEN_FILES: usize = 32;
/// After each so many bytes, the last `WINDOW` bytes are sent on their way.
const STRIDE: u64 = 16 << 20;
const WINDOW: u64 = 256 << 20;

pub struct Writer<'a> {
    folder: &'a Path,
    shards: &'a Shards<'a>,
    open: Mutex<BTreeMap<usize, Arc<File>>>,
    written: AtomicU64,
}

impl<'a> Writer<'a> {
    pub fn new(folder: &'a Path, shards: &'a Shards<'a>) -> Self {
        Self { folder, shards, open: Mutex::default(), written: AtomicU64::new(0) }
    }

    /// Makes every shard at its full size, with its header.
    pub fn create_files(&self) -> Result<()> {
        for (index, shard) in self.shards.files.iter().enumerate() {
            let path = self.path(index);
            File::create_new(&path).or_cannot("create", &path)?;
            let file = self.file(index)?;
            os::allocate(&file, shard.len)
                .and_then(|()| file.write_all_at(&shard.header, 0))
                .or_cannot("write", &path)?;
        }
        Ok(())
    }

    /// Returns once all that was written is on the disk, asking `proceed` before each file.
    pub fn flush(&self, proceed: &dyn Fn() -> Result<()>) -> Result<()> {
        let open = std::mem::take(&mut *self.open.lock().unwrap_or_else(PoisonError::into_inner));
        open.into_iter().try_for_each(|(index, file)| {
            proceed()?;
            file.sync_all().or_cannot("write", &self.path(index))
        })
    }

    /// Has the disk start now, and not at the final flush, and frees the pages that it is done with.
    /// The next writes reuse those, so an export neither fills the page cache nor evicts its input.
    fn wrote(&self, file: &File, offset: u64, len: u64) {
        if self.written.fetch_add(len, Ordering::Relaxed) % STRIDE + len >= STRIDE {
            os::write_behind(file, (offset + len).saturating_sub(WINDOW)..offset + len);
        }
    }

    fn path(&self, index: usize) -> PathBuf {
        self.folder.join(&self.shards.files[index].name)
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
            file.sync_all().or_cannot("write", &self.path(index))?;
        }
        let path = self.path(index);
        let file = Arc::new(File::options().write(true).open(&path).or_cannot("write", &path)?);
        open.insert(index, file.clone());
        Ok(file)
    }
}

impl Sink for Writer<'_> {
    fn write(&self, name: &str, offset: u64, bytes: &[u8]) -> Result<()> {
        let (index, start) = self.shards.places[name];
        let file = self.file(index)?;
        file.write_all_at(bytes, start + offset).or_cannot("write", &self.path(index))?;
        self.wrote(&file, start + offset, bytes.len() as u64);
        Ok(())
    }

    fn copy(&self, name: &str, origin: Origin, mut bytes: Range<u64>) -> Result<()> {
        if let Origin::File(stored) = origin {
            let (index, start) = self.shards.places[name];
            let (file, to) = (self.file(index)?, start + bytes.start);
            let copied = stored.input.with_file(|from| {
                os::copy(from, stored.offset + bytes.start, &file, to, bytes.end - bytes.start)
            })?;
            self.wrote(&file, to, copied.unwrap_or(0));
            bytes.start += copied.unwrap_or(0);
        }
        // Whatever the kernel would not copy goes the plain way, which also gives a proper error.
        if bytes.is_empty() {
            return Ok(());
        }
        let mut buffer = zeros((bytes.end - bytes.start) as usize)?;
        origin.read_at(bytes.start, &mut buffer)?;
        self.write(name, bytes.start, &buffer)
    }
}

#[cfg(target_os = "linux")]
mod os {
    use std::fs::File;
    use std::io;
    use std::num::NonZeroU64;

    use rustix::fs::{self, Advice, FallocateFlags};
    use rustix::io::Errno;

    /// Reserves the blocks where the file system can, so that a full disk shows at once.
    pub fn allocate(file: &File, len: u64) -> io::Result<()> {
        match fs::fallocate(file, FallocateFlags::empty(), 0, len) {
            Err(full @ (Errno::NOSPC | Errno::DQUOT)) => Err(full.into()),
            _ => file.set_len(len),
        }
    }

    /// Copies within the kernel as much as it will, and says how much that was.
    pub fn copy(from: &File, mut at: u64, to: &File, mut to_at: u64, len: u64) -> u64 {
        let mut done = 0;
        while done < len
            && let Ok(count @ 1..) = fs::copy_file_range(
                from,
                Some(&mut at),
                to,
                Some(&mut to_at),
                (len - done) as usize,
            )
        {
            done += count as u64;
        }
        done
    }

    /// Starts writing the range's dirty pages, and drops its clean ones.
    pub fn write_behind(file: &File, bytes: std::ops::Range<u64>) {
        fs::fadvise(file, bytes.start, NonZeroU64::new(bytes.end - bytes.start), Advice::DontNeed)
            .ok();
    }
}

#[cfg(not(target_os = "linux"))]
mod os {
    use std::fs::File;

    pub fn allocate(file: &File, len: u64) -> std::io::Result<()> {
        file.set_len(len)
    }

    pub fn copy(_: &File, _: u64, _: &File, _: u64, _: u64) -> u64 {
        0
    }

    pub fn write_behind(_: &File, _: std::ops::Range<u64>) {}
}
