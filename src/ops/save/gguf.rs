//! Writes an adapter for llama.cpp. It is the plan for a GGUF base, with each weight's updates left
//! as two factors, so it has the names, the order of rows and the scales that a fusion would use.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::{Options, SaveReport};
use crate::adapter::info::AdapterInfo;
use crate::adapter::{self, Member, ReadOptions};
use crate::codec::{Storage, describe, ggml};
use crate::common::dtype::DType;
use crate::common::error::{IoContext, Problems, Result, bail, ensure, error};
use crate::common::{limits, names, options};
use crate::dialect::gguf::{FACTORS, metadata};
use crate::family::gguf::{EMBEDDING, HEAD, stated, takes_factors};
use crate::family::roles;
use crate::io::gguf::{self, Tensor};
use crate::io::staging::{Destination, Kind, Rule, Staging, disk};
use crate::plan::step::{Edit, Step};
use crate::plan::{self, Plan, planner};
use crate::update::factor::cache::Cache;
use crate::update::factor::dense::{Dense, add_scaled};
use crate::update::target::Change;
use crate::update::term::{Product, Term};

const ADAPTER: Kind = Kind::file("a GGUF adapter", gguf::EXTENSION, |path| {
    let contents = adapter::open(path, &ReadOptions::new()).ok()?;
    contents.hints.converted_to.map(|_| Vec::new())
});

/// The products that are added to one weight, which may be a stack of experts.
struct Factors<'a> {
    step: &'a Step,
    /// For each matrix of the stack.
    edits: Vec<Vec<&'a Edit>>,
    rank: usize,
}

impl<'a> Factors<'a> {
    /// `None` if nothing is added. A replacement is a frozen copy here, and is left out.
    fn of(step: &'a Step, plan: &Plan) -> Result<Option<Self>> {
        let key = &step.name;
        let origin = if plan.base.has(key) { key } else { EMBEDDING };
        ensure!(
            describe(&plan.base, origin)?.1 == step.shape,
            Unsupported,
            "the adapter resizes {key}, which a GGUF adapter cannot do; fuse the adapter instead"
        );
        let count = if let [count, _, _] = step.shape[..] { count } else { 1 };
        let mut edits = vec![Vec::new(); count];
        for edit in step.edits.iter().filter(|edit| !edit.update.replaces_weight()) {
            ensure!(
                edit.update.is_product() && step.shape.len() > 1 && takes_factors(key),
                Unsupported,
                "{key} has {}, which llama.cpp does not apply there; fuse the adapter instead",
                edit.update.name()
            );
            edits[edit.rows.start / (step.rows() / count)].push(edit);
        }
        let rank_of = |edits: &Vec<&Edit>| edits.iter().filter_map(|it| it.update.rank()).sum();
        let rank = edits.iter().map(rank_of).max().unwrap_or(0);
        let acts_on_tied_head = !plan.base.has(HEAD)
            && (&**key == HEAD || (&**key == EMBEDDING && !plan.report.is_untied));
        ensure!(
            rank == 0 || !acts_on_tied_head,
            Unsupported,
            "the adapter changes the head, which is tied to {EMBEDDING}, and llama.cpp would apply its factors to the embedding alone; fuse the adapter instead"
        );
        ensure!(
            rank <= limits::RANK,
            Limit,
            "the saved rank would be {rank}, past the limit of {}; blend fewer adapters",
            limits::RANK
        );
        Ok((rank > 0).then_some(Self { step, edits, rank }))
    }

    /// llama.cpp looks rows up in the embedding's `a`, so both of its factors end in the rank.
    fn is_embedding(&self) -> bool {
        &*self.step.name == EMBEDDING
    }

    /// The table's entries for `a` and `b`, with their sizes.
    fn tensors(&self) -> impl Iterator<Item = (Tensor, u64)> {
        let (stack, matrix) = self.step.shape.split_at(self.step.shape.len() - 2);
        let (left, right) = ([matrix[0], self.rank], [self.rank, matrix[1]]);
        let shapes = if self.is_embedding() { [left, [right[1], right[0]]] } else { [right, left] };
        FACTORS.into_iter().zip(shapes).map(move |(role, shape)| {
            let (shape, storage) = ([stack, &shape].concat(), Storage::dense(DType::F32));
            let (bytes, type_id) = (storage.bytes(&shape), ggml::id(storage).unwrap_or_default());
            let name = names::join(&self.step.name, role);
            (Tensor { name, type_id, shape: shape.into(), offset: 0 }, bytes)
        })
    }

