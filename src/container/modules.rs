//! The modules that sentence-transformers runs after a model, such as pooling and dense layers.

use std::path::{Component, Path, PathBuf};

use serde::Deserialize;

use super::files;
use crate::common::error::{Error, ErrorKind, Result, ensure};
use crate::common::limits;
use crate::io::input::Input;
use crate::io::{folder, json};

/// The file that lists them.
pub const LIST: &str = "modules.json";

#[derive(Deserialize)]
pub struct Module {
    /// Its folder, within the model's.
    pub path: PathBuf,
    #[serde(rename = "type", default)]
    class: String,
}

impl Module {
    /// Whether it cannot be loaded without its folder. Normalisation has nothing to save.
    pub fn needs_files(&self) -> bool {
        !self.class.ends_with("Normalize")
    }

    /// Whether the file at this path within the model is one of the module's. A router keeps each of
    /// its own modules in a further folder.
    pub fn has(&self, relative: &Path) -> bool {
        let mut levels = relative.ancestors().take(2);
        relative.ancestors().skip(1).take(2).any(|folder| folder == self.path)
            && !levels.any(files::is_unwanted)
    }
}

/// The modules in the list at `path`, except the model itself.
pub fn read(path: &Path, kind: ErrorKind) -> Result<Vec<Module>> {
    ensure!(
        Input::at(path)?.len() <= limits::MODULE_LIST_BYTES,
        Limit,
        "{} is larger than the limit of {} bytes for a list of modules",
        path.display(),
        limits::MODULE_LIST_BYTES
    );
    let mut modules: Vec<Module> = json::read(path, kind)?;
    modules.retain(|module| !["", "."].map(Path::new).contains(&&*module.path));
    let is_inside = |path: &Path| path.components().all(|it| matches!(it, Component::Normal(_)));
    match modules.iter().find(|module| !is_inside(&module.path)) {
        Some(module) => {
            let (list, module) = (path.display(), module.path.display());
            let what = "which is outside its folder; save the model again";
            Err(Error::new(kind, format_args!("{list} names the module {module}, {what}")))
        }
        None => Ok(modules),
    }
}

/// The modules that are listed in the folder `root`. There are none if the list is absent or damaged.
pub fn in_folder(root: &Path) -> Vec<Module> {
    read(&root.join(LIST), ErrorKind::InvalidCheckpoint).unwrap_or_default()
}

/// The relative paths of the files of those modules.
pub fn files_in(root: &Path) -> Vec<PathBuf> {
    let entries = |inner: &PathBuf| {
        let names = folder::list(&root.join(inner)).unwrap_or_default();
        names.into_iter().map(|name| inner.join(name)).collect::<Vec<_>>()
    };
    let files_of = |module: &Module| {
        let own = entries(&module.path);
        let files = own.iter().flat_map(entries).chain(own.iter().cloned());
        files.filter(|file| module.has(file) && !root.join(file).is_dir()).collect::<Vec<_>>()
    };
    in_folder(root).iter().flat_map(files_of).collect()
}
