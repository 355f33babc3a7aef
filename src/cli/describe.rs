//! Adapters and plans, in words and in JSON.

use std::collections::BTreeMap;
use std::path::Path;

use lorafuse::{
    Adapter, AdapterInfo, Dialect, Layout, Report, ScaleSource, TargetInfo, TensorReport,
};
use serde_json::{Value, json};

use super::inputs::{Named, Planned};
use super::outcome::{Outcome, json_name};
use super::source::Source;
use super::terminal::{listed, rounded};

pub fn path_json(path: &Path) -> Value {
    path.to_string_lossy().into()
}

/// Such as "PEFT LoRA".
pub fn kind(info: &AdapterInfo) -> String {
    let methods: Vec<_> = info.methods().iter().map(ToString::to_string).collect();
    let dialect = info.dialect().map_or("blended".into(), |dialect| dialect.to_string());
    format!("{dialect} {}", methods.join(" + "))
}

/// The adapter's own scales where it has factors, each once, from the lowest.
fn own_scales(info: &AdapterInfo) -> Vec<f64> {
    let factored = info.targets().iter().filter(|target| target.rank().is_some());
    let mut scales: Vec<_> = factored.map(TargetInfo::own_scale).collect();
    scales.sort_by(f64::total_cmp);
    scales.dedup();
    scales
}

/// Such as "2 (from the config)", if the adapter has factors.
pub fn own_scale(info: &AdapterInfo) -> Option<String> {
    let scales = own_scales(info);
    let origin = match info.scale_source() {
        Some(ScaleSource::Default) => " (no alpha is given)".into(),
        Some(source) => format!(" (from {source})"),
        None => String::new(),
    };
    (!scales.is_empty()).then(|| listed(scales.into_iter().map(rounded)) + &origin)
}

/// The word that `--to` takes.
pub fn dialect_json(dialect: Dialect) -> String {
    if dialect == Dialect::MlxLm { "mlx".into() } else { json_name(dialect) }
}

pub fn adapter_json(source: &Source, info: &AdapterInfo, scale: f64) -> Value {
    let methods = info.methods().iter().map(|method| json_name(method).replace('_', ""));
    json!({
        "source": source.to_string(),
        "dialect": info.dialect().map(dialect_json),
        "methods": Value::from_iter(methods),
        "ranks": info.ranks(),
        "own_scales": own_scales(info),
        "scale_source": info.scale_source().map(json_name),
        "scale": scale,
        "base_model": info.base_model(),
        "base_revision": info.base_revision(),
    })
}

/// Such as "q_proj, v_proj (30 each)".
pub fn targets<'a>(modules: impl Iterator<Item = &'a str>) -> String {
    let mut counts = BTreeMap::new();
    for module in modules {
        *counts.entry(module.rsplit('.').next().unwrap_or(module)).or_insert(0) += 1;
    }
    let first = counts.values().next().filter(|_| counts.len() > 1);
    match first.filter(|first| counts.values().all(|count| count == *first)) {
        Some(count) => format!("{} ({count} each)", listed(counts.keys())),
        None => listed(counts.iter().map(|(name, count)| format!("{name} ({count})"))),
    }
}

pub fn layout(outcome: &mut Outcome, layout: Layout, evidence: Option<&str>) {
    let shown = evidence.map(|key| format!(", as the shape of {key} shows"));
    outcome.fact("layout", format_args!("{layout}{}", shown.unwrap_or_default()));
}

fn tensor_json(tensor: &TensorReport) -> Value {
    json!({
        "name": tensor.name(),
        "action": json_name(tensor.action()),
        "shape": tensor.shape(),
        "dtype": tensor.dtype().to_string(),
        "bits": tensor.bits(),
        "retained": tensor.retained(),
        "rounding_error": tensor.rounding_error(),
    })
}

pub fn adapters(outcome: &mut Outcome, adapters: &[(Named<Adapter>, f64)]) {
    let mut objects = Vec::new();
    for (Named { source, item }, scale) in adapters {
        let info = item.info();
        let mut parts = vec![kind(info)];
        let ranks = Some(info.ranks()).filter(|ranks| !ranks.is_empty());
        parts.extend(ranks.map(|ranks| format!("rank {}", listed(ranks))));
        parts.extend(own_scale(info).map(|own| format!("scale {own}")));
        parts.extend((*scale != 1.0).then(|| format!("times {}", rounded(*scale))));
        outcome.fact("adapter", format_args!("{source}: {}", parts.join(", ")));
        objects.push(adapter_json(source, info, *scale));
    }
    outcome.set("adapters", objects);
}

/// The base, the adapters and the stage.
pub fn inputs(outcome: &mut Outcome, planned: &Planned) {
    outcome.fact("model", &planned.base.source);
    outcome.set("model", planned.base.source.to_string());
    adapters(outcome, &planned.adapters);

    let layers = planned.stage.as_ref().and_then(|stage| stage.layer_range());
    let stage = layers.and_then(|layers| {
        let count = planned.base.item.catalog().layer_count().ok()?;
        let caveat = if layers.len() < count { "; only a part of the model" } else { "" };
        outcome.fact("stage", format_args!("layers {layers:?} of {count}{caveat}"));
        Some(json!({"first": layers.start, "end": layers.end, "model_layers": count}))
    });
    outcome.set("stage", stage);
    outcome.warnings.extend_from_slice(&planned.warnings);
}

/// What a fusion changes, before or after it has run.
pub fn changes(outcome: &mut Outcome, report: &Report) {
    if report.is_untied() {
        outcome.fact("untied", "the embedding and the head differ, so both are stored");
    }
    if !report.config_changes().is_empty() {
        outcome.fact("config", listed(report.config_changes()));
    }
    outcome.set("layout", json_name(report.layout()));
    outcome.set("layout_evidence", report.layout_evidence());
    outcome.set("untied", report.is_untied());
    outcome.set("config_changes", report.config_changes());
    outcome.set("bytes", report.bytes());
    outcome.set("tensors", Value::from_iter(report.tensors().iter().map(tensor_json)));
    outcome.warnings.extend_from_slice(report.warnings());
}
