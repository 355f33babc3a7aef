//! Whether an adapter changes the token embedding and the head alike.
//!
//! The config cannot say: even with `ensure_weight_tying`, PEFT trains two separate pairs of factors
//! on a 16-bit base. So the values are compared, here, and the planner needs no I/O.

use super::matrix::{self, Recent};
use super::update::{Change, Frame, Pair, Target, Update};
use crate::error::Result;
use crate::format::header::Stored;
use crate::names;

#[derive(Default)]
struct End<'a> {
    saved: Option<(&'a Stored, bool)>,
    /// The pair, whether the stored weight gets its transpose, and the scale.
    pair: Option<(&'a Pair, bool, f64)>,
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
                // Trained tokens act on both ends.
                Change::Update(Update::Rows { .. }, _) => {}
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
    if !pairs_agree || input.has_other_update || output.has_other_update {
        return Ok(false);
    }
    match (input.saved, output.saved) {
        (None, None) => Ok(true),
        // A frozen copy is of the one weight that both ends share.
        (Some((_, is_frozen)), None) | (None, Some((_, is_frozen))) => Ok(is_frozen),
        (Some((one, _)), Some((other, _))) => are_equal(one, other),
    }
}

fn are_equal(one: &Stored, other: &Stored) -> Result<bool> {
    if one.shape != other.shape || !one.dtype.is_real() || !other.dtype.is_real() {
        return Ok(false);
    }
    for (ours, theirs) in matrix::pieces(one).zip(matrix::pieces(other)) {
        if ours? != theirs? {
            return Ok(false);
        }
    }
    Ok(true)
}
