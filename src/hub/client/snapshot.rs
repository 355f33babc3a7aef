//! One commit of a repository: which of its files the cache has intact, and fetching the others.

use std::cell::RefCell;
use std::fs;
use std::ops::Range;
use std::path::PathBuf;

use tempfile::NamedTempFile;
use xet::xet_session::XetFileInfo;

use super::cache::{Cache, State};
use super::fault::{Fault, Proceed};
use super::http::{Remote, Storage};
use super::listing::{Entry, Listing};
use super::retry::Retries;
use super::settings::Settings;
use super::task::Task;
use crate::common::error::{Error, ErrorKind, Result};
use crate::common::threads;
use crate::common::words::listed;
use crate::container::remote::is_loaded;
use crate::hub::event::{Event, Observer};
use crate::hub::id::HubId;
use crate::io::gguf;

/// How many requests for ranges may be open at once.
const REQUESTS: usize = 8;

pub struct Repository<'a> {
    pub id: &'a HubId,
    pub settings: &'a Settings,
    pub observer: &'a Observer,
    pub cache: Cache,
}

/// Where a file comes from that the cache lacks.
#[derive(Clone, Copy)]
pub enum Origin<'a> {
    Hub(&'a Remote),
    /// Nowhere, for this reason.
    Unavailable(&'a str),
}

pub struct Snapshot<'a> {
    repository: &'a Repository<'a>,
    origin: Origin<'a>,
    commit: String,
    /// Where the cache keeps those of its files that have been fetched.
    pub folder: PathBuf,
    pub files: Listing,
    pub warnings: RefCell<Vec<String>>,
}

/// A file that the cache lacks, or has with this flaw.
struct Wanted<'a> {
    name: &'a str,
    entry: &'a Entry,
    flaw: Option<String>,
}

impl<'a> Snapshot<'a> {
    pub fn new(
        repository: &'a Repository<'a>,
        origin: Origin<'a>,
        commit: String,
        files: Listing,
    ) -> Self {
        let folder = repository.cache.snapshot(&commit);
        Self { repository, origin, commit, folder, files, warnings: RefCell::default() }
    }

    pub fn id(&self) -> &HubId {
        self.repository.id
    }

    /// The relative paths of all its files, sorted.
    pub fn names(&self) -> Vec<String> {
        self.files.keys().cloned().collect()
    }

    pub fn has(&self, name: &str) -> bool {
        self.files.contains_key(name)
    }

    pub fn is_online(&self) -> bool {
        matches!(self.origin, Origin::Hub(_))
    }

    pub fn warn(&self, warning: String) {
        self.warnings.borrow_mut().push(warning);
    }

    /// Whether the cached file has the size that is listed, or `None` if there is no such file.
    pub fn has_right_size(&self, name: &str) -> Option<bool> {
        Some(self.files.get(name)?.size == fs::metadata(self.folder.join(name)).ok()?.len())
    }

    /// Makes sure that the cache has these files intact, as far as the repository has them.
    pub fn download(&self, names: &[impl AsRef<str>]) -> Result<()> {
        let wanted = self.wanted(names)?;
        let remote = match self.origin {
            Origin::Hub(remote) => remote,
            Origin::Unavailable(reason) => return self.do_without(&wanted, reason),
        };
        let (id, cache) = (self.id(), &self.repository.cache);
        let task =
            Task::new(Event::Fetching, wanted.iter().map(|it| it.entry), self.repository.observer);
        for Wanted { name, entry, flaw } in &wanted {
            tracing::debug!(%id, name, size = entry.size, "fetching");
            let copy = flaw.as_ref().and_then(|_| cache.set_aside(&self.commit, name));
            task.step(entry, |progress| self.fetch(remote, name, entry, progress))
                .map_err(|fault| fault.of_file(id, name))?;
            if let Some(flaw) = flaw {
                let kept = copy.map(|copy| format!("; it is kept as {}", copy.display()));
                self.warn(format!(
                    "{name} of {id} was fetched again, as the cached file {flaw}{}",
                    kept.unwrap_or_default()
                ));
            }
        }
        Ok(())
    }

    /// Fetches the last files that are needed, and only then lets the revision lead to them offline.
    pub fn complete(&self, names: &[impl AsRef<str>]) -> Result<PathBuf> {
        self.download(names)?;
        self.repository.cache.save_commit(self.id().revision(), &self.commit);
        Ok(self.folder.clone())
    }

    /// Fetches some ranges of a file, several at a time, and does not cache them.
    pub fn ranges(&self, name: &str, ranges: &[Range<u64>]) -> Result<Vec<Vec<u8>>> {
        let remote = match self.origin {
            Origin::Hub(remote) => remote,
            Origin::Unavailable(reason) => {
                return Err(self.incomplete(&format!("lacks {name}"), reason));
            }
        };
        let (Repository { id, observer, .. }, commit) = (self.repository, &self.commit);
        threads::filter_map(ranges.len().min(REQUESTS), ranges.iter(), |range| {
            let bytes =
                Retries::new(name, observer).run(|| remote.bytes(commit, name, range.clone()));
            bytes.map(Some).map_err(|fault| fault.of_file(id, name))
        })
    }

