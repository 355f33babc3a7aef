//! Finds the components of a model, from its config and the names of its tensors.
//!
//! Source: diffusers' `model_index.json` and `single_file_utils.py`, and ComfyUI's `supported_models.py`.

use serde_json::Value;

use super::families::{Family, has};
use crate::catalog::Catalog;
use crate::common::names;
use crate::family::gguf;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Denoiser,
    Text,
    Other,
}

#[derive(Clone, Debug)]
pub struct Component {
    /// The folder that it has in a pipeline, or would have there.
    pub name: String,
    /// What precedes the names of its tensors. It is empty if the model is nothing else.
    pub prefix: String,
    pub kind: Kind,
    pub family: Option<Family>,
    /// Whether it has the original names of its family or, as a text encoder, OpenCLIP's.
    pub is_original: bool,
    pub is_t5: bool,
}

const CLASS: &str = "_class_name";
const DENOISERS: [&str; 2] = ["model.diffusion_model", "diffusion_model"];
/// The other components of a single file.
const IN_FILE: [(&str, &str); 12] = [
    ("cond_stage_model.transformer", "text_encoder"),
    ("cond_stage_model.model", "text_encoder"),
    ("conditioner.embedders.0.transformer", "text_encoder"),
    ("conditioner.embedders.0.model", "text_encoder"),
    ("conditioner.embedders.1.model", "text_encoder_2"),
    ("text_encoders.clip_l.transformer", "text_encoder"),
    ("text_encoders.clip_g.transformer", "text_encoder_2"),
    (T5, "text_encoder_3"),
    ("text_encoders.umt5xxl.transformer", "text_encoder"),
    ("text_encoders.qwen25_7b.transformer", "text_encoder"),
    ("first_stage_model", "vae"),
    ("vae", "vae"),
];
const ENCODERS: &str = "text_encoders";
const T5: &str = "text_encoders.t5xxl.transformer";
/// What a text encoder in a file of its own has: CLIP in its three namings, and T5.
const TEXT_SIGNS: [&str; 4] =
    ["text_model", "embeddings.token_embedding", "transformer.resblocks", "encoder.block"];
/// The values of `general.architecture` that ComfyUI-GGUF gives to denoisers.
const IN_GGUF: [&str; 12] = [
    "aura",
    "cosmos",
    "flux",
    "hidream",
    "hyvid",
    "ltxv",
    "lumina2",
    "qwen_image",
    "sd1",
    "sd3",
    "sdxl",
    "wan",
];

/// Whether a model is known to be an image or video model, or diffusers' part of one.
pub fn is_model(catalog: &Catalog) -> bool {
    let fields = catalog.config.fields().ok().flatten();
    fields.is_some_and(|it| {
        it.contains_key(CLASS)
            && (it.contains_key("_diffusers_version") || !it.contains_key("model_type"))
    }) || gguf::stated(&catalog.config).is_some_and(|name| IN_GGUF.contains(&name))
        // Other converters to GGUF state an architecture of their own choosing.
        || ((catalog.model_type().is_none() || gguf::stated(&catalog.config).is_some())
            && (DENOISERS.iter().any(|prefix| has(catalog, prefix, ""))
                || Family::of_denoiser(catalog, "", None).is_some()))
}

/// The components that have tensors, with any denoiser first. Any other model is one component.
pub fn components(catalog: &Catalog) -> Vec<Component> {
    let fields = catalog.config.fields().ok().flatten();
    let class = fields.and_then(|fields| fields.get(CLASS)?.as_str());
    // A pipeline's config gives the library and the class of each component.
    let listed = fields.into_iter().flatten().filter_map(|(name, value)| {
        let [Value::String(_), Value::String(class)] = &value.as_array()?[..] else { return None };
        has(catalog, name, "").then(|| Component::new(catalog, name, name, Some(class)))
    });
    let mut all: Vec<_> = listed.filter(|_| class.is_some()).collect();
    if all.is_empty() {
        all = in_one_set_of_files(catalog, class);
    }
    all.sort_by_key(|it| (it.kind != Kind::Denoiser, it.name.clone()));
    all
}

fn in_one_set_of_files(catalog: &Catalog, class: Option<&str>) -> Vec<Component> {
    let is_text = !is_model(catalog)
        && (catalog.model_type().is_some() || TEXT_SIGNS.iter().any(|it| has(catalog, "", it)));
    if is_text {
        return vec![Component::new(catalog, "text_encoder", "", None)];
    } else if class.is_some_and(|class| class.starts_with("Autoencoder")) {
        return vec![Component::new(catalog, "vae", "", class)];
    }
    let prefix = DENOISERS.into_iter().find(|prefix| has(catalog, prefix, "")).unwrap_or("");
    let mut denoiser = Component::new(catalog, "transformer", prefix, class);
    if denoiser.family.is_some_and(Family::is_unet) || class.is_some_and(|it| it.contains("UNet")) {
        denoiser.name = "unet".into();
    }
    let is_t5_third = denoiser.family == Some(Family::Sd3);
    let mut others: Vec<_> = IN_FILE.into_iter().filter(|it| has(catalog, it.0, "")).collect();
    // ComfyUI keeps any other text encoder under a name of its own.
    for key in catalog.names_in(ENCODERS) {
        let name = key.split('.').nth(1).unwrap_or_default();
        let own = key.get(..ENCODERS.len() + 1 + name.len()).unwrap_or(key);
        if others.iter().all(|(prefix, _)| !names::is_within(prefix, own)) {
            others.push((own, own));
        }
    }
    let others = others.into_iter().map(|(prefix, name)| {
        let name = if prefix == T5 && !is_t5_third { "text_encoder_2" } else { name };
        Component::new(catalog, name, prefix, None)
    });
    [denoiser].into_iter().chain(others).collect()
}

impl Component {
    fn new(catalog: &Catalog, name: &str, prefix: &str, class: Option<&str>) -> Self {
        let kind = if name.starts_with("unet") || name.starts_with("transformer") {
            Kind::Denoiser
        } else if name.starts_with("text_encoder") {
            Kind::Text
        } else {
            Kind::Other
        };
        let known = (kind == Kind::Denoiser).then(|| Family::of_denoiser(catalog, prefix, class));
        let known = known.flatten();
        let text_has = |path| kind == Kind::Text && has(catalog, prefix, path);
        Self {
            name: name.into(),
            prefix: prefix.into(),
            kind,
            family: known.map(|(family, _)| family),
            is_original: known.is_some_and(|it| it.1) || text_has("transformer.resblocks"),
            is_t5: text_has("encoder.block"),
        }
    }

    /// The paths of its tensors within it.
    pub fn paths<'a>(&'a self, catalog: &'a Catalog) -> impl Iterator<Item = &'a str> {
        let own = catalog.names().filter(|key| names::is_within(key, &self.prefix));
        own.map(|key| super::prefixes::after(key, &self.prefix))
    }

    pub fn key(&self, path: &str) -> String {
        names::join(&self.prefix, path)
    }
}
