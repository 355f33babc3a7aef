//! `lorafuse inspect`.

use std::collections::BTreeMap;
use std::path::Path;

use indicatif::{DecimalBytes, HumanCount};
use lorafuse::{Adapter, Checkpoint, Result, TargetInfo};
use serde_json::{Value, json};

use super::args::InspectArgs;
use super::inputs::{Need, Opening, read_options};
use super::outcome::{Failure, Outcome, json_name};
use super::source::Source;
use super::terminal::{counted, listed};
use super::{chart, describe};

pub fn run(args: &InspectArgs) -> Result<Outcome, Failure> {
    let (source, mut opening) = (Source::of(&args.path)?, Opening::default());
    let path = opening.locate(&source, Need::Either)?;
    let mut outcome = Outcome::default();
    outcome.warnings = opening.hub.warnings;
    if is_adapter(&path) {
        let opened = Adapter::open_with(&path, &read_options(&args.ignore_config_field))?;
        adapter(&mut outcome, &source, &opened)?;
    } else {
        model(&mut outcome, &source, &Checkpoint::open(&path)?);
    }
    Ok(outcome)
}

/// Decided by names, so that a damaged adapter gets an adapter's error and not a model's.
fn is_adapter(path: &Path) -> bool {
    let name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let Ok(entries) = path.read_dir() else {
        let name = name(path);
        return name.contains("adapter")
            || (name.ends_with(".safetensors") && !name.starts_with("model"));
    };
    let mut names = entries.flatten().map(|entry| name(&entry.path()));
    path.join("adapter_config.json").exists()
        || (!path.join("config.json").exists()
            && names.any(|name| name.contains("adapter") || name.starts_with("checkpoint-")))
}

fn adapter(outcome: &mut Outcome, source: &Source, adapter: &Adapter) -> Result<()> {
    let info = adapter.info();
    outcome.line(format_args!("{source}: {} adapter", describe::kind(info)));
    if !info.ranks().is_empty() {
        outcome.fact("rank", listed(info.ranks()));
    }
    if let Some(scale) = describe::own_scale(info) {
        outcome.fact("scale", scale);
    }
    let revision = info.base_revision().map(|revision| format!("@{revision}")).unwrap_or_default();
    let base = info.base_model().map(|base| format!("{base}{revision}"));
    outcome.fact("base", base.as_deref().unwrap_or("not declared"));
    outcome.fact("targets", describe::targets(info.targets().iter().map(TargetInfo::module)));

    let targets = info.targets().iter().map(|target| {
        json!({
            "module": target.module(),
            "parameter": target.parameter(),
            "rank": target.rank(),
            "own_scale": target.own_scale(),
        })
    });
    outcome.set("type", "adapter");
    outcome.set("adapter", describe::adapter_json(source, info, 1.0));
    outcome.set("targets", Value::from_iter(targets));
    outcome.warnings.extend_from_slice(info.warnings());
    chart::update_sizes(outcome, adapter)
}

fn model(outcome: &mut Outcome, source: &Source, checkpoint: &Checkpoint) {
    let catalog = checkpoint.catalog();
    let model_type = catalog.model_type();
    let named = model_type.map(|name| format!("{name} ")).unwrap_or_default();
    outcome.line(format_args!("{source}: {named}model"));
    outcome.set("type", "model");
    outcome.set("model", source.to_string());
    outcome.set("model_type", model_type);

    let shards = checkpoint.shards();
    let missing: Vec<_> =
        shards.iter().filter(|file| !checkpoint.path().join(file).exists()).cloned().collect();
    outcome.fact("shards", shards.len());
    if !missing.is_empty() {
        outcome.fact("missing", listed(&missing));
    }
    outcome.set("shards", shards);
    outcome.set("missing_shards", missing);

    let (mut dtypes, mut bytes) = (BTreeMap::new(), 0);
    for (dtype, shape) in
        catalog.names().filter_map(|key| catalog.dtype(key).zip(catalog.shape(key)))
    {
        *dtypes.entry(dtype.to_string()).or_insert(0) += 1;
        bytes += shape.iter().product::<usize>() as u64 * dtype.bits() as u64 / 8;
    }
    let count = catalog.names().count();
    outcome.fact("tensors", format_args!("{}, {}", HumanCount(count as u64), DecimalBytes(bytes)));
    outcome
        .fact("dtypes", listed(dtypes.iter().map(|(dtype, count)| format!("{dtype} ({count})"))));
    outcome.set("tensor_count", count);
    outcome.set("bytes", bytes);
    outcome.set("dtypes", json!(dtypes));

    quantization(outcome, checkpoint);
    let layers = catalog.layer_count().ok();
    outcome.fact("layers", layers.map_or("no single stack".into(), |count| count.to_string()));
    describe::layout(outcome, catalog.layout(), catalog.layout_evidence());
    outcome.fact("tied", if catalog.is_tied() { "yes, the head is the embedding" } else { "no" });
    outcome.set("layers", layers);
    outcome.set("layout", json_name(catalog.layout()));
    outcome.set("layout_evidence", catalog.layout_evidence());
    outcome.set("tied", catalog.is_tied());
    outcome.warnings.extend_from_slice(checkpoint.warnings());
}

fn quantization(outcome: &mut Outcome, checkpoint: &Checkpoint) {
    let weights = match checkpoint.catalog().quantized_weights() {
        Ok(weights) => weights,
        Err(error) => {
            outcome.fact("quantised", "in a way that cannot be fused into");
            outcome.set("quantization", Value::Null);
            return outcome.warnings.push(error.to_string());
        }
    };
    let mut counts = BTreeMap::new();
    for format in weights.values() {
        *counts.entry((format.mode(), format.bits(), format.group_size())).or_insert(0) += 1;
    }
    let words = counts.iter().map(|((mode, bits, group), count)| {
        format!("{bits}-bit {mode} in groups of {group} ({})", counted(*count, "weight"))
    });
    outcome.fact("quantised", if counts.is_empty() { "no".into() } else { listed(words) });
    let formats = counts.iter().map(|((mode, bits, group), count)| {
        json!({"mode": mode, "bits": bits, "group_size": group, "weights": count})
    });
    outcome.set("quantization", Value::from_iter(formats));
}
