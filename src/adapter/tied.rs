//! Whether an adapter changes the token embedding and the output head in the same way. If it does,
//! a model that ties the two can stay tied.
//!
//! The config cannot tell. Even with `ensure_weight_tying`, PEFT trains two separate pairs of factors
//! on a 16-bit base. So the values are compared here, once, when the adapter is opened.

use crate::common::error::Result;
use crate::family::roles;
use crate::io::header::Stored;
use crate::update::factor::cache::Cache;
use crate::update::factor::matrix::{self, Matrix};
use crate::update::factor::pair::Pair;
use crate::update::target::{Change, Frame, Target};

/// What the adapter does to the embedding, or to the head.
#[derive(Default)]
struct Changes<'a> {
    /// A whole tensor, and whether it is a frozen copy.
    saved: Option<(&'a Stored, bool)>,
    /// LoRA's factors in the stored orientation, and their scale.
    lora: Option<(Pair, f64)>,
    rows: Option<(&'a [usize], &'a Matrix)>,
    has_other_update: bool,
}

impl<'a> Changes<'a> {
    fn of(targets: &'a [Target], has_role: fn(&str) -> bool) -> Self {
        let mut changes = Self::default();
        let is_wanted = |target: &&Target| target.parameter == "weight" && has_role(&target.module);
        for target in targets.iter().filter(is_wanted) {
            match &target.change {
                Change::Saved { tensor, is_frozen } => changes.saved = Some((tensor, *is_frozen)),
                Change::Update(update, frame) => {
                    if let Some(pair) = update.plain_lora().filter(|_| changes.lora.is_none()) {
                        let pair = if *frame == Frame::Embedding { pair.t() } else { pair.clone() };
                        changes.lora = Some((pair, target.scale));
                    } else if let Some(rows) = update.replaced_rows() {
                        changes.rows = Some(rows);
                    } else {
                        changes.has_other_update = true;
                    }
                }
                Change::Experts(_) => changes.has_other_update = true,
            }
        }
        changes
    }
}

pub fn are_changed_alike(targets: &[Target]) -> Result<bool> {
    let embedding = Changes::of(targets, roles::is_token_embedding);
    let (head, cache) = (Changes::of(targets, roles::is_head), Cache::default());
    let factors_agree = match (embedding.lora, head.lora) {
        (None, None) => true,
        (Some((one, scale)), Some((other, other_scale))) => {
            scale == other_scale
                && one.a.equals(&other.a, &cache)?
                && one.b.equals(&other.b, &cache)?
        }
        _ => false,
    };
    let rows_agree = match (embedding.rows, head.rows) {
        // PEFT gives the embedding's trained tokens to a tied head too, unless the head has its own.
        (_, None) => true,
        (Some(one), Some(other)) => one.0 == other.0 && one.1.equals(other.1, &cache)?,
        (None, Some(_)) => false,
    };
    if !factors_agree || !rows_agree || embedding.has_other_update || head.has_other_update {
        return Ok(false);
    }
    match (embedding.saved, head.saved) {
        (None, None) => Ok(true),
        // If only one of the two names has a frozen copy, that is a copy of the weight that both
        // share.
        (Some((_, is_frozen)), None) | (None, Some((_, is_frozen))) => Ok(is_frozen),
        (Some((one, _)), Some((other, _))) => matrix::are_equal(one, other),
    }
}
