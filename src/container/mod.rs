//! The containers of a model: the ways in which its weights, settings and side files lie on a disk.
//!
//! Each container is one folder here, which implements [`Container`] and [`Opened`] and is listed in
//! [`ALL`]. The other files hold what they share. Code elsewhere works with a [`Checkpoint`], and
//! never asks which container it is in.

pub mod clones;
pub mod damage;
mod diffusion;
pub mod files;
pub mod gguf;
pub mod modules;
pub mod output;
#[cfg(feature = "hub-client")]
pub mod remote;
mod safetensors;
pub mod shared;
pub mod tokenizer;
mod torch;
mod unknown;
pub mod writer;

use std::collections::{BTreeMap, BTreeSet};

use std::fmt::Debug;
use std::panic::RefUnwindSafe;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::catalog::{Catalog, Entry};
use crate::common::error::{Result, bail};
use crate::io::header::Stored;
use output::{Fused, Output, SideFiles};

/// The first that claims a model gets it.
const ALL: [&dyn Container; 6] = [
    &diffusion::pipeline::Folder,
    &diffusion::component::Folder,
    &diffusion::single::File,
    &safetensors::Folder,
    &torch::Folder,
    &gguf::Gguf,
];

/// How a container recognises its models.
trait Container {
    /// Reads the headers and settings of the model at `path`, or gives `None` if it is not one of
    /// this container's.
    fn open(&self, path: &Path) -> Result<Option<Checkpoint>>;

    /// Sorts the files of a repository, or gives `None` if its model is not one of this container's.
    #[cfg(feature = "hub-client")]
    fn select(&self, names: &[String], fetch: remote::Fetch) -> Result<Option<remote::Selection>>;
}

/// What a container remembers of an open model, so that it can write a result like it.
trait Opened: Debug + Send + Sync + RefUnwindSafe {
    /// The files that go into a result beside the weights, and those that must stay out of it.
    fn side_files(&self, checkpoint: &Checkpoint) -> Result<SideFiles>;

    /// Decides every file of a result, and the place of each tensor in them.
    fn lay_out(&self, checkpoint: &Checkpoint, fused: Fused) -> Result<Output>;
}

/// Sorts the files of the repository `id`, which are given by their relative paths.
#[cfg(feature = "hub-client")]
pub fn select(
    id: &dyn std::fmt::Display,
    names: &[String],
    fetch: remote::Fetch,
) -> Result<remote::Selection> {
    let claimed = ALL.iter().find_map(|container| container.select(names, fetch).transpose());
    claimed.unwrap_or_else(|| Err(unknown::in_repository(id, names)))
}

/// A model on disk, in any container.
///
/// Opening reads headers only. Shards may be absent, which is an error once a plan needs them.
#[derive(Debug)]
pub struct Checkpoint {
    path: PathBuf,
    catalog: Catalog,
    tensors: BTreeMap<Arc<str>, Arc<Stored>>,
    /// The sorted names of its weight files, including those that are absent.
    pub shards: Vec<String>,
    /// The weight files that are present.
    pub inputs: Vec<PathBuf>,
    pub warnings: Vec<String>,
    /// The model's name, if only its headers were fetched. Its files may have holes for values.
    pub headers_of: Option<String>,
    opened: Box<dyn Opened>,
}

impl Checkpoint {
    pub fn open(path: &Path) -> Result<Self> {
        let claimed = ALL.iter().find_map(|container| container.open(path).transpose());
        let checkpoint = claimed.unwrap_or_else(|| Err(unknown::at(path)?))?;
        let catalog = checkpoint.catalog.with_descriptions(|name| {
            let tensor = &checkpoint.tensors[name];
            let bytes = tensor.read_range(0..tensor.part().bytes() as usize).ok();
            // A file of which only the header was fetched has a hole there.
            bytes.filter(|bytes| bytes.iter().any(|byte| *byte != 0))
        });
        Ok(Self { catalog, ..checkpoint })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    /// The names of its weight files that are absent.
    pub fn missing_shards(&self) -> Vec<String> {
        let present: BTreeSet<_> =
            self.inputs.iter().filter_map(|it| self.shard_name(it)).collect();
        self.shards.iter().filter(|it| !present.contains(it.as_str())).cloned().collect()
    }

    /// A weight file's path within the model's folder, or its name if the model is given as a file.
    fn shard_name<'a>(&self, file: &'a Path) -> Option<&'a str> {
        let inner = file.strip_prefix(&self.path).ok().filter(|it| !it.as_os_str().is_empty());
        inner.map(Path::as_os_str).or(file.file_name())?.to_str()
    }

    /// Names a model whose folder does not, such as a temporary one that holds its headers.
    pub fn set_name(&mut self, name: &str) {
        Arc::make_mut(&mut self.catalog.provenance).name = Some(name.into());
    }

    pub fn tensor(&self, name: &str) -> Result<&Stored> {
        self.catalog.describe(name)?;
        if let Some(model) = &self.headers_of {
            bail!(
                InvalidArgument,
                "only the headers of {model} were fetched, and this needs its weights; open it with Need::weights"
            );
        }
        Ok(&self.tensors[name])
    }

    /// The name of the file that holds a tensor, present or not.
    pub fn shard_of(&self, name: &str) -> Option<&str> {
        let path = match self.catalog.entries.get(name)? {
            Entry::Known(..) | Entry::Ggml(..) => self.tensors[name].input.path(),
            Entry::Absent(path) => path,
        };
        self.shard_name(path)
    }

    /// The files that go into a result beside the weights, and those that must stay out of it.
    pub fn side_files(&self) -> Result<SideFiles> {
        self.opened.side_files(self)
    }

    /// Decides every file of a result. It is in this model's container, or in safetensors for PyTorch's.
    pub fn lay_out(&self, fused: Fused) -> Result<Output> {
        self.opened.lay_out(self, fused)
    }
}
