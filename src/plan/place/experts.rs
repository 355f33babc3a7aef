//! Places an adapter's factors for a mixture of experts, whatever form the base has them in.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use super::block::MoeBlock;
use super::effect::{self, Effect};
use super::pieces::Piece;
use super::rename;
use super::resolve::Resolver;
use crate::adapter::contents::Contents;
use crate::common::error::{Result, bail};
use crate::common::names;
use crate::family::experts::{CONTAINERS, ExpertLayout, LIST, Projection};
use crate::family::transform::{Expert, Transform};
use crate::io::header::Stored;
use crate::update::factor::pair::Pair;
use crate::update::target::{Change, Experts, Frame, Packing, Target};

type Effects = Vec<(Arc<str>, Effect)>;

/// Places one adapter's expert factors.
pub struct Placer<'a> {
    /// This resolver has no renames, because the caller's are applied before a path is taken apart.
    resolver: &'a Resolver<'a>,
    renames: &'a [rename::Rename],
    adapter: &'a Contents,
    layout: ExpertLayout,
    blocks: RefCell<HashMap<String, Rc<MoeBlock<'a>>>>,
    /// Whether PEFT's products are `[in, out]`, if any expert matrix is oblong and so shows it.
    are_flipped: Option<bool>,
    /// Set once an orientation has been taken for granted that the files do not prove.
    pub has_assumed: Cell<bool>,
}

/// What a target's path names.
struct Named<'a> {
    block: Rc<MoeBlock<'a>>,
    projection: Projection,
    /// The expert, unless the path is that of a stack.
    index: Option<usize>,
}

impl<'a> Placer<'a> {
    pub fn new(
        resolver: &'a Resolver<'a>,
        renames: &'a [rename::Rename],
        adapter: &'a Contents,
    ) -> Self {
        let placer = Self {
            resolver,
            renames,
            adapter,
            layout: ExpertLayout::of(&resolver.index.catalog.config, &resolver.index.conversion),
            blocks: RefCell::default(),
            are_flipped: None,
            has_assumed: Cell::new(false),
        };
        let evidence = adapter.targets.iter().find_map(|target| {
            let experts = stacked_factors(target).filter(|experts| experts.may_be_flipped())?;
            let Named { block, projection, .. } = placer.recognize(target).ok()??;
            let ([out, input], found) = (block.shape(projection)?, experts.pair(0).shape());
            (out != input && (found == [out, input] || found == [input, out]))
                .then_some(found[0] == input)
        });
        Self { are_flipped: evidence, ..placer }
    }

    fn path(&self, target: &Target) -> String {
        rename::apply(self.renames, &target.path()).into_owned()
    }

