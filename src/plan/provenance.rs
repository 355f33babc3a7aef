//! Warnings from what is known of where the base came from: an adapter was trained on another
//! model, or is in this one already.

use super::options::Options;
use crate::adapter::Member;
use crate::catalog::Catalog;
use crate::codec::traces;
use crate::common::error::Result;
use crate::record::name;

/// This reads samples of the adapters, but only if the base has a record.
pub fn warnings(members: &[Member], catalog: &Catalog, options: &Options) -> Result<Vec<String>> {
    let (mut warnings, rescaling) = (Vec::new(), traces::rescaling_method(catalog));
    for member in members {
        let found = [
            other_base(member, catalog),
            rescaling.and_then(|method| other_scale(member, catalog, method)),
            already_fused(member, catalog, options)?,
        ];
        let label = member.contents.label();
        warnings.extend(found.into_iter().flatten().map(|warning| format!("{label}: {warning}")));
    }
    Ok(warnings)
}

/// The name under which a record keeps the base. A folder's name counts only if it looks like a
/// repository's. A name such as `base` or `copy` would say nothing, and would make results differ
/// that are otherwise equal.
pub fn base_name(catalog: &Catalog) -> Option<String> {
    let names = catalog.provenance.name.clone().into_iter().chain(configured_name(catalog));
    names.into_iter().find(|it| name::is_like_repository(it))
}

/// The name in the config. A fusion copies its base's config, and so that name too.
fn configured_name(catalog: &Catalog) -> Option<String> {
    let text = catalog.config.fields().ok()??.get("_name_or_path")?.as_str()?;
    name::of_text(text).filter(|_| catalog.provenance.record.fusions.is_empty())
}

fn other_base(member: &Member, catalog: &Catalog) -> Option<String> {
    let declared = member.contents.hints.base_model.as_deref()?;
    let declared_name = name::of_text(declared)?;
    let compare = |given: &str| name::are_same_model(&declared_name, given);
    let (own, configured) = (catalog.provenance.name.as_deref(), configured_name(catalog));
    let recorded = catalog.provenance.record.base_name();
    if recorded.and_then(compare) == Some(true) {
        return None;
    }
    // The best evidence comes first. A config often names the model that this one was tuned from.
    // An adapter of a fused model may declare any name, so only a sibling of its base is a mistake.
    let evidence = [
        (own, "this model is"),
        (recorded.map(name::without_publisher), "this model was fused from"),
        (configured.as_deref(), "this model's config.json calls it"),
    ];
    let mut comparisons =
        evidence.into_iter().filter_map(|(given, how)| Some((compare(given?)?, given?, how)));
    let (is_same, given, how) = comparisons.next()?;
    (!is_same).then(|| {
        format!(
            "it declares {declared} as its base, but {how} {given}; unless these are the same model, use the base that the adapter was trained on"
        )
    })
}

/// Here a model and its quantized copy are not the same base, so only the very name counts.
fn other_scale(member: &Member, catalog: &Catalog, method: &str) -> Option<String> {
    let declared = member.contents.hints.base_model.as_deref();
    let own = [catalog.provenance.name.as_deref(), catalog.provenance.record.base_name()];
    let is_declared = |own: &str| {
        declared.and_then(name::of_text).is_some_and(|declared| {
            name::without_publisher(&declared).eq_ignore_ascii_case(name::without_publisher(own))
        })
    };
    (!own.into_iter().flatten().any(is_declared)).then(|| {
        format!(
            "{method} rescaled this model's input channels, and the adapter declares {} as its base; unless it was trained on this quantized model, its update has the wrong scale in each channel, so fuse it into the original model and quantize the result",
            declared.unwrap_or("no model")
        )
    })
}

fn already_fused(member: &Member, catalog: &Catalog, options: &Options) -> Result<Option<String>> {
    let record = &catalog.provenance.record;
    if record.fusions.is_empty() || member.weight == 0.0 {
        return Ok(None);
    }
    let fingerprint = member.contents.fingerprint(options.threads)?;
    let earlier = record.adapters().filter(|adapter| adapter.fingerprint == fingerprint);
    let scale: f64 = earlier.map(|adapter| adapter.scale).sum();
    let total = scale + member.weight;
    // There is no warning if the scales cancel. That takes the adapter out again, which nobody does
    // by accident.
    Ok((scale != 0.0 && total != 0.0).then(|| {
        format!(
            "it is already fused into this model at the scale {}, as the model's record shows, and fusing it again makes that {}; to apply it once, use the original base",
            scale as f32, total as f32
        )
    }))
}
