//! A folder of PyTorch weights, in `pytorch_model.bin` or in shards with an index, as transformers
//! saved them before safetensors. It differs from a safetensors folder only in the format and the
//! names of its shards, so it is opened as one, and its result is one.

mod tied;

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use serde_json::Value;

use super::files::{TORCH_FILE, TORCH_INDEX};
use super::output::{Fused, Output, SideFiles};
#[cfg(feature = "hub-client")]
use super::remote::{self, Fetch, Selection};
use super::safetensors::{self, INDEX, Located, SINGLE_FILE};
use super::{Checkpoint, Container, Opened, damage};
use crate::catalog::config;
use crate::common::error::{ErrorKind, Result, bail};
use crate::io::header::{Header, Metadata};
use crate::io::input::Input;
use crate::io::{folder, torch};

pub struct Folder;

impl Container for Folder {
    fn open(&self, path: &Path) -> Result<Option<Checkpoint>> {
        let (folder, file) = folder::split(path)?;
        let files = match file.filter(|file| file != config::FILE) {
            Some(file) => vec![file],
            None => folder::list(&folder)?,
        };
        let (shards, index) = match loaded_among(&files) {
            None => return Ok(None),
            Some(TORCH_FILE) => (BTreeSet::from([TORCH_FILE.into()]), None),
            Some(index) => {
                let index = safetensors::read_index(&folder, index)?;
                (index.places.values().cloned().collect(), Some(index))
            }
        };
        let located = Located { folder, shards, index, warnings: Vec::new() };
        let mut checkpoint = safetensors::read(located, read_header)?;
        tied::drop_second_names(&mut checkpoint);
        Ok(Some(Checkpoint { opened: Box::new(Renamed(checkpoint.opened)), ..checkpoint }))
    }

    #[cfg(feature = "hub-client")]
    fn select(&self, names: &[String], fetch: Fetch) -> Result<Option<Selection>> {
        let top = remote::at_top(names);
        let Some(loaded) = loaded_among(&top) else { return Ok(None) };
        let index = Some(loaded).filter(|file| *file == TORCH_INDEX);
        let config = Some(config::FILE).filter(|file| top.iter().any(|name| name == file));
        let settings: Vec<_> = index.into_iter().chain(config).collect();

        // The index is read apart from any cached shards, which have not been checked yet.
        let indexed = index.map(|_| Checkpoint::open(fetch(&settings)?.path())).transpose()?;
        let shards = indexed.as_ref().map_or_else(|| vec![loaded.into()], |it| it.shards.clone());
        let settings = settings.into_iter().map(String::from).collect();
        let (side, mut doubtful) = safetensors::remote::side_files(names);
        doubtful.retain(|name| !shards.contains(name));
        Ok(Some(Selection { settings, shards, indexed, side, doubtful, outline: torch::outline }))
    }
}

/// The file that transformers would start from.
fn loaded_among(files: &[String]) -> Option<&'static str> {
    [TORCH_FILE, TORCH_INDEX].into_iter().find(|name| files.iter().any(|file| file == name))
}

/// Describes a shard as the safetensors file that is to take its place.
pub fn read_header(input: &Arc<Input>) -> Result<Header> {
    let Some(mut tensors) = torch::read_shard(input)? else {
        damage::check_is_fetched(input.path(), ErrorKind::InvalidCheckpoint)?;
        let path = input.path().display();
        bail!(
            InvalidCheckpoint,
            "{path} is not a file that torch.save writes; fetch or save it again"
        );
    };
    // Wide types first, so that each tensor is aligned.
    tensors.sort_by_key(|tensor| Reverse(tensor.dtype.bits()));
    Ok(Header {
        metadata: Metadata::from([("format".into(), "pt".into())]),
        tensors,
        data_start: 0,
    })
}

/// Lays a result out as a safetensors folder, and gives its files the names that those have.
#[derive(Debug)]
struct Renamed(Box<dyn Opened>);

impl Opened for Renamed {
    fn side_files(&self, checkpoint: &Checkpoint) -> Result<SideFiles> {
        self.0.side_files(checkpoint)
    }

    fn lay_out(&self, checkpoint: &Checkpoint, fused: Fused) -> Result<Output> {
        let mut output = self.0.lay_out(checkpoint, fused)?;
        // Absent shards count, so that the stages of one model agree on every name.
        let (all, is_sharded) =
            (&checkpoint.shards, output.side.files.contains_key(Path::new(TORCH_INDEX)));
        let renamed = |old: &str| {
            let (number, count) = (all.partition_point(|it| **it < *old) + 1, all.len());
            let shard = format!("model-{number:05}-of-{count:05}.safetensors");
            if is_sharded { shard } else { SINGLE_FILE.into() }
        };
        rename(&mut output, [TORCH_INDEX, INDEX], renamed);
        Ok(output)
    }
}

/// Gives the shards of a result new names, and likewise its index, if it has one.
pub fn rename(output: &mut Output, [old, new]: [&str; 2], renamed: impl Fn(&str) -> String) {
    output.shards.iter_mut().for_each(|shard| shard.name = renamed(&shard.name));
    if let Some(mut index) = output.side.object(old.as_ref()) {
        let places = index.get_mut("weight_map").and_then(Value::as_object_mut);
        for shard in places.into_iter().flat_map(|places| places.values_mut()) {
            *shard = renamed(shard.as_str().unwrap_or_default()).into();
        }
        output.side.files.remove(Path::new(old));
        output.side.rewrite(new.as_ref(), &index);
    }
}
