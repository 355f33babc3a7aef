//! Guards for an adapter from one tool on a base in the other's form.
//!
//! mlx-lm's conversion changes some tensors while keeping their names and shapes. Nothing in the
//! files records that, so these rules follow its model classes.

use super::layout;
use crate::adapter::contents::Contents;
use crate::adapter::update::{Change, Frame, Target};
use crate::error::{Result, error};
use crate::{Catalog, Dialect, names};

pub struct Conversion<'a> {
    catalog: &'a Catalog,
    is_converted: bool,
}

impl<'a> Conversion<'a> {
    pub fn of(catalog: &'a Catalog) -> Self {
        // A caller's map has no header to say so, but may show it.
        let shows_it = |key: &str| {
            super::quantization::is_packed(catalog, key)
                || (key.ends_with("conv1d.weight")
                    && matches!(catalog.shape(key), Some(&[_, taps, 1]) if taps > 1))
        };
        Self { catalog, is_converted: catalog.is_from_mlx || catalog.names().any(shows_it) }
    }

    pub fn check(&self, adapter: &Contents, target: &Target, key: &str) -> Result<()> {
        if self.is_converted == (adapter.dialect == Dialect::MlxLm) {
            return Ok(());
        }
        self.catalog.config.fields()?;
        let Some(how) = self.difference(target, key) else { return Ok(()) };
        let remedy = if self.is_converted {
            "fuse into the original model, and convert the result"
        } else {
            "fuse into the model as converted by mlx_lm.convert"
        };
        let (path, dialect) = (target.path(), adapter.dialect);
        Err(error!(
            Mismatch,
            "{path} is {dialect}'s, and does not carry over to the base's {key}, since conversion to MLX {how}; {remedy}"
        ))
    }

    fn difference(&self, target: &Target, key: &str) -> Option<&'static str> {
        let config = &self.catalog.config;
        let is_type = |starts: &[&str]| {
            config.is_type(|name| starts.iter().any(|start| name.starts_with(start)))
        };
        let module = names::parent(key);
        let is_whole = matches!(target.change, Change::Saved { .. });
        let is_as_stored = is_whole || matches!(target.change, Change::Update(_, Frame::Stored));
        let axes = self.catalog.shape(key).map_or(0, <[usize]>::len);
        let has_shifted_norms = is_type(&["qwen3_5", "qwen3_next", "step3p5"])
            && !module.ends_with("linear_attn.norm")
            && !names::is_in_tower(module);

        if is_type(&["falcon_h1"]) && axes != 1 {
            Some("multiplies this model's weights by constants")
        } else if is_type(&["baichuan_m1"]) && names::is_head(module) {
            Some("normalises this model's head")
        } else if is_whole && has_shifted_norms && names::is_norm(module) {
            Some("adds 1 to this model's norms")
        } else if is_as_stored && is_type(&["gpt2"]) && layout::is_projection(key) {
            Some("transposes Conv1D weights")
        } else if axes > 2 && !matches!(target.change, Change::Experts(_)) {
            Some("reorders the axes of such weights")
        } else {
            None
        }
    }
}
