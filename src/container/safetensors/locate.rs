//! Decides which files of a folder are the model's weights.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};

use serde_json::Value;

use crate::catalog::config;
use crate::common::error::{ErrorKind, Result, bail, ensure};
use crate::container::files;
use crate::io::folder;
use crate::io::json::{self, Object};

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

impl Index {
    /// The index itself, and the shard of each tensor.
    pub fn files(&self) -> impl Iterator<Item = &String> {
        self.places.values().chain([&self.file])
    }
}

/// `None` if `path` is neither a folder with such weights, nor one of the usual files in one.
pub fn locate(path: &Path) -> Result<Option<Located>> {
    let folder = match folder::split(path)? {
        (folder, None) => folder,
        (folder, Some(file)) if [SINGLE_FILE, INDEX, config::FILE].contains(&file.as_str()) => {
            folder
        }
        (_, Some(_)) => return Ok(None),
    };
    let files = folder::list(&folder)?;
    let mut warnings = Vec::new();

    if let Some(index) = index_among(&files) {
        let index = read_index(&folder, index)?;
        let shards: BTreeSet<_> = index.places.values().cloned().collect();
        if !is_stale(&files, shards.iter().any(|shard| folder.join(shard).exists())) {
            if has(&files, SINGLE_FILE) && !shards.contains(SINGLE_FILE) {
                warnings.push(format!(
                    "{SINGLE_FILE} is not named by {}, and was not read; transformers would load it \
                     instead of the shards, so remove whichever is stale",
                    index.file
                ));
            }
            return Ok(Some(Located { folder, shards, index: Some(index), warnings }));
        }
        warnings.push(format!(
            "no shard named by {} exists, so the weights beside it were read",
            index.file
        ));
    }

    Ok(unindexed_shards(&files).map(|shards| Located { folder, shards, index: None, warnings }))
}

/// The index of the usual name, or else the only one.
pub fn index_among(files: &[String]) -> Option<&str> {
    if has(files, INDEX) { Some(INDEX) } else { only(files, ".safetensors.index.json") }
}

/// Whether the index is to be passed over. mlx-vlm's conversions come with the index of the model
/// that they were made from, and a download may take every JSON file but only the PyTorch weights.
pub fn is_stale(files: &[String], has_indexed_shard: bool) -> bool {
    !has_indexed_shard && (has(files, SINGLE_FILE) || series(files).is_some() || has_torch(files))
}

fn has_torch(files: &[String]) -> bool {
    (has(files, files::TORCH_FILE) || has(files, files::TORCH_INDEX))
        && files.iter().any(|file| files::is_torch_weights(file))
}

/// The weights among a folder's files, if no index says otherwise.
pub fn unindexed_shards(files: &[String]) -> Option<BTreeSet<String>> {
    if has(files, SINGLE_FILE) {
        return Some(BTreeSet::from([SINGLE_FILE.into()]));
    }
    let is_whole_model = |file: &&str| !files::is_adapter(file) && !file.contains("-of-");
    // Beside PyTorch weights, a file of another name is some extra, such as a value head.
    let is_no_extra = |file: &&str| is_usual_name(file) || !has_torch(files);
    let lone = || only(files, ".safetensors").filter(is_whole_model).filter(is_no_extra);
    series(files).or_else(|| Some(BTreeSet::from([lone()?.into()])))
}

/// Whether tools give this name to the weights or the index of any checkpoint.
pub fn is_usual_name(name: &str) -> bool {
    let numbers = name.strip_prefix("model-").and_then(|it| it.strip_suffix(".safetensors"));
    let numbers = numbers.and_then(|it| it.split_once("-of-"));
    [SINGLE_FILE, INDEX, "weights.safetensors", "consolidated.safetensors"].contains(&name)
        || numbers.is_some_and(|(at, count)| files::is_number(at) && files::is_number(count))
}

fn has(files: &[String], name: &str) -> bool {
    files.iter().any(|file| file == name)
}

fn only<'a>(files: &'a [String], ending: &str) -> Option<&'a str> {
    let mut matching = files.iter().filter(|file| file.ends_with(ending));
    matching.next().filter(|_| matching.next().is_none()).map(String::as_str)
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

pub fn read_index(folder: &Path, file: &str) -> Result<Index> {
    let path = folder.join(file);
    let mut fields = json::read_object(&path, ErrorKind::InvalidCheckpoint)?;
    let path = path.display();
    let Some(Value::Object(map)) = fields.remove("weight_map") else {
        bail!(InvalidCheckpoint, "{path} has no weight_map; fetch it again");
    };
    ensure!(!map.is_empty(), InvalidCheckpoint, "{path} names no tensor; fetch it again");

    let mut places = BTreeMap::new();
    for (name, shard) in map {
        // A shard keeps its name in the output, so the name must not lead out of the folder.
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
