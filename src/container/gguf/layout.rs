//! Where each tensor of the result goes. Tensors keep their order, and new ones go last.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use super::{File, RECORD, SPLIT_FILES, SPLIT_NUMBER, SPLIT_TENSORS, locate, read, read_file};
use crate::codec::ggml;
use crate::common::error::{Result, ensure, error};
use crate::container::output::{Fused, Output, Shard, SideFiles, Weight};
use crate::io::gguf::metadata::{Metadata, Value};
use crate::io::gguf::{self, Tensor};
use crate::io::header::BLOCK;
use crate::io::staging::Kind;

const ONE_FILE: Kind = Kind::file("a GGUF model", gguf::EXTENSION, |path| {
    read_file(path).is_ok_and(|it| !gguf::is_adapter(&it.metadata)).then(Vec::new)
});
/// Several files can appear all at once only inside a folder.
const PARTS: Kind = Kind::folder("a folder with the parts of a GGUF model", parts_in, |_| false);

fn parts_in(folder: &Path) -> Option<Vec<PathBuf>> {
    let parts = read(&locate::locate(folder).ok()??).ok()?.shards;
    (parts.len() > 1).then(|| parts.into_iter().map(PathBuf::from).collect())
}

/// A split base gives a folder of the same parts, unless the output is named as one GGUF file.
pub fn lay_out(files: &[File], fused: Fused) -> Result<Output> {
    let name = locate::file_name(fused.destination);
    ensure!(
        locate::split_name(&name).is_none(),
        Destination,
        "the output {name} is named like one part of a model; name it NAME.gguf for one file or, if the base is split, give a folder for the parts"
    );
    let mut metadata =
        fused.config.and_then(|it| it.metadata()).unwrap_or(&files[0].metadata).clone();
    if let Some(record) = fused.record {
        metadata.set(RECORD, Value::of_text(record));
    }
    let count = fused.weights.len();
    let mut weights: BTreeMap<_, _> = fused.weights.into_iter().map(|it| (it.name, it)).collect();
    let of_file = |file: &File| {
        Vec::from_iter(file.tensors.iter().filter_map(|(it, _)| weights.remove(&*it.name)))
    };
    let mut contents: Vec<_> = files.iter().map(of_file).collect();
    contents[files.len() - 1].extend(weights.into_values());

    let is_split = files.len() > 1 && !gguf::has_extension(&name);
    let kind = if is_split { PARTS } else { ONE_FILE };
    let side = SideFiles { warnings: fused.side.warnings, ..SideFiles::default() };
    let mut output = Output { kind, shards: Vec::new(), places: HashMap::new(), side };
    if !is_split {
        let is_of_split = |key: &str| [SPLIT_NUMBER, SPLIT_FILES, SPLIT_TENSORS].contains(&key);
        metadata.retain(|key| files.len() == 1 || !is_of_split(key));
        if metadata.get(SPLIT_TENSORS).is_some() {
            metadata.set(SPLIT_TENSORS, Value::of_i32(count as i32));
        }
        add_file(&mut output, name, &files[0], metadata, contents.into_iter().flatten().collect())?;
        return Ok(output);
    }
    for (at, (file, weights)) in files.iter().zip(contents).enumerate() {
        let mut own = if at == 0 { &metadata } else { &file.metadata }.clone();
        own.set(SPLIT_TENSORS, Value::of_i32(count as i32));
        add_file(&mut output, locate::file_name(&file.path), file, own, weights)?;
    }
    Ok(output)
}

/// `base` is the file that its first tensors come from.
fn add_file(
    output: &mut Output,
    name: String,
    base: &File,
    mut metadata: Metadata,
    all: Vec<Weight>,
) -> Result<()> {
    let tensor = |Weight { name, storage, shape }| {
        let type_id = ggml::id(storage)
            .ok_or_else(|| error!(Unsupported, "a GGUF file cannot hold {name} as {storage}"))?;
        let tensor = Tensor { name: name.into(), type_id, shape: shape.into(), offset: 0 };
        Ok((tensor, storage.bytes(shape)))
    };
    let mut tensors: Vec<_> = all.into_iter().map(tensor).collect::<Result<_>>()?;
    if let Some(record) = metadata.text(RECORD) {
        // The data must follow the header at once, so it is spaces after the record that make it
        // move by whole blocks. Both starts are aligned, and so the header grows by just as much.
        let start = gguf::write(&metadata, &mut tensors).0.len() as u64;
        let spaces = " ".repeat((base.data_start.wrapping_sub(start) % BLOCK) as usize);
        metadata.set(RECORD, Value::of_text(&[record, &spaces].concat()));
    }
    let (header, len) = gguf::write(&metadata, &mut tensors);
    for (Tensor { name, offset, .. }, _) in tensors {
        output.places.insert(name, (output.shards.len(), header.len() as u64 + offset));
    }
    output.shards.push(Shard { name, header, len });
    Ok(())
}
