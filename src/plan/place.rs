//! Finds, for every target of every adapter, the weight of the base that it changes.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use super::conversion::Conversion;
use super::experts::{Placer, Share};
use super::layout::{Conv1dPolicy, Verdict};
use super::quantization::weight_of;
use super::resolve::Resolver;
use super::stack::Stack;
use crate::adapter::Member;
use crate::adapter::contents::Contents;
use crate::adapter::update::{Change, Frame, Presence, Target, Update};
use crate::error::{Error, Problems, Result, ensure, error};
use crate::format::header::Stored;
use crate::{Catalog, Dialect, names};

#[derive(Clone)]
#[expect(clippy::large_enum_variant, reason = "nearly every value is of the large variant")]
pub enum Effect {
    Saved {
        tensor: Arc<Stored>,
        is_frozen: bool,
    },
    Update {
        update: Update,
        frame: Frame,
        transposed: bool,
        scale: f64,
        expert: Option<(usize, Option<usize>)>,
    },
}

#[derive(Clone)]
pub struct Placed {
    /// An index into the fusion's members.
    pub adapter: usize,
    /// The adapter's name for the parameter.
    pub path: Arc<str>,
    pub effect: Effect,
}

/// By the key of the weight in the result.
pub type Placements = BTreeMap<String, Vec<Placed>>;

pub struct Placing<'a> {
    pub catalog: &'a Catalog,
    pub resolver: &'a Resolver<'a>,
    pub verdict: Verdict<'a>,
    pub policy: Conv1dPolicy,
    pub stack: Option<&'a Stack>,
    /// Whether a target that the catalog lacks is another stage's, or in a shard that is absent.
    pub is_elsewhere: &'a dyn Fn(&str) -> bool,
    pub warnings: BTreeSet<String>,
}

/// What placing knows of one adapter as a whole.
struct Scope<'a> {
    adapter: &'a Contents,
    experts: Placer<'a>,
    /// The first names of its paths into layers, such as `bert`.
    roots: HashSet<&'a str>,
}

fn root(path: &str) -> Option<&str> {
    path.split('.').find(|part| !names::is_wrapper(part))
}

impl Scope<'_> {
    /// Whether a match rests on dropping a first name that is not the model's prefix. A new head's
    /// `v_head.norm` is not the base's `model.norm`.
    fn is_false_match(&self, path: &str, key: &str) -> bool {
        let module: Vec<_> =
            names::parent(path).split('.').filter(|part| !names::is_wrapper(part)).collect();
        let [first, _, ..] = module[..] else { return false };
        let is_dropped = !names::is_in_tower(first) && !key.split('.').any(|part| part == first);
        is_dropped && !self.roots.is_empty() && !self.roots.contains(first)
    }
}

