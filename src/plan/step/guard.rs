//! Makes the step for one weight, with every check that shapes and types allow.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use super::request::Request;
use super::{Edit, Source, Step};
use crate::adapter::Member;
use crate::catalog::Catalog;
use crate::codec::{Storage, describe, has_weight, traces};
use crate::common::dtype::DType;
use crate::common::error::{Result, bail, ensure};
use crate::common::{limits, names, options};
use crate::family::transform::Expert;
use crate::family::{rescaled, roles};
use crate::io::header::Stored;
use crate::plan::place::effect::Region;
use crate::plan::place::{Effect, Placed};
use crate::update::Fit;
use crate::update::factor::matrix::{self, Matrix};
use crate::update::kinds::whole::Whole;
use crate::update::target::Frame;

pub struct Guard<'a> {
    pub catalog: &'a Catalog,
    pub members: &'a [Member],
    pub request: Request,
    /// The type that a tensor gets if the base does not have it.
    pub usual_dtype: DType,
    /// The modules whose size the config is known to state.
    pub resizable: &'a BTreeSet<String>,
    pub warnings: Vec<String>,
}

/// A tensor that is carried as it is, or converted to another float type.
pub fn carry(name: Arc<str>, dtype: DType, shape: &[usize], to: Storage) -> Step {
    // A copy can be cut into rows anywhere. This picks a row length that is neither tiny nor huge.
    let cols = shape.iter().rev().fold(1, |cols, &length| {
        if cols < 1024 && cols * length <= limits::ROW_LENGTH { cols * length } else { cols }
    });
    let from = Storage::dense(dtype);
    let to = if shape.contains(&0) { from } else { to };
    Step {
        source: Source::Base(name.clone()),
        name,
        shape: shape.into(),
        cols,
        from,
        to,
        edits: Vec::new(),
        upstream: Vec::new(),
    }
}

/// A whole tensor of an adapter, in the place of a weight.
#[derive(Clone, Copy)]
struct Replacement<'a> {
    adapter: usize,
    tensor: &'a Arc<Stored>,
    is_frozen: bool,
    strength: f64,
}

