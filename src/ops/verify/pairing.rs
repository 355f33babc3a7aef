//! Finds each weight of a plan in a fused checkpoint, which another tool may have rearranged.

use std::collections::{BTreeMap, BTreeSet};

use super::compare::Comparison;
use super::outcome::{Finding, FindingKind as Kind};
use super::portion::Portion;
use super::restacked::Restacked;
use super::weight::Weight;
use crate::catalog::Form;
use crate::codec::{dense_view, traces, weight_of};
use crate::common::error::Result;
use crate::common::{limits, names};
use crate::container::Checkpoint;
use crate::family::conv1d::is_projection;
use crate::family::{mlx_conversion, roles};
use crate::plan::Plan;
use crate::plan::place::form::form_of;
use crate::plan::place::layout::Layout;
use crate::plan::place::layout::LayoutGuard;
use crate::plan::place::resolve::Index;
use crate::plan::step::{Edit, Source, Step};
use crate::plan::tying::Ties;

/// What models compute when they start. Old checkpoints store these, and tools drop them.
const BUFFERS: [&str; 8] = [
    "attn.bias",
    "attention.bias",
    "crossattention.bias",
    "masked_bias",
    "causal_mask",
    "rotary_emb.inv_freq",
    "position_ids",
    "token_type_ids",
];

#[derive(Default)]
pub struct Pairing<'a> {
    pub comparisons: Vec<Comparison<'a>>,
    pub findings: Vec<Finding>,
    /// Those that only one side stores.
    pub buffers: Vec<String>,
    /// The untouched tensors that conversion to MLX dropped.
    pub left_out: Vec<String>,
}

#[derive(Clone, Copy)]
struct Models<'a> {
    base: &'a Checkpoint,
    fused: &'a Checkpoint,
    /// Whether the fused model is in mlx-lm's form, and the base is not.
    was_converted: bool,
    /// Whether just one of them stores Conv1D weights as `[in, out]`.
    differ_in_layout: bool,
}

impl<'a> Pairing<'a> {
    pub fn of(plan: &'a Plan, base: &'a Checkpoint, fused: &'a Checkpoint) -> Result<Self> {
        let views = [base.catalog(), fused.catalog(), &plan.base].map(dense_view);
        let [of_base, catalog, planned] = views.each_ref().map(|view| &**view);
        let was_converted =
            [of_base, catalog].map(form_of) == [Some(Form::Original), Some(Form::Mlx)];
        let is_conv1d = |catalog| LayoutGuard::of(catalog).layout() == Layout::Conv1d;
        let differ_in_layout = is_conv1d(of_base) != is_conv1d(catalog);
        let models = Models { base, fused, was_converted, differ_in_layout };
        let mut pairing = Self::default();
        // A plan carries an untouched quantized weight as three tensors.
        let steps = plan.steps.iter().filter(|step| weight_of(planned, &step.name) == *step.name);
        let steps: BTreeMap<_, _> = steps.map(|step| (&*step.name, step)).collect();
        let mut unclaimed: BTreeSet<_> = catalog
            .names()
            .filter(|key| weight_of(catalog, key) == *key && !steps.contains_key(key))
            .filter(|key| !(plan.is_stage() && catalog.is_absent(key)))
            .collect();
        let index = Index::new(catalog);
        let mut find = |name: &str| {
            if steps.contains_key(name) && catalog.has(name) {
                return Some(name.to_owned());
            }
            let key = index.resolver().key(name).ok().flatten()?;
            unclaimed.remove(&*key).then(|| key.to_string())
        };

        // A tied tensor may be stored under its leader's name alone, or under both.
        let ties = Ties::of(planned);
        let leaders: BTreeMap<_, _> = ties.followers().filter(|_| !plan.report.is_untied).collect();
        let mut missing = BTreeMap::new();
        for (name, step) in &steps {
            match find(name) {
                Some(key) => pairing.add(name, step, models, &key, None)?,
                None if leaders.contains_key(name) => {}
                None => _ = missing.insert(*name, *step),
            }
        }
        for (name, leader) in leaders.iter().filter(|(name, _)| !steps.contains_key(*name)) {
            if let Some(step) = steps.get(leader)
                && let Some(key) = find(name)
            {
                pairing.add(name, step, models, &key, None)?;
            }
        }
        let mut restacked = Restacked::find(planned, &missing, catalog, &mut unclaimed);
        // A model that keeps its towers must keep all of them.
        let has_towers = catalog.names().any(roles::is_in_tower);
        for (name, step) in missing {
            let may_be_left_out = || {
                mlx_conversion::leaves_out(&plan.base.config, name)
                    && !(has_towers && roles::is_in_tower(name))
            };
            let (portions, is_whole) = restacked.take(step);
            if traces::is_trace(planned, name) && !traces::is_trace(catalog, name) {
                // The fused model is dense, or is in another tool's format.
            } else if portions.is_empty() && step.edits.is_empty() && is_buffer(name, &step.shape) {
                pairing.buffers.push(name.into());
            } else if was_converted && is_bystander(step) && may_be_left_out() {
                pairing.left_out.push(name.into());
            } else if !is_whole {
                let part = if portions.is_empty() { "" } else { " in part" };
                let what = format!("is missing{part} from the fused checkpoint");
                pairing.findings.push(Finding::new(Kind::MissingTensor, name, what));
            }
            for portion in portions {
                pairing.add(name, step, models, &portion.key.clone(), Some(portion))?;
            }
        }
        for key in unclaimed {
            let shape = catalog.shape(key).unwrap_or_default();
            if is_buffer(key, shape) || traces::is_trace(catalog, key) {
                pairing.buffers.push(key.into());
            } else {
                let what = "comes from neither the base nor an adapter";
                pairing.findings.push(Finding::new(Kind::ExtraTensor, key, what));
            }
        }
        Ok(pairing)
    }

