//! Finds an adapter's weights in a folder as trainers leave it.

use std::path::{Path, PathBuf};

use crate::catalog::config;
use crate::common::error::{ErrorKind, Result, bail};
use crate::container::Checkpoint;
use crate::dialect::{self, Dialect};
use crate::io::input::Input;
use crate::io::{folder, gguf};
use crate::record;
use crate::update::module::CONFIG;

/// The adapter's folder and its weights.
pub fn locate(path: &Path) -> Result<(PathBuf, PathBuf)> {
    let (folder, file) = folder::split(path)?;
    if file.is_some_and(|file| file != CONFIG) {
        return Ok((folder, path.into()));
    }
    let files = folder::list(&folder)?;
    let has = |name: &str| files.iter().any(|file| file == name);
    let path = folder.display();
    let usual = Dialect::ALL.map(|dialect| dialect.spec().weights_file);
    let older = Dialect::ALL.iter().filter_map(|dialect| dialect.spec().older_file.as_ref());
    let older: Vec<_> = older.filter(|file| has(file.name)).collect();
    let readable = older.iter().filter(|file| file.refusal.is_none()).map(|file| file.name);
    let present: Vec<_> = usual.into_iter().filter(|file| has(file)).collect();
    if let [one, other, ..] = present[..] {
        bail!(InvalidAdapter, "{path} has both {one} and {other}; give the file that you mean");
    } else if let Some(file) = present.into_iter().chain(readable).next() {
        return Ok((folder.clone(), folder.join(file)));
    }

    let usual = usual.join(" or ");
    let select = |test: &dyn Fn(&str) -> bool| {
        files.iter().map(String::as_str).filter(|file| test(file)).collect::<Vec<_>>()
    };
    let mut inner = select(&|file| {
        let inner = folder.join(file);
        (file.starts_with("checkpoint-") && inner.is_dir()) || inner.join(CONFIG).exists()
    });
    inner.sort_by_key(|name| name.len());
    let mut weights = select(&|file| file.ends_with(".safetensors"));
    if weights.is_empty() {
        weights = select(&gguf::has_extension);
    }
    if !inner.is_empty() {
        bail!(
            InvalidAdapter,
            "{path} holds no adapter itself; give one of its folders: {}",
            inner.join(", ")
        );
    } else if (has(config::FILE) || has(config::PIPELINE_FILE)) && !has(CONFIG) {
        bail!(
            InvalidAdapter,
            "{path} is a model and not an adapter; are the model and the adapter the wrong way round?"
        );
    } else if let [file] = weights[..] {
        Ok((folder.clone(), folder.join(file)))
    } else if !weights.is_empty() {
        bail!(
            InvalidAdapter,
            "{path} has no {usual}; give the file that you mean: {}",
            weights.join(", ")
        );
    } else if let Some((file, why)) = older.iter().find_map(|file| Some((file.name, file.refusal?)))
    {
        bail!(Unsupported, "{path} has {file}, {why}");
    } else {
        bail!(InvalidAdapter, "{path} has no {usual}; give the folder that training wrote");
    }
}

/// What an adapter is called: after its weights file if that has a name of its own, and otherwise
/// after its repository or folder.
pub fn name(folder: &Path, weights: &Path) -> Option<String> {
    let file = weights.file_name()?.to_string_lossy();
    let mut specs = Dialect::ALL.iter().map(|dialect| dialect.spec());
    let is_usual = specs.any(|spec| spec.has_file(&file));
    if is_usual { record::name::of_folder(folder) } else { Some(file.into_owned()) }
}

/// Whether `path` is meant as an adapter and not as a model. The files' names count first,
/// so that a damaged adapter is reported as a damaged adapter.
pub fn is_adapter(path: &Path) -> bool {
    let name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let Ok(entries) = path.read_dir() else {
        // A GGUF file says what it is.
        let header = Input::at(path).and_then(|it| gguf::read(&it, ErrorKind::InvalidAdapter));
        if let Ok(header) = header {
            return gguf::is_adapter(&header.metadata);
        }
        // A model in one safetensors file opens only if it has no factors.
        let (name, is_model) =
            (name(path), || Checkpoint::open(path).is_ok_and(|it| it.path() == path));
        let has_factors = || {
            let tensors = Input::at(path).and_then(|it| super::read_tensors(&it.into()));
            tensors.is_ok_and(|(tensors, _)| dialect::is_adapter(&tensors))
        };
        let is_like_one = || {
            !name.starts_with("model")
                || (!path.with_file_name(config::FILE).exists() && has_factors())
        };
        return (name.contains("adapter") || (name.ends_with(".safetensors") && is_like_one()))
            && !is_model();
    };
    let is_sign = |name: String| {
        name.contains("adapter")
            || name.starts_with("checkpoint-")
            || Dialect::ALL.iter().any(|it| it.spec().has_file(&name))
    };
    let mut names = entries.flatten().map(|entry| name(&entry.path()));
    path.join(CONFIG).exists()
        || (![config::FILE, config::PIPELINE_FILE].iter().any(|file| path.join(file).exists())
            && names.any(is_sign))
}
