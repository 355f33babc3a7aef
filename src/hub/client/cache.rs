//! One repository in the cache that is shared with Python's client.
//!
//! ```text
//! .locks/models--ORG--NAME/ETAG.lock    held while a file is fetched
//! models--ORG--NAME/
//!     refs/REVISION                     the commit that a branch or tag last named
//!     trees/COMMIT.json                 the commit's list of files
//!     snapshots/COMMIT/FILE             a link to the blob
//!     blobs/ETAG                        the content
//!     .lorafuse/checked/HASH            the size and time of a large blob when it was hashed
//!     .lorafuse/replaced/COMMIT/FILE    a file that differed from the hub's
//! ```

use std::fs::{self, File, Metadata, Permissions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use tempfile::{Builder, NamedTempFile};

use super::fault::{Fault, Proceed};
use super::listing::{self, Entry, Hash, Listing, is_hex};
use crate::common::limits;
use crate::container::files;
use crate::hub::event::Observer;
use crate::io::staging::disk;

/// A file up to this size is hashed whenever it is used.
const SMALL: u64 = 1 << 20;
/// How the names of our unfinished downloads end. Python's end in `.incomplete` too.
const PARTIAL: &str = ".lorafuse.incomplete";
const LOCK_POLL: Duration = Duration::from_millis(100);

pub struct Cache {
    root: PathBuf,
    locks: PathBuf,
}

pub enum State {
    Absent,
    Damaged(String),
    Sound,
}

impl Cache {
    pub fn new(cache: &Path, repository: &str) -> Self {
        let folder = format!("models--{}", repository.replace('/', "--"));
        Self { root: cache.join(&folder), locks: cache.join(".locks").join(folder) }
    }

    /// The commit that a revision named when it was last fetched.
    pub fn commit(&self, revision: &str) -> Option<String> {
        if is_hex(revision, 40) {
            return Some(revision.into());
        }
        let commit = fs::read_to_string(self.root.join("refs").join(revision)).ok()?;
        Some(commit.trim().to_owned()).filter(|commit| is_hex(commit, 40))
    }

    /// Records a revision's commit if it can. A read-only cache is of use all the same.
    pub fn save_commit(&self, revision: &str, commit: &str) {
        if self.commit(revision).is_none_or(|known| known != commit) {
            write_whole(&self.root.join("refs").join(revision), commit).ok();
        }
    }

    pub fn listing(&self, commit: &str) -> Option<Listing> {
        listing::from_tree(&fs::read(self.tree(commit)).ok()?)
    }

    /// Records a commit's files if it can.
    pub fn save_listing(&self, commit: &str, listing: &Listing) {
        if self.listing(commit).is_none_or(|known| known != *listing)
            && let Some(tree) = listing::to_tree(listing)
        {
            write_whole(&self.tree(commit), &tree).ok();
        }
    }

    fn tree(&self, commit: &str) -> PathBuf {
        self.root.join(format!("trees/{commit}.json"))
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.root.join("snapshots").join(commit)
    }

    pub fn blob(&self, etag: &str) -> PathBuf {
        self.root.join("blobs").join(etag)
    }

    /// Compares a cached file with its entry. A large one is hashed only if it has changed since
    /// it was last hashed, and only if the cache can record the result.
    pub fn state(&self, path: &Path, entry: &Entry, progress: Proceed) -> Result<State, Fault> {
        let Ok(metadata) = fs::metadata(path) else { return Ok(State::Absent) };
        if let Some(flaw) = entry.size_flaw(metadata.len()) {
            return Ok(State::Damaged(flaw));
        }
        let record = self.record(entry);
        if let Some(record) = &record
            && (fs::read_to_string(record).is_ok_and(|it| it == stamp(&metadata))
                || temporary(record, ".tmp").is_err())
        {
            return Ok(State::Sound);
        }
        match File::open(path).map_err(Fault::from).and_then(|file| entry.flaw(&file, progress)) {
            Ok(None) => {
                self.save_record(entry, &metadata);
                Ok(State::Sound)
            }
            Ok(Some(flaw)) => Ok(State::Damaged(flaw)),
            Err(Fault::Cache(error)) => Ok(State::Damaged(format!("cannot be read ({error})"))),
            Err(fault) => Err(fault),
        }
    }

    /// Where a large file is recorded as sound.
    fn record(&self, entry: &Entry) -> Option<PathBuf> {
        let (Hash::Sha256(hash) | Hash::GitBlob(hash)) = entry.hash()?;
        (entry.size > SMALL).then(|| self.root.join(".lorafuse/checked").join(hash))
    }

    fn save_record(&self, entry: &Entry, metadata: &Metadata) {
        if let Some(record) = self.record(entry) {
            write_whole(&record, &stamp(metadata)).ok();
        }
    }

    /// Copies a file that is about to be replaced, since the user may have edited it. Large weights
    /// are not worth the room, but a `tokenizer.json` of many megabytes is.
    pub fn set_aside(&self, commit: &str, name: &str) -> Option<PathBuf> {
        let path = self.snapshot(commit).join(name);
        let is_weights = files::weights(Path::new(name)).is_some();
        let limit = if is_weights { SMALL } else { limits::JSON_BYTES };
        fs::metadata(&path).ok().filter(|metadata| metadata.len() <= limit)?;
        let copy = self.root.join(".lorafuse/replaced").join(commit).join(name);
        fs::create_dir_all(copy.parent()?).and_then(|()| fs::copy(path, &copy)).ok()?;
        Some(copy)
    }

    /// Takes a blob's lock, waiting for as long as its holder's download grows.
    ///
    /// The lock only saves fetching a file twice, as each process writes to a file of its own. So
    /// the caller goes on without it if it cannot be had, or its holder is idle for `patience`.
    pub fn lock(
        &self,
        etag: &str,
        name: &str,
        patience: Duration,
        observer: &Observer,
    ) -> Option<File> {
        fs::create_dir_all(&self.locks).ok()?;
        let path = self.locks.join(format!("{etag}.lock"));
        // Another user's lock file may be open to reading only.
        let file = File::create(&path).or_else(|_| File::open(&path)).ok()?;
        let (mut has_waited, mut size, mut last_change) = (false, 0, Instant::now());
        while !observer.is_cancelled() {
            match file.try_lock() {
                Ok(()) => return Some(file),
                Err(TryLockError::WouldBlock) if last_change.elapsed() < patience => {}
                Err(_) => return None,
            }
            if !std::mem::replace(&mut has_waited, true) {
                observer.note(&format!("waiting for another process to fetch {name}"));
            }
            std::thread::sleep(LOCK_POLL);
            let sizes =
                self.partials(etag, ".incomplete").flat_map(fs::metadata).map(|it| it.len());
            let now = sizes.fold(0, u64::saturating_add);
            if now != size {
                (size, last_change) = (now, Instant::now());
            }
        }
        None
    }

    fn partials(&self, etag: &str, ending: &str) -> impl Iterator<Item = PathBuf> {
        let entries = self.root.join("blobs").read_dir().into_iter().flatten().flatten();
        let is_partial = move |name: &str| name.starts_with(etag) && name.ends_with(ending);
        entries
            .filter(move |it| it.file_name().to_str().is_some_and(is_partial))
            .map(|it| it.path())
    }

    /// An empty file to download a blob into. It is removed when it is dropped.
    pub fn partial(&self, etag: &str) -> io::Result<NamedTempFile> {
        temporary(&self.blob(etag), PARTIAL)
    }

    /// Makes a download that has been checked the blob.
    pub fn store(&self, partial: NamedTempFile, etag: &str, entry: &Entry) -> io::Result<()> {
        disk::flush(partial.as_file())?;
        let metadata = partial.as_file().metadata()?;
        match partial.persist(self.blob(etag)) {
            Ok(_) => self.save_record(entry, &metadata),
            // Another process finished first, and removed this download with the abandoned ones.
            Err(it) if it.error.kind() == io::ErrorKind::NotFound && self.blob(etag).exists() => {}
            Err(it) => return Err(it.error),
        }
        self.partials(etag, PARTIAL).for_each(|abandoned| _ = fs::remove_file(abandoned));
        Ok(())
    }

    /// Links a snapshot's file to its blob, in the place of whatever was there.
    pub fn link(&self, commit: &str, name: &str, etag: &str) -> io::Result<()> {
        let path = self.snapshot(commit).join(name);
        let target = format!("{}blobs/{etag}", "../".repeat(Path::new(name).iter().count() + 1));
        if fs::read_link(&path).is_ok_and(|it| it == Path::new(&target)) {
            return Ok(());
        }
        create_parent(&path)?;
        // The link is made outside the snapshot, which another process may be copying.
        let link = Builder::new().make_in(&self.root, |link| symlink(&target, link))?;
        link.persist(path).map_err(|it| it.error)
    }
}

fn stamp(metadata: &Metadata) -> String {
    format!("{} {}.{:09}", metadata.len(), metadata.mtime(), metadata.mtime_nsec())
}

fn create_parent(path: &Path) -> io::Result<&Path> {
    let parent = path.parent().unwrap_or(path);
    fs::create_dir_all(parent).map(|()| parent)
}

/// A new file beside `path`, which other users of the cache may read as far as the umask allows.
fn temporary(path: &Path, ending: &str) -> io::Result<NamedTempFile> {
    let mut prefix = path.file_name().unwrap_or_default().to_owned();
    prefix.push(".");
    let mode = Permissions::from_mode(0o666);
    Builder::new()
        .prefix(&prefix)
        .suffix(ending)
        .permissions(mode)
        .tempfile_in(create_parent(path)?)
}

/// Writes a file so that no reader sees a part of it.
fn write_whole(path: &Path, text: &str) -> io::Result<()> {
    let mut file = temporary(path, ".tmp")?;
    file.write_all(text.as_bytes())?;
    file.persist(path).map(drop).map_err(|it| it.error)
}
