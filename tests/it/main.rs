//! Tests through the public API and the built command. They are one crate, so that they link once.

mod support;

mod bridge;
#[cfg(feature = "cli")]
mod cli;
mod distributed;
mod export;
mod quantized;
mod stages;
