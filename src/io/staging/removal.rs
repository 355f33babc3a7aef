//! Removes a folder without following a link or crossing a mount. `fs::remove_dir_all` would empty
//! a volume that is mounted inside it.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Dir, Mode, OFlags, openat, unlinkat};
use rustix::io::Errno;

/// The first thing that could not be removed.
pub struct Stuck {
    pub path: PathBuf,
    pub cause: io::Error,
}

/// Removes as much of a folder as it can. Another process may be removing it too.
pub fn remove(path: &Path) -> Result<(), Stuck> {
    remove_entry(CWD, path.as_os_str(), path)
}

fn remove_entry(parent: BorrowedFd, name: &OsStr, path: &Path) -> Result<(), Stuck> {
    // The kernel answers `BUSY` for a mount point of any kind, and `NOTDIR` for a link. So a folder
    // is entered only once the kernel has said that its contents are all that is in the way.
    let removed = match unlinkat(parent, name, AtFlags::REMOVEDIR) {
        Err(Errno::NOTDIR) => unlinkat(parent, name, AtFlags::empty()),
        Err(Errno::NOTEMPTY | Errno::EXIST) => match remove_contents(parent, name, path) {
            Ok(Some(stuck)) => return Err(stuck),
            Ok(None) => unlinkat(parent, name, AtFlags::REMOVEDIR),
            Err(cause) => Err(cause),
        },
        removed => removed,
    };
    let cause = match removed {
        Ok(()) | Err(Errno::NOENT) => return Ok(()),
        Err(Errno::BUSY) => io::Error::other("it is a mount point, or is in use"),
        Err(cause) => cause.into(),
    };
    Err(Stuck { path: path.into(), cause })
}

/// An error means that the folder itself cannot be listed.
fn remove_contents(parent: BorrowedFd, name: &OsStr, path: &Path) -> Result<Option<Stuck>, Errno> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let folder = openat(parent, name, flags, Mode::empty())?;
    // Listed first, as some file systems skip entries of a folder that changes while it is read.
    let entries = Dir::read_from(&folder)?.collect::<Result<Vec<_>, _>>()?;
    let names = entries.iter().map(|entry| OsStr::from_bytes(entry.file_name().to_bytes()));
    let mut first = None;
    for name in names.filter(|name| *name != "." && *name != "..") {
        first = first.or(remove_entry(folder.as_fd(), name, &path.join(name)).err());
    }
    Ok(first)
}