    /// `a` and `b` of one matrix, such that llama.cpp's scale of `alpha / rank` makes them right.
    fn values(&self, edits: &[&Edit], alpha: usize) -> Result<[Dense; 2]> {
        let (height, cols) = (self.step.rows() / self.edits.len(), self.step.cols);
        let (mut lefts, mut rights) =
            (Dense::zeros(height, self.rank)?, Dense::zeros(self.rank, cols)?);
        let (cache, mut filled) = (Cache::default(), 0);
        for edit in edits {
            let Term::Product(Product { left, right, scale }) =
                edit.update.term(edit.usage(cols, &cache))?
            else {
                unreachable!("only products are kept");
            };
            let (left, first) = (left.rows(0..edit.rows.len(), &cache)?, edit.rows.start % height);
            let scale = scale * (self.rank as f32 / alpha as f32);
            for row in 0..left.rows {
                add_scaled(&mut lefts.row_mut(first + row)[filled..], scale, left.row(row));
            }
            rights.values[filled * cols..][..right.values.len()].copy_from_slice(&right.values);
            filled += right.rows;
        }
        let key = &self.step.name;
        ensure!(
            lefts.values.iter().all(|it| it.is_finite()),
            NotFinite,
            "the factors for {key} overflow; check the scale"
        );
        Ok(if self.is_embedding() { [lefts, rights.transposed()?] } else { [rights, lefts] })
    }
}

/// Refuses trained tensors, and returns a warning for copies of the base's embedding and head,
/// which PEFT saves unasked.
fn check_whole_tensors(members: &[Member]) -> Result<Option<String>> {
    let mut warning = None;
    for target in members.iter().flat_map(|member| &member.contents.targets) {
        let (Change::Saved { is_frozen, .. }, path) = (&target.change, target.path()) else {
            continue;
        };
        ensure!(
            *is_frozen
                && (roles::is_token_embedding(&target.module) || roles::is_head(&target.module)),
            Unsupported,
            "{path} is a whole tensor, which a GGUF adapter cannot hold; fuse the adapter instead"
        );
        warning = Some(format!(
            "the adapter's copy of {path} was left out; if training began from other values than the base's, as it does with new tokens, fuse the adapter instead"
        ));
    }
    Ok(warning)
}

pub fn save(
    members: &[Member],
    info: &AdapterInfo,
    path: &Path,
    options: &Options,
) -> Result<SaveReport> {
    let with_architecture =
        options.base.as_ref().and_then(|it| Some((it, stated(&it.catalog().config)?)));
    let Some((base, architecture)) = with_architecture else {
        bail!(
            InvalidArgument,
            "a GGUF adapter follows the names and the order of rows of its base; give the base's GGUF file with {}",
            options::model_for_saving()
        );
    };
    let name = path
        .file_name()
        .ok_or_else(|| error!(Destination, "{} does not name a file", path.display()))?;
    let rule = Rule { kind: ADAPTER, files: vec![name.into()], overwrite: options.overwrite };
    let destination = Destination::new(path, rule)?;
    let adapters = members.iter().map(|member| member.contents.tensors[0].input.path());
    adapters
        .chain(base.inputs.iter().map(|it| &**it))
        .try_for_each(|it| destination.check_spares(it))?;
    destination.check_is_free()?;

    let mut warnings = Vec::from_iter(check_whole_tensors(members)?);
    let (renames, tokenizer) = (options.renames.clone(), options.tokenizer.clone());
    let planning = plan::options::Options { renames, tokenizer, ..Default::default() };
    let plan = planner::plan(&planning, members.into(), vec![info.clone()], base.catalog())?;
    let lost = |change| {
        format!("a GGUF adapter cannot hold this change, which a fusion would make: {change}")
    };
    warnings.extend(plan.report.config_changes.iter().map(lost));
    let mut problems = Problems::default();
    let changed = plan.steps.iter().filter(|step| !step.changes_nothing());
    let all: Vec<_> = changed.filter_map(|step| problems.keep(Factors::of(step, &plan))?).collect();
    problems.finish()?;
    let Some(rank) = all.iter().map(|factors| factors.rank).max() else {
        bail!(Unsupported, "the adapter has no low-rank factors; fuse it instead");
    };

    let mut tensors: Vec<_> = all.iter().flat_map(Factors::tensors).collect();
    let (header, bytes) = gguf::write(&metadata(architecture, rank as f32), &mut tensors);
    let staging = Staging::begin(&destination)?;
    staging.check_room(bytes)?;
    let path = staging.folder().join(name);
    let file = File::create_new(&path).or_cannot("write", &path)?;
    disk::allocate(&file, bytes)
        .and_then(|()| file.write_all_at(&header, 0))
        .or_cannot("write", &path)?;
    for (factors, places) in all.iter().zip(tensors.chunks(2)) {
        for (index, edits) in factors.edits.iter().enumerate() {
            options.run.proceed()?;
            for (factor, (tensor, _)) in factors.values(edits, rank)?.iter().zip(places) {
                let values: &[u8] = bytemuck::cast_slice(&factor.values);
                let offset = tensor.offset + (header.len() + index * values.len()) as u64;
                file.write_all_at(values, offset).or_cannot("write", &path)?;
            }
        }
    }
    disk::flush(&file).or_cannot("write", &path)?;
    options.run.proceed()?;
    warnings.extend(staging.publish()?.finish());
    let warnings = [plan.report.warnings.marked(), &warnings].concat().into();
    Ok(SaveReport {
        modules: all.len(),
        rank,
        bytes,
        warnings,
        approximations: Vec::new(),
        whole: Vec::new(),
    })
}
