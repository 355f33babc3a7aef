//! The class that a model needs once it has a new head. Loaders build the class that `architectures`
//! names, and pass over any tensor that it has no place for.

use std::collections::BTreeSet;

use serde_json::Value;

use super::trained::Trained;
use crate::adapter::Member;
use crate::catalog::Catalog;
use crate::common::names;
use crate::common::words::listed;
use crate::family::roles;
use crate::family::transformers::{Class, ModelType};
use crate::io::json::Object;
use crate::plan::place::{Effect, Placements};

pub const FIELD: &str = "architectures";

#[derive(Default)]
pub struct Choice {
    /// The result's class, if it is not the base's.
    pub class: Option<String>,
    pub warning: Option<String>,
}

fn stated(config: &Object) -> Option<&str> {
    config.get(FIELD).and_then(Value::as_array)?.first()?.as_str()
}

fn root(path: &str) -> &str {
    path.split('.').next().unwrap_or(path)
}

fn has_part(class: &Class, name: &str) -> bool {
    class.head.contains(&name) || class.sizes.keys().any(|module| root(module) == name)
}

/// `is_tied` says whether a key is tied to another, so that the base has it without storing it.
pub fn choose(
    catalog: &Catalog,
    members: &[Member],
    trained: &[Trained],
    placements: &Placements,
    is_tied: impl Fn(&str) -> bool,
) -> Choice {
    let (mut heads, mut adapters, mut is_new) = (BTreeSet::new(), BTreeSet::new(), false);
    for (key, placed) in placements {
        let Some(saved) = placed.iter().find(|it| matches!(it.effect, Effect::Saved { .. })) else {
            continue;
        };
        // A checkpoint may lack BERT's pooler, though it is part of the base model.
        let is_pooler = key.split('.').any(|part| part == "pooler");
        let is_added = !catalog.has(key) && !is_tied(key) && !is_pooler;
        if is_added || roles::is_in_classifier(names::parent(key)) {
            heads.extend(key.split('.').find(|part| !roles::is_wrapper(part)));
            adapters.insert(saved.adapter);
            is_new |= is_added;
        }
    }
    let Some(config) = catalog.config.fields().ok().flatten().filter(|_| !heads.is_empty()) else {
        return Choice::default();
    };
    let hints = || adapters.iter().map(|adapter| &members[*adapter].contents.hints);
    let evidence = Evidence {
        current: stated(config),
        declared: hints().find_map(|hints| hints.class.as_deref()),
        ending: hints().find_map(|hints| hints.class_ending),
        in_training: trained.iter().find_map(|trained| stated(&trained.fields)),
    };
    let head = listed(&heads);
    let model_type = catalog.model_type().and_then(ModelType::named);
    let fitting = model_type.map(|(_, facts)| evidence.fitting(facts, &heads)).unwrap_or_default();
    let (class, warning) = match (&fitting[..], evidence.assumed()) {
        ([class], _) => (Some((*class).to_owned()), None),
        _ if !is_new => (None, None),
        ([], Some(class)) => {
            let warning = format!(
                "{FIELD} now names {class}, so that {head} is used, but transformers is not known to have that class; the model's own code or the server has to supply it"
            );
            (Some(class), Some(warning))
        }
        (_, _) => {
            let options = if fitting.is_empty() {
                String::new()
            } else {
                format!(" ({})", fitting.join(" or "))
            };
            let warning = format!(
                "the adapter adds {head}, and does not say which class uses it; name that class{options} under {FIELD} in the result's config.json, or loaders will pass over it"
            );
            (None, Some(warning))
        }
    };
    Choice { class: class.filter(|class| Some(class.as_str()) != evidence.current), warning }
}

/// What the inputs say about the class.
struct Evidence<'a> {
    current: Option<&'a str>,
    /// The class that an adapter's config names.
    declared: Option<&'a str>,
    /// How the class for an adapter's task is named.
    ending: Option<&'static str>,
    /// The class in a `config.json` beside an adapter. It is often just the base's.
    in_training: Option<&'a str>,
}

impl Evidence<'_> {
    /// The classes that have these heads. The kinds of evidence are tried from the strongest down,
    /// and the first that any of those classes meets narrows the list.
    fn fitting(&self, facts: &'static ModelType, heads: &BTreeSet<&str>) -> Vec<&'static str> {
        // Of a class that has no base model, such as Whisper's classifier, only some parts are known.
        let has_heads = |class: &Class| {
            let known = heads.iter().filter(|head| has_part(class, head)).count();
            known == heads.len() || (known > 0 && class.head.is_empty())
        };
        let all = facts.classes.iter().filter(|(_, class)| has_heads(class)).map(|(name, _)| *name);
        let tests: [&dyn Fn(&str) -> bool; 5] = [
            &|name| Some(name) == self.declared,
            &|name| self.ending.is_some_and(|ending| name.ends_with(ending)),
            &|name| Some(name) == self.in_training,
            &|name| Some(name) == self.current,
            &|_| true,
        ];
        let mut found =
            tests.iter().map(|test| all.clone().filter(|it| test(it)).collect::<Vec<_>>());
        found.find(|found| !found.is_empty()).unwrap_or_default()
    }

    /// The class to name if we know of none that fits.
    fn assumed(&self) -> Option<String> {
        let by_task = || {
            let (current, ending) = (self.current?, self.ending?);
            let end = current
                .rfind("For")
                .or_else(|| current.find("LMHead"))
                .or_else(|| current.rfind("Model"));
            Some(format!("{}{ending}", &current[..end?]))
        };
        let declared = self.declared.filter(|class| Some(*class) != self.current);
        declared.map(String::from).or_else(by_task)
    }
}