impl Guard<'_> {
    /// The step that makes `key` from the base's `origin`, if the base has that, and these effects.
    pub fn step(&mut self, key: &str, origin: &str, placed: &[Placed]) -> Result<Step> {
        ensure!(
            placed.is_empty() || !traces::is_unused_bias(self.catalog, key),
            Unsupported,
            "the adapter changes {key}, which GPTQ's tools store although the model has no such bias, so loaders ignore it; run the adapter unmerged"
        );
        let replacement = self.replacement(key, placed)?;
        let is_in_base = has_weight(self.catalog, origin);
        let (stored_as, shape) = match replacement {
            Some(Replacement { tensor, .. }) if !is_in_base => {
                let dtype = if tensor.dtype.is_real() { self.usual_dtype } else { tensor.dtype };
                (Storage::dense(dtype), tensor.shape.clone())
            }
            _ => describe(self.catalog, origin)?,
        };
        let to = self
            .request
            .for_tensor(self.catalog, origin)
            .storage(stored_as, !placed.is_empty())
            .map_err(|error| error.within(key))?;
        let mut step = Step {
            name: self.catalog.shared(key),
            cols: row_length(&shape, stored_as, placed),
            shape,
            source: Source::Base(self.catalog.shared(origin)),
            from: stored_as,
            to,
            edits: Vec::new(),
            upstream: Vec::new(),
        };
        step.edits.reserve_exact(placed.len());
        if let Some(replacement) = replacement {
            self.replace(&mut step, replacement, is_in_base, placed)?;
        }
        for placed in placed {
            let edit = self.edit(&step, placed)?;
            step.edits.extend(edit);
        }
        check_together(&step)?;
        if !step.is_copy() && step.anchor_group().is_some() {
            step.upstream = super::upstream::of(self.catalog, &step);
        }
        Ok(step)
    }

    /// The one replacement among the effects, if there is one.
    fn replacement<'p>(&self, key: &str, placed: &'p [Placed]) -> Result<Option<Replacement<'p>>> {
        let mut all = placed.iter().filter_map(|Placed { adapter, effect, .. }| {
            let Effect::Saved { tensor, is_frozen } = effect else { return None };
            let Member { contents, weight: strength } = &self.members[*adapter];
            // What PiSSA leaves of a weight is part of its change, and no copy of the base's.
            let is_frozen = *is_frozen && !contents.methods.iter().any(|it| it.rewrites_base());
            Some(Replacement { adapter: *adapter, tensor, is_frozen, strength: *strength })
        });
        let Some(mut kept) = all.next() else { return Ok(None) };
        for other in all {
            // PEFT also saves the frozen weight of an adapted head or embedding. If two adapters
            // have such copies and their values are equal, both started from that one weight, and
            // there is no conflict.
            let label =
                |replacement: Replacement| self.members[replacement.adapter].contents.label();
            ensure!(
                kept.is_frozen && other.is_frozen && matrix::are_equal(kept.tensor, other.tensor)?,
                Mismatch,
                "both {} and {} replace {key}, and there is no sound way to combine two replacements; fuse only one of them",
                label(kept),
                label(other)
            );
            kept.strength = kept.strength.max(other.strength);
        }
        Ok(Some(kept))
    }

    /// Makes a saved tensor the step's source, or else an edit of the base's weight.
    fn replace(
        &mut self,
        step: &mut Step,
        replacement: Replacement,
        is_in_base: bool,
        placed: &[Placed],
    ) -> Result<()> {
        let Replacement { adapter, tensor, is_frozen, strength } = replacement;
        let (key, is_real) = (&step.name, tensor.dtype.is_real());
        ensure!(
            tensor.dtype == step.from.real() || (is_real && step.from.real().is_real()),
            Mismatch,
            "{} is {}, and cannot replace the base's {key}, which is {}",
            tensor.name,
            tensor.dtype,
            step.from
        );
        let is_resizable = self.resizable.contains(names::parent(key));
        check_resize(key, is_resizable, &step.shape, &tensor.name, &tensor.shape)?;

        // Another adapter's change is relative to the base's weight, so that weight must stay the
        // source.
        let is_base_needed = !is_frozen && placed.iter().any(|other| other.adapter != adapter);
        // If the tensor will be rounded, its difference from the base is treated as an update, so
        // that the report shows how much of it rounding lost.
        let is_rounded =
            !is_frozen && ![tensor.dtype, DType::F32].map(Storage::dense).contains(&step.to);
        if is_real
            && is_in_base
            && tensor.shape == step.shape
            && (strength != 1.0 || is_base_needed || is_rounded)
        {
            let update = Arc::new(Whole(Matrix::with_cols(tensor, step.cols)));
            let rows = 0..step.rows();
            step.edits.push(Edit { update, transposed: false, scale: 1.0, strength, rows });
            return Ok(());
        }
        if is_real && strength != 1.0 {
            self.warnings.push(format!("{key} is new or resized, so it is taken whole and the scale {strength} does not apply to it"));
        }
        step.cols = row_length(&tensor.shape, step.from, placed);
        step.shape.clone_from(&tensor.shape);
        step.source = Source::Saved(tensor.clone());
        // Read as f32, which checks the values.
        step.from = Storage::dense(if is_real { DType::F32 } else { tensor.dtype });
        Ok(())
    }

    fn edit(&self, step: &Step, placed: &Placed) -> Result<Option<Edit>> {
        let Effect::Update { update, frame, transposed, scale, region } = &placed.effect else {
            return Ok(None);
        };
        let (key, path, shape) = (&step.name, &placed.path, step.shape.as_slice());
        let strength = self.members[placed.adapter].weight;
        ensure!(
            ((scale * strength) as f32).is_finite(),
            NotFinite,
            "the scale of {path}, {scale:e} times {strength:e}, is not finite"
        );

        let (matrix, rows) = match (region, shape) {
            (&Region::Expert(Expert { index: expert, count }), &[found, rows, cols]) => {
                let needed = count.unwrap_or(found.max(expert.saturating_add(1)));
                ensure!(
                    needed == found && expert < found,
                    Mismatch,
                    "{path} is for {needed} experts, and the base's {key} has {found}; use the base that the adapter was trained on"
                );
                (Some([rows, cols]), expert * rows..(expert + 1) * rows)
            }
            (Region::Expert(_), _) => (None, 0..0),
            (Region::Rows(rows), _) => {
                let fits = shape.first() == Some(&step.rows()) && rows.end <= step.rows();
                (fits.then_some([rows.len(), step.cols]), rows.clone())
            }
            (Region::All, _) => {
                let fits = match frame {
                    Frame::Convolution(inner) => shape.get(1..) == Some(inner),
                    Frame::Flat => shape.len() >= 2 && step.rows() == shape[0],
                    Frame::Stored => shape.len() <= 2,
                    Frame::Linear | Frame::Embedding => shape.len() == 2,
                };
                (fits.then_some([step.rows(), step.cols]), 0..step.rows())
            }
        };

        let mut wanted = update.shape();
        // A gain for each input channel covers all of a convolution's taps.
        if let [_, channels, _, ..] = shape
            && update.is_per_channel()
            && wanted[1] == Some(*channels)
        {
            wanted[1] = None;
        }
        if *transposed {
            wanted.reverse();
        }
        let agrees = |found: [usize; 2]| {
            wanted
                .iter()
                .zip(found)
                .all(|(wanted, found)| wanted.is_none_or(|wanted| wanted == found))
        };
        if !matrix.is_some_and(agrees) {
            let is_transpose = wanted.iter().all(Option::is_some)
                && matrix.is_some_and(|[rows, cols]| agrees([cols, rows]));
            let mut shown = wanted
                .map(|length| length.map_or("any".into(), |length| length.to_string()))
                .to_vec();
            if let Frame::Convolution(inner) = frame {
                shown.splice(1.., inner.iter().map(usize::to_string));
            }
            let hint = if is_transpose {
                "; they are transposes of each other, so the base may be stored in another layout"
            } else {
                ""
            };
            bail!(
                Mismatch,
                "the update for {path} is [{}], but the base's {key} is {shape:?}{hint}; use the base that the adapter was trained on",
                shown.join(", ")
            );
        }
        let fit = Fit {
            shape: if *transposed { [step.cols, rows.len()] } else { [rows.len(), step.cols] },
            taps: if *region == Region::All { shape.iter().skip(2).product() } else { 1 },
            is_quantized: step.from.is_quantized(),
            is_scaled_table: *frame == Frame::Embedding
                && rescaled::scales_within_embedding(&self.catalog.config),
        };
        update.check_fit(fit).map_err(|error| error.within(key))?;
        if let Some((indices, _)) = update.replaced_rows() {
            let past = indices.iter().max().filter(|index| **index >= rows.len());
            ensure!(
                past.is_none(),
                Mismatch,
                "{path} replaces token {}, but the base's {key} has {} rows; save the adapter with its resized embeddings",
                past.unwrap_or(&0),
                rows.len()
            );
        }
        Ok(Some(Edit {
            update: update.clone(),
            transposed: *transposed,
            scale: *scale,
            strength,
            rows,
        }))
    }
}

