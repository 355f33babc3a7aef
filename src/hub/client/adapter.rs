//! Which of a repository's files make up its adapter, judging by their names.

use std::collections::BTreeSet;
use std::path::Path;

use super::snapshot::Snapshot;
use crate::adapter::side::names::{Role, role};
use crate::catalog::config;
use crate::common::error::{Result, bail};
use crate::common::words::listed;
use crate::container::modules;
use crate::container::remote::at_top;
use crate::dialect::Dialect;
use crate::plan::side::unused;
use crate::update::module::CONFIG;

/// Whether a repository's names show an adapter.
pub fn is_in(snapshot: &Snapshot) -> bool {
    let is_model = [config::FILE, config::PIPELINE_FILE].iter().any(|file| snapshot.has(file));
    snapshot.has(CONFIG)
        || (!is_model && Dialect::ALL.iter().any(|it| snapshot.has(it.spec().weights_file)))
}

/// An adapter's config, its weights in one form, and every file that would be read beside a local one.
pub fn files(snapshot: &Snapshot) -> Result<Vec<String>> {
    let names = snapshot.names();
    let weights = weights(snapshot, at_top(&names))?;
    if snapshot.has(modules::LIST) {
        snapshot.download(&[modules::LIST])?;
    }
    let modules = modules::in_folder(&snapshot.folder);
    let (mut wanted, mut others) = (Vec::new(), BTreeSet::new());
    for name in names.iter().filter(|name| !weights.contains(name)) {
        let path = Path::new(name);
        match role(path) {
            _ if name == CONFIG || modules.iter().any(|module| module.has(path)) => {
                wanted.push(name.clone())
            }
            Role::Tokenizer
            | Role::Settings
            | Role::Arguments
            | Role::TrainedWeights
            | Role::UnknownWeights => {
                wanted.push(name.clone());
            }
            Role::Unknown => others.extend(name.split('/').next()),
            Role::Known => {}
        }
    }
    // The plan names those that the cache has from an earlier download.
    others.retain(|name| !snapshot.folder.join(name).exists());
    if !others.is_empty() {
        snapshot.warn(unused::warning(snapshot.id(), &listed(others)));
    }
    // The weights come last, since their presence marks a cached snapshot as usable.
    Ok([wanted, weights].concat())
}

fn weights(snapshot: &Snapshot, mut top: Vec<String>) -> Result<Vec<String>> {
    let (id, specs) = (snapshot.id(), Dialect::ALL.map(Dialect::spec));
    let usual = specs.iter().map(|spec| spec.weights_file).filter(|file| snapshot.has(file));
    let usual: Vec<_> = usual.map(String::from).collect();
    let mut older = specs.iter().filter_map(|spec| spec.older_file.as_ref());
    top.retain(|name| name.ends_with(".safetensors"));
    if !usual.is_empty() {
        Ok(usual)
    } else if (snapshot.has(config::FILE) || snapshot.has(config::PIPELINE_FILE))
        && !snapshot.has(CONFIG)
    {
        bail!(
            InvalidAdapter,
            "{id} is a model and not an adapter; are the model and the adapter the wrong way round?"
        );
    } else if let Some(file) = older.find(|it| it.refusal.is_none() && snapshot.has(it.name)) {
        Ok(vec![file.name.into()])
    } else if top.len() == 1 {
        Ok(top)
    } else {
        bail!(
            InvalidAdapter,
            "{id} has no adapter at its top; add a colon and the path of a safetensors file in it, or fetch it with `hf download`, and give the folder or file that you mean"
        );
    }
}
