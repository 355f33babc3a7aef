//! Tests through the public API and the built command. They are one crate, so that they link once.

mod support;

mod blend;
mod bridge;
#[cfg(feature = "cli")]
mod cli;
mod distributed;
mod export;
mod layer;
mod load;
mod quantized;
mod stages;
mod swap;
