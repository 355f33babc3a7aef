//! Hashes that tell sets of tensors apart, from a few samples of each. Training changes nearly every
//! value of a tensor that it changes at all, so samples are enough, and cost next to nothing.
//!
//! Records store these hashes, so nothing here may change within a version of the record.

use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use crate::common::error::Result;
use crate::common::threads;
use crate::io::header::Stored;

/// How many tensors are sampled at most.
const TENSORS: usize = 2048;
/// The bytes that are read at the start of a tensor, in its middle and at its end.
const SAMPLE: usize = 256;

/// The fingerprint of these tensors. It does not depend on their order, or on the files that hold them.
pub fn of<'a>(tensors: impl Iterator<Item = &'a Stored>, threads: Option<usize>) -> Result<String> {
    // An order by name would take all samples from the first layers of a large model.
    let mut tensors: Vec<_> = tensors.map(|it| (xxh3_64(it.name.as_bytes()), it)).collect();
    tensors.sort_unstable_by_key(|(hash, tensor)| (*hash, &tensor.name));
    let sampled = &tensors[..tensors.len().min(TENSORS)];
    let threads = threads::count(threads).min(sampled.len());
    let samples = threads::filter_map(threads, sampled.iter(), |(_, it)| sample(it).map(Some))?;

    let mut hash = Xxh3::new();
    hash.update(&(tensors.len() as u64).to_le_bytes());
    samples.iter().for_each(|sample| hash.update(sample));
    Ok(format!("{:016x}", hash.digest()))
}

/// The fingerprint of a sorted list of names.
pub fn of_names<'a>(names: impl Iterator<Item = &'a str>) -> String {
    let mut hash = Xxh3::new();
    for name in names {
        hash.update(name.as_bytes());
        hash.update(b"\0");
    }
    format!("{:016x}", hash.digest())
}

fn sample(tensor: &Stored) -> Result<Vec<u8>> {
    let shape: Vec<_> = tensor.shape.iter().map(usize::to_string).collect();
    let mut sample =
        format!("{}\0{}\0{}\0", tensor.name, tensor.dtype, shape.join(",")).into_bytes();
    let len = tensor.part().bytes() as usize;
    if len <= 3 * SAMPLE {
        sample.extend(tensor.read_range(0..len)?);
    } else {
        for start in [0, (len - SAMPLE) / 2, len - SAMPLE] {
            sample.extend(tensor.read_range(start..start + SAMPLE)?);
        }
    }
    Ok(sample)
}
