//! Hugging Face's PEFT, and the trainers that save its files with additions of their own.

mod config;
mod read;
mod site;
mod tinker;
mod write;

pub use read::{DEFAULT_ALPHA, ROLES};

use super::{Conventions, OlderFile, Spec};
use crate::family::Framework;

pub const SPEC: Spec = Spec {
    name: "PEFT",
    weights_file: "adapter_model.safetensors",
    older_file: Some(OlderFile { name: "adapter_model.bin", refusal: None }),
    conventions: Conventions {
        framework: Framework::Transformers,
        names_components: false,
        names_converted_tensors: false,
        shares_tied_table: false,
        defines_conv1d_merge: true,
        has_one_class_per_model: false,
        states_whole_alpha: true,
        writes_expert_stacks: false,
        writes_whole_tensors: true,
    },
    owns_key: |key| read::ROLES.are_in(key),
    owns_older_keys: |_| false,
    owns_config: |config| {
        let has = |field| config.contains_key(field);
        has("peft_type") || (has("lora_alpha") && !has("lora_parameters"))
    },
    parse_config: config::parse,
    read: read::read,
    write: Some(write::files),
};
