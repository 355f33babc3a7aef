//! What the header of an image model's adapter says: diffusers' config for each component, and notes
//! on the training run. kohya's `ss_network_alpha` describes the run and not each module, so it is
//! not read.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use crate::common::error::{ErrorKind, Result, bail, ensure};
use crate::common::message::printable;
use crate::common::{names, options};
use crate::dialect::peft;
use crate::dialect::reading::settings::{Hints, Settings};
use crate::family::diffusion::{ARCHITECTURE, Family};
use crate::io::fields::Fields;
use crate::io::header::Metadata;
use crate::io::json::{self, Object};
use crate::update::kinds::Method;

pub const CONFIGS: &str = "lora_adapter_metadata";
pub const TRIGGERS: [&str; 4] =
    ["modelspec.trigger_phrase", "ss_trigger_words", "trigger_word", "trigger_words"];

/// PEFT's config for each component, by its prefix. A model that saves its own adapter has none.
pub struct Configs(BTreeMap<String, Settings>);

impl Configs {
    pub fn of(metadata: &Metadata) -> Result<Self> {
        let parse = |text: &String| json::parse_object(text, ErrorKind::InvalidAdapter);
        let all = metadata.get(CONFIGS).map(parse).transpose().map_err(|it| it.within(CONFIGS))?;
        let mut objects = BTreeMap::<String, Object>::new();
        for (key, value) in all.unwrap_or_default() {
            let (component, field) = key.split_once('.').unwrap_or(("", &key));
            objects.entry(component.into()).or_default().insert(field.into(), value);
        }
        let parse = |(component, object)| {
            let mut fields = Fields::new(object, "");
            let settings = (peft::SPEC.parse_config)(&mut fields);
            let settings = settings.and_then(|it| fields.problems.finish().map(|()| it));
            let settings = settings.and_then(|it| check_method(it.method).map(|()| it));
            Ok((component, settings.map_err(|error| error.within(CONFIGS))?))
        };
        objects.into_iter().map(parse).collect::<Result<_>>().map(Self)
    }

    /// The scale of a module's factors, if its component has a config.
    pub fn scale(&self, module: &str, rank: usize, is_dora: bool) -> Result<Option<f64>> {
        let own = module.split_once('.').and_then(|(first, path)| Some((self.0.get(first)?, path)));
        let Some((settings, path)) = own.or_else(|| Some((self.0.get("")?, module))) else {
            return Ok(None);
        };
        let stated = settings.rank.get(path)?.map_or(rank, |(rank, _)| rank);
        ensure!(
            stated == rank,
            InvalidAdapter,
            "the factors of {module} have rank {rank}, but {CONFIGS} in the file's header gives {stated}; save the adapter again"
        );
        ensure!(
            is_dora || settings.method != Some(Method::Dora),
            InvalidAdapter,
            "{module} has no magnitudes, but {CONFIGS} in the file's header describes DoRA; save the adapter again"
        );
        let alpha = settings.alpha.get(path)?.map_or(peft::DEFAULT_ALPHA, |(alpha, _)| alpha);
        let rank = rank as f64;
        Ok(Some(alpha / if settings.is_rank_stabilised { rank.sqrt() } else { rank }))
    }
}

/// Other methods have LoRA's names for their factors, and these files are read only as LoRA or DoRA.
fn check_method(method: Option<Method>) -> Result<()> {
    match method {
        None | Some(Method::Lora | Method::Dora) => Ok(()),
        Some(method @ (Method::Pissa | Method::Olora)) => bail!(
            Unsupported,
            "it describes {method}, whose factors belong to a base that was rewritten before training; save the component's adapter with PEFT's save_pretrained or, if the model given is that rewritten base, pass {}",
            options::ignore_config_field("init_lora_weights")
        ),
        Some(method) => bail!(
            Unsupported,
            "it describes {method}, which is not read from such a header; save the component's adapter with PEFT's save_pretrained"
        ),
    }
}

/// Takes these fields out of every component's config, and the family's field out of the header. A
/// damaged config is the reader's to report.
pub fn ignore_fields(metadata: &mut Metadata, fields: &[String]) {
    if fields.iter().any(|field| field == ARCHITECTURE) {
        metadata.remove(ARCHITECTURE);
    }
    let Some(text) = metadata.get_mut(CONFIGS).filter(|_| !fields.is_empty()) else { return };
    if let Ok(mut all) = json::parse_object(text, ErrorKind::InvalidAdapter) {
        all.retain(|key, _| !fields.iter().any(|field| names::ends_with(key, field)));
        *text = json::to_text(&all);
    }
}

pub fn hints(metadata: &Metadata) -> Hints {
    let architecture = metadata.get(ARCHITECTURE);
    Hints {
        stated_family: architecture.and_then(|name| Family::of_architecture(name)),
        trigger_words: trigger_words(metadata).iter().map(|word| printable(word)).collect(),
        ..Hints::default()
    }
}

fn trigger_words(metadata: &Metadata) -> Vec<String> {
    let Some(text) = TRIGGERS.iter().find_map(|key| metadata.get(*key)) else {
        // ai-toolkit records the trigger as the only tag of the training set.
        let sets = metadata.get("ss_tag_frequency");
        let sets =
            sets.and_then(|text| serde_json::from_str::<Object>(text).ok()).unwrap_or_default();
        let tags: BTreeSet<_> =
            sets.values().filter_map(Value::as_object).flat_map(Object::keys).collect();
        return if tags.len() == 1 { tags.into_iter().cloned().collect() } else { Vec::new() };
    };
    let listed = serde_json::from_str::<Vec<String>>(text);
    let mut words = listed.unwrap_or_else(|_| text.split(',').map(|it| it.trim().into()).collect());
    words.retain(|word| !word.is_empty());
    words
}

/// kohya's `split_qkv` saves several adapters as one of a higher rank, and keeps their alpha.
pub fn split_qkv_warning(metadata: &Metadata) -> Option<String> {
    let arguments: Value = serde_json::from_str(metadata.get("ss_network_args")?).ok()?;
    (arguments["split_qkv"] == "True" || arguments["split_qkv"] == true).then(|| {
        "it was trained with split_qkv, so its alphas make the updates of Q, K and V three or four times weaker than in training; they are fused as saved, which is how ComfyUI and diffusers apply them".into()
    })
}
