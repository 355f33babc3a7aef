//! Works out which stored tensors hold a matrix that the checkpoint splits, fuses or reorders.

use std::sync::Arc;

use super::resolve::Resolver;
use crate::codec::describe;
use crate::common::error::{Result, bail, error};
use crate::common::names;
use crate::common::part::Shape;
use crate::family::conversion::{Joined, LoadedFrom, Operation};
use crate::family::fused::FusedProjections;
use crate::family::roles;
use crate::family::transform::{Rows, Transform};
use crate::io::json;

/// A stored tensor that holds all or a part of a matrix.
#[derive(Clone)]
pub struct Piece {
    pub key: Arc<str>,
    pub transform: Transform,
}

impl Piece {
    pub fn whole(key: Arc<str>) -> Self {
        Self { key, transform: Transform::default() }
    }
}

/// The rows of each of the adapter's parameters, by path, as far as its tensors show them.
pub type AdapterRows<'a> = &'a dyn Fn(&str) -> Option<usize>;

fn shape(resolver: &Resolver, key: &str) -> Result<Shape> {
    describe(resolver.index.catalog, key).map(|(_, shape)| shape)
}

/// The path of a parameter of another module in the same block.
fn sibling(path: &str, module: &str, parameter: &str) -> String {
    format!("{}.{module}.{parameter}", names::parent(names::parent(path)))
}

/// The fused matrix that holds a projection which the adapter has apart, and its place there.
fn fused_holder(
    resolver: &Resolver,
    path: &str,
) -> Option<(Arc<str>, &'static FusedProjections, usize)> {
    let renamed = super::rename::apply(resolver.renames, path);
    let projection = names::leaf(names::parent(&renamed));
    let (fused, at) = FusedProjections::holding(&resolver.index.catalog.config, projection)?;
    let key = resolver.key(&sibling(path, fused.module, names::leaf(path))).ok()??;
    (!roles::is_in_tower(&key)).then_some((key, fused, at))
}

pub fn is_in_fused(resolver: &Resolver, path: &str) -> bool {
    fused_holder(resolver, path).is_some()
}

/// A tensor that the adapter names, and that the base does not store as one tensor of its own.
pub struct Rearranged<'a> {
    pub resolver: &'a Resolver<'a>,
    /// The adapter's name for it.
    pub path: &'a str,
    /// The axis that counts a matrix's rows: 1 in a stack of experts, and otherwise 0.
    pub row_axis: usize,
    pub adapter_rows: AdapterRows<'a>,
}

