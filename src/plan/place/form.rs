//! Carries an adapter from one tool over to a base in the other's form, or refuses it.
//!
//! mlx-lm's conversion changes some tensors while keeping their names and shapes. Nothing in the
//! files records that, so `family::mlx_conversion` lists what its model classes do.

use std::sync::Arc;

use super::layout::{Layout, LayoutGuard};
use crate::adapter::contents::Contents;
use crate::catalog::{Catalog, Form};
use crate::codec::{is_quantized, is_scaled};
use crate::common::error::{Error, Result, ensure, error};
use crate::common::{names, options};
use crate::family::conv1d;
use crate::family::mlx_conversion::{self, Alteration, Changed, ConversionStep};
use crate::io::header::Stored;
use crate::update::converted::{Mapped, Reordered};
use crate::update::factor::matrix::Matrix;
use crate::update::kinds::whole::Whole;
use crate::update::target::{Change, Frame, Target};

/// The form of a model, as its tensors show it or else as it was stated.
pub fn form_of(catalog: &Catalog) -> Option<Form> {
    if mlx_conversion::awaits_conversion(catalog) {
        return Some(Form::Original);
    }
    let by_layout = || {
        let guard = LayoutGuard::of(catalog);
        match guard.evidence().map(|_| guard.layout())? {
            Layout::Conv1d => Some(Form::Original),
            Layout::Linear => conv1d::is_used_by(&catalog.config)?.then_some(Form::Mlx),
            Layout::Ambiguous | Layout::Unknown => None,
        }
    };
    // One converted tensor proves a conversion. One that looks original proves less, as a
    // conversion may leave some tensors as they were.
    let mut weaker = None;
    for form in catalog.names().filter_map(|key| mlx_conversion::shown_form(catalog, key)) {
        if form == Form::Mlx {
            return Some(form);
        }
        weaker = Some(form);
    }
    // A model can be quantized for MLX and leave its conversion to the loader.
    let is_for_mlx = |key| is_quantized(catalog, key) && !is_scaled(catalog, key);
    if weaker.is_none() && catalog.names().any(is_for_mlx) {
        return Some(Form::Mlx);
    }
    by_layout().or(catalog.form).or(weaker)
}

pub struct FormGuard<'a> {
    catalog: &'a Catalog,
    form: Option<Form>,
}

impl<'a> FormGuard<'a> {
    pub fn of(catalog: &'a Catalog) -> Self {
        Self { catalog, form: form_of(catalog) }
    }

    /// Refuses a change that would mean something else in the base's form.
    pub fn check(&self, adapter: &Contents, target: &Target, key: &str) -> Result<()> {
        let difference = self.difference(adapter, target, key)?;
        difference.map_or(Ok(()), |step| Err(self.refusal(adapter, target, key, step)))
    }

    /// The target as it is in the base's form, if that differs.
    pub fn carry(&self, adapter: &Contents, target: &Target, key: &str) -> Result<Option<Target>> {
        let Some(step) = self.difference(adapter, target, key)? else { return Ok(None) };
        let change = self.convert(&target.change, key, step.alteration);
        let change = change.ok_or_else(|| self.refusal(adapter, target, key, step))?;
        let scale = if matches!(target.change, Change::Saved { .. }) { 1.0 } else { target.scale };
        Ok(Some(Target { change, scale, ..target.clone() }))
    }

