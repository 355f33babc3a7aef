//! A base model's `config.json`, or the metadata that a GGUF file has in its place.
//!
//! Most fusions never need it, so a bad one fails only when asked.

use std::path::Path;
use std::sync::Arc;

use serde_json::Value;

use crate::common::error::{Error, ErrorKind, Result};
use crate::io::gguf::metadata::Metadata;
use crate::io::json::{self, Object};

pub const FILE: &str = "config.json";
/// What a pipeline of diffusers has in its place.
pub const PIPELINE_FILE: &str = "model_index.json";

/// Where a multimodal config keeps the text model's settings.
pub const NESTED: [&str; 4] = ["text_config", "llm_config", "language_config", "thinker_config"];

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Config {
    #[default]
    Missing,
    Unusable(Error),
    Parsed(Arc<(String, Object)>),
    /// The text and the fields show the metadata as JSON, without its long arrays.
    Gguf(Arc<(String, Object)>, Arc<Metadata>),
}

impl Config {
    pub fn read(folder: &Path) -> Self {
        let path = folder.join(FILE);
        match json::read_text(&path, ErrorKind::InvalidCheckpoint) {
            Ok(text) => Self::parse(text, &path),
            Err(error) if error.kind() == ErrorKind::NotFound => Self::Missing,
            Err(error) => Self::Unusable(error),
        }
    }

    pub fn parse(text: String, origin: &Path) -> Self {
        match json::parse_object(&text, ErrorKind::InvalidCheckpoint) {
            Ok(fields) => Self::Parsed(Arc::new((text, fields))),
            Err(error) => Self::Unusable(error.within(origin.display())),
        }
    }

    pub fn of(fields: Object) -> Self {
        Self::Parsed(Arc::new((json::to_text(&fields), fields)))
    }

    pub fn of_metadata(metadata: Metadata) -> Self {
        let fields = metadata.to_json();
        Self::Gguf(Arc::new((json::to_text(&fields), fields)), Arc::new(metadata))
    }

    pub fn metadata(&self) -> Option<&Metadata> {
        if let Self::Gguf(_, metadata) = self { Some(metadata) } else { None }
    }

    /// What messages call it.
    pub fn name(&self) -> &'static str {
        self.metadata().map_or(FILE, |_| "the metadata")
    }

    pub fn text(&self) -> Option<&str> {
        if let Self::Parsed(parsed) | Self::Gguf(parsed, _) = self {
            Some(parsed.0.trim_start_matches(json::BYTE_ORDER_MARK))
        } else {
            None
        }
    }

    /// The fields, for a decision that rests on them.
    pub fn fields(&self) -> Result<Option<&Object>> {
        match self {
            Self::Missing => Ok(None),
            Self::Unusable(error) => Err(error.clone()),
            Self::Parsed(parsed) | Self::Gguf(parsed, _) => Ok(Some(&parsed.1)),
        }
    }

    /// Every value of a key, the text model's before the outer ones.
    pub fn all(&self, key: &str) -> Vec<&Value> {
        fn collect<'a>(fields: &'a Object, key: &str, found: &mut Vec<&'a Value>) {
            for nested in NESTED.iter().filter_map(|name| fields.get(*name)?.as_object()) {
                collect(nested, key, found);
            }
            found.extend(fields.get(key).filter(|value| !value.is_null()));
        }
        let mut found = Vec::new();
        if let Ok(Some(fields)) = self.fields() {
            collect(fields, key, &mut found);
        }
        found
    }

    /// Whether the model's type, or its text model's, passes the test.
    pub fn is_type(&self, test: impl Fn(&str) -> bool) -> bool {
        self.all("model_type").into_iter().filter_map(Value::as_str).any(test)
    }

    /// Whether the top level's `architectures` has this class.
    pub fn names_class(&self, class: &str) -> bool {
        let classes = self.fields().ok().flatten().and_then(|fields| fields.get("architectures"));
        classes
            .and_then(Value::as_array)
            .is_some_and(|classes| classes.iter().any(|it| it == class))
    }

    pub fn layer_count(&self) -> Option<usize> {
        let keys =
            ["num_hidden_layers", "n_layer", "n_layers", "num_layers", "num_transformer_layers"];
        keys.iter().find_map(|key| json::count(self.all(key).first()?))
    }
}

/// Calls `edit` on the top level and on each nested text config, with the level's path.
pub fn for_each_level(fields: &mut Object, path: &str, edit: &mut impl FnMut(&str, &mut Object)) {
    edit(path, fields);
    for name in NESTED {
        if let Some(Value::Object(nested)) = fields.get_mut(name) {
            for_each_level(nested, &crate::common::names::join(path, name), edit);
        }
    }
}
