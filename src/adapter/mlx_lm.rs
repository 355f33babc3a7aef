//! mlx-lm's `adapter_config.json`: a dump of all training options, of which its loader reads a few.

use serde_json::Value;

use super::pattern;
use super::per_module::PerModule;
use super::settings::{Fields, Hints, Selection, Settings};
use super::{Dialect, Method};
use crate::error::error;

/// Fields that only mlx-lm writes.
pub const MARKS: [&str; 4] = ["lora_parameters", "fine_tune_type", "num_layers", "lora_layers"];

pub fn parse(fields: &mut Fields) -> Settings {
    let age = Age::of(fields);
    let method = method(fields);
    let object = fields.read("lora_parameters", "an object", |value| value.as_object().cloned());
    let mut lora = Fields::new(object.unwrap_or_default(), "lora_parameters.");
    let (rank, alpha, mut scale) = (lora.rank("rank"), lora.number("alpha"), lora.number("scale"));
    let keys = lora.parse("keys", pattern::strings);
    lora.take("dropout");
    lora.refuse_the_rest();
    fields.problems.keep(lora.problems.finish());

    let mut warnings = Vec::new();
    if let (Some(rank), Some(alpha), Some(scale)) = (rank, alpha, &mut scale)
        && alpha != rank as f64
    {
        let (old, ratio) = (*scale * alpha / rank as f64, alpha / rank as f64);
        match age {
            Age::ScaleTimesAlpha => {
                warnings.push(format!("this config is from mlx-lm before 0.13, whose scale is scale * alpha / rank = {old}"));
                *scale = old;
            }
            Age::Unknown => fields.problems.push(error!(
                InvalidAdapter,
                "the scale is ambiguous: it is {old} if mlx-lm 0.14.1 or older trained this adapter, and {scale} otherwise. Pass --ignore-config-field lora_parameters.alpha, and for the older reading also give the adapter the scale {ratio}"
            )),
            Age::ScaleAlone => {}
        }
    }

    let whole = |value: &Value| value.as_f64().filter(|count| count.fract() == 0.0);
    let layers =
        ["num_layers", "lora_layers"].map(|name| fields.read(name, "a whole number", whole));
    // Zero or less means all.
    let last_layers =
        layers[0].or(layers[1]).filter(|count| *count > 0.0).map(|count| count as usize);
    // A key from the root reaches its layer whatever the count is.
    let has_rooted_keys =
        keys.iter().flatten().any(|key| crate::names::split_at_layer(key).is_some());
    Settings {
        dialect: Some(Dialect::MlxLm),
        method,
        rank: PerModule::uniform(rank),
        alpha: PerModule::uniform(alpha.filter(|_| scale.is_none())),
        rank_field: "lora_parameters.rank",
        alpha_field: "lora_parameters.alpha",
        scale,
        selection: Selection {
            keys: keys.map(|keys| keys.into_iter().collect()),
            ..Selection::default()
        },
        hints: Hints {
            last_layers: last_layers.filter(|_| !has_rooted_keys),
            base_model: fields.text("model"),
            ..Hints::default()
        },
        warnings,
        ..Settings::default()
    }
}

/// mlx-lm multiplied the scale by `alpha / rank` up to 0.14.1, and went on saving `alpha` after it
/// stopped. The file has no version, so its other fields have to date it.
enum Age {
    ScaleTimesAlpha,
    Unknown,
    ScaleAlone,
}

impl Age {
    fn of(fields: &Fields) -> Self {
        if !fields.has("lora_layers") || fields.has("fine_tune_type") {
            Self::ScaleAlone
        } else if fields.has("use_dora") {
            Self::Unknown
        } else {
            Self::ScaleTimesAlpha
        }
    }
}

fn method(fields: &mut Fields) -> Option<Method> {
    let was_dora = fields.flag("use_dora");
    match fields.text("fine_tune_type").as_deref() {
        None if was_dora => Some(Method::Dora),
        None | Some("lora") => Some(Method::Lora),
        Some("dora") => Some(Method::Dora),
        Some("full") => Some(Method::Whole),
        Some(other) => {
            let error = error!(
                Unsupported,
                "fine_tune_type is {other}, which lorafuse does not fuse; merge it with the tool that trained it"
            );
            fields.problems.push(error.about("fine_tune_type"));
            None
        }
    }
}
