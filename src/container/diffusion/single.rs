//! A model that is one safetensors file and has no config, as ComfyUI and most image tools load it.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use super::copies::Copy;
use crate::catalog::Catalog;
use crate::catalog::config::{self, Config};
use crate::codec;
use crate::common::error::{Result, ensure};
use crate::container::output::{Fused, Output, SideFiles};
#[cfg(feature = "hub-client")]
use crate::container::remote::{Fetch, Selection};
use crate::container::safetensors::{self, Located, SINGLE_FILE};
use crate::container::{Checkpoint, Container, Opened, files};
use crate::dialect::{self, Dialect};
use crate::family::diffusion;
use crate::io::folder;
use crate::io::staging::Kind;
use crate::record::{self, Provenance};
use crate::update::module;

const EXTENSION: &str = "safetensors";
const KIND: Kind = Kind::file("a model in one safetensors file", EXTENSION, |path| {
    File.open(path).ok().flatten().map(|_| Vec::new())
});

pub struct File;

impl Container for File {
    fn open(&self, path: &Path) -> Result<Option<Checkpoint>> {
        let (folder, Some(name)) = folder::split(path)? else { return Ok(None) };
        let has_config = folder.join(config::FILE).exists();
        if (has_config && name == SINGLE_FILE) || is_shard(&name) || is_adapters(&folder, &name) {
            return Ok(None);
        }
        // Beside a config, a file is usually a part of a folder's model, and needs that config.
        let is_in_pipeline = || folder.join("..").join(config::PIPELINE_FILE).exists();
        let is_component = |copy: Copy| copy.is_of_diffusers() || is_in_pipeline();
        let is_alone =
            name != SINGLE_FILE && (!has_config || Copy::of(&name).is_some_and(is_component));
        let is_meant = is_alone && path.extension().is_some_and(|it| it == EXTENSION);
        let located =
            Located { folder, shards: BTreeSet::from([name]), index: None, warnings: Vec::new() };
        let checkpoint = match safetensors::read(located, safetensors::read_header) {
            Err(_) if !is_meant => return Ok(None),
            checkpoint => checkpoint?,
        };
        let tensors: Vec<_> = checkpoint.tensors.values().cloned().collect();
        ensure!(
            !dialect::is_adapter(&tensors),
            InvalidCheckpoint,
            "{} is an adapter and not a model; are the model and the adapter the wrong way round?",
            path.display()
        );
        let name = path.file_stem().and_then(|stem| record::name::of_text(stem.to_str()?));
        let provenance =
            Arc::new(Provenance { name, record: checkpoint.catalog.provenance.record.clone() });
        let catalog =
            Catalog { config: Config::Missing, folder: None, provenance, ..checkpoint.catalog };
        let opened = Box::new(Alone(checkpoint.opened));
        let is_claimed = is_alone || diffusion::is_model(&catalog);
        let catalog = codec::with_undeclared_fp8(catalog);
        Ok(is_claimed.then(|| Checkpoint { path: path.into(), catalog, opened, ..checkpoint }))
    }

    #[cfg(feature = "hub-client")]
    fn select(&self, _: &[String], _: Fetch) -> Result<Option<Selection>> {
        // An id has to name the file.
        Ok(None)
    }
}

/// Whether a name has a number and a count, as `model-00001-of-00003.safetensors` does.
fn is_shard(name: &str) -> bool {
    let parts: Vec<_> = name.split(['-', '.']).collect();
    parts.windows(3).any(|it| it[1] == "of" && files::is_number(it[0]) && files::is_number(it[2]))
}

/// Whether a file is an adapter's by its name. Not every adapter has factors to show that.
fn is_adapters(folder: &Path, name: &str) -> bool {
    Dialect::ALL.iter().any(|dialect| dialect.spec().has_file(name))
        || (files::is_adapter(name) && folder.join(module::CONFIG).exists())
}

#[derive(Debug)]
struct Alone(Box<dyn Opened>);

impl Opened for Alone {
    fn side_files(&self, _: &Checkpoint) -> Result<SideFiles> {
        Ok(SideFiles::default())
    }

    fn lay_out(&self, checkpoint: &Checkpoint, fused: Fused) -> Result<Output> {
        fused.side.refuse_adapters_files("a single file")?;
        let name = fused.destination.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let mut output = self.0.lay_out(checkpoint, Fused { config: None, ..fused })?;
        output.shards.iter_mut().for_each(|shard| shard.name.clone_from(&name));
        output.side.files.clear();
        Ok(Output { kind: KIND, ..output })
    }
}
