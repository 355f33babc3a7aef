//! What `torch.save` writes: an uncompressed zip of one pickle and the storages that it refers to.

mod pickle;

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;
use std::{fmt, io};

use rawzip::{CompressionMethod, ZipLocator};

use super::header::Stored;
use super::input::Input;
use crate::common::error::{Error, Result, bail, ensure, error};
use crate::common::limits;
use pickle::View;

/// The pickled magic number that the format before torch 1.6 has after its protocol.
const LEGACY: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46";

/// The tensors, or `None` if the file is not torch's.
pub fn read(input: &Arc<Input>) -> Result<Option<Vec<Arc<Stored>>>> {
    let (path, start) = (input.path().display(), input.read(0, input.len().min(9) as usize)?);
    ensure!(
        !start.get(2..).is_some_and(|rest| rest.starts_with(LEGACY)),
        Unsupported,
        "{path} is in the legacy format of torch 1.5 and earlier; load it in torch and save it again"
    );
    // A safetensors file begins with its header's length, whose bytes can happen to be a zip's
    // signature. Its ninth byte is then the brace that opens the header.
    if !start.starts_with(b"PK\x03\x04") || start.get(8) == Some(&b'{') {
        return Ok(None);
    }
    tensors(input).map(Some).map_err(|error| error.within(path))
}

fn damaged(why: impl fmt::Display) -> Error {
    error!(InvalidAdapter, "it is truncated or damaged ({why}); fetch or save it again")
}

impl rawzip::ReaderAt for Input {
    fn read_at(&self, into: &mut [u8], offset: u64) -> io::Result<usize> {
        let len = self.len().saturating_sub(offset).min(into.len() as u64) as usize;
        Input::read_at(self, offset.min(self.len()), &mut into[..len]).map_err(io::Error::other)?;
        Ok(len)
    }
}

/// Where each record's bytes are, by its path within the archive's one folder.
fn records(input: &Input) -> Result<HashMap<Vec<u8>, Range<u64>>> {
    let mut buffer = vec![0; rawzip::RECOMMENDED_BUFFER_SIZE];
    let archive = ZipLocator::new().locate_in_reader(input, &mut buffer, input.len());
    let archive = archive.map_err(|(_, error)| damaged(error))?;
    let (mut entries, mut records) = (archive.entries(&mut buffer), HashMap::new());
    let mut unclaimed = input.len();
    while let Some(header) = entries.next_entry().map_err(damaged)? {
        ensure!(
            header.compression_method() == CompressionMethod::STORE,
            Unsupported,
            "it is a compressed zip, which torch.save does not write; unpack it, or save it again"
        );
        let entry = archive.get_entry(header.wayfinder()).map_err(damaged)?;
        let (start, end) = entry.compressed_data_range();
        let rest = end.checked_sub(start).and_then(|len| unclaimed.checked_sub(len));
        unclaimed =
            rest.filter(|_| end <= input.len()).ok_or_else(|| damaged("records overlap"))?;
        // torch can be told to leave the checksums out.
        if header.crc32() != 0 {
            let reader = entry.verifying_reader(entry.reader());
            io::copy(&mut io::BufReader::with_capacity(1 << 18, reader), &mut io::sink())
                .map_err(damaged)?;
        }
        let path = header.file_path();
        let name = path.as_ref().splitn(2, |byte| *byte == b'/').last().unwrap_or_default();
        if records.insert(name.to_vec(), start..end).is_some() {
            return Err(damaged("two records have one name"));
        }
    }
    Ok(records)
}

fn tensors(input: &Arc<Input>) -> Result<Vec<Arc<Stored>>> {
    let records = records(input)?;
    let record = |name: &str| {
        records.get(name.as_bytes()).ok_or_else(|| damaged(format_args!("it has no {name}")))
    };
    let read = |record: &Range<u64>| input.read(record.start, (record.end - record.start) as usize);
    if let Ok(order) = record("byteorder") {
        ensure!(
            order.end - order.start == 6 && read(order)? == b"little",
            Unsupported,
            "it was saved on a big-endian machine; load it in torch on this one, and save it again"
        );
    }
    let pickle = record("data.pkl")?;
    ensure!(
        pickle.end - pickle.start <= limits::PICKLE_BYTES,
        Limit,
        "its pickle is past the limit of {} bytes",
        limits::PICKLE_BYTES
    );
    let pickle = read(pickle)?;

    let (mut tensors, mut seen, mut file) = (Vec::new(), HashSet::new(), Vec::new());
    let mut allowance = input.len().saturating_mul(limits::PICKLE_COPIES);
    for (name, view) in pickle::state_dict(&pickle)? {
        if !seen.insert(name) || view.storage.len() > 64 {
            return Err(damaged(format_args!("the entry {name} is repeated or malformed")));
        }
        let storage = record(&format!("data/{}", view.storage))?;
        let size = view.dtype.bits() / 8;
        let fits =
            view.end().is_some_and(|end| end as u64 <= (storage.end - storage.start) / size as u64)
                && view.shape.iter().all(|length| *length <= limits::AXIS_LENGTH);
        let Some(bytes) = view.dtype.bytes_for(&view.shape).filter(|_| fits) else {
            return Err(damaged(format_args!("{name} reaches past its storage")));
        };
        let first = storage.start + (view.offset * size) as u64;
        let (input, offset) = if bytes == 0 || view.is_contiguous() {
            (input.clone(), first)
        } else {
            let Some(rest) = allowance.checked_sub(bytes as u64) else {
                bail!(
                    Limit,
                    "its strided tensors are past the limit of {} times its size; make them contiguous before saving",
                    limits::PICKLE_COPIES
                );
            };
            // Read once, since many views may each span one large storage.
            if file.is_empty() {
                file = read(&(0..input.len()))?;
            }
            allowance = rest;
            (Arc::new(Input::in_memory(input.path(), view.gather(&file[first as usize..]))), 0)
        };
        let View { dtype, shape, .. } = view;
        tensors.push(Arc::new(Stored {
            name: name.into(),
            dtype,
            shape: shape.into(),
            input,
            offset,
        }));
    }
    Ok(tensors)
}

impl View<'_> {
    /// From the last axis to the first: the length and the stride.
    fn axes(&self) -> impl Iterator<Item = (usize, usize)> {
        self.shape.iter().copied().zip(self.strides.iter().copied()).rev()
    }

    /// How many elements the storage must have.
    fn end(&self) -> Option<usize> {
        if self.shape.contains(&0) {
            return Some(self.offset);
        }
        let reach = |end: usize, (length, stride): (usize, usize)| {
            end.checked_add((length - 1).checked_mul(stride)?)
        };
        self.axes().try_fold(self.offset.checked_add(1)?, reach)
    }

    fn is_contiguous(&self) -> bool {
        let next = |run, (length, stride)| (length == 1 || stride == run).then_some(run * length);
        self.axes().try_fold(1, next).is_some()
    }

    /// The values in row-major order, from bytes that start at the first of them.
    fn gather(&self, bytes: &[u8]) -> Vec<u8> {
        let (size, count) = (self.dtype.bits() / 8, self.shape.iter().product::<usize>());
        let mut gathered = Vec::with_capacity(count * size);
        for index in 0..count {
            let place = |(rest, at), (length, stride)| (rest / length, at + rest % length * stride);
            let (_, at): (usize, usize) = self.axes().fold((index, 0), place);
            gathered.extend_from_slice(&bytes[at * size..][..size]);
        }
        gathered
    }
}
