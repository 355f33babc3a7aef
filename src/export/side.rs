//! The files of a checkpoint that are not its weights.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use walkdir::WalkDir;

use crate::error::{ErrorKind, IoContext, Result};
use crate::format::input::Input;
use crate::format::{folder, header, staging};
use crate::{Checkpoint, adapter};

/// Folders that hold the unfused model in another format, or no part of the model.
const FOLDERS: [&str; 6] = ["onnx", "openvino", "coreml", ".git", ".cache", ".huggingface"];
const EXTENSIONS: [&str; 11] = [
    "safetensors",
    "ckpt",
    "h5",
    "msgpack",
    "gguf",
    "ggml",
    "ot",
    "tflite",
    "mlmodel",
    "mlpackage",
    "nemo",
];

pub enum Content {
    Copy(PathBuf),
    Text(String),
}

/// Paths are relative to the checkpoint's folder.
#[derive(Default)]
pub struct SideFiles {
    pub files: BTreeMap<PathBuf, Content>,
    pub left_out: BTreeSet<PathBuf>,
}

impl SideFiles {
    pub fn of(checkpoint: &Checkpoint) -> Result<Self> {
        let root = checkpoint.path();
        let index = checkpoint.index.as_ref();
        let own: BTreeSet<_> = checkpoint
            .shards
            .keys()
            .chain(index.into_iter().flat_map(|index| index.places.values().chain([&index.file])))
            .map(Path::new)
            .collect();
        let mut side = Self::default();
        let mut walk = WalkDir::new(root).min_depth(1).follow_links(true).into_iter();
        while let Some(entry) = walk.next() {
            let path = entry
                .as_ref()
                .map_or_else(|error| error.path().unwrap_or(root), |entry| entry.path())
                .to_owned();
            let relative = path.strip_prefix(root).unwrap_or(&path).to_owned();
            if own.contains(relative.as_path()) {
                continue;
            }
            if is_left_out(checkpoint, &relative) {
                if entry.is_ok_and(|entry| entry.file_type().is_dir()) {
                    walk.skip_current_dir();
                }
                side.left_out.insert(relative);
                continue;
            }
            let cause = |error: walkdir::Error| {
                error
                    .into_io_error()
                    .unwrap_or_else(|| std::io::Error::other("it links to a folder above it"))
            };
            let kind = entry.map_err(cause).or_cannot("read", &path)?.file_type();
            if kind.is_file() {
                side.files.insert(relative, Content::Copy(path));
            } else if !kind.is_dir() {
                side.left_out.insert(relative);
            }
        }
        Ok(side)
    }

    pub fn sources(&self) -> impl Iterator<Item = &Path> {
        self.files.values().filter_map(|content| {
            if let Content::Copy(path) = content { Some(path.as_path()) } else { None }
        })
    }

    pub fn bytes(&self) -> u64 {
        self.sources().filter_map(|path| fs::metadata(path).ok()).map(|file| file.len()).sum()
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        self.files.iter().try_for_each(|(relative, content)| match content {
            Content::Copy(path) => staging::write_file(
                &folder.join(relative),
                File::open(path).or_cannot("read", path)?,
            ),
            Content::Text(text) => staging::write_file(&folder.join(relative), text.as_bytes()),
        })
    }
}

/// Whether a file or folder would put unfused weights, or a second adapter, into the result.
fn is_left_out(checkpoint: &Checkpoint, relative: &Path) -> bool {
    let name = relative.file_name().unwrap_or_default().to_string_lossy();
    let top = relative.iter().next().unwrap_or_default().to_string_lossy();
    let is_nested = relative.iter().nth(1).is_some();
    let stem = name.strip_suffix(".index.json").unwrap_or(&name);
    let extension = crate::names::leaf(stem);
    // These also hold a model's small extras, such as a table of speakers.
    let is_generic = ["bin", "pt", "pth", "npz"].contains(&extension);
    let is_like_weights = || {
        let own: u64 = checkpoint
            .shards
            .values()
            .filter_map(|shard| Some(shard.tensors.first()?.input.len()))
            .sum();
        ["model", "consolidated", "weights", "optimizer", "adapter"]
            .iter()
            .any(|word| stem.contains(word))
            || fs::metadata(checkpoint.path().join(relative)).is_ok_and(|file| file.len() > own / 4)
    };
    let is_weights = stem.contains(".onnx")
        || (stem.contains('.') && EXTENSIONS.contains(&extension))
        || (is_generic && is_like_weights());

    // sentence-transformers keeps further modules in folders such as `2_Dense`, and other models
    // keep a codec or a second tower in a folder. Their weights are their own.
    let is_numbered_module =
        top.split_once('_').is_some_and(|(number, _)| crate::names::number(number).is_some());
    let is_other_model = || {
        let header = Input::at(&checkpoint.path().join(relative))
            .and_then(|input| header::read(&Arc::new(input), ErrorKind::InvalidCheckpoint));
        top != "original"
            && !name.contains("adapter")
            && header.is_ok_and(|header| {
                !header.tensors.iter().any(|tensor| checkpoint.catalog().has(&tensor.name))
            })
    };
    FOLDERS.contains(&&*name)
        || (!is_nested && folder::is_training(checkpoint.path(), &name))
        || relative == Path::new(adapter::settings::FILE)
        || (is_weights && !(is_nested && (is_numbered_module || is_other_model())))
}
