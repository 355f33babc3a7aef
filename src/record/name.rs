//! What models and adapters are called, and whether two names are surely of different models.
//!
//! A hub id names one model, apart from its mirrors and conversions. A folder can be called anything,
//! so its name counts only if it is plainly that of a sibling of the other model.

use std::path::Path;
use std::sync::LazyLock;

use regex::Regex;

/// What people call a folder of models. `models/base` is a path, though it has the form of a hub id.
const FOLDERS: [&str; 18] = [
    "base",
    "cache",
    "checkpoint",
    "checkpoints",
    "ckpt",
    "ckpts",
    "data",
    "local",
    "model",
    "models",
    "out",
    "output",
    "outputs",
    "pretrained",
    "results",
    "runs",
    "saves",
    "weights",
];

/// The words by which publishers tell apart the models of one family.
const VARIANTS: [&str; 27] = [
    "base",
    "cased",
    "chat",
    "code",
    "coder",
    "dpo",
    "guard",
    "instruct",
    "it",
    "large",
    "math",
    "medium",
    "mini",
    "multilingual",
    "nano",
    "preview",
    "pt",
    "reasoning",
    "sft",
    "small",
    "thinking",
    "tiny",
    "uncased",
    "vision",
    "vl",
    "xl",
    "xxl",
];

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("a valid pattern")
}

/// A word that says how a model is stored. All words after it do too, as in `Q4_K_M`.
static FORMAT: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r"(?x) [-_.\ ] (
            [0-9.]+ [-_]? (bits?|bpw) | (b?f|b?float|(mx|nv)?fp|nf|int|q|exl) [0-9]+ | w[0-9]+a[0-9]+
            | awq | bnb | dwq | gguf | gptq | hf | hqq | mixed | mlx | pytorch | quantized
            | safetensors | sharded | unsloth
        ) ([-_.\ ].*)? $",
    )
});
/// A number is a word of its own even where it follows the family's name, as in `qwen2.5`.
static WORD: LazyLock<Regex> = LazyLock::new(|| pattern(r"[0-9]+(\.[0-9]+)*[a-z0-9]*|[a-z]+"));
static SIZE: LazyLock<Regex> = LazyLock::new(|| pattern(r"(?i)[-_][0-9.]+[bm]([-_]|$)"));
static HUB_ID: LazyLock<Regex> = LazyLock::new(|| pattern(r"^([A-Za-z0-9][\w-]*)/\w[\w.-]*$"));

/// The hub id of a folder in the hub's cache, and otherwise the folder's own name. It is the same
/// however the path is written.
pub fn of_folder(folder: &Path) -> Option<String> {
    of_path(&folder.canonicalize().ok()?.to_string_lossy())
}

/// The same for a name that a config gives: a hub id, or a path on the machine that wrote it.
pub fn of_text(text: &str) -> Option<String> {
    if is_hub_id(text) { Some(text.into()) } else { of_path(text) }
}

fn of_path(path: &str) -> Option<String> {
    let parts: Vec<_> = path.split(['/', '\\']).filter(|part| !part.is_empty()).collect();
    if let [.., repository, "snapshots", _] = parts[..]
        && let Some(id) = repository.strip_prefix("models--")
    {
        return Some(id.replace("--", "/"));
    }
    parts.last().map(|last| last.to_string())
}

pub fn is_hub_id(name: &str) -> bool {
    HUB_ID.captures(name).is_some_and(|id| !FOLDERS.contains(&&id[1]))
}

/// Whether a name is a hub id, or states a size as the names of repositories do: `SmolLM2-135M`.
pub fn is_like_repository(name: &str) -> bool {
    is_hub_id(name) || SIZE.is_match(name)
}

/// A name without its publisher, which makes it count no more than a folder's.
pub fn without_publisher(name: &str) -> &str {
    name.rsplit('/').next().unwrap_or(name)
}

/// Whether two names are of the same model, or `None` if they do not show that.
pub fn are_same_model(one: &str, other: &str) -> Option<bool> {
    let publishers = [one, other].map(|name| name.rsplit_once('/').map_or("", |(it, _)| it));
    let has_one_publisher = publishers[0] == publishers[1];
    // Llama's publisher is in the names of only some of its mirrors.
    let publishers = words(&format!("{} {} meta", publishers[0], publishers[1]));
    let [ours, theirs] = [one, other].map(|name| model_words(name, &publishers));
    let letters = |words: &[String]| words.concat().replace('.', "");
    if letters(&ours) == letters(&theirs) {
        return Some(true);
    }
    let are_siblings = || is_sibling(one, &ours, &theirs) && is_sibling(other, &theirs, &ours);
    let have_sizes = SIZE.is_match(one) && SIZE.is_match(other);
    let differ = match (is_hub_id(one), is_hub_id(other)) {
        // A relative path such as `llms/smol` has the form of a hub id, so the form is not enough.
        (true, true) => has_one_publisher || have_sizes || are_siblings(),
        (true, false) => is_sibling(other, &theirs, &ours),
        (false, true) => is_sibling(one, &ours, &theirs),
        (false, false) => have_sizes && are_siblings(),
    };
    differ.then_some(false)
}

