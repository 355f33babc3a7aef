//! Which GGUF files of a repository an id names.

use std::fmt::Display;

use super::locate::{are_of_one_model, model_name};
use crate::common::error::{Result, bail, ensure};
use crate::common::words::listed;

/// The first file of each model or adapter among these sorted paths.
pub fn first_files(paths: &[String]) -> Vec<&String> {
    let mut files: Vec<_> = paths.iter().filter(|path| model_name(path).is_some()).collect();
    files.dedup_by(|one, other| are_of_one_model(one, other));
    files
}

/// All the parts of the one model that `choice` names, in order. It is a file's path, or a tag such
/// as `Q4_K_M` with which a file's name ends. The path may be that of a safetensors file too.
pub fn choose(id: &dyn Display, choice: &str, paths: &[String]) -> Result<Vec<String>> {
    if choice.ends_with(".safetensors") {
        let mut all = paths.iter().filter(|path| path.ends_with(".safetensors"));
        ensure!(
            all.any(|path| path == choice),
            NotFound,
            "{id} names no file of the repository; put one of these after the colon: {}",
            listed(paths.iter().filter(|path| path.ends_with(".safetensors")))
        );
        return Ok(vec![choice.into()]);
    }
    let tag = choice.to_lowercase();
    let has_tag = |path: &&String| {
        let name = model_name(path).unwrap_or_default().to_lowercase();
        let start = name.strip_suffix(&tag).filter(|_| !name.contains("mmproj"));
        start.is_some_and(|start| start.is_empty() || start.ends_with(['-', '.', '/']))
    };
    let all = first_files(paths);
    let exact = paths.iter().find(|path| *path == choice && model_name(path).is_some());
    let mut found: Vec<_> =
        exact.map_or_else(|| all.iter().copied().filter(has_tag).collect(), |it| vec![it]);
    // A model that is there both in parts and whole is fetched once.
    found.dedup_by(|one, other| model_name(one) == model_name(other));
    match found[..] {
        [file] => Ok(paths.iter().filter(|it| are_of_one_model(it, file)).cloned().collect()),
        [] if all.is_empty() => bail!(NotFound, "{id} has no GGUF file; leave out :{choice}"),
        [] => bail!(
            NotFound,
            "{id} names no GGUF file; put one of these after the colon: {}",
            listed(all)
        ),
        _ => bail!(
            InvalidArgument,
            "{id} names several files; put one of them after the colon: {}",
            listed(found)
        ),
    }
}
