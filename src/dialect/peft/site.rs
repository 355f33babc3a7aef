//! Which parameter a module's factors are for. PEFT's keys name only the module.

use std::collections::BTreeSet;

use foldhash::HashMap;

use crate::common::error::{Result, ensure};
use crate::common::names;
use crate::dialect::reading::settings::Settings;
use crate::io::pattern::endings;

/// The order in which expert modules declare their parameters, and so in which PEFT nests them.
const DECLARED: [&str; 6] =
    ["gate_up_proj", "gate_up_proj_bias", "gate_proj", "up_proj", "down_proj", "down_proj_bias"];

#[derive(Clone, Copy, PartialEq)]
pub enum Site<'a> {
    /// The weight of a layer in `target_modules`.
    Layer,
    /// The weight of a layer that Tinker names in its own way. PEFT could not load such factors, so
    /// `target_modules` says nothing about them.
    Renamed,
    /// The weights of a layer's experts, with factors in Tinker's stacks.
    Stack,
    /// This parameter, from `target_parameters`.
    Parameter(&'a str),
    /// The fused input projection of a `MultiheadAttention`.
    AttentionInput,
    /// The `out_proj` inside a `MultiheadAttention`. The config names the attention in its place.
    AttentionOutput,
}

/// The config's `target_parameters`, indexed so that each module takes a few look-ups.
pub struct Sites<'a> {
    settings: &'a Settings,
    attentions: &'a BTreeSet<String>,
    /// The parameters of entries such as `mlp.experts.down_proj`, by what precedes them.
    by_module: HashMap<&'a str, BTreeSet<&'a str>>,
    /// Entries without a dot, which name no module. The second set has the names that experts
    /// declare, and applies to expert modules. The first has all other names, and applies to all
    /// other modules.
    bare: [BTreeSet<&'a str>; 2],
}

impl<'a> Sites<'a> {
    pub fn new(settings: &'a Settings, attentions: &'a BTreeSet<String>) -> Self {
        let mut sites =
            Self { settings, attentions, by_module: HashMap::default(), bare: Default::default() };
        for entry in &settings.target_parameters {
            match entry.rsplit_once('.') {
                Some((module, name)) => sites.by_module.entry(module).or_default().insert(name),
                None => sites.bare[usize::from(DECLARED.contains(&entry.as_str()))].insert(entry),
            };
        }
        sites
    }

    /// What each of a module's sets of factors is for. `depths` gives, for each set, how many times
    /// `base_layer` follows the module in its keys.
    pub fn of(&self, module: &str, depths: &[usize]) -> Result<Vec<Site<'a>>> {
        let parameters = self.parameters(module)?;
        let is_order_known =
            parameters.len() < 2 || parameters.iter().all(|parameter| DECLARED.contains(parameter));
        ensure!(
            is_order_known && depths.iter().copied().eq(0..parameters.len().max(1)),
            InvalidAdapter,
            "cannot tell which parameters the {} sets of factors of {module} are for, with target_parameters giving {parameters:?}; merge it with PEFT",
            depths.len()
        );
        let is_attention = |module| self.attentions.contains(module);
        Ok(if !parameters.is_empty() {
            // The last parameter is wrapped last, so it has no `base_layer` in its keys.
            parameters.into_iter().rev().map(Site::Parameter).collect()
        } else if is_attention(module) {
            vec![Site::AttentionInput]
        } else if names::leaf(module) == "out_proj" && is_attention(names::parent(module)) {
            vec![Site::AttentionOutput]
        } else {
            vec![Site::Layer]
        })
    }

    /// The module's parameters in `target_parameters`, in the order of their declaration.
    fn parameters(&self, module: &str) -> Result<Vec<&'a str>> {
        let bare = &self.bare[usize::from(names::leaf(module).contains("experts"))];
        let sets = endings(module).filter_map(|ending| self.by_module.get(ending)).chain([bare]);
        // Having more parameters than `DECLARED` is an error, so a long list is cut short here.
        let mut parameters: Vec<_> =
            sets.flat_map(|set| set.iter().take(DECLARED.len() + 1)).copied().collect();
        if let Some(targets) = &self.settings.selection.targets
            && !parameters.is_empty()
            && targets.matches(module)?
        {
            return Ok(Vec::new());
        }
        parameters.sort_by_key(|&parameter| {
            (DECLARED.iter().position(|known| *known == parameter), parameter)
        });
        parameters.dedup();
        Ok(parameters)
    }
}
