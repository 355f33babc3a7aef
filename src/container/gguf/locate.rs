//! Decides which GGUF files are the model.

use std::path::{Path, PathBuf};

use crate::common::error::{Result, bail, ensure};
use crate::common::names::number;
use crate::common::words::listed;
use crate::container::files::{self, Weights};
use crate::io::input::Input;
use crate::io::{folder, gguf};

/// A file of the model at `path`, which is such a file or a folder whose only weights they are.
pub fn locate(path: &Path) -> Result<Option<PathBuf>> {
    if !path.is_dir() {
        return Ok(Input::at(path).is_ok_and(|input| gguf::is_meant(&input)).then(|| path.into()));
    }
    let names = folder::list(path)?;
    let is_other = |name: &String| {
        !gguf::has_extension(name) && files::weights(Path::new(name)) == Some(Weights::Surely)
    };
    // A vision tower is in a file of its own.
    let is_model = |name: &&String| gguf::has_extension(name) && !name.contains("mmproj");
    let mut models: Vec<_> = names.iter().filter(is_model).collect();
    models.dedup_by(|one, other| are_of_one_model(one, other));
    match models[..] {
        _ if names.iter().any(is_other) => Ok(None),
        [] | [_] => Ok(models.pop().map(|name| path.join(name))),
        _ => bail!(
            InvalidArgument,
            "{} holds several models; give the file that you mean: {}",
            path.display(),
            listed(models)
        ),
    }
}

pub fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// `NAME` and 3, for `NAME-00001-of-00003.gguf`.
pub fn split_name(name: &str) -> Option<(&str, usize)> {
    let (start, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
    let (model, at) = start.rsplit_once('-')?;
    number(at).filter(|_| at.len() == 5).and(Some((model, number(count)?)))
}

/// A file's name without its extension and its number, if it has that extension.
pub fn model_name(name: &str) -> Option<&str> {
    let whole = || name.rsplit_once('.').filter(|_| gguf::has_extension(name));
    split_name(name).map(|(model, _)| model).or_else(|| Some(whole()?.0))
}

/// Whether two names are those of one file, or of parts of one split model. A repository may have a
/// model under one name both whole and in parts.
pub fn are_of_one_model(one: &str, other: &str) -> bool {
    one == other || split_name(one).is_some_and(|split| Some(split) == split_name(other))
}

/// All `count` files of the split model that has the file `path`.
pub fn parts(path: &Path, count: u64) -> Result<Vec<PathBuf>> {
    let name = file_name(path);
    let Some((model, _)) = split_name(&name).filter(|(_, stated)| *stated as u64 == count) else {
        bail!(
            InvalidCheckpoint,
            "{} is one of {count} parts of a model, and its name does not lead to the others; name them as NAME-00001-of-{count:05}.gguf and so on",
            path.display()
        );
    };
    let part = |at| {
        let part = path.with_file_name(format!("{model}-{at:05}-of-{count:05}.gguf"));
        ensure!(part.exists(), NotFound, "{} is missing; finish the download", part.display());
        Ok(part)
    };
    (1..=count).map(part).collect()
}
