//! Which of a repository's files are needed, judging by their names.

use std::path::Path;

use lorafuse::{Error, ErrorKind, Result};

use super::client::Snapshot;

pub const ADAPTER_CONFIG: &str = "adapter_config.json";
pub const MODEL_CONFIG: &str = "config.json";
const SINGLE_FILE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// How the names of tokenizer and chat template files begin.
const TOKENIZER: [&str; 10] = [
    "tokenizer",
    "vocab.",
    "merges.",
    "spiece.",
    "sentencepiece.",
    "tekken.",
    "special_tokens_map.",
    "added_tokens.",
    "chat_template.",
    "additional_chat_templates/",
];
/// How the names of folders begin that hold the model in another format, or a trainer's state.
const FOLDERS: [&str; 7] =
    ["onnx/", "openvino/", "coreml/", "original/", "runs/", "checkpoint-", "last-checkpoint/"];
const WEIGHTS: [&str; 17] = [
    "safetensors",
    "bin",
    "pt",
    "pth",
    "ckpt",
    "h5",
    "msgpack",
    "onnx",
    "onnx_data",
    "gguf",
    "ggml",
    "ot",
    "tflite",
    "mlmodel",
    "mlpackage",
    "npz",
    "nemo",
];

fn is_weights(name: &str) -> bool {
    let extension = |part: &str| {
        let extension = part.trim_end_matches(".index.json").rsplit_once('.');
        extension.is_some_and(|(_, extension)| WEIGHTS.contains(&extension))
    };
    name.split('/').any(extension)
}

/// Whether a file may hold a model's small extras, such as a table of speakers, and not its weights.
fn is_extra(name: &str) -> bool {
    [".bin", ".pt", ".pth", ".npz"].iter().any(|ending| name.ends_with(ending))
        && !["model", "consolidated", "weights", "optimizer", "training_args"]
            .iter()
            .any(|word| name.contains(word))
}

/// Whether a cached snapshot has any weights. The Python tools often leave just a config.
pub fn has_weights(folder: &Path) -> bool {
    let mut names = folder.read_dir().into_iter().flatten().flatten().map(|it| it.file_name());
    names.any(|name| name.to_str().is_some_and(|name| is_weights(name) && !name.ends_with(".json")))
}

fn at_top(snapshot: &Snapshot, test: impl Fn(&str) -> bool) -> Vec<&str> {
    let names = snapshot.files.keys().map(String::as_str);
    names.filter(|name| !name.contains('/') && test(name)).collect()
}

/// The file of the usual name, or else the only one that ends like it.
fn usual_or_only<'a>(snapshot: &'a Snapshot, usual: &'a str, ending: &str) -> Option<&'a str> {
    match at_top(snapshot, |name| name.ends_with(ending))[..] {
        _ if snapshot.has(usual) => Some(usual),
        [only] => Some(only),
        _ => None,
    }
}

pub fn index(snapshot: &Snapshot) -> Option<&str> {
    usual_or_only(snapshot, INDEX, ".safetensors.index.json")
}

/// The model's weights if no index says otherwise.
pub fn unindexed_shards(snapshot: &Snapshot) -> Vec<&str> {
    match usual_or_only(snapshot, SINGLE_FILE, ".safetensors") {
        Some(file) if !file.contains("adapter") => vec![file],
        _ => at_top(snapshot, |name| name.starts_with("model-") && name.ends_with(".safetensors")),
    }
}

pub fn no_model(snapshot: &Snapshot) -> Error {
    let id = snapshot.id();
    if snapshot.has(ADAPTER_CONFIG) {
        let message = format!(
            "{id} is an adapter and not a model; are the model and the adapter the wrong way round?"
        );
        return Error::new(ErrorKind::InvalidCheckpoint, message);
    }
    let other = at_top(snapshot, is_weights).first().map(|name| format!(", but {name}"));
    let message = format!(
        "{id} has no {SINGLE_FILE} or {INDEX}{}; use a repository or revision that has the model in safetensors",
        other.unwrap_or_default()
    );
    Error::new(ErrorKind::Unsupported, message)
}

/// The files that an export copies, and further weights that may or may not be among them.
pub fn side_files(snapshot: &Snapshot) -> (Vec<&str>, Vec<&str>) {
    let (mut side, mut doubtful) = (Vec::new(), Vec::new());
    for name in snapshot.files.keys().map(String::as_str) {
        let is_nested = name.contains('/');
        // sentence-transformers keeps further modules in folders such as `2_Dense`.
        let is_module = is_nested
            && name.split_once('_').is_some_and(|(number, _)| number.parse::<u8>().is_ok());
        if is_nested && FOLDERS.iter().any(|folder| name.starts_with(folder)) {
            continue;
        } else if is_module || !is_weights(name) {
            side.push(name);
        } else if (is_nested && name.ends_with(".safetensors")) || is_extra(name) {
            doubtful.push(name);
        }
    }
    (side, doubtful)
}

/// An adapter's config, its weights in one form, and any tokenizer that was saved with it.
pub fn adapter(snapshot: &Snapshot) -> Result<Vec<&str>> {
    let usual = ["adapter_model.safetensors", "adapters.safetensors"];
    let mut files = at_top(snapshot, |name| usual.contains(&name));
    let is_model = snapshot.has(MODEL_CONFIG) && !snapshot.has(ADAPTER_CONFIG);
    if files.is_empty() && !is_model {
        files.extend(usual_or_only(snapshot, "adapter_model.bin", ".safetensors"));
    }
    if files.is_empty() {
        let problem = if is_model {
            "is a model and not an adapter; are the model and the adapter the wrong way round?"
        } else {
            "has no adapter at its top; fetch it with `hf download`, and give the folder or file that you mean"
        };
        let message = format!("{} {problem}", snapshot.id());
        return Err(Error::new(ErrorKind::InvalidAdapter, message));
    }
    let is_needed =
        |name: &&str| *name == ADAPTER_CONFIG || TOKENIZER.iter().any(|it| name.starts_with(it));
    // The weights come last, since their presence marks a cached snapshot as usable.
    Ok(snapshot.files.keys().map(String::as_str).filter(is_needed).chain(files).collect())
}
