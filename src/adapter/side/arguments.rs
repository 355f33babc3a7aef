//! The settings of the model that a trainer records only among its own arguments.
//!
//! ms-swift saves no config and no tokenizer with an adapter. It applies `args.json` to the base's
//! whenever it loads the adapter. LLaMA-Factory's web interface leaves `training_args.yaml`.

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::common::error::ErrorKind;
use crate::io::json::{self, Object};

const OF_SWIFT: &str = "args.json";
const OF_LLAMA_FACTORY: &str = "training_args.yaml";
pub const FILES: [&str; 2] = [OF_SWIFT, OF_LLAMA_FACTORY];

/// Other tools write an `args.json` too. Each version of ms-swift has one of these fields in its own.
const SWIFT_FIELDS: [&str; 3] = ["swift_version", "tuner_type", "train_type"];
const SCALING: &str = "rope_scaling";

#[derive(Debug, Default, PartialEq)]
pub struct Arguments {
    pub path: PathBuf,
    /// The fields that training set in the model's config.
    pub config: Object,
    /// The type of position scaling, if the file gives it without its factor.
    pub scaling_type: Option<String>,
    /// The special tokens that training added to the tokenizer, in order.
    pub new_tokens: Vec<String>,
}

impl Arguments {
    /// Gives `None` unless the file is one of those trainers' and changes the model.
    pub fn read(path: &Path) -> Option<Self> {
        let kind = ErrorKind::InvalidAdapter;
        let found = if path.ends_with(OF_SWIFT) {
            Self::of_swift(&json::read_object(path, kind).ok()?.into())
        } else {
            Self::of_llama_factory(&json::read_text(path, kind).ok()?)
        };
        (found != Self::default()).then(|| Self { path: path.into(), ..found })
    }

    fn of_swift(all: &Value) -> Self {
        if SWIFT_FIELDS.iter().all(|field| all[field].is_null()) {
            return Self::default();
        }
        let scaling = &all[SCALING];
        let kind = scaling["rope_type"].as_str().or(scaling["type"].as_str());
        let mut config = vec![("problem_type", &all["problem_type"])];
        // A limit on the length alone makes ms-swift restate the base's unscaled positions.
        if kind.is_some_and(|kind| !["default", "mrope"].contains(&kind)) {
            config.extend([(SCALING, scaling), ("max_position_embeddings", &all["max_model_len"])]);
        }
        config.retain(|(_, value)| !value.is_null());
        let tokens = all["new_special_tokens"].as_array().into_iter().flatten();
        Self {
            config: config.into_iter().map(|(field, it)| (field.into(), it.clone())).collect(),
            scaling_type: scaling.as_str().map(String::from),
            new_tokens: tokens.filter_map(Value::as_str).map(String::from).collect(),
            ..Self::default()
        }
    }

    /// The file is a flat dump, with one argument on each line.
    fn of_llama_factory(text: &str) -> Self {
        let stated = text.lines().find_map(|line| line.strip_prefix(SCALING)?.strip_prefix(':'));
        let scaling = stated.map(str::trim).filter(|it| !["", "null", "none"].contains(it));
        Self { scaling_type: scaling.map(String::from), ..Self::default() }
    }
}
