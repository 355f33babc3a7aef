//! GGUF files, written and read here by the format's description, and a Llama to fill them with.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use half::f16;
use lorafuse::{Adapter, Checkpoint, DType, ExportOptions, Fusion, Report, Result, Tensor};
use serde_json::json;

use super::{Folder, Model, Nd};

/// A value's type and its bytes.
pub type Value = (u32, Vec<u8>);

pub fn count(number: u32) -> Value {
    (4, number.to_le_bytes().into())
}

pub fn text(text: impl AsRef<[u8]>) -> Value {
    (8, [&(text.as_ref().len() as u64).to_le_bytes(), text.as_ref()].concat())
}

pub fn array(items: impl IntoIterator<Item = Value>) -> Value {
    let items: Vec<_> = items.into_iter().collect();
    let start = [&items[0].0.to_le_bytes()[..], &(items.len() as u64).to_le_bytes()].concat();
    (9, start.into_iter().chain(items.into_iter().flat_map(|item| item.1)).collect())
}

#[derive(Clone, Debug, PartialEq)]
pub struct Stored {
    pub type_id: u32,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

impl Stored {
    pub fn f32(values: &Nd) -> Self {
        Self { type_id: 0, shape: values.shape.clone(), bytes: values.f32().bytes().into() }
    }

    pub fn q8_0(values: &Nd) -> Self {
        let block = |block: &[f64]| {
            let scale =
                f16::from_f64(block.iter().fold(0.0, |most, it| it.abs().max(most)) / 126.0);
            let codes = block.iter().map(|value| (value / scale.to_f64()).round() as i8 as u8);
            scale.to_le_bytes().into_iter().chain(codes).collect::<Vec<_>>()
        };
        let bytes = values.values.chunks(32).flat_map(block).collect();
        Self { type_id: 8, shape: values.shape.clone(), bytes }
    }

    pub fn tensor(&self) -> Tensor {
        let dtype = if self.type_id == 0 { DType::F32 } else { DType::F16 };
        Tensor::from_bytes(dtype, &self.shape, &self.bytes).unwrap()
    }

    pub fn values(&self) -> Nd {
        if self.type_id != 8 {
            return Nd::of(&self.tensor());
        }
        let block = |block: &[u8]| {
            let scale = f16::from_le_bytes([block[0], block[1]]).to_f64();
            block[2..].iter().map(|code| scale * f64::from(*code as i8)).collect::<Vec<_>>()
        };
        Nd { shape: self.shape.clone(), values: self.bytes.chunks(34).flat_map(block).collect() }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Gguf {
    pub metadata: BTreeMap<String, Value>,
    pub tensors: BTreeMap<String, Stored>,
}

struct Cursor<'a>(&'a [u8]);

impl Cursor<'_> {
    fn take(&mut self, len: usize) -> Vec<u8> {
        self.0.split_off(..len).unwrap().into()
    }

    fn number(&mut self, len: usize) -> usize {
        self.take(len).iter().rev().fold(0, |number, byte| number << 8 | usize::from(*byte))
    }

    fn name(&mut self) -> String {
        let len = self.number(8);
        String::from_utf8(self.take(len)).unwrap()
    }

    fn skip(&mut self, type_id: usize) {
        if type_id == 9 {
            let item_type = self.number(4);
            return (0..self.number(8)).for_each(|_| self.skip(item_type));
        }
        let sizes = [1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8];
        let len = if type_id == 8 { self.number(8) } else { sizes[type_id] };
        self.take(len);
    }
}

impl Gguf {
    /// `counts` are keys after the architecture's name.
    pub fn new(architecture: &str, counts: &[(&str, u32)]) -> Self {
        let counts = counts.iter().map(|(key, it)| (format!("{architecture}.{key}"), count(*it)));
        let metadata = counts.chain([("general.architecture".into(), text(architecture))]);
        Self { metadata: metadata.collect(), tensors: BTreeMap::new() }
    }