    fn wanted(&self, names: &[impl AsRef<str>]) -> Result<Vec<Wanted<'_>>> {
        let files: Vec<_> =
            names.iter().filter_map(|it| self.files.get_key_value(it.as_ref())).collect();
        let task =
            Task::new(Event::Checking, files.iter().map(|it| it.1), self.repository.observer);
        let mut wanted = Vec::new();
        for (name, entry) in files {
            let path = self.folder.join(name);
            let state =
                task.step(entry, |progress| self.repository.cache.state(&path, entry, progress));
            match state.map_err(|fault| fault.of_file(self.id(), name))? {
                State::Sound => {}
                State::Absent => wanted.push(Wanted { name, entry, flaw: None }),
                State::Damaged(flaw) => wanted.push(Wanted { name, entry, flaw: Some(flaw) }),
            }
        }
        Ok(wanted)
    }

    /// Refuses a cached copy in which anything is damaged, or missing that a loader reads.
    fn do_without(&self, wanted: &[Wanted], reason: &str) -> Result<()> {
        if let Some((name, flaw)) = wanted.iter().find_map(|it| Some((it.name, it.flaw.as_ref()?)))
        {
            return Err(self.incomplete(&format!("is damaged: {name} {flaw}"), reason));
        }
        let (loaded, others): (Vec<_>, Vec<_>) = wanted
            .iter()
            .map(|it| it.name)
            .partition(|name| is_loaded(name) || gguf::has_extension(name));
        if !loaded.is_empty() {
            return Err(self.incomplete(&format!("lacks {}", listed(loaded)), reason));
        }
        if !others.is_empty() {
            self.warn(format!(
                "the cached copy of {} lacks {}; for a whole copy, run once with the hub in reach",
                self.id(),
                listed(others)
            ));
        }
        Ok(())
    }

    fn incomplete(&self, problem: &str, reason: &str) -> Error {
        let (id, folder) = (self.id(), self.folder.display());
        let message = format!(
            "the cached copy of {id} {problem}, and {reason}; run once with the hub in reach, or give {folder} to use it as it is"
        );
        Error::new(ErrorKind::NotFound, message)
    }

    /// Puts a file into the cache, unless another process or another commit has brought its blob.
    fn fetch(
        &self,
        remote: &Remote,
        name: &str,
        entry: &Entry,
        progress: Proceed,
    ) -> Result<(), Fault> {
        let Repository { settings, observer, cache, .. } = self.repository;
        let storage = Retries::new(name, observer).run(|| remote.storage(&self.commit, name))?;
        let etag = &storage.etag;
        let _lock = cache.lock(etag, name, settings.timeout, observer);
        progress(0)?;
        if !matches!(cache.state(&cache.blob(etag), entry, progress)?, State::Sound) {
            cache.store(self.transfer(remote, name, entry, &storage, progress)?, etag, entry)?;
        }
        Ok(cache.link(&self.commit, name, etag)?)
    }

    /// Downloads a file beside the blobs, until it is as its entry describes it.
    fn transfer(
        &self,
        remote: &Remote,
        name: &str,
        entry: &Entry,
        storage: &Storage,
        progress: Proceed,
    ) -> Result<NamedTempFile, Fault> {
        let Repository { settings, observer, cache, .. } = self.repository;
        let xet_hash = storage.xet_hash.as_ref().filter(|_| settings.uses_xet);
        let attempt = |partial: &NamedTempFile| {
            if let Some(hash) = xet_hash {
                let file = XetFileInfo::new(hash.clone(), entry.size);
                super::xet::download(
                    remote,
                    settings,
                    &self.commit,
                    file,
                    partial.path(),
                    progress,
                )?;
            } else {
                remote.download(&self.commit, name, entry.size, partial.as_file(), progress)?;
            }
            let flaw = entry.flaw(partial.as_file(), &|_| progress(entry.size))?;
            flaw.map_or(Ok(()), |flaw| Err(Fault::Damaged(flaw)))
        };
        let (mut retries, mut furthest) = (Retries::new(name, observer), 0);
        let mut partial = cache.partial(&storage.etag)?;
        while let Err(fault) = attempt(&partial) {
            let received = partial.as_file().metadata()?.len();
            if xet_hash.is_some() || matches!(fault, Fault::Damaged(_)) {
                partial = cache.partial(&storage.etag)?;
            } else if received > furthest {
                furthest = received;
                retries.reset();
            }
            retries.wait(fault)?;
        }
        Ok(partial)
    }
}
