//! diffusers' pipeline: `model_index.json`, and a folder for each component. It is opened as one model
//! whose tensors are named `component.tensor`, and whose config is that index.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::Value;

use super::component;
use super::copies::{self, Copy};
use crate::catalog::Catalog;
use crate::catalog::config::{self, Config};
use crate::codec;
use crate::common::error::{ErrorKind, Problems, Result, ensure};
use crate::common::names;
use crate::container::output::{Fused, Output, SideFiles, Weight};
#[cfg(feature = "hub-client")]
use crate::container::remote::{Fetch, Selection};
use crate::container::{Checkpoint, Container, Opened, files, safetensors};
use crate::io::folder;
use crate::io::header::Stored;
use crate::io::json::{self, Object};
use crate::io::staging::Kind;
use crate::record::{self, Provenance};

const INDEX: &str = config::PIPELINE_FILE;
const QUANTIZATION: &str = "quantization_config";
const KIND: Kind = Kind::folder("a pipeline's folder", own_files, files::is_standard);

pub struct Folder;

impl Container for Folder {
    fn open(&self, path: &Path) -> Result<Option<Checkpoint>> {
        let (root, file) = folder::split(path)?;
        let is_pipeline = file.is_none_or(|file| file == INDEX) && root.join(INDEX).exists();
        is_pipeline.then(|| read(&root)).transpose()
    }

    #[cfg(feature = "hub-client")]
    fn select(&self, names: &[String], fetch: Fetch) -> Result<Option<Selection>> {
        if !names.iter().any(|name| name == INDEX) {
            return Ok(None);
        }
        let files_in = |folder: &str| {
            let own = names.iter().filter_map(|name| name.strip_prefix(folder)?.strip_prefix('/'));
            Ok(own.map(String::from).collect())
        };
        let chosen = choose(&read_index(fetch(&[INDEX])?.path())?, files_in)?;
        let mut selection = component::select(names, &chosen, fetch)?;
        selection.settings.push(INDEX.into());
        Ok(Some(selection))
    }
}

fn read_index(root: &Path) -> Result<Object> {
    json::read_object(&root.join(INDEX), ErrorKind::InvalidCheckpoint)
}

/// The components that have weights, each with the copy to fuse. A denoiser comes first.
fn choose(
    index: &Object,
    files_in: impl Fn(&str) -> Result<Vec<String>>,
) -> Result<Vec<(String, Copy)>> {
    let is_plain = |name: &str| !name.is_empty() && !name.contains(['.', '/']);
    let listed = index.iter().filter(|(name, value)| is_plain(name) && value[1].is_string());
    let (mut folders, mut all) = (Vec::new(), Vec::new());
    for (name, _) in listed {
        let files = files_in(name)?;
        let own = copies::among(files.iter().map(String::as_str));
        let is_weights =
            |file: &&String| files::weights(Path::new(file)) == Some(files::Weights::Surely);
        let other = files.iter().find(is_weights).filter(|_| own.is_empty());
        ensure!(
            other.is_none(),
            InvalidCheckpoint,
            "{name}/{} is not named as diffusers names a component's weights, or the index of its shards is missing; fetch the model again, or save it with save_pretrained",
            other.map_or("", String::as_str)
        );
        if !own.is_empty() {
            folders.push(name.clone());
            all.push(own);
        }
    }
    ensure!(
        !all.is_empty(),
        InvalidCheckpoint,
        "none of the components in {INDEX} has any weights; finish the download"
    );
    let mut chosen: Vec<_> = folders.into_iter().zip(copies::choose(&all)).collect();
    chosen.sort_by_key(|(name, _)| (!["unet", "transformer"].contains(&&**name), name.clone()));
    Ok(chosen)
}

fn chosen_in(root: &Path, index: &Object) -> Result<Vec<(String, Copy)>> {
    let files_in = |name: &str| {
        let folder = root.join(name);
        if folder.is_dir() { folder::list(&folder) } else { Ok(Vec::new()) }
    };
    choose(index, files_in).map_err(|error| error.within(root.display()))
}

/// The index, and each component's weights. Its other files are in any result that replaces it.
fn own_files(root: &Path) -> Option<Vec<PathBuf>> {
    let chosen = chosen_in(root, &read_index(root).ok()?).ok()?;
    let firsts = chosen.iter().map(|(name, copy)| Path::new(name).join(&copy.file));
    Some(
        read(root)
            .ok()?
            .shards
            .into_iter()
            .chain([INDEX.into()])
            .map(PathBuf::from)
            .chain(firsts)
            .collect(),
    )
}