    /// Does to a change what the conversion did to the base, or undoes it if the base is the
    /// original. Gives `None` unless the model's type or the shapes prove what that is.
    fn convert(&self, change: &Change, key: &str, alteration: Alteration) -> Option<Change> {
        let (is_converted, shape) = (self.form == Some(Form::Mlx), self.catalog.shape(key));
        let trained = |axes: usize| match change {
            Change::Saved { tensor, is_frozen: false } => Some(tensor)
                .filter(|it| it.dtype.is_real() && it.shape.len() == axes && it.count() > 0),
            _ => None,
        };
        match (alteration, change) {
            (Alteration::PlusOne, _) => {
                let shift: fn(f64) -> f64 =
                    if is_converted { |it| it + 1.0 } else { |it| it - 1.0 };
                let update = Mapped(Matrix::vector(trained(1)?), shift);
                Some(Change::Update(Arc::new(update), Frame::Stored))
            }
            // As a linear layer's update, it is oriented by the base's layout like any other.
            (Alteration::Transposed, _) => {
                conv1d::is_used_by(&self.catalog.config)?;
                let update = Whole(Matrix::of(trained(2)?).oriented(is_converted));
                Some(Change::Update(Arc::new(update), Frame::Linear))
            }
            (Alteration::ChannelsLast, Change::Saved { tensor, is_frozen }) => {
                let shape = shape.filter(|it| mlx_conversion::is_depthwise(&tensor.shape, it))?;
                let tensor = Arc::new(Stored { shape: shape.into(), ..Stored::clone(tensor) });
                (names::leaf(key) == "weight")
                    .then_some(Change::Saved { tensor, is_frozen: *is_frozen })
            }
            (Alteration::ChannelsLast, Change::Update(update, Frame::Convolution(inner))) => {
                let (&channels, taps) = inner.split_first()?;
                let moved = [taps, &[channels]].concat();
                // A shape that fits both forms does not show that this tensor was converted.
                if !is_converted || shape?.get(1..)? != moved || moved == *inner {
                    return None;
                }
                let taps: usize = taps.iter().product();
                let source = |col| col % channels * taps + col / channels;
                let (update, sources) =
                    (update.clone(), (0..taps * channels).map(source).collect());
                let update = Reordered { update, sources, by_row: false };
                Some(Change::Update(Arc::new(update), Frame::Convolution(moved)))
            }
            (Alteration::ChannelsLast | Alteration::Rescaled, _) => None,
        }
    }

    /// The step of the conversion that lies between the adapter's tensor and the base's, if any.
    fn difference(
        &self,
        adapter: &Contents,
        target: &Target,
        key: &str,
    ) -> Result<Option<&'static ConversionStep>> {
        let is_converted = adapter.dialect.conventions().names_converted_tensors;
        if self.form == Some(if is_converted { Form::Mlx } else { Form::Original }) {
            return Ok(None);
        } else if self.form.is_some() {
            self.catalog.config.fields()?;
        }
        let tensor = self.describe(target, key);
        let difference = mlx_conversion::difference(&self.catalog.config, tensor);
        if let (None, Some(ConversionStep { is_hidden, action, .. })) = (self.form, difference) {
            ensure!(
                !is_hidden(tensor),
                Layout,
                "the result for {key} depends on whether the map was converted to MLX, since that {action}, and nothing in it shows that; state it with {}",
                options::form()
            );
            return Ok(None);
        }
        Ok(difference)
    }

    fn refusal(
        &self,
        adapter: &Contents,
        target: &Target,
        key: &str,
        step: &ConversionStep,
    ) -> Error {
        let (path, dialect, action) = (target.path(), adapter.dialect, step.action);
        let remedy = if self.form == Some(Form::Mlx) {
            "fuse into the original model, and convert the result"
        } else {
            "fuse into the model as converted by mlx_lm.convert"
        };
        error!(
            Mismatch,
            "{path} is {dialect}'s, and does not carry over to the base's {key}, since conversion to MLX {action}; {remedy}"
        )
    }

    fn describe<'k>(&'k self, target: &Target, key: &'k str) -> Changed<'k> {
        let is_whole = matches!(target.change, Change::Saved { .. });
        Changed {
            key,
            shape: self.catalog.shape(key).unwrap_or_default(),
            is_whole,
            is_as_stored: is_whole || matches!(target.change, Change::Update(_, Frame::Stored)),
            is_flattened: matches!(&target.change, Change::Update(update, Frame::Flat) if !update.is_per_channel() && !matches!(update.shape(), [Some(_), None])),
            is_by_expert: matches!(target.change, Change::Experts(_)),
        }
    }
}
