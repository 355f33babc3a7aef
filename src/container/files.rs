//! What the name of a file in a checkpoint's folder says about it.
//!
//! Every function here looks only at a path relative to that folder, so it serves a listing from
//! the hub as well as one from the disk.

use std::borrow::Cow;
use std::path::Path;

/// What a downloader adds to a file's name, for a second file that it removes when it has finished.
pub const DOWNLOAD_MARKERS: [&str; 2] = [".aria2", ".incomplete"];

/// The weights as transformers saved them before safetensors, and the index of their shards.
pub const TORCH_FILE: &str = "pytorch_model.bin";
pub const TORCH_INDEX: &str = "pytorch_model.bin.index.json";

/// Hidden, but public: it tells the hub which files are large.
pub const GIT_ATTRIBUTES: &str = ".gitattributes";
const SETTINGS: [&str; 10] = [
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
    "normalizer.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
];
/// The files that transformers' tokenizer classes keep a vocabulary in, and Mistral's.
const VOCABULARY: [&str; 20] = [
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "spiece.model",
    "sentencepiece.bpe.model",
    "sentencepiece.model",
    "spm.model",
    "spm_char.model",
    "source.spm",
    "target.spm",
    "target_vocab.json",
    "vocab-src.json",
    "vocab-tgt.json",
    "entity_vocab.json",
    "bpe.codes",
    "prophetnet.tokenizer",
    "tiktoken.model",
    "tekken.json",
];
pub const TEMPLATE_FOLDER: &str = "additional_chat_templates";

/// Private things whose names do not begin with a dot.
const PRIVATE: [&str; 5] = ["lost+found", "__MACOSX", "__pycache__", "venv", "wandb"];
const SPARE_ENDINGS: [&str; 9] =
    [".bak", ".backup", ".old", ".orig", "~", ".part", ".partial", ".tmp", ".crdownload"];

const FORMAT_FOLDERS: [&str; 3] = ["onnx", "openvino", "coreml"];
const WEIGHT_EXTENSIONS: [&str; 11] = [
    "safetensors",
    "ckpt",
    "h5",
    "msgpack",
    "gguf",
    "ggml",
    "ot",
    "tflite",
    "mlmodel",
    "mlpackage",
    "nemo",
];
/// Files of these kinds also hold a model's small extras, such as a table of speakers.
const GENERIC_EXTENSIONS: [&str; 4] = ["bin", "pt", "pth", "npz"];
const WEIGHT_WORDS: [&str; 5] = ["model", "consolidated", "weights", "optimizer", "adapter"];

fn name(relative: &Path) -> Cow<'_, str> {
    relative.file_name().unwrap_or_default().to_string_lossy()
}

fn is_one_of(relative: &Path, names: &[&str]) -> bool {
    names.iter().any(|name| relative == Path::new(name))
}

/// What a file is to a tokenizer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TokenizerPart {
    Vocabulary,
    /// Means something only together with the vocabulary.
    AddedTokens,
    /// Overrides the config.
    SpecialTokens,
    Config,
    Template,
}

/// `None` for a file that is no part of a tokenizer or of a chat template.
pub fn tokenizer_part(relative: &Path) -> Option<TokenizerPart> {
    if relative.parent() == Some(Path::new(TEMPLATE_FOLDER)) {
        return name(relative).ends_with(".jinja").then_some(TokenizerPart::Template);
    }
    match relative.to_str()? {
        "added_tokens.json" => Some(TokenizerPart::AddedTokens),
        "special_tokens_map.json" => Some(TokenizerPart::SpecialTokens),
        "tokenizer_config.json" => Some(TokenizerPart::Config),
        "chat_template.jinja" | "chat_template.json" => Some(TokenizerPart::Template),
        other => VOCABULARY.contains(&other).then_some(TokenizerPart::Vocabulary),
    }
}

