//! A folder that appears whole or not at all: written beside its destination, flushed, then renamed.
//! A result that is one file is written into such a folder too, and only the file is moved.
//!
//! Nothing here knows what the folder holds. The caller's [`Rule`] says what it may replace.

mod destination;
pub mod disk;
mod removal;
mod rule;
mod workspace;

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, RenameFlags, renameat_with};
use rustix::io::Errno;

pub use destination::Destination;
pub use rule::{Kind, Rule};
use workspace::Workspace;

use crate::common::error::{IoContext, Result, ensure};

/// A folder in the making. Dropping it removes it.
pub struct Staging<'a> {
    destination: &'a Destination,
    folder: PathBuf,
    workspace: Workspace,
    warnings: Vec<String>,
}

impl<'a> Staging<'a> {
    /// Starts a folder, after clearing what killed runs left for its destination.
    pub fn begin(destination: &'a Destination) -> Result<Self> {
        let (workspace, warnings) = Workspace::claim(destination)?;
        // That may have put an earlier output back.
        let is_taken = destination.check_is_free()?;
        let folder = workspace.result();
        fs::create_dir(&folder).or_cannot("create", &folder)?;
        // What replaces something private is private while it is being written, too.
        if is_taken && destination.rule.lone_file().is_some() {
            let private = fs::Permissions::from_mode(0o700);
            fs::set_permissions(&folder, private).ok();
        } else if is_taken {
            copy_mode(destination.path(), &folder)?;
        }
        Ok(Self { destination, folder, workspace, warnings })
    }

    /// Fails if so many more bytes would not fit.
    pub fn check_room(&self, bytes: u64) -> Result<()> {
        if let Some(free) = disk::free_space(self.destination.anchor()) {
            ensure!(
                free >= bytes,
                Io,
                "the output needs {bytes} bytes, and {} has {free} free; free some space, or use another disk",
                self.destination.anchor().display()
            );
        }
        Ok(())
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// A free path on the same disk, which is no part of the result and goes when the work ends.
    pub fn scratch(&self) -> PathBuf {
        self.workspace.scratch()
    }

    /// By which another process finds the folder, with [`Staging::find`].
    pub fn name(&self) -> String {
        self.workspace.name()
    }

    /// The folder that another process has begun under this name.
    pub fn find(destination: &Destination, name: &str) -> Option<PathBuf> {
        workspace::result_of(destination, name)
    }

    /// Moves the folder into place. Its files must have been flushed. What it replaces is kept
    /// until [`Staging::finish`].
    pub fn publish(mut self) -> Result<Self> {
        let _span = tracing::debug_span!("publish").entered();
        let (file, to) = (self.destination.rule.lone_file(), self.destination.path());
        let from = file.map_or_else(|| self.folder.clone(), |file| self.folder.join(file));
        disk::flush_tree(&self.folder);
        let parent = to.parent().unwrap_or(to);
        fs::create_dir_all(parent).or_cannot("create", parent)?;

        // The work may have taken minutes, in which anything can have been put there.
        let is_taken = self.destination.check_is_free()?;
        if is_taken {
            copy_mode(to, &from)?;
        }
        let flags = if is_taken { RenameFlags::EXCHANGE } else { RenameFlags::NOREPLACE };
        let moved = match renameat_with(CWD, &from, CWD, to, flags) {
            Err(Errno::INVAL | Errno::NOSYS | Errno::NOTSUP) if is_taken && file.is_none() => {
                self.workspace.exchange_in_steps(to)
            }
            // A plain rename does not replace a folder that has anything in it.
            Err(Errno::INVAL | Errno::NOSYS | Errno::NOTSUP) => fs::rename(&from, to),
            moved => moved.map_err(io::Error::from),
        };
        if moved.is_err() {
            // If another run got there first, this says so.
            self.destination.check_is_free()?;
        }
        moved.or_cannot("move the result to", to)?;
        disk::flush_folder(parent);
        Ok(self)
    }

    /// Removes what the folder replaced. Returns a warning for each hidden folder that has to stay,
    /// whether it is this run's or an earlier one's.
    #[must_use]
    pub fn finish(mut self) -> Vec<String> {
        self.warnings.extend(self.workspace.remove());
        self.warnings
    }
}

/// Gives a folder the mode of another, and its group if we may, as the mode refers to that.
fn copy_mode(from: &Path, to: &Path) -> Result<()> {
    let wanted = fs::metadata(from).or_cannot("read", from)?;
    std::os::unix::fs::chown(to, None, Some(wanted.gid())).ok();
    // A file system that has no modes gives all folders the same, and may refuse to set one.
    if fs::metadata(to).or_cannot("read", to)?.mode() != wanted.mode() {
        fs::set_permissions(to, wanted.permissions()).or_cannot("set the mode of", to)?;
    }
    Ok(())
}

/// Writes and flushes a small file.
pub fn write_file(path: &Path, mut content: impl io::Read) -> Result<()> {
    let mut write = || {
        fs::create_dir_all(path.parent().unwrap_or(path))?;
        let mut file = File::create_new(path)?;
        io::copy(&mut content, &mut file)?;
        disk::flush(&file)
    };
    write().or_cannot("write", path)
}
