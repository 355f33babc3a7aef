//! How the start of an adapter's key names a component.
//!
//! Source: diffusers' loaders, kohya's sd-scripts, OneTrainer, LyCORIS and ComfyUI's `lora.py`.

use crate::common::names;

/// The component that a prefix stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Denoiser,
    /// The text encoder that has this folder in a pipeline.
    Text(&'static str),
    /// The T5 encoder, whichever number it has.
    T5,
    /// Only the rest of the names can tell.
    Unstated,
}

const FIRST: Role = Role::Text("text_encoder");
const SECOND: Role = Role::Text("text_encoder_2");

/// Each is followed by a path in which the dots have become underscores.
const UNDERSCORED: [(&str, Role); 7] = [
    ("lora_unet", Role::Denoiser),
    ("lora_transformer", Role::Denoiser),
    ("lora_te", FIRST),
    ("lora_te1", FIRST),
    ("lora_te2", SECOND),
    ("lora_te3", Role::T5),
    ("lycoris", Role::Unstated),
];

const DOTTED: [(&str, Role); 11] = [
    ("unet", Role::Denoiser),
    ("transformer", Role::Denoiser),
    ("diffusion_model", Role::Denoiser),
    ("model.diffusion_model", Role::Denoiser),
    ("text_encoder", FIRST),
    ("text_encoder_2", SECOND),
    ("text_encoder_3", Role::Text("text_encoder_3")),
    ("text_encoders.clip_l.transformer", FIRST),
    ("text_encoders.clip_h.transformer", FIRST),
    ("text_encoders.clip_g.transformer", SECOND),
    ("text_encoders.t5xxl.transformer", Role::T5),
];

impl Role {
    /// What messages call it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Denoiser => "denoiser",
            Self::Text(name) => name,
            Self::T5 => "T5 text encoder",
            Self::Unstated => "unnamed component",
        }
    }
}

/// The prefix and the rest of a key such as `lora_unet_mid_block`, if it starts in that way.
pub fn split_underscored(key: &str) -> Option<(&'static str, &str)> {
    let split = |prefix| Some((prefix, key.strip_prefix(prefix)?.strip_prefix('_')?));
    UNDERSCORED.into_iter().find_map(|(prefix, _)| split(prefix))
}

/// Whether the rest of this path has underscores for dots. Readers put a dot after its prefix.
pub fn is_underscored(path: &str) -> bool {
    UNDERSCORED.iter().any(|(prefix, _)| names::is_within(path, prefix))
}

/// A path's prefix, which is empty if it has none, and the role of that.
pub fn of(path: &str) -> (&'static str, Role) {
    let mut all = DOTTED.into_iter().chain(UNDERSCORED);
    all.find(|(prefix, _)| names::is_within(path, prefix)).unwrap_or(("", Role::Unstated))
}

/// What follows a prefix in a path that has it.
pub fn after<'a>(path: &'a str, prefix: &str) -> &'a str {
    path[prefix.len()..].trim_start_matches('.')
}
