//! The files that training leaves beside an adapter, and the config of the result.

mod accounting;
mod configs;
mod heads;
mod tokenizers;
mod trainers;
mod verifying;

use std::path::PathBuf;

use lorafuse::{Adapter, Checkpoint, DType, ExportOptions, Fusion, Plan, Report, Result};
use serde_json::{Value, json};

use crate::support::*;

const POINTER: &str = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n";
const CONFIG: &str = "config.json";
const GENERATION: &str = "generation_config.json";

/// A base and an adapter on disk, to which a test adds files.
struct Job {
    model: Model,
    base: Folder,
    adapter: Folder,
    place: Folder,
}

fn lora(model: &Model) -> Lora {
    Lora::on(model, &["q_proj"], 2, 3)
}

impl Job {
    fn of(model: Model, adapter: Folder) -> Self {
        Self { base: model.save(), model, adapter, place: Folder::new() }
    }

    /// A Llama with these further fields in its config, and a plain adapter.
    fn with(fields: Value) -> Self {
        let mut model = Model::llama(2, DType::F32);
        model.config = merged(model.config, fields);
        let adapter = lora(&model).peft();
        Self::of(model, adapter)
    }

    fn new() -> Self {
        Self::with(json!({}))
    }

    fn plan_with(&self, fusion: Fusion) -> Result<Plan> {
        let base = Checkpoint::open(&self.base)?;
        let plan = fusion.adapter(&Adapter::open(&self.adapter)?, 1.0).plan(base.catalog())?;
        plan.check_side_files().map(|()| plan)
    }

    fn plan(&self) -> Result<Plan> {
        self.plan_with(Fusion::new())
    }

    /// Exports anew, and asserts that the plan and a load say the same as the export.
    fn run_with(&self, fusion: Fusion) -> Result<Report> {
        std::fs::remove_dir_all(self.out("")).ok();
        let (base, plan) = (Checkpoint::open(&self.base)?, self.plan_with(fusion)?);
        let report = plan.export(&base, self.place.join("out"), &ExportOptions::new())?;
        assert_eq!(plan.report().files_from_adapter(), report.files_from_adapter());
        assert_eq!(plan.report().config_changes(), report.config_changes());
        assert_eq!(plan.load(&base)?.config().unwrap(), self.text(CONFIG));
        Ok(report)
    }

    fn run(&self) -> Result<Report> {
        self.run_with(Fusion::new())
    }

    fn out(&self, name: &str) -> PathBuf {
        self.place.join("out").join(name)
    }

    fn text(&self, name: &str) -> String {
        std::fs::read_to_string(self.out(name)).unwrap()
    }

    fn json(&self, name: &str) -> Value {
        read_json(self.out(name))
    }

    /// Asserts that the result's config is the base's with these fields set.
    #[track_caller]
    fn assert_config(&self, changes: Value) {
        assert_eq!(self.json(CONFIG), merged(self.model.config.clone(), changes));
    }
}

/// Saves a tokenizer with the tokens `t0`, `t1` and so on, and these fields in its config.
fn tokenizer(folder: &Folder, count: usize, config: Value) {
    let vocab: Value = (0..count).map(|id| (format!("t{id}"), id)).collect();
    folder.write("tokenizer.json", json!({"model": {"vocab": vocab}}).to_string());
    folder.write("tokenizer_config.json", config.to_string());
}

/// A safetensors file with one tensor of random values, and those values.
fn weights(name: &str, shape: &[usize], seed: u64) -> (Vec<u8>, Nd) {
    let values = Nd::of(&Random(seed).array(shape, 1.0).f32());
    (safetensors(&Tensors::from([(name.into(), values.f32())]), json!({})), values)
}

/// Saves sentence-transformers' list of modules in these folders.
fn modules(folder: &Folder, paths: &[&str]) {
    let module = |path: &&str| {
        let class = path.split_once('_').map_or("Transformer", |(_, class)| class);
        json!({"path": path, "type": format!("sentence_transformers.models.{class}")})
    };
    let list: Value = [""].iter().chain(paths).map(module).collect();
    folder.write("modules.json", list.to_string());
}

/// Asserts that exactly one warning is given, with these mentions.
#[track_caller]
fn warns(warnings: &[String], mentions: &[&str]) {
    let [warning] = warnings else { panic!("not one warning: {warnings:#?}") };
    for mention in mentions {
        assert!(warning.contains(mention), "no {mention:?} in: {warning}");
    }
}

#[track_caller]
fn is_quiet(warnings: &[String]) {
    assert!(warnings.is_empty(), "{warnings:#?}");
}
