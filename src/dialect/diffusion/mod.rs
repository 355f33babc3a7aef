//! The adapters of image and video models: those of diffusers, of kohya's scripts and the trainers that
//! follow them, and of ComfyUI. Files mix the three tools' spellings, so one reader takes them all.

mod header;
mod keys;
mod read;
pub mod write;

use std::sync::Arc;

pub use header::ignore_fields;

use super::reading::settings::Settings;
use super::{Conventions, Dialect, OlderFile, Spec};
use crate::family::Framework;
use crate::family::diffusion::{Family, prefixes};
use crate::io::header::{Metadata, Stored};

pub const DIFFUSERS: Spec = Spec {
    name: "diffusers",
    weights_file: "pytorch_lora_weights.safetensors",
    older_file: Some(OlderFile { name: "pytorch_lora_weights.bin", refusal: None }),
    ..KOHYA
};

pub const COMFY_UI: Spec = Spec { name: "ComfyUI", ..KOHYA };

pub const KOHYA: Spec = Spec {
    name: "kohya",
    weights_file: "lora.safetensors",
    older_file: None,
    conventions: Conventions {
        framework: Framework::Transformers,
        names_components: true,
        names_converted_tensors: false,
        shares_tied_table: false,
        defines_conv1d_merge: false,
        has_one_class_per_model: true,
        states_whole_alpha: false,
        writes_expert_stacks: false,
        writes_whole_tensors: false,
    },
    owns_key: |_| false,
    owns_older_keys: |_| false,
    owns_config: |_| false,
    parse_config: |_| Ok(Settings::default()),
    read: read::read,
    write: None,
};

/// The dialect of a file, if it is one of these. They share PEFT's names for factors, so a file that
/// PEFT could have written is PEFT's if it comes with a config, or if nothing shows an image model.
pub fn recognise(
    tensors: &[Arc<Stored>],
    metadata: &Metadata,
    has_config: bool,
) -> Option<Dialect> {
    let any = |test: &dyn Fn(&str) -> bool| tensors.iter().any(|tensor| test(&tensor.name));
    if any(&|key| prefixes::split_underscored(key).is_some()) {
        return Some(Dialect::Kohya);
    } else if metadata.contains_key(header::CONFIGS) {
        return Some(Dialect::Diffusers);
    } else if has_config {
        return None;
    }
    let has_ending = |all: &[(&str, &str)]| any(&|key| all.iter().any(|it| key.ends_with(it.0)));
    let has_factors = super::has_factors(tensors);
    let is_foreign = has_ending(&keys::FOREIGN)
        || (has_factors && any(&|key| key.ends_with(".alpha")))
        || any(&keys::is_refused);
    let is_diffusers = |key: &str| match prefixes::of(key).0 {
        "unet" | "text_encoder_2" | "text_encoder_3" => true,
        // Language models have text encoders too, whose modules are not named as CLIP's are.
        "text_encoder" => {
            is_foreign
                || key.contains(".text_model.")
                || (key.contains(".encoder.layers.") && key.contains(".self_attn."))
        }
        "transformer" => {
            is_foreign
                || key.contains("transformer_blocks.")
                || Family::of_adapter([(key, None)].into_iter()).is_some()
                || key.contains(".attn1.")
        }
        _ => false,
    };
    let is_comfy =
        |key: &str| key.contains("diffusion_model.") || key.starts_with("text_encoders.");
    if has_ending(&keys::OLDER) || ((has_factors || is_foreign) && any(&is_diffusers)) {
        Some(Dialect::Diffusers)
    } else {
        (is_foreign || (has_factors && any(&is_comfy))).then_some(Dialect::ComfyUi)
    }
}
