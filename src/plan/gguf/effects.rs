//! Does to an adapter's effect what the converter did to the tensor.

use std::sync::Arc;

use super::OTHER_ROUTE;
use crate::adapter::Member;
use crate::catalog::config::Config;
use crate::common::error::{Result, bail, ensure, error};
use crate::common::part::Shape;
use crate::family::gguf::{Change, Origin};
use crate::family::transform::Expert;
use crate::io::header::Stored;
use crate::plan::place::effect::Region;
use crate::plan::place::{Effect, Placed};
use crate::update::Update;
use crate::update::converted::{Mapped, Reordered};
use crate::update::factor::matrix::Matrix;
use crate::update::kinds::whole::Whole;
use crate::update::target::Frame;

/// Where a tensor of the original model is in the GGUF model.
pub struct Place {
    pub key: Arc<str>,
    pub origin: Arc<Origin>,
    /// Of the stored tensor.
    pub shape: Shape,
    pub expert: Option<Expert>,
}

impl Place {
    /// `config` is the original's.
    pub fn convert(
        &self,
        mut all: Vec<Placed>,
        members: &[Member],
        config: &Config,
    ) -> Result<Vec<Placed>> {
        if self.origin.changes.is_empty() {
            return Ok(all);
        }
        self.check_replacement(&all, members)?;
        for Placed { adapter, effect, .. } in &mut all {
            self.move_values(effect, members[*adapter].weight)?;
            if let Some(order) = self.origin.order() {
                let len = self.shape.get(order.axis()).copied().unwrap_or(0);
                let sources = order.sources(len, self.origin.layer, config);
                let sources = sources.map_err(|error| error.within(&self.key))?;
                reorder(effect, &sources, order.axis() == 0 && self.shape.len() > 1, &self.key)?;
            }
        }
        Ok(all)
    }

    /// A replacement becomes an update here, and all updates are measured against the base. So the
    /// step would not notice a second one, and a rescaling would act on the wrong values.
    fn check_replacement(&self, all: &[Placed], members: &[Member]) -> Result<()> {
        let mut saved = all.iter().filter(|it| matches!(it.effect, Effect::Saved { .. }));
        let Some(one) = saved.next() else { return Ok(()) };
        if let Some(other) = saved.next() {
            let [one, other] = [one, other].map(|it| members[it.adapter].contents.label());
            bail!(
                Mismatch,
                "both {one} and {other} replace {}, and there is no sound way to combine two replacements; fuse only one of them",
                self.key
            );
        }
        let rescales = |it: &Placed| matches!(&it.effect, Effect::Update { update, .. } if update.weight_roundings() > 0);
        ensure!(
            !all.iter().any(|it| it.adapter == one.adapter && rescales(it)),
            Unsupported,
            "the adapter replaces {} and then rescales it, which cannot follow conversion to GGUF; {OTHER_ROUTE}",
            one.path
        );
        Ok(())
    }

    /// Follows every change but a new order. The effect is an update afterwards.
    fn move_values(&self, effect: &mut Effect, strength: f64) -> Result<()> {
        let (has, path) = (|change| self.origin.has(change), &self.origin.path);
        let is_saved = matches!(effect, Effect::Saved { .. });
        ensure!(
            (is_saved || !has(Change::PlusOne))
                && ((is_saved && strength == 1.0) || !has(Change::NegatedExp)),
            Unsupported,
            "conversion to GGUF changes the values of {path}, and this change of the adapter's cannot follow that; {OTHER_ROUTE}"
        );
        if let Effect::Saved { tensor, .. } = effect {
            let (update, frame) = (self.replacement(tensor)?, Frame::Stored);
            let region = Region::All;
            *effect = Effect::Update { update, frame, transposed: false, scale: 1.0, region };
        }
        if let Effect::Update { frame, transposed, region, .. } = effect {
            *transposed ^= has(Change::Conv1d);
            if let Some(expert) = self.expert {
                ensure!(
                    *region == Region::All,
                    Unsupported,
                    "the adapter changes a part of one expert in {}; {OTHER_ROUTE}",
                    self.key
                );
                *region = Region::Expert(expert);
            } else if has(Change::OneRow) || has(Change::Depthwise) {
                *frame = Frame::Stored;
            }
        }
        Ok(())
    }

    /// The step checks that its shape fits.
    fn replacement(&self, tensor: &Arc<Stored>) -> Result<Arc<dyn Update>> {
        ensure!(
            tensor.dtype.is_real() && tensor.count() > 0,
            Mismatch,
            "{} is {} of the shape {:?}, and cannot replace the base's {}",
            tensor.name,
            tensor.dtype,
            tensor.shape,
            self.key
        );
        let values =
            if tensor.shape.len() < 2 { Matrix::vector(tensor) } else { Matrix::of(tensor) };
        Ok(if self.origin.has(Change::PlusOne) {
            Arc::new(Mapped(values, |value| value + 1.0))
        } else if self.origin.has(Change::NegatedExp) {
            Arc::new(Mapped(values, |value| -value.exp()))
        } else {
            Arc::new(Whole(values))
        })
    }
}

/// Makes an update follow an order of the stored rows, or else of the columns, of the tensor `key`.
pub fn reorder(effect: &mut Effect, sources: &[usize], by_row: bool, key: &str) -> Result<()> {
    let Effect::Update { update, region, .. } = effect else { return Ok(()) };
    let sources: Option<Arc<[usize]>> = match region {
        Region::Rows(rows) if by_row => sources.get(rows.clone()).and_then(|own| {
            own.iter().map(|row| rows.contains(row).then(|| row - rows.start)).collect()
        }),
        Region::All => Some(sources.into()),
        Region::Rows(_) | Region::Expert(_) => None,
    };
    let sources = sources.filter(|_| update.replaced_rows().is_none()).ok_or_else(|| {
        error!(
            Unsupported,
            "the adapter changes a part of {key}, which conversion to GGUF mixes with the rest; {OTHER_ROUTE}"
        )
    })?;
    if !sources.is_sorted() {
        *update = Arc::new(Reordered { update: update.clone(), sources, by_row });
    }
    Ok(())
}
