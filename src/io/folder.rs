//! Model and adapter folders.

use std::fs;
use std::path::{Path, PathBuf};

use crate::common::error::{IoContext, Result};

/// The folder that `path` is or lies in, and in the second case the file's name.
pub fn split(path: &Path) -> Result<(PathBuf, Option<String>)> {
    if fs::metadata(path).or_cannot("open", path)?.is_dir() {
        return Ok((path.into(), None));
    }
    let folder = path.parent().filter(|parent| !parent.as_os_str().is_empty());
    let name = path.file_name().map(|name| name.to_string_lossy().into_owned());
    Ok((folder.unwrap_or(Path::new(".")).into(), name))
}

/// The sorted names in a folder, less hidden ones such as macOS's `._` companions.
pub fn list(folder: &Path) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(folder).or_cannot("list", folder)? {
        names.push(entry.or_cannot("list", folder)?.file_name().to_string_lossy().into_owned());
    }
    names.retain(|name| !name.starts_with('.'));
    names.sort();
    Ok(names)
}
