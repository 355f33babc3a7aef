//! Finds, for every target of every adapter, the weight of the base that it changes.

mod block;
pub mod components;
pub mod effect;
pub mod experts;
pub mod form;
pub mod layout;
mod misfits;
mod moved;
pub mod pieces;
pub mod rename;
pub mod resolve;
pub mod root;
pub mod views;

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use super::stack::Stack;
use crate::adapter::Member;
use crate::adapter::contents::Contents;
use crate::catalog::Catalog;
use crate::codec::{is_quantized, weight_of};
use crate::common::error::{Error, Problems, Result, bail, ensure};
use crate::common::names;
use crate::family::conversion::LoadedFrom;
use crate::family::diffusion;
use crate::family::rescaled::{self, Layer, Rescaled};
use crate::family::roles;
use crate::update::target::{Change, Frame, Presence, Target};
use components::{Components, Located};
pub use effect::Effect;
use effect::Region;
use experts::Placer;
use form::FormGuard;
use layout::{Conv1dPolicy, LayoutGuard};
use misfits::Misfits;
use pieces::Rearranged;
use rename::Rename;
use resolve::{Index, Resolver};

#[derive(Clone)]
pub struct Placed {
    /// An index into the fusion's members.
    pub adapter: usize,
    /// The adapter's name for the parameter.
    pub path: Arc<str>,
    pub effect: Effect,
}

/// By the key of the weight in the result.
pub type Placements = BTreeMap<Arc<str>, Vec<Placed>>;

pub struct Placing<'a> {
    pub index: &'a Index<'a>,
    /// The base as it is stored, where the index has the model that it was quantized from.
    pub stored: &'a Catalog,
    pub renames: &'a [Rename],
    pub layout_guard: LayoutGuard<'a>,
    pub policy: Conv1dPolicy,
    pub stack: Option<&'a Stack>,
    /// Whether a key that the catalog lacks is another stage's, or in a shard that is absent.
    pub is_elsewhere: &'a dyn Fn(&str) -> bool,
    /// Whether the base's format keeps a vision or audio tower in a file of its own, as GGUF does.
    pub has_towers_apart: bool,
    pub warnings: BTreeSet<String>,
}

/// One adapter, with all that is needed to place its targets.
struct Matching<'a> {
    /// Its index among the fusion's members.
    number: usize,
    contents: &'a Contents,
    resolver: &'a Resolver<'a>,
    experts: Placer<'a>,
    form: &'a FormGuard<'a>,
    rescaled: Rescaled<'a>,
    /// The rows of each target, by path. Few models need this.
    rows: OnceCell<HashMap<String, Option<usize>>>,
}

/// The stored tensors that a target changes, and how, or `None` if the base does not have them.
type Found = Option<Vec<(Arc<str>, Effect)>>;

