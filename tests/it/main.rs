//! Tests through the public API and the built command. They are one crate, so that they link once.

mod support;

mod blend;
mod blend_refusals;
mod bridge;
mod checkpoints;
#[cfg(feature = "cli")]
mod cli;
mod distributed;
mod experts;
mod export;
mod folders;
mod kinds;
#[cfg(target_os = "linux")]
mod large;
mod layer;
mod load;
mod pickle;
mod placing;
mod quantized;
mod random;
mod reading;
#[cfg(target_os = "linux")]
mod resources;
mod stages;
mod swap;
mod tying;
mod verify;
mod verify_quantized;
