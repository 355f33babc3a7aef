//! The files of `torch.save`, built byte by byte.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;

use lorafuse::{DType, Tensor};
use serde_json::json;

use super::{Folder, Model};

pub const ORDERED_DICT: &[u8] = b"ccollections\nOrderedDict\n)R";
/// The three pickles that a file in the legacy format begins with.
pub const LEGACY: &[u8] =
    b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.\x80\x02M\xe9\x03.\x80\x02}.";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    Zip,
    Legacy,
}

pub fn text(text: &str) -> Vec<u8> {
    [b"X", &(text.len() as u32).to_le_bytes()[..], text.as_bytes()].concat()
}

pub fn numbers(numbers: &[i32]) -> Vec<u8> {
    numbers.iter().flat_map(|number| [&b"J"[..], &number.to_le_bytes()].concat()).collect()
}

pub fn zip(records: &[(&str, &[u8])]) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut archive = rawzip::ZipArchiveWriter::new(&mut bytes);
    for (name, data) in records {
        let name = format!("archive/{name}");
        let (mut entry, config) = archive.new_file(name.as_str()).start().unwrap();
        let mut writer = config.wrap(&mut entry);
        writer.write_all(data).unwrap();
        let (_, descriptor) = writer.finish().unwrap();
        entry.finish(descriptor).unwrap();
    }
    archive.finish().unwrap();
    bytes
}

/// A state dict of vectors and matrices. Equal tensors share a storage, every storage begins with a
/// spare value, and the matrices inside layers are stored by columns.
pub fn file<'a>(
    format: Format,
    tensors: impl IntoIterator<Item = (&'a String, &'a Tensor)>,
) -> Vec<u8> {
    let (mut pickle, mut storages) = ([b"\x80\x02", ORDERED_DICT, b"("].concat(), Vec::new());
    for (name, tensor) in tensors {
        let (size, shape) = (tensor.dtype().bits() / 8, tensor.shape());
        let values: Vec<_> = tensor.bytes().chunks(size).collect();
        let (strides, order): (_, Vec<_>) = match *shape {
            [rows, cols] if name.contains(".layers.") => {
                (vec![1, rows], (0..rows * cols).map(|at| at % rows * cols + at / rows).collect())
            }
            _ => ([&shape[1..], &[1]].concat(), (0..values.len()).collect()),
        };
        let stored = order.into_iter().flat_map(|at| values[at].iter().copied());
        let storage = (values.len() + 1, Vec::from_iter(vec![7; size].into_iter().chain(stored)));
        let key = storages.iter().position(|it| *it == storage).unwrap_or_else(|| {
            storages.push(storage);
            storages.len() - 1
        });
        let classes = [(DType::F32, "Float"), (DType::BF16, "BFloat16"), (DType::U8, "Byte")];
        let (_, class) = classes.into_iter().find(|it| it.0 == tensor.dtype()).unwrap();
        let counts = |all: &[usize]| numbers(&Vec::from_iter(all.iter().map(|it| *it as i32)));
        let parts: [&[u8]; 15] = [
            &text(name),
            b"ctorch._utils\n_rebuild_tensor_v2\n((",
            &text("storage"),
            &format!("ctorch\n{class}Storage\n").into_bytes(),
            &text(&key.to_string()),
            &text("cpu"),
            &counts(&[values.len() + 1]),
            if format == Format::Legacy { b"N" } else { b"" },
            b"tQK\x01(",
            &counts(shape),
            b"t(",
            &counts(&strides),
            b"t\x89",
            ORDERED_DICT,
            b"tR",
        ];
        pickle.extend(parts.concat());
    }
    pickle.extend(b"u.");
    // The order of the storages in the file is not that of their tensors.
    let storages = storages.iter().enumerate().rev();
    if format == Format::Zip {
        let named: Vec<_> = storages.map(|(key, it)| (format!("data/{key}"), &it.1[..])).collect();
        let records = named.iter().map(|(name, bytes)| (&**name, *bytes));
        return zip(&Vec::from_iter([("data.pkl", &pickle[..])].into_iter().chain(records)));
    }
    let keys: Vec<_> = storages.clone().flat_map(|(key, _)| text(&key.to_string())).collect();
    let mut file = [LEGACY, &pickle, b"\x80\x02](", &keys, b"e."].concat();
    for (_, (count, bytes)) in storages {
        file.extend((*count as u64).to_le_bytes().iter().chain(bytes));
    }
    file
}

/// A checkpoint in `pytorch_model.bin`.
pub fn single(model: &Model, format: Format) -> Folder {
    let folder = Folder::new();
    folder.write("config.json", model.config.to_string());
    folder.write("pytorch_model.bin", file(format, &model.tensors));
    folder
}

/// A checkpoint with an index. Layer `N` is in `pytorch_model-N.bin`, and the rest in
/// `pytorch_model-ends.bin`.
pub fn sharded(model: &Model, format: Format) -> Folder {
    let shard_of = |name: &str| {
        let layer = name.strip_prefix("model.layers.").and_then(|rest| rest.split('.').next());
        format!("pytorch_model-{}.bin", layer.unwrap_or("ends"))
    };
    let map: BTreeMap<_, _> = model.tensors.keys().map(|name| (name, shard_of(name))).collect();
    let folder = Folder::new();
    for shard in BTreeSet::from_iter(map.values()) {
        folder.write(shard, file(format, model.tensors.iter().filter(|it| map[it.0] == *shard)));
    }
    folder.write("config.json", model.config.to_string());
    folder.write("pytorch_model.bin.index.json", json!({"weight_map": map}).to_string());
    folder
}
