//! One file for each kind of update, and the list of those that have tensors of their own.

mod adalora;
mod boft;
pub mod decomposed;
pub mod difference;
pub mod dora;
mod hira;
mod hra;
mod ia3;
mod ln_tuning;
mod loha;
mod lokr;
pub mod lora;
mod lora_bias;
mod miss;
mod oft;
mod olora;
mod pissa;
mod residual;
mod tokens;
mod vera;
pub mod whole;

use std::fmt;

pub use ln_tuning::{COPY, split_copy};

use super::module::{Module, Tensors};
use super::target::Target;
use crate::common::error::Result;
use crate::io::fields::Fields;

/// A module is read as the first kind here of which it has a tensor. So a variant, such as DoRA,
/// must come before the kind that it extends.
pub const KINDS: &[Kind] = &[
    ia3::KIND,
    loha::KIND,
    lokr::KIND,
    tokens::KIND,
    adalora::KIND,
    dora::KIND,
    pissa::KIND,
    olora::KIND,
    lora::KIND,
    oft::KIND,
    boft::KIND,
    vera::KIND,
    hra::KIND,
    miss::KIND,
    hira::KIND,
    ln_tuning::KIND,
];

/// The roles of tensors that are saved once, for all the modules of their kind.
pub const SHARED: &[&str] = &vera::SHARED;

/// Whether a module's tensors have size zero because it rightly has no update.
pub fn are_emptied(tensors: &Tensors) -> bool {
    adalora::are_emptied(tensors) || oft::are_emptied(tensors)
}

/// How a kind of update is saved, in the names that PEFT and LyCORIS use. A dialect that has other
/// names translates them, or builds the update itself.
pub struct Kind {
    pub method: Method,
    /// The config's `peft_type`, and what else it must say.
    pub peft_type: (&'static str, Option<Variant>),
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

/// How a config tells apart the kinds that share a `peft_type`.
#[derive(Clone, Copy)]
pub enum Variant {
    /// This field is true.
    Flag(&'static str),
    /// `init_lora_weights` has this value. The tensors do not show it.
    Start(&'static str),
}

impl Kind {
    /// Whether a config whose `peft_type` is this, in capitals, describes the kind.
    pub fn is_stated(&self, peft_type: &str, fields: &mut Fields) -> bool {
        let is_set = |variant| match variant {
            Variant::Flag(name) => fields.flag(name),
            Variant::Start(name) => (fields.get("init_lora_weights").and_then(|it| it.as_str()))
                .is_some_and(|start| start.eq_ignore_ascii_case(name)),
        };
        self.peft_type.0 == peft_type && self.peft_type.1.is_none_or(is_set)
    }

    /// Whether training began by rewriting the base's weight, in a way that the kind repeats.
    pub fn rewrites_base(&self) -> bool {
        matches!(self.peft_type.1, Some(Variant::Start(_)))
    }

    /// Whether a module can be of this kind, under a config that states that method.
    pub fn owns(&self, module: &Module, stated: Option<Method>) -> bool {
        (!self.rewrites_base() || stated == Some(self.method))
            && self.tensors.iter().any(|role| module.get(role).is_some())
    }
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
    /// A low-rank product is added, whose ranks were weighted and pruned in training.
    AdaLora,
    /// Blocks of inputs are rotated.
    Oft,
    /// The inputs are rotated by butterfly factors, and the outputs are multiplied by gains.
    Boft,
    /// The product of two shared random matrices is added, with trained gains.
    Vera,
    /// The inputs go through Householder reflections.
    Hra,
    /// One trained block is added repeatedly.
    Miss,
    /// The weight times a low-rank product, value by value, is added.
    Hira,
    /// The parameters of norms are replaced.
    #[serde(rename = "ln_tuning")]
    LnTuning,
    /// A low-rank product takes the place of the weight's largest singular triplets.
    Pissa,
    /// A low-rank product takes the place of the leading part of the weight's QR decomposition.
    Olora,
    /// A difference that is as large as its tensor is added.
    Difference,
}

impl Method {
    pub(crate) fn rewrites_base(self) -> bool {
        KINDS.iter().any(|kind| kind.method == self && kind.rewrites_base())
    }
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
            Self::AdaLora => "AdaLoRA",
            Self::Oft => "OFT",
            Self::Boft => "BOFT",
            Self::Vera => "VeRA",
            Self::Hra => "HRA",
            Self::Miss => "MiSS",
            Self::Hira => "HiRA",
            Self::LnTuning => "LN tuning",
            Self::Pissa => "PiSSA",
            Self::Olora => "OLoRA",
            Self::Difference => "differences",
        })
    }
}
