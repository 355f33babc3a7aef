//! The settings of rotary position embeddings, which configs state in two forms.
//!
//! transformers 4 has `rope_theta` and `rope_scaling`. transformers 5 has both in `rope_parameters`,
//! which some models divide by the type of layer.

use serde_json::Value;

use crate::io::json::Object;

const PARAMETERS: &str = "rope_parameters";
const SCALING: &str = "rope_scaling";
const THETA: &str = "rope_theta";
const TYPE: &str = "rope_type";
/// The type of layer to which the settings of transformers 4 apply.
const MAIN_LAYERS: &str = "full_attention";
/// Parameters that the older form keeps outside `rope_scaling`.
const OUTER: [&str; 2] = [THETA, "partial_rotary_factor"];
/// Their defaults in most classes.
const USUAL: [f64; 2] = [10_000.0, 1.0];

pub const FIELDS: [&str; 4] = [PARAMETERS, SCALING, THETA, OUTER[1]];

pub fn is_stated(config: &Object) -> bool {
    FIELDS.iter().any(|field| config.contains_key(*field))
}

fn newer(config: &Object) -> Option<&Value> {
    config.get(PARAMETERS).filter(|parameters| parameters.is_object())
}

/// The parameters of the main layers, in the newer form.
fn parameters(config: &Object) -> Object {
    let stated = newer(config).or(config.get(SCALING)).unwrap_or(&Value::Null);
    let mut all =
        stated.get(MAIN_LAYERS).unwrap_or(stated).as_object().cloned().unwrap_or_default();
    all.retain(|_, value| !value.is_null());
    let older_type = all.shift_remove("type");
    let kind = all.entry(TYPE).or_insert(older_type.unwrap_or(Value::Null));
    // transformers itself renames Qwen2-VL's type as it loads the config.
    if kind.is_null() || *kind == "mrope" {
        *kind = "default".into();
    }
    for field in OUTER {
        if let Some(value) = config.get(field).filter(|value| !value.is_null()) {
            all.entry(field).or_insert_with(|| value.clone());
        }
    }
    all
}

/// The fields that `found` needs in order to encode positions as `wanted` does. They are given in
/// the form that `found` already uses.
pub fn differences(
    wanted: &Object,
    found: &Object,
    are_same: fn(&Value, &Value) -> bool,
) -> Vec<(&'static str, Value)> {
    let (mut own, mut theirs) = (parameters(wanted), parameters(found));
    let is_scaled = own[TYPE] != "default";
    // A parameter that `wanted` does not state stays as it is.
    for (field, usual) in OUTER.into_iter().zip(USUAL) {
        if let Some(value) = theirs.get(field) {
            own.entry(field).or_insert_with(|| value.clone());
        } else if own.contains_key(field) {
            theirs.insert(field.into(), usual.into());
        }
    }
    let has_same_scaling = are_same(&own.clone().into(), &theirs.into());
    let is_by_layer = |config| newer(config).filter(|stated| stated.get(MAIN_LAYERS).is_some());
    match (is_by_layer(wanted), is_by_layer(found)) {
        (Some(own), Some(theirs)) if !are_same(own, theirs) => vec![(PARAMETERS, own.clone())],
        _ if has_same_scaling => Vec::new(),
        (_, Some(theirs)) => {
            let mut all = theirs.clone();
            all[MAIN_LAYERS] = own.into();
            vec![(PARAMETERS, all)]
        }
        _ if newer(found).is_some() => vec![(PARAMETERS, own.into())],
        _ => {
            let outer = OUTER.map(|field| Some((field, own.shift_remove(field)?)));
            let scaling = match wanted.get(SCALING).filter(|_| newer(wanted).is_none()) {
                Some(scaling) => scaling.clone(),
                None if is_scaled || own.len() > 1 => own.into(),
                None => Value::Null,
            };
            let all = outer.into_iter().flatten().chain([(SCALING, scaling)]);
            let stated = |field: &str| found.get(field).unwrap_or(&Value::Null);
            all.filter(|(field, value)| !are_same(value, stated(field))).collect()
        }
    }
}
