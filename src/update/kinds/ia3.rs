//! IA3: each input or each output of a layer is multiplied by a trained gain.

use super::{Kind, Method, Reader};
use crate::common::error::Result;
use crate::io::fields::Fields;
use crate::io::pattern::Modules;
use crate::update::factor::matrix::Matrix;
use crate::update::module::wrong_shape;
use crate::update::reference::{self, Blocks, Reference};
use crate::update::target::{Frame, Presence, Target};
use crate::update::term::Term;
use crate::update::{Axis, Update, Usage};

const GAINS: &str = "ia3_l";

pub const KIND: Kind = Kind {
    method: Method::Ia3,
    peft_type: ("IA3", None),
    tensors: &[GAINS],
    alpha_field: None,
    is_add_on: false,
    reader,
};

fn reader(fields: &mut Fields, stated: Option<Method>) -> Reader {
    fields.ignore(&["init_ia3_weights"]);
    let feedforward = fields.parse("feedforward_modules", Modules::parse);
    Box::new(move |module| {
        let ([gains], path) = (module.take([GAINS])?, module.path);
        let is_listed =
            feedforward.as_ref().map_or(Ok(false), |list| list.matches_loosely(path))?;
        let scales_inputs = match gains.shape[..] {
            [1, cols] if cols > 1 => true,
            [rows, 1] if rows > 1 => false,
            // A convolution's gains have one shape for both sides, so only the config tells.
            [1, channels, ..] if channels == gains.count() && stated.is_some() => is_listed,
            _ => {
                return Err(wrong_shape(&gains, "[out, 1] or [1, in], or to come with its config"));
            }
        };
        let target = |axis, frame| {
            Target::updating(path, Ia3 { gains: Matrix::vector(&gains), axis }, frame, 1.0)
        };
        if scales_inputs {
            return Ok(vec![target(Axis::In, Frame::Flat)]);
        }
        // A bias is one row, so its entries lie along the second axis.
        let bias = Target {
            parameter: "bias".into(),
            presence: Presence::Optional,
            ..target(Axis::In, Frame::Stored)
        };
        Ok(vec![target(Axis::Out, Frame::Flat), bias])
    })
}

#[derive(Debug)]
struct Ia3 {
    gains: Matrix,
    axis: Axis,
}

impl Update for Ia3 {
    fn name(&self) -> &'static str {
        "IA3"
    }

    fn shape(&self) -> [Option<usize>; 2] {
        [Axis::Out, Axis::In].map(|axis| (axis == self.axis).then_some(self.gains.cols))
    }

    fn rank(&self) -> Option<usize> {
        None
    }

    fn tensor(&self) -> &Matrix {
        &self.gains
    }

    fn is_untrained(&self) -> Option<bool> {
        Some(self.gains.is_all(1.0))
    }

    fn term(&self, usage: Usage) -> Result<Term> {
        let gains = self.gains.read(usage.cache)?.values;
        let changes: Vec<_> =
            gains.into_iter().map(|gain| usage.strength * (f64::from(gain) - 1.0)).collect();
        if !usage.is_by_row(self.axis) {
            let taps = usage.cols / changes.len();
            return Ok(Term::ColumnGains((0..usage.cols).map(|col| changes[col / taps]).collect()));
        }
        Ok(Term::per_block(move |block| {
            let gains = block.sums.row_gains().iter_mut();
            gains.zip(&changes[block.rows.clone()]).for_each(|(gain, change)| *gain += change);
            Ok(())
        }))
    }

    fn reference<'a>(&'a self, usage: Usage<'a>, _: Blocks) -> Result<Reference<'a>> {
        let gains = reference::read(&self.gains, usage)?;
        Ok(Box::new(move |rows, old| {
            // One gain covers a whole row, or the taps of one channel in each row.
            let (gains, covered) = if usage.is_by_row(self.axis) {
                (&gains[rows], usage.cols)
            } else {
                (&gains[..], usage.cols / gains.len())
            };
            let runs = old.chunks(covered).zip(gains.iter().cycle());
            Ok(runs.flat_map(|(run, gain)| run.iter().map(move |old| old * gain - old)).collect())
        }))
    }

    fn is_per_channel(&self) -> bool {
        self.axis == Axis::In
    }

    fn fits_transposed(&self, size: usize) -> bool {
        self.gains.cols == size
    }

    fn weight_roundings(&self) -> u8 {
        1
    }
}
