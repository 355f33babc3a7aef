//! Which of a folder's other files go into a result.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::io::Errno;

use crate::common::error::{Error, ErrorKind, Result, printable};
use crate::container::files::{self, Weights};
use crate::container::output::{Content, SideFiles};
use crate::container::{Checkpoint, damage};
use crate::io::header;
use crate::io::input::Input;
use crate::update::module::CONFIG;

/// Sorts every file of the checkpoint's folder but `own`, which are its shards and its index.
pub fn collect(checkpoint: &Checkpoint, own: BTreeSet<&Path>) -> Result<SideFiles> {
    let mut walk = Walk { checkpoint, own, above: Vec::new(), side: SideFiles::default() };
    walk.visit(Path::new(""))?;
    let is_downloaded = |path| damage::check_is_downloaded(path, ErrorKind::InvalidCheckpoint);
    walk.side.sources().try_for_each(is_downloaded)?;
    Ok(walk.side)
}

/// A walk through the checkpoint's folder that follows links.
struct Walk<'a> {
    checkpoint: &'a Checkpoint,
    /// The shards and the index, which are written anew.
    own: BTreeSet<&'a Path>,
    /// The device and inode of each folder that the walk is in.
    above: Vec<(u64, u64)>,
    side: SideFiles,
}

impl Walk<'_> {
    fn visit(&mut self, relative: &Path) -> Result<()> {
        let path = self.checkpoint.path().join(relative);
        let (identity, names) = match self.look_at(&path) {
            Ok(Entry::Folder(identity, names)) => (identity, names),
            Ok(Entry::File) => {
                self.side.files.insert(relative.into(), Content::Copy(path));
                return Ok(());
            }
            Ok(Entry::Special) => {
                self.side.left_out.insert(relative.into());
                return Ok(());
            }
            Err(cause) => return self.do_without(relative, &path, &cause),
        };
        self.above.push(identity);
        for inner in names.iter().map(|name| relative.join(name)) {
            if self.own.contains(inner.as_path()) {
                continue;
            } else if is_left_out(self.checkpoint, &inner) {
                self.side.left_out.insert(inner);
            } else {
                self.visit(&inner)?;
            }
        }
        self.above.pop();
        Ok(())
    }

    fn look_at(&self, path: &Path) -> io::Result<Entry> {
        let metadata = fs::metadata(path)?;
        let identity = (metadata.dev(), metadata.ino());
        if metadata.is_file() {
            File::open(path).map(|_| Entry::File)
        } else if !metadata.is_dir() {
            Ok(Entry::Special)
        } else if self.above.contains(&identity) {
            Err(Errno::LOOP.into())
        } else {
            let names = fs::read_dir(path)?.map(|entry| Ok(entry?.file_name().into()));
            Ok(Entry::Folder(identity, names.collect::<io::Result<_>>()?))
        }
    }

    /// Leaves out a link that leads nowhere, or what we have no right to read, unless the model
    /// needs it. A failing disk is always an error.
    fn do_without(&mut self, relative: &Path, path: &Path, cause: &io::Error) -> Result<()> {
        let harmless = [Errno::NOENT, Errno::NOTDIR, Errno::LOOP, Errno::ACCESS, Errno::PERM];
        let is_harmless = Errno::from_io_error(cause).is_some_and(|it| harmless.contains(&it));
        if !is_harmless || self.above.is_empty() || files::is_needed(relative) {
            return Err(Error::io("read", path, cause));
        }
        let warning = format!("{} cannot be read, and was left out: {cause}", path.display());
        self.side.warnings.push(printable(&warning));
        self.side.left_out.insert(relative.into());
        Ok(())
    }
}

enum Entry {
    File,
    /// Its device and inode, and the names in it.
    Folder((u64, u64), BTreeSet<PathBuf>),
    /// A pipe, a socket or a device.
    Special,
}

/// Whether a file or folder would put something private, unfused weights or a second adapter into
/// the result.
fn is_left_out(checkpoint: &Checkpoint, relative: &Path) -> bool {
    let path = checkpoint.path().join(relative);
    let is_nested = relative.iter().nth(1).is_some();
    let is_adapter = relative == Path::new(CONFIG) || (!is_nested && path.join(CONFIG).exists());
    let is_weights = match files::weights(relative) {
        Some(Weights::Surely) => true,
        Some(Weights::Perhaps) => is_large(checkpoint, &path),
        None => false,
    };
    let is_own_model =
        || files::is_in_module(relative) || (is_nested && is_other_model(checkpoint, relative));
    files::is_unwanted(relative) || is_adapter || (is_weights && !is_own_model())
}

/// Whether a file is large enough to be another copy of the weights.
fn is_large(checkpoint: &Checkpoint, path: &Path) -> bool {
    let own: u64 = checkpoint.inputs.iter().flat_map(fs::metadata).map(|file| file.len()).sum();
    fs::metadata(path).is_ok_and(|file| file.len() > own / 4)
}

/// Whether a weights file belongs to a separate model, such as an audio codec in a sub-folder. It
/// does if it shares no tensor's name with the main model.
fn is_other_model(checkpoint: &Checkpoint, relative: &Path) -> bool {
    let name = relative.file_name().unwrap_or_default().to_string_lossy();
    let header = Input::at(&checkpoint.path().join(relative))
        .and_then(|input| header::read(&Arc::new(input), ErrorKind::InvalidCheckpoint));
    !relative.starts_with("original")
        && !files::is_adapter(&name)
        && header.is_ok_and(|header| {
            !header.tensors.iter().any(|tensor| checkpoint.catalog().has(&tensor.name))
        })
}