impl Rearranged<'_> {
    pub fn pieces(&self, source: &LoadedFrom) -> Result<Vec<Piece>> {
        let joined = match source {
            LoadedFrom::Key(key) => return Ok(vec![Piece::whole(key.clone())]),
            LoadedFrom::Joined(joined) => joined,
        };
        let keys = || joined.inputs.iter().flatten().cloned();
        // Nothing is computed for a tensor in an absent shard.
        if keys().all(|key| self.resolver.index.catalog.is_absent(&key)) {
            return Ok(keys().map(Piece::whole).collect());
        }
        let pieces = match (joined.steps, &Vec::from_iter(keys())[..]) {
            ([Operation::Concatenate { axis }], _) if *axis == self.row_axis => {
                self.parts(joined)?
            }
            (_, [key]) if !joined.inputs[0].is_empty() => {
                let transform = self.transform(joined, key)?;
                transform.map(|transform| vec![Piece { key: key.clone(), transform }])
            }
            _ => None,
        };
        pieces.ok_or_else(|| {
            error!(
                Unsupported,
                "transformers computes {} from {} in a way that lorafuse cannot undo; merge the adapter with PEFT",
                self.path,
                keys().next().unwrap_or_default()
            )
        })
    }

    fn rows(&self, key: &str) -> Result<usize> {
        Ok(shape(self.resolver, key)?.get(self.row_axis).copied().unwrap_or(0))
    }

    /// The pieces of a matrix that is the rows of several tensors, one after another.
    fn parts(&self, joined: &Joined) -> Result<Option<Vec<Piece>>> {
        if joined.inputs.iter().any(Vec::is_empty) {
            return Ok(None);
        }
        let mut keys = Vec::new();
        for mut numbered in joined.inputs.iter().cloned() {
            // The keys differ only in a number, so this puts `shard_10` after `shard_9`.
            numbered.sort_by_key(|key| (key.len(), key.clone()));
            keys.extend(numbered);
        }
        let counts: Vec<_> = keys.iter().map(|key| self.rows(key)).collect::<Result<_>>()?;
        let (total, mut end) = (counts.iter().sum(), 0);
        let piece = |(key, count)| {
            end += count;
            let take = Some(Rows::range(end - count, count, total));
            Piece { key, transform: Transform { take, ..Transform::default() } }
        };
        Ok(Some(keys.into_iter().zip(counts).map(piece).collect()))
    }

    /// Follows the steps from one stored tensor. Gives `None` if one of them cannot be undone.
    fn transform(&self, joined: &Joined, key: &str) -> Result<Option<Transform>> {
        let (total, parts) = (self.rows(key)?, joined.outputs.len());
        let (mut rows, mut transposed) = (Rows::range(0, total, total), false);
        for step in joined.steps {
            let is_rows = |axis: &usize| *axis == self.row_axis && !transposed;
            let is_in_order = rows.are_consecutive() && !transposed;
            match step {
                // It has only one input, so there are no scales.
                Operation::Dequantize => {}
                Operation::Transpose { axes } if *axes == [self.row_axis, self.row_axis + 1] => {
                    transposed = !transposed;
                }
                Operation::Deinterleave { axis } if is_rows(axis) && is_in_order => {
                    rows.interleaved = Some(self.run(key, rows.count, 1)?);
                }
                Operation::DeinterleaveHeads { heads, only } if is_in_order => {
                    let name = &joined.outputs[joined.output];
                    if only.as_ref().is_none_or(|only| only.iter().any(|it| name.contains(it))) {
                        rows.interleaved =
                            Some(self.run(key, rows.count, self.heads(heads, key)?)?);
                    }
                }
                Operation::Chunk { axis } if is_rows(axis) && is_in_order && total % parts == 0 => {
                    rows = Rows::range(joined.output * (total / parts), total / parts, total);
                }
                Operation::Chunk { axis }
                    if is_rows(axis) && rows.interleaved == Some(total) && parts == 2 =>
                {
                    rows = Rows::half(joined.output == 1, true, total);
                }
                Operation::Split { axis } if is_rows(axis) && is_in_order => {
                    let modules = joined.outputs.iter().map(|it| names::leaf(names::parent(it)));
                    rows = self.projection(key, &Vec::from_iter(modules), joined.output)?;
                }
                Operation::Truncate if is_in_order => {
                    rows.count = (self.adapter_rows)(self.path).map_or(total, |own| own.min(total));
                }
                Operation::Stack
                | Operation::Concatenate { .. }
                | Operation::Chunk { .. }
                | Operation::Split { .. }
                | Operation::Transpose { .. }
                | Operation::TransposeIfNeeded
                | Operation::Deinterleave { .. }
                | Operation::DeinterleaveHeads { .. }
                | Operation::Truncate
                | Operation::Unsupported => return Ok(None),
            }
        }
        let put = Some(rows).filter(|rows| *rows != Rows::range(0, total, total));
        Ok(Some(Transform { put, transposed, ..Transform::default() }))
    }

    /// The length of each of the runs that interleaved rows fall into.
    fn run(&self, key: &str, rows: usize, runs: usize) -> Result<usize> {
        let run =
            rows.checked_div(runs).filter(|run| *run > 0 && run % 2 == 0 && run * runs == rows);
        run.ok_or_else(|| {
            error!(
                InvalidCheckpoint,
                "the base's {key} has {rows} rows for {}, which do not make {runs} runs of an even length; use the model's own config",
                self.path
            )
        })
    }

    /// The number of heads in this field of the config. A model that is all tower has it at the top.
    fn heads(&self, field: &str, key: &str) -> Result<usize> {
        let config = self.resolver.index.catalog.config.fields()?;
        let level = config.map(|config| {
            config.get(names::parent(field)).and_then(|it| it.as_object()).unwrap_or(config)
        });
        let heads = level.and_then(|level| json::count(level.get(names::leaf(field))?));
        heads.ok_or_else(|| {
            error!(
                Unsupported,
                "the order of the rows of {key} depends on {field}, which the base's config does not state; add it there"
            )
        })
    }

    /// The place of a projection that the model itself has only as rows of a fused one.
    pub fn in_fused(&self) -> Result<Option<Piece>> {
        let Some((key, fused, at)) = fused_holder(self.resolver, self.path) else {
            return Ok(None);
        };
        if self.resolver.index.catalog.is_absent(&key) {
            return Ok(Some(Piece::whole(key)));
        }
        let modules: Vec<_> = fused.projections.iter().map(|(name, _)| *name).collect();
        let put = Some(self.projection(&key, &modules, at)?);
        Ok(Some(Piece { key, transform: Transform { put, ..Transform::default() } }))
    }

    /// The rows of one of several projections that a tensor holds one after another. The base's
    /// other shapes may give their sizes. If not, the adapter must have every projection before
    /// this one, or every projection after it.
    fn projection(&self, key: &str, modules: &[&str], at: usize) -> Result<Rows> {
        let total = self.rows(key)?;
        let inputs_of = |module: &str| {
            let key = self.resolver.key(&sibling(self.path, module, "weight")).ok()??;
            shape(self.resolver, &key).ok()?.get(1).copied()
        };
        if let Some(sizes) =
            FusedProjections::of_projections(modules).and_then(|it| it.sizes(total, inputs_of))
        {
            return Ok(Rows::range(sizes[..at].iter().sum(), sizes[at], total));
        }
        let rows = |module: &&str| (self.adapter_rows)(&sibling(self.path, module, "weight"));
        let sum = |modules: &[&str]| modules.iter().map(rows).sum::<Option<usize>>();
        let first = match (sum(&modules[..at]), sum(&modules[at..])) {
            (Some(before), Some(after)) => (before + after == total).then_some(before),
            (Some(before), None) => Some(before),
            (None, after) => after.and_then(|after| total.checked_sub(after)),
        };
        match first.zip(rows(&modules[at])) {
            Some((first, count)) if first + count <= total => Ok(Rows::range(first, count, total)),
            _ => bail!(
                Unsupported,
                "{} covers only some rows of the base's {key}, and the shapes do not show which; merge the adapter with the tool that trained it",
                self.path
            ),
        }
    }
}
