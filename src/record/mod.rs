//! The record that a result keeps of what went into it. docs/record.md specifies the format.
//!
//! Every later release must read what this one writes. A field may be added, since readers skip
//! those that they do not know. Any other change, even to how a fingerprint is made, needs a new
//! version.

pub mod fingerprint;
pub mod name;

use serde::{Deserialize, Serialize};

use crate::common::limits;

/// The key of the record in a container's metadata.
pub const KEY: &str = "lorafuse";

const VERSION: u64 = 1;

/// What is known of where a model came from.
#[derive(Clone, Debug, Default)]
pub struct Provenance {
    /// The name of the repository or folder that holds the model.
    pub name: Option<String>,
    /// It has no fusions if the model has no record that can be read.
    pub record: Record,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    version: u64,
    /// The earliest first. The base of each is the result of the one before.
    pub fusions: Vec<Fusion>,
}

/// One run of lorafuse.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fusion {
    pub base: Base,
    pub adapters: Vec<FusedAdapter>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Base {
    pub name: Option<String>,
    pub fingerprint: String,
    /// If a stage was fused, the fingerprint covers only its tensors, and this identifies them.
    pub stage: Option<String>,
}

/// An adapter that is in a model, according to the record that an export writes into its result.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FusedAdapter {
    pub(crate) name: Option<String>,
    pub(crate) fingerprint: String,
    pub(crate) scale: f64,
}

impl FusedAdapter {
    /// Its hub id, or the name of its folder or file. An adapter that was read from memory has none.
    pub fn name(&self) -> Option<&str> {
        self.name.as_deref()
    }

    /// A hash of samples of its tensors, which is the same wherever its files lie.
    pub fn fingerprint(&self) -> &str {
        &self.fingerprint
    }

    /// The scale that it was given, which multiplied its own.
    pub fn scale(&self) -> f64 {
        self.scale
    }
}

impl Default for Record {
    fn default() -> Self {
        Self { version: VERSION, fusions: Vec::new() }
    }
}

impl Record {
    /// Reads the copies of the record that a model's files hold. The error is a warning for the user.
    pub fn read<'a>(mut copies: impl Iterator<Item = &'a str>) -> Result<Self, String> {
        let Some(text) = copies.next() else { return Ok(Self::default()) };
        let record = if copies.all(|copy| copy == text) {
            Self::parse(text)
        } else {
            Err("differs between its shards, so they may not belong together".into())
        };
        record.map_err(|fault| {
            format!(
                "the model's record of what lorafuse fused into it {fault}. The record is ignored, so an adapter that is already in the model will not be noticed"
            )
        })
    }

    fn parse(text: &str) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u64,
        }
        if text.len() > limits::RECORD_BYTES {
            return Err(format!("is larger than the limit of {} bytes", limits::RECORD_BYTES));
        }
        // The error's own text would quote the record, at any length.
        let damaged = |error: serde_json::Error| format!("is damaged at byte {}", error.column());
        match serde_json::from_str::<Versioned>(text).map_err(damaged)?.version {
            VERSION => serde_json::from_str(text).map_err(damaged),
            0 => Err("is damaged, as its version is 0".into()),
            newer => Err(format!("is of version {newer}, which needs a newer lorafuse")),
        }
    }

    pub fn text(&self) -> String {
        serde_json::to_string(self).expect("a record holds only text and numbers")
    }

    /// The adapters of all fusions, the earliest first.
    pub fn adapters(&self) -> impl Iterator<Item = &FusedAdapter> {
        self.fusions.iter().flat_map(|fusion| &fusion.adapters)
    }

    /// The name of the model that the adapters went into, if any fusion knew it.
    pub fn base_name(&self) -> Option<&str> {
        self.fusions.iter().find_map(|fusion| fusion.base.name.as_deref())
    }
}
