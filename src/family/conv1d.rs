//! GPT-2's Conv1D layers, which store their weights as `[in, out]`.
//!
//! Source: the uses of `Conv1D` in transformers' models, and the hub's own code for BTLM and Jais.

use super::transformers::ModelType;
use crate::catalog::config::Config;
use crate::common::names;

/// The fused QKV weight. It is three times as long as it is wide, so its shape shows the layout.
pub const FUSED_QKV: &str = "attn.c_attn.weight";

const PROJECTIONS: [&str; 4] = ["c_attn", "c_proj", "c_fc", "q_attn"];

/// Whether a weight has the name of a layer that may be a Conv1D.
pub fn is_projection(key: &str) -> bool {
    names::leaf(key) == "weight" && PROJECTIONS.contains(&names::leaf(names::parent(key)))
}

const WITH_CONV1D: [&str; 8] =
    ["gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer", "clvp", "btlm", "jais"];
/// Models with code of their own on the hub, in which ordinary linear layers have these names.
const WITHOUT_CONV1D: [&str; 2] = ["qwen", "exaone"];

/// Whether the model's projections are Conv1D layers until it is converted, if its type tells.
pub fn is_used_by(config: &Config) -> Option<bool> {
    if config.is_type(|name| WITH_CONV1D.contains(&name)) {
        return Some(true);
    }
    let is_known = |name: &str| WITHOUT_CONV1D.contains(&name) || ModelType::named(name).is_some();
    config.is_type(is_known).then_some(false)
}

/// Whether a projection reads the model's hidden state. The others write it.
pub fn reads_hidden_state(key: &str) -> bool {
    names::leaf(names::parent(key)) != "c_proj"
}
