//! What an adapter does to one stored tensor, once the checkpoint's transform has been applied to
//! the adapter's own tensors.

use std::ops::Range;
use std::sync::Arc;

use super::pieces::Piece;
use crate::common::error::{Error, Result, ensure, error};
use crate::family::transform::{Expert, Rows, Transform};
use crate::io::header::Stored;
use crate::update::Update;
use crate::update::factor::matrix::Matrix;
use crate::update::factor::pair::Pair;
use crate::update::kinds::lora::Lora;
use crate::update::kinds::whole::Whole;
use crate::update::target::{Change, Frame, Target};

#[derive(Clone)]
pub enum Effect {
    Saved { tensor: Arc<Stored>, is_frozen: bool },
    Update { update: Arc<dyn Update>, frame: Frame, transposed: bool, scale: f64, region: Region },
}

/// The part of a stored tensor that an update covers.
#[derive(Clone, PartialEq)]
pub enum Region {
    All,
    Expert(Expert),
    /// These indices of the first axis.
    Rows(Range<usize>),
}

impl Effect {
    pub fn region(&self) -> &Region {
        match self {
            Self::Saved { .. } => &Region::All,
            Self::Update { region, .. } => region,
        }
    }

    /// Whether two effects on one tensor are for the same rows of it.
    pub fn covers_same(&self, other: &Self) -> bool {
        let rows = |effect: &Self| match effect {
            Self::Update { update, .. } => update.plain_lora().and_then(|pair| pair.slice),
            Self::Saved { .. } => None,
        };
        self.region() == other.region() && rows(self) == rows(other)
    }
}

/// The length of the first axis of a target's tensor in memory, if the adapter shows it.
pub fn rows_of(target: &Target) -> Option<usize> {
    match &target.change {
        Change::Saved { tensor, .. } => tensor.shape.first().copied(),
        Change::Update(update, frame) => update.shape()[usize::from(is_by_input(target, frame))],
        Change::Experts(_) => None,
    }
}

/// Whether the tensor's first axis is the update's second, as it is for a table and for a bias.
fn is_by_input(target: &Target, frame: &Frame) -> bool {
    *frame == Frame::Embedding || target.parameter == "bias"
}

fn check_rows(target: &Target, key: &str, found: usize, expected: usize) -> Result<()> {
    ensure!(
        found == expected,
        Mismatch,
        "the adapter's {} has {found} rows, but the base has {expected} for it, in {key}; use the base that the adapter was trained on",
        target.path()
    );
    Ok(())
}

fn cannot(target: &Target, what: &str, key: &str) -> Error {
    error!(
        Unsupported,
        "{} has {what}, and the base stores it rearranged, in {key}, where only plain LoRA can follow; merge the adapter with the tool that trained it",
        target.path()
    )
}

/// The effect of a product of factors, which is `[out, in]`, on one piece of its matrix.
pub fn of_pair(target: &Target, mut pair: Pair, frame: Frame, piece: &Piece) -> Result<Effect> {
    let Transform { take, put, transposed, expert } = piece.transform;
    if let Some(Rows { first, step, count, total, .. }) = take {
        check_rows(target, &piece.key, pair.b.rows, total)?;
        ensure!(count > 0, Mismatch, "the base's {} is empty; use a whole model", piece.key);
        pair.b = pair.b.every_row(first, step).row_range(0..count);
    }
    if let Some(rows) = put {
        check_rows(target, &piece.key, pair.b.rows, rows.count)?;
        pair.slice = Some(rows);
    }
    let (update, region) = (Arc::new(Lora(pair)), expert.map_or(Region::All, Region::Expert));
    Ok(Effect::Update { update, frame, transposed, scale: target.scale, region })
}

/// Some of a tensor's indices along its first axis, as a tensor of the given shape.
pub fn slice(tensor: &Stored, first: usize, shape: &[usize]) -> Arc<Stored> {
    let bytes = tensor.part().bytes() / tensor.shape[0] as u64;
    Arc::new(Stored {
        name: tensor.name.clone(),
        dtype: tensor.dtype,
        shape: shape.into(),
        input: tensor.input.clone(),
        offset: tensor.offset + first as u64 * bytes,
    })
}

/// The effect of a target on one piece of a tensor that the base stores in another form.
pub fn on_piece(target: &Target, piece: &Piece) -> Result<Effect> {
    let (Transform { take, put, transposed, .. }, key) = (piece.transform, &piece.key);
    // Any kind of update can go into consecutive rows, which are worked on as a matrix of their own.
    let region = match (take, put) {
        (None, None) => Some(Region::All),
        (None, Some(rows)) if rows.are_consecutive() && !transposed => {
            check_rows(target, key, rows_of(target).unwrap_or(rows.count), rows.count)?;
            Some(Region::Rows(rows.first..rows.first + rows.count))
        }
        _ => None,
    };
    let scale = target.scale;
    match (&target.change, region) {
        (Change::Update(update, frame), Some(region)) => {
            let is_part = region != Region::All;
            let turns =
                if is_part { is_by_input(target, frame) } else { *frame == Frame::Embedding };
            if update.replaced_rows().is_some() && transposed {
                return Err(cannot(target, update.name(), key));
            }
            let (update, frame) = (update.clone(), frame.clone());
            Ok(Effect::Update { update, frame, transposed: transposed != turns, scale, region })
        }
        (Change::Update(update, frame), None) => {
            let pair = update.plain_lora().ok_or_else(|| cannot(target, update.name(), key))?;
            match frame {
                Frame::Embedding => of_pair(target, pair.t(), Frame::Stored, piece),
                _ => of_pair(target, pair.clone(), frame.clone(), piece),
            }
        }
        (Change::Saved { tensor, is_frozen }, region) => {
            let saved = |tensor| Ok(Effect::Saved { tensor, is_frozen: *is_frozen });
            match (region, take) {
                (Some(Region::All), _) if !transposed => saved(tensor.clone()),
                (Some(region), _) if tensor.dtype.is_real() && tensor.shape.len() <= 2 => {
                    let update = Arc::new(Whole(Matrix::of(tensor)));
                    Ok(Effect::Update { update, frame: Frame::Stored, transposed, scale, region })
                }
                (None, Some(rows)) if rows.are_consecutive() && put.is_none() && !transposed => {
                    check_rows(target, key, rows_of(target).unwrap_or(0), rows.total)?;
                    saved(slice(tensor, rows.first, &[&[rows.count], &tensor.shape[1..]].concat()))
                }
                _ => Err(cannot(target, "a whole tensor", key)),
            }
        }
        (Change::Experts(_), _) => Err(cannot(target, "factors for unknown experts", key)),
    }
}
