//! Fusion into a GGUF model.
//!
//! Adapters name the tensors of the model that it was converted from. So they are placed on a catalog
//! of that original, where names, experts and ties are settled as for any other base. Each effect
//! then goes through the changes that the converter made to its tensor.

pub mod adapters;
pub mod editor;
mod effects;
pub mod metadata;
mod tokens;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use super::place::{Effect, Placed, Placements};
use super::tying::FLAG;
use super::tying::settle::Outcome;
use crate::adapter::Member;
use crate::catalog::config::Config;
use crate::catalog::{Catalog, Entry, Form};
use crate::codec::describe;
use crate::common::error::{Problems, Result, ensure, error};
use crate::common::part::Shape;
use crate::common::{limits, names};
use crate::family::diffusion;
use crate::family::gguf::{self, Architecture, Change, EMBEDDING, HEAD, Origin};
use crate::family::transform::Expert;
use effects::Place;

const OTHER_ROUTE: &str = "fuse into the safetensors model, and convert the result with llama.cpp's convert_hf_to_gguf.py";

/// The model that a GGUF base was converted from, as far as its tensors and metadata show it.
pub struct Original {
    pub catalog: Catalog,
    architecture: &'static Architecture,
    /// Where each of its tensors is in the GGUF model.
    places: HashMap<Arc<str>, Place>,
    has_head: bool,
}

impl Original {
    /// `None` if the base is not a GGUF model.
    pub fn of(base: &Catalog) -> Result<Option<Self>> {
        // A denoiser keeps its names and its rows.
        let stated = gguf::stated(&base.config).filter(|_| !diffusion::is_model(base));
        let Some(name) = stated else { return Ok(None) };
        let architecture = Architecture::named(name)?;
        ensure!(
            base.is_whole,
            Unsupported,
            "a map of GGUF tensors does not show whether the model's head is tied; plan from the checkpoint's catalog"
        );
        let (mut entries, mut places) = (Vec::new(), HashMap::new());
        let has_head = base.has(HEAD);
        for key in base.names().chain((!has_head && base.has(EMBEDDING)).then_some(HEAD)) {
            let Some(origin) = architecture.origin(key).map(Arc::new) else { continue };
            let (storage, shape) = describe(base, if base.has(key) { key } else { EMBEDDING })?;
            for (path, original_shape, expert) in originals(&origin, &shape, entries.len())? {
                let entry = Entry::Known(storage.real(), original_shape);
                entries.extend(base.has(key).then(|| (path.clone(), entry)));
                let (key, origin, shape) = (base.shared(key), origin.clone(), shape.clone());
                places.insert(path, Place { key, origin, shape, expert });
            }
        }
        let mut config = architecture.config(&base.config);
        // The converter keeps a head that a tied model stores, so a stored one proves nothing.
        config.extend((!has_head).then(|| (FLAG.into(), true.into())));
        let catalog = Catalog {
            entries: Arc::new(entries.into_iter().collect()),
            config: Config::of(config),
            form: Some(Form::Original),
            ..base.clone()
        };
        Ok(Some(Self { catalog, architecture, places, has_head }))
    }

    /// Moves what was placed on the original to the tensors of the GGUF model. `resized` is the
    /// number of the embedding's rows, if an adapter changes it.
    pub fn convert(
        &self,
        placements: Placements,
        members: &[Member],
        resized: Option<usize>,
        problems: &mut Problems,
    ) -> Placements {
        let mut converted = Placements::new();
        for (path, all) in placements {
            let place = self.places.get(&path).ok_or_else(|| {
                error!(
                    Unsupported,
                    "the adapter adds {path}, and a GGUF model of the architecture {} has no place for it; {OTHER_ROUTE}",
                    self.architecture.name
                )
            });
            let moved = place.and_then(|place| {
                resized.map_or_else(|| self.check_is_uncut(place, &all), |_| Ok(()))?;
                let moved = place.convert(all, members, &self.catalog.config)?;
                converted.entry(place.key.clone()).or_default().extend(moved);
                Ok(())
            });
            problems.keep(moved.map_err(|error| error.about(&path)));
        }
        converted
    }

    /// An update with more rows than the file has tokens may be for the right base all the same.
    fn check_is_uncut(&self, place: &Place, all: &[Placed]) -> Result<()> {
        let (key, rows) = (&*place.key, place.shape.first().copied());
        let is_longer = |it: &Placed| matches!(&it.effect, Effect::Update { update, transposed, .. } if update.shape()[usize::from(*transposed)] > rows);
        ensure!(
            !(self.architecture.cuts_vocabulary
                && [EMBEDDING, HEAD].contains(&key)
                && all.iter().any(is_longer)),
            Unsupported,
            "the update for {key} has more rows than the base, as conversion to GGUF cuts those past the last token; {OTHER_ROUTE}"
        );
        Ok(())
    }

    /// Turns what was settled for the original's tied embeddings into what llama.cpp needs. It has
    /// no flag: a head is tied just if it is not stored.
    pub fn convert_tying(&self, tying: Outcome) -> Result<Outcome> {
        let mut converted = Outcome::default();
        converted.is_untied = tying.is_untied && !self.has_head;
        ensure!(
            !converted.is_untied || self.architecture.can_untie,
            Unsupported,
            "the adapter changes the embedding and the head in different ways, but llama.cpp always uses {EMBEDDING} for both in the architecture {}; fuse into the safetensors model, and run the result in transformers",
            self.architecture.name
        );
        converted.copies.extend(converted.is_untied.then(|| (HEAD.into(), EMBEDDING.into())));
        if tying.is_head_in_doubt {
            converted.warnings.push(format!(
                "a GGUF model does not say whether its {HEAD} was tied to {EMBEDDING}, so only the embedding is changed; if it was tied in training, {OTHER_ROUTE}"
            ));
        }
        Ok(converted)
    }
}

/// The modules that have a row for each token.
pub fn resizable() -> BTreeSet<String> {
    [EMBEDDING, HEAD].map(|key| names::parent(key).into()).into()
}

type Originals = Vec<(Arc<str>, Shape, Option<Expert>)>;

/// The name and the shape of each tensor that went into a stored one, after `earlier` others.
fn originals(origin: &Origin, shape: &[usize], earlier: usize) -> Result<Originals> {
    let shape: Shape = match *shape {
        [count, rows, cols] if origin.has(Change::Experts) => {
            let limit = limits::TENSORS;
            ensure!(
                earlier + count <= limit,
                Limit,
                "the base has more experts than the limit of {limit}"
            );
            let expert = |index: usize| {
                let path = origin.path.replace('*', &index.to_string());
                (path.into(), [rows, cols].into(), Some(Expert { index, count: Some(count) }))
            };
            return Ok((0..count).map(expert).collect());
        }
        [rows, cols] if origin.has(Change::Conv1d) => [cols, rows].into(),
        [channels, taps] if origin.has(Change::Depthwise) => [channels, 1, taps][..].into(),
        [cols] if origin.has(Change::OneRow) => [1, cols].into(),
        _ => shape.into(),
    };
    Ok(vec![(origin.path.as_str().into(), shape, None)])
}