impl Placing<'_> {
    pub fn place(&mut self, members: &[Member], problems: &mut Problems) -> Placements {
        let (mut placements, catalog) = (Placements::new(), self.index.catalog);
        let form = FormGuard::of(catalog);
        let components = OnceCell::new();
        for (number, Member { contents, .. }) in members.iter().enumerate() {
            let components = self
                .is_for_components(contents)
                .then(|| components.get_or_init(|| Components::of(catalog, self.stored)));
            let resolver = match components {
                Some(_) => Ok(self.index.resolver()),
                None => root::resolver(self.index, self.renames, contents),
            };
            let errors = match resolver {
                Ok(resolver) => {
                    let without_renames = Resolver { renames: &[], ..resolver.clone() };
                    let adapter = Matching {
                        number,
                        contents,
                        resolver: &resolver,
                        experts: Placer::new(&without_renames, self.renames, contents),
                        form: &form,
                        rescaled: Rescaled::of(&catalog.config, resolver.framework),
                        rows: OnceCell::new(),
                    };
                    match components {
                        Some(all) => self.place_in_components(all, &adapter, &mut placements),
                        None => self.place_adapter(&adapter, &mut placements),
                    }
                }
                Err(error) => vec![error],
            };
            for error in errors {
                problems.push(if members.len() > 1 {
                    error.within(contents.label())
                } else {
                    error
                });
            }
        }
        self.layout_guard.report(self.policy, problems);
        for (key, placed) in &placements {
            problems.keep(check_replacement(key, placed, members));
        }
        placements
    }

    /// Whether an adapter's paths are looked up among the components of an image model. PEFT's are not
    /// if they are the own names of a lone component, which then needs no more than a language model does.
    fn is_for_components(&self, adapter: &Contents) -> bool {
        let (conventions, catalog) = (adapter.dialect.conventions(), self.index.catalog);
        let is_own = |target: &Target| {
            target.presence != Presence::Required
                || catalog.has(&rename::apply(self.renames, &target.path()))
        };
        let is_plain =
            || diffusion::components(catalog).len() == 1 && adapter.targets.iter().all(is_own);
        conventions.names_components
            || (!conventions.names_converted_tensors && diffusion::is_model(catalog) && !is_plain())
    }

    fn place_in_components(
        &mut self,
        components: &Components,
        adapter: &Matching,
        placements: &mut Placements,
    ) -> Vec<Error> {
        let contents = adapter.contents;
        let located = match components.locate(self.renames, contents) {
            Ok(located) => located,
            Err(error) => return vec![error],
        };
        self.warnings.extend(components.warnings(contents, self.index.catalog));
        let mut place = |Located { target, view, .. }: &Located| {
            let mut effects = Vec::new();
            for piece in &view.pieces {
                adapter.form.check(contents, target, &piece.key)?;
                self.check_tensor(adapter, target, &piece.key)?;
                if let Some(effect) = self.on_tensor(contents, target, &piece.key)? {
                    effects.push((piece.key.clone(), moved::onto(piece, view, target, effect)?));
                }
            }
            add(placements, adapter.number, &target.path(), effects)
        };
        located.iter().filter_map(|it| Some(place(it).err()?.about(&it.target.module))).collect()
    }

    fn place_adapter(&mut self, adapter: &Matching, placements: &mut Placements) -> Vec<Error> {
        let (mut errors, mut misfits) = (Vec::new(), Misfits::default());
        for target in &adapter.contents.targets {
            let path = target.path();
            let added = self.effects(adapter, target, &path, &mut misfits).and_then(|found| {
                let Some(effects) = found else {
                    if target.presence != Presence::Optional
                        && !(self.is_elsewhere)(&adapter.resolver.respell(&path))
                    {
                        misfits.missing.push(target);
                    }
                    return Ok(());
                };
                self.check_layer(adapter.contents, target)?;
                add(placements, adapter.number, &path, effects)
            });
            errors.extend(added.err().map(|error| error.about(&target.module)));
        }
        if adapter.experts.has_assumed.get() {
            self.warnings.insert(format!(
                "{}: its expert factors are square, and are read as PEFT writes them under transformers 5; if transformers 4 trained it, they are the other way round, so merge it with PEFT",
                adapter.contents.label()
            ));
        }

        if self.has_towers_apart {
            match misfits.take_towers() {
                Ok(warning) => self.warnings.extend(warning),
                Err(error) => errors.push(error),
            }
        }

        let is_own = |placed: &Placed| placed.adapter == adapter.number;
        let is_taken = |key: &str| placements.get(key).is_some_and(|all| all.iter().any(is_own));
        let context =
            misfits::Context { resolver: adapter.resolver, stack: self.stack, is_taken: &is_taken };
        let targets = adapter.contents.targets.len();
        if !misfits.are_most(targets) {
            errors.extend(misfits.each(&context));
            return errors;
        }
        // Most of the adapter does not fit, and any other problem with it follows from that. So it
        // gets one error, and its placements are dropped.
        let error = misfits.together(&context, targets);
        placements.retain(|_, all| {
            all.retain(|placed| !is_own(placed));
            !all.is_empty()
        });
        vec![error]
    }

    fn effects<'t>(
        &mut self,
        adapter: &Matching,
        target: &'t Target,
        path: &str,
        misfits: &mut Misfits<'t>,
    ) -> Result<Found> {
        let resolver = adapter.resolver;
        let source = match target.change {
            Change::Experts(_) => return Ok(non_empty(adapter.experts.place(target)?)),
            Change::Update(..) | Change::Saved { .. } => resolver.locate(path)?,
        };
        let adapter_rows = &|path: &str| adapter.rows_of(path);
        let rearranged = Rearranged { resolver, path, row_axis: 0, adapter_rows };
        let pieces = match source {
            Some(LoadedFrom::Key(key)) => {
                let carried = adapter.form.carry(adapter.contents, target, &key)?;
                self.check_tensor(adapter, target, &key)?;
                if !misfits::has_shape(self.index.catalog, target, &key) {
                    misfits.misshapen.push((target, key.clone()));
                }
                let target = carried.as_ref().unwrap_or(target);
                let effect = self.on_tensor(adapter.contents, target, &key)?;
                return Ok(Some(effect.map(|effect| (key, effect)).into_iter().collect()));
            }
            Some(source) => rearranged.pieces(&source)?,
            None => Vec::from_iter(rearranged.in_fused()?),
        };
        if pieces.is_empty() {
            return match &target.change {
                Change::Saved { tensor, is_frozen } if is_new(resolver, target)? => {
                    let effect = Effect::Saved { tensor: tensor.clone(), is_frozen: *is_frozen };
                    Ok(Some(vec![((*rename::apply(self.renames, path)).into(), effect)]))
                }
                _ => Ok(non_empty(adapter.experts.place(target)?)),
            };
        }
        let effects = pieces.into_iter().map(|piece| {
            adapter.form.check(adapter.contents, target, &piece.key)?;
            self.check_tensor(adapter, target, &piece.key)?;
            effect::on_piece(target, &piece).map(|effect| (piece.key, effect))
        });
        effects.collect::<Result<_>>().map(Some)
    }

    /// Refuses a change that would not mean in this tensor what it meant in training.
    fn check_tensor(&self, adapter: &Matching, target: &Target, key: &str) -> Result<()> {
        let catalog = self.index.catalog;
        let layer = Layer {
            module: &target.module,
            is_update: matches!(target.change, Change::Update(..)),
            is_convolution_2d: &|| catalog.shape(key).is_some_and(|shape| shape.len() == 4),
            is_quantized: &|| is_quantized(catalog, key),
        };
        ensure!(
            !adapter.rescaled.include(layer),
            Unsupported,
            "this model rescales {key} when it is used, which would also rescale a fused update; run the adapter unmerged"
        );
        ensure!(
            weight_of(catalog, key) == key,
            Unsupported,
            "the adapter changes {key}, which is part of a quantized weight; merge it with the tool that trained it"
        );
        Ok(())
    }

    /// The effect of a target on its own tensor, or `None` if the base's layout forbids it.
    fn on_tensor(
        &mut self,
        adapter: &Contents,
        target: &Target,
        key: &str,
    ) -> Result<Option<Effect>> {
        let (update, frame) = match &target.change {
            Change::Update(update, frame) => (update.clone(), frame.clone()),
            Change::Saved { tensor, is_frozen } => {
                return Ok(Some(Effect::Saved { tensor: tensor.clone(), is_frozen: *is_frozen }));
            }
            Change::Experts(_) => unreachable!("the experts' placer takes these"),
        };
        let transposed = match frame {
            Frame::Linear | Frame::Flat => {
                self.layout_guard.check_evidence(key)?;
                self.layout_guard.orient(key, adapter, self.policy)
            }
            _ => Some(frame == Frame::Embedding),
        };
        if frame == Frame::Embedding
            && adapter.hints.may_skip_embedding_scale
            && rescaled::has_scaled_embedding(&self.index.catalog.config)
        {
            self.warnings.insert(format!(
                "the update of {key} is fused as PEFT applies it today, inside this model's embedding scale; PEFT before 0.18, which seems to have saved it, applied it outside, so it was weaker in training"
            ));
        }
        let (scale, region) = (target.scale, Region::All);
        Ok(transposed.map(|transposed| Effect::Update { update, frame, transposed, scale, region }))
    }

    /// mlx-lm adapts the last layers, and would ignore factors for earlier ones.
    fn check_layer(&self, adapter: &Contents, target: &Target) -> Result<()> {
        if let (Some(last), Some(stack), Some(_)) =
            (adapter.hints.last_layers, self.stack, target.rank())
            && let Some((_, layer, _)) = names::split_at_layer(&target.module)
        {
            ensure!(
                layer.saturating_add(last) >= stack.count || roles::is_in_tower(&target.module),
                Mismatch,
                "{} has factors, but num_layers says that only the last {last} layers do, and the base has {}; use the base that the adapter was trained on",
                target.module,
                stack.count
            );
        }
        Ok(())
    }
}

