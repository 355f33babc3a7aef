//! One file for each kind of update, and the list of those that have tensors of their own.

pub mod decomposed;
pub mod difference;
pub mod dora;
mod ia3;
mod loha;
mod lokr;
pub mod lora;
mod lora_bias;
mod tokens;
pub mod whole;

use std::fmt;

use super::module::Module;
use super::target::Target;
use crate::common::error::Result;
use crate::io::fields::Fields;

/// A module is read as the first kind here of which it has a tensor. So a variant, such as DoRA,
/// must come before the kind that it extends.
pub const KINDS: &[Kind] =
    &[ia3::KIND, loha::KIND, lokr::KIND, tokens::KIND, dora::KIND, lora::KIND];

/// How a kind of update is saved, in the names that PEFT and LyCORIS use. A dialect that has other
/// names translates them, or builds the update itself.
pub struct Kind {
    pub method: Method,
    /// The config's `peft_type`, and a flag that must be set as well.
    pub peft_type: (&'static str, Option<&'static str>),
    /// The roles of its tensors, as they appear in keys.
    pub tensors: &'static [&'static str],
    /// The config field that holds alpha, or `None` if the kind has no scale.
    pub alpha_field: Option<&'static str>,
    /// Whether it may accompany any other kind, on modules that the config does not select.
    pub is_add_on: bool,
    /// Takes the kind's own fields from the config. It is also told which method the config states;
    /// that is `None` if there is no config.
    pub reader: fn(&mut Fields, Option<Method>) -> Reader,
}

/// Checks one module's tensors, and turns them into targets.
pub type Reader = Box<dyn Fn(&mut Module) -> Result<Vec<Target>>>;

/// A way of changing weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Method {
    /// A low-rank product is added. This includes rsLoRA.
    Lora,
    /// A low-rank product is added, and the result is rescaled to trained magnitudes.
    Dora,
    /// Inputs or outputs are multiplied by trained gains.
    Ia3,
    /// The element-wise product of two low-rank products is added.
    LoHa,
    /// A Kronecker product is added.
    LoKr,
    /// Some rows of an embedding are replaced.
    Tokens,
    /// Whole tensors are replaced or added.
    Whole,
    /// A difference that is as large as its tensor is added.
    Difference,
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Lora => "LoRA",
            Self::Dora => "DoRA",
            Self::Ia3 => "IA3",
            Self::LoHa => "LoHa",
            Self::LoKr => "LoKr",
            Self::Tokens => "trainable tokens",
            Self::Whole => "whole tensors",
            Self::Difference => "differences",
        })
    }
}
