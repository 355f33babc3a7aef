//! The tokenizer and chat template files that were saved beside an adapter.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use super::{Member, settings};
use crate::error::{IoContext, Result, ensure};
use crate::format::input::Input;

pub const CONFIG: &str = "tokenizer_config.json";

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Vocabulary,
    /// Means something only together with the vocabulary.
    AddedTokens,
    /// Overrides the config.
    SpecialTokens,
    Config,
    Template,
}

pub fn role(relative: &Path) -> Option<Role> {
    Some(match relative.iter().next()?.to_str()? {
        "tokenizer.json"
        | "tokenizer.model"
        | "vocab.json"
        | "vocab.txt"
        | "merges.txt"
        | "spiece.model"
        | "sentencepiece.bpe.model"
        | "tekken.json" => Role::Vocabulary,
        "added_tokens.json" => Role::AddedTokens,
        "special_tokens_map.json" => Role::SpecialTokens,
        CONFIG => Role::Config,
        "chat_template.jinja" | "chat_template.json" | "additional_chat_templates" => {
            Role::Template
        }
        _ => return None,
    })
}

pub fn is_same(one: &Path, other: &Path) -> Result<bool> {
    Ok(fs::read(one).or_cannot("read", one)? == fs::read(other).or_cannot("read", other)?)
}

/// The tokenizer files of all adapters, by their paths in a folder. They must agree.
pub fn files(members: &[Member]) -> Result<BTreeMap<PathBuf, PathBuf>> {
    let mut files = BTreeMap::<_, PathBuf>::new();
    let folders = members.iter().filter_map(|member| member.contents.folder.as_deref());
    // Without its config, the folder that a file lies in is not known to be the adapter's.
    for folder in folders.filter(|folder| folder.join(settings::FILE).exists()) {
        let relative = |path: &Path| path.strip_prefix(folder).unwrap_or(path).to_owned();
        let walk = WalkDir::new(folder)
            .min_depth(1)
            .into_iter()
            .filter_entry(|entry| role(&relative(entry.path())).is_some());
        for entry in walk {
            let path = entry.or_cannot("list", folder)?.into_path();
            if !path.is_dir() {
                // Refuses a broken link or a pipe before anything reads it.
                Input::at(&path)?;
                let first = files.entry(relative(&path)).or_insert_with(|| path.clone());
                ensure!(
                    *first == path || is_same(first, &path)?,
                    Mismatch,
                    "{} and {} differ, and the result can have only one; move away the one that it should not have",
                    first.display(),
                    path.display()
                );
            }
        }
    }
    Ok(files)
}
