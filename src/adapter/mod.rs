//! Adapters on disk and in memory: finding their files, opening them, and blending them.

pub mod blend;
pub mod contents;
mod gguf;
pub mod info;
pub mod locate;
pub mod lookup;
pub mod norm;
pub mod side;
mod tied;
pub mod trained_weights;

use std::path::Path;
use std::sync::Arc;

use crate::common::error::{ErrorKind, Result, ensure};
use crate::container::damage;
use crate::dialect;
use crate::dialect::reading::settings::Settings;
use crate::io::input::Input;
use crate::io::json::Object;
use crate::io::{self, header, json, torch};
use crate::update::module::CONFIG;
use contents::Contents;
use side::Beside;

/// How adapters are read.
#[derive(Clone, Debug)]
pub struct ReadOptions {
    ignored_fields: Vec<String>,
    max_bytes: u64,
}

impl Default for ReadOptions {
    fn default() -> Self {
        Self { ignored_fields: Vec::new(), max_bytes: u64::MAX }
    }
}

impl ReadOptions {
    /// No field ignored, and no limit on size.
    pub fn new() -> Self {
        Self::default()
    }

    /// Reads the config as if it lacked this field. A field that is unknown and switched on is
    /// otherwise refused. A nested one is named with a dot: `lora_parameters.note`.
    #[must_use]
    pub fn ignore_config_field(mut self, name: impl Into<String>) -> Self {
        self.ignored_fields.push(name.into());
        self
    }

    /// Refuses weights of more than this many bytes. `u64::MAX` is no limit.
    #[must_use]
    pub fn max_bytes(mut self, limit: u64) -> Self {
        self.max_bytes = limit;
        self
    }

    fn without_ignored(&self, mut config: Object) -> Object {
        for name in &self.ignored_fields {
            let nested = name
                .split_once('.')
                .and_then(|(outer, inner)| Some((config.get_mut(outer)?.as_object_mut()?, inner)));
            match nested {
                Some((nested, inner)) => nested.shift_remove(inner),
                None => config.shift_remove(name),
            };
        }
        config
    }

    fn check_size(&self, name: &Path, len: u64) -> Result<()> {
        ensure!(
            len <= self.max_bytes,
            Limit,
            "{} has {len} bytes, past the limit of {}",
            name.display(),
            self.max_bytes
        );
        Ok(())
    }
}

/// One saved adapter within an `Adapter`, which may be a blend of several.
#[derive(Clone, Debug)]
pub struct Member {
    pub contents: Arc<Contents>,
    pub weight: f64,
}

/// Reads an adapter's folder, or its weights file together with the config beside it.
pub fn open(path: &Path, options: &ReadOptions) -> Result<Contents> {
    let (folder, weights) = locate::locate(path)?;
    damage::check_is_downloaded(&weights, ErrorKind::InvalidAdapter)?;
    let input = Input::held(&weights)?;
    options.check_size(&weights, input.len())?;
    let file = folder.join(CONFIG);
    // A link to nothing is an error, and not an adapter that has no config.
    // Converters put a GGUF file into the folder of the adapter that it was made from.
    let is_alone = io::gguf::is_meant(&input);
    let exists = !is_alone && file.symlink_metadata().is_ok();
    let config = || {
        damage::check_is_fetched(&file, ErrorKind::InvalidAdapter)?;
        json::read_object(&file, ErrorKind::InvalidAdapter)
    };
    let mut contents = read(input, &file, || exists.then(config).transpose(), options)?;
    // Without its config, the folder that a file lies in is not known to be the adapter's.
    if exists || (path == folder && !is_alone) {
        let beside = Beside::read(&folder, &weights)?;
        for file in beside.trained_weights.iter().map(|relative| folder.join(relative)) {
            damage::check(&file, ErrorKind::InvalidAdapter)?;
            let input = Input::held(&file)?;
            options.check_size(&file, input.len())?;
            let (tensors, _) = read_tensors(&Arc::new(input))?;
            trained_weights::add(&mut contents, tensors).map_err(|it| it.within(file.display()))?;
        }
        contents.beside = Some(beside);
    }
    tracing::debug!(?weights, targets = contents.targets.len(), "opened an adapter");
    let name = locate::name(&folder, &weights);
    Ok(Contents { path: Some(path.into()), folder: Some(folder), name, ..contents })
}

pub fn from_bytes(weights: &[u8], config: Option<&str>, options: &ReadOptions) -> Result<Contents> {
    let name = Path::new("the adapter");
    options.check_size(name, weights.len() as u64)?;
    let parse = |text| json::parse_object(text, ErrorKind::InvalidAdapter);
    let config = || config.map(parse).transpose().map_err(|error| error.within(CONFIG));
    read(Input::in_memory(name, weights.into()), Path::new(CONFIG), config, options)
}

/// The tensors of a file that torch or safetensors wrote.
pub fn read_tensors(input: &Arc<Input>) -> Result<(Vec<Arc<header::Stored>>, header::Metadata)> {
    match torch::read(input)? {
        Some(tensors) => Ok((tensors, header::Metadata::new())),
        None => header::read(input, ErrorKind::InvalidAdapter)
            .map(|header| (header.tensors, header.metadata)),
    }
}

/// Reads the tensors' names first, because they show which dialect the config is in.
fn read(
    input: Input,
    config_path: &Path,
    config: impl FnOnce() -> Result<Option<Object>>,
    options: &ReadOptions,
) -> Result<Contents> {
    let input = Arc::new(input);
    if io::gguf::is_meant(&input) {
        return gguf::read(&input);
    }
    let (tensors, mut metadata) = read_tensors(&input)?;
    dialect::diffusion::ignore_fields(&mut metadata, &options.ignored_fields);
    let settings = match config()? {
        Some(config) => dialect::parse_config(&tensors, options.without_ignored(config))
            .map_err(|error| error.within(config_path.display()))?,
        None => Settings::default(),
    };
    Contents::read(tensors, &metadata, settings).map_err(|error| {
        // Errors in reading values name the file already.
        if matches!(error.kind(), ErrorKind::Io) {
            error
        } else {
            error.within(input.path().display())
        }
    })
}
