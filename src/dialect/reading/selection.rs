//! Which modules an adapter's config selects for training.

use std::collections::{BTreeSet, HashSet};

use crate::common::error::{Result, error};
use crate::common::names;
use crate::family::roles;
use crate::io::pattern::{Modules, Pattern, endings};
use crate::update::module::CONFIG;

/// The default stands for a config that selects nothing and forbids nothing.
#[derive(Debug, Default)]
pub struct Selection {
    pub targets: Option<Modules>,
    /// Whether `target_modules` is `all-linear`, in which case `targets` is `None`.
    pub is_all_linear: bool,
    /// The entries of `target_parameters`.
    pub parameters: HashSet<String>,
    pub excluded: Option<Modules>,
    /// The modules whose tensors are empty, so that they rightly have no update.
    pub emptied: HashSet<String>,
    /// The layer numbers, and the patterns that find a path's number.
    pub layers: Option<(BTreeSet<usize>, Vec<Pattern>)>,
    /// Whether the token embedding and the head may have factors without being listed.
    pub adapts_tied_pair: bool,
    /// mlx-lm's paths, each within a layer or from the root.
    pub keys: Option<BTreeSet<String>>,
    /// How many layers mlx-lm adapts, counted from the last. `usize::MAX` stands for all.
    pub last_layers: Option<usize>,
}

/// A parameter of the model for which an adapter has no factors.
pub struct Candidate<'a> {
    /// Its path, as the adapter would name it.
    pub path: &'a str,
    /// Whether the adapter has factors for the same parameter of another layer.
    pub is_adapted_elsewhere: bool,
    /// How many layers follow its own, if it is in the model's main stack and that is known.
    pub later_layers: Option<usize>,
}

impl Selection {
    /// Fails if the config does not allow this module to have factors. The tool would ignore such
    /// factors without a word.
    pub fn check(&self, module: &str) -> Result<()> {
        let refuse = |why: &str| {
            Err(error!(InvalidAdapter, "{module} has factors, but {CONFIG} {why}; use the config that was saved with these weights").about(module))
        };
        if let Some(keys) = &self.keys
            && !keys.contains(module)
            && !keys.contains(within_layer(module))
        {
            return refuse("does not list it in lora_parameters.keys");
        }
        if self.is_excluded(module)? {
            return refuse("names it in exclude_modules");
        }
        let Some(targets) = &self.targets else { return Ok(()) };
        if self.adapts_tied_pair && (roles::is_head(module) || roles::is_token_embedding(module)) {
            return Ok(());
        }
        if !targets.matches(module)? {
            return refuse("does not cover it in target_modules");
        }
        if matches!(targets, Modules::List(entries) if !entries.contains(module))
            && !self.has_layer_of(module)?
        {
            return refuse("leaves its layer out of layers_to_transform");
        }
        Ok(())
    }

    /// Whether the config certainly asks for this parameter to have factors.
    pub fn selects(&self, candidate: &Candidate) -> Result<bool> {
        let Candidate { path, is_adapted_elsewhere, later_layers } = *candidate;
        let module = names::parent(path);
        if self.emptied.contains(module) {
            return Ok(false);
        }
        let is_among_last =
            later_layers.zip(self.last_layers).is_some_and(|(later, last)| later < last);
        if let Some(keys) = &self.keys {
            return Ok(
                keys.contains(module) || (is_among_last && keys.contains(within_layer(module)))
            );
        }
        // The base's files do not show which modules are linear. A module is taken for one if the
        // adapter has factors for the same module in another layer.
        let is_named = (is_adapted_elsewhere && (self.is_all_linear || is_among_last))
            || endings(path).any(|ending| self.parameters.contains(ending))
            || self.targets.as_ref().map_or(Ok(false), |targets| targets.matches(module))?;
        Ok(is_named && !self.is_excluded(module)? && self.has_layer_of(module)?)
    }

    fn is_excluded(&self, module: &str) -> Result<bool> {
        self.excluded.as_ref().map_or(Ok(false), |excluded| excluded.matches(module))
    }

    /// Whether `layers_to_transform` is absent, or lists the module's layer.
    fn has_layer_of(&self, module: &str) -> Result<bool> {
        let Some((layers, patterns)) = &self.layers else { return Ok(true) };
        let number = patterns.iter().find_map(|pattern| pattern.number(module).transpose());
        Ok(number.transpose()?.is_some_and(|number| layers.contains(&number)))
    }
}

/// The part of a module's path after its layer's number, or all of it if it is in no layer.
fn within_layer(module: &str) -> &str {
    names::split_at_layer(module).map_or(module, |(.., inner)| inner)
}
