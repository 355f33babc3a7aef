//! The order of planning: layout, names, tying, guards, config, and the stage filter last.

use std::collections::{BTreeMap, BTreeSet};

use super::guard::{self, Guard};
use super::layout::Verdict;
use super::place::{Placements, Placing};
use super::quantization::{self, is_packed, weight_of};
use super::resolve::Resolver;
use super::sizes::Sizes;
use super::stack::Stack;
use super::stage::Filter;
use super::step::{Edit, Source, Step};
use super::tying::{self, Ends, Outcome};
use super::{Action, Fusion, Plan, Report, TensorReport};
use crate::adapter::Member;
use crate::adapter::update::Update;
use crate::checkpoint::config::{Config, for_each_level};
use crate::error::{Problems, Result, printable};
use crate::storage::Storage;
use crate::{Catalog, DType, names};

pub fn plan(fusion: &Fusion, catalog: &Catalog) -> Result<Plan> {
    let scaled = |(adapter, scale): &(crate::Adapter, f64)| -> Vec<_> {
        adapter
            .members
            .iter()
            .map(|member| Member { weight: member.weight * scale, ..member.clone() })
            .collect()
    };
    let members: Vec<_> = fusion.adapters.iter().flat_map(scaled).collect();
    let request = fusion.request;
    if !members.is_empty() || request.dequantize || request.dtype.is_some() {
        quantization::check_is_native(catalog)?;
    }
    request.check(catalog)?;
    let mut filter = fusion.stage.as_ref().map(|stage| stage.filter(catalog)).transpose()?;

    let mut problems = Problems::default();
    let (ends, stack) = (Ends::of(catalog), Stack::of(catalog).ok());
    let resolver = Resolver::new(catalog, ends.iter().flat_map(Ends::aliases));
    let unseen = unseen_layers(catalog, filter.as_ref());
    let is_elsewhere = |path: &str| {
        let key = resolver.respell(path).ok().flatten().unwrap_or_else(|| path.into());
        if !catalog.is_whole {
            return filter.as_ref().is_some_and(|filter| filter.is_elsewhere(&key));
        }
        // Experts are found by their shapes, which an absent shard does not give.
        let is_expert = key.contains("experts") || key.contains("switch_mlp");
        is_expert && layer_of(&key).is_some_and(|layer| unseen.contains(&layer))
    };
    let verdict = Verdict::of(catalog);
    let (layout, layout_evidence) = (verdict.layout(), verdict.evidence().map(String::from));
    let mut placing = Placing {
        catalog,
        resolver: &resolver,
        verdict,
        policy: fusion.conv1d,
        stack: stack.as_ref(),
        is_elsewhere: &is_elsewhere,
        warnings: BTreeSet::new(),
    };
    let mut placements = placing.place(&members, &mut problems);
    let placing_warnings = placing.warnings;

    let tying = match &ends {
        Some(ends) => ends.settle(catalog, &members, &mut placements),
        None => {
            tying::check_unknown_ends(catalog, &members, &placements).map(|()| Outcome::default())
        }
    };
    let tying = problems.keep(tying).unwrap_or_default();
    // If tying failed, that is the only problem with a head that is not stored.
    for alias in
        ends.iter().flat_map(Ends::aliases).filter(|alias| !catalog.has(alias) && !tying.is_untied)
    {
        placements.remove(alias);
    }
    let sizes = problems
        .keep(Sizes::of(catalog, ends.as_ref(), &placements, &tying.copies))
        .unwrap_or_default();
    if let Some(filter) = filter.as_mut().filter(|_| tying.is_untied && catalog.is_whole) {
        filter.tied_embedding = None;
    }
    let owns = |key: &str| filter.as_ref().is_none_or(|filter| filter.owns(key));

    let mut guard = Guard {
        catalog,
        members: &members,
        request,
        usual_dtype: usual_dtype(catalog),
        warnings: Vec::new(),
    };
    let mut steps = make_steps(&mut guard, &placements, &tying, &owns, &mut problems);
    let config = problems.keep(make_config(fusion, catalog, &steps, &tying, &sizes));
    problems.finish()?;
    let (config, config_changes) = config.unwrap_or_default();
    steps.retain(|step| owns(&step.name));

    let adapters: Vec<_> =
        fusion.adapters.iter().map(|(adapter, scale)| adapter.info().with_scale(*scale)).collect();
    let mut warnings: Vec<_> =
        adapters.iter().flat_map(|adapter| adapter.warnings().to_vec()).collect();
    let own_warnings = placing_warnings.iter().chain(&tying.warnings).chain(&guard.warnings);
    warnings.extend(own_warnings.map(|warning| printable(warning)));
    if let Config::Unusable(error) = &catalog.config {
        warnings.push(format!("{error}. The config was not needed, and is left as it is"));
    }
    let report = Report {
        adapters,
        layout,
        layout_evidence,
        tensors: steps.iter().filter_map(|step| describe(step, catalog)).collect(),
        is_untied: tying.is_untied,
        config_changes,
        bytes: steps.iter().map(Step::output_bytes).sum(),
        warnings,
        left_out: Vec::new(),
        from_adapter: Vec::new(),
    };
    tracing::debug!(steps = steps.len(), changed = report.tensors.len(), %layout, "planned");
    let twins = tying.twins.filter(|ends| ends.iter().any(|end| owns(end)));
    Ok(Plan {
        fusion: fusion.clone(),
        members,
        base: catalog.clone(),
        steps,
        config,
        report,
        twins,
    })
}

