//! An adapter in PEFT's format. It has one rank and a whole-number alpha, because servers that load
//! this format read no patterns, and some take alpha as an integer. Only modules that are to keep
//! their own ranks get patterns, and even then all have one scale.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use serde_json::json;

use super::config::TASKS;
use crate::common::names;
use crate::dialect::writing::{Factors, Files, Gathered, Layer, Piece, f32_part};
use crate::family::{experts, roles};
use crate::io::json::Object;
use crate::io::pattern::endings;

const PREFIX: &str = "base_model.model";
/// From this version on, an embedding's update is inside the model's own scale, as a difference of
/// weights is.
const SCALES_EMBEDDINGS: &str = "0.18.0";

pub fn files(gathered: &Gathered) -> Files<'_> {
    let rank = gathered.highest_rank();
    let factors = gathered.factors.iter().map(|(module, factors)| {
        piece(module, factors, if has_own_rank(gathered, module) { factors.rank() } else { rank })
    });
    let whole = gathered.whole.iter().map(|(path, whole)| {
        let (module, parameter) = (names::parent(path), names::leaf(path));
        let name = if gathered.factors.contains_key(module) {
            format!("{PREFIX}.{module}.base_layer.{parameter}")
        } else {
            format!("{PREFIX}.{path}")
        };
        let mut part = f32_part(name, whole.tensor.shape.to_vec());
        if gathered.extraction.is_some() {
            part.dtype = whole.tensor.dtype;
        }
        Piece::Whole(&whole.tensor, part)
    });
    let mut pieces: Vec<_> = factors.chain(whole).collect();
    // With the widest types first, every tensor is aligned.
    pieces.sort_by_key(|piece| Reverse(piece.parts()[0].dtype.bits()));
    Files {
        metadata: [("format".into(), "pt".into())].into(),
        config: config(gathered, rank),
        pieces,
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
    let copied = gathered.extraction.as_ref().map(|it| &it.modules);
    let outermost = |path: &'_ str| {
        let mut around = path.match_indices('.').map(|(dot, _)| &path[..dot]);
        around
            .find(|it| copied.is_some_and(|all| all.contains(*it)))
            .unwrap_or(names::parent(path))
            .to_owned()
    };
    let modules_to_save: BTreeSet<_> = trained.map(|(path, _)| outermost(path)).collect();
    let has_classifier = modules_to_save.iter().any(|module| roles::is_in_classifier(module));
    let alpha = |rank: usize| (gathered.scale * rank as f64).round() as u64;
    let own_ranks = own_ranks(gathered, rank);
    let saves_biases =
        gathered.whole.iter().any(|(path, whole)| whole.is_in_place && path.contains("bias"));
    let fields = [
        ("peft_type", json!("LORA")),
        ("base_model_name_or_path", json!(gathered.base_model)),
        ("revision", json!(gathered.base_revision)),
        ("r", json!(rank)),
        ("lora_alpha", json!(alpha(rank))),
        ("rank_pattern", own_ranks.iter().cloned().collect()),
        ("alpha_pattern", own_ranks.into_iter().map(|(key, rank)| (key, alpha(rank))).collect()),
        ("target_modules", targets(gathered).collect()),
        ("modules_to_save", json!((!modules_to_save.is_empty()).then_some(modules_to_save))),
        ("bias", json!(if saves_biases { "all" } else { "none" })),
        ("use_dora", json!(gathered.is_dora())),
        ("fan_in_fan_out", json!(gathered.has_conv1d)),
        ("inference_mode", json!(true)),
    ];
    let class = gathered.extraction.as_ref().and_then(|it| it.class);
    let with_task = gathered.class_ending.or(class.filter(|_| has_classifier));
    let task = TASKS.iter().find(|(_, ending)| with_task.is_some_and(|it| it.ends_with(ending)));
    let task = task.map(|(task, _)| ("task_type", json!(task)));
    let class = class.map(|class| {
        ("auto_mapping", json!({"base_model_class": class, "parent_library": "transformers"}))
    });
    let version = gathered.extraction.as_ref().map(|_| ("peft_version", json!(SCALES_EMBEDDINGS)));
    let all = fields.into_iter().chain(task).chain(class).chain(version);
    all.map(|(name, value)| (name.into(), value)).collect()
}

/// PEFT gives a stack of experts the config's rank.
fn has_own_rank(gathered: &Gathered, module: &str) -> bool {
    gathered.has_own_ranks && experts::list_of(module).is_none()
}

/// Every module with factors. PEFT finds a stack of experts only by a name that has no expert's number.
fn targets(gathered: &Gathered) -> impl Iterator<Item = String> {
    let stack = |module: &String| Some(names::join(experts::list_of(module)?, names::leaf(module)));
    let stacks: BTreeSet<_> = gathered.factors.keys().filter_map(stack).collect();
    gathered.factors.keys().cloned().chain(stacks)
}

/// A pattern for each module that keeps a rank other than the config's.
fn own_ranks(gathered: &Gathered, rank: usize) -> Vec<(String, usize)> {
    let all = gathered.factors.iter().filter(|_| gathered.has_own_ranks);
    // A plain pattern would also match each module whose name ends in it.
    let ends =
        all.clone().flat_map(|(module, _)| endings(module).filter(|it| it.len() < module.len()));
    let ends: BTreeSet<_> = ends.collect();
    let pattern =
        |module: &str| if ends.contains(module) { format!("^{module}") } else { module.into() };
    all.filter(|(module, it)| it.rank() != rank && has_own_rank(gathered, module))
        .map(|(module, it)| (pattern(module), it.rank()))
        .collect()
}