fn read(root: &Path) -> Result<Checkpoint> {
    let (index, mut problems) = (read_index(root)?, Problems::default());
    let open = |(name, copy): (String, Copy)| {
        let checkpoint = problems.keep(component::read(&root.join(&name), &copy))?;
        Some(Part { name, checkpoint, first_file: copy.file })
    };
    let parts: Vec<_> = chosen_in(root, &index)?.into_iter().filter_map(open).collect();
    problems.finish()?;

    let (mut entries, mut tensors) = (Vec::new(), BTreeMap::new());
    let (mut shards, mut inputs, mut warnings) = (Vec::new(), Vec::new(), Vec::new());
    for Part { name, checkpoint, .. } in &parts {
        for (own, entry) in checkpoint.catalog.entries.iter() {
            let key: Arc<str> = names::join(name, own).into();
            let stored = checkpoint.tensors.get(own);
            let stored =
                stored.map(|it| Arc::new(Stored { name: key.clone(), ..Stored::clone(it) }));
            tensors.extend(stored.map(|stored| (key.clone(), stored)));
            entries.push((key, entry.clone()));
        }
        shards.extend(checkpoint.shards.iter().map(|shard| format!("{name}/{shard}")));
        inputs.extend(checkpoint.inputs.iter().cloned());
        warnings.extend(checkpoint.warnings.iter().cloned());
    }
    shards.sort();
    let first = &parts[0].checkpoint.catalog;
    let record = first.provenance.record.clone();
    let catalog = Catalog {
        entries: Arc::new(entries.into_iter().collect()),
        config: with_quantization(index, &parts)?,
        folder: Some(root.into()),
        provenance: Arc::new(Provenance { name: record::name::of_folder(root), record }),
        ..first.clone()
    };
    let (path, opened) = (root.into(), Box::new(Parts(parts)));
    let catalog = codec::with_undeclared_fp8(catalog);
    Ok(Checkpoint { path, catalog, tensors, shards, inputs, warnings, headers_of: None, opened })
}

/// The index, with the quantization that any of the components states.
fn with_quantization(mut index: Object, parts: &[Part]) -> Result<Config> {
    let mut stated: Option<(&str, &Value)> = None;
    for Part { name, checkpoint, .. } in parts {
        let Some(own) = checkpoint.catalog.config.all(QUANTIZATION).into_iter().next() else {
            continue;
        };
        let (first, other) = *stated.get_or_insert((name, own));
        // bitsandbytes' tensors describe themselves.
        ensure!(
            own == other || [own, other].iter().all(|it| it["quant_method"] == "bitsandbytes"),
            Unsupported,
            "{first} and {name} are quantized in different ways; give one component's folder as the model"
        );
    }
    index.extend(stated.map(|(_, settings)| (QUANTIZATION.into(), settings.clone())));
    Ok(Config::of(index))
}

#[derive(Debug)]
struct Part {
    name: String,
    checkpoint: Checkpoint,
    /// Its one file of weights, or their index.
    first_file: String,
}

#[derive(Debug)]
struct Parts(Vec<Part>);

impl Opened for Parts {
    fn side_files(&self, checkpoint: &Checkpoint) -> Result<SideFiles> {
        let firsts: Vec<_> =
            self.0.iter().map(|it| format!("{}/{}", it.name, it.first_file)).collect();
        let own = checkpoint.shards.iter().chain(&firsts).map(Path::new);
        let mut side = safetensors::side::collect(checkpoint, own.collect())?;
        component::leave_out_copies(&mut side);
        Ok(side)
    }

    fn lay_out(&self, checkpoint: &Checkpoint, mut fused: Fused) -> Result<Output> {
        let side = std::mem::take(&mut fused.side);
        side.refuse_adapters_files("a pipeline")?;
        let is_dequantized = fused.config.is_some_and(|it| it.all(QUANTIZATION).is_empty())
            && !checkpoint.catalog.config.all(QUANTIZATION).is_empty();
        let mut output = Output { kind: KIND, shards: Vec::new(), places: HashMap::new(), side };
        for (at, part) in self.0.iter().enumerate() {
            let within =
                |key: &'_ str| key.strip_prefix(&part.name)?.strip_prefix('.').map(str::len);
            let weights = fused.weights.iter().filter_map(|it| {
                Some(Weight { name: &it.name[it.name.len() - within(it.name)?..], ..*it })
            });
            let weights: Vec<_> = weights.collect();
            let changed = fused.changed.iter().filter_map(|it| Some(&it[it.len() - within(it)?..]));
            let changed: BTreeSet<_> = changed.collect();
            if weights.is_empty() {
                continue;
            }
            let config = part.new_config(&weights, is_dequantized);
            let own = part.checkpoint.lay_out(Fused {
                weights,
                changed,
                config: config.as_ref(),
                // A reader looks for the record in the first component.
                record: fused.record.filter(|_| at == 0),
                side: SideFiles::default(),
                ..fused
            })?;
            let (folder, first) = (Path::new(&part.name), output.shards.len());
            for (name, (shard, offset)) in own.places {
                output.places.insert(names::join(&part.name, &name), (first + shard, offset));
            }
            for mut shard in own.shards {
                shard.name = format!("{}/{}", part.name, shard.name);
                output.shards.push(shard);
            }
            output
                .side
                .files
                .extend(own.side.files.into_iter().map(|(it, text)| (folder.join(it), text)));
        }
        Ok(output)
    }
}

impl Part {
    /// Its config, if a new type or the end of quantization changes that.
    fn new_config(&self, weights: &[Weight], is_dequantized: bool) -> Option<Config> {
        let catalog = &self.checkpoint.catalog;
        let old = catalog.config.fields().ok()??;
        let (mut fields, mut changes) = (old.clone(), Vec::new());
        let is_retyped = |it: &&Weight| {
            catalog.dtype(it.name).is_some_and(|old| old.is_real() && old != it.storage.real())
        };
        let dtype = weights.iter().filter(|it| !it.storage.is_quantized()).find(is_retyped);
        config::for_each_level(&mut fields, "", &mut |level, fields| {
            if is_dequantized {
                codec::config::remove(level, fields, &mut changes);
            }
            if let Some(weight) = dtype {
                codec::config::set_dtype(weight.storage.real(), level, fields, &mut changes);
            }
        });
        (fields != *old).then(|| Config::of(fields))
    }
}
