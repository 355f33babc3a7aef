//! Makes the step for one weight, with every check that shapes and types allow.

use std::collections::HashSet;

use super::place::{Effect, Placed};
use super::quantization::{Request, describe};
use super::step::{Edit, Source, Step};
use crate::adapter::Member;
use crate::adapter::matrix::Matrix;
use crate::adapter::update::{Axis, Frame, Update};
use crate::error::{Result, bail, ensure};
use crate::storage::Storage;
use crate::{Catalog, DType, limits, names};

pub struct Guard<'a> {
    pub catalog: &'a Catalog,
    pub members: &'a [Member],
    pub request: Request,
    /// The type that a tensor gets if the base does not have it.
    pub usual_dtype: DType,
    pub warnings: Vec<String>,
}

/// A tensor that is carried as it is, or converted to another float type.
pub fn carry(name: &str, dtype: DType, shape: &[usize], to: Storage) -> Step {
    // Any rows will do, and these are neither tiny nor huge.
    let cols = shape.iter().rev().fold(1, |cols, &length| {
        if cols < 1024 && cols * length <= limits::ROW_LENGTH { cols * length } else { cols }
    });
    let (name, from) = (name.to_owned(), Storage::Dense(dtype));
    let to = if shape.contains(&0) { from } else { to };
    Step {
        source: Source::Base(name.clone()),
        name,
        shape: shape.into(),
        cols,
        from,
        to,
        edits: Vec::new(),
    }
}

impl Guard<'_> {
    /// The step that makes `key` from the base's `origin`, if the base has that, and these effects.
    pub fn step(&mut self, key: &str, origin: &str, placed: &[Placed]) -> Result<Step> {
        let base = self.catalog.has(origin).then(|| describe(self.catalog, origin)).transpose()?;
        let mut saved = placed.iter().filter_map(|placed| match &placed.effect {
            Effect::Saved { tensor, .. } => Some((placed.adapter, tensor)),
            Effect::Update { .. } => None,
        });
        let (saved, second) = (saved.next(), saved.next());
        if let Some((one, other)) = saved.zip(second) {
            let [one, other] =
                [one.0, other.0].map(|adapter| self.members[adapter].contents.label());
            bail!(
                Mismatch,
                "both {one} and {other} replace {key}, and there is no sound way to combine two replacements; fuse only one of them"
            );
        }

        let (stored_as, mut shape) = match (base, saved) {
            (Some(base), _) => base,
            (None, Some((_, tensor))) => (
                Storage::Dense(if tensor.dtype.is_real() {
                    self.usual_dtype
                } else {
                    tensor.dtype
                }),
                tensor.shape.clone(),
            ),
            (None, None) => bail!(Mismatch, "the base has no tensor {key}"),
        };
        let (mut source, mut from, mut blended) = (Source::Base(origin.into()), stored_as, None);
        if let Some((adapter, tensor)) = saved {
            let strength = self.members[adapter].weight;
            let is_same = self.catalog.has(origin) && tensor.shape == shape;
            let types_fit = tensor.dtype == stored_as.real()
                || (tensor.dtype.is_real() && stored_as.real().is_real());
            ensure!(
                types_fit,
                Mismatch,
                "{} is {}, and cannot replace the base's {key}, which is {stored_as}",
                tensor.name,
                tensor.dtype
            );
            check_resize(key, &shape, &tensor.name, &tensor.shape)?;
            if strength != 1.0 && is_same && tensor.dtype.is_real() {
                blended = Some((tensor, strength));
            } else {
                if strength != 1.0 && tensor.dtype.is_real() {
                    self.warnings.push(format!("{key} is new or resized, so it is taken whole and the scale {strength} does not apply to it"));
                }
                // Read as f32, which checks the values.
                from =
                    Storage::Dense(if tensor.dtype.is_real() { DType::F32 } else { tensor.dtype });
                (source, shape) = (Source::Saved(tensor.clone()), tensor.shape.clone());
            }
        }

        let to = self
            .request
            .storage(stored_as, !placed.is_empty())
            .map_err(|error| error.within(key))?;
        let is_flat = placed.iter().any(|placed| {
            matches!(
                &placed.effect,
                Effect::Update { frame: Frame::Convolution(_) | Frame::Flat, .. }
            )
        });
        let cols = if is_flat && shape.len() > 2 && !stored_as.is_quantized() {
            shape[1..].iter().product()
        } else {
            shape.last().copied().unwrap_or(1)
        };
        let mut step = Step { name: key.into(), shape, cols, source, from, to, edits: Vec::new() };
        for placed in placed {
            step.edits.extend(self.edit(&step, placed)?);
        }
        if let Some((tensor, strength)) = blended {
            let update = Update::Replace(Matrix::with_cols(tensor, cols));
            step.edits.push(Edit {
                update,
                transposed: false,
                scale: 1.0,
                strength,
                rows: 0..step.rows(),
            });
        }
        check_together(&step)?;
        Ok(step)
    }

    fn edit(&self, step: &Step, placed: &Placed) -> Result<Option<Edit>> {
        let Effect::Update { update, frame, transposed, scale, expert } = &placed.effect else {
            return Ok(None);
        };
        let (key, path, shape) = (&step.name, &placed.path, step.shape.as_slice());
        let strength = self.members[placed.adapter].weight;
        ensure!(
            ((scale * strength) as f32).is_finite(),
            NotFinite,
            "the scale of {path}, {scale:e} times {strength:e}, is not finite"
        );

        let (matrix, rows) = match (*expert, shape) {
            (Some((expert, count)), &[found, rows, cols]) => {
                let needed = count.unwrap_or(found.max(expert + 1));
                ensure!(
                    needed == found,
                    Mismatch,
                    "{path} is for {needed} experts, and the base's {key} has {found}; use the base that the adapter was trained on"
                );
                (Some([rows, cols]), expert * rows..(expert + 1) * rows)
            }
            (Some(_), _) => (None, 0..0),
            (None, _) => {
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
        if let (Update::Gain { axis: Axis::In, .. }, [_, channels, _, ..]) = (update, shape)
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
        if let Update::Rows { indices, .. } = update {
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

/// Only the number of tokens or of labels may change.
fn check_resize(key: &str, shape: &[usize], saved_key: &str, saved: &[usize]) -> Result<()> {
    let module = names::parent(key);
    let is_sized_by_tokens = names::is_token_embedding(module)
        || names::is_head(module)
        || names::is_head(&names::join(module, "decoder"));
    let may_resize = (is_sized_by_tokens || names::is_label_layer(module))
        && shape.len() == saved.len()
        && shape.get(1..) == saved.get(1..);
    ensure!(
        shape == saved || may_resize,
        Mismatch,
        "the adapter's {saved_key} is {saved:?}, but the base's {key} is {shape:?}; use the base that the adapter was trained on"
    );
    Ok(())
}

/// What concerns a step as a whole.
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
    let mut replaced = HashSet::new();
    for edit in &step.edits {
        if let Update::Rows { indices, .. } = &edit.update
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
