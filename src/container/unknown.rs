//! What to tell a user whose model is in none of the containers.

use std::path::Path;

use super::files::{TORCH_FILE, TORCH_INDEX, is_adapter, is_torch_weights};
use super::safetensors::{INDEX, SINGLE_FILE};
use crate::common::error::{Error, Result, error};
use crate::io::folder;

/// Why this file or folder is not a checkpoint that can be read.
pub fn at(path: &Path) -> Result<Error> {
    let files = match folder::split(path)? {
        (_, Some(file)) => vec![file],
        (folder, None) => folder::list(&folder)?,
    };
    Ok(explain(path, &files))
}

/// Why the repository `id`, with these files, has no checkpoint that can be read.
#[cfg(feature = "hub-client")]
pub fn in_repository(id: &dyn std::fmt::Display, all: &[String]) -> Error {
    let files = &super::remote::at_top(all);
    let is_explained = |file: &String| is_adapter(file) || file.ends_with(".safetensors");
    if files.iter().any(is_explained) {
        return explain(Path::new(&id.to_string()), files);
    }
    let gguf = super::gguf::remote::first_files(all);
    if !gguf.is_empty() {
        return error!(
            InvalidArgument,
            "{id} has its model in GGUF; add a colon and the path or the tag of one of its files: {}",
            crate::common::words::listed(gguf)
        );
    }
    let other = files.iter().find(|file| super::files::weights(Path::new(file)).is_some());
    error!(
        Unsupported,
        "{id} has no {SINGLE_FILE}, {TORCH_FILE} or index of shards{}; use a repository or revision that has the model in safetensors",
        other.map(|file| format!(", but {file}")).unwrap_or_default()
    )
}

fn explain(path: &Path, files: &[String]) -> Error {
    let path = path.display();
    let find = |endings: &[&str]| {
        endings.iter().find_map(|end| files.iter().find(|file| file.ends_with(end)))
    };
    if files.iter().any(|file| is_adapter(file)) {
        error!(
            InvalidCheckpoint,
            "{path} is an adapter and not a model; are the model and the adapter the wrong way round?"
        )
    } else if let Some(file) = find(&[".safetensors"]) {
        error!(
            InvalidCheckpoint,
            "{path}: cannot tell which files are the model's ({file}, ...); give a folder with {SINGLE_FILE}, or with every shard and {INDEX}"
        )
    } else if let Some(file) = find(&[".gguf"]) {
        error!(
            InvalidCheckpoint,
            "{path}: cannot tell which file is the model ({file}, ...); give the GGUF file that you mean"
        )
    } else if let Some(file) = files.iter().find(|file| is_torch_weights(file)) {
        error!(
            InvalidCheckpoint,
            "{path}: cannot tell which files are the model's ({file}, ...); give a folder with {TORCH_FILE}, or with every shard and {TORCH_INDEX}"
        )
    } else if let Some(file) =
        find(&["model.bin", ".bin.index.json", ".pth", ".pt", ".ckpt", ".bin"])
    {
        error!(
            Unsupported,
            "{path}: {file} is not named as transformers names a PyTorch model; rename it to {TORCH_FILE} if it holds such a model's tensors, or else load it in transformers and call save_pretrained"
        )
    } else if files.iter().any(|file| file == "snapshots") {
        error!(
            InvalidCheckpoint,
            "{path} is a hub cache entry; give one of the folders in its `snapshots`"
        )
    } else {
        error!(
            InvalidCheckpoint,
            "{path} has neither {SINGLE_FILE} nor {INDEX}; give the model's folder"
        )
    }
}
