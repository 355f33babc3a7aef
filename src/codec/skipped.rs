//! The list in a config of the layers that are not quantized. A loader takes any linear layer that
//! it does not name for a quantized one, so a layer that an adapter adds has to join it.

use serde_json::Value;

use super::scaled::tools::{self, SETTINGS};
use crate::catalog::Catalog;
use crate::catalog::config::for_each_level;
use crate::common::names;
use crate::family::quantizing::HEAD;
use crate::io::json::Object;
use crate::io::pattern::Pattern;

/// Lists these dense modules in the fields of the config of `model`, and returns a line for each
/// list that changed.
pub fn add(model: &Catalog, modules: &[&str], fields: &mut Object) -> Vec<String> {
    let mut changes = Vec::new();
    let Some((tool, _)) = tools::of(model) else { return changes };
    for_each_level(fields, "", &mut |level, fields| {
        for field in SETTINGS {
            let Some(settings) = fields.get_mut(field).and_then(Value::as_object_mut) else {
                continue;
            };
            // With no list, transformers skips the head and the last layer. compressed-tensors does not.
            let has_default = tool.name != "compressed-tensors";
            if let Some(&name) = tool.skip_lists.first()
                && modules.len() > usize::from(has_default)
                && !settings.get(name).is_some_and(Value::is_array)
            {
                settings.insert(name.into(), Vec::from_iter(has_default.then_some(HEAD)).into());
            }
            for name in tool.skip_lists {
                let Some(Value::Array(list)) = settings.get_mut(*name) else { continue };
                for module in modules {
                    if !list.iter().filter_map(Value::as_str).any(|it| covers(it, module)) {
                        list.push((*module).into());
                        changes
                            .push(format!("{}.{name} gains {module}", names::join(level, field)));
                    }
                }
            }
        }
    });
    changes
}

fn covers(entry: &str, module: &str) -> bool {
    match entry.strip_prefix("re:") {
        Some(text) => {
            Pattern::new("ignore", "^", text, "").and_then(|it| it.matches(module)) == Ok(true)
        }
        None => entry == module,
    }
}
