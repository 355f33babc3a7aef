//! Image and video models.

mod containers;
mod convert;
mod kinds;
mod names;
mod stored;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use lorafuse::{Adapter, Checkpoint, ExportOptions, Fusion, Report, Result, WeightMap};
use serde_json::{Value, json};

use crate::support::*;

/// The width of the tiny FLUX.
const D: usize = 32;

/// Tensors of random values, which make a model or an adapter.
#[derive(Clone)]
pub struct Net {
    pub values: BTreeMap<String, Nd>,
    pub metadata: Value,
    seed: u64,
}

impl Net {
    pub fn new(seed: u64) -> Self {
        Self { values: BTreeMap::new(), metadata: json!({"format": "pt"}), seed }
    }

    pub fn add(&mut self, key: &str, shape: &[usize]) -> Nd {
        self.seed += 1000;
        let values = Random(self.seed).array(shape, 1.0);
        self.values.insert(key.into(), values.clone());
        values
    }

    /// Adds a weight of each shape, and a bias.
    pub fn layers(mut self, layers: &[(&str, &[usize])]) -> Self {
        for (module, shape) in layers {
            self.add(&format!("{module}.weight"), shape);
            self.add(&format!("{module}.bias"), &shape[..1]);
        }
        self
    }

    pub fn alpha(&mut self, module: &str, alpha: f64) {
        self.values.insert(format!("{module}.alpha"), Nd { shape: vec![], values: vec![alpha] });
    }

    /// Adds kohya's factors of rank 2 and alpha 3 for a weight of this shape, and returns the update.
    pub fn kohya(&mut self, module: &str, shape: &[usize]) -> Nd {
        self.alpha(module, 3.0);
        scaled(&self.factors(module, ["lora_down.weight", "lora_up.weight"], shape), 1.5)
    }

    /// The same with PEFT's names and no alpha.
    pub fn diffusers(&mut self, module: &str, shape: &[usize]) -> Nd {
        self.factors(module, ["lora_A.weight", "lora_B.weight"], shape)
    }

    pub fn factors(&mut self, module: &str, [down, up]: [&str; 2], shape: &[usize]) -> Nd {
        let down = self.add(&format!("{module}.{down}"), &[&[2], &shape[1..]].concat());
        let taps = vec![1; shape.len() - 2];
        self.add(&format!("{module}.{up}"), &[&[shape[0], 2], &taps[..]].concat())
            .dot(&down)
            .reshaped(shape)
    }

    pub fn within(&self, prefix: &str) -> Self {
        let values = self.values.iter().map(|(key, it)| (format!("{prefix}.{key}"), it.clone()));
        Self { values: values.collect(), ..self.clone() }
    }

    pub fn and(mut self, other: &Self) -> Self {
        self.values.extend(other.values.clone());
        self
    }

    pub fn tensors(&self) -> Tensors {
        self.values.iter().map(|(key, values)| (key.clone(), values.f32())).collect()
    }

    pub fn bytes(&self) -> Vec<u8> {
        safetensors(&self.tensors(), self.metadata.clone())
    }

    pub fn file(&self) -> File {
        File::of(self.bytes())
    }

    /// Asserts that a result is this model plus exactly these updates.
    #[track_caller]
    pub fn assert_updated(&self, got: &WeightMap, updates: &[(&str, Nd)]) {
        assert!(got.iter().map(|(key, _)| key).eq(self.values.keys()));
        assert!(updates.iter().all(|(key, _)| self.values.contains_key(*key)));
        for (key, old) in &self.values {
            let own = updates.iter().filter(|(own, _)| own == key);
            let wanted = own.fold(old.clone(), |sum, (_, update)| sum.plus(1.0, update));
            println!("{key}");
            assert_rounded(got.get(key).unwrap(), &wanted);
        }
    }
}