impl Placing<'_> {
    pub fn place(&mut self, members: &[Member], problems: &mut Problems) -> Placements {
        let mut placements = Placements::new();
        let conversion = Conversion::of(self.catalog);
        for (adapter, Member { contents, .. }) in members.iter().enumerate() {
            let modules = contents.targets.iter().map(|target| target.module.as_str());
            let scope = Scope {
                adapter: contents,
                experts: Placer::new(self.catalog, self.resolver, contents),
                roots: modules
                    .filter(|module| names::split_at_layer(module).is_some())
                    .filter_map(root)
                    .collect(),
            };
            let mut owners = HashMap::new();
            for target in &contents.targets {
                let found = self.effects(&scope, target, &conversion).and_then(|effects| {
                    effects
                        .first()
                        .map_or(Ok(()), |(key, effect)| claim(&mut owners, target, key, effect))?;
                    Ok(effects)
                });
                let found = found.map_err(|error| {
                    let error = error.about(&target.module);
                    if members.len() > 1 { error.within(contents.label()) } else { error }
                });
                let path: Arc<str> = target.path().into();
                for (key, effect) in problems.keep(found).into_iter().flatten() {
                    placements.entry(key).or_default().push(Placed {
                        adapter,
                        path: path.clone(),
                        effect,
                    });
                }
            }
            if scope.experts.has_assumed.get() {
                self.warnings.insert(format!(
                    "{}: its expert factors are square, and are read as PEFT writes them under transformers 5; if transformers 4 trained it, they are the other way round, so merge it with PEFT",
                    contents.label()
                ));
            }
        }
        self.verdict.report(self.policy, problems);
        placements
    }

    fn effects(
        &mut self,
        scope: &Scope,
        target: &Target,
        conversion: &Conversion,
    ) -> Result<Vec<(String, Effect)>> {
        let path = target.path();
        let key = match target.change {
            Change::Experts(_) => None,
            _ => self.resolver.tensor(&path)?.filter(|key| !scope.is_false_match(&path, key)),
        };
        let effects = match key {
            Some(key) => {
                conversion.check(scope.adapter, target, &key)?;
                super::rescaled::check(self.catalog, scope.adapter.dialect, target, &key)?;
                Some(
                    self.on_tensor(scope.adapter, target, &key)?
                        .map(|effect| (key, effect))
                        .into_iter()
                        .collect(),
                )
            }
            None => self.off_tensor(scope, target)?,
        };
        match effects {
            Some(effects) => self.check_layer(scope.adapter, target).map(|()| effects),
            None if target.presence == Presence::Optional || (self.is_elsewhere)(&path) => {
                Ok(Vec::new())
            }
            None => Err(self.missing(target)),
        }
    }

    /// The effect of a target on its own tensor, or `None` if the layout's verdict refuses it.
    fn on_tensor(
        &mut self,
        adapter: &Contents,
        target: &Target,
        key: &str,
    ) -> Result<Option<Effect>> {
        ensure!(
            weight_of(self.catalog, key) == key,
            Unsupported,
            "the adapter changes {key}, which is part of a quantised weight; merge it with the tool that trained it"
        );
        let (update, frame) = match &target.change {
            Change::Update(update, frame) => (update.clone(), frame.clone()),
            Change::Saved { tensor, is_frozen } => {
                return Ok(Some(Effect::Saved { tensor: tensor.clone(), is_frozen: *is_frozen }));
            }
            Change::Experts(_) => return Err(self.missing(target)),
        };
        let transposed = match frame {
            Frame::Linear | Frame::Flat => {
                self.verdict.check_evidence(key)?;
                self.verdict.orient(key, adapter, self.policy)
            }
            _ => Some(frame == Frame::Embedding),
        };
        let is_old_peft = adapter.dialect == Dialect::Peft && adapter.hints.peft_version.is_none();
        if frame == Frame::Embedding
            && is_old_peft
            && self.catalog.config.is_type(|name| name.starts_with("gemma3"))
        {
            self.warnings.insert(format!(
                "the update of {key} is fused as PEFT applies it today, inside this model's embedding scale; PEFT before 0.18, which seems to have saved it, applied it outside, so it was weaker in training"
            ));
        }
        let scale = target.scale;
        Ok(transposed.map(|transposed| Effect::Update {
            update,
            frame,
            transposed,
            scale,
            expert: None,
        }))
    }

    /// The effects of a target that has no tensor of its name: a new head, or experts in another form.
    fn off_tensor(&self, scope: &Scope, target: &Target) -> Result<Option<Vec<(String, Effect)>>> {
        if let Change::Saved { tensor, is_frozen } = &target.change {
            let saved = |tensor| Effect::Saved { tensor, is_frozen: *is_frozen };
            if self.is_new(target)? {
                return Ok(Some(vec![(target.path(), saved(tensor.clone()))]));
            }
            let slices = scope.experts.unstack(target, tensor)?;
            return Ok(slices.map(|slices| {
                slices.into_iter().map(|(key, slice)| (key, saved(Arc::new(slice)))).collect()
            }));
        }
        let effect = |Share { key, expert, pair, transposed }| {
            let (update, frame, scale) = (Update::LowRank(pair), Frame::Stored, target.scale);
            (key, Effect::Update { update, frame, transposed, scale, expert })
        };
        Ok(scope.experts.place(target)?.map(|shares| shares.into_iter().map(effect).collect()))
    }

    /// Whether a saved tensor that the base lacks is a new head, and not a name that failed to match.
    fn is_new(&self, target: &Target) -> Result<bool> {
        let module = target.module.as_str();
        if target.presence != Presence::Addable || names::is_in_classifier(module) {
            return Ok(target.presence == Presence::Addable);
        }
        let is_always_in_base = names::is_embedding(module)
            || names::is_norm(module)
            || names::is_in_tower(module)
            || names::split_at_layer(module).is_some();
        // A loader would pass over a tensor in or under a layer that has no such part.
        let is_layer =
            |module| self.resolver.tensor(&names::join(module, "weight")).map(|key| key.is_some());
        Ok(!is_always_in_base && !is_layer(module)? && !is_layer(names::parent(module))?)
    }

    /// mlx-lm adapts the last layers, and would ignore factors for earlier ones.
    fn check_layer(&self, adapter: &Contents, target: &Target) -> Result<()> {
        let layer = names::split_at_layer(&target.module).map(|(_, layer, _)| layer);
        if let (Some(last), Some(layer), Some(stack), Some(_)) =
            (adapter.hints.last_layers, layer, self.stack, target.rank())
        {
            ensure!(
                layer.saturating_add(last) >= stack.count || names::is_in_tower(&target.module),
                Mismatch,
                "{} has factors, but num_layers says that only the last {last} layers do, and the base has {}; use the base that the adapter was trained on",
                target.module,
                stack.count
            );
        }
        Ok(())
    }

    fn missing(&self, target: &Target) -> Error {
        let path = target.path();
        let layer = names::split_at_layer(&path)
            .map(|(_, layer, _)| layer)
            .filter(|_| !names::is_in_tower(&path));
        let expected = self.resolver.respell(&path).ok().flatten();
        let detail = match (self.stack.zip(layer), expected) {
            (Some((stack, layer)), _) if layer >= stack.count => {
                format!(", which has {} layers", stack.count)
            }
            (_, Some(expected)) if expected != path => format!(", where it would be {expected}"),
            _ => String::new(),
        };
        let remedy = if target.parameter == "bias" && matches!(target.change, Change::Update(..)) {
            "a lora_bias cannot be fused into a layer that has no bias, so run the adapter unmerged"
        } else {
            "use the base that the adapter was trained on"
        };
        error!(
            Mismatch,
            "the adapter changes {path}, and there is no such tensor in the base{detail}; {remedy}"
        )
    }
}

/// Two of an adapter's modules, or two of its layer stacks, must not turn out to be one in the base.
fn claim(
    owners: &mut HashMap<String, String>,
    target: &Target,
    key: &str,
    effect: &Effect,
) -> Result<()> {
    let scope = |path: &str| {
        names::split_at_layer(path).map_or(names::parent(path), |(stack, ..)| stack).to_owned()
    };
    let (path, is_stacked) =
        (target.path(), matches!(effect, Effect::Update { expert: Some(_), .. }));
    let claims = [(scope(key), scope(&path)), (key.to_owned(), path)];
    for (theirs, ours) in claims.into_iter().take(if is_stacked { 1 } else { 2 }) {
        let owner = owners.entry(theirs.clone()).or_insert_with(|| ours.clone());
        ensure!(
            *owner == ours,
            Mismatch,
            "the adapter's {owner} and {ours} would both be the base's {theirs}; use the base that it was trained on"
        );
    }
    Ok(())
}
