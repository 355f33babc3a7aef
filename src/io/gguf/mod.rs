//! GGUF headers, read and written without touching the data behind them.
//!
//! Source: `docs/gguf.md` of ggml, and the checks in its `gguf.cpp`.

pub mod metadata;

use std::collections::HashSet;
use std::fmt::Display;

use super::header::LFS_POINTER;
use super::input::Input;
use crate::common::error::{Error, ErrorKind, Result, ensure, error};
use crate::common::limits;
use crate::common::part::Shape;
use metadata::{Metadata, Value, types};

pub const EXTENSION: &str = "gguf";
/// The key that says what a file holds, and its value for an adapter.
pub const TYPE: &str = "general.type";
pub const ADAPTER: &str = "adapter";
const MAGIC: &[u8; 4] = b"GGUF";
const VERSION: u32 = 3;
const ALIGNMENT: &str = "general.alignment";
const USUAL_ALIGNMENT: u64 = 32;
/// ggml has four, and the files of video models have a convolution with one more.
const AXES: u32 = 5;

/// One entry of the table of tensors.
#[derive(Clone, Debug)]
pub struct Tensor {
    pub name: String,
    /// ggml's number for its type.
    pub type_id: u32,
    /// Of its values, with the slowest axis first. The file lists the axes the other way round.
    pub shape: Shape,
    /// From the start of the data.
    pub offset: u64,
}

#[derive(Debug)]
pub struct Header {
    pub metadata: Metadata,
    pub tensors: Vec<Tensor>,
    pub data_start: u64,
}

pub fn has_extension(name: &str) -> bool {
    name.rsplit_once('.').is_some_and(|(_, ending)| ending.eq_ignore_ascii_case(EXTENSION))
}

/// Whether a file starts as a GGUF file does, or is named as one. Ollama's have no extension.
pub fn is_meant(input: &Input) -> bool {
    has_extension(&input.path().to_string_lossy())
        || input.read(0, MAGIC.len()).is_ok_and(|start| start == MAGIC)
}

pub fn is_adapter(metadata: &Metadata) -> bool {
    metadata.text(TYPE) == Some(ADAPTER)
}

/// What the data and every tensor in it start at a multiple of.
pub fn alignment(metadata: &Metadata) -> u64 {
    metadata.count(ALIGNMENT).unwrap_or(USUAL_ALIGNMENT)
}

/// The error for a file that is not as the format demands.
pub fn damaged(input: &Input, kind: ErrorKind, why: impl Display) -> Error {
    let path = input.path().display();
    Error::new(kind, format_args!("{path} is not a whole GGUF file: {why}; fetch or save it again"))
}

/// Reads and checks a header. `kind` is that of the error if the file is damaged. The caller knows
/// the sizes of the types, and so has to check that the tensors lie within the file.
pub fn read(input: &Input, kind: ErrorKind) -> Result<Header> {
    let mut reader = Reader { input, kind, bytes: Vec::new(), position: 0 };
    reader.check_start()?;
    let tensor_count = reader.count("tensors", limits::TENSORS)?;
    let key_count = reader.count("keys", limits::GGUF_KEYS)?;
    // Nothing is reserved for a count, so memory follows the bytes that are really there.
    let (mut metadata, mut tensors) = (Metadata::default(), Vec::new());
    for _ in 0..key_count {
        metadata.0.push((reader.name()?, reader.value()?));
    }
    for _ in 0..tensor_count {
        tensors.push(reader.tensor()?);
    }
    let names = tensors.iter().map(|tensor| tensor.name.as_str());
    if let Some(name) = duplicate(metadata.keys()).or_else(|| duplicate(names)) {
        return Err(reader.damaged(format_args!("the name {name} is duplicated")));
    }
    let alignment = alignment(&metadata);
    let is_u32 = metadata.get(ALIGNMENT).is_none_or(|value| value.type_id == types::U32);
    if !is_u32 || !alignment.is_power_of_two() || alignment > limits::GGUF_ALIGNMENT {
        let limit = limits::GGUF_ALIGNMENT;
        return Err(reader.damaged(format!("{ALIGNMENT} is not a u32 power of two up to {limit}")));
    }
    let data_start = (reader.position as u64).next_multiple_of(alignment);
    Ok(Header { metadata, tensors, data_start })
}

fn duplicate<'a>(mut names: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let mut seen = HashSet::new();
    names.find(|name| !seen.insert(*name))
}

/// A header does not state its length, so it is read in growing pieces.
struct Reader<'a> {
    input: &'a Input,
    kind: ErrorKind,
    /// The start of the file.
    bytes: Vec<u8>,
    position: usize,
}

