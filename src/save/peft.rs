//! An adapter in PEFT's format.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::gather::{Factors, Gathered, Kind};
use super::{Files, Piece, f32_part};
use crate::adapter::locate::PEFT_WEIGHTS;
use crate::format::json::Object;
use crate::{Adapter, names};

const PREFIX: &str = "base_model.model";

pub fn files<'a>(adapter: &Adapter, gathered: &'a Gathered) -> Files<'a> {
    let factors = gathered.factors.iter().map(|(module, factors)| piece(module, factors));
    let whole = gathered.whole.iter().map(|(path, whole)| {
        let (module, parameter) = (names::parent(path), names::leaf(path));
        let name = if gathered.factors.contains_key(module) {
            format!("{PREFIX}.{module}.base_layer.{parameter}")
        } else {
            format!("{PREFIX}.{path}")
        };
        Piece::Whole(&whole.tensor, f32_part(name, whole.tensor.shape.clone()))
    });
    Files {
        weights: PEFT_WEIGHTS,
        metadata: [("format".into(), "pt".into())].into(),
        config: config(adapter, gathered),
        pieces: factors.chain(whole).collect(),
    }
}

fn piece<'a>(module: &str, factors: &'a Factors) -> Piece<'a> {
    let (rank, [outputs, inputs]) = (factors.rank(), factors.shape());
    let (inner, roles) = match &factors.kind {
        Kind::Embedding => (vec![inputs], ["lora_embedding_A", "lora_embedding_B"]),
        Kind::Convolution(inner) => (inner.clone(), ["lora_A.weight", "lora_B.weight"]),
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

fn config(adapter: &Adapter, gathered: &Gathered) -> Object {
    let mut counts = BTreeMap::new();
    for factors in gathered.factors.values() {
        *counts.entry(factors.rank()).or_insert(0) += 1;
    }
    let usual = counts.into_iter().max_by_key(|(_, count)| *count).map_or(1, |(rank, _)| rank);
    // Alpha over rank is the same everywhere, so a loader that ignores the patterns scales rightly.
    let alpha = |rank: usize| json!(gathered.scale * rank as f64);
    let pattern = |value: &dyn Fn(usize) -> Value| -> Object {
        let unusual = gathered.factors.iter().filter(|(_, factors)| factors.rank() != usual);
        // A key is a regex that may match any ending of a path, unless it is anchored.
        let key = |module| format!("^{}", regex::escape(module));
        unusual.map(|(module, factors)| (key(module), value(factors.rank()))).collect()
    };
    let trained = gathered.whole.iter().filter(|(_, whole)| !whole.is_in_place);
    let modules_to_save: BTreeSet<_> = trained.map(|(path, _)| names::parent(path)).collect();
    let saves_biases =
        gathered.whole.iter().any(|(path, whole)| whole.is_in_place && path.contains("bias"));
    let fields = [
        ("peft_type", json!("LORA")),
        ("base_model_name_or_path", json!(adapter.info().base_model())),
        ("revision", json!(adapter.info().base_revision())),
        ("r", json!(usual)),
        ("lora_alpha", alpha(usual)),
        ("rank_pattern", pattern(&|rank| json!(rank)).into()),
        ("alpha_pattern", pattern(&alpha).into()),
        ("target_modules", gathered.factors.keys().map(String::as_str).collect()),
        ("modules_to_save", json!((!modules_to_save.is_empty()).then_some(modules_to_save))),
        ("bias", json!(if saves_biases { "all" } else { "none" })),
        ("use_dora", json!(gathered.is_dora())),
        ("fan_in_fan_out", json!(gathered.has_conv1d)),
        ("inference_mode", json!(true)),
    ];
    fields.into_iter().map(|(name, value)| (name.into(), value)).collect()
}
