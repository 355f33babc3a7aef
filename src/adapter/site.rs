//! Which parameter a module's factors are for. PEFT's keys name only the module.

use std::collections::{BTreeMap, BTreeSet};

use super::keys::Group;
use super::settings::Settings;
use crate::error::{Problems, Result, ensure};
use crate::names;

/// The order in which expert modules declare their parameters, and so in which PEFT nests them.
const DECLARED: [&str; 6] =
    ["gate_up_proj", "gate_up_proj_bias", "gate_proj", "up_proj", "down_proj", "down_proj_bias"];

pub enum Site {
    /// The weight of a layer in `target_modules`.
    Layer,
    /// This parameter, from `target_parameters`.
    Parameter(String),
    /// The fused input projection of a `MultiheadAttention`.
    AttentionInput,
    /// The `out_proj` inside one. The config speaks of the attention and not of it.
    AttentionOutput,
}

/// Each group of factors with its module and its site.
pub fn assign(
    groups: BTreeMap<(String, usize), Group>,
    attentions: &BTreeSet<String>,
    settings: &Settings,
    problems: &mut Problems,
) -> Vec<(String, Group, Site)> {
    let mut modules = BTreeMap::<_, (Vec<_>, Vec<_>)>::new();
    for ((module, depth), group) in groups {
        let (depths, groups) = modules.entry(module).or_default();
        depths.push(depth);
        groups.push(group);
    }
    let mut assigned = Vec::new();
    for (module, (depths, groups)) in modules {
        let sites = sites(&module, &depths, attentions, settings);
        let sites = problems.keep(sites.map_err(|error| error.about(&module))).unwrap_or_default();
        assigned.extend(
            groups.into_iter().zip(sites).map(|(group, site)| (module.clone(), group, site)),
        );
    }
    assigned
}

/// The sites of a module's groups, which lie under these numbers of `base_layer`s.
fn sites(
    module: &str,
    depths: &[usize],
    attentions: &BTreeSet<String>,
    settings: &Settings,
) -> Result<Vec<Site>> {
    let parameters = parameters(module, settings)?;
    let is_order_known =
        parameters.len() < 2 || parameters.iter().all(|parameter| DECLARED.contains(parameter));
    ensure!(
        is_order_known && depths.iter().copied().eq(0..parameters.len().max(1)),
        InvalidAdapter,
        "cannot tell which parameters the {} sets of factors of {module} are for, with target_parameters giving {parameters:?}; merge it with PEFT",
        depths.len()
    );
    Ok(if !parameters.is_empty() {
        // The last parameter is wrapped last, so it has no `base_layer` in its keys.
        parameters.iter().rev().map(|&parameter| Site::Parameter(parameter.into())).collect()
    } else if attentions.contains(module) {
        vec![Site::AttentionInput]
    } else if names::leaf(module) == "out_proj" && attentions.contains(names::parent(module)) {
        vec![Site::AttentionOutput]
    } else {
        vec![Site::Layer]
    })
}

/// The module's parameters in `target_parameters`, in the order of their declaration.
fn parameters<'a>(module: &str, settings: &'a Settings) -> Result<Vec<&'a str>> {
    let is_own = |entry: &&String| {
        if entry.contains('.') {
            names::ends_with(module, names::parent(entry))
        } else {
            // A bare name matches any module, but only experts have the declared ones.
            DECLARED.contains(&entry.as_str()) == names::leaf(module).contains("experts")
        }
    };
    let own = settings.target_parameters.iter().filter(is_own);
    let mut parameters: Vec<_> = own.map(|entry| names::leaf(entry)).collect();
    if let Some(targets) = &settings.selection.targets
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
