//! An input that is read in pieces, and that must not change meanwhile.

use std::fs::{self, File, Metadata};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::strided::Strided;
use crate::common::error::{IoContext, Result, ensure, error, zeros};

#[derive(Debug)]
pub struct Input {
    path: PathBuf,
    len: u64,
    backing: Backing,
}

enum Backing {
    /// Opened for each read, since a checkpoint can have more shards than a process has files.
    Closed(Stamp),
    Open(File, Stamp),
    Memory(Vec<u8>),
    /// A tensor of another input, put into row-major order as it is read.
    View(Arc<Input>, Strided),
}

impl std::fmt::Debug for Backing {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(if matches!(self, Self::Memory(_)) { "memory" } else { "file" })
    }
}

/// Differs once a file has been written to or replaced.
#[derive(PartialEq)]
struct Stamp([i128; 4]);

impl Stamp {
    fn of(file: &Metadata) -> Self {
        Self([file.ino().into(), file.len().into(), file.mtime().into(), file.mtime_nsec().into()])
    }
}

impl Input {
    pub fn at(path: &Path) -> Result<Self> {
        let metadata = fs::metadata(path).or_cannot("read", path)?;
        // Opening a pipe would wait for a writer.
        ensure!(metadata.is_file(), Io, "{} is not a regular file", path.display());
        let backing = Backing::Closed(Stamp::of(&metadata));
        Ok(Self { path: path.into(), len: metadata.len(), backing })
    }

    /// Keeps the file open, so that it stays readable if its name is reused or removed.
    pub fn held(path: &Path) -> Result<Self> {
        let mut input = Self::at(path)?;
        if let Backing::Closed(stamp) = input.backing {
            input.backing = Backing::Open(File::open(path).or_cannot("read", path)?, stamp);
        }
        Ok(input)
    }

    /// `label` stands for the path in messages.
    pub fn in_memory(label: impl Into<PathBuf>, bytes: Vec<u8>) -> Self {
        Self { path: label.into(), len: bytes.len() as u64, backing: Backing::Memory(bytes) }
    }

    pub(super) fn view(source: &Arc<Self>, view: Strided) -> Self {
        let (path, len) = (source.path.clone(), view.len());
        Self { path, len, backing: Backing::View(source.clone(), view) }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn read_at(&self, offset: u64, into: &mut [u8]) -> Result<()> {
        let end = offset.checked_add(into.len() as u64).filter(|end| *end <= self.len);
        let end = end.ok_or_else(|| error!(Io, "{} ends too early", self.path.display()))?;
        if let Backing::Memory(bytes) = &self.backing {
            into.copy_from_slice(&bytes[offset as usize..end as usize]);
            return Ok(());
        }
        if let Backing::View(source, view) = &self.backing {
            // A view can take thousands of reads, so the file is opened and checked once for all.
            let of_file = source.with_file(|file| {
                let read =
                    |at, into: &mut _| file.read_exact_at(into, at).or_cannot("read", &self.path);
                view.read_at(offset, into, &read)
            })?;
            let read = |at, into: &mut _| source.read_at(at, into);
            return of_file.unwrap_or_else(|| view.read_at(offset, into, &read));
        }
        let read = self.with_file(|file| file.read_exact_at(into, offset))?;
        read.unwrap_or(Ok(())).or_cannot("read", &self.path)
    }

    pub fn read(&self, offset: u64, len: usize) -> Result<Vec<u8>> {
        let mut bytes = zeros(len)?;
        self.read_at(offset, &mut bytes)?;
        Ok(bytes)
    }

    /// Uses the file, if this is one, and then confirms that it is still the file first seen.
    pub fn with_file<T>(&self, using: impl FnOnce(&File) -> T) -> Result<Option<T>> {
        let opened;
        let (file, stamp) = match &self.backing {
            Backing::Memory(_) | Backing::View(..) => return Ok(None),
            Backing::Open(file, stamp) => (file, stamp),
            Backing::Closed(stamp) => {
                opened = File::open(&self.path).or_cannot("read", &self.path)?;
                (&opened, stamp)
            }
        };
        let outcome = using(file);
        ensure!(
            Stamp::of(&file.metadata().or_cannot("read", &self.path)?) == *stamp,
            Io,
            "{} changed while it was in use; let whatever writes it finish, then start again",
            self.path.display()
        );
        Ok(Some(outcome))
    }
}

/// Whether both are regular files that can be read, and hold the same bytes.
pub fn have_same_bytes(one: &Path, other: &Path) -> bool {
    const PIECE: u64 = 1 << 20;
    let (Ok(one), Ok(other)) = (Input::at(one), Input::at(other)) else { return false };
    let is_one_file =
        one.path.canonicalize().is_ok_and(|it| other.path.canonicalize().ok() == Some(it));
    let is_same_at = |offset: u64| {
        let len = PIECE.min(one.len - offset) as usize;
        one.read(offset, len).is_ok_and(|own| other.read(offset, len) == Ok(own))
    };
    is_one_file || (one.len == other.len && (0..one.len).step_by(PIECE as usize).all(is_same_at))
}
