//! Tests through the public API and the built command. They are one crate, so that they link once.

mod support;

mod beside;
mod blend;
mod blend_refusals;
mod bridge;
mod checkpoints;
#[cfg(feature = "cli")]
mod cli;
mod diffusion;
mod distributed;
mod experts;
mod export;
mod extract;
mod folders;
mod forms;
mod gguf;
mod kinds;
#[cfg(target_os = "linux")]
mod large;
#[cfg(target_os = "linux")]
mod large_factors;
mod layer;
mod layering;
mod load;
mod messages;
mod methods;
mod names;
mod own_memory;
mod pickle;
mod placing;
mod planned_layers;
mod quantized;
mod random;
mod reading;
mod reduce;
#[cfg(target_os = "linux")]
mod resources;
mod serving;
mod stages;
mod stored;
mod summary;
mod swap;
#[cfg(target_os = "linux")]
mod threads;
mod trainers;
mod tying;
mod verify;
mod verify_classifier;
mod verify_quantized;
