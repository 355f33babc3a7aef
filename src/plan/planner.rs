//! The order of planning: layout, names, tying, guards, config, and the stage filter last.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use super::Plan;
use super::config::editor::Editor;
use super::config::{Effects, class, trained};
use super::coverage;
use super::gguf::{self, Original};
use super::growth;
use super::options::Options;
use super::place::layout::{Conv1dPolicy, LayoutGuard};
use super::place::resolve::Index;
use super::place::{Placements, Placing, rename};
use super::provenance;
use super::quantize;
use super::report::{Action, Report, TensorReport};
use super::side::Side;
use super::sizes::Sizes;
use super::stack::Stack;
use super::stage::Filter;
use super::step::guard::{self, Guard};
use super::step::{Edit, Source, Step};
use super::tying::Ties;
use super::tying::settle::Outcome;
use crate::adapter::info::AdapterInfo;
use crate::adapter::{Member, trained_weights};
use crate::catalog::config::Config;
use crate::catalog::{Catalog, Entry};
use crate::codec::{self, Storage, has_weight, is_quantized, traces, weight_of};
use crate::common::dtype::DType;
use crate::common::error::{Problems, Result, printable};
use crate::common::names;
use crate::family::experts;

/// Plans the fusion of these saved adapters. `adapters` describes them as the caller gave them.
pub fn plan(
    options: &Options,
    members: Vec<Member>,
    adapters: Vec<AdapterInfo>,
    catalog: &Catalog,
) -> Result<Plan> {
    options.check()?;
    rename::check(&options.renames, &members)?;
    let request = options.request;
    let mut dense = Cow::Borrowed(catalog);
    if !members.is_empty() || request.dequantize || request.dtype.is_some() {
        dense = codec::checked_dense_view(catalog)?;
    }
    request.check(catalog)?;
    if request.max_growth.is_some() && options.stage.is_some() {
        growth::check_sees_whole_model(catalog)?;
    }
    let mut filter = options.stage.as_ref().map(|stage| stage.filter(catalog)).transpose()?;

    // Adapters name a GGUF model's tensors as they were before it was converted.
    let is_needed = !members.is_empty() || request.dtype.is_some();
    let original = is_needed.then(|| Original::of(catalog)).transpose()?.flatten();
    let named = original.as_ref().map_or(&*dense, |original| &original.catalog);
    gguf::adapters::check(&members, catalog, named)?;

    let mut problems = Problems::default();
    let (index, stack) = (Index::new(named), Stack::of(named).ok());
    let ties = Ties::indexed(&index);
    let index = index.with_aliases(ties.aliases(named));
    let unseen = unseen_layers(catalog, filter.as_ref());
    let is_elsewhere = |key: &str| {
        if !catalog.is_whole {
            return filter.as_ref().is_some_and(|filter| filter.is_elsewhere(key));
        }
        // Experts are found by their shapes, which an absent shard does not give.
        experts::is_in_experts(key) && layer_of(key).is_some_and(|layer| unseen.contains(&layer))
    };
    let layout_guard = LayoutGuard::of(&dense);
    let (layout, layout_evidence) =
        (layout_guard.layout(), layout_guard.evidence().map(String::from));
    let mut placing = Placing {
        index: &index,
        stored: if original.is_some() { named } else { catalog },
        renames: &options.renames,
        layout_guard: if original.is_some() { LayoutGuard::of(named) } else { layout_guard },
        // The converter has already turned any Conv1D weight into a linear layer's.
        policy: if original.is_some() { Conv1dPolicy::Transpose } else { options.conv1d },
        stack: stack.as_ref(),
        is_elsewhere: &is_elsewhere,
        has_towers_apart: original.is_some(),
        warnings: BTreeSet::new(),
    };
    let mut placements = placing.place(&members, &mut problems);
    let mut placing_warnings = placing.warnings;
    placing_warnings.extend(coverage::warnings(named, stack.as_ref(), &members, &placements));

    gguf::adapters::restore_order(&members, named, &mut placements, &mut problems);

    let mut tying =
        problems.keep(ties.settle(named, &members, &mut placements)).unwrap_or_default();
    let is_tied = |key: &str| tying.copies.contains_key(key);
    let trained = problems.keep(trained::read(&members)).unwrap_or_default();
    let class = class::choose(named, &members, &trained, &placements, is_tied);
    let (new_class, embeddings) = (class.class.as_deref(), ties.embeddings.as_ref());
    let sizes = Sizes::of(named, new_class, embeddings, &placements, &tying.copies);
    let mut sizes = problems.keep(sizes).unwrap_or_default();
    if let Some(original) = &original {
        placements = original.convert(placements, &members, sizes.vocabulary, &mut problems);
        tying = problems.keep(original.convert_tying(tying)).unwrap_or_default();
        sizes.resizable = gguf::resizable();
    }
    if let Some(filter) = filter.as_mut().filter(|_| tying.is_untied && catalog.is_whole) {
        filter.tied_embedding = None;
    }
    let owns = |key: &str| filter.as_ref().is_none_or(|filter| filter.owns(key));

    if let Some(allowed) = &options.allowed {
        allowed.check(placements.keys().map(|key| &**key), &mut problems);
    }

    let mut guard = Guard {
        catalog,
        members: &members,
        request,
        usual_dtype: usual_dtype(&dense),
        resizable: &sizes.resizable,
        warnings: Vec::new(),
    };
    let mut steps = make_steps(&mut guard, &dense, &placements, &tying, &owns, &mut problems);
    let growth_warning = request.max_growth.and_then(|it| growth::widen(&mut steps, it, catalog));
    let quantized = quantize::apply(request, catalog, &mut steps, &mut tying, &owns);
    let quantized = problems.keep(quantized).unwrap_or_default();
    let mut side = Side::default();
    let (config, config_warnings) = if let Some(metadata) = catalog.config.metadata() {
        let edited = gguf::metadata::edit(metadata, named, &members, options, &steps, &sizes);
        let gguf::editor::Editor { metadata, changes, warnings } =
            problems.keep(edited).unwrap_or_default();
        (Some((Config::of_metadata(metadata), changes)), warnings)
    } else {
        let files = Side::of_model(&members, options.tokenizer.as_deref(), catalog);
        side = problems.keep(files).unwrap_or_default();
        let stale = traces::FILES.iter().filter(|_| request.dequantize).map(PathBuf::from);
        side.stale.extend(stale);
        let effects = Effects { trained: &trained, class: &class, sizes: &sizes };
        let mut editor = problems.keep(effects.apply(catalog, &mut side)).unwrap_or_default();
        quantized.record(&mut editor.fields, &mut editor.changes);
        let warnings = std::mem::take(&mut editor.warnings);
        (problems.keep(make_config(options, catalog, &steps, &tying, &sizes, editor)), warnings)
    };
    problems.finish().map_err(|error| trained_weights::name_files(&members, error))?;
    let (config, config_changes) = config.unwrap_or_default();
    steps.retain(|step| owns(&step.name));

    let mut warnings: Vec<_> =
        adapters.iter().flat_map(|adapter| adapter.warnings.marked().to_vec()).collect();
    let own_warnings = placing_warnings.iter().chain(&tying.warnings).chain(&guard.warnings);
    warnings.extend(own_warnings.map(|warning| printable(warning)));
    warnings.extend(provenance::warnings(&members, catalog, options)?);
    warnings
        .extend(side.files.warnings.iter().cloned().chain(config_warnings).chain(growth_warning));
    warnings.extend(quantized.warning);
    if let Config::Unusable(error) = &catalog.config {
        warnings
            .push(format!("{}. The config was not needed, and is left as it is", error.marked()));
    }
    let report = Report {
        adapters,
        layout,
        layout_evidence,
        tensors: steps.iter().filter_map(|step| describe(step, catalog)).collect(),
        is_untied: tying.is_untied,
        config_changes,
        bytes: steps.iter().map(Step::output_bytes).sum(),
        warnings: warnings.into(),
        left_out: side.files.left_out.iter().cloned().collect(),
        from_adapter: side.files.from_adapter.keys().cloned().collect(),
    };
    tracing::debug!(steps = steps.len(), changed = report.tensors.len(), %layout, "planned");
    let equal = tying.equal.into_iter().filter(|pair| pair.iter().any(|key| owns(key))).collect();
    let dropped =
        catalog.names().filter(|key| request.dequantize && traces::is_trace(catalog, key));
    Ok(Plan {
        options: options.clone(),
        members,
        base: catalog.clone(),
        steps,
        config,
        side: Arc::new(side),
        report,
        equal,
        left_out: dropped.map(String::from).chain(quantized.left_out).collect(),
    })
}

