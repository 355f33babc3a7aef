//! Projections that a model stores as consecutive rows of one matrix, such as q, k and v.
//!
//! Some trainers, such as Tinker, adapt them apart. Only the listed types are known to keep each
//! projection's rows together and in this order. GPT-NeoX and CodeGen, for example, do not.

use super::Types;
use crate::catalog::config::Config;

/// How many rows one projection has.
#[derive(Clone, Copy)]
pub enum Height {
    /// As many as this other module of the block has inputs.
    InputsOf(&'static str),
    /// An equal share of the rows that the other projections leave.
    Share,
}

pub struct FusedProjections {
    types: Types,
    /// The module that holds them all.
    pub module: &'static str,
    pub projections: &'static [(&'static str, Height)],
}

const FUSED: [FusedProjections; 4] = [
    // Phi3Attention
    FusedProjections {
        types: Types::Named(&["phi3", "phi3_v", "phi4_multimodal", "phi4mm"]),
        module: "qkv_proj",
        projections: &[
            ("q_proj", Height::InputsOf("o_proj")),
            ("k_proj", Height::Share),
            ("v_proj", Height::Share),
        ],
    },
    // Phi3MLP, GlmMLP and Glm4MLP
    FusedProjections {
        types: Types::Named(&[
            "phi3",
            "phi3_v",
            "phi4_multimodal",
            "phi4mm",
            "glm",
            "glm4",
            "glm4v",
            "glm4v_text",
        ]),
        module: "gate_up_proj",
        projections: &[("gate_proj", Height::Share), ("up_proj", Height::Share)],
    },
    // Qwen3_5GatedDeltaNet and Qwen4GatedDeltaNet
    FusedProjections {
        types: Types::Starting(&["qwen3_5", "qwen4"]),
        module: "in_proj_qkv",
        projections: &[
            ("in_proj_q", Height::Share),
            ("in_proj_k", Height::Share),
            ("in_proj_v", Height::InputsOf("out_proj")),
        ],
    },
    // NemotronHMamba2Mixer. The rows after these two have no name of their own.
    FusedProjections {
        types: Types::Named(&["nemotron_h"]),
        module: "in_proj",
        projections: &[
            ("gate_proj", Height::InputsOf("out_proj")),
            ("x_proj", Height::InputsOf("out_proj")),
            ("", Height::Share),
        ],
    },
];

impl FusedProjections {
    /// The matrix that holds a projection of this name in the text model, and its place there.
    pub fn holding(config: &Config, projection: &str) -> Option<(&'static Self, usize)> {
        FUSED.iter().find_map(|fused| {
            let at = fused.projections.iter().position(|(name, _)| *name == projection)?;
            fused.types.include(config).then_some((fused, at))
        })
    }

    /// The entry with exactly these projections, for a split that transformers makes itself.
    pub fn of_projections(names: &[&str]) -> Option<&'static Self> {
        FUSED.iter().find(|fused| fused.projections.iter().map(|(name, _)| name).eq(names))
    }

    /// The rows of each projection, if `inputs_of` gives what they depend on and they fill `total`.
    pub fn sizes(
        &self,
        total: usize,
        inputs_of: impl Fn(&str) -> Option<usize>,
    ) -> Option<Vec<usize>> {
        let stated = self.projections.iter().map(|(_, size)| match size {
            Height::InputsOf(module) => inputs_of(module).map(Some),
            Height::Share => Some(None),
        });
        let stated: Vec<Option<usize>> = stated.collect::<Option<_>>()?;
        let left = total.checked_sub(stated.iter().flatten().sum())?;
        let shares = stated.iter().filter(|rows| rows.is_none()).count();
        let share = left.checked_div(shares).filter(|share| share * shares == left)?;
        Some(stated.into_iter().map(|rows| rows.unwrap_or(share)).collect())
    }
}