impl Matching<'_> {
    fn rows_of(&self, path: &str) -> Option<usize> {
        let entry = |target: &Target| (target.path(), effect::rows_of(target));
        *self.rows.get_or_init(|| self.contents.targets.iter().map(entry).collect()).get(path)?
    }
}

fn non_empty<T>(items: Vec<T>) -> Option<Vec<T>> {
    Some(items).filter(|items| !items.is_empty())
}

/// Whether a saved tensor that the base lacks is a new head, and not a name that failed to match.
fn is_new(resolver: &Resolver, target: &Target) -> Result<bool> {
    let module = &*target.module;
    if target.presence != Presence::Addable || roles::is_in_classifier(module) {
        return Ok(target.presence == Presence::Addable);
    }
    if is_in_head_of_other_class(resolver, target)? {
        return Ok(true);
    }
    let is_always_in_base = roles::is_embedding(module)
        || roles::is_norm(module)
        || roles::is_in_tower(module)
        || names::split_at_layer(module).is_some();
    // A tensor inside one of the base's layers is no new head either. The layer has no place for
    // it, so a loader would ignore it.
    let is_layer = |module| resolver.locate(&names::join(module, "weight")).map(|it| it.is_some());
    Ok(!is_always_in_base && !is_layer(module)? && !is_layer(names::parent(module))?)
}

