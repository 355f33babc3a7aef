//! Finds an adapter's weights in a folder as trainers leave it.

use std::path::{Path, PathBuf};

use super::settings;
use crate::error::{Result, bail, ensure};
use crate::format::folder;

pub const PEFT_WEIGHTS: &str = "adapter_model.safetensors";
pub const MLX_WEIGHTS: &str = "adapters.safetensors";
const PICKLED_WEIGHTS: &str = "adapter_model.bin";

/// The adapter's folder and its weights.
pub fn locate(path: &Path) -> Result<(PathBuf, PathBuf)> {
    let (folder, file) = folder::split(path)?;
    if file.is_some_and(|file| file != settings::FILE) {
        return Ok((folder, path.into()));
    }
    let files = folder::list(&folder)?;
    let has = |name: &str| files.iter().any(|file| file == name);
    let path = folder.display();
    ensure!(
        !(has(PEFT_WEIGHTS) && has(MLX_WEIGHTS)),
        InvalidAdapter,
        "{path} has both {PEFT_WEIGHTS} and {MLX_WEIGHTS}; give the file that you mean"
    );
    if let Some(file) =
        [PEFT_WEIGHTS, MLX_WEIGHTS, PICKLED_WEIGHTS].into_iter().find(|file| has(file))
    {
        return Ok((folder.clone(), folder.join(file)));
    }

    let select = |test: &dyn Fn(&str) -> bool| {
        files.iter().map(String::as_str).filter(|file| test(file)).collect::<Vec<_>>()
    };
    let mut inner = select(&|file| {
        file.starts_with("checkpoint-") || folder.join(file).join(settings::FILE).exists()
    });
    inner.sort_by_key(|name| name.len());
    let weights = select(&|file| file.ends_with(".safetensors"));
    if !inner.is_empty() {
        bail!(
            InvalidAdapter,
            "{path} holds no adapter itself; give one of its folders: {}",
            inner.join(", ")
        );
    } else if has(crate::checkpoint::config::FILE) && !has(settings::FILE) {
        bail!(
            InvalidAdapter,
            "{path} is a model and not an adapter; are the model and the adapter the wrong way round?"
        );
    } else if let [file] = weights[..] {
        Ok((folder.clone(), folder.join(file)))
    } else if !weights.is_empty() {
        bail!(
            InvalidAdapter,
            "{path} has no {PEFT_WEIGHTS} or {MLX_WEIGHTS}; give the file that you mean: {}",
            weights.join(", ")
        );
    } else if has("adapters.npz") {
        bail!(
            Unsupported,
            "{path} has adapters.npz, from an mlx-lm that recorded no scale; save its arrays with mx.save_safetensors, and give the scale"
        );
    } else {
        bail!(
            InvalidAdapter,
            "{path} has no {PEFT_WEIGHTS}, {MLX_WEIGHTS} or {PICKLED_WEIGHTS}; give the folder that training wrote"
        );
    }
}
