//! The classes that make up one model: its own, and those of the models nested in it.

use serde_json::Value;

use super::transformers::{Class, ModelType, Nested, Size};
use crate::catalog::config::Config;
use crate::common::names;
use crate::io::json::Object;

/// If a config names no class that its type has, the class of the first of these tasks is assumed.
const USUAL_TASKS: [&str; 7] = [
    "image_text_to_text",
    "multimodal_lm",
    "seq_to_seq_causal_lm",
    "speech_seq_2_seq",
    "masked_lm",
    "causal_lm",
    "base",
];

/// A config can nest a type inside itself without end, so parts are followed only this deep.
const DEPTH: usize = 8;

/// A model of a type that transformers knows.
pub struct Architecture<'a> {
    /// The whole model, and then each nested one after the one that holds it.
    pub parts: Vec<Submodel<'a>>,
}

/// The whole model, or a model nested in it, such as a vision tower.
#[derive(Clone)]
pub struct Submodel<'a> {
    /// Its path in memory, which is empty for the whole model.
    pub path: String,
    pub class_name: &'static str,
    pub class: &'static Class,
    pub type_name: &'static str,
    pub model_type: &'static ModelType,
    /// The path of its config within the model's, such as `text_config`.
    pub config_path: String,
    pub config: Option<&'a Object>,
}

impl<'a> Architecture<'a> {
    /// The model that transformers loads for this config, or `None` if it does not know the type.
    pub fn of(config: &'a Config) -> Option<Self> {
        let stated = config.fields().ok()??.get("architectures").and_then(Value::as_array);
        let mut stated = stated.into_iter().flatten().filter_map(Value::as_str);
        stated.find_map(|class| Self::with_class(config, class)).or_else(|| Self::usual(config))
    }

    /// The model that results from loading this config with the usual class of its type.
    pub fn usual(config: &'a Config) -> Option<Self> {
        let (_, model_type) =
            ModelType::named(config.fields().ok()??.get("model_type")?.as_str()?)?;
        let usual = USUAL_TASKS.iter().filter_map(|task| model_type.tasks.get(task));
        let mut classes = usual.chain(model_type.tasks.values()).chain(model_type.classes.keys());
        classes.find_map(|class| Self::with_class(config, class))
    }

    /// The model that results from loading this config with `class`, or `None` if the config's type
    /// has no such class.
    pub fn with_class(config: &'a Config, class: &str) -> Option<Self> {
        let fields = config.fields().ok()??;
        let type_name = fields.get("model_type")?.as_str()?;
        let whole = Submodel::new(String::new(), class, type_name, String::new(), Some(fields))?;
        let mut parts = Vec::new();
        whole.collect(DEPTH, &mut parts);
        Some(Self { parts })
    }

    pub fn whole(&self) -> &Submodel<'a> {
        &self.parts[0]
    }

    /// The `base_model_prefix` of this class, and of its type's class for each task.
    pub fn own_prefixes(&self) -> impl Iterator<Item = &'static str> + use<> {
        let Submodel { class, model_type, .. } = *self.whole();
        let others = model_type.tasks.values().filter_map(|class| model_type.classes.get(class));
        others.chain([class]).map(Class::prefix)
    }

    /// Every table and output layer whose rows the config states: the module's path in memory, the
    /// field's path in the config, and how many rows the module has beyond the field's value.
    pub fn sizes(&self) -> impl Iterator<Item = (String, String, usize)> {
        self.parts.iter().flat_map(|part| {
            part.class.sizes.iter().map(|(module, size)| {
                let (field, extra) = match *size {
                    Size::Field(field) => (field, 0),
                    Size::Plus(field, extra) => (field, extra),
                };
                (names::join(&part.path, module), names::join(&part.config_path, field), extra)
            })
        })
    }
}

impl<'a> Submodel<'a> {
    fn new(
        path: String,
        class: &str,
        type_name: &str,
        config_path: String,
        config: Option<&'a Object>,
    ) -> Option<Self> {
        let (type_name, model_type) = ModelType::named(type_name)?;
        let (class_name, class) = model_type.classes.get_key_value(class)?;
        let Some(other) = class.see else {
            return Some(Self {
                path,
                class_name,
                class,
                type_name,
                model_type,
                config_path,
                config,
            });
        };
        // The class is described under another type. If the config nests one of that type, the
        // class loads only that, as a text class of a multimodal model does.
        let mut fields = config.into_iter().flatten();
        match fields.find(|(_, nested)| nested["model_type"] == other) {
            Some((field, nested)) => {
                let config_path = names::join(&config_path, field);
                Self::new(path, class_name, other, config_path, nested.as_object())
            }
            None => Self::new(path, class_name, other, config_path, config),
        }
    }

    /// The nested config at a dotted path below this part's own.
    pub fn nested_config(&self, path: &str) -> Option<&'a Object> {
        let mut fields = path.split('.').filter(|field| !field.is_empty());
        fields.try_fold(self.config?, |config, field| config.get(field)?.as_object())
    }

    fn collect(self, depth: usize, parts: &mut Vec<Self>) {
        parts.push(self.clone());
        for (path, nested) in self.class.parts.iter().filter(|_| depth > 0) {
            if let Some(part) = self.nested(path, *nested) {
                part.collect(depth - 1, parts);
            }
        }
    }

    fn nested(&self, path: &str, nested: Nested) -> Option<Self> {
        let (class, default_type, field) = match nested {
            Nested::Class(class) => (class, self.type_name, ""),
            Nested::Configured(class, default_type, field) => (class, default_type, field),
        };
        let config = self.nested_config(field);
        // The config may name another type than the default, as for LLaVA with Qwen2 inside. That
        // type's class for the same task is then the one that is built.
        let stated = config.filter(|_| !field.is_empty()).and_then(|config| {
            let (name, stated) = ModelType::named(config.get("model_type")?.as_str()?)?;
            let tasks = ModelType::named(default_type).filter(|_| name != default_type)?.1;
            let mut same = tasks.tasks.iter().filter(|(_, other)| **other == class);
            same.find_map(|(task, _)| Some((*stated.tasks.get(task)?, name)))
        });
        let (class, type_name) = stated.unwrap_or((class, default_type));
        let (path, config_path) =
            (names::join(&self.path, path), names::join(&self.config_path, field));
        Self::new(path, class, type_name, config_path, config)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_nested_model_has_the_type_that_its_config_states() {
        let config = json!({"model_type": "llava", "text_config": {"model_type": "qwen2"}});
        let config = Config::of(config.as_object().unwrap().clone());
        let model = Architecture::of(&config).unwrap();
        assert_eq!(model.whole().class_name, "LlavaForConditionalGeneration");
        let text = model.parts.iter().find(|part| part.path == "model.language_model").unwrap();
        assert_eq!((text.class_name, &*text.config_path), ("Qwen2Model", "text_config"));
        let table =
            ("model.language_model.embed_tokens".into(), "text_config.vocab_size".into(), 0);
        assert!(model.sizes().any(|size| size == table));
    }
}