/// Whether a tensor is in a head that another class of the base's type has, and that the base has
/// nothing of. Such a head may have norms and numbered layers, as SegFormer's `decode_head` does.
fn is_in_head_of_other_class(resolver: &Resolver, target: &Target) -> Result<bool> {
    let (catalog, module) = (resolver.index.catalog, &*target.module);
    let Some(model) = resolver.index.model.as_ref().map(|it| it.whole()) else { return Ok(false) };
    let root = module.split('.').next().unwrap_or(module);
    let is_stored = || catalog.names().any(|key| key.split('.').any(|name| name == root));
    if !catalog.is_whole || model.class.head.contains(&root) || is_stored() {
        return Ok(false);
    }
    // A layer that is tied to one of the base's has only the parameters that its class shows.
    let is_tied = resolver.locate(&names::join(module, "weight"))?.is_some();
    let mut classes = model.model_type.classes.values().filter(|it| it.head.contains(&root));
    Ok(classes.any(|class| !is_tied || class.ties.contains_key(&*target.path())))
}

/// A whole tensor that had to be rearranged has become an update, and all updates are measured against
/// the base. So a second replacement would be added to it, and a rescaling would act on the wrong values.
fn check_replacement(key: &str, all: &[Placed], members: &[Member]) -> Result<()> {
    let replaces = |it: &Placed| matches!(&it.effect, Effect::Update { update, .. } if update.replaces_weight());
    for one in all.iter().filter(|it| replaces(it)) {
        for other in all.iter().filter(|it| it.effect.covers_same(&one.effect)) {
            let [first, second] = [one, other].map(|it| members[it.adapter].contents.label());
            let is_own = other.adapter == one.adapter;
            ensure!(
                is_own || !(replaces(other) || matches!(other.effect, Effect::Saved { .. })),
                Mismatch,
                "both {first} and {second} replace {key}, and there is no sound way to combine two replacements; fuse only one of them"
            );
            let rescales = matches!(&other.effect, Effect::Update { update, .. } if update.weight_roundings() > 0);
            ensure!(
                !(is_own && rescales),
                Unsupported,
                "the adapter replaces {} and then rescales it, and the base stores it rearranged, in {key}; merge the adapter with the tool that trained it",
                one.path
            );
        }
    }
    Ok(())
}

/// Notes the effects of one target. Two of an adapter's names must not turn out to be one tensor.
fn add(
    placements: &mut Placements,
    adapter: usize,
    path: &str,
    effects: Vec<(Arc<str>, Effect)>,
) -> Result<()> {
    let same = effects.first().map(|(key, _)| key).filter(|key| ***key == *path);
    let path = same.map_or_else(|| path.into(), Arc::clone);
    for (key, effect) in effects {
        let placed = placements.entry(key.clone()).or_insert_with(|| Vec::with_capacity(1));
        let is_clash = |other: &&Placed| {
            other.adapter == adapter && other.path != path && other.effect.covers_same(&effect)
        };
        // A stack has an effect for each expert, and those are too many to compare in pairs.
        if !matches!(effect.region(), Region::Expert(_))
            && let Some(other) = placed.iter().find(is_clash)
        {
            bail!(
                Mismatch,
                "the adapter's {} and {path} would both be the base's {key}; use the base that it was trained on",
                other.path
            );
        }
        placed.push(Placed { adapter, path: path.clone(), effect });
    }
    Ok(())
}
