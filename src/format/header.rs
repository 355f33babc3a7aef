//! Safetensors headers, read and written without touching the data behind them.

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::sync::Arc;

use safetensors::tensor::TensorInfo;
use serde::de::{self, Deserializer, MapAccess, Visitor};
use serde_json::{Value, json};

use super::input::Input;
use super::json::Object;
use crate::error::{Error, ErrorKind, Result, ensure};
use crate::storage::Part;
use crate::{DType, limits};

pub type Metadata = BTreeMap<String, String>;

/// Where a tensor's bytes are.
#[derive(Debug)]
pub struct Stored {
    pub name: String,
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub input: Arc<Input>,
    /// From the start of the input.
    pub offset: u64,
}

impl Stored {
    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn part(&self) -> Part {
        Part { name: self.name.clone(), dtype: self.dtype, shape: self.shape.clone() }
    }

    /// Reads from `offset` bytes into the tensor.
    pub fn read_at(&self, offset: u64, into: &mut [u8]) -> Result<()> {
        self.input.read_at(self.offset + offset, into)
    }
}

#[derive(Clone, Debug)]
pub struct Header {
    pub metadata: Metadata,
    /// In file order.
    pub tensors: Vec<Arc<Stored>>,
    pub data_start: u64,
}

/// Reads and checks a header. `kind` is that of the error if the file is damaged.
pub fn read(input: &Arc<Input>, kind: ErrorKind) -> Result<Header> {
    let path = input.path().display();
    let damaged = |why: &dyn fmt::Display| {
        Error::new(
            kind,
            format_args!("{path} is not a whole safetensors file: {why}; fetch or save it again"),
        )
    };
    let start = input.read(0, input.len().min(64) as usize)?;
    if let Some(what) = recognise(&start) {
        return Err(Error::new(kind, format_args!("{path} {what}")));
    }
    let length = start.first_chunk().map(|bytes| u64::from_le_bytes(*bytes));
    let length = length
        .filter(|length| *length <= input.len() - 8)
        .ok_or_else(|| damaged(&"it ends inside its header"))?;
    ensure!(
        length <= limits::HEADER_BYTES,
        Limit,
        "{path} has a header of {length} bytes, past the limit of {}",
        limits::HEADER_BYTES
    );
    let text = input.read(8, length as usize)?;
    // A tensor has four colons, and counting them is far quicker than parsing.
    ensure!(
        text.iter().filter(|byte| **byte == b':').count() <= 4 * limits::TENSORS,
        Limit,
        "{path} has more tensors than the limit of {}",
        limits::TENSORS
    );
    let mut json = serde_json::Deserializer::from_slice(&text);
    let parsed = json.deserialize_map(Entries).and_then(|entries| json.end().map(|()| entries));
    let (metadata, mut entries) = parsed.map_err(|error| damaged(&error))?;

    entries.sort_by_key(|(_, info)| info.data_offsets);

    let data_start = 8 + length;
    let mut tensors = Vec::with_capacity(entries.len());
    let mut position = 0;
    for (name, TensorInfo { dtype, shape, data_offsets: (begin, end) }) in entries {
        ensure!(
            shape.len() <= limits::AXES
                && shape.iter().all(|length| *length <= limits::AXIS_LENGTH),
            Limit,
            "{path}: the shape of {name} is past the limit of {} axes of up to {} elements",
            limits::AXES,
            limits::AXIS_LENGTH
        );
        let dtype = DType::from_safetensors(dtype)
            .ok_or_else(|| damaged(&format_args!("{name} has the unknown type {dtype}")))?;
        // An axis of length zero hides the others from the count of bytes, but not from later products.
        let solid: Vec<_> = shape.iter().map(|length| (*length).max(1)).collect();
        let bytes = dtype.bytes_for(&shape).filter(|bytes| {
            *bytes > 0
                || solid
                    .iter()
                    .try_fold(64_usize, |bits, length| bits.checked_mul(*length))
                    .is_some()
        });
        if begin != position || bytes.is_none() || bytes != end.checked_sub(begin) {
            return Err(damaged(&format_args!("the bytes given to {name} do not fit it")));
        }
        position = end;
        let offset = data_start.saturating_add(begin as u64);
        tensors.push(Arc::new(Stored { name, dtype, shape, input: input.clone(), offset }));
    }
    let (promised, found) = (data_start.saturating_add(position as u64), input.len());
    if promised != found {
        return Err(damaged(&format_args!(
            "its header describes {promised} bytes and it has {found}"
        )));
    }
    Ok(Header { metadata, tensors, data_start })
}

/// What is commonly found in the place of a safetensors file.
fn recognise(start: &[u8]) -> Option<&'static str> {
    if start.starts_with(b"version https://git-lfs") {
        Some("is a Git LFS pointer and not the weights; run `git lfs pull` in its repository")
    } else if start.starts_with(b"GGUF") {
        Some("is a GGUF file; use the safetensors release that it was converted from")
    } else {
        None
    }
}

/// Unlike a map, this sees a key that is given twice.
struct Entries;

impl<'de> Visitor<'de> for Entries {
    type Value = (Metadata, Vec<(String, TensorInfo)>);

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let (mut metadata, mut entries, mut seen) = (Metadata::new(), Vec::new(), HashSet::new());
        while let Some(key) = map.next_key::<String>()? {
            if !seen.insert(key.clone()) {
                return Err(de::Error::custom(format_args!("the key {key} is duplicated")));
            } else if key == "__metadata__" {
                metadata = map.next_value::<Option<_>>()?.unwrap_or_default();
            } else {
                entries.push((key, map.next_value()?));
            }
        }
        Ok((metadata, entries))
    }
}

/// The header of a file that holds `parts` in this order. It is padded to a multiple of 8 bytes,
/// or to exactly `preferred_len` if it fits that.
pub fn write(metadata: &Metadata, parts: &[Part], preferred_len: u64) -> Vec<u8> {
    let mut entries = Object::new();
    if !metadata.is_empty() {
        entries.insert("__metadata__".into(), json!(metadata));
    }
    let mut position = 0;
    for part in parts {
        let offsets = [position, position + part.bytes()];
        position = offsets[1];
        let entry =
            json!({"dtype": part.dtype.to_string(), "shape": part.shape, "data_offsets": offsets});
        entries.insert(part.name.clone(), entry);
    }
    let text = Value::Object(entries).to_string();
    let needed = 8 + text.len();
    let len = if needed as u64 <= preferred_len {
        preferred_len as usize
    } else {
        needed.next_multiple_of(8)
    };
    let mut header = [&(len as u64 - 8).to_le_bytes(), text.as_bytes()].concat();
    header.resize(len, b' ');
    header
}
