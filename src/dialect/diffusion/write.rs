//! An adapter in kohya's or diffusers' format. Every scale is multiplied into the factors.

use std::collections::BTreeMap;

use serde_json::json;

use super::header::{CONFIGS, TRIGGERS};
use crate::common::names;
use crate::dialect::Dialect;
use crate::dialect::writing::{Factors, Files, Gathered, Layer, Piece, f32_part};
use crate::family::diffusion::prefixes::{self, Role};
use crate::family::diffusion::{Component, Family, Kind};
use crate::io::json::Object;

/// What a module of a component is called in a file. `path` is in the names that the dialect uses.
pub fn module(
    dialect: Dialect,
    all: &[Component],
    component: &Component,
    path: &str,
) -> Option<String> {
    let is_in_clip =
        !component.is_t5 && ["encoder", "embeddings"].iter().any(|it| names::is_within(path, it));
    let path = match component.kind == Kind::Text && is_in_clip {
        true => names::join("text_model", path),
        false => path.into(),
    };
    let has_one_encoder =
        all.iter().any(|it| matches!(it.family, Some(Family::Sd15 | Family::Sd2)));
    let prefix = match (component.kind, &*component.name) {
        // diffusers is told which of two denoisers to load into, and the keys do not say.
        (Kind::Denoiser, name) if dialect == Dialect::Diffusers => name.trim_end_matches("_2"),
        (_, name) if dialect == Dialect::Diffusers => name,
        (Kind::Denoiser, _) => "lora_unet",
        (Kind::Text, _) if component.is_t5 => "lora_te3",
        (Kind::Text, "text_encoder") if has_one_encoder => "lora_te",
        (Kind::Text, "text_encoder") => "lora_te1",
        (Kind::Text, "text_encoder_2") => "lora_te2",
        (Kind::Text | Kind::Other, _) => return None,
    };
    let module = names::join(prefix, &path);
    Some(if dialect == Dialect::Diffusers { module } else { module.replace('.', "_") })
}

/// The same for an adapter's module that keeps its path, if its prefix has a counterpart in the dialect.
pub fn as_named(dialect: Dialect, module: &str) -> Option<String> {
    let (prefix, role) = prefixes::of(module);
    let new = match role {
        _ if prefix.is_empty() => return None,
        _ if dialect == Dialect::Diffusers => return Some(module.into()),
        _ if prefixes::is_underscored(module) => prefix,
        Role::Denoiser if prefix == "transformer" => "lora_transformer",
        Role::Denoiser => "lora_unet",
        Role::Text(_) if names::is_within(prefixes::after(module, prefix), "encoder.block") => {
            "lora_te3"
        }
        Role::Text("text_encoder") => "lora_te1",
        Role::Text("text_encoder_2") => "lora_te2",
        Role::T5 => "lora_te3",
        Role::Text(_) | Role::Unstated => return None,
    };
    let path = prefixes::after(module, prefix);
    let outer = if names::is_within(path, "encoder.layers") && role != Role::Denoiser {
        "text_model"
    } else {
        ""
    };
    Some(names::join(new, &names::join(outer, path)).replace('.', "_"))
}

/// An alpha for each module, in order. The factors are scaled to suit it, from a `gathered` of the scale 1.
///
/// In diffusers' format it is the rank, because other loaders do not read the header. In kohya's it is
/// the same throughout a component, because diffusers gives every attention layer the commonest one.
pub fn choose_alphas(gathered: &mut Gathered, dialect: Dialect) -> Vec<f32> {
    let component = |module: &str| prefixes::split_underscored(module).map(|(prefix, _)| prefix);
    let mut highest = BTreeMap::new();
    for (module, factors) in &gathered.factors {
        let rank = highest.entry(component(module)).or_insert(0);
        *rank = factors.rank().max(*rank);
    }
    let choose = |(module, factors): (&String, &mut Factors)| {
        let rank = factors.rank();
        let alpha = if dialect == Dialect::Diffusers { rank } else { highest[&component(module)] };
        factors.sums[0].iter_mut().for_each(|term| term.scale *= rank as f64 / alpha as f64);
        alpha as f32
    };
    gathered.factors.iter_mut().map(choose).collect()
}

