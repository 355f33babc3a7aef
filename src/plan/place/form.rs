//! Guards for an adapter from one tool on a base in the other's form.
//!
//! mlx-lm's conversion changes some tensors while keeping their names and shapes. Nothing in the
//! files records that, so `family::mlx_conversion` lists what its model classes do.

use super::layout::{Layout, LayoutGuard};
use crate::adapter::contents::Contents;
use crate::catalog::{Catalog, Form};
use crate::codec::is_quantized;
use crate::common::error::{Result, bail, ensure};
use crate::common::options;
use crate::family::conv1d;
use crate::family::mlx_conversion::{self, Changed};
use crate::update::target::{Change, Frame, Target};

/// The form of a model, as its tensors show it or else as it was stated.
pub fn form_of(catalog: &Catalog) -> Option<Form> {
    let by_layout = || {
        let guard = LayoutGuard::of(catalog);
        match guard.evidence().map(|_| guard.layout())? {
            Layout::Conv1d => Some(Form::Original),
            Layout::Linear => conv1d::is_used_by(&catalog.config)?.then_some(Form::Mlx),
            Layout::Ambiguous | Layout::Unknown => None,
        }
    };
    let shown = |key| {
        is_quantized(catalog, key)
            .then_some(Form::Mlx)
            .or_else(|| mlx_conversion::shown_form(catalog, key))
    };
    // One converted tensor proves a conversion. One that looks original proves less, as a
    // conversion may leave some tensors as they were.
    let mut weaker = None;
    for form in catalog.names().filter_map(shown) {
        if form == Form::Mlx {
            return Some(form);
        }
        weaker = Some(form);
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

    pub fn check(&self, adapter: &Contents, target: &Target, key: &str) -> Result<()> {
        let dialect = adapter.dialect;
        let own =
            if dialect.conventions().names_converted_tensors { Form::Mlx } else { Form::Original };
        if self.form == Some(own) {
            return Ok(());
        } else if self.form.is_some() {
            self.catalog.config.fields()?;
        }
        let tensor = self.describe(target, key);
        let Some(difference) = mlx_conversion::difference(&self.catalog.config, tensor) else {
            return Ok(());
        };
        let (path, action) = (target.path(), difference.action);
        let remedy = match self.form {
            Some(Form::Mlx) => "fuse into the original model, and convert the result",
            Some(Form::Original) => "fuse into the model as converted by mlx_lm.convert",
            None => {
                ensure!(
                    !(difference.is_hidden)(tensor),
                    Layout,
                    "the result for {key} depends on whether the map was converted to MLX, since that {action}, and nothing in it shows that; state it with {}",
                    options::form()
                );
                return Ok(());
            }
        };
        bail!(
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
            is_flattened: matches!(&target.change, Change::Update(update, Frame::Flat) if update.shape().iter().all(Option::is_some)),
            is_by_expert: matches!(target.change, Change::Experts(_)),
        }
    }
}
