//! What the name of a file beside an adapter says about it.
//!
//! Only a path within the adapter's folder is looked at, so this serves a listing from the hub as
//! well as one from the disk.

use std::path::Path;

use super::arguments;
use crate::container::files;
use crate::dialect::Dialect;
use crate::update::module::CONFIG;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    /// The adapter itself, training state, or a document. The model does not depend on it.
    Known,
    Tokenizer,
    /// A file that loaders read, such as `generation_config.json`.
    Settings,
    /// A trainer's arguments, which may be the only record of a change to the config.
    Arguments,
    /// Whole tensors that were trained along with the factors.
    TrainedWeights,
    /// Weights that we know nothing about.
    UnknownWeights,
    /// Anything else, such as a merged copy of the model.
    Unknown,
}

/// The names, less their extensions, under which LLaVA and its descendants, ms-swift, LongLoRA and
/// Qwen-VL's fine-tuning scripts save what they train in full.
const TRAINED_WEIGHTS: [&str; 5] =
    ["non_lora_trainables", "mm_projector", "vit", "trainable_params", "non_lora_state_dict"];

/// The head of one of LLaMA-Factory's reward models. It loads this from beside the model's weights.
const VALUE_HEADS: [&str; 2] = ["value_head.safetensors", "value_head.bin"];

/// What transformers' Trainer, Accelerate, DeepSpeed, FSDP and the trainers built on them leave.
const STATE: [&str; 22] = [
    "additional_config.json",
    "balanced_sampler.json",
    "checkpoint_complete",
    "checkpoints",
    "completions",
    "configuration.json",
    "data.pt",
    "dataloader",
    "eval",
    "images",
    "last-checkpoint",
    "latest",
    "latest_checkpointed_iteration.txt",
    "logs",
    "lora_train_meta.json",
    "mlruns",
    "ref",
    "reference",
    "runs",
    "tensorboard",
    "tokens_state.json",
    "zero_to_fp32.py",
];
const STATE_STARTS: [&str; 24] = [
    "checkpoint-",
    "custom_checkpoint_",
    "dl_state_dict",
    "ds_config",
    "events.out.tfevents",
    "extra_state",
    "global_step",
    "iter_0",
    "licence",
    "license",
    "notice",
    "optim_",
    "optimizer",
    "profiler",
    "pytorch_model_fsdp",
    "random_states",
    "readme",
    "rng_state",
    "sampler",
    "scaler",
    "scheduler",
    "swanl",
    "tmp-checkpoint-",
    "trainer_",
];
const STATE_ENDINGS: [&str; 9] = [
    "args.bin",
    "args.json",
    "log.txt",
    "metrics.json",
    "results.json",
    "results.txt",
    "training_config.json",
    "training_params.json",
    "training_parameters.json",
];
/// Logs, plots, documents and trainers' own configs.
const RECORD_EXTENSIONS: [&str; 13] = [
    "csv", "gif", "ipynb", "jpeg", "jpg", "jsonl", "log", "md", "pdf", "png", "svg", "yaml", "yml",
];
/// The extensions of the files that safetensors and torch write.
const WEIGHT_EXTENSIONS: [&str; 5] = ["safetensors", "bin", "pt", "pth", "ckpt"];

/// The role of a file or folder, unless it belongs to one of sentence-transformers' modules.
pub fn role(relative: &Path) -> Role {
    let top = relative.iter().next().unwrap_or_default();
    let name = top.to_string_lossy().to_lowercase();
    let (stem, extension) = name.rsplit_once('.').unwrap_or((&name, ""));
    if files::is_private(relative) || files::is_spare(relative) {
        Role::Known
    } else if files::is_tokenizer(relative) {
        Role::Tokenizer
    } else if files::is_needed(relative) || is_value_head(relative) {
        Role::Settings
    } else if arguments::FILES.iter().any(|file| relative == Path::new(file)) {
        Role::Arguments
    } else if is_state(&name) || RECORD_EXTENSIONS.contains(&extension) || is_of_adapter(&name) {
        Role::Known
    } else if relative != top || !WEIGHT_EXTENSIONS.contains(&extension) || is_whole_model(stem) {
        Role::Unknown
    } else if TRAINED_WEIGHTS.contains(&stem) {
        Role::TrainedWeights
    } else {
        Role::UnknownWeights
    }
}

pub fn is_value_head(relative: &Path) -> bool {
    VALUE_HEADS.iter().any(|name| relative == Path::new(name))
}

fn is_state(name: &str) -> bool {
    STATE.contains(&name)
        || name == ".gitattributes"
        || STATE_STARTS.iter().any(|start| name.starts_with(start))
        || STATE_ENDINGS.iter().any(|ending| name.ends_with(ending))
}

/// Whether this is the adapter's config, or its weights in any form or from any step of training.
fn is_of_adapter(name: &str) -> bool {
    let name =
        name.split_once('_').filter(|(step, _)| files::is_number(step)).map_or(name, |it| it.1);
    let mut specs = Dialect::ALL.into_iter().map(Dialect::spec);
    name == CONFIG || specs.any(|spec| spec.has_file(name))
}

/// Whether weights of this name are a whole model, or a shard of one.
fn is_whole_model(stem: &str) -> bool {
    let whole = stem.split_once('-').filter(|(_, shard)| shard.contains("-of-"));
    ["model", "pytorch_model", "consolidated"].contains(&whole.map_or(stem, |(whole, _)| whole))
}
