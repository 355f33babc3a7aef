//! The hidden folder in which a run works, and what becomes of it when the run is killed.
//!
//! | Entry | Holds |
//! |---|---|
//! | `lock` | Nothing. It is locked for as long as the run needs the folder |
//! | `new` | The result until it is published, and then what it replaced. It can always be removed |
//! | `scratch` | Values that have been computed, until they are written into the result |
//! | `old` | The earlier output, for a moment, where two folders cannot be exchanged in one step |

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use xxhash_rust::xxh3::xxh3_64;

use super::destination::Destination;
use super::removal::{self, Stuck};
use crate::common::error::{IoContext, Result, printable};

const PREFIX: &str = ".lorafuse-";
const LOCK: &str = "lock";
const NEW: &str = "new";
const SCRATCH: &str = "scratch";
const OLD: &str = "old";

/// Dropping it removes the folder.
pub struct Workspace {
    path: PathBuf,
    /// `None` once the folder has been removed, or has been left for the next run.
    lock: Option<File>,
}

impl Workspace {
    /// Reclaims the folders of killed runs for this destination, and makes a new one. Also returns
    /// a warning for each folder that has to stay.
    pub fn claim(destination: &Destination) -> Result<(Self, Vec<String>)> {
        let (anchor, output) = (destination.anchor(), destination.path());
        let prefix = format!("{PREFIX}{:016x}-", xxh3_64(output.as_os_str().as_bytes()));
        // Held so that nobody takes a folder for abandoned between its making and its locking.
        let turn = File::open(anchor).ok().filter(wait_for_lock);
        let warnings = (fs::read_dir(anchor).into_iter().flatten().flatten())
            .filter(|entry| entry.file_name().as_bytes().starts_with(prefix.as_bytes()))
            .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
            .filter_map(|entry| reclaim(&entry.path(), output, turn.is_some()))
            .collect();

        let folder = tempfile::Builder::new().prefix(&prefix).tempdir_in(anchor);
        let folder = folder.or_cannot("write in", anchor)?;
        let lock = File::create(folder.path().join(LOCK)).or_cannot("write in", anchor)?;
        // Where there are no locks, nobody else can take this one either.
        lock.try_lock().ok();
        Ok((Self { path: folder.keep(), lock: Some(lock) }, warnings))
    }

    pub fn name(&self) -> String {
        self.path.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    /// Where the result is written.
    pub fn result(&self) -> PathBuf {
        self.path.join(NEW)
    }

    pub fn scratch(&self) -> PathBuf {
        self.path.join(SCRATCH)
    }

    /// Exchanges the result with `output` by plain renames.
    pub fn exchange_in_steps(&mut self, output: &Path) -> io::Result<()> {
        let (new, old) = (self.result(), self.path.join(OLD));
        fs::rename(output, &old)?;
        if let Err(error) = fs::rename(&new, output) {
            if fs::rename(&old, output).is_err() {
                // The next run will find the earlier output here, and put it back.
                self.lock = None;
            }
            return Err(error);
        }
        // Under its present name, a half-removed output could be put back.
        fs::rename(old, new).ok();
        Ok(())
    }

    /// Removes the folder, or returns a warning.
    pub fn remove(&mut self) -> Option<String> {
        // Closed first, as NFS keeps a name for a file that is open.
        drop(self.lock.take()?);
        remove(&self.path)
    }
}

impl Drop for Workspace {
    fn drop(&mut self) {
        // The run is failing with an error of its own. The next one will report this.
        if let Some(warning) = self.remove() {
            tracing::warn!(warning);
        }
    }
}

/// Where the result is written in the workspace of this name.
pub fn result_of(destination: &Destination, name: &str) -> Option<PathBuf> {
    let is_ours = name.starts_with(PREFIX) && !name.contains('/');
    is_ours.then(|| destination.anchor().join(name).join(NEW))
}

/// Waits only a little, as another program could hold the lock for ever.
fn wait_for_lock(file: &File) -> bool {
    for _ in 0..50 {
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(10)),
            locked => return locked.is_ok(),
        }
    }
    false
}

/// Removes another run's folder unless that run is alive. Returns a warning if a folder stays that
/// may be of no use to anyone.
fn reclaim(folder: &Path, output: &Path, has_turn: bool) -> Option<String> {
    let flags = OFlags::WRONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let lock = rustix::fs::open(folder.join(LOCK), flags, Mode::empty());
    match lock.map(|lock| File::from(lock).try_lock()) {
        Ok(Err(TryLockError::WouldBlock)) => return None,
        // A folder with no lock is that of a run that was killed while removing it.
        Ok(Ok(())) | Err(Errno::NOENT) if has_turn => {}
        _ => {
            return Some(printable(&format!(
                "cannot tell whether the run that made {} is alive; remove that folder if it is not",
                folder.display()
            )));
        }
    }
    let old = folder.join(OLD);
    if old.exists()
        && !output.exists()
        && let Err(cause) = fs::rename(&old, output)
    {
        return Some(printable(&format!(
            "an interrupted run left the earlier output in {}, and it cannot be put back: {cause}",
            old.display()
        )));
    }
    tracing::info!(?folder, "removing what an interrupted run left");
    remove(folder)
}

fn remove(folder: &Path) -> Option<String> {
    let Stuck { path, cause } = removal::remove(folder).err()?;
    Some(printable(&format!(
        "cannot remove {}: {cause}; it is left from an earlier output, so see to it and then remove {}",
        path.display(),
        folder.display()
    )))
}
