//! The tokenizer in a folder, judged by what it means and not by how it was saved.
//!
//! Each version of transformers saves the same tokenizer in other bytes, and even in other files.
//! Nothing here fails: what cannot be read counts as absent, and `damage` reports it.

mod tokens;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use serde_json::Value;

use super::files::{self, TEMPLATE_FOLDER, TokenizerPart as Part};
use crate::common::error::ErrorKind;
use crate::io::folder;
use crate::io::input::have_same_bytes;
use crate::io::json::{self, Object};
pub use tokens::{AddedToken, Tokens, Vocabulary};

pub const CONFIG: &str = "tokenizer_config.json";
/// Older versions keep the chat template in this field of the config.
pub const TEMPLATE_FIELD: &str = "chat_template";
/// The parts that decide how a text is encoded, which are all but the chat template.
pub const ENCODING: [Part; 4] =
    [Part::Vocabulary, Part::AddedTokens, Part::SpecialTokens, Part::Config];

#[derive(Debug, Default)]
pub struct Tokenizer {
    /// The folder that it was found in.
    pub folder: PathBuf,
    /// Where each file is, by its path within a model.
    pub files: BTreeMap<PathBuf, PathBuf>,
    tokens: OnceLock<Tokens>,
}

impl Tokenizer {
    /// It has no files if the folder has no tokenizer.
    pub fn in_folder(root: &Path) -> Self {
        let names_in = |inner: &'static str| {
            let names = folder::list(&root.join(inner)).unwrap_or_default();
            names.into_iter().map(move |name| Path::new(inner).join(name))
        };
        let names = names_in("").chain(names_in(TEMPLATE_FOLDER));
        let files = names.filter(|relative| files::tokenizer_part(relative).is_some());
        let files = files.map(|relative| (relative.clone(), root.join(relative))).collect();
        Self { folder: root.into(), files, tokens: OnceLock::new() }
    }

    /// Its files that are one of these parts.
    pub fn parts(&self, parts: &[Part]) -> impl Iterator<Item = (&PathBuf, &PathBuf)> {
        let is_wanted =
            |name: &Path| files::tokenizer_part(name).is_some_and(|it| parts.contains(&it));
        self.files.iter().filter(move |(relative, _)| is_wanted(relative))
    }

    pub fn has(&self, parts: &[Part]) -> bool {
        self.parts(parts).next().is_some()
    }

    /// This tokenizer with the base's vocabulary or config, or `None` if it has both of its own.
    pub fn completed_by(&self, base: &Self) -> Option<Self> {
        let groups = [[Part::Vocabulary, Part::AddedTokens], [Part::Config, Part::SpecialTokens]];
        let lacking = groups.iter().filter(|group| !self.has(&group[..1]));
        let mut inherited = lacking.flat_map(|group| base.parts(group)).peekable();
        inherited.peek()?;
        let files = inherited.chain(&self.files).map(|(name, path)| (name.clone(), path.clone()));
        Some(Self { folder: self.folder.clone(), files: files.collect(), tokens: OnceLock::new() })
    }

    fn file(&self, name: &str) -> Option<&Path> {
        self.files.get(Path::new(name)).map(PathBuf::as_path)
    }

    fn object(&self, name: &str) -> Option<Object> {
        json::read_object(self.file(name)?, ErrorKind::InvalidCheckpoint).ok()
    }

    /// Reads the vocabulary when it is first called.
    pub fn tokens(&self) -> &Tokens {
        self.tokens.get_or_init(|| Tokens::of(self))
    }

    /// The config's chat template, if it has one.
    pub fn template_field(&self) -> Option<Value> {
        self.object(CONFIG)?.shift_remove(TEMPLATE_FIELD).filter(|field| !field.is_null())
    }

    pub fn has_template(&self) -> bool {
        self.has(&[Part::Template]) || self.template_field().is_some()
    }

    /// The chat templates by name, from the place that transformers prefers.
    pub fn templates(&self) -> BTreeMap<String, String> {
        let in_files = self.parts(&[Part::Template]).filter_map(|(relative, path)| {
            let name = relative.file_name()?.to_str()?.strip_suffix(".jinja")?;
            let name = if relative.starts_with(TEMPLATE_FOLDER) { name } else { "default" };
            Some((name.into(), json::read_text(path, ErrorKind::InvalidCheckpoint).ok()?))
        });
        let in_files: BTreeMap<_, _> = in_files.collect();
        if !in_files.is_empty() {
            return in_files;
        }
        let of_processor = || self.object("chat_template.json")?.shift_remove(TEMPLATE_FIELD);
        let named = |entry: &Value| {
            Some((entry["name"].as_str()?.into(), entry["template"].as_str()?.into()))
        };
        match of_processor().or_else(|| self.template_field()) {
            Some(Value::String(text)) => [("default".into(), text)].into(),
            Some(Value::Array(entries)) => entries.iter().filter_map(named).collect(),
            _ => BTreeMap::new(),
        }
    }

    /// Whether these parts of both are the same files, which is quick to find out.
    pub fn has_same_files(&self, other: &Self, parts: &[Part]) -> bool {
        self.parts(parts).count() == other.parts(parts).count()
            && self.parts(parts).all(|(relative, own)| {
                other.files.get(relative).is_some_and(|theirs| have_same_bytes(own, theirs))
            })
    }

    /// Whether both give every token the same id.
    pub fn has_same_vocabulary(&self, other: &Self) -> bool {
        let (own, theirs) = (self.tokens(), other.tokens());
        if let Some((own, theirs)) = own.digest.zip(theirs.digest) {
            return own == theirs;
        }
        // Saving copies a vocabulary that we cannot parse, such as SentencePiece's, so its bytes
        // can be compared.
        let files = self.parts(&[Part::Vocabulary]);
        let shared: Vec<_> =
            files.filter_map(|(it, own)| Some((own, other.files.get(it)?))).collect();
        let have_none = !self.has(&[Part::Vocabulary]) && !other.has(&[Part::Vocabulary]);
        (have_none || !shared.is_empty())
            && shared.iter().all(|(own, theirs)| have_same_bytes(own, theirs))
            && own.adds_the_same_as(theirs)
    }

    /// Whether both turn a text into the same ids. Chat templates are not compared.
    pub fn encodes_like(&self, other: &Self) -> bool {
        self.has_same_files(other, &ENCODING)
            || (self.has_same_vocabulary(other) && self.tokens().has_same_roles(other.tokens()))
    }
}
