//! What an argument names: a path, or a repository on the hub.

use std::ffi::OsStr;
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use lorafuse::{Error, ErrorKind, Result};

/// Marks a hub id that would otherwise be taken for a path.
const SCHEME: &str = "hf://";

#[derive(Clone, PartialEq)]
pub struct HubId {
    pub name: String,
    pub revision: Option<String>,
}

#[derive(Clone, PartialEq)]
pub enum Source {
    Path(PathBuf),
    Hub(HubId),
}

impl HubId {
    #[cfg(feature = "hub")]
    pub fn revision(&self) -> &str {
        self.revision.as_deref().unwrap_or("main")
    }

    /// Reads `[ORG/]NAME[@REVISION]`. The parts become folder names in the cache.
    fn parse(text: &str) -> Option<Self> {
        let (name, revision) =
            text.split_once('@').map_or((text, None), |(name, revision)| (name, Some(revision)));
        let is_part = |part: &str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "._-+".contains(c))
        };
        let is_valid = name.split('/').count() <= 2
            && name.split('/').chain(revision.unwrap_or("main").split('/')).all(is_part);
        is_valid.then(|| Self { name: name.into(), revision: revision.map(String::from) })
    }
}

fn exists(path: impl AsRef<Path>) -> bool {
    path.as_ref().symlink_metadata().is_ok()
}

impl Source {
    /// A path always wins. `a/b` is a hub id only if there is no `a` here in which `b` is mistyped.
    pub fn of(argument: &OsStr) -> Result<Self> {
        let text = argument.to_string_lossy();
        let missing = |remedy: String| {
            Err(Error::new(ErrorKind::NotFound, format_args!("{text} does not exist; {remedy}")))
        };
        if exists(argument) {
            return Ok(Self::Path(argument.into()));
        }
        if let Some(id) = text.strip_prefix(SCHEME).and_then(HubId::parse) {
            return Ok(Self::Hub(id));
        }
        match HubId::parse(&text) {
            Some(id) if id.name.split_once('/').is_some_and(|(org, _)| !exists(org)) => {
                Ok(Self::Hub(id))
            }
            Some(_) => missing(format!("check the path, or write {SCHEME}{text} for a hub id")),
            None if text.contains("://") => missing("write a hub id as ORG/NAME[@REVISION]".into()),
            None => missing("check the path".into()),
        }
    }

    /// The base that an adapter's config names. There, a bare `gpt2` is a hub id as well.
    pub fn declared(name: &str, revision: Option<&str>) -> Result<Self> {
        let id = revision.map_or(name.into(), |revision| format!("{name}@{revision}"));
        match HubId::parse(&id) {
            Some(id) if !exists(name) => Ok(Self::Hub(id)),
            _ if exists(name) => Ok(Self::Path(name.into())),
            _ => Err(Error::new(
                ErrorKind::NotFound,
                format_args!("the adapter declares the base {id}, which is not here; pass --model"),
            )),
        }
    }

    /// Reads `ADAPTER[:SCALE]`.
    pub fn scaled(argument: &OsStr) -> Result<(Self, f64)> {
        let bytes = argument.as_bytes();
        let Some(colon) = bytes.iter().rposition(|byte| *byte == b':') else {
            return Ok((Self::of(argument)?, 1.0));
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
            (false, _, Ok(scale)) if colon > 0 => Ok((Self::of(front.as_os_str())?, scale)),
            (false, true, Err(_)) if !back.contains('/') => refuse(
                ErrorKind::InvalidArgument,
                format!("the scale of {shown} is {back:?}, and must be a number such as 0.5"),
            ),
            _ => Ok((Self::of(argument)?, 1.0)),
        }
    }
}

impl fmt::Display for HubId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)?;
        self.revision.iter().try_for_each(|revision| write!(f, "@{revision}"))
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Path(path) => path.display().fmt(f),
            Self::Hub(id) => id.fmt(f),
        }
    }
}
