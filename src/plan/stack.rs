//! The model's stack of layers, found from its keys and config.

use std::collections::BTreeMap;

use crate::catalog::Catalog;
use crate::common::error::{Result, bail};
use crate::common::names;
use crate::family::{gguf, layers, roles};

pub struct Stack {
    /// What comes before a layer's number.
    prefix: String,
    pub count: usize,
    /// One more than the highest number in the keys.
    pub stored: usize,
}

impl Stack {
    pub fn of(catalog: &Catalog) -> Result<Self> {
        let mut stacks = BTreeMap::new();
        for (prefix, layer, _) in catalog.names().filter_map(names::split_at_layer) {
            let count = stacks.entry(prefix).or_insert(0);
            *count = layer.saturating_add(1).max(*count);
        }
        let stated = catalog.config.layer_count().or_else(|| gguf::layer_count(&catalog.config));
        // Each test narrows the choice, unless it would leave nothing.
        let mut narrow = |test: &dyn Fn(&str, usize) -> bool| {
            if stacks.iter().any(|(prefix, count)| test(prefix, *count)) {
                stacks.retain(|prefix, count| test(prefix, *count));
            }
        };
        narrow(&|prefix, _| !roles::is_in_tower(prefix) && !roles::is_extra_predictor(prefix));
        narrow(&|prefix, _| layers::is_list(prefix));
        let has_two_halves = layers::HALVES.iter().all(|half| {
            catalog.names().any(|key| {
                key.contains(half)
                    && names::split_at_layer(key).is_some()
                    && !roles::is_in_tower(key)
            })
        });
        narrow(&|_, count| !has_two_halves && Some(count) == stated);

        let remedy = "choose each stage's tensors by name, with Stage::matching";
        match Vec::from_iter(stacks)[..] {
            // Layers past the stated count predict further tokens, and go to the last stage.
            [(prefix, count)] => {
                Ok(Self { prefix: prefix.into(), count: stated.unwrap_or(count), stored: count })
            }
            [] => bail!(Unsupported, "the model has no numbered layers; {remedy}"),
            ref several => {
                let prefixes: Vec<_> = several.iter().map(|(prefix, _)| *prefix).collect();
                bail!(
                    Unsupported,
                    "the model has no single stack of layers, but {}; {remedy}",
                    prefixes.join(" and ")
                )
            }
        }
    }

    /// The number of layers, if a key would be in this stack but past its end.
    pub fn count_if_past(&self, key: &str) -> Option<usize> {
        let (prefix, layer, _) = names::split_at_layer(key)?;
        (prefix == self.prefix && layer >= self.count).then_some(self.count)
    }

    /// The layer that a key of the base is in.
    pub fn layer_of(&self, key: &str) -> Option<usize> {
        names::split_at_layer(key)
            .filter(|(prefix, layer, _)| *prefix == self.prefix && *layer < self.count)
            .map(|(_, layer, _)| layer)
    }
}
