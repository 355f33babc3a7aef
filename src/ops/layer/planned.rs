//! A plan's updates as layers, by the base's names.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::Layer;
use crate::common::error::{Problems, Result, bail, ensure, error};
use crate::family::conv1d;
use crate::plan::Plan;
use crate::plan::place::layout::Layout;
use crate::plan::step::{Edit, Source, Step};
use crate::update::factor::cache::Cache;
use crate::update::factor::dense::Dense;
use crate::update::factor::sum::{self, Summand};

/// The update of every weight of a model, to be applied without fusing. Cloning is cheap.
///
/// [`Plan::layers`](crate::Plan::layers) makes it.
#[derive(Clone, Debug)]
pub struct Layers(Arc<BTreeMap<Arc<str>, Updates>>);

#[derive(Debug)]
enum Updates {
    None,
    Matrix(Layer),
    /// One for each matrix of a stack.
    Experts(Vec<Option<Layer>>),
}

impl Layers {
    pub(crate) fn of(plan: &Plan) -> Result<Self> {
        ensure!(
            !plan.report.is_untied,
            Unsupported,
            "the adapter changes the token embedding and the head in different ways, but the base has one tensor for both; fuse the adapter, or plan against a base in which they are untied"
        );
        let (mut weights, mut problems, cache) =
            (BTreeMap::new(), Problems::default(), Cache::default());
        for step in &plan.steps {
            let updates = updates(plan, step, &cache).map_err(|error| error.about(&step.name));
            weights.extend(problems.keep(updates).map(|updates| (step.name.clone(), updates)));
        }
        problems.finish().map(|()| Self(Arc::new(weights)))
    }

    /// The update of the base's weight of this name, or `None` if no adapter changes it.
    ///
    /// It is an error if the model, or the plan's stage, has no such weight, so a misspelled name
    /// cannot pass for an unadapted one. An adapted stack of experts needs [`expert`](Self::expert).
    pub fn get(&self, name: &str) -> Result<Option<&Layer>> {
        match self.updates(name)? {
            Updates::None => Ok(None),
            Updates::Matrix(layer) => Ok(Some(layer)),
            Updates::Experts(_) => bail!(
                InvalidArgument,
                "{name} is a stack of experts, which have an update each; use Layers::expert"
            ),
        }
    }

    /// The same for one matrix of a weight whose first axis counts experts. The layer's outputs
    /// are the weight's second axis, and its inputs are the third.
    pub fn expert(&self, name: &str, index: usize) -> Result<Option<&Layer>> {
        match self.updates(name)? {
            Updates::None => Ok(None),
            Updates::Matrix(_) => {
                bail!(InvalidArgument, "{name} is not a stack of experts; use Layers::get")
            }
            Updates::Experts(all) => all.get(index).map(Option::as_ref).ok_or_else(|| {
                error!(
                    InvalidArgument,
                    "{name} has {} experts, so none is number {index}",
                    all.len()
                )
            }),
        }
    }

    fn updates(&self, name: &str) -> Result<&Updates> {
        self.0.get(name).ok_or_else(|| {
            error!(
                InvalidArgument,
                "the planned model has no weight {name}; give a name from its catalog, in the plan's stage if it has one"
            )
        })
    }
}

fn updates(plan: &Plan, step: &Step, cache: &Cache) -> Result<Updates> {
    let name = &step.name;
    ensure!(
        matches!(&step.source, Source::Base(source) if source == name),
        Unsupported,
        "the adapter has a whole tensor for {name}, which cannot be applied unfused; fuse the adapter"
    );
    if step.edits.is_empty() {
        return Ok(Updates::None);
    }
    for Edit { update, .. } in &step.edits {
        ensure!(
            update.plain_lora().is_some(),
            Unsupported,
            "the change to {name} is {}, and only plain LoRA can be applied unfused; fuse the adapter",
            update.name()
        );
    }
    match step.shape[..] {
        [rows, _] => {
            // MLX and llama.cpp quantize a Conv1D only once it is `[out, in]`.
            let is_conv1d = plan.report.layout == Layout::Conv1d
                && conv1d::is_projection(name)
                && (!step.from.is_quantized() || step.from.scaled().is_some());
            Ok(layer(step, 0..rows, is_conv1d, cache)?.map_or(Updates::None, Updates::Matrix))
        }
        // A convolution may have three axes too, but its update spans the first.
        [count, rows, cols]
            if cols == step.cols && step.edits.iter().all(|edit| edit.rows.len() == rows) =>
        {
            let expert = |at| layer(step, at * rows..(at + 1) * rows, false, cache);
            (0..count).map(expert).collect::<Result<_>>().map(Updates::Experts)
        }
        _ => bail!(
            Unsupported,
            "{name} is {:?}, and only a matrix can be adapted unfused; fuse the adapter",
            step.shape
        ),
    }
}

/// The sum of the edits of some stored rows. They count the outputs, unless the weight is `[in, out]`.
fn layer(step: &Step, rows: Range<usize>, is_in_out: bool, cache: &Cache) -> Result<Option<Layer>> {
    let edits = step.edits.iter().filter(|edit| rows.contains(&edit.rows.start));
    let summands = edits.filter_map(|edit| {
        let pair = edit.update.plain_lora()?.clone();
        Some((edit, Summand { pair, scale: edit.scale * edit.strength }))
    });
    let summands: Vec<_> = summands.collect();
    let rank = summands.iter().map(|(_, summand)| summand.pair.rank()).sum();
    if rank == 0 {
        return Ok(None);
    }
    let scale = sum::common_scale(summands.iter().map(|(_, summand)| summand));
    // Both have a row for each rank.
    let (mut by_row, mut by_col) =
        (Dense::zeros(rank, rows.len())?, Dense::zeros(rank, step.cols)?);
    let mut filled = 0;
    for (edit, summand) in &summands {
        let (left, right) = summand.pair.read(edit.transposed, cache)?;
        let left = left.transposed()?;
        for k in 0..right.rows {
            let own = &mut by_row.row_mut(filled + k)[edit.rows.start - rows.start..];
            for (scaled, value) in own.iter_mut().zip(left.row(k)) {
                *scaled = (f64::from(*value) * summand.scale / scale) as f32;
            }
            by_col.row_mut(filled + k).copy_from_slice(right.row(k));
        }
        filled += right.rows;
    }
    ensure!(
        by_row.values.iter().all(|value| value.is_finite()),
        NotFinite,
        "the factors for {} times their scales are not finite; use smaller scales",
        step.name
    );
    let (a, b) = if is_in_out { (by_row, by_col) } else { (by_col, by_row) };
    Layer::of(&a.values, &b, scale as f32).map(Some)
}
