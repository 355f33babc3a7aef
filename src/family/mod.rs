//! What is known about particular families of models, as tables. Each entry names its source.
//!
//! Code outside this folder asks these modules, and never names a family itself.

pub mod architecture;
pub mod biases;
pub mod conv1d;
pub mod conversion;
pub mod diffusion;
pub mod experts;
pub mod fused;
pub mod gguf;
pub mod layers;
pub mod mlx_conversion;
pub mod module_names;
pub mod pattern;
pub mod quantizing;
pub mod rescaled;
pub mod roles;
pub mod synonyms;
pub mod ties;
pub mod transform;
pub mod transformers;

use crate::catalog::config::Config;

/// A library of model classes. The same checkpoint can have other names and values in each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framework {
    Transformers,
    MlxLm,
}

/// The values of `model_type` that an entry of a table is for.
#[derive(Clone, Copy)]
enum Types {
    Any,
    Passing(fn(&Config) -> bool),
    Named(&'static [&'static str]),
    /// Every type whose name starts with one of these, as `qwen3_5_moe` starts with `qwen3_5`.
    Starting(&'static [&'static str]),
}

impl Types {
    /// Whether the model, or the text model inside it, is of one of these types.
    fn include(self, config: &Config) -> bool {
        match self {
            Self::Any => true,
            Self::Passing(test) => test(config),
            Self::Named(types) => config.is_type(|name| types.contains(&name)),
            Self::Starting(starts) => {
                config.is_type(|name| starts.iter().any(|start| name.starts_with(start)))
            }
        }
    }
}
