//! Sorts what an adapter's parts do by the saving tool's modules, and refuses what it cannot hold.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::base::{self, Base};
use super::naming;
use crate::adapter::Member;
use crate::adapter::matrix::Matrix;
use crate::adapter::sum::{self, Term};
use crate::adapter::update::{Change, Frame, Pair, Presence, Target, Update};
use crate::error::{Error, Problems, Result, bail, ensure, error};
use crate::format::header::Stored;
use crate::plan::resolve::Resolver;
use crate::{Adapter, Dialect, Layout, limits, names};

#[derive(Clone, PartialEq)]
pub enum Kind {
    Linear,
    Embedding,
    /// With the axes after `out`.
    Convolution(Vec<usize>),
    Experts,
}

/// All that is added to one module.
pub struct Factors {
    pub kind: Kind,
    /// One sum for each expert, or just one.
    pub sums: Vec<Vec<Term>>,
    pub magnitudes: Option<Matrix>,
}

impl Factors {
    pub fn rank(&self) -> usize {
        self.sums[0].iter().map(|term| term.pair.rank()).sum()
    }

    /// `[out, in]`
    pub fn shape(&self) -> [usize; 2] {
        self.sums[0][0].pair.shape()
    }
}

pub struct Whole {
    pub tensor: Arc<Stored>,
    /// Whether it replaces the base's in place, as opposed to being in a copy of its module.
    pub is_in_place: bool,
}

#[derive(Default)]
pub struct Gathered {
    /// By module.
    pub factors: BTreeMap<String, Factors>,
    /// By parameter.
    pub whole: BTreeMap<String, Whole>,
    /// The scale that the config states. Any other is multiplied into `b`.
    pub scale: f64,
    pub has_conv1d: bool,
    pub warnings: Vec<String>,
}

impl Gathered {
    pub fn of(adapter: &Adapter, tool: Dialect, base: Option<&Base>) -> Result<Self> {
        let own = adapter.members.iter().filter(|member| member.contents.dialect == tool);
        let modules = own.flat_map(|member| &member.contents.targets).map(|target| &*target.module);
        let disagreement = naming::disagreement(modules);
        if let (Some([one, other]), None) = (disagreement, base) {
            bail!(
                Mismatch,
                "{one} and {other} were trained through different classes of the model; give the base with --model, to settle their names"
            );
        }
        let is_foreign = |member: &Member| member.contents.dialect != tool;
        let has_foreign = adapter.members.iter().any(is_foreign);
        let mut gathering = Gathering {
            tool,
            base: base.map(|base| (base, base.resolver())),
            translates: has_foreign || disagreement.is_some(),
            gathered: Self::default(),
        };
        let mut problems = Problems::default();
        for member in adapter.members.iter() {
            for target in &member.contents.targets {
                let added = gathering.add(member, target);
                problems.keep(
                    added.map_err(|error| {
                        error.about(&target.module).within(member.contents.label())
                    }),
                );
            }
        }
        problems.finish()?;

        let mut gathered = gathering.gathered;
        gathered.check_together(tool)?;
        let terms = gathered.factors.values().flat_map(|factors| factors.sums.iter().flatten());
        gathered.scale = sum::common_scale(terms);
        gathered.has_conv1d =
            adapter.members.iter().any(|member| member.contents.hints.fan_in_fan_out)
                || base.is_some_and(|base| base.catalog().layout() == Layout::Conv1d);
        if has_foreign && base.is_none() {
            gathered.warnings.push(format!(
                "the names of the modules were kept, which is right if {tool} loads the model as a plain Llama-like decoder; give the base with --model to have that checked"
            ));
        }
        Ok(gathered)
    }

    pub fn highest_rank(&self) -> usize {
        self.factors.values().map(Factors::rank).max().unwrap_or(0)
    }

    pub fn is_dora(&self) -> bool {
        self.factors.values().any(|factors| factors.magnitudes.is_some())
    }

