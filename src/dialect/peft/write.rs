//! An adapter in PEFT's format. It has one rank and a whole-number alpha, because servers that load
//! this format read no patterns, and some take alpha as an integer.

use std::collections::BTreeSet;

use serde_json::json;

use super::config::TASKS;
use crate::common::names;
use crate::dialect::writing::{Factors, Files, Gathered, Layer, Piece, f32_part};
use crate::io::json::Object;

const PREFIX: &str = "base_model.model";

pub fn files(gathered: &Gathered) -> Files<'_> {
    let rank = gathered.highest_rank();
    let factors = gathered.factors.iter().map(|(module, factors)| piece(module, factors, rank));
    let whole = gathered.whole.iter().map(|(path, whole)| {
        let (module, parameter) = (names::parent(path), names::leaf(path));
        let name = if gathered.factors.contains_key(module) {
            format!("{PREFIX}.{module}.base_layer.{parameter}")
        } else {
            format!("{PREFIX}.{path}")
        };
        Piece::Whole(&whole.tensor, f32_part(name, whole.tensor.shape.to_vec()))
    });
    Files {
        metadata: [("format".into(), "pt".into())].into(),
        config: config(gathered, rank),
        pieces: factors.chain(whole).collect(),
    }
}

fn piece<'a>(module: &str, factors: &'a Factors, rank: usize) -> Piece<'a> {
    let [outputs, inputs] = factors.shape();
    let (inner, roles) = match &factors.layer {
        Layer::Embedding => (vec![inputs], ["lora_embedding_A", "lora_embedding_B"]),
        Layer::Convolution(inner) => (inner.clone(), ["lora_A.weight", "lora_B.weight"]),
        _ => (vec![inputs], ["lora_A.weight", "lora_B.weight"]),
    };
    let taps = vec![1; inner.len() - 1];
    let part = |role, shape| f32_part(format!("{PREFIX}.{module}.{role}"), shape);
    let mut parts = vec![
        part(roles[0], [&[rank], &inner[..]].concat()),
        part(roles[1], [&[outputs, rank], &taps[..]].concat()),
    ];
    if factors.magnitudes.is_some() {
        let shape =
            if taps.is_empty() { vec![outputs] } else { [&[1, outputs], &taps[..]].concat() };
        parts.push(part("lora_magnitude_vector", shape));
    }
    Piece::Factors { factors, parts, rank, orient: |a, b| Ok([a, b.transposed()?]) }
}

fn config(gathered: &Gathered, rank: usize) -> Object {
    let trained = gathered.whole.iter().filter(|(_, whole)| !whole.is_in_place);
    let modules_to_save: BTreeSet<_> = trained.map(|(path, _)| names::parent(path)).collect();
    let saves_biases =
        gathered.whole.iter().any(|(path, whole)| whole.is_in_place && path.contains("bias"));
    let fields = [
        ("peft_type", json!("LORA")),
        ("base_model_name_or_path", json!(gathered.base_model)),
        ("revision", json!(gathered.base_revision)),
        ("r", json!(rank)),
        ("lora_alpha", json!((gathered.scale * rank as f64).round() as u64)),
        ("rank_pattern", json!({})),
        ("alpha_pattern", json!({})),
        ("target_modules", gathered.factors.keys().map(String::as_str).collect()),
        ("modules_to_save", json!((!modules_to_save.is_empty()).then_some(modules_to_save))),
        ("bias", json!(if saves_biases { "all" } else { "none" })),
        ("use_dora", json!(gathered.is_dora())),
        ("fan_in_fan_out", json!(gathered.has_conv1d)),
        ("inference_mode", json!(true)),
    ];
    let task = TASKS.iter().find(|(_, ending)| Some(*ending) == gathered.class_ending);
    let task = task.map(|(task, _)| ("task_type", json!(task)));
    fields.into_iter().chain(task).map(|(name, value)| (name.into(), value)).collect()
}
