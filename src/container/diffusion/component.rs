//! The folder of one component, such as `unet`. It differs from a language model's in the names of
//! its weights, and in that it may hold several copies of them.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::copies::{self, Copy};
use crate::catalog::config;
use crate::codec;
use crate::common::error::Result;
use crate::common::message::printable;
use crate::common::words::listed;
use crate::container::output::{Fused, Output, SideFiles};
#[cfg(feature = "hub-client")]
use crate::container::remote::{self, Fetch, Selection};
use crate::container::safetensors::{self, Located};
use crate::container::{Checkpoint, Container, Opened, files, torch};
use crate::io::folder;
use crate::io::staging::Kind;

const KIND: Kind = Kind::folder("a component's folder", own_files, files::is_standard);

/// What only image models' files end with: safetensors' short form, and diffusers' archive of a pipeline.
const EXTENSIONS: [&str; 2] = [".sft", ".dduf"];

pub struct Folder;

impl Container for Folder {
    fn open(&self, path: &Path) -> Result<Option<Checkpoint>> {
        let (folder, file) = folder::split(path)?;
        if file.is_some_and(|file| file != config::FILE) {
            return Ok(None);
        }
        let Some(copy) = claimed(&folder::list(&folder)?) else { return Ok(None) };
        let checkpoint = read(&folder, &copy)?;
        Ok(Some(Checkpoint {
            catalog: codec::with_undeclared_fp8(checkpoint.catalog),
            ..checkpoint
        }))
    }

    #[cfg(feature = "hub-client")]
    fn select(&self, names: &[String], fetch: Fetch) -> Result<Option<Selection>> {
        let Some(copy) = claimed(&remote::at_top(names)) else { return Ok(None) };
        select(names, &[(String::new(), copy)], fetch).map(Some)
    }
}

fn claimed(files: &[String]) -> Option<Copy> {
    copies::among(files.iter().map(String::as_str)).into_iter().next().filter(Copy::is_of_diffusers)
}

fn own_files(folder: &Path) -> Option<Vec<PathBuf>> {
    let copy = claimed(&folder::list(folder).ok()?)?;
    let shards = read(folder, &copy).ok()?.shards;
    Some(shards.into_iter().chain([copy.file]).map(PathBuf::from).collect())
}

fn locate(folder: &Path, copy: &Copy) -> Result<Located> {
    let index =
        (!copy.is_whole).then(|| safetensors::read_index(folder, &copy.file)).transpose()?;
    let shards = match &index {
        Some(index) => index.places.values().cloned().collect(),
        None => BTreeSet::from([copy.file.clone()]),
    };
    Ok(Located { folder: folder.into(), shards, index, warnings: Vec::new() })
}

/// Opens one copy of the weights in a folder.
pub(super) fn read(folder: &Path, copy: &Copy) -> Result<Checkpoint> {
    let read_header = if copy.is_torch { torch::read_header } else { safetensors::read_header };
    let checkpoint = safetensors::read(locate(folder, copy)?, read_header)?;
    Ok(Checkpoint { opened: Box::new(Chosen(checkpoint.opened, copy.clone())), ..checkpoint })
}

/// The files of a repository for these copies, each of which is given with its folder.
#[cfg(feature = "hub-client")]
pub(super) fn select(
    names: &[String],
    chosen: &[(String, Copy)],
    fetch: Fetch,
) -> Result<Selection> {
    let (mut settings, mut shards) = (Vec::new(), Vec::new());
    for (folder, copy) in chosen {
        let within = |file: &str| Path::new(folder).join(file).to_string_lossy().into_owned();
        settings.push(within(config::FILE));
        if copy.is_whole {
            shards.push(within(&copy.file));
        } else {
            let fetched = fetch(&[&within(&copy.file)])?;
            shards.extend(
                locate(&fetched.path().join(folder), copy)?.shards.iter().map(|it| within(it)),
            );
            settings.push(within(&copy.file));
        }
    }
    let outline: remote::Outline = |name, len, first_bytes| match name.ends_with(".bin") {
        true => crate::io::torch::outline(name, len, first_bytes),
        false => safetensors::remote::outline(name, len, first_bytes),
    };
    let (mut side, _) = safetensors::remote::side_files(names);
    side.retain(|name| !is_weights(Path::new(name)));
    Ok(Selection { settings, shards, indexed: None, side, doubtful: Vec::new(), outline })
}

fn is_weights(relative: &Path) -> bool {
    let name = relative.file_name().unwrap_or_default().to_string_lossy();
    files::weights(relative) == Some(files::Weights::Surely)
        || Copy::of(&name).is_some()
        || EXTENSIONS.iter().any(|it| name.ends_with(it))
}

/// Keeps every other copy of the weights out of a result, since it would load without the update.
pub(super) fn leave_out_copies(side: &mut SideFiles) {
    let copies: Vec<_> = side.files.keys().filter(|it| is_weights(it)).cloned().collect();
    copies.iter().for_each(|relative| side.leave_out(relative));
    let mut all = side.left_out.iter().filter(|it| is_weights(it)).peekable();
    if all.peek().is_some() {
        side.warnings.push(printable(&format!(
            "these files were left out, as they may be unfused copies of the weights: {}; copy over any that holds another model, such as a VAE, and load the result with the variant that its files are named after",
            listed(all.map(|it| it.display()))
        )));
    }
}

#[derive(Debug)]
struct Chosen(Box<dyn Opened>, Copy);

impl Opened for Chosen {
    fn side_files(&self, checkpoint: &Checkpoint) -> Result<SideFiles> {
        let mut side = self.0.side_files(checkpoint)?;
        leave_out_copies(&mut side);
        Ok(side)
    }

    fn lay_out(&self, checkpoint: &Checkpoint, fused: Fused) -> Result<Output> {
        let (mut output, copy) =
            (Output { kind: KIND, ..self.0.lay_out(checkpoint, fused)? }, &self.1);
        if copy.is_torch {
            torch::rename(&mut output, [&copy.file, &copy.renamed(&copy.file)], |it| {
                copy.renamed(it)
            });
        }
        Ok(output)
    }
}
