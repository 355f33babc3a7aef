//! A folder that appears whole or not at all: written beside its destination, flushed, then renamed.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, RenameFlags, renameat_with};
use rustix::io::Errno;
use tempfile::TempDir;
use xxhash_rust::xxh3::xxh3_64;

use crate::error::{Error, IoContext, Result, ensure, error};

const PREFIX: &str = ".lorafuse-";
const NEW: &str = "new";
const OLD: &str = "old";

/// What may be replaced, in words, and a test of a folder's listing for it.
pub type Replaceable = (&'static str, fn(&[String]) -> bool);

/// Where a folder is to go, with every link resolved.
pub struct Destination {
    path: PathBuf,
    /// The nearest folder above it that exists. Work is done there, and so on the same file system.
    anchor: PathBuf,
    replaces: Option<Replaceable>,
}

impl Destination {
    /// With `replaces`, an existing folder that is empty or whose listing passes the test gives way.
    pub fn new(given: &Path, replaces: Option<Replaceable>) -> Result<Self> {
        let absolute = std::path::absolute(given).or_cannot("write", given)?;
        let existing =
            absolute.ancestors().find(|path| path.symlink_metadata().is_ok()).unwrap_or(&absolute);
        let rest = absolute.strip_prefix(existing).unwrap_or(Path::new(""));
        ensure!(
            !rest.iter().any(|part| part == ".."),
            Destination,
            "{} leads through a folder that does not exist",
            given.display()
        );
        let existing = existing.canonicalize().or_cannot("resolve", existing)?;
        let path: PathBuf = existing.iter().chain(rest).collect();
        let anchor = if path == existing { existing.parent() } else { Some(existing.as_path()) };
        let anchor = anchor.filter(|anchor| anchor.is_dir());
        let anchor = anchor
            .ok_or_else(|| error!(Destination, "{} is not inside a folder", given.display()))?
            .into();
        Ok(Self { path, anchor, replaces })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Refuses a destination whose replacement would take this input with it.
    pub fn check_spares(&self, input: &Path) -> Result<()> {
        // By identity and not by path, as one folder can be mounted in two places.
        let own = identity(&self.path);
        // The input itself may be a link that lies in the destination, or lead into it.
        let link = input
            .parent()
            .zip(input.file_name())
            .and_then(|(parent, name)| Some(parent.canonicalize().ok()?.join(name)));
        ensure!(
            !input
                .canonicalize()
                .ok()
                .into_iter()
                .chain(link)
                .any(|real| own.is_some() && real.ancestors().any(|path| identity(path) == own)),
            Destination,
            "the output {} is or holds the input {}; choose another output",
            self.path.display(),
            input.display()
        );
        Ok(())
    }

    /// Whether something is there now, which must be something that may be replaced.
    pub fn check_is_free(&self) -> Result<bool> {
        if self.path.symlink_metadata().is_err() {
            return Ok(false);
        }
        let path = self.path.display();
        let (what, test) = self.replaces.ok_or_else(|| self.exists())?;
        ensure!(
            self.path.is_dir(),
            Destination,
            "{path} is a file, and --overwrite replaces only {what}; choose another output"
        );
        let device = |path: &Path| identity(path).map(|(device, _)| device);
        ensure!(
            device(&self.path) == device(&self.anchor),
            Destination,
            "{path} is a mount point, which cannot be replaced; choose a folder inside it"
        );
        let files = super::folder::list(&self.path)?;
        let is_training = |name: &&str| super::folder::is_training(&self.path, name);
        let mut work = files.iter().map(String::as_str).filter(is_training).chain([".git"]);
        if let Some(name) = work.find(|name| self.path.join(name).exists()) {
            return Err(error!(
                Destination,
                "{path} also holds {name}, which --overwrite would delete; choose another output"
            ));
        }
        let is_empty = fs::read_dir(&self.path).or_cannot("list", &self.path)?.next().is_none();
        ensure!(
            is_empty || test(&files),
            Destination,
            "{path} is not {what}, which is all that --overwrite replaces; choose another output"
        );
        Ok(true)
    }

    fn exists(&self) -> Error {
        error!(
            Destination,
            "{} exists; pass --overwrite to replace it, or choose another output",
            self.path.display()
        )
    }

    /// Starts the folder, after clearing what killed runs left for the same destination.
    pub fn stage(&self, bytes: u64) -> Result<Staging<'_>> {
        let prefix =
            OsString::from(format!("{PREFIX}{:016x}-", xxh3_64(self.path.as_os_str().as_bytes())));
        // Held so that nobody takes a folder for abandoned between its making and its locking.
        let turn = File::open(&self.anchor)
            .ok()
            .filter(|anchor| anchor.try_lock().is_ok() || wait_for(anchor));
        if turn.is_some() {
            self.reclaim(&prefix);
            // That may have put an earlier output back.
            self.check_is_free()?;
        }
        let work = tempfile::Builder::new()
            .prefix(&prefix)
            .tempdir_in(&self.anchor)
            .or_cannot("write in", &self.anchor)?;
        let lock = File::create(work.path().join("lock")).or_cannot("write in", &self.anchor)?;
        // Where there are no locks, nobody can take this one either.
        lock.try_lock().ok();
        drop(turn);

        if let Ok(space) = rustix::fs::statvfs(&self.anchor) {
            let free = space.f_bavail.saturating_mul(space.f_frsize);
            ensure!(
                free >= bytes || space.f_blocks == 0,
                Io,
                "the output needs {bytes} bytes, and {} has {free} free; free some space, or use another disk",
                self.anchor.display()
            );
        }
        let folder = work.path().join(NEW);
        fs::create_dir(&folder).or_cannot("create", &folder)?;
        Ok(Staging { destination: self, folder, work, _lock: lock })
    }

    /// The folder that another process has staged under this name.
    pub fn staged_folder(&self, name: &str) -> Option<PathBuf> {
        (name.starts_with(PREFIX) && !name.contains('/')).then(|| self.anchor.join(name).join(NEW))
    }

    fn reclaim(&self, prefix: &OsString) {
        let entries = fs::read_dir(&self.anchor).into_iter().flatten().flatten();
        for work in entries
            .filter(|entry| entry.file_name().as_bytes().starts_with(prefix.as_bytes()))
            .map(|entry| entry.path())
        {
            let lock = File::options().write(true).open(work.join("lock"));
            if lock.is_ok_and(|lock| lock.try_lock().is_ok()) || fs::remove_dir(&work).is_ok() {
                // A run that was killed between its two renames has the earlier output here.
                let old = work.join(OLD);
                if !old.exists() || self.path.exists() || fs::rename(old, &self.path).is_ok() {
                    tracing::info!(?work, "removing what an interrupted run left");
                    fs::remove_dir_all(&work).ok();
                }
            }
        }
    }
}

/// The device and the inode.
fn identity(path: &Path) -> Option<(u64, u64)> {
    path.symlink_metadata().ok().map(|metadata| (metadata.dev(), metadata.ino()))
}

/// Waits a little for a lock. Another program could hold it for ever.
fn wait_for(file: &File) -> bool {
    (0..50).any(|_| {
        std::thread::sleep(std::time::Duration::from_millis(10));
        file.try_lock().is_ok()
    })
}

/// A folder in the making. Dropping it removes it.
pub struct Staging<'a> {
    destination: &'a Destination,
    folder: PathBuf,
    work: TempDir,
    _lock: File,
}

