//! Where a folder is to go, and whether it may go there.

use std::path::{Path, PathBuf};

use super::disk::{self, identity};
use super::rule::Rule;
use crate::common::error::{IoContext, Result, bail, ensure, error};
use crate::common::options;

/// Where a folder is to go, with every link resolved.
pub struct Destination {
    path: PathBuf,
    /// The nearest folder above it that exists. Work is done there, and so on the same file system.
    anchor: PathBuf,
    pub(super) rule: Rule,
}

impl Destination {
    pub fn new(given: &Path, rule: Rule) -> Result<Self> {
        check_name(given, &rule)?;
        let absolute = std::path::absolute(given).or_cannot("write", given)?;
        let existing =
            absolute.ancestors().find(|path| path.symlink_metadata().is_ok()).unwrap_or(&absolute);
        let rest = absolute.strip_prefix(existing).unwrap_or(Path::new(""));
        ensure!(
            !rest.iter().any(|part| part == ".."),
            Destination,
            "{} leads through a folder that does not exist",
            given.display()
        );
        let existing = existing.canonicalize().or_cannot("resolve", existing)?;
        let path: PathBuf = existing.iter().chain(rest).collect();
        let anchor = if path == existing { existing.parent() } else { Some(existing.as_path()) };
        let anchor = anchor.filter(|anchor| anchor.is_dir());
        let anchor = anchor
            .ok_or_else(|| error!(Destination, "{} is not inside a folder", given.display()))?
            .into();
        Ok(Self { path, anchor, rule })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn anchor(&self) -> &Path {
        &self.anchor
    }

    /// Refuses a destination whose replacement would take this input with it.
    pub fn check_spares(&self, input: &Path) -> Result<()> {
        // By identity and not by path, as one folder can be mounted in two places.
        let own = identity(&self.path);
        // The input itself may be a link that lies in the destination, or lead into it.
        let link = input
            .parent()
            .zip(input.file_name())
            .and_then(|(parent, name)| Some(parent.canonicalize().ok()?.join(name)));
        ensure!(
            !input
                .canonicalize()
                .ok()
                .into_iter()
                .chain(link)
                .any(|real| own.is_some() && real.ancestors().any(|path| identity(path) == own)),
            Destination,
            "the output {} is or holds the input {}; choose another output",
            self.path.display(),
            input.display()
        );
        Ok(())
    }

    /// Whether something is there now, which must be something that may be replaced.
    pub fn check_is_free(&self) -> Result<bool> {
        let Ok(existing) = self.path.symlink_metadata() else { return Ok(false) };
        let path = self.path.display();
        let (kind, is_file) = (self.rule.kind, self.rule.lone_file().is_some());
        ensure!(
            is_file || existing.is_dir(),
            Destination,
            "{path} exists and is a file, so it is never replaced; choose another output"
        );
        ensure!(
            !is_file || (existing.is_file() && (kind.open)(&self.path).is_some()),
            Destination,
            "{path} exists and is not one file that opens as {}, so it is never replaced; choose another output",
            kind.name
        );
        ensure!(
            !disk::is_mount(&self.path),
            Destination,
            "{path} is a mount point, which cannot be replaced; choose a folder inside it"
        );
        if !is_file {
            self.rule.check_contents(&self.path)?;
        }
        disk::check_is_writable(&self.anchor).or_cannot("write in", &self.anchor)?;
        disk::check_is_writable(&self.path).or_cannot("replace", &self.path)?;
        // This comes last, so that the flag is advised only where it would work.
        ensure!(
            self.rule.overwrite,
            Destination,
            "{path} exists; pass {} to replace it, or choose another output",
            options::overwrite()
        );
        Ok(true)
    }
}

/// Refuses a name that promises another format, in which no tool would then be able to open it.
fn check_name(given: &Path, rule: &Rule) -> Result<()> {
    let ending = given.extension().unwrap_or_default().to_string_lossy();
    let other_route = match &*ending.to_ascii_lowercase() {
        own if Some(own) == rule.kind.extension => return Ok(()),
        // A folder of safetensors files loads under any name.
        "safetensors" if rule.kind.extension.is_some() => "",
        "gguf" => ", or get a GGUF file by giving the base as one",
        _ => return Ok(()),
    };
    let bare = given.with_extension(rule.kind.extension.unwrap_or_default());
    let example =
        if bare.exists() { String::new() } else { format!(", such as {}", bare.display()) };
    bail!(
        Destination,
        "the output {} is named like a .{ending} file, but the result is {}; give it a name without .{ending}{example}{other_route}",
        given.display(),
        rule.kind.name
    );
}
