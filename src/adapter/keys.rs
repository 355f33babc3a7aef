//! Sorts an adapter's keys by module. A key's spelling decides what its tensor is, never its shape.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::Dialect;
use crate::error::{Problems, Result, error};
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

/// The path without the modules that PEFT wraps a layer in, and how many were `base_layer`.
fn bare<'a>(mut path: &'a [&'a str]) -> (String, usize) {
    let mut depth = 0;
    while let [rest @ .., last @ ("base_layer" | "token_adapter")] = path {
        depth += usize::from(*last == "base_layer");
        path = rest;
    }
    (path.join("."), depth)
}

pub fn sort(tensors: &[Arc<Stored>]) -> Result<Sorted> {
    let keys: Vec<_> = tensors.iter().map(|tensor| (tensor, unwrap(&tensor.name))).collect();
    let factors = || keys.iter().filter_map(|(_, parts)| parse_factor(parts));
    let adapter_names: BTreeSet<_> = factors().filter_map(|factor| factor.adapter_name).collect();
    if adapter_names.len() > 1 {
        let names = Vec::from_iter(adapter_names).join(", ");
        return Err(error!(
            InvalidAdapter,
            "the file holds several adapters ({names}); save each by itself with save_pretrained"
        ));
    }
    let with_mlx_factors: BTreeSet<_> = factors()
        .filter(|factor| factor.role.starts_with("lora_"))
        .map(|factor| factor.module)
        .collect();

    let mut problems = Problems::default();
    let mut sorted = Sorted::default();
    let mut copies = Vec::new();
    for (tensor, parts) in &keys {
        let factor = parse_factor(parts)
            .filter(|factor| factor.role != "m" || with_mlx_factors.contains(factor.module));
        let earlier = if parts.iter().any(|part| UNUSED.contains(part)) {
            None
        } else if let Some(at) = parts.iter().position(|part| *part == "modules_to_save") {
            let rest = &parts[at + 1..];
            let is_named =
                rest.len() > 1 && (rest[0] == "default" || adapter_names.contains(rest[0]));
            copies
                .push((tensor, [&parts[..at], &rest[usize::from(is_named)..]].concat().join(".")));
            None
        } else if let Some(factor) = factor {
            sorted
                .groups
                .entry(bare(factor.module))
                .or_default()
                .insert(factor.role, Arc::clone(tensor))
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
            sorted
                .whole
                .insert(names::join(&module, parameter), whole)
                .map(|earlier| earlier.tensor)
        };
        if let Some(earlier) = earlier {
            let mut both = [&earlier.name, &tensor.name];
            both.sort();
            let [one, other] = both;
            problems.push(
                error!(
                    InvalidAdapter,
                    "{one} and {other} are duplicates of one tensor; remove one of them"
                )
                .about(one),
            );
        }
    }
    // PEFT saves these beside the plain key; a raw state dict has them alone.
    for (tensor, path) in copies {
        sorted
            .whole
            .entry(path)
            .or_insert_with(|| Whole { tensor: Arc::clone(tensor), is_under_adapter: false });
    }
    problems.finish().map(|()| sorted)
}
