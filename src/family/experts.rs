//! The names and layouts of mixtures of experts.

use super::Types;
use super::conversion::Conversion;
use crate::catalog::config::Config;
use crate::common::names;

#[derive(Clone, Copy, PartialEq)]
pub enum Projection {
    Gate,
    Up,
    Down,
    /// The gate and the up projection as one matrix.
    GateUp,
}

const NAMES: [(&str, Projection); 11] = [
    // Qwen2-MoE's checkpoints, and the stacks of transformers 5 and of mlx-lm.
    ("gate_proj", Projection::Gate),
    ("up_proj", Projection::Up),
    ("down_proj", Projection::Down),
    ("gate_up_proj", Projection::GateUp),
    // Mixtral's checkpoints, and Tinker.
    ("w1", Projection::Gate),
    ("w3", Projection::Up),
    ("w2", Projection::Down),
    // mlx-lm's SwitchMLP, which has no gate.
    ("fc1", Projection::Up),
    ("fc2", Projection::Down),
    // Granite's checkpoints.
    ("input_linear", Projection::GateUp),
    ("output_linear", Projection::Down),
];

/// The module whose numbered children are the experts, if they are stored one by one.
pub const LIST: &str = "experts";

/// What lies between a block and its stacks: in mlx-lm's gemma4_text.py, in its other models, in
/// transformers 5, and in Granite's checkpoints.
pub const CONTAINERS: [&str; 4] = ["experts.switch_glu", "switch_mlp", LIST, ""];

/// GptOssExperts alternates the gate's outputs with the up projection's.
const ALTERNATING: Types = Types::Named(&["gpt_oss"]);

/// GPT-OSS is also the only family with these biases, which show it where there is no config.
pub const BIASES_OF_ALTERNATING: [&str; 2] =
    ["experts.gate_up_proj_bias", "experts.gate_proj.bias"];

/// Llama4TextExperts holds its matrices as `[in, out]` and, unlike the other classes that do, does
/// not tell PEFT.
const TRANSPOSED_UNKNOWN_TO_PEFT: Types = Types::Starting(&["llama4"]);

/// The experts of one model.
pub struct ExpertLayout {
    /// The names that a projection may have. Those in the model's own conversion come first.
    pub names: Vec<(&'static str, Projection)>,
    pub alternates: bool,
    pub is_transposed_unknown_to_peft: bool,
}

impl ExpertLayout {
    pub fn of(config: &Config, conversion: &Conversion) -> Self {
        let mut names = Vec::new();
        for (stack, modules) in conversion.expert_stacks() {
            match NAMES.iter().find(|(name, _)| *name == stack) {
                Some((_, Projection::GateUp)) => {
                    names.extend(modules.into_iter().zip([Projection::Gate, Projection::Up]));
                }
                Some((_, projection)) => names.extend(modules.into_iter().zip([*projection])),
                None => {}
            }
        }
        let own: Vec<_> = names.iter().map(|(name, _)| *name).collect();
        names.extend(NAMES.iter().filter(|(name, _)| !own.contains(name)));
        Self {
            names,
            alternates: ALTERNATING.include(config),
            is_transposed_unknown_to_peft: TRANSPOSED_UNKNOWN_TO_PEFT.include(config),
        }
    }
}

/// Whether a path is that of an expert's tensor, or of a stack.
pub fn is_in_experts(path: &str) -> bool {
    CONTAINERS.iter().any(|container| !container.is_empty() && path.contains(container))
}

/// The list that holds a projection of one numbered expert, such as `mlp.experts` for `mlp.experts.3.w1`.
pub fn list_of(module: &str) -> Option<&str> {
    let expert = names::parent(module);
    let list = names::parent(expert);
    (names::number(names::leaf(expert)).is_some() && names::leaf(list) == LIST).then_some(list)
}

/// Whether PEFT stacks the factors of single experts for this type of model, or else passes over them.
/// Source: the types with Mixtral's or Qwen2-MoE's pattern in PEFT 0.22's `transformers_weight_conversion.py`.
pub fn are_stacked_by_peft(model_type: &str) -> bool {
    const TYPES: [&str; 29] = [
        "afmoe",
        "beam",
        "cohere2_moe",
        "deepseek_v2",
        "deepseek_v3",
        "deepseek_v32",
        "dots1",
        "ernie4_5_moe",
        "exaone_moe",
        "flex_olmo",
        "glm4_moe",
        "glm4_moe_lite",
        "glm4v_moe",
        "glm_moe_dsa",
        "hunyuan_v1_moe",
        "longcat_flash",
        "mellum",
        "minimax",
        "minimax_m2",
        "mixtral",
        "olmoe",
        "qwen2_moe",
        "qwen3_moe",
        "qwen3_next",
        "qwen3_omni_moe",
        "qwen3_omni_moe_text",
        "qwen3_omni_moe_thinker",
        "sarvam_mla",
        "solar_open",
    ];
    TYPES.contains(&model_type)
}
