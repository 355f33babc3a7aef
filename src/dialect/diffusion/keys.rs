//! Sorts the keys of an image model's adapter by module. A key is a prefix, a path and a role.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::common::error::{Error, Problems, Result, error};
use crate::common::names;
use crate::family::diffusion::prefixes;
use crate::io::header::Stored;
use crate::update::module::Tensors;

pub const DOWN: &str = "lora_down";
pub const UP: &str = "lora_up";
pub const MID: &str = "lora_mid";
pub const UP_BIAS: &str = "lora_B.bias";
pub const ALPHA: &str = "alpha";
/// LyCORIS's magnitudes, whose shape shows their axis, and PEFT's, which are for the outputs.
pub const DORA_SCALE: &str = "dora_scale";
pub const MAGNITUDES: &str = "lora_magnitude_vector";
pub const DIFF: &str = "diff";
pub const DIFF_BIAS: &str = "diff_b";

/// How keys end in diffusers before it used PEFT.
pub const OLDER: [(&str, &str); 6] = [
    ("_lora.down.weight", DOWN),
    ("_lora.up.weight", UP),
    (".lora.down.weight", DOWN),
    (".lora.up.weight", UP),
    (".lora_linear_layer.down.weight", DOWN),
    (".lora_linear_layer.up.weight", UP),
];

/// The endings that PEFT never writes.
pub const FOREIGN: [(&str, &str); 6] = [
    (".lora_down.weight", DOWN),
    (".lora_up.weight", UP),
    (".lora_mid.weight", MID),
    (".dora_scale", DORA_SCALE),
    (".diff", DIFF),
    (".diff_b", DIFF_BIAS),
];

const OF_PEFT: [(&str, &str); 7] = [
    (".lora_A.weight", DOWN),
    (".lora_B.weight", UP),
    (".lora_A.default.weight", DOWN),
    (".lora_B.default.weight", UP),
    (".lora_B.bias", UP_BIAS),
    (".lora_magnitude_vector", MAGNITUDES),
    (".lora_magnitude_vector.weight", MAGNITUDES),
];

/// The roles that are spelled as they are named.
const PLAIN: [&str; 14] = [
    ALPHA,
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
];

/// Parts of a key that show a kind of adapter which is not fused, and what that is.
const REFUSED: [(&[&str], &str); 7] = [
    (&["oft_blocks", "oft_diag"], "LyCORIS's OFT"),
    (&["a1", "a2", "b1", "b2"], "LyCORIS's GLoRA"),
    (&["on_input"], "LyCORIS's IA3"),
    (&["w_norm", "b_norm"], "LyCORIS's differences on norms"),
    (&["set_weight", "reshape_weight"], "an adapter that replaces or reshapes a weight"),
    (&["qkv_lora1", "qkv_lora2", "proj_lora1", "proj_lora2"], "one of XLabs' adapters"),
    (&["lora_controlnet"], "a ControlNet"),
];

/// Whether a key shows such a kind even in a file without factors. XLabs' adapters and ControlNets
/// have no prefix.
pub fn is_refused(key: &str) -> bool {
    let role = names::leaf(key.strip_suffix(".weight").unwrap_or(key));
    let has_role = REFUSED.iter().any(|(parts, _)| parts.contains(&role));
    key == "lora_controlnet"
        || [".processor.qkv_lora", ".processor.proj_lora"].iter().any(|it| key.contains(it))
        || (has_role && key.starts_with("diffusion_model."))
}

fn refusal(key: &str) -> Error {
    let known = REFUSED.iter().find(|(parts, _)| key.split('.').any(|it| parts.contains(&it)));
    let what = known.map_or_else(
        || "is not a tensor of a kind of adapter that can be fused".into(),
        |(_, what)| format!("belongs to {what}, which lorafuse does not fuse"),
    );
    error!(Unsupported, "{key} {what}; merge it with the tool that trained it").about(key)
}

/// A key's module and role. The module has a dot after its prefix, even if the key has not.
fn parse(key: &str) -> Option<(String, &'static str)> {
    let mut endings = OLDER.into_iter().chain(FOREIGN).chain(OF_PEFT);
    let plain =
        || Some((names::parent(key), PLAIN.into_iter().find(|it| *it == names::leaf(key))?));
    let (module, role) = endings
        .find_map(|(ending, role)| Some((key.strip_suffix(ending)?, role)))
        .or_else(plain)?;
    let module = module.strip_prefix("base_model.model.").unwrap_or(module);
    let module = match prefixes::split_underscored(module) {
        Some((prefix, path)) => names::join(prefix, path),
        None if OLDER[..2].iter().any(|(ending, _)| key.ends_with(ending)) => of_processor(module),
        None => module.into(),
    };
    (!module.is_empty()).then_some((module, role))
}

/// The layer that an attention processor's factors are for.
fn of_processor(module: &str) -> String {
    let (outer, name) = (names::parent(module), names::leaf(module));
    let attention = outer.strip_suffix(".processor").unwrap_or(outer);
    match (names::leaf(attention), name.strip_prefix("to_")) {
        ("self_attn", Some(projection)) => format!("{attention}.{projection}_proj"),
        (_, Some("out")) => format!("{attention}.to_out.0"),
        _ => names::join(attention, name),
    }
}

pub fn sort(tensors: &[Arc<Stored>]) -> Result<BTreeMap<String, Tensors>> {
    let (mut modules, mut problems) = (BTreeMap::<_, Tensors>::new(), Problems::default());
    for tensor in tensors {
        let key = &tensor.name;
        let Some((module, role)) = parse(key) else {
            problems.push(refusal(key));
            continue;
        };
        let own = modules.entry(module).or_default();
        let error = if let Some((_, other)) = own.iter().find(|(own, _)| *own == role) {
            let other = &other.name;
            error!(
                InvalidAdapter,
                "{other} and {key} are duplicates of one tensor; remove one of them"
            )
        } else if tensor.count() == 0 {
            error!(InvalidAdapter, "{key} is empty; save the adapter again")
        } else if role != ALPHA && !tensor.dtype.is_real() {
            let dtype = tensor.dtype;
            error!(
                Unsupported,
                "{key} is {dtype}, and factors must be F32, F16 or BF16; convert them"
            )
        } else {
            own.push((role, tensor.clone()));
            continue;
        };
        problems.push(error.about(key));
    }
    problems.finish().map(|()| modules)
}
