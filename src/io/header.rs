//! Safetensors headers, read and written without touching the data behind them.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use foldhash::{HashSet, HashSetExt};
use safetensors::tensor::TensorInfo;
use serde::de::{self, Deserializer, MapAccess, Visitor};
use serde_json::{Value, json};

use super::input::Input;
use super::json::Object;
use crate::common::dtype::DType;
use crate::common::error::{Error, ErrorKind, Result, ensure};
use crate::common::limits;
use crate::common::part::{Part, Shape};

/// The block of a usual file system. Tensors that move by a multiple of it can still share their
/// blocks with the file that they came from.
pub const BLOCK: u64 = 4096;

pub type Metadata = BTreeMap<String, String>;

/// Where a tensor's bytes are.
#[derive(Clone, Debug)]
pub struct Stored {
    /// Catalogs, steps and reports share it, as a model can have a million tensors.
    pub name: Arc<str>,
    pub dtype: DType,
    pub shape: Shape,
    pub input: Arc<Input>,
    /// From the start of the input.
    pub offset: u64,
}

impl Stored {
    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn part(&self) -> Part {
        Part { name: self.name.to_string(), dtype: self.dtype, shape: self.shape.to_vec() }
    }

    /// Reads from `offset` bytes into the tensor.
    pub fn read_at(&self, offset: u64, into: &mut [u8]) -> Result<()> {
        self.input.read_at(self.offset + offset, into)
    }

    /// A range of the tensor's bytes.
    pub fn read_range(&self, range: Range<usize>) -> Result<Vec<u8>> {
        let mut bytes = vec![0; range.len()];
        self.read_at(range.start as u64, &mut bytes).map(|()| bytes)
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

    drop(text);
    let mut names = HashSet::with_capacity(entries.len());
    if let Some(Entry { name, .. }) = entries.iter().find(|entry| !names.insert(&*entry.name)) {
        return Err(damaged(&format_args!("the key {name} is duplicated")));
    }
    drop(names);
    entries.sort_by_key(|entry| entry.bytes);

    let data_start = 8 + length;
    let mut tensors = Vec::with_capacity(entries.len());
    let mut position = 0;
    for Entry { name, dtype, shape, bytes: (begin, end) } in entries {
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
        let bits =
            shape.iter().try_fold(64_usize, |bits, length| bits.checked_mul(*length.max(&1)));
        let bytes = dtype.bytes_for(&shape).filter(|bytes| *bytes > 0 || bits.is_some());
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

/// How a file begins that only stands for one that Git LFS has not fetched.
pub const LFS_POINTER: &[u8] = b"version https://git-lfs";

/// What is commonly found in the place of a safetensors file.
fn recognise(start: &[u8]) -> Option<&'static str> {
    if start.starts_with(LFS_POINTER) {
        Some("is a Git LFS pointer and not the weights; run `git lfs pull` in its repository")
    } else if start.starts_with(b"GGUF") {
        Some("is a GGUF file; give its name the extension .gguf")
    } else {
        None
    }
}

struct Entry {
    name: Arc<str>,
    dtype: safetensors::Dtype,
    shape: Shape,
    bytes: (usize, usize),
}

/// Reads a header into a list. A map would hide a key that is given twice.
struct Entries;

impl<'de> Visitor<'de> for Entries {
    type Value = (Metadata, Vec<Entry>);

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let (mut metadata, mut entries) = (None, Vec::new());
        while let Some(key) = map.next_key::<String>()? {
            if key != "__metadata__" {
                let TensorInfo { dtype, shape, data_offsets: bytes } = map.next_value()?;
                entries.push(Entry { name: key.into(), dtype, shape: shape[..].into(), bytes });
            } else if metadata.replace(map.next_value::<Option<Metadata>>()?).is_some() {
                return Err(de::Error::custom(format_args!("the key {key} is duplicated")));
            }
        }
        Ok((metadata.flatten().unwrap_or_default(), entries))
    }
}

/// The header of a file that holds `parts` in this order. It is padded to a multiple of 8 bytes,
/// or else to `preferred_len` plus as few whole blocks of a file system as it needs.
pub fn write(metadata: &Metadata, parts: &[Part], preferred_len: Option<u64>) -> Vec<u8> {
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
    let len = match preferred_len.map(|len| len as usize) {
        Some(len) => len + needed.saturating_sub(len).next_multiple_of(BLOCK as usize),
        None => needed.next_multiple_of(8),
    };
    let mut header = [&(len as u64 - 8).to_le_bytes(), text.as_bytes()].concat();
    header.resize(len, b' ');
    header
}
