//! What `torch.save` writes: a pickle that describes tensors, and the storages that they are views
//! of. `zip` and `legacy` know the two ways in which a file holds those.

mod legacy;
mod pickle;
mod storages;
mod zip;

use std::fmt::Display;
use std::sync::Arc;

use super::header::Stored;
use super::input::Input;
use crate::common::error::{Error, ErrorKind, Result};
use zip::Checked;

/// So many bytes tell a file's format.
const SIGNATURE_BYTES: u64 = 32;

/// The tensors of an adapter or a side file, or `None` if the file is not torch's. Every checksum is
/// compared.
pub fn read(input: &Arc<Input>) -> Result<Option<Vec<Arc<Stored>>>> {
    tensors(input, Checked::All).map_err(|error| match error.kind() {
        ErrorKind::InvalidCheckpoint => Error::new(ErrorKind::InvalidAdapter, error.marked()),
        _ => error,
    })
}

/// The same for a model's weights, whose values are not read. Torch compares no checksums either.
pub fn read_shard(input: &Arc<Input>) -> Result<Option<Vec<Arc<Stored>>>> {
    tensors(input, Checked::Pickle)
}

fn tensors(input: &Arc<Input>, checked: Checked) -> Result<Option<Vec<Arc<Stored>>>> {
    let start = input.read(0, input.len().min(SIGNATURE_BYTES) as usize)?;
    let tensors = if legacy::begins(&start) {
        legacy::tensors(input)
    } else if zip::begins(&start) {
        zip::tensors(input, checked)
    } else {
        return Ok(None);
    };
    tensors.map(Some).map_err(|error| within(error, input.path().display()))
}

/// Errors in reading name the file already.
fn within(error: Error, file: impl Display) -> Error {
    let kinds = [ErrorKind::InvalidCheckpoint, ErrorKind::Unsupported, ErrorKind::Limit];
    if kinds.contains(&error.kind()) { error.within(file) } else { error }
}

/// The start and the length of a file that describes the same tensors as the file `name`, and has a
/// hole for their values. Only the start of that file is read.
///
/// A zip has a header before each storage, so the outline of one is in the legacy format.
#[cfg(feature = "hub-client")]
pub fn outline(
    name: &str,
    len: u64,
    first_bytes: &dyn Fn(u64) -> Result<Vec<u8>>,
) -> Result<(Vec<u8>, u64)> {
    let outline = pickle::at_start(len, first_bytes, |rest| {
        let start = *rest;
        if zip::begins(start) {
            zip::skip_to_pickle(rest)?;
            return legacy::outline(rest, len);
        } else if legacy::begins(start) {
            legacy::describe(rest)?;
        }
        // If the file is not torch's, opening its outline will say so.
        Ok((start.to_vec(), len))
    });
    outline.map_err(|error| within(error, name))
}