    /// Compares a weight, or a portion of it, with the fused model's `key`.
    fn add(
        &mut self,
        name: &str,
        step: &'a Step,
        Models { base, fused: checkpoint, was_converted, differ_in_layout }: Models<'a>,
        key: &str,
        portion: Option<Portion>,
    ) -> Result<()> {
        let (source, replaced) = match &step.source {
            Source::Base(origin) => (Weight::open(base, origin)?, None),
            Source::Saved(tensor) => (Weight::dense(tensor), Weight::open(base, &step.name).ok()),
        };
        let mut refuse = |kind, what: String| {
            self.findings.push(Finding::new(kind, name, what));
            Ok(())
        };
        let mut fused = match Weight::open(checkpoint, key) {
            Ok(fused) => fused,
            Err(error) => {
                return refuse(Kind::NotCompared, format!("cannot be read: {}", error.marked()));
            }
        };
        let is_flipped = is_projection(name)
            && portion.is_none()
            && source.shape.len() == 2
            && step.rows() > 0
            && differ_in_layout;
        // The comparison is done in the fused weight's orientation, since its quantization groups
        // lie along its rows.
        let orient = |weight: Weight<'a>| if is_flipped { weight.transposed() } else { weight };
        let (source, replaced) = (orient(source), replaced.map(orient));
        if was_converted && mlx_conversion::keeps_order(&source.shape, &fused.shape) {
            fused.shape = source.shape.clone();
        }
        if source.shape != fused.shape && portion.is_none() {
            let what = format!("is {:?}, and should be {:?}", fused.shape, source.shape);
            return refuse(Kind::WrongShape, what);
        }
        let is_grouped = source.storage.is_quantized() || fused.storage.is_quantized();
        let cols = match (&portion, source.shape.last()) {
            (Some(portion), _) => portion.cols,
            (_, Some(cols)) if is_flipped || (is_grouped && step.edits.is_empty()) => *cols,
            _ => step.cols,
        }
        .max(1);
        if cols > limits::ROW_LENGTH || (is_flipped && step.shape[1] > limits::ROW_LENGTH) {
            return refuse(Kind::NotCompared, "has rows past the limit on their length".into());
        }

        let Some(edits) = portion.as_ref().map_or(Some(step.edits.clone()), |it| it.edits(step))
        else {
            let what = format!(
                "is rearranged into {key}, where its update cannot be followed; verify the merge before it is converted"
            );
            return refuse(Kind::NotCompared, what);
        };
        let all = 0..source.shape.iter().product::<usize>() / cols;
        let rows = portion.as_ref().map_or(all, Portion::rows);
        let whole = Comparison {
            name: name.into(),
            base,
            is_bystander: is_bystander(step),
            has_gained_one: was_converted
                && mlx_conversion::adds_one(&base.catalog().config, name, &step.shape),
            portion,
            edits: Vec::new(),
            source,
            replaced,
            fused,
            rows: rows.clone(),
            cols,
        };
        if is_flipped || rows.is_empty() {
            let edits = edits.iter().map(|edit| Edit { rows: rows.clone(), ..edit.clone() });
            self.comparisons
                .push(Comparison { edits: edits.collect(), ..whole }.with_edits_flipped());
            return Ok(());
        }
        // Each expert is judged alone, or one that was skipped would vanish among the others.
        let boundaries = edits.iter().flat_map(|edit| [edit.rows.start, edit.rows.end]);
        let boundaries = boundaries.filter(|row| rows.contains(row)).chain([rows.start, rows.end]);
        let boundaries = Vec::from_iter(boundaries.collect::<BTreeSet<_>>());
        for run in boundaries.windows(2) {
            let edits = edits.iter().filter(|edit| edit.rows.contains(&run[0])).cloned();
            let (rows, edits) = (run[0]..run[1], edits.collect());
            self.comparisons.push(Comparison { rows, edits, ..whole.clone() });
        }
        Ok(())
    }
}

fn is_bystander(step: &Step) -> bool {
    step.edits.is_empty() && matches!(step.source, Source::Base(_))
}

fn is_buffer(key: &str, shape: &[usize]) -> bool {
    // GPT-2 calls its attention mask `bias`. The mask has four axes, and a layer's real bias has
    // one.
    BUFFERS.iter().any(|end| names::ends_with(key, end))
        && (names::leaf(key) != "bias" || shape.len() == 4)
}
