use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use lorafuse::{DType, Tensor, WeightMap};
use serde_json::{Value, json};
use tempfile::TempDir;

pub type Tensors = BTreeMap<String, Tensor>;

/// The bytes of a safetensors file.
pub fn safetensors<'a>(
    tensors: impl IntoIterator<Item = (&'a String, &'a Tensor)>,
    metadata: Value,
) -> Vec<u8> {
    let (mut header, mut data) = (json!({"__metadata__": metadata}), Vec::new());
    for (name, tensor) in tensors {
        let offsets = [data.len(), data.len() + tensor.bytes().len()];
        header[name] = json!({"dtype": tensor.dtype().to_string(), "shape": tensor.shape(), "data_offsets": offsets});
        data.extend(tensor.bytes());
    }
    let header = header.to_string();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat()
}

/// A folder that is removed when the test ends. Its name says nothing, so no message gets a word from it.
pub struct Folder(TempDir);

impl AsRef<Path> for Folder {
    fn as_ref(&self) -> &Path {
        self.0.path()
    }
}

impl Folder {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn join(&self, name: &str) -> PathBuf {
        self.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> &Self {
        fs::create_dir_all(self.join(name).parent().unwrap()).unwrap();
        fs::write(self.join(name), content).unwrap();
        self
    }

    /// Lengthens a file with a hole, which reads as zeros and takes no space.
    pub fn extend(&self, name: &str, len: u64) {
        fs::File::options().write(true).open(self.join(name)).unwrap().set_len(len).unwrap();
    }

    /// A `model.safetensors` whose values are all one hole.
    pub fn hollow(tensors: &[(&str, DType, &[usize])]) -> Self {
        let (mut header, mut end) = (json!({}), 0);
        for (name, dtype, shape) in tensors {
            let offsets = [end, end + shape.iter().product::<usize>() * dtype.bits() / 8];
            header[name] =
                json!({"dtype": dtype.to_string(), "shape": shape, "data_offsets": offsets});
            end = offsets[1];
        }
        let (folder, header) = (Self::new(), header.to_string());
        let start = [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat();
        folder
            .write("model.safetensors", &start)
            .extend("model.safetensors", (start.len() + end) as u64);
        folder
    }

    /// A checkpoint in one file.
    pub fn model(tensors: &Tensors, config: &Value) -> Self {
        let folder = Self::new();
        folder.write("config.json", config.to_string());
        folder.write("model.safetensors", safetensors(tensors, json!({"format": "pt"})));
        folder
    }

    /// A checkpoint with an index, each tensor in the shard whose number `shard_of` gives.
    pub fn sharded(tensors: &Tensors, config: &Value, shard_of: impl Fn(&str) -> usize) -> Self {
        let folder = Self::new();
        let map: BTreeMap<_, _> = tensors
            .keys()
            .map(|name| (name, format!("model-{}.safetensors", shard_of(name))))
            .collect();
        for file in map.values().collect::<std::collections::BTreeSet<_>>() {
            folder.write(
                file,
                safetensors(
                    tensors.iter().filter(|(name, _)| map[name] == *file),
                    json!({"format": "pt"}),
                ),
            );
        }
        folder.write("config.json", config.to_string());
        folder.write(
            "model.safetensors.index.json",
            json!({"metadata": {}, "weight_map": map}).to_string(),
        );
        folder
    }

    /// An adapter as PEFT saves it. The keys get its prefix.
    pub fn peft(tensors: &Tensors, config: &Value) -> Self {
        let tensors: Tensors = tensors
            .iter()
            .map(|(name, tensor)| (format!("base_model.model.{name}"), tensor.clone()))
            .collect();
        let folder = Self::new();
        folder.write("adapter_config.json", config.to_string());
        folder.write("adapter_model.safetensors", safetensors(&tensors, json!({"format": "pt"})));
        folder
    }

    /// An adapter as mlx-lm saves it.
    pub fn mlx(tensors: &Tensors, config: &Value) -> Self {
        let folder = Self::new();
        folder.write("adapter_config.json", config.to_string());
        folder.write("adapters.safetensors", safetensors(tensors, Value::Null));
        folder
    }
}

/// Every file under a folder, hidden ones too, by its relative path.
pub fn snapshot(folder: impl AsRef<Path>) -> BTreeMap<String, Vec<u8>> {
    let files = walkdir::WalkDir::new(&folder)
        .into_iter()
        .map(Result::unwrap)
        .filter(|entry| entry.path().is_file());
    let entry = |path: PathBuf| {
        (path.strip_prefix(&folder).unwrap().display().to_string(), fs::read(&path).unwrap())
    };
    files.map(|file| entry(file.into_path())).collect()
}

/// The tensors of every safetensors file in a folder, read by the safetensors library.
pub fn read_model(folder: impl AsRef<Path>) -> WeightMap {
    use lorafuse::DType::*;
    let mut map = WeightMap::new();
    for (_, bytes) in snapshot(folder)
        .iter()
        .filter(|(name, _)| name.ends_with(".safetensors") && !name.contains('/'))
    {
        for (name, view) in safetensors::SafeTensors::deserialize(bytes).unwrap().iter() {
            let dtypes = [F32, F16, BF16, F64, U8, U32, I8, I32, I64, Bool, F8E4M3, F8E8M0];
            let dtype = dtypes
                .into_iter()
                .find(|dtype| dtype.to_string() == view.dtype().to_string())
                .unwrap();
            assert!(
                map.insert(name, Tensor::from_bytes(dtype, view.shape(), view.data()).unwrap())
                    .is_none()
            );
        }
    }
    map
}

pub fn set_mode(path: impl AsRef<Path>, mode: u32) {
    fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
}

pub fn read_json(path: impl AsRef<Path>) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}
