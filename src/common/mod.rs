//! The vocabulary that every other module uses.

pub mod dtype;
pub mod error;
pub mod extremes;
pub mod ggml;
pub mod limits;
pub mod message;
pub mod names;
pub mod options;
pub mod part;
pub mod threads;
pub mod words;
