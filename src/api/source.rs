//! What an argument names: a path, or a repository on the hub.

use std::ffi::OsStr;
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::common::error::{Error, ErrorKind, Result};
use crate::common::options;
use crate::hub::HubId;

/// Marks a hub id that would otherwise be taken for a path.
const SCHEME: &str = "hf://";

/// Where a model or an adapter is: at a path, or in a repository on the Hugging Face hub.
/// [`Inputs`](crate::Inputs) opens it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Source(pub(super) Place);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Place {
    Path(PathBuf),
    Hub(HubId),
}

fn exists(path: impl AsRef<Path>) -> bool {
    path.as_ref().symlink_metadata().is_ok()
}

impl Source {
    /// Reads a path that exists, or a hub id `ORG/NAME[@REVISION][:FILE]`. `FILE` is the path of a
    /// GGUF file in the repository, or its tag, such as `Q4_K_M`.
    ///
    /// A path always wins. `a/b` is a hub id only if there is no `a` here in which `b` is mistyped.
    /// `hf://` in front marks such an id, or one with no `ORG`.
    pub fn parse(argument: impl AsRef<OsStr>) -> Result<Self> {
        let argument = argument.as_ref();
        let text = argument.to_string_lossy();
        let missing = |remedy: String| {
            Err(Error::new(ErrorKind::NotFound, format_args!("{text} does not exist; {remedy}")))
        };
        if exists(argument) {
            return Ok(Self(Place::Path(argument.into())));
        }
        if let Some(id) = text.strip_prefix(SCHEME).and_then(HubId::parse) {
            return Ok(Self(Place::Hub(id)));
        }
        match HubId::parse(&text) {
            Some(id) if id.name.split_once('/').is_some_and(|(org, _)| !exists(org)) => {
                Ok(Self(Place::Hub(id)))
            }
            Some(_) => missing(format!("check the path, or write {SCHEME}{text} for a hub id")),
            None if text.contains("://") => missing("write a hub id as ORG/NAME[@REVISION]".into()),
            None => missing("check the path".into()),
        }
    }

    /// The base that an adapter's config names. There, a bare `gpt2` is a hub id as well.
    pub(super) fn declared(name: &str, revision: Option<&str>) -> Result<Self> {
        let id = revision.map_or(name.into(), |revision| format!("{name}@{revision}"));
        match HubId::parse(&id) {
            Some(id) if !exists(name) => Ok(Self(Place::Hub(id))),
            _ if exists(name) => Ok(Self(Place::Path(name.into()))),
            _ => Err(Error::new(
                ErrorKind::NotFound,
                format_args!(
                    "the adapter declares the base {id}, which is not here; pass {}",
                    options::model()
                ),
            )),
        }
    }

    /// Reads `ADAPTER[:SCALE]`, such as `org/style@v2:0.5`. The scale is 1 if none is given.
    pub fn parse_scaled(argument: impl AsRef<OsStr>) -> Result<(Self, f64)> {
        let argument = argument.as_ref();
        let bytes = argument.as_bytes();
        let Some(colon) = bytes.iter().rposition(|byte| *byte == b':') else {
            return Ok((Self::parse(argument)?, 1.0));
        };
        let front = Path::new(OsStr::from_bytes(&bytes[..colon]));
        let back = String::from_utf8_lossy(&bytes[colon + 1..]);
        let (whole, shown) = (argument.display(), front.display());
        let refuse = |kind, message: String| Err(Error::new(kind, message));
        match (exists(argument), exists(front), back.parse::<f64>()) {
            (true, true, Ok(scale)) => {
                let other =
                    if front.is_dir() { format!("/:{back}") } else { format!(":{scale:e}") };
                refuse(
                    ErrorKind::InvalidArgument,
                    format!(
                        "{whole} exists, and could also mean {shown} at the scale {back}; write {whole}:1 for the first, or {shown}{other} for the second"
                    ),
                )
            }
            (false, _, Ok(scale)) if !(scale as f32).is_finite() => refuse(
                ErrorKind::NotFinite,
                format!("the scale of {shown} is {back}, and must be a finite number"),
            ),
            (false, _, Ok(scale)) if colon > 0 => Ok((Self::parse(front)?, scale)),
            (false, true, Err(_)) if !back.contains('/') => refuse(
                ErrorKind::InvalidArgument,
                format!("the scale of {shown} is {back:?}, and must be a number such as 0.5"),
            ),
            _ => Ok((Self::parse(argument)?, 1.0)),
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Place::Path(path) => path.display().fmt(f),
            Place::Hub(id) => id.fmt(f),
        }
    }
}