    pub fn set(&mut self, key: &str, value: Value) -> &mut Self {
        self.metadata.insert(key.into(), value);
        self
    }

    pub fn add(&mut self, name: &str, values: &Nd) -> &mut Self {
        self.tensors.insert(name.into(), Stored::f32(values));
        self
    }

    pub fn get(&self, name: &str) -> Nd {
        self.tensors[name].values()
    }

    fn alignment(&self) -> usize {
        self.metadata.get("general.alignment").map_or(32, |it| Cursor(&it.1).number(4))
    }

    pub fn bytes(&self) -> Vec<u8> {
        let counts = [self.tensors.len(), self.metadata.len()].map(|it| (it as u64).to_le_bytes());
        let (mut file, mut data) =
            ([b"GGUF\x03\0\0\0".to_owned(), counts[0], counts[1]].concat(), Vec::new());
        for (key, (type_id, bytes)) in &self.metadata {
            file.extend([&text(key).1[..], &type_id.to_le_bytes(), bytes].concat());
        }
        for (name, Stored { type_id, shape, bytes }) in &self.tensors {
            file.extend([text(name).1, count(shape.len() as u32).1].concat());
            file.extend(shape.iter().rev().flat_map(|length| (*length as u64).to_le_bytes()));
            file.extend([&type_id.to_le_bytes()[..], &(data.len() as u64).to_le_bytes()].concat());
            data.extend(bytes);
            data.resize(data.len().next_multiple_of(self.alignment()), 0);
        }
        file.resize(file.len().next_multiple_of(self.alignment()), 0);
        [file, data].concat()
    }

    /// Asserts that the tensors lie where llama.cpp demands, and fill the file.
    pub fn read(path: impl AsRef<Path>) -> Self {
        let bytes = std::fs::read(path).unwrap();
        let (mut cursor, mut file, mut listed) = (Cursor(&bytes), Self::default(), Vec::new());
        assert_eq!(cursor.take(8), b"GGUF\x03\0\0\0");
        let (tensors, keys) = (cursor.number(8), cursor.number(8));
        for _ in 0..keys {
            let (key, type_id, rest) = (cursor.name(), cursor.number(4), cursor.0);
            cursor.skip(type_id);
            let value = (type_id as u32, rest[..rest.len() - cursor.0.len()].into());
            assert!(file.metadata.insert(key, value).is_none());
        }
        for _ in 0..tensors {
            let name = cursor.name();
            let mut shape = Vec::from_iter((0..cursor.number(4)).map(|_| cursor.number(8)));
            shape.reverse();
            listed.push((name, shape, cursor.number(4) as u32, cursor.number(8)));
        }
        let start = (bytes.len() - cursor.0.len()).next_multiple_of(file.alignment());
        let mut end = 0;
        for (name, shape, type_id, offset) in listed {
            let of_32 = [(0, 128), (1, 64), (8, 34)].into_iter().find(|it| it.0 == type_id);
            let len = shape.iter().product::<usize>() * of_32.unwrap().1 / 32;
            assert_eq!(offset, end);
            end += len.next_multiple_of(file.alignment());
            file.tensors.insert(
                name,
                Stored { type_id, shape, bytes: bytes[start + offset..][..len].into() },
            );
        }
        assert_eq!(start + end, bytes.len());
        file
    }

    /// Fuses an adapter into this model, and reads the result.
    pub fn fuse(&self, adapter: impl AsRef<Path>) -> Result<(Self, Report)> {
        self.fuse_with(Fusion::new().adapter(&Adapter::open(adapter.as_ref())?, 1.0))
    }

    /// Also asserts that `verify` passes the result.
    pub fn fuse_with(&self, fusion: Fusion) -> Result<(Self, Report)> {
        let folder = Folder::new();
        let (base, output) =
            (Checkpoint::open(self.save(&folder, "base.gguf"))?, folder.join("out.gguf"));
        let plan = fusion.plan(base.catalog())?;
        let report = plan.export(&base, &output, &ExportOptions::new())?;
        let verification = plan.verify(&base, &Checkpoint::open(&output)?)?;
        assert!(verification.findings().is_empty(), "{verification:?}");
        Ok((Self::read(output), report))
    }