impl Reader<'_> {
    fn damaged(&self, why: impl Display) -> Error {
        damaged(self.input, self.kind, why)
    }

    fn past_limit(&self, what: impl Display, limit: impl Display) -> Error {
        error!(Limit, "{} has {what}, past the limit of {limit}", self.input.path().display())
    }

    fn take(&mut self, len: u64) -> Result<&[u8]> {
        const PIECE: u64 = 1 << 18;
        let end = len.saturating_add(self.position as u64);
        if end > self.input.len() {
            return Err(self.damaged("it ends inside its header"));
        } else if end > limits::HEADER_BYTES {
            let what = format_args!("a header of at least {end} bytes");
            return Err(self.past_limit(what, limits::HEADER_BYTES));
        }
        let held = self.bytes.len();
        if end > held as u64 {
            self.bytes.resize(end.next_multiple_of(PIECE).min(self.input.len()) as usize, 0);
            self.input.read_at(held as u64, &mut self.bytes[held..])?;
        }
        let start = std::mem::replace(&mut self.position, end as usize);
        Ok(&self.bytes[start..self.position])
    }

    fn u32(&mut self) -> Result<u32> {
        self.take(4).map(bytemuck::pod_read_unaligned)
    }

    fn u64(&mut self) -> Result<u64> {
        self.take(8).map(bytemuck::pod_read_unaligned)
    }

    fn count(&mut self, noun: &str, limit: usize) -> Result<u64> {
        let count = self.u64()?;
        if count > limit as u64 {
            return Err(self.past_limit(format_args!("{count} {noun}"), limit));
        }
        Ok(count)
    }

    fn check_start(&mut self) -> Result<()> {
        let path = self.input.path().display();
        if self.input.read(0, LFS_POINTER.len()).is_ok_and(|start| start == LFS_POINTER) {
            let what =
                "is a Git LFS pointer and not the weights; run `git lfs pull` in its repository";
            return Err(Error::new(self.kind, format_args!("{path} {what}")));
        } else if self.take(4)? != MAGIC {
            return Err(self.damaged("it does not start with GGUF"));
        }
        let version = self.u32()?;
        ensure!(
            version.swap_bytes() > VERSION || version == 0,
            Unsupported,
            "{path} is big-endian; convert it with gguf-py's gguf-convert-endian"
        );
        // Version 3 only added the big-endian form.
        ensure!(
            (2..=VERSION).contains(&version),
            Unsupported,
            "{path} is in version {version} of GGUF, and only versions 2 and 3 are read; convert the model again"
        );
        Ok(())
    }

    fn name(&mut self) -> Result<String> {
        let len = self.count("bytes in one name", limits::GGUF_NAME_BYTES)?;
        let name = String::from_utf8(self.take(len)?.into());
        name.map_err(|_| self.damaged("a name is not UTF-8"))
    }

    fn value(&mut self) -> Result<Value> {
        let type_id = self.u32()?;
        let start = self.position;
        self.skip(type_id, 1, 0)?;
        Ok(Value { type_id, bytes: self.bytes[start..self.position].into() })
    }

    /// Passes over `count` values of one type, which lie inside `depth` arrays.
    fn skip(&mut self, type_id: u32, count: u64, depth: usize) -> Result<()> {
        match (types::size(type_id), type_id) {
            (Some(size), _) => self.take(count.saturating_mul(size as u64)).map(drop),
            (None, types::STRING) => (0..count).try_for_each(|_| {
                let len = self.u64()?;
                self.take(len).map(drop)
            }),
            (None, types::ARRAY) if depth == limits::GGUF_DEPTH => {
                Err(self.past_limit("arrays that are nested", format_args!("{depth} levels")))
            }
            (None, types::ARRAY) => (0..count).try_for_each(|_| {
                let item_type = self.u32()?;
                let items = self.count("items in one array", limits::GGUF_ITEMS)?;
                self.skip(item_type, items, depth + 1)
            }),
            (None, _) => Err(self.damaged(format_args!("a value has the unknown type {type_id}"))),
        }
    }

    fn tensor(&mut self) -> Result<Tensor> {
        let (name, axes) = (self.name()?, self.u32()?);
        if axes > AXES {
            return Err(self.damaged(format_args!("{name} has {axes} axes")));
        }
        let lengths = (0..axes).map(|_| self.count("values along one axis", limits::AXIS_LENGTH));
        let mut shape: Shape = lengths.map(|length| Ok(length? as usize)).collect::<Result<_>>()?;
        shape.reverse();
        // An axis of length zero hides the others from the count of bytes, but not from later products.
        if shape.iter().try_fold(64_usize, |bits, it| bits.checked_mul(*it.max(&1))).is_none() {
            return Err(self.damaged(format_args!("the size of {name} overflows")));
        }
        Ok(Tensor { name, shape, type_id: self.u32()?, offset: self.u64()? })
    }
}

/// Gives each tensor, which comes with its size, the offset that llama.cpp demands: the padded sum
/// of those before it. Returns the padded header, and the length of the whole file.
pub fn write(metadata: &Metadata, tensors: &mut [(Tensor, u64)]) -> (Vec<u8>, u64) {
    fn put_name(header: &mut Vec<u8>, name: &str) {
        header.extend((name.len() as u64).to_le_bytes());
        header.extend(name.as_bytes());
    }
    let mut header = [*MAGIC, VERSION.to_le_bytes()].concat();
    header.extend((tensors.len() as u64).to_le_bytes());
    header.extend((metadata.0.len() as u64).to_le_bytes());
    for (key, value) in &metadata.0 {
        put_name(&mut header, key);
        header.extend(value.type_id.to_le_bytes());
        header.extend_from_slice(&value.bytes);
    }
    let (alignment, mut end) = (alignment(metadata), 0);
    for (tensor, bytes) in tensors {
        tensor.offset = end;
        end += bytes.next_multiple_of(alignment);
        put_name(&mut header, &tensor.name);
        header.extend((tensor.shape.len() as u32).to_le_bytes());
        header.extend(tensor.shape.iter().rev().flat_map(|length| (*length as u64).to_le_bytes()));
        header.extend(tensor.type_id.to_le_bytes());
        header.extend(tensor.offset.to_le_bytes());
    }
    header.resize(header.len().next_multiple_of(alignment as usize), 0);
    let len = header.len() as u64 + end;
    (header, len)
}
