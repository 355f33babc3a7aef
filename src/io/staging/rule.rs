//! Which existing folder or file may be replaced: one that holds nothing of the user's own.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use super::disk;
use crate::common::error::{IoContext, Result, bail, ensure};

/// A kind of folder or file that we write, and so may also replace.
#[derive(Clone, Copy)]
pub struct Kind {
    /// How messages refer to one, with its article.
    pub name: &'static str,
    /// Its usual extension, if it is one file and not a folder.
    pub(super) extension: Option<&'static str>,
    /// Opens a path as one of this kind, and names the files that this shows to be part of it.
    pub(super) open: Open,
    /// Whether a relative path is part of such a folder by its name alone.
    is_part: fn(&Path) -> bool,
}

type Open = fn(&Path) -> Option<Vec<PathBuf>>;

impl Kind {
    pub const fn folder(name: &'static str, open: Open, is_part: fn(&Path) -> bool) -> Self {
        Self { name, extension: None, open, is_part }
    }

    pub const fn file(name: &'static str, extension: &'static str, open: Open) -> Self {
        Self { name, extension: Some(extension), open, is_part: |_| false }
    }
}

/// What a new folder may replace.
pub struct Rule {
    pub kind: Kind,
    /// The relative paths of the new folder's files, or the name that a lone file is staged under.
    pub files: Vec<PathBuf>,
    /// Whether the user has asked to replace anything at all.
    pub overwrite: bool,
}

impl Rule {
    /// The staged name of the result, if it is one file.
    pub(super) fn lone_file(&self) -> Option<&PathBuf> {
        self.kind.extension.and(self.files.first())
    }

    /// Passes a folder that is empty, or that opens as one of the kind and has only files that are
    /// part of it or are in the new folder too.
    pub(super) fn check_contents(&self, folder: &Path) -> Result<()> {
        let everything = strangers(folder, Path::new(""), &|_, _| false)?;
        if everything.is_empty() {
            return Ok(());
        }
        let (path, kind) = (folder.display(), self.kind.name);
        let Some(own) = (self.kind.open)(folder) else {
            bail!(
                Destination,
                "{path} exists and is not {kind} that can be opened, so it is never replaced; it holds {}; choose another output",
                listed(&everything)
            );
        };
        let files: BTreeSet<_> = own.iter().chain(&self.files).map(PathBuf::as_path).collect();
        let folders: BTreeSet<_> = files.iter().flat_map(|it| it.ancestors().skip(1)).collect();
        let belongs = |relative: &Path, is_folder: bool| {
            (if is_folder { &folders } else { &files }).contains(relative)
                || (self.kind.is_part)(relative)
        };
        let strangers = strangers(folder, Path::new(""), &belongs)?;
        ensure!(
            strangers.is_empty(),
            Destination,
            "{path} exists and also holds {}, which replacing it would delete; move that away, or choose another output",
            listed(&strangers)
        );
        Ok(())
    }
}

/// What lies in `root/inner` and does not belong, in order. A folder that does not belong is named
/// and not entered, and no link is followed. A mount point is an error.
fn strangers(
    root: &Path,
    inner: &Path,
    belongs: &dyn Fn(&Path, bool) -> bool,
) -> Result<Vec<String>> {
    let (folder, mut found) = (root.join(inner), Vec::new());
    for entry in fs::read_dir(&folder).or_cannot("list", &folder)? {
        let entry = entry.or_cannot("list", &folder)?;
        let (path, relative) = (entry.path(), inner.join(entry.file_name()));
        ensure!(
            !disk::is_mount(&path),
            Destination,
            "{} exists and holds the mount point {}, so it is never replaced; unmount that, or choose another output",
            root.display(),
            relative.display()
        );
        let is_folder = entry.file_type().or_cannot("read", &path)?.is_dir();
        match (belongs(&relative, is_folder), is_folder) {
            (true, true) => found.extend(strangers(root, &relative, belongs)?),
            (false, true) => found.push(format!("{}/", relative.display())),
            (false, false) if !is_finders(&entry.file_name().to_string_lossy()) => {
                found.push(relative.display().to_string());
            }
            (_, false) => {}
        }
    }
    found.sort();
    Ok(found)
}

/// macOS leaves these files in any folder that Finder shows or copies.
fn is_finders(name: &str) -> bool {
    name == ".DS_Store" || name.starts_with("._")
}

fn listed(names: &[String]) -> String {
    const SHOWN: usize = 20;
    match names.split_at_checked(SHOWN) {
        Some((first, rest @ [_, ..])) => format!("{} and {} more", first.join(", "), rest.len()),
        _ => names.join(", "),
    }
}
