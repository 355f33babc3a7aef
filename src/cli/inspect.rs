//! `lorafuse inspect`.

use indicatif::{DecimalBytes, HumanCount};
use lorafuse::{AdapterInfo, Checkpoint, Dialect, ModelInfo, Opened, Source, Summary, TargetInfo};

use super::args::InspectArgs;
use super::frontend::Frontend;
use super::outcome::{Failure, Outcome, Text};
use super::terminal::{counted, listed, rounded};
use super::{chart, describe, inputs};

pub fn run(args: &InspectArgs, frontend: &dyn Frontend) -> Outcome {
    let (source, mut inputs) =
        (Source::parse(&args.path)?, inputs::new(frontend, &args.ignore_config_field));
    let mut text = Text::default();
    match inputs.open(&source)? {
        Opened::Adapter(opened) => {
            let norms = opened.update_norms()?;
            adapter(&mut text, &source, opened.info());
            chart::update_sizes(&mut text, &norms);
            let summary = Summary::of_adapter(&source, &opened, &norms);
            Ok(frontend.success(&text, summary.with_warnings(inputs.warnings())))
        }
        Opened::Model(checkpoint) => {
            let info = ModelInfo::of(&checkpoint);
            model(&mut text, &source, &checkpoint, &info);
            let summary = Summary::of_model(&source, &info);
            Ok(frontend.success(&text, summary.with_warnings(inputs.warnings())))
        }
        _ => Err(Failure::usage(format_args!("{source} cannot be inspected"))),
    }
}

fn adapter(text: &mut Text, source: &Source, info: &AdapterInfo) {
    text.line(format_args!("{source}: {} adapter", describe::kind(info)));
    if !info.ranks().is_empty() {
        text.fact("rank", listed(info.ranks()));
    }
    if let Some(scale) = describe::own_scale(info) {
        text.fact("scale", scale);
    }
    let revision = info.base_revision().map(|revision| format!("@{revision}")).unwrap_or_default();
    let base = info.base_model().map(|base| format!("{base}{revision}"));
    text.fact("base", base.as_deref().unwrap_or("not declared"));
    image_model(text, info.family(), info.components());
    if !info.trigger_words().is_empty() {
        text.fact("triggers", info.trigger_words().join(", "));
    }
    let is_underscored = info.dialect() == Some(Dialect::Kohya);
    let modules = info.targets().iter().map(TargetInfo::module);
    text.fact(
        "targets",
        describe::targets(modules.map(|it| if is_underscored { within_block(it) } else { it })),
    );
}

/// The end of a path that has underscores for dots: `to_out_0`, for `blocks_3_attn1_to_out_0`.
fn within_block(module: &str) -> &str {
    let name = |(at, _): (usize, &str)| {
        let (before, after) = (&module[..at], &module[at + 1..]);
        (before.ends_with(|c: char| c.is_ascii_digit()) && after.starts_with(char::is_alphabetic))
            .then_some(after)
    };
    module.rmatch_indices('_').find_map(name).unwrap_or(module)
}

fn image_model(text: &mut Text, family: Option<&str>, components: &[String]) {
    if !components.is_empty() {
        text.fact("family", family.unwrap_or("not known"));
        text.fact("components", listed(components));
    }
}

fn model(text: &mut Text, source: &Source, checkpoint: &Checkpoint, info: &ModelInfo) {
    let catalog = checkpoint.catalog();
    let named = catalog.model_type().map(|name| format!("{name} ")).unwrap_or_default();
    text.line(format_args!("{source}: {named}model"));
    image_model(text, info.family(), info.components());
    text.fact("shards", checkpoint.shards().len());
    if !info.missing_shards().is_empty() {
        text.fact("missing", listed(info.missing_shards()));
    }
    let count = HumanCount(catalog.names().count() as u64);
    text.fact("tensors", format_args!("{count}, {}", DecimalBytes(info.bytes())));
    let dtypes = info.dtypes().iter().map(|(dtype, count)| format!("{dtype} ({count})"));
    text.fact("dtypes", listed(dtypes));
    text.fact("quantized", quantization(info));
    if info.components().is_empty() {
        let layers = catalog.layer_count().ok();
        text.fact("layers", layers.map_or("no single stack".into(), |count| count.to_string()));
        describe::layout(text, catalog.layout(), catalog.layout_evidence());
        text.fact("tied", if catalog.is_tied() { "yes, the head is the embedding" } else { "no" });
    }
    if let Some(base) = info.fused_base() {
        text.fact("fused from", base);
    }
    for adapter in info.fused_adapters() {
        let (name, scale) = (adapter.name().unwrap_or("an adapter"), rounded(adapter.scale()));
        let fingerprint = adapter.fingerprint();
        text.fact(
            "fused in",
            format_args!("{name} at the scale {scale} (fingerprint {fingerprint})"),
        );
    }
}

fn quantization(info: &ModelInfo) -> String {
    match info.quantization() {
        None => "in a way that cannot be fused into".into(),
        Some([]) => "no".into(),
        Some(formats) => listed(formats.iter().map(|(format, count)| {
            let (mode, bits, group) = (format.mode(), format.bits(), format.group_size());
            format!("{bits}-bit {mode} in groups of {group} ({})", counted(*count, "weight"))
        })),
    }
}