fn layer_of(key: &str) -> Option<(&str, usize)> {
    names::split_at_layer(key).map(|(stack, layer, _)| (stack, layer))
}

/// The layers with an absent tensor in which an unplaced update cannot go unnoticed, because the
/// result has nothing of the layer, or fails for lack of that tensor.
fn unseen_layers<'a>(catalog: &'a Catalog, filter: Option<&Filter>) -> BTreeSet<(&'a str, usize)> {
    let owns = |key| filter.is_none_or(|filter| filter.owns(key));
    let absent: Vec<_> = catalog.names().filter(|key| catalog.is_absent(key)).collect();
    let mut layers: BTreeSet<_> = absent.iter().copied().filter_map(layer_of).collect();
    for layer in catalog.names().filter(|key| !absent.is_empty() && owns(*key)).filter_map(layer_of)
    {
        layers.remove(&layer);
    }
    layers.extend(absent.into_iter().filter(|key| owns(*key)).filter_map(layer_of));
    layers
}

/// A step for every weight of the result, sorted by name.
fn make_steps(
    guard: &mut Guard,
    placements: &Placements,
    tying: &Outcome,
    owns: &dyn Fn(&str) -> bool,
    problems: &mut Problems,
) -> Vec<Step> {
    let (catalog, request) = (guard.catalog, guard.request);
    let keys: BTreeSet<_> = catalog
        .names()
        .chain(placements.keys().chain(tying.copies.keys()).map(String::as_str))
        .collect();
    let mut steps = Vec::with_capacity(keys.len());
    for key in keys {
        let weight = weight_of(catalog, key);
        let origin = tying.copies.get(key).map_or(key, String::as_str);
        let is_computed = placements.contains_key(&weight)
            || origin != key
            || (request.dequantize && is_packed(catalog, &weight));
        let beside = |leaf| catalog.is_absent(&names::join(names::parent(origin), leaf));
        let is_absent = catalog.is_absent(origin)
            || (is_packed(catalog, origin) && (beside("scales") || beside("biases")));
        if (is_computed && weight != key) || (is_absent && !owns(key)) {
            continue;
        }
        let step = if is_computed {
            guard.step(key, origin, placements.get(key).map_or(&[], Vec::as_slice))
        } else {
            catalog.describe(key).and_then(|(dtype, shape)| {
                // A 16-bit model keeps vectors such as a router's bias in F32 because it needs to.
                let is_pinned =
                    dtype == DType::F32 && guard.usual_dtype != dtype && shape.len() < 2;
                let from = Storage::Dense(dtype);
                Ok(guard::carry(
                    key,
                    dtype,
                    shape,
                    if is_pinned { from } else { request.storage(from, false)? },
                ))
            })
        };
        // All the tensors of an absent shard have one and the same problem.
        steps.extend(
            problems.keep(step.map_err(|error| if is_absent { error } else { error.about(key) })),
        );
    }
    steps
}

fn make_config(
    fusion: &Fusion,
    catalog: &Catalog,
    steps: &[Step],
    tying: &Outcome,
    sizes: &Sizes,
) -> Result<(Config, Vec<String>)> {
    let request = fusion.request;
    let is_needed = tying.is_untied
        || sizes.are_changed()
        || request.dequantize
        || request.bits.is_some()
        || request.dtype.is_some();
    let Some(fields) = (if is_needed { catalog.config.fields()? } else { None }) else {
        return Ok((catalog.config.clone(), Vec::new()));
    };
    let (mut fields, mut changes) = (fields.clone(), Vec::new());
    if tying.is_untied {
        // Loaders differ in which level they read, and in what they assume if it is silent.
        for_each_level(&mut fields, "", &mut |level, fields| {
            if fields.insert(tying::FLAG.into(), false.into()) != Some(false.into()) {
                changes.push(format!("{} = false", names::join(level, tying::FLAG)));
            }
        });
    }
    sizes.record(&mut fields, &mut changes);
    request.record(steps, &mut fields, &mut changes);
    Ok((if changes.is_empty() { catalog.config.clone() } else { Config::of(fields) }, changes))
}

/// The float type of most of the base's tensors.
fn usual_dtype(catalog: &Catalog) -> DType {
    let mut counts = BTreeMap::new();
    for dtype in
        catalog.names().filter_map(|key| catalog.dtype(key)).filter(|dtype| dtype.is_real())
    {
        *counts.entry(dtype).or_insert(0) += 1;
    }
    counts.into_iter().max_by_key(|(_, count)| *count).map_or(DType::F32, |(dtype, _)| dtype)
}

fn describe(step: &Step, catalog: &Catalog) -> Option<TensorReport> {
    let is_replacement = |edit: &Edit| matches!(edit.update, Update::Replace(_));
    let action = match step.source {
        _ if !catalog.has(&step.name) => Action::Added,
        Source::Saved(_) => Action::Replaced,
        Source::Base(_) if step.edits.is_empty() => return None,
        Source::Base(_) if step.edits.iter().any(is_replacement) => Action::Replaced,
        Source::Base(_) => Action::Updated,
    };
    Some(TensorReport {
        name: step.name.clone(),
        action,
        shape: step.shape.clone(),
        dtype: step.to.real(),
        bits: step.to.quantization().map(|(_, bits, _)| bits),
        retained: None,
        rounding_error: None,
    })
}
