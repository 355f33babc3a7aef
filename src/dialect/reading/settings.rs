//! What an adapter's config says, whichever tool wrote it.

use super::expert_layouts::ExpertLayouts;
use super::per_module::PerModule;
use super::selection::Selection;
use crate::dialect::Dialect;
use crate::family::diffusion::Family;
use crate::family::gguf::Architecture;
use crate::io::pattern::Suffixes;
use crate::update::kinds::{Method, Reader};

/// The default stands for an adapter that has no config: it states nothing and forbids nothing.
#[derive(Default)]
pub struct Settings {
    pub dialect: Option<Dialect>,
    pub method: Option<Method>,
    pub rank: PerModule<usize>,
    pub alpha: PerModule<f64>,
    /// The scale itself, which mlx-lm states in place of alpha.
    pub scale: PerModule<f64>,
    /// The names that those three have in the file, for messages.
    pub rank_field: &'static str,
    pub alpha_field: &'static str,
    pub scale_field: &'static str,
    /// The alpha that the tool assumes if neither the config nor the header gives one.
    pub default_alpha: Option<f64>,
    /// mlx-vlm's `alpha`, which does not settle the scale and serves only to explain that.
    pub vlm_alpha: Option<f64>,
    pub is_rank_stabilised: bool,
    /// PEFT before 0.22 added the update of a `MultiheadAttention`'s `out_proj` twice.
    pub doubles_attention_output: bool,
    pub selection: Selection,
    pub modules_to_save: Suffixes,
    pub saves_biases: bool,
    pub target_parameters: Vec<String>,
    pub expert_layouts: ExpertLayouts,
    /// A reader for each of `KINDS`, if the config has the fields that they take.
    pub readers: Option<Vec<Reader>>,
    pub hints: Hints,
    pub warnings: Vec<String>,
}

/// What the planner and the reports need from the config.
#[derive(Clone, Debug, Default)]
pub struct Hints {
    pub fan_in_fan_out: bool,
    pub peft_version: Option<[usize; 3]>,
    /// Whether that version was a development build, which may act like the release before it.
    pub is_development_build: bool,
    /// The ending of the adapted class's name, such as `ForSequenceClassification`, if its task
    /// brings a new head.
    pub class_ending: Option<&'static str>,
    /// Whether training may have added an embedding's update after the model's embedding scale.
    pub may_skip_embedding_scale: bool,
    /// Whether the adapted model had another head than the one that predicts tokens, or none.
    pub is_for_other_task: bool,
    /// How many layers mlx-lm adapts, counted from the last.
    pub last_layers: Option<usize>,
    /// The class of the model that was adapted.
    pub class: Option<String>,
    /// The architecture whose order of rows the factors have, if llama.cpp converted them.
    pub converted_to: Option<&'static Architecture>,
    /// The family of image models that the file's header names, and the words that it says to prompt with.
    pub stated_family: Option<Family>,
    pub trigger_words: Vec<String>,
    pub base_model: Option<String>,
    pub revision: Option<String>,
}