/// A convolution is worked on with all its axes after the first as one. A vector is one row, unless
/// only a part of it changes.
fn row_length(shape: &[usize], storage: Storage, placed: &[Placed]) -> usize {
    let is_flat = |placed: &Placed| {
        matches!(placed.effect, Effect::Update { frame: Frame::Convolution(_) | Frame::Flat, .. })
    };
    if let Some(cols) = storage.scaled().and_then(|it| it.folded_cols()) {
        return cols;
    }
    match shape {
        [_] if placed.iter().any(|placed| matches!(placed.effect.region(), Region::Rows(_))) => 1,
        [_, rest @ ..]
            if rest.len() > 1 && !storage.is_quantized() && placed.iter().any(is_flat) =>
        {
            rest.iter().product()
        }
        _ => shape.last().copied().unwrap_or(1),
    }
}

/// Only the number of tokens or of labels may change.
fn check_resize(
    key: &str,
    is_resizable: bool,
    shape: &[usize],
    saved_key: &str,
    saved: &[usize],
) -> Result<()> {
    let module = names::parent(key);
    let is_sized_by_tokens = roles::is_token_embedding(module)
        || roles::is_head(module)
        || roles::is_head(&names::join(module, "decoder"));
    let may_resize = (is_resizable || is_sized_by_tokens || roles::is_label_layer(module))
        && shape.len() == saved.len()
        && shape.get(1..) == saved.get(1..);
    ensure!(
        shape == saved || may_resize,
        Mismatch,
        "the adapter's {saved_key} is {saved:?}, but the base's {key} is {shape:?}; use the base that the adapter was trained on"
    );
    Ok(())
}

/// The checks that concern all edits of a step together.
fn check_together(step: &Step) -> Result<()> {
    if step.is_copy() {
        return Ok(());
    }
    let key = &step.name;
    step.from.check(step.cols).and(step.to.check(step.cols)).map_err(|error| error.within(key))?;
    ensure!(
        step.rows() > 0,
        Mismatch,
        "the base's {key} is empty; use the base that the adapter was trained on"
    );
    ensure!(
        step.cols <= limits::ROW_LENGTH,
        Limit,
        "{key} has rows of {} values, past the limit of {}",
        step.cols,
        limits::ROW_LENGTH
    );
    check_scaled(step)?;
    let mut replaced = HashSet::new();
    for edit in &step.edits {
        if let Some((indices, _)) = edit.update.replaced_rows()
            && let Some(index) = indices.iter().find(|index| !replaced.insert(**index))
        {
            bail!(
                Mismatch,
                "two adapters replace row {index} of {key}, and there is no sound way to combine them; fuse only one"
            );
        }
    }
    Ok(())
}

/// Some formats cannot be divided at every row, and repeat the weight's shape in their tensors.
fn check_scaled(step: &Step) -> Result<()> {
    let key = &step.name;
    if let Some(from) = step.from.scaled() {
        ensure!(
            step.edits.iter().all(|edit| from.can_decode(&edit.rows)),
            Unsupported,
            "the adapter changes a part of {key} that shares bytes with the rest in {from}; use the unquantized model"
        );
    }
    if let Some(to) = step.to.scaled() {
        let is_stored_so = |edit: &Edit| {
            to.stored_rows(&edit.rows).is_some()
                && (to.untransposed().is_none() || edit.update.replaced_rows().is_none())
        };
        ensure!(
            step.from == step.to && step.edits.iter().all(is_stored_so),
            Unsupported,
            "the adapter replaces {key} or changes only some of its outputs, which cannot be stored as {to}; pass {}",
            options::dequantize()
        );
    }
    Ok(())
}
