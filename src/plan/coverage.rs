//! Warns when an adapter's config selects modules of the base that have no factors. That is what a
//! run split over several devices leaves behind if only one of them saves.
//!
//! Only a stack of layers in which the adapter has some factors is looked at. A whole stack without
//! any, such as a vision tower, was probably not part of the class that was trained.

use std::collections::HashMap;

use super::place::{Effect, Placements};
use super::stack::Stack;
use crate::adapter::Member;
use crate::catalog::Catalog;
use crate::common::names;
use crate::dialect::reading::selection::{Candidate, Selection};
use crate::update::module::CONFIG;

/// What an adapter changes in one stack of the base's layers.
#[derive(Default)]
struct Adapted<'a> {
    /// The adapter's name for the stack.
    name: &'a str,
    /// The adapter's name for each parameter within a layer, by the base's name for it.
    parameters: HashMap<&'a str, &'a str>,
    /// Whether the two names of any of those parameters differ.
    has_renames: bool,
    /// Whether this is the model's main stack of layers.
    is_main: bool,
}

pub fn warnings(
    catalog: &Catalog,
    stack: Option<&Stack>,
    members: &[Member],
    placements: &Placements,
) -> Vec<String> {
    let warning = |(adapter, member): (usize, &Member)| {
        let search = Search { catalog, stack, placements, adapter };
        let missing = search.missing(&member.contents.selection);
        let module = |key: &&'_ str| key.strip_suffix(".weight").unwrap_or(key).to_owned();
        let layer = |key: &&&str| names::split_at_layer(key).map(|(_, layer, _)| layer);
        let (first, last) = (missing.iter().min_by_key(layer)?, missing.iter().max_by_key(layer)?);
        let which = match missing.len() {
            1 => module(first),
            count => format!("{count} modules, from {} to {}", module(first), module(last)),
        };
        Some(format!(
            "{}: there are no factors for {which}, which {CONFIG} selects. If training was split over several devices, only a part of the adapter may have been saved",
            member.contents.label()
        ))
    };
    members.iter().enumerate().filter_map(warning).collect()
}

struct Search<'a> {
    catalog: &'a Catalog,
    stack: Option<&'a Stack>,
    placements: &'a Placements,
    /// An index into the fusion's members.
    adapter: usize,
}

impl<'a> Search<'a> {
    /// The base's keys that the selection names and the adapter does not change.
    fn missing(&self, selection: &Selection) -> Vec<&'a str> {
        let (catalog, stacks) = (self.catalog, self.adapted_stacks());
        // A caller's map may hold only some layers, and then only a config gives their number.
        let is_count_known = catalog.is_whole || catalog.config.layer_count().is_some();
        // If a model's last layers reuse earlier keys and values, its files can still hold `k_proj`
        // and `v_proj` for them. The model does not load those, so they never get factors.
        let shared_layers = catalog.config.all("num_kv_shared_layers");
        let shares_keys = shared_layers.iter().any(|count| count.as_u64() > Some(0));

        let is_missing = |key: &'a str| {
            let (prefix, layer, inner) = names::split_at_layer(key)?;
            let adapted =
                stacks.get(prefix).filter(|_| !self.changes(key) && !catalog.is_absent(key))?;
            if shares_keys && ["k_proj", "v_proj"].contains(&names::leaf(names::parent(inner))) {
                return None;
            }
            let later_layers = match self.stack.filter(|_| adapted.is_main) {
                // Layers past the stated count predict further tokens, and are not loaded to train.
                Some(stack) => {
                    Some(stack.count - 1 - stack.layer_of(key)?).filter(|_| is_count_known)
                }
                None => None,
            };
            let elsewhere = adapted.parameters.get(inner).copied();
            let is_plain = || !adapted.has_renames && is_plain_matrix(catalog, key, inner);
            let parameter = elsewhere.or_else(|| is_plain().then_some(inner))?;
            let path = &names::join(adapted.name, &format!("{layer}.{parameter}"));
            let is_adapted_elsewhere = elsewhere.is_some();
            selection.selects(&Candidate { path, is_adapted_elsewhere, later_layers }).ok()
        };
        catalog.names().filter(|key| is_missing(key) == Some(true)).collect()
    }

    fn changes(&self, key: &str) -> bool {
        self.placements.get(key).into_iter().flatten().any(|placed| placed.adapter == self.adapter)
    }

    /// The stacks in which the adapter has factors, by the base's name for each.
    fn adapted_stacks(&self) -> HashMap<&'a str, Adapted<'a>> {
        let mut stacks = HashMap::<_, Adapted>::new();
        for (key, all) in self.placements {
            let mut updates =
                all.iter().filter(|placed| matches!(placed.effect, Effect::Update { .. }));
            if let Some(placed) = updates.find(|placed| placed.adapter == self.adapter)
                && let Some((prefix, layer, inner)) = names::split_at_layer(key)
                && let Some((name, own_layer, own_inner)) = names::split_at_layer(&placed.path)
                && own_layer == layer
            {
                let adapted = stacks.entry(prefix).or_default();
                adapted.name = name;
                adapted.parameters.insert(inner, own_inner);
                adapted.has_renames |= inner != own_inner;
                adapted.is_main |= self.stack.is_some_and(|stack| stack.layer_of(key).is_some());
            }
        }
        stacks
    }
}

/// Whether a key is the matrix of a module that the trainer had under the same name. An expert's is
/// not, because experts that are stored apart may be one parameter in memory.
fn is_plain_matrix(catalog: &Catalog, key: &str, inner: &str) -> bool {
    names::leaf(key) == "weight"
        && !inner.contains("experts")
        && catalog.shape(key).is_some_and(|shape| shape.len() == 2)
}
