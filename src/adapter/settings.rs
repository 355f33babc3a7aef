//! What an adapter's config says, whichever tool wrote it.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde_json::Value;

use super::pattern::{Modules, Pattern};
use super::per_module::PerModule;
use super::{Dialect, Method, mlx_lm, peft};
use crate::error::{Error, Problems, Result, ensure, error};
use crate::format::json::{self, Object};
use crate::names;

pub const FILE: &str = "adapter_config.json";

/// The default stands for an adapter that has no config: it states nothing and forbids nothing.
#[derive(Debug, Default)]
pub struct Settings {
    pub dialect: Option<Dialect>,
    pub method: Option<Method>,
    pub rank: PerModule<usize>,
    pub alpha: PerModule<f64>,
    /// The names of those two in the file, for messages.
    pub rank_field: &'static str,
    pub alpha_field: &'static str,
    /// mlx-lm states the scale itself.
    pub scale: Option<f64>,
    pub is_rank_stabilised: bool,
    pub has_lora_bias: Option<bool>,
    /// PEFT before 0.22 added the update of a `MultiheadAttention`'s `out_proj` twice.
    pub doubles_attention_output: bool,
    pub selection: Selection,
    pub modules_to_save: Vec<String>,
    pub saves_biases: bool,
    pub target_parameters: Vec<String>,
    pub feedforward: Option<Modules>,
    /// Trained tokens, by the ending of their module's path. An empty ending is any module.
    pub tokens: Vec<(String, Arc<[usize]>)>,
    pub hints: Hints,
    pub warnings: Vec<String>,
}

/// What the planner and the reports need from the config.
#[derive(Clone, Debug, Default)]
pub struct Hints {
    pub fan_in_fan_out: bool,
    pub peft_version: Option<[usize; 3]>,
    /// Whether that version was still being made, so that it may act like the one before.
    pub is_development_build: bool,
    /// Whether the adapted model had another head than the one that predicts tokens, or none.
    pub is_for_other_task: bool,
    /// How many layers mlx-lm adapts, counted from the last.
    pub last_layers: Option<usize>,
    pub base_model: Option<String>,
    pub revision: Option<String>,
}

/// Which modules may have factors. The tools would ignore any others without a word.
#[derive(Debug, Default)]
pub struct Selection {
    pub targets: Option<Modules>,
    pub excluded: Option<Modules>,
    /// The layer numbers, and the patterns that find a path's number.
    pub layers: Option<(BTreeSet<usize>, Vec<Pattern>)>,
    pub ties_ends: bool,
    /// mlx-lm's paths within a layer, or from the root.
    pub keys: Option<BTreeSet<String>>,
}

impl Selection {
    pub fn check(&self, module: &str) -> Result<()> {
        let refuse = |why: &str| {
            Err(error!(InvalidAdapter, "{module} has factors, but {FILE} {why}; use the config that was saved with these weights").about(module))
        };
        if let Some(keys) = &self.keys {
            let inner = names::split_at_layer(module).map_or(module, |(.., inner)| inner);
            if !keys.contains(module) && !keys.contains(inner) {
                return refuse("does not list it in lora_parameters.keys");
            }
        }
        if self.excluded.as_ref().map_or(Ok(false), |excluded| excluded.matches(module))? {
            return refuse("names it in exclude_modules");
        }
        let Some(targets) = &self.targets else { return Ok(()) };
        if self.ties_ends && (names::is_head(module) || names::is_token_embedding(module)) {
            return Ok(());
        }
        if !targets.matches(module)? {
            return refuse("does not cover it in target_modules");
        }
        if let (Modules::List(entries), Some((layers, patterns))) = (targets, &self.layers)
            && !entries.contains(module)
        {
            let number = patterns
                .iter()
                .find_map(|pattern| pattern.number(module).transpose())
                .transpose()?;
            if !number.is_some_and(|number| layers.contains(&number)) {
                return refuse("leaves its layer out of layers_to_transform");
            }
        }
        Ok(())
    }
}

