//! Fetches repositories into the cache that the Python tools use, and uploads results.
//!
//! Only `settings` reads the environment, and nothing here writes to the terminal.

mod adapter;
mod cache;
mod fault;
mod http;
mod listing;
mod outline;
mod retry;
mod settings;
mod snapshot;
mod task;
mod upload;
mod xet;

use std::path::{Path, PathBuf};

use tempfile::TempDir;

use super::event::Observer;
use super::id::HubId;
use super::need::Need;
use crate::common::error::{Error, ErrorKind, Result};
use crate::common::words::listed;
use crate::container::remote::{self, Selection};
use crate::container::tokenizer::{ENCODING, Tokenizer};
use crate::container::{self, files};

use cache::Cache;
use fault::Fault;
use http::Remote;
use outline::outline;
use retry::Retries;
use settings::Settings;
use snapshot::{Origin, Repository, Snapshot};
pub use upload::Writable;

#[derive(Default)]
pub struct Hub {
    pub warnings: Vec<String>,
    /// Models that are headers only. They last as long as this does.
    outlines: Vec<TempDir>,
}

impl Hub {
    /// A folder that has what is needed of a repository, or the one file that its id names.
    pub fn fetch(&mut self, id: &HubId, need: Need, observer: &Observer) -> Result<PathBuf> {
        let settings = &Settings::from_environment();
        let cache = Cache::new(&settings.cache, &id.name);
        let repository = Repository { id, settings, observer, cache };
        let Some(variable) = settings.offline else { return self.online(&repository, need) };
        self.cached(&repository, need, &format!("{variable} is set")).unwrap_or_else(|| {
            let message = format!(
                "{id} is neither a path here nor in the hub's cache, and {variable} is set; check the path, or unset it"
            );
            Err(Error::new(ErrorKind::NotFound, message))
        })
    }

    /// Takes every file from the commit that the revision names now. If the hub will not say which
    /// that is, a cached copy stands in at once, and only without one is the hub asked again.
    fn online(&mut self, repository: &Repository, need: Need) -> Result<PathBuf> {
        let id = repository.id;
        let remote = Remote::new(repository.settings, &id.name)?;
        let mut retries = Retries::new(&id.name, repository.observer);
        loop {
            let commit = remote.commit(id.revision());
            let fault = match commit.and_then(|commit| Ok((remote.listing(&commit)?, commit))) {
                Ok((files, commit)) => {
                    repository.cache.save_listing(&commit, &files);
                    let snapshot = Snapshot::new(repository, Origin::Hub(&remote), commit, files);
                    return self.needed(snapshot, need);
                }
                Err(fault) if fault.is_unknown_revision() => return Err(fault.of_listing(id)),
                Err(fault) => fault,
            };
            let cached = self.cached(repository, need, &fault.to_string());
            if let Some(Ok(folder)) = cached {
                self.warnings.push(format!("{fault}, so {id} is the cached copy"));
                return Ok(folder);
            }
            match retries.wait(fault) {
                Ok(()) => {}
                Err(fault @ Fault::Cancelled) => return Err(fault.of_listing(id)),
                Err(fault) => return cached.unwrap_or_else(|| Err(fault.of_listing(id))),
            }
        }
    }

    /// Serves the need from the cache alone, for this reason. `None` if no weights are cached.
    fn cached(
        &mut self,
        repository: &Repository,
        need: Need,
        reason: &str,
    ) -> Option<Result<PathBuf>> {
        let Repository { id, cache, .. } = repository;
        let commit = cache.commit(id.revision())?;
        let folder = cache.snapshot(&commit);
        let is_usable = match id.file {
            Some(_) => folder.exists() && cache.listing(&commit).is_some(),
            None => remote::has_weights(&folder),
        };
        if !is_usable {
            return None;
        }
        Some(match cache.listing(&commit) {
            Some(files) => {
                let origin = Origin::Unavailable(reason);
                self.needed(Snapshot::new(repository, origin, commit, files), need)
            }
            None => Ok(self.unlisted(id, need, folder)),
        })
    }

    /// A cached copy with no list of files to check it by, as older Python clients leave it.
    fn unlisted(&mut self, id: &HubId, need: Need, folder: PathBuf) -> PathBuf {
        let has_tokenizer = Tokenizer::in_folder(&folder).has(&ENCODING);
        let doubt = match need {
            Need::Headers | Need::SideFiles | Need::Either => return folder,
            _ if has_tokenizer => "has no list of files, and may be incomplete; to check it",
            _ => "has no tokenizer; if its repository has one",
        };
        let warning = format!("the cached copy of {id} {doubt}, run once with the hub in reach");
        self.warnings.push(warning);
        folder
    }

    fn needed(&mut self, snapshot: Snapshot, need: Need) -> Result<PathBuf> {
        if let Some(choice) = &snapshot.id().file {
            let files = container::gguf::remote::choose(snapshot.id(), choice, &snapshot.names())?;
            let file = snapshot.complete(&files)?.join(&files[0]);
            self.warnings.extend(snapshot.warnings.into_inner());
            return Ok(file);
        }
        let folder = match need {
            Need::Either if !adapter::is_in(&snapshot) => self.model(&snapshot, need),
            Need::Adapter | Need::Either => snapshot.complete(&adapter::files(&snapshot)?),
            Need::Weights(_) | Need::Headers | Need::SideFiles => self.model(&snapshot, need),
        }?;
        self.warnings.extend(snapshot.warnings.into_inner());
        Ok(folder)
    }

    fn model(&mut self, snapshot: &Snapshot, need: Need) -> Result<PathBuf> {
        let fetch =
            |names: &[&str]| snapshot.download(names).and_then(|()| outline(snapshot, names, None));
        let Selection { mut settings, mut shards, indexed, side, doubtful, outline: of_shard } =
            container::select(snapshot.id(), &snapshot.names(), &fetch)?;
        if matches!(need, Need::SideFiles) && snapshot.is_online() {
            let is_read = |name: &Path| files::is_needed(name) || files::is_in_module(name);
            settings.extend(side.iter().filter(|name| is_read(Path::new(name))).cloned());
            settings.sort();
            settings.dedup();
        }
        snapshot.download(&settings)?;

        let is_misfit = |shard: &str| snapshot.has_right_size(shard) == Some(false);
        if let (Need::Weights(Some(choose_stage)), Some(indexed)) = (need, indexed) {
            // Another stage's shard that is cut short would keep the folder from opening.
            let own = choose_stage(indexed.catalog())?.shards(&indexed)?;
            shards.retain(|shard| own.contains(shard) || is_misfit(shard));
        }

        if matches!(need, Need::Weights(_)) {
            if !doubtful.is_empty() {
                let (id, files) = (snapshot.id(), listed(doubtful));
                snapshot.warn(format!(
                    "further weights of {id} were not fetched ({files}); if the model needs them, fetch it with `hf download` and give its folder"
                ));
            }
            return snapshot.complete(&[side, shards].concat());
        }
        if !snapshot.is_online() {
            // A model opens without some of its shards, but not with a damaged one.
            shards.retain(|shard| is_misfit(shard));
            return snapshot.complete(&shards);
        }
        if shards.iter().all(|shard| snapshot.has_right_size(shard) == Some(true)) {
            return Ok(snapshot.folder.clone());
        }
        let outline = outline(snapshot, &[settings, shards].concat(), Some(of_shard))?;
        let folder = outline.path().into();
        self.outlines.push(outline);
        Ok(folder)
    }
}
