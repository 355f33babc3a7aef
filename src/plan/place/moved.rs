//! Moves an update from the tensor that an adapter saw to one piece of it in an image model.

use std::sync::Arc;

use super::effect::{Effect, Region};
use super::views::{Piece, View};
use crate::common::error::{Result, bail, ensure};
use crate::update::Joined;
use crate::update::converted::Reordered;
use crate::update::cut::Cut;
use crate::update::factor::pair::Pair;
use crate::update::kinds::lora::Lora;
use crate::update::target::{Frame, Target};

/// `effect` is what the target would do to a tensor of the view's own shape.
pub fn onto(piece: &Piece, view: &View, target: &Target, effect: Effect) -> Result<Effect> {
    let (path, key) = (target.path(), &piece.key);
    let is_moved =
        piece.take.is_some() || piece.put.is_some() || piece.is_swapped || piece.is_transposed;
    let (mut update, mut frame, mut transposed, scale) = match effect {
        Effect::Update { update, frame, transposed, scale, .. }
            if !is_moved || update.replaced_rows().is_none() =>
        {
            (update, frame, transposed, scale)
        }
        _ if !is_moved => return Ok(effect),
        _ => bail!(
            Unsupported,
            "the adapter replaces {path}, which the base stores rearranged, in {key}; use a copy of the base that has the adapter's names"
        ),
    };
    let rows = view.shape.first().copied().unwrap_or(1);
    let mut region = piece.put.clone().map_or(Region::All, Region::Rows);
    if view.shape.len() == 1 {
        // A vector is worked on as a column, so that its entries move as a matrix's rows do.
        let all = piece.take.as_ref().map_or(rows, |own| own.len());
        (transposed, region) = (true, Region::Rows(piece.put.clone().unwrap_or(0..all)));
    }
    // A linear layer is a convolution with one tap, and tools save the one's factors for the other.
    let has_one_tap = |inner: &[usize]| inner.iter().skip(1).all(|taps| *taps == 1);
    let is_pointwise = match &frame {
        Frame::Convolution(inner) => has_one_tap(inner),
        other => *other == Frame::Linear,
    };
    if is_pointwise && view.shape.len() > 1 && has_one_tap(&view.shape[1..]) {
        frame = if view.shape.len() == 2 { Frame::Linear } else { Frame::Flat };
    }
    // Such a weight is worked on as it is stored, where its rows are columns.
    let is_turned = piece.storage.scaled().is_some_and(|it| it.untransposed().is_some());
    ensure!(
        !is_turned
            || !(piece.is_swapped || (piece.take.is_some() && update.plain_lora().is_none())),
        Unsupported,
        "{path} has {}, which cannot be rearranged into {key} as {} stores it; use the unquantized model",
        update.name(),
        piece.storage
    );
    if let Some(rows) = piece.take.clone() {
        ensure!(
            update.can_be_cut(),
            Unsupported,
            "{path} has {}, which cannot be divided among the tensors that the base has for it, such as {key}; use a copy of the base that has the adapter's names",
            update.name()
        );
        update = match update.plain_lora().filter(|_| !transposed) {
            Some(pair) => Arc::new(Lora(Pair { b: pair.b.row_range(rows), ..pair.clone() })),
            None => {
                let weights =
                    view.pieces.iter().map(|it| (it.key.clone(), it.storage, it.rows)).collect();
                Arc::new(Cut { whole: Joined { update, weights }, rows, transposed })
            }
        };
    }
    if piece.is_swapped {
        let sources = (rows / 2..rows).chain(0..rows / 2).collect();
        update = Arc::new(Reordered { update, sources, by_row: true });
    }
    Ok(Effect::Update {
        update,
        frame,
        transposed: transposed != piece.is_transposed,
        scale,
        region,
    })
}