impl Settings {
    pub fn parse(mut object: Object, ignored: &[String]) -> Result<Self> {
        for name in ignored {
            match name
                .split_once('.')
                .and_then(|(outer, inner)| Some((object.get_mut(outer)?.as_object_mut()?, inner)))
            {
                Some((nested, inner)) => nested.shift_remove(inner),
                None => object.shift_remove(name),
            };
        }
        let has = |field: &str| object.contains_key(field);
        // mlx-lm's reader passes over unknown fields, so it must not get a config with PEFT's alpha.
        let is_peft = has("peft_type") || (has("lora_alpha") && !has("lora_parameters"));
        let is_mlx = !is_peft && mlx_lm::MARKS.into_iter().any(has);
        let mut fields = Fields::new(object, "");
        let settings = if is_mlx { mlx_lm::parse(&mut fields) } else { peft::parse(&mut fields)? };
        fields.problems.finish().map(|()| settings)
    }
}

/// A config's fields. Each is taken once, so what remains at the end is unknown.
pub struct Fields {
    object: Object,
    prefix: &'static str,
    pub problems: Problems,
}

impl Fields {
    pub fn new(object: Object, prefix: &'static str) -> Self {
        Self { object, prefix, problems: Problems::default() }
    }

    pub fn has(&self, name: &str) -> bool {
        self.object.contains_key(name)
    }

    /// The field's value, unless it is absent, null, false or empty.
    pub fn take(&mut self, name: &str) -> Option<Value> {
        self.object.remove(name).filter(|value| !json::is_off(value))
    }

    /// The field as `read` reads it, which is described as `expected` if that fails.
    pub fn read<T>(
        &mut self,
        name: &str,
        expected: &str,
        read: impl FnOnce(&Value) -> Option<T>,
    ) -> Option<T> {
        let value = self.take(name)?;
        let result = read(&value);
        if result.is_none() {
            self.problems.push(self.wrong(name, &value, expected));
        }
        result
    }

    pub fn parse<T>(
        &mut self,
        name: &'static str,
        parse: impl FnOnce(&'static str, &Value) -> Result<T>,
    ) -> Option<T> {
        let value = self.take(name)?;
        self.problems.keep(parse(name, &value))
    }

    pub fn flag(&mut self, name: &str) -> bool {
        self.read(name, "true or false", Value::as_bool).unwrap_or(false)
    }

    pub fn text(&mut self, name: &str) -> Option<String> {
        self.read(name, "a string", |value| value.as_str().map(String::from))
    }

    pub fn rank(&mut self, name: &str) -> Option<usize> {
        self.read(name, "a positive whole number", rank)
    }

    pub fn number(&mut self, name: &str) -> Option<f64> {
        let number = self.read(name, "a number", json::number)?;
        self.problems.keep(finite(&format!("{}{name}", self.prefix), number))
    }

    fn wrong(&self, name: &str, value: &Value, expected: &str) -> Error {
        let name = format!("{}{name}", self.prefix);
        error!(InvalidAdapter, "{name} is {}, and must be {expected}", json::show(value))
            .about(&name)
    }

    /// Refuses every field that is left and switched on.
    pub fn refuse_the_rest(&mut self) {
        for (name, value) in
            std::mem::take(&mut self.object).into_iter().filter(|(_, value)| !json::is_off(value))
        {
            let (name, value) = (format!("{}{name}", self.prefix), json::show(&value));
            let error = error!(
                Unsupported,
                "the field {name} is {value}, and lorafuse does not know what it does to the weights; if it does nothing, pass --ignore-config-field {name}"
            );
            self.problems.push(error.about(&name));
        }
    }
}

pub fn rank(value: &Value) -> Option<usize> {
    json::count(value).filter(|rank| *rank > 0)
}

/// The arithmetic is in f32, so a number must be finite there.
pub fn finite(name: &str, number: f64) -> Result<f64> {
    ensure!(
        (number as f32).is_finite(),
        NotFinite,
        "{name} is {number:e}, and must be a finite number"
    );
    Ok(number)
}
