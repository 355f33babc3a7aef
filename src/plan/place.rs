//! Finds, for every target of every adapter, the weight of the base that it changes.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::conversion::Conversion;
use super::experts::Placer;
use super::layout::{Conv1d, Verdict};
use super::resolve::Resolver;
use super::stack::Stack;
use crate::adapter::Member;
use crate::adapter::update::{Change, Frame, Presence, Target, Update};
use crate::error::{Error, Problems, Result, ensure, error};
use crate::format::header::Stored;
use crate::{Catalog, names};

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
    pub policy: Conv1d,
    pub stack: Option<&'a Stack>,
    /// Whether a target that the catalog lacks is another stage's, or in a shard that is absent.
    pub is_elsewhere: &'a dyn Fn(&str) -> bool,
}

impl Placing<'_> {
    pub fn place(&mut self, members: &[Member], problems: &mut Problems) -> Placements {
        let mut placements = Placements::new();
        let conversion = Conversion::of(self.catalog);
        for (adapter, member) in members.iter().enumerate() {
            let experts = Placer::new(self.catalog, self.resolver, &member.contents);
            let mut owners = HashMap::new();
            for target in &member.contents.targets {
                let path: Arc<str> = target.path().into();
                let found =
                    self.effects(member, target, &experts, &conversion).and_then(|effects| {
                        effects.first().map_or(Ok(()), |(key, effect)| {
                            claim(&mut owners, target, key, effect)
                        })?;
                        Ok(effects)
                    });
                let found = found.map_err(|error| {
                    if members.len() > 1 { error.within(member.contents.label()) } else { error }
                });
                for (key, effect) in problems
                    .keep(found.map_err(|error| error.about(&target.module)))
                    .into_iter()
                    .flatten()
                {
                    placements.entry(key).or_default().push(Placed {
                        adapter,
                        path: path.clone(),
                        effect,
                    });
                }
            }
        }
        self.verdict.report(self.policy, problems);
        placements
    }

    fn effects(
        &mut self,
        member: &Member,
        target: &Target,
        experts: &Placer,
        conversion: &Conversion,
    ) -> Result<Vec<(String, Effect)>> {
        let path = target.path();
        let key = if matches!(target.change, Change::Experts(_)) {
            None
        } else {
            self.resolver.tensor(&path)?
        };
        if let Some(key) = &key {
            conversion.check(&member.contents, target, key)?;
            self.check_layer(member, target)?;
        }
        match (&target.change, key) {
            (Change::Saved { tensor, is_frozen }, key) if key.is_some() || self.is_new(target) => {
                Ok(vec![(
                    key.unwrap_or(path),
                    Effect::Saved { tensor: tensor.clone(), is_frozen: *is_frozen },
                )])
            }
            (Change::Update(update, frame), Some(key)) => {
                let transposed = match frame {
                    Frame::Linear | Frame::Flat => {
                        self.verdict.orient(&key, &member.contents, self.policy)
                    }
                    _ => Some(*frame == Frame::Embedding),
                };
                let effect = |transposed| Effect::Update {
                    update: update.clone(),
                    frame: frame.clone(),
                    transposed,
                    scale: target.scale,
                    expert: None,
                };
                Ok(transposed.map(|transposed| (key, effect(transposed))).into_iter().collect())
            }
            _ => match experts.place(target)? {
                Some(shares) => {
                    self.check_layer(member, target)?;
                    let effects = shares.into_iter().map(|share| {
                        let (update, frame, scale) =
                            (Update::LowRank(share.pair), Frame::Stored, target.scale);
                        (
                            share.key,
                            Effect::Update {
                                update,
                                frame,
                                transposed: share.transposed,
                                scale,
                                expert: share.expert,
                            },
                        )
                    });
                    Ok(effects.collect())
                }
                None if target.presence == Presence::Optional || (self.is_elsewhere)(&path) => {
                    Ok(Vec::new())
                }
                None => Err(self.missing(target)),
            },
        }
    }

    /// Whether a saved tensor that the base lacks is a new head, and not a name that failed to match.
    fn is_new(&self, target: &Target) -> bool {
        let module = target.module.as_str();
        let is_always_in_base = names::is_embedding(module)
            || names::is_norm(module)
            || names::split_at_layer(module).is_some();
        target.presence == Presence::Addable
            && (names::is_in_classifier(module) || !is_always_in_base)
    }

    /// mlx-lm adapts the last layers, and would ignore factors for earlier ones.
    fn check_layer(&self, member: &Member, target: &Target) -> Result<()> {
        let layer = names::split_at_layer(&target.module).map(|(_, layer, _)| layer);
        if let (Some(last), Some(layer), Some(stack), Some(_)) =
            (member.contents.hints.last_layers, layer, self.stack, target.rank())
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
