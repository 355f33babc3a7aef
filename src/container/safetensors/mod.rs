//! A folder of safetensors weights, in one file or in shards with an index, as transformers and
//! mlx-lm save it.

mod locate;
#[cfg(feature = "hub-client")]
pub(super) mod remote;
mod shards;
pub(super) mod side;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use locate::{INDEX, Located, SINGLE_FILE, read_index};

use super::output::{Fused, Output, SideFiles};
#[cfg(feature = "hub-client")]
use super::remote::{Fetch, Selection};
use super::{Checkpoint, Container, Opened, damage, files};
use crate::catalog::config::Config;
use crate::catalog::{Catalog, Entries, Entry, Form};
use crate::common::error::{ErrorKind, Problems, Result, ensure, error, printable};
use crate::io::header::{self, Header, Stored};
use crate::io::input::Input;
use crate::io::staging::Kind;
use crate::record::{self, Provenance, Record};
use locate::Index;

pub struct Folder;

impl Container for Folder {
    fn open(&self, path: &Path) -> Result<Option<Checkpoint>> {
        locate::locate(path)?.map(|located| read(located, read_header)).transpose()
    }

    #[cfg(feature = "hub-client")]
    fn select(&self, names: &[String], fetch: Fetch) -> Result<Option<Selection>> {
        remote::select(names, fetch)
    }
}

#[derive(Debug)]
struct Shards {
    /// The header of each shard that is present, by its file's name.
    headers: BTreeMap<String, Header>,
    index: Option<Index>,
}

impl Opened for Shards {
    fn side_files(&self, checkpoint: &Checkpoint) -> Result<SideFiles> {
        let own = self.headers.keys().chain(self.index.iter().flat_map(Index::files));
        side::collect(checkpoint, own.map(Path::new).collect())
    }

    fn lay_out(&self, checkpoint: &Checkpoint, fused: Fused) -> Result<Output> {
        let kind = Kind::folder("a checkpoint folder", indexed_files, is_part);
        let is_dense = fused.weights.iter().all(|weight| !weight.storage.is_quantized());
        let mut output =
            shards::lay_out(checkpoint, kind, &self.headers, self.index.as_ref(), fused);
        // Only AutoGPTQ finds its `gptq_model-4bit-128g.safetensors`, and it loads no dense model.
        if let ([shard], None, 1) = (&mut output.shards[..], &self.index, self.headers.len())
            && is_dense
            && checkpoint.catalog().names().any(|name| name.ends_with(".qweight"))
        {
            shard.name = SINGLE_FILE.into();
        }
        Ok(output)
    }
}

/// A checkpoint's index and the shards that it names. Any lone safetensors file opens as a
/// checkpoint, so without an index the weights have to be known by their names.
fn indexed_files(folder: &Path) -> Option<Vec<PathBuf>> {
    let located = locate::locate(folder).ok()??;
    let names = located.index.iter().flat_map(Index::files).map(PathBuf::from).collect();
    read(located, read_header).is_ok().then_some(names)
}

fn is_part(relative: &Path) -> bool {
    files::is_standard(relative) || relative.to_str().is_some_and(locate::is_usual_name)
}

pub fn read_header(input: &Arc<Input>) -> Result<Header> {
    header::read(input, ErrorKind::InvalidCheckpoint)
}

/// Opens the shards that are present. One that is absent is an error only once a plan needs it.
pub fn read(
    Located { folder, shards: files, index, mut warnings }: Located,
    read_header: fn(&Arc<Input>) -> Result<Header>,
) -> Result<Checkpoint> {
    let names = files.iter().cloned().collect();
    let mut problems = Problems::default();
    let mut shards = BTreeMap::new();
    for file in files {
        let header = match Input::at(&folder.join(&file)) {
            Err(error) if error.kind() == ErrorKind::NotFound && index.is_some() => continue,
            input => input.and_then(|input| {
                damage::check_is_downloaded(input.path(), ErrorKind::InvalidCheckpoint)?;
                read_header(&Arc::new(input))
            }),
        };
        shards.extend(problems.keep(header).map(|header| (file, header)));
    }
    problems.finish()?;

    let tensors = gather(&shards, index.as_ref())?;
    let known = tensors
        .iter()
        .map(|(name, tensor)| (name.clone(), Entry::Known(tensor.dtype, tensor.shape.clone())));
    let mut absent = Vec::new();
    let mut problems = Problems::default();
    for (name, file) in index.iter().flat_map(|index| &index.places) {
        if !shards.contains_key(file) {
            absent.push((name.as_str().into(), Entry::Absent(folder.join(file))));
        } else if !tensors.contains_key(&**name) {
            let shard = folder.join(file);
            let error = error!(
                InvalidCheckpoint,
                "the index puts {name} in {}, which lacks it; fetch the model again",
                shard.display()
            );
            problems.push(error.about(name));
        }
    }
    problems.finish()?;
    let entries: Entries = known.chain(absent).collect();
    ensure!(!entries.is_empty(), InvalidCheckpoint, "{} holds no tensor", folder.display());

    let is_from_mlx = shards
        .values()
        .any(|shard| shard.metadata.get("format").is_some_and(|format| format == "mlx"));
    let copies = shards.values().filter_map(|shard| shard.metadata.get(record::KEY));
    let record = Record::read(copies.map(String::as_str)).unwrap_or_else(|warning| {
        warnings.push(format!("{}: {warning}", folder.display()));
        Record::default()
    });
    let catalog = Catalog {
        entries: entries.into(),
        config: Config::read(&folder),
        folder: Some(folder.as_path().into()),
        form: Some(if is_from_mlx { Form::Mlx } else { Form::Original }),
        is_whole: true,
        provenance: Arc::new(Provenance { name: record::name::of_folder(&folder), record }),
    };
    tracing::debug!(folder = ?folder, shards = shards.len(), tensors = tensors.len(), "opened a checkpoint");
    let warnings = warnings.iter().map(|warning| printable(warning)).collect();
    let inputs = shards.keys().map(|file| folder.join(file)).collect();
    let opened = Box::new(Shards { headers: shards, index });
    Ok(Checkpoint {
        path: folder,
        catalog,
        tensors,
        shards: names,
        inputs,
        warnings,
        headers_of: None,
        opened,
    })
}

/// Collects the tensors of all shards. Loaders read the whole of each shard, so a tensor counts
/// even if the index omits it. If two shards have the same tensor, the index decides between them.
fn gather(
    shards: &BTreeMap<String, Header>,
    index: Option<&Index>,
) -> Result<BTreeMap<Arc<str>, Arc<Stored>>> {
    let mut tensors = BTreeMap::<_, Arc<Stored>>::new();
    let mut problems = Problems::default();
    for (file, header) in shards {
        for tensor in &header.tensors {
            let name = &tensor.name;
            let is_stale = index
                .and_then(|index| index.places.get(&**name))
                .is_some_and(|place| place != file);
            if !is_stale && let Some(other) = tensors.insert(name.clone(), tensor.clone()) {
                let other = other.input.path().display();
                problems.push(
                    error!(
                        InvalidCheckpoint,
                        "{name} is in both {other} and {file}; remove the stale shard"
                    )
                    .about(name),
                );
            }
        }
    }
    problems.finish().map(|()| tensors)
}