    fn check_together(&self, tool: Dialect) -> Result<()> {
        ensure!(
            !self.factors.is_empty(),
            Unsupported,
            "the adapter has no low-rank factors, and only LoRA and DoRA are saved; fuse it instead"
        );
        let find = |is_dora| {
            self.factors.iter().find(|(_, factors)| factors.magnitudes.is_some() == is_dora)
        };
        if let Some(((dora, _), (plain, _))) = find(true).zip(find(false)) {
            bail!(
                Unsupported,
                "{dora} has DoRA and {plain} has plain LoRA, and {tool} holds only one of them in an adapter; fuse the blend instead"
            );
        }
        let rank = self.highest_rank();
        ensure!(
            rank <= limits::RANK,
            Limit,
            "the saved rank would be {rank}, past the limit of {}; blend fewer adapters",
            limits::RANK
        );
        // PEFT saves a trained module by wrapping it, which nothing else in or on it survives.
        for (path, _) in self.whole.iter().filter(|(_, whole)| !whole.is_in_place) {
            let module = names::parent(path);
            let inside = format!("{module}.");
            let others = self.whole.iter().filter_map(|(other, whole)| {
                (whole.is_in_place || names::parent(other) != module).then_some(other)
            });
            let mut others = self.factors.keys().chain(others);
            if let Some(other) = others.find(|other| *other == module || other.starts_with(&inside))
            {
                bail!(
                    Unsupported,
                    "{module} is replaced whole and {other} is changed too, which {tool} cannot hold in one adapter; fuse the blend instead"
                );
            }
        }
        Ok(())
    }
}

struct Gathering<'a> {
    tool: Dialect,
    base: Option<(&'a Base<'a>, Resolver<'a>)>,
    /// Whether every name goes through the base. If not, the parts' own are the tool's already.
    translates: bool,
    gathered: Gathered,
}

