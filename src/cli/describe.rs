//! Adapters and plans, in words.

use std::collections::BTreeMap;

use lorafuse::{
    Adapter, AdapterInfo, Checkpoint, InputNames, Layout, Report, SaveReport, ScaleSource,
    TensorReport,
};

use super::inputs::{Named, Planned};
use super::outcome::Text;
use super::terminal::{listed, rounded};

/// Such as "PEFT LoRA".
pub fn kind(info: &AdapterInfo) -> String {
    let methods: Vec<_> = info.methods().iter().map(ToString::to_string).collect();
    let dialect = info.dialect().map_or("blended".into(), |dialect| dialect.to_string());
    format!("{dialect} {}", methods.join(" + "))
}

/// Such as "2 (from the config)", if the adapter has factors.
pub fn own_scale(info: &AdapterInfo) -> Option<String> {
    let scales = info.own_scales();
    let origin = match info.scale_source() {
        Some(ScaleSource::Default) => " (no alpha is given)".into(),
        Some(source) => format!(" (from {source})"),
        None => String::new(),
    };
    (!scales.is_empty()).then(|| listed(scales.into_iter().map(rounded)) + &origin)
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

/// How much of the updates an adapter of a lower rank keeps, and what each sort of module keeps.
pub fn approximations(text: &mut Text, report: &SaveReport) {
    let Some((kept, worst)) = report.kept().zip(report.least_kept()) else { return };
    text.fact(
        "kept",
        format_args!("{kept:.3} of the energy; least {:.3}, in {}", worst.kept(), worst.module()),
    );
    let mut sorts = BTreeMap::<_, Vec<_>>::new();
    for module in report.approximations() {
        let sort = module.module().rsplit('.').find(|part| part.parse::<usize>().is_err());
        sorts.entry(sort.unwrap_or_default()).or_default().push(module);
    }
    // kohya's names have no dots, so each of its modules would get a line.
    if sorts.len() > 24 {
        return;
    }
    let span = |[least, most]: [String; 2]| {
        if least == most { least } else { format!("{least} to {most}") }
    };
    for (name, mut all) in sorts {
        let last = all.len() - 1;
        all.sort_by(|one, other| one.kept().total_cmp(&other.kept()));
        let kept = span([0, last].map(|at| format!("{:.3}", all[at].kept())));
        all.sort_by_key(|module| module.rank());
        let ranks = span([0, last].map(|at| all[at].rank().to_string()));
        text.fact("", format_args!("{name} ({}): {kept} at rank {ranks}", all.len()));
    }
}

pub fn layout(text: &mut Text, layout: Layout, evidence: Option<&str>) {
    let shown = evidence.map(|key| format!(", as the shape of {key} shows"));
    text.fact("layout", format_args!("{layout}{}", shown.unwrap_or_default()));
}

pub fn adapters(text: &mut Text, adapters: &[(Named<Adapter>, f64)]) {
    for (Named { source, item }, scale) in adapters {
        let info = item.info();
        let mut parts = vec![kind(info)];
        let ranks = Some(info.ranks()).filter(|ranks| !ranks.is_empty());
        parts.extend(ranks.map(|ranks| format!("rank {}", listed(ranks))));
        parts.extend(own_scale(info).map(|own| format!("scale {own}")));
        parts.extend((*scale != 1.0).then(|| format!("times {}", rounded(*scale))));
        text.fact("adapter", format_args!("{source}: {}", parts.join(", ")));
    }
}

/// The base, the adapters and the stage.
pub fn inputs(text: &mut Text, planned: &Planned) {
    text.fact("model", &planned.base.source);
    adapters(text, &planned.adapters);

    let layers = planned.stage.as_ref().and_then(|stage| stage.layer_range());
    let count = layers.as_ref().and_then(|_| planned.base.item.catalog().layer_count().ok());
    if let Some((layers, count)) = layers.zip(count) {
        let caveat = if layers.len() < count { "; only a part of the model" } else { "" };
        text.fact("stage", format_args!("layers {layers:?} of {count}{caveat}"));
    }
}

/// How much of the update survived rounding.
pub fn retention(text: &mut Text, report: &Report) {
    let (median, worst) = (report.median_retained(), report.least_retained_tensor());
    let least = worst.and_then(TensorReport::retained);
    if let (Some(median), Some(least), Some(worst)) = (median, least, worst) {
        let name = worst.name();
        text.fact("retained", format_args!("median {median:.3}, least {least:.3} in {name}"));
    }
    if let Some(error) = report.median_rounding_error() {
        text.fact("rounding", format_args!("median error {} times the update", rounded(error)));
    }
}

/// What a fusion changes, before or after it has run.
pub fn changes(text: &mut Text, report: &Report) {
    let files =
        [("from adapter", report.files_from_adapter()), ("left out", report.files_left_out())];
    for (label, paths) in files.into_iter().filter(|(_, paths)| !paths.is_empty()) {
        text.fact(label, listed(paths.iter().map(|path| path.display())));
    }
    if report.is_untied() {
        text.fact("untied", "the embedding and the head differ, so both are stored");
    }
    if !report.config_changes().is_empty() {
        text.fact("config", listed(report.config_changes()));
    }
}

/// The inputs as a summary names them.
pub fn sources<'a>(
    base: Option<&'a Named<Checkpoint>>,
    adapters: &'a [(Named<Adapter>, f64)],
) -> InputNames<'a> {
    let sources =
        base.into_iter().fold(InputNames::new(), |all, it| all.model(&it.source, &it.item));
    adapters.iter().fold(sources, |all, (it, scale)| all.adapter(&it.source, &it.item, *scale))
}
