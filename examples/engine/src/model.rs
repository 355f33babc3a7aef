//! A model as the engine holds it. It knows nothing of lorafuse.

use std::collections::BTreeMap;
use std::fs;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result};
use cxx::UniquePtr;

use crate::mlx::{self, Array};

pub type Arrays = BTreeMap<String, UniquePtr<Array>>;

pub struct Model {
    pub arrays: Arrays,
    pub config: String,
    /// The layers that it has, if it is one stage of a pipeline. It has all other tensors too.
    pub layers: Option<Range<usize>>,
}

impl Model {
    /// Opens a folder. No values are read until they are needed.
    pub fn open(folder: &Path, layers: Option<Range<usize>>) -> Result<Self> {
        let config = folder.join("config.json");
        let config = fs::read_to_string(&config).with_context(|| config.display().to_string())?;
        let mut arrays = Arrays::new();
        for entry in fs::read_dir(folder)? {
            let file = entry?.path();
            if file.extension().is_some_and(|extension| extension == "safetensors") {
                arrays.extend(read(&file)?);
            }
        }
        if let Some(layers) = &layers {
            arrays.retain(|name, _| layer_of(name).is_none_or(|layer| layers.contains(&layer)));
        }
        Ok(Self { arrays, config, layers })
    }
}

pub fn read(file: &Path) -> Result<Arrays> {
    let arrays = mlx::load(file.to_str().context("MLX needs a path in UTF-8")?)?;
    Ok(arrays.into_iter().map(|named| (named.name, named.array)).collect())
}

fn layer_of(name: &str) -> Option<usize> {
    name.split_once("layers.")?.1.split('.').next()?.parse().ok()
}
