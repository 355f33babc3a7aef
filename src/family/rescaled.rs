//! Layers that rescale their weight or its output. An unmerged update acts after that and a fused
//! one would act before it, so no stored weight gives the adapted model.

use serde_json::Value;

use super::architecture::Architecture;
use super::{Framework, Types, roles};
use crate::catalog::config::Config;

/// A weight that an adapter changes.
#[derive(Clone, Copy)]
pub struct Layer<'a> {
    pub module: &'a str,
    /// Whether the adapter adds an update beside the layer, as opposed to replacing the weight.
    pub is_update: bool,
    pub is_convolution_2d: &'a dyn Fn() -> bool,
    pub is_quantized: &'a dyn Fn() -> bool,
}

type Test = fn(Layer, &Config) -> bool;

const RESCALED: [(Framework, Types, Test); 5] = [
    // The `normed_tables` of transformers.json.
    (Framework::Transformers, Types::Any, |layer, config| {
        let has_normed_table = |model: Architecture| {
            model.parts.iter().any(|part| !part.class.normed_tables.is_empty())
        };
        layer.is_update
            && roles::is_token_embedding(layer.module)
            && Architecture::of(config).is_some_and(has_normed_table)
    }),
    // Dory's head scales its logits.
    (Framework::Transformers, Types::Starting(&["dory"]), |layer, _| {
        layer.is_update && roles::is_head(layer.module)
    }),
    // BiT's WeightStandardizedConv2d
    (Framework::Transformers, Types::Named(&["bit"]), |layer, _| {
        layer.is_update && (layer.is_convolution_2d)()
    }),
    // mlx-lm's baichuan_m1.py and bailing_moe.py normalise the head each time that they load it.
    (Framework::MlxLm, Types::Starting(&["baichuan_m1"]), |layer, _| {
        roles::is_head(layer.module) && !(layer.is_quantized)()
    }),
    (Framework::MlxLm, Types::Starting(&["bailing_moe"]), |layer, config| {
        roles::is_head(layer.module) && config.all("norm_head").contains(&&Value::Bool(true))
    }),
];

/// Gemma3TextScaledWordEmbedding multiplies what it looks up. PEFT has included an update in that
/// product only since 0.18.
const SCALED_EMBEDDING: Types = Types::Starting(&["gemma3"]);

/// The types whose `ScaledWordEmbedding` always scales. Others do if the config has `scale_embedding`.
const ALWAYS_SCALED: Types = Types::Starting(&[
    "gemma",
    "diffusion_gemma",
    "embedding_gemma",
    "t5gemma2",
    "vaultgemma",
    "minicpm3",
]);

/// The rescaled layers of one model, as one framework runs it.
pub struct Rescaled<'a> {
    config: &'a Config,
    tests: Vec<Test>,
}

impl<'a> Rescaled<'a> {
    pub fn of(config: &'a Config, framework: Framework) -> Self {
        let own =
            RESCALED.iter().filter(|(own, types, _)| *own == framework && types.include(config));
        Self { config, tests: own.map(|(.., test)| *test).collect() }
    }

    pub fn include(&self, layer: Layer) -> bool {
        self.tests.iter().any(|test| test(layer, self.config))
    }
}

/// Whether the embedding's own module multiplies what it looks up.
pub fn scales_within_embedding(config: &Config) -> bool {
    ALWAYS_SCALED.include(config) || config.all("scale_embedding").contains(&&Value::Bool(true))
}

/// Whether an embedding's update had another strength under PEFT before 0.18.
pub fn has_scaled_embedding(config: &Config) -> bool {
    SCALED_EMBEDDING.include(config)
}
