//! PEFT's `adapter_config.json`.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde_json::Value;

use super::pattern::{self, Modules, Pattern};
use super::per_module::PerModule;
use super::settings::{self, Fields, Hints, Selection, Settings};
use super::{Dialect, Method};
use crate::error::{Result, error};
use crate::format::json;

/// Fields that steer training or describe the run, and have no bearing on the fused weights.
const IRRELEVANT: [&str; 20] = [
    "auto_mapping",
    "inference_mode",
    "lora_dropout",
    "megatron_core",
    "qalora_group_size",
    "eva_config",
    "runtime_config",
    "velora_config",
    "monteclora_config",
    "merge_weights",
    "init_ia3_weights",
    "init_weights",
    "rank_dropout",
    "rank_dropout_scale",
    "module_dropout",
    "use_effective_conv2d",
    "decompose_both",
    "decompose_factor",
    "modules_to_tie",
    "target_modules_to_tie",
];

const KEEP_UNMERGED: &str = "run the adapter unmerged with PEFT";
const MERGE_WITH_PEFT: &str = "merge it with PEFT";
const CONVERT: &str =
    "save it as plain LoRA, by passing path_initial_model_for_weight_conversion to save_pretrained";

/// Options under which the adapted model is not this base plus an update: why, and what to do.
const UNFUSABLE: [(&str, &str, &str); 12] = [
    ("alora_invocation_tokens", "the update applies only after those tokens", KEEP_UNMERGED),
    ("arrow_config", "each token is routed to other adapters", KEEP_UNMERGED),
    ("use_qalora", "the factors act on pooled inputs", KEEP_UNMERGED),
    ("layer_replication", "the adapted model has more layers than the base", MERGE_WITH_PEFT),
    ("kasa_config", "training truncated the base's weights", MERGE_WITH_PEFT),
    ("use_bdlora", "the factors are block-diagonal", MERGE_WITH_PEFT),
    ("megatron_config", "the factors belong to parallel layers", MERGE_WITH_PEFT),
    (
        "enable_lora",
        "the factors cover slices of a merged layer",
        "merge it with the PEFT that trained it",
    ),
    ("loftq_config", "LoftQ rewrote the base before training", MERGE_WITH_PEFT),
    ("corda_config", "CorDA rewrote the base before training", CONVERT),
    ("astra_config", "Astra rewrote the base before training", CONVERT),
    ("lora_ga_config", "LoRA-GA rewrote the base before training", CONVERT),
];

const HARMLESS_STARTS: [&str; 5] = ["gaussian", "eva", "orthogonal", "mica", "nora"];
const REWRITING_STARTS: [&str; 6] = ["pissa", "olora", "corda", "astra", "loftq", "lora_ga"];

/// Fails at once for a type of adapter whose other fields would only add noise.
pub fn parse(fields: &mut Fields) -> Result<Settings> {
    let method = method(fields)?;
    refuse_unfusable(fields);
    let is_lycoris = matches!(method, Method::LoHa | Method::LoKr);
    let alpha_field = if is_lycoris { "alpha" } else { "lora_alpha" };
    let tokens_field =
        if method == Method::Tokens { "token_indices" } else { "trainable_token_indices" };
    let alpha =
        |value: &Value| json::number(value).filter(|alpha| settings::finite("", *alpha).is_ok());
    let task_type = fields.text("task_type");
    let targets = fields.take("target_modules");
    let names_all_linear = targets.as_ref().is_some_and(|targets| targets == "all-linear");
    let is_task = |names: &[&str]| task_type.as_deref().is_some_and(|task| names.contains(&task));

    let version_text = fields.text("peft_version").unwrap_or_default();
    let (peft_version, is_development_build) =
        (version(&version_text), version_text.contains("dev"));
    let first_without_doubling = if is_development_build { [0, 21, 1] } else { [0, 22, 0] };

    let mut settings = Settings {
        dialect: Some(Dialect::Peft),
        method: Some(method),
        rank: per_module(fields.rank("r"), fields, "rank_pattern", settings::rank),
        alpha: per_module(fields.number(alpha_field), fields, "alpha_pattern", alpha),
        rank_field: "r",
        alpha_field,
        is_rank_stabilised: fields.flag("use_rslora"),
        has_lora_bias: Some(fields.flag("lora_bias")),
        doubles_attention_output: peft_version < Some(first_without_doubling),
        selection: selection(fields, targets.filter(|_| !names_all_linear)),
        modules_to_save: fields.parse("modules_to_save", pattern::strings).unwrap_or_default(),
        saves_biases: fields.text("bias").is_some_and(|bias| bias != "none"),
        target_parameters: fields.parse("target_parameters", pattern::strings).unwrap_or_default(),
        feedforward: fields.parse("feedforward_modules", Modules::parse),
        tokens: fields
            .read(tokens_field, "a list of token numbers, or one for each module", tokens)
            .unwrap_or_default(),
        hints: Hints {
            fan_in_fan_out: fields.flag("fan_in_fan_out"),
            peft_version,
            is_development_build,
            is_for_other_task: is_task(&[
                "SEQ_CLS",
                "TOKEN_CLS",
                "QUESTION_ANS",
                "FEATURE_EXTRACTION",
            ]),
            last_layers: None,
            base_model: fields.text("base_model_name_or_path"),
            revision: fields.take("revision").and_then(|value| value.as_str().map(String::from)),
        },
        ..Settings::default()
    };
    // Beside parameters, an empty list of modules means none, and not the model's usual ones.
    if !settings.target_parameters.is_empty() && !names_all_linear {
        settings.selection.targets.get_or_insert_with(|| Modules::List(BTreeSet::new()));
    }
    for name in IRRELEVANT {
        fields.take(name);
    }
    fields.refuse_the_rest();
    Ok(settings)
}

