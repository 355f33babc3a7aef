//! Torch saves a tied tensor once, under each of its names. Safetensors has no way to do that, so
//! transformers keeps one name there and ties the others when it loads the model.

use std::sync::Arc;

use serde_json::Value;

use crate::catalog::Entry;
use crate::catalog::config::Config;
use crate::common::names;
use crate::container::Checkpoint;
use crate::family::architecture::{Architecture, Submodel};
use crate::family::conversion::Conversion;
use crate::family::roles;
use crate::family::ties::{self, FLAG};
use crate::family::transformers::Tied;

/// Leaves the model with the names that `save_pretrained` would give it today. A name goes only if
/// transformers is sure to bring it back with the same values. Any other is a tensor of its own.
pub fn drop_second_names(checkpoint: &mut Checkpoint) {
    let catalog = checkpoint.catalog.clone();
    let config = &catalog.config;
    let Some(model) = Architecture::of(config).filter(|_| !ties::has_other_ties(config)) else {
        return;
    };
    let conversion = Conversion::of(Some(&model), &catalog);
    let mut entries = (**catalog.entries).clone();
    for part in &model.parts {
        for (follower, leader) in part.class.ties.iter().filter(|it| is_sure(config, part, it.0)) {
            let stored = |name: &str| {
                let name = names::join(&part.path, name);
                [conversion.saved_name(&name), name]
                    .into_iter()
                    .find(|it| entries.contains_key(&**it))
            };
            if let Some((follower, leader)) = stored(follower).zip(stored(leader))
                && follower != leader
                && are_one(checkpoint, &follower, &leader)
            {
                entries.swap_remove(&*follower);
                checkpoint.tensors.remove(&*follower);
            }
        }
    }
    checkpoint.catalog.entries = Arc::new(entries.into_iter().collect());
}

/// Whether a tie is in force, at whichever level of the config a loader reads the flag.
fn is_sure(config: &Config, part: &Submodel, follower: &str) -> bool {
    // T5 always shares its tables, though its flag can give it a head of its own.
    if part.model_type.tied == Tied::Always && roles::is_embedding(names::parent(follower)) {
        return true;
    }
    let own = part.config.and_then(|config| config.get(FLAG));
    let flags: Vec<_> =
        config.all(FLAG).into_iter().chain(own).filter_map(Value::as_bool).collect();
    !flags.contains(&false) && (!flags.is_empty() || part.model_type.tied != Tied::ByDefault(false))
}

/// Whether two names are one view of one storage. Two names in one absent shard are taken to be, so
/// that a stage without that shard knows the model by the same names as a stage with it.
fn are_one(checkpoint: &Checkpoint, one: &str, other: &str) -> bool {
    let [entry, other_entry] = [one, other].map(|name| &checkpoint.catalog.entries[name]);
    let place = |name| {
        let tensor = &checkpoint.tensors[name];
        (Arc::as_ptr(&tensor.input), tensor.offset)
    };
    entry == other_entry && (matches!(entry, Entry::Absent(_)) || place(one) == place(other))
}