pub fn files<'a>(
    gathered: &'a Gathered,
    alphas: &[f32],
    dialect: Dialect,
    triggers: &[String],
) -> Files<'a> {
    let mut files = Files {
        metadata: [("format".into(), "pt".into())].into(),
        config: Object::new(),
        pieces: Vec::new(),
    };
    if !triggers.is_empty() {
        files.metadata.insert(TRIGGERS[0].into(), triggers.join(", "));
    }
    let is_diffusers = dialect == Dialect::Diffusers;
    for ((module, factors), alpha) in gathered.factors.iter().zip(alphas) {
        let (rank, [outputs, inputs]) = (factors.rank(), factors.shape());
        let inner = if let Layer::Convolution(inner) = &factors.layer {
            inner.clone()
        } else {
            vec![inputs]
        };
        let taps = vec![1; inner.len() - 1];
        let part =
            |role: &str, shape: &[&[usize]]| f32_part(format!("{module}.{role}"), shape.concat());
        let [down, up] = match is_diffusers {
            true => ["lora_A.weight", "lora_B.weight"],
            false => ["lora_down.weight", "lora_up.weight"],
        };
        let mut parts = vec![part(down, &[&[rank], &inner]), part(up, &[&[outputs, rank], &taps])];
        parts.extend(factors.magnitudes.as_ref().map(|_| match is_diffusers {
            true if taps.is_empty() => part("lora_magnitude_vector", &[&[outputs]]),
            true => part("lora_magnitude_vector", &[&[1, outputs], &taps]),
            false => part("dora_scale", &[&[outputs, 1], &taps]),
        }));
        files.pieces.push(Piece::Factors {
            factors,
            parts,
            rank,
            orient: |a, b| Ok([a, b.transposed()?]),
        });
        files.pieces.extend((!is_diffusers).then(|| Piece::Number(*alpha, part("alpha", &[]))));
    }
    if is_diffusers {
        files.metadata.insert(CONFIGS.into(), json!(configs(gathered)).to_string());
    }
    files
}

/// PEFT's config for each component, with the component before each field.
fn configs(gathered: &Gathered) -> Object {
    let mut components = BTreeMap::<_, Vec<(&str, &Factors)>>::new();
    for (module, factors) in &gathered.factors {
        let (component, path) = module.split_once('.').unwrap_or_default();
        // transformers has dropped this from some classes, and PEFT matches the ends of paths.
        let path = path.strip_prefix("text_model.").unwrap_or(path);
        components.entry(component).or_default().push((path, factors));
    }
    let mut all = Object::new();
    for (component, modules) in components {
        let rank = modules[0].1.rank();
        // A plain name matches every path that ends with it, as `proj_out` does in FLUX.
        let exact = |path: &str| match component.starts_with("text_encoder") {
            true => regex::escape(path),
            false => format!("^{}", regex::escape(path)),
        };
        let others = modules.iter().filter(|(_, factors)| factors.rank() != rank);
        let ranks: Object = others.map(|(path, it)| (exact(path), it.rank().into())).collect();
        let fields = [
            ("peft_type", json!("LORA")),
            ("r", json!(rank)),
            ("lora_alpha", json!(rank)),
            ("rank_pattern", json!(ranks)),
            ("alpha_pattern", json!(ranks)),
            ("target_modules", modules.iter().map(|(path, _)| *path).collect()),
            ("use_dora", json!(modules[0].1.magnitudes.is_some())),
        ];
        all.extend(fields.map(|(field, value)| (format!("{component}.{field}"), value)));
    }
    all
}
