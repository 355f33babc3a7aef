//! mlx-lm, and the trainers that save its files: mlx-vlm, and Unsloth on a Mac.

mod config;
mod read;
mod vlm;
mod write;

use super::{Conventions, OlderFile, Spec};
use crate::family::Framework;

pub const SPEC: Spec = Spec {
    name: "mlx-lm",
    weights_file: "adapters.safetensors",
    older_file: Some(OlderFile {
        name: "adapters.npz",
        refusal: Some(
            "from an mlx-lm that recorded no scale; save its arrays with mx.save_safetensors, and give the scale",
        ),
    }),
    conventions: Conventions {
        framework: Framework::MlxLm,
        names_components: false,
        names_converted_tensors: true,
        shares_tied_table: true,
        defines_conv1d_merge: false,
        has_one_class_per_model: true,
        states_whole_alpha: false,
        writes_expert_stacks: true,
        writes_whole_tensors: false,
    },
    owns_key: |key| read::ROLES.are_in(key),
    owns_older_keys: vlm::are_own,
    owns_config: config::is_own,
    parse_config: |fields| Ok(config::parse(fields)),
    read: read::read,
    write: Some(write::files),
};