impl Gathering<'_> {
    fn add(&mut self, member: &Member, target: &Target) -> Result<()> {
        let (tool, is_own) = (self.tool, member.contents.dialect == self.tool);
        let cannot = |what: &str| self.cannot(target, what);
        let scale = target.scale * member.weight;
        let sum = |pair: &Pair| vec![Term { pair: pair.clone(), scale }];
        let factors = match &target.change {
            Change::Saved { tensor, is_frozen } => {
                // Biases are trained where they stand.
                let is_in_place = *is_frozen || target.presence == Presence::Required;
                let whole = Whole { tensor: tensor.clone(), is_in_place };
                return self.add_whole(member, target, whole);
            }
            Change::Experts(experts) if is_own && tool == Dialect::MlxLm => Factors {
                kind: Kind::Experts,
                sums: (0..experts.count).map(|expert| sum(&experts.pair(expert))).collect(),
                magnitudes: None,
            },
            Change::Experts(_) => return Err(cannot("factors for a stack of experts")),
            Change::Update(update, frame) => {
                let (pair, magnitudes) = match update {
                    Update::LowRank(pair) => (pair, None),
                    Update::Dora { pair, magnitudes, .. } => (pair, Some(magnitudes.clone())),
                    Update::Hadamard(..) => return Err(cannot("LoHa")),
                    Update::Kronecker(..) => return Err(cannot("LoKr")),
                    Update::Gain { .. } => return Err(cannot("IA3")),
                    Update::Add(_) => return Err(cannot("a lora_bias")),
                    Update::Replace(_) | Update::Rows { .. } => {
                        return Err(cannot("trainable tokens"));
                    }
                };
                let kind = match frame {
                    Frame::Linear => Kind::Linear,
                    Frame::Embedding => Kind::Embedding,
                    Frame::Convolution(inner) if is_own => Kind::Convolution(inner.clone()),
                    Frame::Convolution(_) => return Err(cannot("factors for a convolution")),
                    Frame::Stored | Frame::Flat => return Err(cannot("target_parameters")),
                };
                if target.parameter != "weight" {
                    return Err(cannot("factors for a MultiheadAttention"));
                } else if magnitudes.is_some() && member.weight != 1.0 {
                    return Err(cannot("DoRA at a weight other than 1"));
                } else if magnitudes.is_some() && kind == Kind::Embedding && !is_own {
                    return Err(cannot("DoRA on an embedding, normalised along the other axis"));
                }
                Factors { kind, sums: vec![sum(pair)], magnitudes }
            }
        };
        let is_end = names::is_token_embedding(&target.module) || names::is_head(&target.module);
        if is_end && !self.settle_tying(member, target, &factors)? {
            return Ok(());
        }
        self.merge(self.name(member, target)?, factors)
    }

    fn cannot(&self, target: &Target, what: &str) -> Error {
        let (path, tool) = (target.path(), self.tool);
        error!(
            Unsupported,
            "{path} has {what}, which cannot be saved for {tool}; fuse the adapter instead"
        )
    }

    /// The tool's name for a target's module.
    fn name(&self, member: &Member, target: &Target) -> Result<String> {
        let (module, tool) = (&target.module, self.tool);
        let is_own = member.contents.dialect == tool;
        match &self.base {
            _ if !self.translates => Ok(module.clone()),
            // mlx-lm has one class for each model, so its own names are right.
            Some(_) if is_own && tool == Dialect::MlxLm => Ok(module.clone()),
            Some((base, resolver)) => naming::in_memory(
                base.catalog(),
                names::parent(&base::key(resolver, target)?),
                tool,
            ),
            None if naming::is_usual(module) => Ok(module.clone()),
            None if is_own && (module.starts_with("model.layers.") || module == "lm_head") => {
                Ok(module.clone())
            }
            None => bail!(
                InvalidArgument,
                "what {module} is in {tool} depends on the model; give the base with --model"
            ),
        }
    }

    /// Where the head is tied, mlx-lm's factors for the embedding act on it too, and PEFT's do not.
    /// Adds what that calls for, and says whether the target's own factors are still needed.
    fn settle_tying(
        &mut self,
        member: &Member,
        target: &Target,
        factors: &Factors,
    ) -> Result<bool> {
        let (contents, module) = (&member.contents, &target.module);
        if contents.hints.is_for_other_task && !names::is_head(&target.module) {
            return Err(self.cannot(target, "factors that were trained without the model's head"));
        }
        let base = self.base.as_ref().map(|(base, _)| *base);
        let ends = base.and_then(|base| Some((base.catalog(), base.ends.as_ref()?)));
        let Some((catalog, ends)) = ends.filter(|_| contents.dialect != self.tool) else {
            return Ok(true);
        };
        let has_head = contents.targets.iter().any(|target| names::is_head(&target.module));
        match (ends.is_tied, self.tool) {
            (None, _) => bail!(
                Unsupported,
                "what the factors of {module} do depends on whether the head is tied, and the base's config does not say; set tie_word_embeddings in it"
            ),
            (Some(true), Dialect::Peft) if !has_head => {
                let Term { pair, scale } = &factors.sums[0][0];
                let term = Term { pair: Pair::new(pair.a.t(), pair.b.t()), scale: *scale };
                let head = naming::in_memory(catalog, names::parent(&ends.head), self.tool)?;
                let sums = vec![vec![term]];
                self.merge(head, Factors { kind: Kind::Linear, sums, magnitudes: None })?;
            }
            (Some(true), Dialect::MlxLm) => {
                ensure!(
                    contents.ends_agree,
                    Unsupported,
                    "{module} is changed and the end that is tied to it is not changed alike, but mlx-lm has one module for both; fuse the adapter instead, which unties them"
                );
                return Ok(!names::is_head(module));
            }
            _ => {}
        }
        Ok(true)
    }

    fn merge(&mut self, module: String, factors: Factors) -> Result<()> {
        let Some(earlier) = self.gathered.factors.get_mut(&module) else {
            self.gathered.factors.insert(module, factors);
            return Ok(());
        };
        ensure!(
            earlier.magnitudes.is_none() && factors.magnitudes.is_none(),
            Unsupported,
            "{module} has DoRA and a second update, whose sum is not one DoRA; fuse the blend instead"
        );
        ensure!(
            (&earlier.kind, earlier.sums.len(), earlier.shape())
                == (&factors.kind, factors.sums.len(), factors.shape()),
            Mismatch,
            "the factors of {module} are for different layers in different parts; blend adapters of one base"
        );
        for (sum, more) in earlier.sums.iter_mut().zip(factors.sums) {
            sum.extend(more);
        }
        Ok(())
    }

    fn add_whole(&mut self, member: &Member, target: &Target, whole: Whole) -> Result<()> {
        // PEFT saves an adapted embedding or head along with its factors, changed or not.
        if let Some((base, resolver)) = &self.base
            && let Some(key) = resolver.tensor(&target.path())?
            && whole.is_in_place
            && base.holds(&key, &whole.tensor)?
        {
            return Ok(());
        }
        let is_kept = self.tool == Dialect::Peft
            && member.contents.dialect == Dialect::Peft
            && whole.tensor.dtype.is_real();
        let path = target.path();
        ensure!(
            (is_kept && member.weight == 1.0) || self.base.is_some() || !whole.is_in_place,
            InvalidArgument,
            "{path} is saved whole, and can be left out only if it is the base's own; give the base with --model"
        );
        if !is_kept {
            return Err(self.cannot(target, "a whole tensor"));
        } else if member.weight != 1.0 {
            return Err(self.cannot(target, "a whole tensor at a weight other than 1"));
        }
        let path = names::join(&self.name(member, target)?, &target.parameter);
        ensure!(
            !self.gathered.whole.contains_key(&path),
            Mismatch,
            "two parts replace {path}, and there is no sound way to combine two replacements; blend only one of them"
        );
        self.gathered.whole.insert(path, whole);
        Ok(())
    }
}