/// A safetensors file in a folder of its own.
pub struct File(PathBuf, #[allow(dead_code)] Folder);

impl File {
    pub fn of(bytes: Vec<u8>) -> Self {
        let folder = Folder::new();
        folder.write("one.safetensors", bytes);
        Self(folder.join("one.safetensors"), folder)
    }
}

impl AsRef<Path> for File {
    fn as_ref(&self) -> &Path {
        &self.0
    }
}

fn scaled(values: &Nd, scale: f64) -> Nd {
    values.plus(scale - 1.0, values)
}

fn rows(values: &Nd, first: usize, count: usize) -> Nd {
    let shape = [&[count], &values.shape[1..]].concat();
    Nd::from_fn(count, values.cols(), |row, col| values.at(first + row, col)).reshaped(&shape)
}

/// The values in these rows of `total`, and zeros in the others.
fn placed(values: &Nd, first: usize, total: usize) -> Nd {
    let own = |row: usize| row.checked_sub(first).filter(|row| *row < values.rows());
    let all = Nd::from_fn(total, values.cols(), |row, col| {
        own(row).map_or(0.0, |row| values.at(row, col))
    });
    all.reshaped(&[&[total], &values.shape[1..]].concat())
}

fn swapped(values: &Nd) -> Nd {
    let count = values.rows();
    Nd::from_fn(count, values.cols(), |row, col| values.at((row + count / 2) % count, col))
        .reshaped(&values.shape)
}

pub fn flux_original() -> Net {
    Net::new(1).layers(&[
        ("txt_in", &[D, 2 * D]),
        ("vector_in.in_layer", &[D, D]),
        ("double_blocks.0.img_mod.lin", &[6 * D, D]),
        ("double_blocks.0.img_attn.qkv", &[3 * D, D]),
        ("double_blocks.0.img_attn.proj", &[D, D]),
        ("single_blocks.0.linear1", &[7 * D, D]),
        ("single_blocks.0.linear2", &[D, 5 * D]),
        ("final_layer.linear", &[4, D]),
        ("final_layer.adaLN_modulation.1", &[2 * D, D]),
    ])
}

pub fn flux() -> Net {
    Net::new(2).layers(&[
        ("x_embedder", &[D, 4]),
        ("time_text_embed.text_embedder.linear_1", &[D, D]),
        ("transformer_blocks.0.attn.to_q", &[D, D]),
        ("transformer_blocks.0.attn.to_k", &[D, D]),
        ("transformer_blocks.0.attn.to_v", &[D, D]),
        ("transformer_blocks.0.attn.to_out.0", &[D, D]),
        ("single_transformer_blocks.0.attn.to_q", &[D, D]),
        ("single_transformer_blocks.0.attn.to_k", &[D, D]),
        ("single_transformer_blocks.0.attn.to_v", &[D, D]),
        ("single_transformer_blocks.0.proj_mlp", &[4 * D, D]),
        ("single_transformer_blocks.0.proj_out", &[D, 5 * D]),
        ("proj_out", &[4, D]),
        ("norm_out.linear", &[2 * D, D]),
    ])
}

pub fn clip() -> Net {
    Net::new(3).layers(&[
        ("encoder.layers.0.self_attn.q_proj", &[6, 6]),
        ("encoder.layers.0.mlp.fc1", &[10, 6]),
    ])
}

/// A pipeline of these components, each with its class.
pub fn pipeline(components: &[(&str, &str, &Net)]) -> Folder {
    let (folder, mut index) =
        (Folder::new(), json!({"_class_name": "Pipeline", "scheduler": ["diffusers", "Euler"]}));
    for (name, class, net) in components {
        let (library, stem) = match name.starts_with("text_encoder") {
            true => ("transformers", "model"),
            false => ("diffusers", "diffusion_pytorch_model"),
        };
        index[name] = json!([library, class]);
        folder.write(&format!("{name}/{stem}.safetensors"), net.bytes());
        folder.write(
            &format!("{name}/config.json"),
            json!({"_class_name": class, "dtype": "float32"}).to_string(),
        );
    }
    folder
        .write("model_index.json", index.to_string())
        .write("scheduler/scheduler_config.json", "{}");
    folder
}

/// FLUX with its CLIP, as a folder and as the model that this opens as.
pub fn flux_pipeline() -> (Folder, Net) {
    let folder = pipeline(&[
        ("transformer", "FluxTransformer2DModel", &flux()),
        ("text_encoder", "CLIPTextModel", &clip()),
    ]);
    (folder, flux().within("transformer").and(&clip().within("text_encoder")))
}

fn fusion(adapter: &Net, scale: f64) -> Result<(Fusion, File)> {
    let file = adapter.file();
    Ok((Fusion::new().adapter(&Adapter::open(&file)?, scale), file))
}

/// Writes a fusion, which must pass its verification.
fn export(base: impl AsRef<Path>, fusion: Fusion, output: &Path) -> Result<Report> {
    let base = Checkpoint::open(base)?;
    let plan = fusion.plan(base.catalog())?;
    let report = plan.export(&base, output, &ExportOptions::new().overwrite(true))?;
    let verification = plan.verify(&base, &Checkpoint::open(output)?)?;
    assert!(verification.passed(), "{verification:?}");
    assert!(!plan.verify(&base, &base)?.passed());
    Ok(report)
}

/// The tensors of an export, which a fusion in memory must give too.
fn fused_with(base: impl AsRef<Path>, fusion: Fusion) -> Result<WeightMap> {
    let (folder, read) = (Folder::new(), |path: &Path, fusion: Fusion| {
        let model = Checkpoint::open(path)?;
        fusion.plan(model.catalog())?.load(&model)
    });
    export(&base, fusion.clone(), &folder.join("out"))?;
    let written = read(&folder.join("out"), Fusion::new())?;
    assert_same(&written, &read(base.as_ref(), fusion)?);
    Ok(written)
}

fn fused(base: impl AsRef<Path>, adapter: &Net) -> Result<WeightMap> {
    let (fusion, _file) = fusion(adapter, 1.0)?;
    fused_with(base, fusion)
}
