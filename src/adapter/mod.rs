//! Adapters, read into plain data. Nothing here knows a base model or MLX.

mod blend;
pub(crate) mod contents;
mod ends;
mod factors;
mod info;
mod keys;
pub(crate) mod locate;
pub(crate) mod lookup;
pub(crate) mod matrix;
mod mlx_lm;
mod pattern;
mod peft;
mod per_module;
mod scale;
pub(crate) mod settings;
mod site;
pub(crate) mod sum;
pub(crate) mod tokenizer;
pub(crate) mod update;

use std::path::Path;
use std::sync::Arc;

pub use blend::BlendOptions;
pub use info::{AdapterInfo, Dialect, Method, ScaleSource, TargetInfo};

use crate::error::{ErrorKind, Problems, Result, ensure};
use crate::format::input::Input;
use crate::format::{header, json, torch};
use contents::Contents;
use settings::Settings;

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
    /// otherwise refused. A nested one is named with a dot: `lora_parameters.alpha`.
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

/// One saved adapter within an [`Adapter`], which may be a blend of several.
#[derive(Clone, Debug)]
pub(crate) struct Member {
    pub contents: Arc<Contents>,
    pub weight: f64,
}

/// An adapter as PEFT or mlx-lm saved it, or a blend of several. Cloning is cheap.
///
/// Opening checks names, shapes and the config. The file stays open, and values are read when they
/// are used; if it has been written to by then, that is an error.
#[derive(Clone)]
pub struct Adapter {
    pub(crate) members: Arc<[Member]>,
    info: Arc<AdapterInfo>,
}

impl Adapter {
    /// Opens an adapter's folder, or its weights file together with the config beside it.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_with(path, &ReadOptions::new())
    }

    /// [`open`](Self::open), with options.
    pub fn open_with(path: impl AsRef<Path>, options: &ReadOptions) -> Result<Self> {
        let (folder, weights) = locate::locate(path.as_ref())?;
        let config = folder.join(settings::FILE);
        // A link to nothing is an error, and not an adapter that has no config.
        let settings = if config.symlink_metadata().is_ok() {
            let fields = json::read_object(&config, ErrorKind::InvalidAdapter)?;
            Settings::parse(fields, &options.ignored_fields)
                .map_err(|error| error.within(config.display()))?
        } else {
            Settings::default()
        };
        let input = Input::held(&weights)?;
        options.check_size(&weights, input.len())?;
        let contents = read(input, settings)?;
        tracing::debug!(?weights, targets = contents.targets.len(), "opened an adapter");
        Ok(Self::of(Contents {
            path: Some(path.as_ref().into()),
            folder: Some(folder),
            ..contents
        }))
    }

    /// Reads the bytes of a weights file, and the text of `adapter_config.json` if there is one.
    /// The bytes are copied, after the size limit has been checked.
    pub fn from_bytes(weights: &[u8], config: Option<&str>, options: &ReadOptions) -> Result<Self> {
        let name = Path::new("the adapter");
        options.check_size(name, weights.len() as u64)?;
        let parse = |text| {
            Settings::parse(
                json::parse_object(text, ErrorKind::InvalidAdapter)?,
                &options.ignored_fields,
            )
        };
        let settings =
            config.map(parse).transpose().map_err(|error| error.within(settings::FILE))?;
        read(Input::in_memory(name, weights.into()), settings.unwrap_or_default()).map(Self::of)
    }

    /// What the adapter is.
    pub fn info(&self) -> &AdapterInfo {
        &self.info
    }

    /// Reads all values, and names every tensor that holds NaN or infinity. Fusing does the same
    /// for the values that it uses, so this is for checking an adapter ahead of time.
    pub fn check_values(&self) -> Result<()> {
        let mut problems = Problems::default();
        for member in self.members.iter() {
            member.contents.check_values(&mut problems);
        }
        problems.finish()
    }

    fn of(contents: Contents) -> Self {
        Self::of_members(vec![Member { contents: Arc::new(contents), weight: 1.0 }])
    }

    pub(crate) fn of_members(members: Vec<Member>) -> Self {
        Self { info: Arc::new(AdapterInfo::of(&members)), members: members.into() }
    }
}

impl std::fmt::Debug for Adapter {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let info = self.info();
        f.debug_struct("Adapter")
            .field("path", &info.path())
            .field("methods", &info.methods())
            .finish_non_exhaustive()
    }
}

fn read(input: Input, settings: Settings) -> Result<Contents> {
    let input = Arc::new(input);
    let (tensors, metadata) = match torch::read(&input)? {
        Some(tensors) => (tensors, header::Metadata::new()),
        None => header::read(&input, ErrorKind::InvalidAdapter)
            .map(|header| (header.tensors, header.metadata))?,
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
