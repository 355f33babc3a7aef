//! The file formats that checkpoints and adapters share.

pub mod fields;
pub mod folder;
pub mod gguf;
pub mod header;
pub mod input;
pub mod json;
pub mod pattern;
pub mod staging;
mod strided;
pub mod torch;
