//! The containers of image and video models: diffusers' pipeline folder, the folder of one of its
//! components, and a single safetensors file. Each is made of what a safetensors folder is made of.

pub mod component;
mod copies;
pub mod pipeline;
pub mod single;