    fn recognize(&self, target: &Target) -> Result<Option<Named<'a>>> {
        let path = self.path(target);
        let Some((path, projection, index)) = take_apart(&self.layout, &path) else {
            return Ok(None);
        };
        let mut blocks = self.blocks.borrow_mut();
        if !blocks.contains_key(path) {
            blocks.insert(path.into(), Rc::new(MoeBlock::new(self.resolver, &self.layout, path)?));
        }
        Ok(Some(Named { block: blocks[path].clone(), projection, index }))
    }

    /// The effects of a stack of factors, of a whole stack, or of one expert's LoRA that has no weight
    /// of its own in the base. There are none if the base has no such experts.
    pub fn place(&self, target: &Target) -> Result<Effects> {
        self.effects(target).map_err(|error| error.within(target.path()))
    }

    fn effects(&self, target: &Target) -> Result<Effects> {
        let place = |named: &Named, expert, pair: Pair| -> Result<Effects> {
            let pieces = named.block.pieces(named.projection, expert, pair.shape()[0])?;
            pieces.iter().map(|piece| on_piece(target, &pair, piece)).collect()
        };
        let Some(experts) = stacked_factors(target) else {
            return match (&target.change, self.recognize(target)?) {
                (Change::Update(update, _), Some(named @ Named { index: Some(index), .. })) => {
                    let expert = Expert { index, count: None };
                    update
                        .plain_lora()
                        .map_or(Ok(Vec::new()), |it| place(&named, expert, it.clone()))
                }
                (Change::Saved { tensor, is_frozen }, Some(named @ Named { index: None, .. })) => {
                    self.unstack(&named, tensor, *is_frozen)
                }
                _ => Ok(Vec::new()),
            };
        };
        let mut effects = Vec::new();
        if let Some(named @ Named { index: None, .. }) = self.recognize(target)?
            && named.block.has(Projection::Down)
        {
            let is_flipped =
                experts.may_be_flipped() && self.is_flipped(&named.block, named.projection)?;
            for expert in all(experts.count) {
                let pair = experts.pair(expert.index);
                effects.extend(place(&named, expert, if is_flipped { pair.t() } else { pair })?);
            }
        } else if !experts.may_be_flipped()
            && let Some(key) = self.resolver.key(&self.path(target))?
        {
            // mlx-lm trained on a converted base, which has any other stack under the adapter's own
            // name.
            for expert in all(experts.count) {
                let transform = Transform { expert: Some(expert), ..Transform::default() };
                let piece = Piece { key: key.clone(), transform };
                effects.push(on_piece(target, &experts.pair(expert.index), &piece)?);
            }
        }
        Ok(effects)
    }

    /// A whole stack of mlx-lm's, cut into the base's separate experts.
    fn unstack(&self, named: &Named, stack: &Stored, is_frozen: bool) -> Result<Effects> {
        let Named { block, projection, .. } = named;
        let applies = self.adapter.dialect.conventions().names_converted_tensors
            && block.is_separate(*projection);
        let (&[count, rows, cols], true) = (&stack.shape[..], applies) else {
            return Ok(Vec::new());
        };
        let mut effects = Vec::new();
        for expert in all(count) {
            for Piece { key, .. } in block.pieces(*projection, expert, rows)? {
                let tensor = effect::slice(stack, expert.index, &[rows, cols]);
                effects.push((key, Effect::Saved { tensor, is_frozen }));
            }
        }
        Ok(effects)
    }

    /// PEFT changed the orientation of these factors in 0.19.1. Shapes show it unless all are square.
    fn is_flipped(&self, block: &MoeBlock, projection: Projection) -> Result<bool> {
        let is_square = block.shape(projection).is_some_and(|[out, input]| out == input);
        if self.are_flipped.is_some() || !is_square {
            return Ok(self.are_flipped.unwrap_or(false));
        }
        const CHANGE: [usize; 3] = [0, 19, 1];
        let hints = &self.adapter.hints;
        let is_untold = self.layout.is_transposed_unknown_to_peft;
        let is_in_out = is_untold || block.alternates;
        let is_out_in = !is_in_out && block.is_separate(Projection::Down);
        match (hints.peft_version, hints.is_development_build) {
            (Some(version), is_early) if version > CHANGE || (version == CHANGE && !is_early) => {
                self.has_assumed.set(self.has_assumed.get() || block.alternates);
                Ok(is_untold)
            }
            (Some(version), _) if version < CHANGE && is_out_in => Ok(true),
            // Up to 0.18 the product was the transpose of the parameter. 0.19.0 had it otherwise
            // for some classes, depending on the version of transformers, which no file records.
            (version, false) if version < Some([0, 19, 0]) && is_in_out => Ok(false),
            _ => bail!(
                Layout,
                "these experts are square and PEFT before 0.19.1 saved the adapter, so nothing shows which way round its factors go; merge it with the PEFT that trained it"
            ),
        }
    }
}

/// The block, the projection and any expert that a path names.
fn take_apart<'p>(
    layout: &ExpertLayout,
    path: &'p str,
) -> Option<(&'p str, Projection, Option<usize>)> {
    let module = path.strip_suffix(".weight").unwrap_or(path);
    let &(_, projection) = layout.names.iter().find(|(name, _)| *name == names::leaf(module))?;
    let mut outer = names::parent(module);
    let index =
        names::number(names::leaf(outer)).filter(|_| names::leaf(names::parent(outer)) == LIST);
    if index.is_some() {
        outer = names::parent(outer);
    }
    let container = CONTAINERS.iter().find(|container| names::ends_with(outer, container));
    let path = &outer[..outer.len().saturating_sub(container.map_or(0, |it| it.len() + 1))];
    Some((path, projection, index))
}

/// Where the base has each expert of a stack with this name, and this many outputs for each expert.
pub fn find_stack(
    resolver: &Resolver,
    path: &str,
    count: usize,
    outputs: usize,
) -> Option<Vec<Piece>> {
    let layout = ExpertLayout::of(&resolver.index.catalog.config, &resolver.index.conversion);
    let (path, projection, None) = take_apart(&layout, path)? else { return None };
    let block = MoeBlock::new(resolver, &layout, path).ok()?;
    let piece = |expert| block.pieces(projection, expert, outputs).ok()?.pop();
    all(count).map(piece).collect()
}

/// A target's factors, if they are for a whole stack of experts. PEFT's factors for a stack of one
/// look like those for a matrix, so the parameter's name has to show it.
fn stacked_factors(target: &Target) -> Option<Experts> {
    match &target.change {
        Change::Experts(experts) => Some(Experts::clone(experts)),
        Change::Update(update, Frame::Stored) if names::leaf(&target.module) == LIST => {
            let Pair { a, b, .. } = update.plain_lora()?.clone();
            Some(Experts { count: 1, a, b, packing: Packing::RankMajor })
        }
        Change::Update(..) | Change::Saved { .. } => None,
    }
}

fn all(count: usize) -> impl Iterator<Item = Expert> {
    (0..count).map(move |index| Expert { index, count: Some(count) })
}

fn on_piece(target: &Target, pair: &Pair, piece: &Piece) -> Result<(Arc<str>, Effect)> {
    Ok((piece.key.clone(), effect::of_pair(target, pair.clone(), Frame::Stored, piece)?))
}
