//! Whether an adapter changes the token embedding and the head alike.
//!
//! The config cannot say: even with `ensure_weight_tying`, PEFT trains two separate pairs of factors
//! on a 16-bit base. So the values are compared, here, once for all plans.

use super::matrix::{self, Matrix, Recent};
use super::update::{Change, Frame, Pair, Target, Update};
use crate::error::Result;
use crate::format::header::Stored;
use crate::names;

#[derive(Default)]
struct End<'a> {
    saved: Option<(&'a Stored, bool)>,
    /// The pair, whether the stored weight gets its transpose, and the scale.
    pair: Option<(&'a Pair, bool, f64)>,
    rows: Option<(&'a [usize], &'a Matrix)>,
    has_other_update: bool,
}

impl<'a> End<'a> {
    fn of(targets: &'a [Target], is_end: fn(&str) -> bool) -> Self {
        let mut end = Self::default();
        for target in
            targets.iter().filter(|target| target.parameter == "weight" && is_end(&target.module))
        {
            match &target.change {
                Change::Saved { tensor, is_frozen } => end.saved = Some((tensor, *is_frozen)),
                Change::Update(Update::LowRank(pair), frame) if end.pair.is_none() => {
                    end.pair = Some((pair, *frame == Frame::Embedding, target.scale));
                }
                Change::Update(Update::Rows { indices, values }, _) => {
                    end.rows = Some((indices, values))
                }
                _ => end.has_other_update = true,
            }
        }
        end
    }
}

pub fn agree(targets: &[Target]) -> Result<bool> {
    let (input, output) =
        (End::of(targets, names::is_token_embedding), End::of(targets, names::is_head));
    let recent = Recent::default();
    let pairs_agree = match (input.pair, output.pair) {
        (None, None) => true,
        (Some(one), Some(other)) => {
            one.2 == other.2 && one.0.read(one.1, &recent)? == other.0.read(other.1, &recent)?
        }
        _ => false,
    };
    let rows_agree = match (input.rows, output.rows) {
        // The embedding's trained tokens act on a head that has none of its own.
        (_, None) => true,
        (Some(one), Some(other)) => {
            one.0 == other.0 && one.1.read(&recent)? == other.1.read(&recent)?
        }
        (None, Some(_)) => false,
    };
    if !pairs_agree || !rows_agree || input.has_other_update || output.has_other_update {
        return Ok(false);
    }
    match (input.saved, output.saved) {
        (None, None) => Ok(true),
        // A frozen copy is of the one weight that both ends share.
        (Some((_, is_frozen)), None) | (None, Some((_, is_frozen))) => Ok(is_frozen),
        (Some((one, _)), Some((other, _))) => matrix::are_equal(one, other),
    }
}
