//! The file formats that checkpoints and adapters share.

pub mod folder;
pub mod header;
pub mod input;
pub mod json;
pub mod staging;
pub mod torch;
