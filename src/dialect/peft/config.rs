//! PEFT's `adapter_config.json`.

use serde_json::Value;

use crate::common::error::{Result, error};
use crate::common::options;
use crate::dialect::reading::expert_layouts::ExpertLayouts;
use crate::dialect::reading::per_module::PerModule;
use crate::dialect::reading::selection::Selection;
use crate::dialect::reading::settings::{Hints, Settings};
use crate::io::fields::{self, Fields};
use crate::io::json;
use crate::io::pattern::{self, Modules, Pattern};
use crate::update::kinds::{KINDS, Kind};

/// Fields that steer training or describe the run, and have no bearing on the fused weights.
const IRRELEVANT: [&str; 12] = [
    "inference_mode",
    "lora_dropout",
    "megatron_core",
    "qalora_group_size",
    "eva_config",
    "runtime_config",
    "velora_config",
    "monteclora_config",
    "merge_weights",
    "modules_to_tie",
    "target_modules_to_tie",
    "unsloth_training_method",
];

const KEEP_UNMERGED: &str = "run the adapter unmerged with PEFT";
const MERGE_WITH_PEFT: &str = "merge it with PEFT";
const CONVERT: &str =
    "save it as plain LoRA, by passing path_initial_model_for_weight_conversion to save_pretrained";