/// Whether this is part of a tokenizer or a chat template, or is the folder of further templates.
pub fn is_tokenizer(relative: &Path) -> bool {
    tokenizer_part(relative).is_some() || relative == Path::new(TEMPLATE_FOLDER)
}

/// Whether loaders read this beside the weights, so that the model is not whole without it.
pub fn is_needed(relative: &Path) -> bool {
    is_one_of(relative, &SETTINGS) || is_tokenizer(relative)
}

/// Whether tools put a file of this name beside any model's weights. A model card, a licence or code
/// is not such a file, as a person may have written it.
pub fn is_standard(relative: &Path) -> bool {
    is_needed(relative) || relative == Path::new(GIT_ATTRIBUTES)
}

/// Whether this is named as an adapter's weights or config are.
pub fn is_adapter(name: &str) -> bool {
    name.contains("adapter")
}

/// Whether this is named as a model's PyTorch weights or one of their shards are.
pub fn is_torch_weights(name: &str) -> bool {
    name.starts_with("pytorch_model") && name.ends_with(".bin")
}

pub fn is_number(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// Whether this is, or lies in, something hidden or private, which must not be published.
pub fn is_private(relative: &Path) -> bool {
    relative.iter().map(|part| part.to_string_lossy()).any(|part| {
        (part.starts_with('.') && part != GIT_ATTRIBUTES)
            || part.ends_with(".env")
            || PRIVATE.contains(&&*part)
    })
}

/// Whether this is a backup, or is left from a download.
pub fn is_spare(relative: &Path) -> bool {
    let name = name(relative).to_lowercase();
    // wget and `cp --backup` number their copies, and people add whatever comes to mind.
    let is_numbered_copy = name
        .rsplit_once('.')
        .is_some_and(|(original, end)| is_number(end) && weights(Path::new(original)).is_some());
    let is_renamed = (name.split_once(".safetensors"))
        .is_some_and(|(_, end)| !["", ".index.json"].contains(&end));
    is_numbered_copy
        || is_renamed
        || SPARE_ENDINGS.iter().chain(&DOWNLOAD_MARKERS).any(|end| name.ends_with(end))
}

/// Whether this is a folder for the model in another format.
fn is_other_format(relative: &Path) -> bool {
    FORMAT_FOLDERS.contains(&&*name(relative))
}

/// Whether this is one of the checkpoints that a trainer saves as it goes.
fn is_trainer_checkpoint(relative: &Path) -> bool {
    name(relative).starts_with("checkpoint-") && relative.iter().count() == 1
}

/// Whether the name alone keeps this file or folder out of a result.
pub fn is_unwanted(relative: &Path) -> bool {
    is_private(relative)
        || is_spare(relative)
        || is_other_format(relative)
        || is_trainer_checkpoint(relative)
}

/// Whether this lies in a folder such as `2_Dense`, where sentence-transformers keeps a further
/// module with weights of its own.
pub fn is_in_module(relative: &Path) -> bool {
    let top = relative.parent().and_then(|parent| parent.iter().next()?.to_str());
    top.and_then(|top| top.split_once('_')).is_some_and(|(number, _)| is_number(number))
}

/// How sure a name makes it that a file holds a model's weights, or their index.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Weights {
    Surely,
    /// It may as well hold some small extra, and only its size can tell.
    Perhaps,
}

/// `None` for a file that holds no weights.
pub fn weights(relative: &Path) -> Option<Weights> {
    let name = name(relative);
    let name = name.strip_suffix(".index.json").unwrap_or(&name);
    let (_, extension) = name.rsplit_once('.')?;
    if name.contains(".onnx") || WEIGHT_EXTENSIONS.contains(&extension) {
        return Some(Weights::Surely);
    }
    let is_named = WEIGHT_WORDS.iter().any(|word| name.contains(word));
    let sureness = if is_named { Weights::Surely } else { Weights::Perhaps };
    GENERIC_EXTENSIONS.contains(&extension).then_some(sureness)
}
