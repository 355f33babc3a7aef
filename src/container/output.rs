//! What a result is to hold, and the files that a container makes of that.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use super::tokenizer::Tokenizer;
use super::{files, modules};
use crate::catalog::config::{self, Config};
use crate::codec::Storage;
use crate::common::error::{ErrorKind, IoContext, Result, ensure};
use crate::common::words::listed;
use crate::io::input::have_same_bytes;
use crate::io::json::{self, Object};
use crate::io::staging::Kind;
use crate::io::{folder, staging};

/// A fused model without its values, in no container's terms.
pub struct Fused<'a> {
    /// Where it is to go.
    pub destination: &'a Path,
    pub weights: Vec<Weight<'a>>,
    /// Whether it has as many parameters as the base. A stage or a resized model has not.
    pub keeps_parameter_count: bool,
    /// Its config, if that differs from the base's.
    pub config: Option<&'a Config>,
    /// The weights whose bytes are not the base's.
    pub changed: BTreeSet<&'a str>,
    /// The text of its record, if it has one.
    pub record: Option<&'a str>,
    pub side: SideFiles,
}

pub struct Weight<'a> {
    pub name: &'a str,
    pub storage: Storage,
    /// Of its values.
    pub shape: &'a [usize],
}

/// Every file of a result.
pub struct Output {
    /// Whether they lie in a folder, and how to recognise an earlier result, which they may replace.
    pub kind: Kind,
    pub shards: Vec<Shard>,
    /// The shard and the offset of each tensor.
    pub places: HashMap<String, (usize, u64)>,
    pub side: SideFiles,
}

/// A file that holds tensors after a header.
pub struct Shard {
    pub name: String,
    pub header: Vec<u8>,
    pub len: u64,
}

impl Output {
    /// The relative paths of all the files.
    pub fn files(&self) -> Vec<PathBuf> {
        let shards = self.shards.iter().map(|shard| PathBuf::from(&shard.name));
        shards.chain(self.side.files.keys().cloned()).collect()
    }

    /// About how much room the files take.
    pub fn bytes(&self) -> u64 {
        self.shards.iter().map(|shard| shard.len).sum::<u64>() + self.side.bytes()
    }
}

#[derive(Clone)]
pub enum Content {
    Copy(PathBuf),
    Text(String),
}

/// The files that are not weights. Paths are relative to the checkpoint's folder.
#[derive(Default)]
pub struct SideFiles {
    pub files: BTreeMap<PathBuf, Content>,
    pub left_out: BTreeSet<PathBuf>,
    /// Those of the files that are not the base's, with the path that each was taken from.
    pub from_adapter: BTreeMap<PathBuf, PathBuf>,
    pub warnings: Vec<String>,
}

impl SideFiles {
    /// The files in a model's folder that loaders read, apart from its weights and its config.
    pub fn loaded_from(root: &Path) -> Self {
        let names = folder::list(root).unwrap_or_default().into_iter().map(PathBuf::from);
        let settings = names.filter(|it| files::is_needed(it) && !files::is_tokenizer(it));
        let all = (settings.filter(|name| name != Path::new(config::FILE)))
            .chain(Tokenizer::in_folder(root).files.into_keys())
            .chain(modules::files_in(root));
        let copy = |relative: PathBuf| (relative.clone(), Content::Copy(root.join(relative)));
        Self { files: all.map(copy).collect(), ..Self::default() }
    }

    /// Puts an adapter's file in the place of the base's, unless they are the same.
    pub fn take(&mut self, relative: &Path, path: &Path) {
        if !matches!(self.files.get(relative), Some(Content::Copy(own)) if have_same_bytes(own, path))
        {
            self.files.insert(relative.into(), Content::Copy(path.into()));
            self.from_adapter.insert(relative.into(), path.into());
        }
    }

    /// Fails if any file was taken from an adapter. `result` is a kind of model with no place for those.
    pub fn refuse_adapters_files(&self, result: &str) -> Result<()> {
        ensure!(
            self.from_adapter.is_empty(),
            Unsupported,
            "the adapter comes with {}, which {result} has no place for; move those files away from the adapter, and give the result whatever training changed in them",
            listed(self.from_adapter.values().map(|path| path.display()))
        );
        Ok(())
    }

    pub fn leave_out(&mut self, relative: &Path) {
        self.left_out.extend(self.files.remove_entry(relative).map(|(relative, _)| relative));
    }

    /// The fields of a JSON file, if it is there and can be read.
    pub fn object(&self, relative: &Path) -> Option<Object> {
        let kind = ErrorKind::InvalidCheckpoint;
        match self.files.get(relative)? {
            Content::Copy(path) => json::read_object(path, kind).ok(),
            Content::Text(text) => json::parse_object(text, kind).ok(),
        }
    }

    pub fn rewrite(&mut self, relative: &Path, fields: &Object) {
        self.files.insert(relative.into(), Content::Text(json::to_text(fields)));
    }

    /// Whether a file is not a plain copy of the base's.
    pub fn is_changed(&self, relative: &Path) -> bool {
        self.from_adapter.contains_key(relative)
            || matches!(self.files.get(relative), Some(Content::Text(_)))
    }

    /// Applies the changes that the plan made to `planned`, which began as a subset of these files.
    pub fn change_as(&mut self, planned: &Self) {
        planned.left_out.iter().for_each(|relative| self.leave_out(relative));
        for (relative, content) in planned.files.iter().filter(|it| planned.is_changed(it.0)) {
            self.left_out.remove(relative);
            self.files.insert(relative.clone(), content.clone());
        }
        self.from_adapter.clone_from(&planned.from_adapter);
    }

    /// The files that are copied.
    pub fn sources(&self) -> impl Iterator<Item = &Path> {
        self.files.values().filter_map(|content| {
            if let Content::Copy(path) = content { Some(path.as_path()) } else { None }
        })
    }

    fn bytes(&self) -> u64 {
        self.sources().filter_map(|path| fs::metadata(path).ok()).map(|file| file.len()).sum()
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        self.files.iter().try_for_each(|(relative, content)| match content {
            Content::Copy(path) => staging::write_file(
                &folder.join(relative),
                File::open(path).or_cannot("read", path)?,
            ),
            Content::Text(text) => staging::write_file(&folder.join(relative), text.as_bytes()),
        })
    }
}