/// Options under which the adapted model is not this base plus an update: why, and what to do.
const UNFUSABLE: [(&str, &str, &str); 11] = [
    ("alora_invocation_tokens", "the update applies only after those tokens", KEEP_UNMERGED),
    ("arrow_config", "each token is routed to other adapters", KEEP_UNMERGED),
    ("use_qalora", "the factors act on pooled inputs", KEEP_UNMERGED),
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

/// The values of `task_type` that bring a new head, and how transformers names the class for each.
pub const TASKS: [(&str, &str); 3] = [
    ("SEQ_CLS", "ForSequenceClassification"),
    ("TOKEN_CLS", "ForTokenClassification"),
    ("QUESTION_ANS", "ForQuestionAnswering"),
];

const HARMLESS_STARTS: [&str; 5] = ["gaussian", "eva", "orthogonal", "mica", "nora"];
const REWRITING_STARTS: [&str; 5] = ["pissa", "olora", "corda", "astra", "lora_ga"];

/// Reads the config. If its `peft_type` cannot be fused, that is the only problem reported, because
/// the fields of such a type would all be listed as unknown.
pub fn parse(fields: &mut Fields) -> Result<Settings> {
    let kind = kind(fields)?;
    // These come first, because a kind may hide fields that mean something else to it.
    let readers = KINDS.iter().map(|each| (each.reader)(fields, Some(kind.method))).collect();
    refuse_unfusable(fields, kind);
    let alpha_field = kind.alpha_field.unwrap_or("lora_alpha");
    let task_type = fields.text("task_type");
    let names_all_linear = fields.get("target_modules").is_some_and(|list| list == "all-linear");
    let is_task = |names: &[&str]| task_type.as_deref().is_some_and(|task| names.contains(&task));

    let version_text = fields.text("peft_version").unwrap_or_default();
    let (peft_version, is_development_build) =
        (fields.version("peft_version"), version_text.contains("dev"));
    let first_without_doubling = if is_development_build { [0, 21, 1] } else { [0, 22, 0] };

    let mut settings = Settings {
        method: Some(kind.method),
        rank: per_module(fields.rank("r"), fields, "rank_pattern", fields::rank),
        alpha: per_module(
            fields.number(alpha_field),
            fields,
            "alpha_pattern",
            fields::finite_number,
        ),
        rank_field: "r",
        alpha_field,
        is_rank_stabilised: fields.flag("use_rslora"),
        doubles_attention_output: peft_version < Some(first_without_doubling),
        selection: selection(fields, names_all_linear),
        modules_to_save: fields
            .parse("modules_to_save", pattern::strings)
            .into_iter()
            .flatten()
            .collect(),
        saves_biases: fields.text("bias").is_some_and(|bias| bias != "none"),
        target_parameters: fields.parse("target_parameters", pattern::strings).unwrap_or_default(),
        expert_layouts: ExpertLayouts::parse(fields),
        readers: Some(readers),
        hints: Hints {
            fan_in_fan_out: fields.flag("fan_in_fan_out"),
            peft_version,
            is_development_build,
            class_ending: TASKS
                .iter()
                .find(|(task, _)| is_task(&[task]))
                .map(|(_, ending)| *ending),
            is_for_other_task: is_task(&[
                "SEQ_CLS",
                "TOKEN_CLS",
                "QUESTION_ANS",
                "FEATURE_EXTRACTION",
            ]),
            class: fields
                .get("auto_mapping")
                .and_then(|it| Some(it["base_model_class"].as_str()?.into())),
            base_model: fields.text("base_model_name_or_path"),
            revision: fields.get("revision").and_then(Value::as_str).map(String::from),
            ..Hints::default()
        },
        ..Settings::default()
    };
    settings.selection.parameters = settings.target_parameters.iter().cloned().collect();
    // An empty `target_modules` usually stands for the model's default modules. Beside
    // `target_parameters` it means that no module is adapted.
    if !settings.target_parameters.is_empty() && !names_all_linear {
        settings.selection.targets.get_or_insert_with(|| Modules::List(Default::default()));
    }
    if kind.rewrites_base() {
        settings.warnings.push(format!(
            "this {} adapter was not converted, so it needs the original base; if the model given is the residual that training made of it, pass {}",
            kind.method,
            options::ignore_config_field("init_lora_weights")
        ));
    }
    fields.ignore(&IRRELEVANT);
    fields.refuse_unknown();
    Ok(settings)
}

fn kind(fields: &mut Fields) -> Result<&'static Kind> {
    let name = fields.text("peft_type").unwrap_or_else(|| "LORA".into());
    let upper = name.to_ascii_uppercase();
    if let Some(kind) = KINDS.iter().find(|kind| kind.is_stated(&upper, fields)) {
        return Ok(kind);
    }
    let (why, remedy) = match upper.as_str() {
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

fn refuse_unfusable(fields: &mut Fields, kind: &Kind) {
    let start = fields.get("init_lora_weights").cloned();
    // Converting to plain LoRA resets this field, and leaves the method's own config behind.
    let is_plain_start = start.as_ref().is_none_or(Value::is_boolean);
    if let Some(start) = start.filter(|_| !is_plain_start && !kind.rewrites_base()) {
        let name = start.as_str().unwrap_or_default().to_ascii_lowercase();
        let shown = json::show(&start);
        let error = if name == "loftq" {
            Some(error!(
                Unsupported,
                "init_lora_weights is {shown}, so the factors belong to a base that was quantized before training; {MERGE_WITH_PEFT}"
            ))
        } else if matches!(&*name, "pissa" | "olora") && fields.flag("use_dora") {
            Some(error!(
                Unsupported,
                "init_lora_weights is {shown} and use_dora is set, which lorafuse does not fuse together; {MERGE_WITH_PEFT}, or, if the model given is the base as training rewrote it, pass {}",
                options::ignore_config_field("init_lora_weights")
            ))
        } else if REWRITING_STARTS.iter().any(|prefix| name.starts_with(prefix)) {
            Some(error!(
                Unsupported,
                "init_lora_weights is {shown}, so the factors belong to a base that was rewritten before training; {CONVERT}, or, if the model given is that rewritten base, pass {}",
                options::ignore_config_field("init_lora_weights")
            ))
        } else if !HARMLESS_STARTS.contains(&name.as_str()) {
            Some(error!(
                Unsupported,
                "init_lora_weights is {shown}, and lorafuse does not know whether that rewrites the base; if it does not, pass {}",
                options::ignore_config_field("init_lora_weights")
            ))
        } else {
            None
        };
        if let Some(error) = error {
            fields.problems.push(error.about("init_lora_weights"));
        }
    }
    // PEFT's own merge is wrong here, because the copies of a layer share their weights.
    if fields.get("layer_replication").is_some() {
        let message = format!(
            "layer_replication is set, so the adapted model has other layers than the base; run the adapter unmerged, or give a base whose layers have been copied as that field lists them, and pass {}",
            options::ignore_config_field("layer_replication")
        );
        fields.refuse("layer_replication", message);
    }
    for (name, why, remedy) in UNFUSABLE {
        if fields.get(name).is_some() && !(is_plain_start && remedy == CONVERT) {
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

fn selection(fields: &mut Fields, names_all_linear: bool) -> Selection {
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
        targets: (!names_all_linear)
            .then(|| fields.parse("target_modules", Modules::parse))
            .flatten(),
        excluded: fields.parse("exclude_modules", Modules::parse),
        layers: layers.zip(fields.problems.keep(finders)),
        adapts_tied_pair: fields.flag("ensure_weight_tying"),
        is_all_linear: names_all_linear,
        ..Selection::default()
    }
}

fn per_module<T: Copy + Default>(
    default: Option<T>,
    fields: &mut Fields,
    field: &'static str,
    read: impl Fn(&Value) -> Option<T>,
) -> PerModule<T> {
    let entries = fields.table(field, read);
    fields.problems.keep(PerModule::new(default, field, entries)).unwrap_or_default()
}