fn method(fields: &mut Fields) -> Result<Method> {
    let name = fields.text("peft_type").unwrap_or_else(|| "LORA".into());
    let (why, remedy) = match name.to_ascii_uppercase().as_str() {
        "LORA" => return Ok(if fields.flag("use_dora") { Method::Dora } else { Method::Lora }),
        "IA3" => return Ok(Method::Ia3),
        "LOHA" => return Ok(Method::LoHa),
        "LOKR" => return Ok(Method::LoKr),
        "TRAINABLE_TOKENS" => return Ok(Method::Tokens),
        "PROMPT_TUNING"
        | "MULTITASK_PROMPT_TUNING"
        | "PREFIX_TUNING"
        | "P_TUNING"
        | "ADAPTION_PROMPT"
        | "CPT"
        | "CARTRIDGE" => ("adds inputs to the model and changes no weight", KEEP_UNMERGED),
        _ => ("lorafuse does not fuse", MERGE_WITH_PEFT),
    };
    Err(error!(Unsupported, "peft_type is {name}, which {why}; {remedy}").about("peft_type"))
}

fn refuse_unfusable(fields: &mut Fields) {
    let start = fields.take("init_lora_weights");
    // Converting to plain LoRA resets this field, and leaves the method's own config behind.
    let is_plain_start = start.as_ref().is_none_or(Value::is_boolean);
    if let Some(start) = start.filter(|_| !is_plain_start) {
        let name = start.as_str().unwrap_or_default().to_ascii_lowercase();
        let shown = json::show(&start);
        let error = if REWRITING_STARTS.iter().any(|prefix| name.starts_with(prefix)) {
            let remedy = if name == "loftq" { MERGE_WITH_PEFT } else { CONVERT };
            Some(error!(
                Unsupported,
                "init_lora_weights is {shown}, so the factors belong to a base that was rewritten before training; {remedy}, or, if the model given is that rewritten base, pass --ignore-config-field init_lora_weights"
            ))
        } else if !HARMLESS_STARTS.contains(&name.as_str()) {
            Some(error!(
                Unsupported,
                "init_lora_weights is {shown}, and lorafuse does not know whether that rewrites the base; if it does not, pass --ignore-config-field init_lora_weights"
            ))
        } else {
            None
        };
        if let Some(error) = error {
            fields.problems.push(error.about("init_lora_weights"));
        }
    }
    for (name, why, remedy) in UNFUSABLE {
        if fields.take(name).is_some() && !(is_plain_start && remedy == CONVERT) {
            fields.problems.push(
                error!(
                    Unsupported,
                    "{name} is set, so {why} and the adapter cannot be fused here; {remedy}"
                )
                .about(name),
            );
        }
    }
}

fn selection(fields: &mut Fields, targets: Option<Value>) -> Selection {
    let numbers = |value: &Value| {
        value
            .as_array()
            .map_or(std::slice::from_ref(value), Vec::as_slice)
            .iter()
            .map(json::count)
            .collect()
    };
    let layers = fields.read("layers_to_transform", "a layer number or a list of them", numbers);
    let finders = match fields.parse("layers_pattern", pattern::strings) {
        Some(stacks) => pattern::check_count("layers_pattern", stacks.len()).and_then(|()| {
            let after = r"\.(?P<number>\d+)\.";
            stacks
                .iter()
                .map(|stack| Pattern::new("layers_pattern", r"(?:^|\.)", stack, after))
                .collect()
        }),
        None => Pattern::new("layers_pattern", r"^.*?\.", r"[^.]*", r"\.(?P<number>\d+)\.")
            .map(|finder| vec![finder]),
    };
    Selection {
        targets: targets
            .and_then(|targets| fields.problems.keep(Modules::parse("target_modules", &targets))),
        excluded: fields.parse("exclude_modules", Modules::parse),
        layers: layers.zip(fields.problems.keep(finders)),
        ties_ends: fields.flag("ensure_weight_tying"),
        keys: None,
    }
}

fn per_module<T: Copy + Default>(
    default: Option<T>,
    fields: &mut Fields,
    field: &'static str,
    read: impl Fn(&Value) -> Option<T>,
) -> PerModule<T> {
    let entries = |value: &Value| -> Option<Vec<_>> {
        value.as_object()?.iter().map(|(key, value)| Some((key.clone(), read(value)?))).collect()
    };
    let entries =
        fields.read(field, "a map from patterns to finite numbers", entries).unwrap_or_default();
    fields.problems.keep(PerModule::new(default, field, entries)).unwrap_or_default()
}

fn tokens(value: &Value) -> Option<Vec<(String, Arc<[usize]>)>> {
    let list = |value: &Value| value.as_array()?.iter().map(json::count).collect::<Option<_>>();
    match value.as_object() {
        Some(modules) => {
            modules.iter().map(|(module, value)| Some((module.clone(), list(value)?))).collect()
        }
        None => Some(vec![(String::new(), list(value)?)]),
    }
}

fn version(text: &str) -> Option<[usize; 3]> {
    let mut numbers = text.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().ok());
    Some([numbers.next()??, numbers.next()??, numbers.next()??])
}