impl Staging<'_> {
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// By which another process finds the folder, with [`Destination::staged_folder`].
    pub fn name(&self) -> String {
        self.work.path().file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    /// Moves the folder into place. Its files must have been flushed. Dropping the result removes
    /// what the folder replaced.
    pub fn publish(mut self) -> Result<Self> {
        let (from, to) = (self.folder.clone(), &self.destination.path);
        for entry in walkdir::WalkDir::new(&from)
            .into_iter()
            .flatten()
            .filter(|entry| entry.file_type().is_dir())
        {
            flush_folder(entry.path());
        }
        let parent = to.parent().unwrap_or(to);
        fs::create_dir_all(parent).or_cannot("create", parent)?;

        let is_taken = self.destination.check_is_free()?;
        let flags = if is_taken { RenameFlags::EXCHANGE } else { RenameFlags::NOREPLACE };
        let moved = match renameat_with(CWD, &from, CWD, to, flags) {
            Err(Errno::INVAL | Errno::NOSYS | Errno::NOTSUP) if is_taken => {
                self.replace_in_two_moves()
            }
            // A plain rename does not replace a folder that has anything in it.
            Err(Errno::INVAL | Errno::NOSYS | Errno::NOTSUP) => fs::rename(&from, to),
            moved => moved.map_err(io::Error::from),
        };
        match moved {
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::AlreadyExists | io::ErrorKind::DirectoryNotEmpty
                ) =>
            {
                Err(self.destination.exists())
            }
            moved => moved.or_cannot("move the result to", to).map(|()| {
                flush_folder(parent);
                self
            }),
        }
    }

    fn replace_in_two_moves(&mut self) -> io::Result<()> {
        let (to, old) = (&self.destination.path, self.work.path().join(OLD));
        fs::rename(to, &old)?;
        fs::rename(&self.folder, to).inspect_err(|_| {
            // If the earlier output cannot be put back, the next run will find it here.
            self.work.disable_cleanup(fs::rename(&old, to).is_err());
        })
    }
}

/// Some file systems cannot flush a folder, and that is no reason to fail.
fn flush_folder(path: &Path) {
    File::open(path).and_then(|folder| folder.sync_all()).ok();
}

/// Writes and flushes a small file.
pub fn write_file(path: &Path, mut content: impl io::Read) -> Result<()> {
    let mut write = || {
        fs::create_dir_all(path.parent().unwrap_or(path))?;
        let mut file = File::create_new(path)?;
        io::copy(&mut content, &mut file)?;
        file.sync_all()
    };
    write().or_cannot("write", path)
}
