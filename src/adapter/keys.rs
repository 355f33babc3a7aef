//! Sorts an adapter's keys by module. A key's spelling decides what its tensor is, never its shape.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::Dialect;
use crate::error::{Error, Problems, Result, ensure, error};
use crate::format::header::Stored;
use crate::names;

/// Put into paths by `torch.compile`, FSDP and activation checkpointing.
const WRAPPERS: [&str; 3] = ["_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"];

/// Parts of a key that say what the tensor is.
const ROLES: [&str; 23] = [
    "lora_A",
    "lora_B",
    "lora_embedding_A",
    "lora_embedding_B",
    "lora_magnitude_vector",
    "lora_a",
    "lora_b",
    "ia3_l",
    "hada_w1_a",
    "hada_w1_b",
    "hada_w2_a",
    "hada_w2_b",
    "hada_t1",
    "hada_t2",
    "lokr_w1",
    "lokr_w1_a",
    "lokr_w1_b",
    "lokr_w2",
    "lokr_w2_a",
    "lokr_w2_b",
    "lokr_t2",
    "trainable_tokens_delta",
    // mlx-lm's DoRA magnitudes, but only beside its factors.
    "m",
];

pub const LORA_BIAS: &str = "lora_B.bias";

/// Saved beside what was trained, and no part of the adapted model's output.
const UNUSED: [&str; 4] = [
    "original_module",
    "trainable_tokens_original",
    "lora_velora_embed",
    "lora_monteclora_sampler",
];

/// The tensors of one adapted module, by role.
pub type Group = BTreeMap<&'static str, Arc<Stored>>;

pub struct Whole {
    pub tensor: Arc<Stored>,
    /// Whether the key goes through `base_layer`.
    pub is_under_adapter: bool,
}

#[derive(Default)]
pub struct Sorted {
    /// By module, and by how many `base_layer`s follow it. PEFT nests one per adapted parameter.
    pub groups: BTreeMap<(String, usize), Group>,
    /// By parameter path.
    pub whole: BTreeMap<String, Whole>,
    /// The modules that are torch's `MultiheadAttention`, whose `out_proj` PEFT adapts from within.
    pub attentions: BTreeSet<String>,
}

pub fn dialect_of(role: &str) -> Dialect {
    if ["lora_a", "lora_b", "m"].contains(&role) { Dialect::MlxLm } else { Dialect::Peft }
}

/// The parts of a key's in-memory path.
fn unwrap(key: &str) -> Vec<&str> {
    let parts: Vec<_> = key.split('.').filter(|part| !WRAPPERS.contains(part)).collect();
    let mut parts = parts.as_slice();
    while let ["module", rest @ ..] | ["base_model", "model", rest @ ..] = parts {
        parts = rest;
    }
    parts.into()
}

struct Factor<'a> {
    module: &'a [&'a str],
    role: &'static str,
    adapter_name: Option<&'a str>,
}

fn parse_factor<'a>(parts: &'a [&'a str]) -> Option<Factor<'a>> {
    let role_at =
        |(at, part): (usize, &&str)| Some((at, *ROLES.iter().find(|role| *role == part)?));
    let (at, role) = parts.iter().enumerate().rev().find_map(role_at)?;
    let (role, name) = match &parts[at + 1..] {
        [name @ .., "bias"] if role == "lora_B" => (LORA_BIAS, name),
        [.., "bias"] => return None,
        [name @ .., "weight"] | name => (role, name),
    };
    (name.len() <= usize::from(role != "m")).then_some(Factor {
        module: &parts[..at],
        role,
        adapter_name: name.first().copied(),
    })
}

/// The path without the modules that PEFT wraps a layer in, and how many at its end were `base_layer`.
fn bare(path: &[&str]) -> (String, usize) {
    let is_wrapping = |part: &&str| ["base_layer", "token_adapter"].contains(part);
    let wrappings = path.iter().rev().take_while(|part| is_wrapping(part));
    let depth = wrappings.filter(|part| **part == "base_layer").count();
    let parts: Vec<_> = path.iter().copied().filter(|part| !is_wrapping(part)).collect();
    (parts.join("."), depth)
}

/// The path that a key through `modules_to_save` stands for.
fn saved_copy(parts: &[&str], adapter_name: Option<&str>) -> Option<String> {
    let at = parts.iter().position(|part| *part == "modules_to_save")?;
    let rest = match &parts[at + 1..] {
        [name, rest @ ..]
            if !rest.is_empty() && (*name == "default" || Some(*name) == adapter_name) =>
        {
            rest
        }
        rest => rest,
    };
    Some([&parts[..at], rest].concat().join("."))
}

fn duplicates(one: &Stored, other: &Stored) -> Error {
    let (one, other) = ((&one.name).min(&other.name), (&one.name).max(&other.name));
    error!(InvalidAdapter, "{one} and {other} are duplicates of one tensor; remove one of them")
        .about(one)
}

pub fn sort(tensors: &[Arc<Stored>]) -> Result<Sorted> {
    let keys: Vec<_> = tensors.iter().map(|tensor| (tensor, unwrap(&tensor.name))).collect();
    let factors = || keys.iter().filter_map(|(_, parts)| parse_factor(parts));
    let adapter_names: BTreeSet<_> = factors().filter_map(|factor| factor.adapter_name).collect();
    ensure!(
        adapter_names.len() < 2,
        InvalidAdapter,
        "the file holds several adapters ({}); save each by itself with save_pretrained",
        Vec::from_iter(adapter_names).join(", ")
    );
    let with_lora: BTreeSet<_> = factors()
        .filter(|factor| factor.role.starts_with("lora_"))
        .map(|factor| factor.module)
        .collect();

    let mut problems = Problems::default();
    let mut sorted = Sorted::default();
    let mut copies = BTreeMap::new();
    for (tensor, parts) in &keys {
        let factor = parse_factor(parts)
            .filter(|factor| factor.role != "m" || with_lora.contains(factor.module));
        let earlier = if parts.iter().any(|part| UNUSED.contains(part)) {
            None
        } else if let Some(path) = saved_copy(parts, adapter_names.first().copied()) {
            copies.insert(path, Arc::clone(tensor))
        } else if let Some(factor) = factor {
            if let [outer @ .., "base_layer", "out_proj"] = factor.module {
                sorted.attentions.insert(bare(outer).0);
            }
            let group = sorted.groups.entry(bare(factor.module)).or_default();
            group.insert(factor.role, Arc::clone(tensor))
        } else if parts.iter().any(|part| part.starts_with("lora_") || part.starts_with("lora-")) {
            let key = &tensor.name;
            let error = error!(
                Unsupported,
                "{key} is not a tensor of a kind of adapter that can be fused; merge it with the tool that trained it"
            );
            problems.push(error.about(key));
            None
        } else {
            let (parameter, module) = parts.split_last().unwrap_or((&"", &[]));
            let (module, depth) = bare(module);
            let whole = Whole { tensor: Arc::clone(tensor), is_under_adapter: depth > 0 };
            let earlier = sorted.whole.insert(names::join(&module, parameter), whole);
            earlier.map(|earlier| earlier.tensor)
        };
        if let Some(earlier) = earlier {
            problems.push(duplicates(&earlier, tensor));
        }
    }
    // PEFT saves these beside the plain key; a raw state dict has them alone.
    for (path, tensor) in copies {
        sorted.whole.entry(path).or_insert(Whole { tensor, is_under_adapter: false });
    }
    problems.finish().map(|()| sorted)
}
