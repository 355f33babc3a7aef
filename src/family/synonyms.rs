//! Names that tools give to the same module, beyond what transformers' conversion table says.

use super::Types;
use super::transformers::ModelType;
use crate::catalog::config::Config;

/// Two runs of names that stand for each other, and the types that they do so in.
/// A type that transformers does not know has no conversion table, and gets them all.
const MODULES: [(&str, &str, Types); 3] = [
    // mlx-lm's gpt_neox.py keeps the checkpoint's name for the head, under `model`.
    ("lm_head", "embed_out", Types::Named(&["gpt_neox"])),
    // mlx-lm's mixtral.py keeps the checkpoint's name, which transformers 5 changes.
    ("mlp", "block_sparse_moe", Types::Named(&["mixtral"])),
    // mlx-lm's gpt_oss.py
    ("experts.down_proj_bias", "experts.down_proj.bias", Types::Named(&["gpt_oss"])),
];

/// mlx-lm's gpt_neox.py calls the list of layers `h`.
const LAYERS_ARE_H: Types = Types::Named(&["gpt_neox"]);

/// mlx-vlm calls every vision tower `vision_tower`. transformers 4 put a `vision_model` inside the
/// towers of CLIP and SigLIP, and transformers 5 does not.
const VISION_TOWERS: [&str; 3] = ["vision_tower", "visual", "vision_model"];

/// The synonyms of one model.
pub struct Synonyms {
    modules: Vec<(&'static str, &'static str)>,
    layers_are_h: bool,
}

impl Synonyms {
    pub fn of(config: &Config) -> Self {
        let is_known = config.is_type(|name| ModelType::named(name).is_some());
        let own = MODULES.iter().filter(|(.., types)| !is_known || types.include(config));
        Self {
            modules: own.flat_map(|&(one, other, _)| [(one, other), (other, one)]).collect(),
            layers_are_h: LAYERS_ARE_H.include(config),
        }
    }

    /// Each run of names, with one that may stand in its place.
    pub fn modules(&self) -> &[(&'static str, &'static str)] {
        &self.modules
    }

    /// Gives the names of a prefix their usual spellings. `is_stack` says that layers follow it.
    pub fn normalize(&self, prefix: &mut Vec<&str>, is_stack: bool) {
        let tower = VISION_TOWERS[0];
        prefix
            .iter_mut()
            .filter(|name| VISION_TOWERS.contains(name))
            .for_each(|name| *name = tower);
        prefix.dedup_by(|one, other| *one == tower && *other == tower);
        if let Some(last @ &mut "h") = prefix.last_mut().filter(|_| is_stack && self.layers_are_h) {
            *last = "layers";
        }
    }
}
