//! mlx-lm's `adapter_config.json`: a dump of all training options, of which its loader reads a few.
//!
//! Unsloth on a Mac writes the same file. It adds `peft_type`, a copy of the rank and the scale at
//! the top level, and a table of each if they are not the same for all modules.

use serde_json::Value;

use crate::common::error::error;
use crate::common::names;
use crate::dialect::reading::per_module::PerModule;
use crate::dialect::reading::scale::agree;
use crate::dialect::reading::selection::Selection;
use crate::dialect::reading::settings::{Hints, Settings};
use crate::io::fields::{self, Fields};
use crate::io::json::{self, Object};
use crate::io::pattern;
use crate::update::kinds::Method;

pub fn is_own(config: &Object) -> bool {
    let has = |field| config.contains_key(field);
    // This reader passes over unknown fields, so it must not get a config whose scale is PEFT's.
    let has_other_scale = has("lora_alpha") || (has("peft_type") && !has("scale"));
    has("lora_parameters")
        || (["fine_tune_type", "num_layers", "lora_layers"].into_iter().any(has)
            && !has_other_scale)
}

pub fn parse(fields: &mut Fields) -> Settings {
    let age = Age::of(fields);
    let method = method(fields);
    let object = fields.read("lora_parameters", "an object", |value| value.as_object().cloned());
    let mut lora = Fields::new(object.unwrap_or_default(), "lora_parameters.");
    let (rank, alpha, mut scale) = (lora.rank("rank"), lora.number("alpha"), lora.number("scale"));
    let keys = lora.parse("keys", pattern::strings);
    lora.ignore(&["dropout"]);
    lora.refuse_unknown();
    fields.problems.keep(lora.problems.finish());

    let mut scale_field = "lora_parameters.scale";
    if scale.is_none() && alpha.is_none() {
        (scale, scale_field) = (fields.number("scale"), "scale");
    } else if let Some(scale) = scale {
        check_copy_of_scale(fields, scale);
    }

    let mut warnings = Vec::new();
    if let (Some(rank), Some(alpha), Some(scale)) = (rank, alpha, &mut scale)
        && alpha != rank as f64
    {
        let old = *scale * alpha / rank as f64;
        match age {
            Age::ScaleTimesAlpha => {
                warnings.push(format!("this config is from mlx-lm before 0.13, whose scale is scale * alpha / rank = {old}"));
                *scale = old;
            }
            Age::Unknown => fields.problems.push(error!(
                InvalidAdapter,
                "the scale is ambiguous: it is {old} if mlx-lm 0.14.1 or older trained this adapter, and {scale} otherwise. Set lora_parameters.scale to the right one, and remove lora_parameters.alpha"
            )),
            Age::ScaleAlone => {}
        }
    }

    let whole = |value: &Value| value.as_f64().filter(|count| count.fract() == 0.0);
    let layers =
        ["num_layers", "lora_layers"].map(|name| fields.read(name, "a whole number", whole));
    // A count of zero or less means all layers.
    let last_layers =
        layers[0].or(layers[1]).map(|count| if count > 0.0 { count as usize } else { usize::MAX });
    // A key that is a path from the root is adapted even if its layer is not among the last.
    let has_rooted_keys = keys.iter().flatten().any(|key| names::split_at_layer(key).is_some());
    // Unsloth states the model's number of layers here, whichever of them it has adapted.
    let counts_adapted_layers = !fields.has("peft_type");
    let (ranks, scales) = ("unsloth_mlx_lora_module_ranks", "unsloth_mlx_lora_module_scales");
    Settings {
        method,
        rank: PerModule::by_name(rank, ranks, fields.table(ranks, fields::rank)),
        alpha: PerModule::uniform(alpha.filter(|_| scale.is_none())),
        scale: PerModule::by_name(scale, scales, fields.table(scales, fields::finite_number)),
        rank_field: "lora_parameters.rank",
        alpha_field: "lora_parameters.alpha",
        scale_field,
        vlm_alpha: fields.get("alpha").and_then(json::number),
        selection: Selection {
            keys: keys.map(|keys| keys.into_iter().collect()),
            last_layers: last_layers.filter(|_| counts_adapted_layers),
            ..Selection::default()
        },
        hints: Hints {
            last_layers: last_layers.filter(|count| *count < usize::MAX && !has_rooted_keys),
            base_model: fields.text("model").or_else(|| fields.text("base_model_name_or_path")),
            revision: fields.get("base_model_revision").and_then(Value::as_str).map(String::from),
            ..Hints::default()
        },
        warnings,
        ..Settings::default()
    }
}

/// Unsloth repeats the scale at the top level for mlx-vlm to read. If the two differ, one was edited,
/// and loaders disagree on the result. In mlx-lm's own dump, a top-level `scale` is a stray option
/// that training never read.
fn check_copy_of_scale(fields: &mut Fields, scale: f64) {
    let copy = if fields.has("peft_type") { fields.number("scale") } else { None };
    if let Some(copy) = copy.filter(|copy| !agree(*copy, scale)) {
        let error = error!(
            InvalidAdapter,
            "scale is {copy}, but lora_parameters.scale is {scale}; correct the one that training did not use"
        );
        fields.problems.push(error.about("scale"));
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