    pub fn save(&self, folder: &Folder, name: &str) -> PathBuf {
        folder.write(name, self.bytes()).join(name)
    }

    /// Two files of one model, as `llama-gguf-split` writes them.
    pub fn split(&self) -> [Self; 2] {
        let mut parts = [self.clone(), Self::default()];
        parts[1].tensors = parts[0].tensors.split_off("blk.1");
        for (number, part) in (0..).zip(&mut parts) {
            part.set("split.no", (2, vec![number, 0])).set("split.count", (2, vec![2, 0]));
            part.set("split.tensors.count", (5, count(self.tensors.len() as u32).1));
        }
        parts
    }
}

pub const WIDTH: usize = 32;
pub const TOKENS: usize = 10;
const LLAMA: [(&str, &str, &[usize]); 6] = [
    ("self_attn.q_proj.weight", "attn_q.weight", &[WIDTH, WIDTH]),
    ("self_attn.q_proj.bias", "attn_q.bias", &[WIDTH]),
    ("self_attn.k_proj.weight", "attn_k.weight", &[16, WIDTH]),
    ("self_attn.v_proj.weight", "attn_v.weight", &[16, WIDTH]),
    ("mlp.down_proj.weight", "ffn_down.weight", &[WIDTH, 64]),
    ("input_layernorm.weight", "attn_norm.weight", &[WIDTH]),
];

/// Two layers with four query heads and two key heads, and a tied head.
pub fn llama() -> Model {
    let layer =
        |at| LLAMA.map(|(name, _, shape)| (format!("model.layers.{at}.{name}"), shape.to_vec()));
    let embedding = ("model.embed_tokens.weight".to_owned(), vec![TOKENS, WIDTH]);
    let config = json!({
        "model_type": "llama", "num_attention_heads": 4, "num_key_value_heads": 2,
        "tie_word_embeddings": true, "vocab_size": TOKENS,
    });
    Model::of([layer(0), layer(1)].concat().into_iter().chain([embedding]), DType::F32, config)
}

/// The rows of `values`, seen as `[outer, one, other, inner]`, with the two middle axes swapped.
pub fn swapped(values: &Nd, [outer, one, other, inner]: [usize; 4]) -> Nd {
    let (mut rows, len) = (Vec::new(), inner * values.cols());
    assert_eq!(outer * one * other * inner, values.rows());
    for group in values.values.chunks(one * other * len) {
        for (at, from) in (0..other).flat_map(|at| (0..one).map(move |from| (at, from))) {
            rows.extend(&group[(from * other + at) * len..][..len]);
        }
    }
    Nd { shape: values.shape.clone(), values: rows }
}

/// What llama.cpp's converter makes of the tensors of [`llama`].
pub fn converted<'a>(tensors: impl IntoIterator<Item = (impl AsRef<str>, &'a Tensor)>) -> Gguf {
    let counts = [("block_count", 2), ("attention.head_count", 4), ("attention.head_count_kv", 2)];
    let mut file = Gguf::new("llama", &counts);
    for (key, tensor) in tensors {
        let (key, values) = (key.as_ref(), Nd::of(tensor));
        match LLAMA.iter().find(|(name, ..)| key.ends_with(name)) {
            Some((_, name, shape)) => {
                let is_permuted = name.starts_with("attn_q") || name.starts_with("attn_k");
                let values =
                    if is_permuted { swapped(&values, [shape[0] / 8, 2, 4, 1]) } else { values };
                file.add(&format!("blk.{}.{name}", key.split('.').nth(2).unwrap()), &values)
            }
            None if key == "lm_head.weight" => file.add("output.weight", &values),
            None => file.add("token_embd.weight", &values),
        };
    }
    file
}