fn words(text: &str) -> Vec<String> {
    WORD.find_iter(&text.to_lowercase()).map(|word| word.as_str().into()).collect()
}

fn is_number(word: &str) -> bool {
    word.starts_with(|c: char| c.is_ascii_digit())
}

/// The words that say which model it is, without those that say who published it or how it is stored.
fn model_words(name: &str, publishers: &[String]) -> Vec<String> {
    let mut words = words(&FORMAT.replace(&without_publisher(name).to_lowercase(), ""));
    // In `Qwen/Qwen_Qwen3`, the first `Qwen` after the slash repeats the publisher, and the second
    // names the family.
    let is_publisher = |pair: &&[String]| publishers.contains(&pair[0]) && !is_number(&pair[1]);
    words.drain(..words.windows(2).take_while(is_publisher).count());
    words
}

/// Whether a folder's name is the whole name of a model in the same family as `model`. It is not if
/// someone has shortened it or added words of their own.
fn is_sibling(name: &str, folder: &[String], model: &[String]) -> bool {
    let numbers = |words: &[String]| words.iter().filter(|word| is_number(word)).count();
    let is_usual =
        |word: &String| model.contains(word) || is_number(word) || VARIANTS.contains(&&**word);
    // Publishers write `-Base`. In lower case it is how people mark the model that they fine-tune.
    let is_marked_as_base = name.ends_with("base") && folder[..folder.len().max(1) - 1] == *model;
    folder.first() == model.first()
        && numbers(folder) == numbers(model)
        && (numbers(folder) > 0 || folder.len() >= model.len())
        && folder.iter().all(is_usual)
        && !is_marked_as_base
}

#[cfg(test)]
mod tests {
    use super::*;

    const SMOL: &str = "HuggingFaceTB/SmolLM2-135M";
    const INSTRUCT: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

    #[track_caller]
    fn assert_all(expected: Option<bool>, pairs: &[(&str, &str)]) {
        for (one, other) in pairs {
            let [one, other] = [one, other].map(|text| of_text(text).unwrap());
            assert_eq!(are_same_model(&one, &other), expected, "{one} and {other}");
            assert_eq!(are_same_model(&other, &one), expected, "{other} and {one}");
        }
    }

    #[test]
    fn mirrors_and_conversions_are_the_same_model() {
        let pairs = [
            (SMOL, "unsloth/SmolLM2-135M"),
            (SMOL, "unsloth/smollm2-135m-unsloth-bnb-4bit"),
            (SMOL, "/data/HuggingFaceTB--SmolLM2-135M/"),
            (SMOL, "smollm2_135m"),
            (INSTRUCT, "mlx-community/SmolLM2-135M-Instruct-4bit"),
            (INSTRUCT, "mlx-community/SmolLM2-135M-Instruct-bf16"),
            (INSTRUCT, "someone/SmolLM2-135M-Instruct-Q4_K_M-GGUF"),
            (INSTRUCT, "someone/SmolLM2-135M-Instruct-4-bit"),
            (INSTRUCT, "/c/models--HuggingFaceTB--SmolLM2-135M-Instruct/snapshots/0a1b"),
            ("meta-llama/Llama-3.1-8B", "unsloth/Meta-Llama-3.1-8B-bnb-4bit"),
            ("meta-llama/Llama-2-7b-chat-hf", "unsloth/llama-2-7b-chat"),
            ("Qwen/Qwen3-8B", "bartowski/Qwen_Qwen3-8B-GGUF"),
            ("Qwen/Qwen2.5-7B", "C:\\models\\qwen2_5-7b"),
            ("openai-community/gpt2", "gpt2"),
        ];
        assert_all(Some(true), &pairs);
    }

    #[test]
    fn siblings_and_other_repositories_differ() {
        let pairs = [
            (SMOL, INSTRUCT),
            (SMOL, "SmolLM2-135M-Instruct"),
            (SMOL, "mlx-community/SmolLM2-135M-Instruct-8bit"),
            (SMOL, "acme/assistant-135m"),
            (SMOL, "HuggingFaceTB/assistant"),
            ("google-bert/bert-base-uncased", "mirror/bert-base-cased"),
            (INSTRUCT, "smollm2-135m-4bit"),
            ("/models/SmolLM2-135M-Instruct", "SmolLM2-135M"),
            ("meta-llama/Llama-3.1-8B", "Meta-Llama-3-8B"),
            ("Qwen/Qwen3-0.6B", "Qwen3-0.6B-Base"),
            ("google/gemma-3-1b-it", "gemma-3-1b-pt"),
            ("google-bert/bert-base-uncased", "bert-base-cased"),
        ];
        assert_all(Some(false), &pairs);
    }

    #[test]
    fn a_folder_with_a_name_of_its_owners_choosing_shows_nothing() {
        let folders = [
            "base",
            "models/base",
            "llms/smol",
            "my_models/smollm2",
            "./mlx_model",
            "checkpoint-500",
            "smollm2",
            "my-135m",
            "SmolLM2-135M-copy",
            "SmolLM2-135M-base",
            "SmolLM2-135M-2",
            "模型",
        ];
        assert_all(None, &folders.map(|folder| (SMOL, folder)));
        assert_all(None, &[("run1", "run2"), ("google-bert/bert-base-uncased", "bert-base")]);
    }
}