/// The side files that a plan gives with this base. It may have been made for another copy of the
/// base, or for a map in memory.
pub fn side_for(planned: &Plan, catalog: &Catalog) -> Result<Arc<Side>> {
    let side = if planned.base.folder == catalog.folder {
        planned.side.clone()
    } else {
        let base = Catalog { folder: catalog.folder.clone(), ..planned.base.clone() };
        plan(&planned.options, planned.members.clone(), Vec::new(), &base)?.side
    };
    side.check().map(|()| side)
}

fn layer_of(key: &str) -> Option<(&str, usize)> {
    names::split_at_layer(key).map(|(stack, layer, _)| (stack, layer))
}

/// The layers with an absent tensor in which an unplaced update cannot go unnoticed, because the
/// result has nothing of the layer, or fails for lack of that tensor.
fn unseen_layers<'a>(catalog: &'a Catalog, filter: Option<&Filter>) -> BTreeSet<(&'a str, usize)> {
    let owns = |key| filter.is_none_or(|filter| filter.owns(key));
    let absent = catalog.entries.iter().filter(|(_, entry)| matches!(entry, Entry::Absent(_)));
    let absent: Vec<_> = absent.map(|(key, _)| &**key).collect();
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
    dense: &Catalog,
    placements: &Placements,
    tying: &Outcome,
    owns: &dyn Fn(&str) -> bool,
    problems: &mut Problems,
) -> Vec<Step> {
    let (catalog, request) = (guard.catalog, guard.request);
    let keys: BTreeSet<_> = dense
        .names()
        .chain(placements.keys().map(|key| &**key))
        .chain(tying.copies.keys().map(String::as_str))
        .collect();
    let mut steps = Vec::with_capacity(keys.len());
    for key in keys {
        if request.dequantize && traces::is_trace(catalog, key) {
            continue;
        }
        let weight = weight_of(dense, key);
        let origin = tying.copies.get(key).map_or(key, String::as_str);
        // A quantized weight that has one key keeps its format in its step, even if it is copied.
        let is_whole_weight = || weight == key && codec::companions(dense, key).is_empty();
        let is_computed = placements.contains_key(&*weight)
            || origin != key
            || (is_quantized(catalog, &weight) && (request.dequantize || is_whole_weight()));
        let is_absent = catalog.is_absent(origin)
            || codec::companions(catalog, origin).iter().any(|name| catalog.is_absent(name));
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
                let from = Storage::dense(dtype);
                Ok(guard::carry(
                    catalog.shared(key),
                    dtype,
                    shape,
                    if is_pinned {
                        from
                    } else {
                        request.for_tensor(catalog, key).storage(from, false)?
                    },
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
    options: &Options,
    catalog: &Catalog,
    steps: &[Step],
    tying: &Outcome,
    sizes: &Sizes,
    editor: Editor,
) -> Result<(Config, Vec<String>)> {
    let request = options.request;
    let is_needed = tying.is_untied
        || sizes.are_changed()
        || request.dequantize
        || request.bits.is_some()
        || request.max_growth.is_some()
        || request.dtype.is_some();
    let Editor { mut fields, mut changes, .. } = editor;
    match catalog.config.fields() {
        Ok(Some(_)) => {}
        Err(error) if is_needed => return Err(error),
        Ok(None) | Err(_) => return Ok((catalog.config.clone(), changes)),
    }
    tying.record(&mut fields, &mut changes);
    request.record(steps, &mut fields, &mut changes);
    changes.extend(codec::skipped::add(catalog, &new_layers(steps, catalog), &mut fields));
    let is_as_in_base = catalog.config.fields()? == Some(&fields);
    Ok((if is_as_in_base { catalog.config.clone() } else { Config::of(fields) }, changes))
}

/// The modules of the dense matrices that the base does not have.
pub fn new_layers<'a>(steps: &'a [Step], base: &Catalog) -> Vec<&'a str> {
    let is_new = |step: &&Step| {
        step.shape.len() == 2 && !step.to.is_quantized() && !has_weight(base, &step.name)
    };
    steps.iter().filter(is_new).filter_map(|step| step.name.strip_suffix(".weight")).collect()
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
    let is_replacement = |edit: &Edit| edit.update.replaces_weight();
    let action = match step.source {
        _ if !has_weight(catalog, &step.name) => Action::Added,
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
        bits: step.to.quantization().map(|format| format.bits()),
        retained: None,
        rounding_error: None,
    })
}
