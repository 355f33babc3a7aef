//! The format since torch 1.6: an uncompressed zip, with a record for the pickle and each storage.

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use rawzip::{CompressionMethod, ZipLocator};

use super::pickle::{self, truncated};
use super::storages;
use crate::common::error::{Result, ensure};
use crate::io::header::Stored;
use crate::io::input::Input;

/// How the header before each record begins.
const SIGNATURE: &[u8] = b"PK\x03\x04";
const PICKLE: &str = "data.pkl";

/// The records whose checksums are compared.
#[derive(Clone, Copy, PartialEq)]
pub enum Checked {
    All,
    Pickle,
}

pub fn begins(start: &[u8]) -> bool {
    // A safetensors file begins with its header's length, whose bytes can happen to be a zip's
    // signature. Its ninth byte is then the brace that opens the header.
    start.starts_with(SIGNATURE) && start.get(8) != Some(&b'{')
}

pub fn tensors(input: &Arc<Input>, checked: Checked) -> Result<Vec<Arc<Stored>>> {
    let records = records(input, checked)?;
    let record = |name: &str| {
        let found = records.get(name.as_bytes()).cloned();
        found.ok_or_else(|| truncated(format_args!("it has no {name}")))
    };
    let read = |record: Range<u64>| input.read(record.start, (record.end - record.start) as usize);
    if let Ok(order) = record("byteorder") {
        ensure!(
            order.end - order.start == 6 && read(order)? == b"little",
            Unsupported,
            "it was saved on a big-endian machine; load it in torch on this one, and save it again"
        );
    }
    let pickle = read(record(PICKLE)?)?;
    let views = pickle::state_dict(&mut &pickle[..])?.views;
    storages::tensors(input, views, |key| record(&format!("data/{key}")))
}

impl rawzip::ReaderAt for Input {
    fn read_at(&self, into: &mut [u8], offset: u64) -> io::Result<usize> {
        let len = self.len().saturating_sub(offset).min(into.len() as u64) as usize;
        Input::read_at(self, offset.min(self.len()), &mut into[..len]).map_err(io::Error::other)?;
        Ok(len)
    }
}

/// A record's path within the archive's one folder.
fn name_of(path: &[u8]) -> &[u8] {
    path.splitn(2, |byte| *byte == b'/').last().unwrap_or_default()
}

/// Where each record's bytes are, by its name.
fn records(input: &Input, checked: Checked) -> Result<HashMap<Vec<u8>, Range<u64>>> {
    let mut buffer = vec![0; rawzip::RECOMMENDED_BUFFER_SIZE];
    let archive = ZipLocator::new().locate_in_reader(input, &mut buffer, input.len());
    let archive = archive.map_err(|(_, error)| truncated(error))?;
    let (mut entries, mut records) = (archive.entries(&mut buffer), HashMap::new());
    let mut unclaimed = input.len();
    while let Some(header) = entries.next_entry().map_err(truncated)? {
        ensure!(
            header.compression_method() == CompressionMethod::STORE,
            Unsupported,
            "it is a compressed zip, which torch.save does not write; unpack it, or save it again"
        );
        let entry = archive.get_entry(header.wayfinder()).map_err(truncated)?;
        let (start, end) = entry.compressed_data_range();
        let rest = end.checked_sub(start).and_then(|len| unclaimed.checked_sub(len));
        unclaimed =
            rest.filter(|_| end <= input.len()).ok_or_else(|| truncated("records overlap"))?;
        let name = name_of(header.file_path().as_ref()).to_vec();
        let is_pickle = name == PICKLE.as_bytes();
        if is_pickle {
            pickle::check_len(end - start)?;
        }
        // torch can be told to leave the checksums out.
        if header.crc32() != 0 && (is_pickle || checked == Checked::All) {
            let reader = entry.verifying_reader(entry.reader());
            io::copy(&mut io::BufReader::with_capacity(1 << 18, reader), &mut io::sink())
                .map_err(truncated)?;
        }
        if records.insert(name, start..end).is_some() {
            return Err(truncated("two records have one name"));
        }
    }
    Ok(records)
}

/// Finds the pickle without the directory at the file's end. Torch writes it before any storage.
#[cfg(feature = "hub-client")]
pub fn skip_to_pickle(rest: &mut &[u8]) -> Result<()> {
    let start = std::mem::take(rest);
    let pickle_at = |at: usize| {
        // The header ends with the lengths of the path and the padding that follow it.
        let (header, after) = start[at..].strip_prefix(SIGNATURE)?.split_first_chunk::<26>()?;
        let [path, padding] =
            [22, 24].map(|at| usize::from(u16::from_le_bytes([header[at], header[at + 1]])));
        after.get(path + padding..).filter(|_| after[..path].ends_with(PICKLE.as_bytes()))
    };
    *rest = (0..start.len()).find_map(pickle_at).ok_or_else(|| {
        crate::common::error::error!(
            Unsupported,
            "it does not begin with its {PICKLE}; fetch the model with `hf download`, and give its folder"
        )
    })?;
    Ok(())
}
