//! What we ask of a file system beyond reading and writing, on Linux and on macOS.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{self, FallocateFlags};
use rustix::io::{Errno, retry_on_intr};
use walkdir::WalkDir;

/// Hands a file's bytes to the drive. On macOS, `File::sync_all` would also empty the drive's
/// cache, which is slow and which network volumes refuse. [`flush_tree`] does that once.
pub fn flush(file: &File) -> io::Result<()> {
    Ok(retry_on_intr(|| fs::fsync(file))?)
}

/// Some file systems cannot flush a folder, and that is no reason to fail.
pub(super) fn flush_folder(path: &Path) {
    File::open(path).and_then(|folder| flush(&folder)).ok();
}

/// Flushes a folder and those inside it, and then empties the drive's cache where that is possible.
pub(super) fn flush_tree(root: &Path) {
    let entries = WalkDir::new(root).into_iter().flatten();
    entries.filter(|entry| entry.file_type().is_dir()).for_each(|entry| flush_folder(entry.path()));
    File::open(root).and_then(|folder| folder.sync_all()).ok();
}

/// Gives a new file its length, and reserves the blocks where the file system can, so that a full
/// disk shows at once.
pub fn allocate(file: &File, len: u64) -> io::Result<()> {
    allocate_parts(file, len, std::iter::once(0..len))
}

/// The same, for a file of which only these parts will be written.
pub fn allocate_parts(
    file: &File,
    len: u64,
    parts: impl IntoIterator<Item = Range<u64>>,
) -> io::Result<()> {
    for part in parts {
        let reserved =
            fs::fallocate(file, FallocateFlags::empty(), part.start, part.end - part.start);
        if let Err(full @ (Errno::NOSPC | Errno::DQUOT)) = reserved {
            return Err(full.into());
        }
    }
    file.set_len(len)
}

/// Copies within the kernel as much as it will, and says how much that was. The kernel shares the
/// blocks instead where it can.
#[cfg(target_os = "linux")]
pub fn copy(from: &File, mut at: u64, to: &File, mut to_at: u64, len: u64) -> u64 {
    let mut done = 0;
    while done < len
        && let Ok(count @ 1..) =
            fs::copy_file_range(from, Some(&mut at), to, Some(&mut to_at), (len - done) as usize)
    {
        done += count as u64;
    }
    done
}

#[cfg(not(target_os = "linux"))]
pub fn copy(_: &File, _: u64, _: &File, _: u64, _: u64) -> u64 {
    0
}

/// Whether [`copy`] would share this file's blocks of `block` bytes with a file in `folder`. It does
/// not say which it did, so this tries a call that can only share, on a file with no name.
#[cfg(target_os = "linux")]
pub fn can_share(file: &File, folder: &Path, block: u64) -> bool {
    fs::statvfs(folder).is_ok_and(|it| block.is_multiple_of(it.f_frsize))
        && tempfile::tempfile_in(folder).is_ok_and(|trial| fs::ioctl_ficlone(trial, file).is_ok())
}

#[cfg(not(target_os = "linux"))]
pub fn can_share(_: &File, _: &Path, _: u64) -> bool {
    false
}

/// Makes a new file that shares the blocks of an open one.
pub type Cloner = fn(&File, &Path) -> io::Result<()>;

/// How this system clones a whole file, if it has to. Linux shares blocks as it copies ranges.
pub const CLONER: Option<Cloner> = cfg_select! {
    target_os = "macos" => Some(clone_on_apfs),
    _ => None,
};

#[cfg(target_os = "macos")]
fn clone_on_apfs(original: &File, path: &Path) -> io::Result<()> {
    // A clone inherits flags, such as the one that locks a file against writing and removal.
    if fs::fstat(original)?.st_flags != 0 {
        return Err(io::ErrorKind::Unsupported.into());
    }
    // It also inherits the permissions, and should have those of a new file.
    let permissions = File::create_new(path)?.metadata()?.permissions();
    std::fs::remove_file(path)?;
    fs::fclonefileat(original, fs::CWD, path, fs::CloneFlags::NOOWNERCOPY)?;
    std::fs::set_permissions(path, permissions)
}

/// The bytes that we may still write in a folder, if its file system keeps count.
pub(super) fn free_space(folder: &Path) -> Option<u64> {
    // On macOS the counts of `statvfs` have only 32 bits.
    #[cfg(target_os = "macos")]
    let (block, space) = fs::statfs(folder).map(|it| (u64::from(it.f_bsize), it)).ok()?;
    #[cfg(not(target_os = "macos"))]
    let (block, space) = fs::statvfs(folder).map(|it| (it.f_frsize, it)).ok()?;
    (space.f_blocks > 0).then(|| space.f_bavail.saturating_mul(block))
}

/// The device and the inode.
pub(super) fn identity(path: &Path) -> Option<(u64, u64)> {
    path.symlink_metadata().ok().map(|metadata| (metadata.dev(), metadata.ino()))
}

/// Whether something is mounted on this file or folder. A link is not followed.
pub(super) fn is_mount(path: &Path) -> bool {
    // A bind mount can have the same device as the folder around it.
    #[cfg(target_os = "linux")]
    if fs::statx(fs::CWD, path, fs::AtFlags::SYMLINK_NOFOLLOW, fs::StatxFlags::empty())
        .is_ok_and(|it| it.stx_attributes.contains(fs::StatxAttributes::MOUNT_ROOT))
    {
        return true;
    }
    // Only folders are compared, as overlayfs gives a file the device of its layer.
    let around = path.parent().and_then(identity);
    let folder = path.symlink_metadata().ok().filter(|metadata| metadata.is_dir());
    folder.zip(around).is_some_and(|(folder, (device, _))| folder.dev() != device)
}

/// Fails if permissions or a read-only file system keep us from changing a folder.
pub(super) fn check_is_writable(folder: &Path) -> io::Result<()> {
    match fs::accessat(fs::CWD, folder, fs::Access::WRITE_OK, fs::AtFlags::EACCESS) {
        Err(refusal @ (Errno::ACCESS | Errno::ROFS)) => Err(refusal.into()),
        _ => Ok(()),
    }
}
