//! The format before torch 1.6. It is five pickles in a row: a magic number, a version, facts about
//! the machine, the tensors, and the keys of their storages. Those storages follow in that order, each
//! after its count of elements, and are little-endian whatever the machine was.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use super::pickle::{self, StateDict, View, truncated};
use super::storages;
use crate::common::error::Result;
use crate::io::header::Stored;
use crate::io::input::Input;

/// The first pickle, after its protocol.
const MAGIC: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.";
/// The size of the count before a storage.
const COUNT: u64 = 8;

pub fn begins(start: &[u8]) -> bool {
    // From protocol 4 on, a frame of nine bytes comes first.
    let is_at = |at| start.get(at..).is_some_and(|rest: &[u8]| rest.starts_with(MAGIC));
    is_at(2) || is_at(11)
}

pub struct Described<'a> {
    views: Vec<(&'a str, View<'a>)>,
    /// Where each storage is in the file.
    places: HashMap<&'a str, Range<u64>>,
    len: u64,
}

/// Reads the pickles from the start of a file.
pub fn describe<'a>(rest: &mut &'a [u8]) -> Result<Described<'a>> {
    let available = rest.len();
    (0..3).try_for_each(|_| pickle::skip(rest))?;
    let StateDict { views, mut storages } = pickle::state_dict(rest)?;
    let keys = pickle::texts(rest)?;
    let (mut places, mut len) = (HashMap::new(), (available - rest.len()) as u64);
    for key in keys {
        let bytes = storages.remove(key).ok_or_else(|| truncated("it lists an unknown storage"))?;
        let start = len.saturating_add(COUNT);
        len = start.saturating_add(bytes);
        places.insert(key, start..len);
    }
    Ok(Described { views, places, len })
}

pub fn tensors(input: &Arc<Input>) -> Result<Vec<Arc<Stored>>> {
    let first_bytes = |count| input.read(0, count as usize);
    pickle::at_start(input.len(), &first_bytes, |rest| {
        let Described { views, places, len } = describe(rest)?;
        if len != input.len() {
            return Err(truncated(format_args!(
                "it describes {len} bytes and has {}",
                input.len()
            )));
        }
        let find = |key: &str| places.get(key).cloned();
        storages::tensors(input, views, |key| {
            find(key).ok_or_else(|| truncated("it lacks a storage"))
        })
    })
}

/// The start and the length of a file in this format, for the state dict that `rest` begins with. It
/// comes from a file of `len` bytes.
#[cfg(feature = "hub-client")]
pub fn outline(rest: &mut &[u8], len: u64) -> Result<(Vec<u8>, u64)> {
    let whole = *rest;
    let storages = pickle::state_dict(rest)?.storages;
    let values = storages.values().fold(0, |sum: u64, bytes| sum.saturating_add(*bytes));
    if values > len {
        return Err(truncated(format_args!("it describes {values} bytes and has {len}")));
    }
    let mut start =
        [b"\x80\x02", MAGIC, b"N.N.", &whole[..whole.len() - rest.len()], b"]("].concat();
    for key in storages.keys() {
        start.extend([b"X", &(key.len() as u32).to_le_bytes()[..], key.as_bytes()].concat());
    }
    start.extend(b"e.");
    let len = start.len() as u64 + COUNT * storages.len() as u64 + values;
    Ok((start, len))
}
