//! The files of a commit with their sizes and hashes, as the hub sends them and as Python's client
//! keeps them in `trees/COMMIT.json`.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Seek};
use std::path::{Component, Path};

use serde_json::{Map, Value, json};
use sha1::Sha1;
use sha2::{Digest, Sha256};

use super::fault::{Fault, Proceed};

const TREE_FORMAT: u64 = 1;

pub type Listing = BTreeMap<String, Entry>;

#[derive(PartialEq)]
pub struct Entry {
    pub size: u64,
    /// Git's id of the file or, if the file is stored outside git, of the pointer to it.
    blob_id: String,
    /// Set for a file that is stored outside git. A gated repository may show asterisks.
    lfs_sha256: Option<String>,
    xet_hash: Option<String>,
}

/// A hash of a file's content.
#[derive(Clone, Copy)]
pub enum Hash<'a> {
    Sha256(&'a str),
    GitBlob(&'a str),
}

pub fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Whether a listed name stays inside the folder that it is joined to.
pub fn stays_inside(name: &str) -> bool {
    let mut parts = Path::new(name).components();
    !name.is_empty() && parts.all(|part| matches!(part, Component::Normal(_)))
}

fn text(value: &Value) -> Option<String> {
    value.as_str().map(String::from)
}

impl Entry {
    /// Reads a file of the hub's answer.
    pub fn from_hub(file: &Value) -> Option<(String, Self)> {
        let entry = Self {
            size: file["size"].as_u64()?,
            blob_id: text(&file["oid"]).unwrap_or_default(),
            lfs_sha256: file["lfs"]
                .is_object()
                .then(|| text(&file["lfs"]["oid"]).unwrap_or_default()),
            xet_hash: text(&file["xetHash"]),
        };
        Some((text(&file["path"])?, entry))
    }

    pub fn hash(&self) -> Option<Hash<'_>> {
        match (&self.lfs_sha256, &self.xet_hash) {
            (Some(sha256), _) => is_hex(sha256, 64).then_some(Hash::Sha256(sha256)),
            (None, None) => is_hex(&self.blob_id, 40).then_some(Hash::GitBlob(&self.blob_id)),
            (None, Some(_)) => None,
        }
    }

    /// What is wrong with a file of this size, if anything.
    pub fn size_flaw(&self, size: u64) -> Option<String> {
        (size != self.size).then(|| format!("has {size} bytes, and should have {}", self.size))
    }

    /// Reads a file through, and says what is wrong with it, if anything.
    pub fn flaw(&self, mut file: &File, progress: Proceed) -> Result<Option<String>, Fault> {
        file.rewind()?;
        if let Some(flaw) = self.size_flaw(file.metadata()?.len()) {
            return Ok(Some(flaw));
        }
        let (kind, listed, found) = match self.hash() {
            None => return Ok(None),
            Some(Hash::Sha256(listed)) => {
                ("SHA-256", listed, digest(Sha256::new(), file, progress)?)
            }
            Some(Hash::GitBlob(listed)) => {
                let hasher = Sha1::new_with_prefix(format!("blob {}\0", self.size));
                ("git id", listed, digest(hasher, file, progress)?)
            }
        };
        let differs = !found.eq_ignore_ascii_case(listed);
        Ok(differs.then(|| format!("has the {kind} {found}, and should have {listed}")))
    }
}

fn digest(mut hasher: impl Digest, mut file: &File, progress: Proceed) -> Result<String, Fault> {
    let (mut buffer, mut done) = (vec![0; 1 << 20], 0);
    while let count @ 1.. = file.read(&mut buffer)? {
        hasher.update(&buffer[..count]);
        done += count as u64;
        progress(done)?;
    }
    Ok(hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect())
}

/// Reads a tree file. As in Python, one that is damaged or of another version counts as absent.
pub fn from_tree(json: &[u8]) -> Option<Listing> {
    let tree: Value = serde_json::from_slice(json).ok()?;
    let files = tree["files"].as_object().filter(|_| tree["format_version"] == TREE_FORMAT)?;
    let read = |(name, file): (&String, &Value)| {
        let entry = Entry {
            size: file["size"].as_u64()?,
            blob_id: text(&file["blob_id"])?,
            lfs_sha256: text(&file["lfs_sha256"]),
            xet_hash: text(&file["xet_hash"]),
        };
        stays_inside(name).then(|| (name.clone(), entry))
    };
    files.iter().map(read).collect()
}

/// The text of a tree file. Python trusts one for ever, so there is none if a hash is withheld.
pub fn to_tree(listing: &Listing) -> Option<String> {
    let mut files = Map::new();
    for (name, entry) in listing {
        entry.hash()?;
        let mut file = json!({"size": entry.size, "blob_id": entry.blob_id});
        if let Some(sha256) = &entry.lfs_sha256 {
            file["lfs_sha256"] = json!(sha256);
            file["lfs_size"] = json!(entry.size);
        }
        if let Some(hash) = &entry.xet_hash {
            file["xet_hash"] = json!(is_hex(hash, 64).then_some(hash)?);
        }
        files.insert(name.clone(), file);
    }
    Some(format!("{:#}", json!({"format_version": TREE_FORMAT, "files": files})))
}
