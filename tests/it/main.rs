//! Tests through the public API and the built command. They are one crate, so that they link once.

mod support;

#[cfg(feature = "cli")]
mod cli;
mod stages;
