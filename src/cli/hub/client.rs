//! Requests through hf-hub, with what it lacks: a timeout, and a check of what arrived.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Component, Path, PathBuf};
use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::repository::{RepoTreeEntry, RepoTypeModel};
use hf_hub::{HFClientSync, HFError, HFRepositorySync};
use lorafuse::{Error, ErrorKind, Result};

use crate::cli::source::HubId;
use crate::cli::{terminal, values};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);

type Remote = HFRepositorySync<RepoTypeModel>;

pub enum Fault {
    Hub(HFError),
    Silence(Duration),
    /// The hub answered, but not with what was asked for.
    Nonsense(String),
}

impl Fault {
    /// Whether the hub gave no verdict on the repository.
    pub fn is_outage(&self) -> bool {
        match self {
            Self::Silence(_) | Self::Hub(HFError::Request { .. }) => true,
            Self::Hub(HFError::Http { context }) => context.status.is_server_error(),
            _ => false,
        }
    }

    pub fn explain(&self, id: &HubId) -> Error {
        let refusal = match self {
            Self::Hub(error) => refusal(error, id),
            _ => None,
        };
        let cause = match self {
            Self::Hub(error) => {
                let causes =
                    std::iter::successors(Some(error as &dyn std::error::Error), |it| it.source());
                causes.last().map(ToString::to_string).unwrap_or_default()
            }
            Self::Silence(time) => format!("no answer for {time:?} (HF_HUB_DOWNLOAD_TIMEOUT)"),
            Self::Nonsense(cause) => cause.clone(),
        };
        refusal.unwrap_or_else(|| {
            let message = if self.is_outage() {
                format!("{id} is not a path here, and the hub cannot be reached: {cause}; check the path, or the network and HF_ENDPOINT")
            } else {
                format!("cannot fetch {id}: {cause}; try again, or fetch it with `hf download` and give its folder")
            };
            Error::new(ErrorKind::Io, message)
        })
    }
}

/// The hub's own reasons. It answers alike for a repository that is missing and one that is private.
fn refusal(error: &HFError, id: &HubId) -> Option<Error> {
    let (name, log_in) = (&id.name, "set HF_TOKEN or run `hf auth login`");
    let context = match error {
        HFError::AuthRequired { context } | HFError::Forbidden { context } => context,
        HFError::RepoNotFound { context, .. } | HFError::RevisionNotFound { context, .. } => {
            context.as_ref()?
        }
        _ => return None,
    };
    Some(match context.error_code.as_deref() {
        Some("GatedRepo") => Error::new(
            ErrorKind::Io,
            format_args!("{name} is gated; accept its terms on the hub, and {log_in}"),
        ),
        Some("RevisionNotFound") => Error::new(
            ErrorKind::NotFound,
            format_args!(
                "{name} has no revision {}; give a branch, a tag or a commit",
                id.revision()
            ),
        ),
        _ => Error::new(
            ErrorKind::NotFound,
            format_args!(
                "{name} is neither a path here nor a repository that the hub will show (HTTP {}); check the path or id, and if it is private, {log_in}",
                context.status.as_u16()
            ),
        ),
    })
}

enum Event<T> {
    Received(u64),
    Done(Result<T, HFError>),
}

/// Passes on how much of a file has arrived.
struct Ticker<T>(Sender<Event<T>>);

impl<T: Send> ProgressHandler for Ticker<T> {
    fn on_progress(&self, event: &ProgressEvent) {
        let bytes = match event {
            ProgressEvent::Download(DownloadEvent::Progress { files }) => {
                files.iter().map(|file| file.bytes_completed).sum()
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress {
                bytes_completed, ..
            }) => *bytes_completed,
            _ => 0,
        };
        self.0.send(Event::Received(bytes)).ok();
    }
}

#[derive(Clone)]
pub struct Repository {
    id: HubId,
    remote: Remote,
    /// Its folder in the cache.
    root: PathBuf,
}

impl Repository {
    pub fn new(id: &HubId) -> Result<Self> {
        let client = HFClientSync::new().map_err(|error| {
            Error::new(
                ErrorKind::Io,
                format_args!("cannot use the hub: {error}; check HF_ENDPOINT"),
            )
        })?;
        let (owner, name) = hf_hub::split_id(&id.name);
        let folder = format!("models--{}", id.name.replace('/', "--"));
        let root = hf_hub::resolve_cache_dir().join(folder);
        Ok(Self { id: id.clone(), remote: client.model(owner, name), root })
    }

    /// The revision's folder in the cache, found without the network.
    pub fn cached(&self) -> Option<PathBuf> {
        let request = self.remote.snapshot_download().revision(self.id.revision());
        request.local_files_only(true).send().ok()
    }

