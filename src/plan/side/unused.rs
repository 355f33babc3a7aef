//! The files beside an adapter that we neither use nor know to be training state.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::adapter;
use crate::adapter::lookup::bare;
use crate::adapter::side::Beside;
use crate::catalog::Catalog;
use crate::common::error::{Result, bail, ensure};
use crate::common::words::listed;
use crate::dialect;
use crate::io::input::{Input, have_same_bytes};

/// Axolotl's file for the routers and experts that MixLoRA adds to a model.
const MIXLORA: &str = "mixlora_model.safetensors";
/// Axolotl's folder for the base with the earlier rounds of ReLoRA merged in.
const RELORA: &str = "relora";
/// LLaMA-Factory's copy of a PiSSA adapter, whose config it changes to say plain LoRA.
const PISSA_BACKUP: &str = "pissa_backup";

/// A warning that names them, or an error if one holds some of the base's tensors. The base itself
/// and copies of its files are left unmentioned.
pub fn account(beside: &Beside, base: Option<&Catalog>) -> Result<Option<String>> {
    let root = base.and_then(|base| base.folder.as_deref());
    let is_new = |relative: &&PathBuf| {
        let path = beside.folder.join(relative);
        !root.is_some_and(|root| {
            let own = root.join(relative);
            let is_same = |other: &Path| path.canonicalize().ok() == other.canonicalize().ok();
            is_same(root) || (own.exists() && is_same(&own)) || have_same_bytes(&path, &own)
        })
    };
    let weights: Vec<_> = beside.unknown_weights.iter().filter(is_new).collect();
    for path in weights.iter().map(|relative| beside.folder.join(relative)) {
        ensure!(
            !path.ends_with(MIXLORA),
            Unsupported,
            "{} holds MixLoRA's routers and experts, which choose an update for each token and cannot be fused; run the adapter unmerged with Axolotl",
            path.display()
        );
        if let Some(key) = base.and_then(|base| tensor_of_base(&path, base)) {
            bail!(
                Unsupported,
                "{} holds some of the model's tensors, such as {key}, and nothing says whether they were trained with the adapter; if so, rename the file to non_lora_trainables.bin, whatever its format, and otherwise move it out of that folder",
                path.display()
            );
        }
    }
    let others = beside.unknown.iter().filter(|relative| *relative != Path::new(RELORA));
    let unused = weights.into_iter().chain(others.filter(is_new));
    let unused = listed(unused.map(|relative| relative.display()));
    Ok((!unused.is_empty()).then(|| warning(beside.folder.display(), &unused)))
}

/// A warning if the folder shows that training rewrote the base, which the adapter's config does not.
pub fn rewritten_base(beside: &Beside, base: Option<&Catalog>) -> Option<String> {
    let (folder, merged) = (beside.folder.display(), beside.folder.join(RELORA));
    let root = base.and_then(|base| base.folder.as_deref()?.canonicalize().ok());
    if merged.is_dir() && merged.canonicalize().ok() != root {
        return Some(format!(
            "{folder} is from ReLoRA, so its factors hold only the last round of training; the earlier rounds are in the weights in {}, and the original base lacks them",
            merged.display()
        ));
    }
    beside.folder.canonicalize().ok()?.ends_with(PISSA_BACKUP).then(|| format!(
        "{folder} is LLaMA-Factory's backup of a PiSSA adapter, whose factors belong to a base that was rewritten before training; for the original base, give the folder pissa_converted beside it"
    ))
}

pub fn warning(adapter: impl std::fmt::Display, files: &str) -> String {
    format!(
        "{adapter} also holds {files}, which the result does not get; copy over whatever the model needs"
    )
}

/// The path of a tensor in this file that is named as one of the base's is. A file with factors is
/// another adapter, and no part of this one.
fn tensor_of_base(path: &Path, base: &Catalog) -> Option<String> {
    let (tensors, _) = adapter::read_tensors(&Arc::new(Input::at(path).ok()?)).ok()?;
    let known: HashSet<Vec<_>> = base.names().map(|key| bare(key).collect()).collect();
    let mut paths = dialect::read_trained(&tensors).ok()?.into_iter().map(|target| target.path());
    paths.find(|path| known.contains(&bare(path).collect::<Vec<_>>()))
}
