//! Decides which files of a folder are the model's weights.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};

use serde_json::Value;

use crate::error::{ErrorKind, Result, bail, ensure, error};
use crate::format::folder;
use crate::format::json::{self, Object};

pub const SINGLE_FILE: &str = "model.safetensors";
pub const INDEX: &str = "model.safetensors.index.json";

#[derive(Clone, Debug)]
pub struct Index {
    pub file: String,
    pub metadata: Object,
    /// The shard of each tensor.
    pub places: BTreeMap<String, String>,
}

#[derive(Debug)]
pub struct Located {
    pub folder: PathBuf,
    pub shards: BTreeSet<String>,
    pub index: Option<Index>,
    pub warnings: Vec<String>,
}

pub fn locate(path: &Path) -> Result<Located> {
    let folder = match folder::split(path)? {
        (folder, None) => folder,
        (folder, Some(file))
            if [SINGLE_FILE, INDEX, super::config::FILE].contains(&file.as_str()) =>
        {
            folder
        }
        (_, Some(file)) => return Err(explain(path, &[file])),
    };
    let files = folder::list(&folder)?;
    let has = |name: &str| files.iter().any(|file| file == name);
    let mut warnings = Vec::new();

    let index = if has(INDEX) { Some(INDEX) } else { only(&files, ".safetensors.index.json") };
    if let Some(index) = index {
        let index = read_index(&folder, index)?;
        let shards: BTreeSet<_> = index.places.values().cloned().collect();
        // mlx-vlm's conversions come with the index of the model that they were made from.
        let is_stale = (has(SINGLE_FILE) || series(&files).is_some())
            && !shards.iter().any(|shard| folder.join(shard).exists());
        if !is_stale {
            if has(SINGLE_FILE) && !shards.contains(SINGLE_FILE) {
                warnings.push(format!(
                    "{SINGLE_FILE} is not named by {}, and was not read; transformers would load it \
                     instead of the shards, so remove whichever is stale",
                    index.file
                ));
            }
            return Ok(Located { folder, shards, index: Some(index), warnings });
        }
        warnings.push(format!(
            "no shard named by {} exists, so the weights beside it were read",
            index.file
        ));
    }

    let shards = if has(SINGLE_FILE) {
        BTreeSet::from([SINGLE_FILE.to_owned()])
    } else if let Some(series) = series(&files) {
        series
    } else if let Some(file) =
        only(&files, ".safetensors").filter(|file| !is_adapter(file) && !file.contains("-of-"))
    {
        BTreeSet::from([file.to_owned()])
    } else {
        return Err(explain(path, &files));
    };
    Ok(Located { folder, shards, index: None, warnings })
}

fn only<'a>(files: &'a [String], ending: &str) -> Option<&'a str> {
    let mut matching = files.iter().filter(|file| file.ends_with(ending));
    matching.next().filter(|_| matching.next().is_none()).map(String::as_str)
}

fn is_adapter(file: &str) -> bool {
    file.contains("adapter")
}

/// The shards `model-00001-of-0000N` to `model-0000N-of-0000N`, if those and no others are there.
fn series(files: &[String]) -> Option<BTreeSet<String>> {
    let is_shard = |file: &&String| file.starts_with("model-") && file.ends_with(".safetensors");
    let found: BTreeSet<_> = files.iter().filter(is_shard).cloned().collect();
    let count = found.len();
    let whole =
        (1..=count).all(|n| found.contains(&format!("model-{n:05}-of-{count:05}.safetensors")));
    (count > 0 && whole).then_some(found)
}

/// Why these files are not a checkpoint that can be read.
fn explain(path: &Path, files: &[String]) -> crate::Error {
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
            Unsupported,
            "{path}: {file} is GGUF, and only safetensors checkpoints are read; fuse into the model that it was converted from, and convert the result"
        )
    } else if let Some(file) =
        find(&["model.bin", ".bin.index.json", ".pth", ".pt", ".ckpt", ".bin"])
    {
        error!(
            Unsupported,
            "{path}: {file} is a PyTorch checkpoint, and only safetensors ones are read; load it in transformers and call save_pretrained"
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

fn read_index(folder: &Path, file: &str) -> Result<Index> {
    let path = folder.join(file);
    let mut fields = json::read_object(&path, ErrorKind::InvalidCheckpoint)?;
    let path = path.display();
    let Some(Value::Object(map)) = fields.remove("weight_map") else {
        bail!(InvalidCheckpoint, "{path} has no weight_map; fetch it again");
    };
    ensure!(!map.is_empty(), InvalidCheckpoint, "{path} names no tensor; fetch it again");

    let mut places = BTreeMap::new();
    for (name, shard) in map {
        // The same name is used in the output, so it must not lead anywhere else.
        let parts: Vec<_> = Path::new(shard.as_str().unwrap_or(""))
            .components()
            .filter(|part| *part != Component::CurDir)
            .collect();
        let [Component::Normal(shard)] = parts[..] else {
            bail!(
                InvalidCheckpoint,
                "{path} puts {name} in {}, which is not a file of the checkpoint's own folder",
                json::show(&shard)
            );
        };
        places.insert(name, shard.to_string_lossy().into_owned());
    }
    let metadata = fields.get("metadata").and_then(Value::as_object).cloned().unwrap_or_default();
    Ok(Index { file: file.into(), metadata, places })
}