    /// Lists the commit that the revision names now. All files come from that one.
    pub fn snapshot(&self) -> Result<Snapshot, Fault> {
        let revision = self.id.revision.clone();
        let info = self.call(|remote, _| remote.info().maybe_revision(revision).send(), drop)?;
        let is_commit = |it: &String| it.len() == 40 && it.chars().all(|c| c.is_ascii_hexdigit());
        let commit = info.sha.filter(is_commit);
        let commit = commit.ok_or_else(|| Fault::Nonsense("the hub names no commit".into()))?;

        let revision = commit.clone();
        let list = |remote: Remote, _| remote.list_tree().revision(revision).recursive(true).send();
        let mut files = BTreeMap::new();
        for entry in self.call(list, drop)? {
            if let RepoTreeEntry::File { path, size, .. } = entry {
                if !Path::new(&path).components().all(|it| matches!(it, Component::Normal(_))) {
                    return Err(Fault::Nonsense(format!("its file {path} leads out of the cache")));
                }
                files.insert(path, size);
            }
        }
        let folder = self.root.join("snapshots").join(&commit);
        Ok(Snapshot { repository: self.clone(), commit, folder, files })
    }

    /// Makes a request on a thread of its own, which is left behind if the hub falls silent.
    fn call<T: Send + 'static>(
        &self,
        request: impl FnOnce(Remote, Ticker<T>) -> Result<T, HFError> + Send + 'static,
        mut on_progress: impl FnMut(u64),
    ) -> Result<T, Fault> {
        let timeout = std::env::var("HF_HUB_DOWNLOAD_TIMEOUT").unwrap_or_default();
        let timeout = values::seconds(&timeout).unwrap_or(DEFAULT_TIMEOUT);
        let ((sender, events), remote) = (mpsc::channel(), self.remote.clone());
        let work = move || sender.send(Event::Done(request(remote, Ticker(sender.clone())))).ok();
        std::thread::Builder::new().spawn(work).map_err(|error| Fault::Hub(error.into()))?;
        loop {
            match events.recv_timeout(timeout).map_err(|_| Fault::Silence(timeout))? {
                Event::Received(bytes) => on_progress(bytes),
                Event::Done(result) => return result.map_err(Fault::Hub),
            }
        }
    }
}

/// One commit of a repository.
pub struct Snapshot {
    repository: Repository,
    commit: String,
    /// Where the cache keeps those of its files that have been fetched.
    pub folder: PathBuf,
    /// The size of each.
    pub files: BTreeMap<String, u64>,
}

impl Snapshot {
    pub fn id(&self) -> &HubId {
        &self.repository.id
    }

    pub fn has(&self, name: &str) -> bool {
        self.files.contains_key(name)
    }

    /// Fetches those of these files that the repository has and the cache does not.
    pub fn download(&self, names: &[&str]) -> Result<()> {
        let absent = names.iter().filter(|name| !self.folder.join(name).exists());
        let absent: Vec<_> = absent.filter_map(|name| self.files.get_key_value(*name)).collect();
        let bar = terminal::progress_bar("Fetching");
        bar.set_length(absent.iter().fold(0, |sum, (_, size)| size.saturating_add(sum)));
        let mut done = 0;
        for (name, size) in absent {
            let show = |bytes: u64| bar.set_position(bar.position().max(done + bytes.min(*size)));
            self.download_one(name, *size, show).map_err(|fault| fault.explain(self.id()))?;
            done += size;
        }
        Ok(())
    }

    fn download_one(&self, name: &str, size: u64, show: impl FnMut(u64)) -> Result<(), Fault> {
        tracing::debug!(id = %self.id(), name, size, "fetching");
        let (file, commit) = (name.to_owned(), self.commit.clone());
        let request = |remote: Remote, ticker| {
            remote.download_file().filename(file).revision(commit).progress(ticker).send()
        };
        let path = self.repository.call(request, show)?;
        let found = fs::metadata(&path).map_err(|error| Fault::Hub(error.into()))?.len();
        if found == size {
            return Ok(());
        }
        // hf-hub stores the body of an error page as if it were the file.
        fs::canonicalize(&path).and_then(fs::remove_file).and_then(|()| fs::remove_file(path)).ok();
        Err(Fault::Nonsense(format!("{name} arrived with {found} bytes, and should have {size}")))
    }

    /// Fetches the last files that are needed, and only then lets the revision lead to them offline.
    pub fn complete(&self, names: &[&str]) -> Result<PathBuf> {
        self.download(names)?;
        let revision = self.id().revision();
        if revision != self.commit {
            let path = self.repository.root.join("refs").join(revision);
            // A cache that is read-only and has every file is of use all the same.
            fs::create_dir_all(path.parent().unwrap_or(&path)).ok();
            if !fs::read_to_string(&path).is_ok_and(|commit| commit == self.commit) {
                fs::write(path, &self.commit).ok();
            }
        }
        Ok(self.folder.clone())
    }

    pub fn first_bytes(&self, name: &str, count: u64) -> Result<Vec<u8>, Fault> {
        let (file, commit) = (name.to_owned(), self.commit.clone());
        let request = move |remote: Remote, ticker| {
            let request = remote.download_file_to_bytes().filename(file).revision(commit);
            request.range(0..count).progress(ticker).send().map(Vec::from)
        };
        self.repository.call(request, drop)
    }
}
