//! Image and video models. Such a model is several networks, its *components*: a denoiser, up to three
//! text encoders and a VAE. Most families have two sets of names, diffusers' and the original
//! authors', and a base and its adapter choose between them independently.

mod components;
mod families;
mod naming;
pub mod prefixes;
mod tables;

pub use components::{Component, Kind, components, is_model};
pub use families::{ARCHITECTURE, Family, is_in_unet};
pub use naming::{Link, Naming};
pub use tables::Change;
