//! Tests through the public API and the built command. They are one crate, so that they link once.

mod support;

mod stages;
