//! Groups the changes of a blend's adapters by module, under the names of the tool that they are
//! saved for. It refuses whatever that tool's format cannot hold.

use super::base::{self, Base};
use super::naming;
use crate::adapter::Member;
use crate::adapter::info::AdapterInfo;
use crate::common::error::{Error, Problems, Result, bail, ensure, error};
use crate::common::options;
use crate::common::{limits, names};
use crate::dialect::Dialect;
use crate::dialect::writing::{Factors, Gathered, Layer, Origin, Whole};
use crate::family::{module_names, roles};
use crate::plan::place::layout::{Layout, LayoutGuard};
use crate::plan::place::rename;
use crate::plan::place::resolve::Resolver;
use crate::update::factor::pair::Pair;
use crate::update::factor::sum::Summand;
use crate::update::kinds::Method;
use crate::update::target::{Change, Frame, Presence, Target};

pub fn gather(
    members: &[Member],
    info: &AdapterInfo,
    tool: Dialect,
    base: Option<&Base>,
) -> Result<Gathered> {
    let own = members.iter().filter(|member| member.contents.dialect == tool);
    let modules = own.flat_map(|member| &member.contents.targets).map(|target| &*target.module);
    let disagreement = naming::disagreement(modules);
    if let (Some([one, other]), None) = (disagreement, base) {
        bail!(
            Mismatch,
            "{one} and {other} were trained through different classes of the model; give the base with {}, to settle their names",
            options::model_for_saving()
        );
    }
    let is_foreign = |member: &Member| member.contents.dialect != tool;
    let has_foreign = members.iter().any(is_foreign);
    let mut gathering = Gathering {
        tool,
        base: None,
        translates: has_foreign || disagreement.is_some(),
        gathered: Gathered {
            base_model: info.base_model().map(String::from),
            base_revision: info.base_revision().map(String::from),
            ..Gathered::default()
        },
    };
    let mut problems = Problems::default();
    for member in members {
        gathering.base =
            base.map(|base| base.resolver(&member.contents).map(|it| (base, it))).transpose()?;
        for target in &member.contents.targets {
            let added = gathering.add(member, target);
            problems.keep(
                added.map_err(|error| error.about(&target.module).within(member.contents.label())),
            );
        }
    }
    problems.finish()?;

    let mut gathered = gathering.gathered;
    check_together(&gathered, tool)?;
    gathered.choose_scale(tool);
    if gathered.whole.keys().any(|path| roles::is_in_classifier(path)) {
        gathered.class_ending = members.iter().find_map(|it| it.contents.hints.class_ending);
    }
    gathered.has_conv1d = members.iter().any(|member| member.contents.hints.fan_in_fan_out)
        || base.is_some_and(|base| LayoutGuard::of(base.catalog()).layout() == Layout::Conv1d);
    if has_foreign && base.is_none() {
        gathered.warnings.push(format!(
            "the names of the modules were kept, which is right if {tool} loads the model as a plain Llama-like decoder; give the base with {} to have that checked",
            options::model_for_saving()
        ));
    }
    Ok(gathered)
}

fn check_together(gathered: &Gathered, tool: Dialect) -> Result<()> {
    ensure!(
        !gathered.factors.is_empty(),
        Unsupported,
        "the adapter has no low-rank factors, and only LoRA and DoRA are saved; fuse it instead"
    );
    let find = |is_dora| {
        gathered.factors.iter().find(|(_, factors)| factors.magnitudes.is_some() == is_dora)
    };
    if let Some(((dora, _), (plain, _))) = find(true).zip(find(false)) {
        bail!(
            Unsupported,
            "{dora} has DoRA and {plain} has plain LoRA, and {tool} holds only one of them in an adapter; fuse the blend instead"
        );
    }
    let rank = gathered.highest_rank();
    ensure!(
        rank <= limits::RANK,
        Limit,
        "the saved rank would be {rank}, past the limit of {}; blend fewer adapters",
        limits::RANK
    );
    // PEFT loads a trained module as a copy that takes the original's place. Any other change to
    // that module, or to one inside it, would be lost.
    for (path, _) in gathered.whole.iter().filter(|(_, whole)| !whole.is_in_place) {
        let module = names::parent(path);
        let inside = format!("{module}.");
        let others = gathered.whole.iter().filter_map(|(other, whole)| {
            (whole.is_in_place || names::parent(other) != module).then_some(other)
        });
        let mut others = gathered.factors.keys().chain(others);
        if let Some(other) = others.find(|other| *other == module || other.starts_with(&inside)) {
            bail!(
                Unsupported,
                "{module} is replaced whole and {other} is changed too, which {tool} cannot hold in one adapter; fuse the blend instead"
            );
        }
    }
    Ok(())
}

pub fn origin(member: &Member, target: &Target) -> Origin {
    // An adapter can be in a blend twice, so a part is known by its place in memory.
    Origin { part: std::ptr::from_ref(member).addr(), scale: target.scale, weight: member.weight }
}

struct Gathering<'a> {
    tool: Dialect,
    /// The base, and the resolver for the adapter that is being added.
    base: Option<(&'a Base<'a>, Resolver<'a>)>,
    /// Whether names have to be translated. If not, the parts already use the tool's names.
    translates: bool,
    gathered: Gathered,
}

impl Gathering<'_> {
    fn add(&mut self, member: &Member, target: &Target) -> Result<()> {
        let (tool, is_own) = (self.tool, member.contents.dialect == self.tool);
        let cannot = |what: &str| self.cannot(target, what);
        let scale = target.scale * member.weight;
        let sum = |pair: &Pair| vec![Summand { pair: pair.clone(), scale }];
        let factors = match &target.change {
            Change::Saved { tensor, is_frozen } => {
                // PEFT trains a bias in the base's own layer, and not in a copy of the module.
                let has_copies = member.contents.methods.contains(&Method::LnTuning);
                let is_in_place =
                    *is_frozen || (target.presence == Presence::Required && !has_copies);
                let whole = Whole { tensor: tensor.clone(), is_in_place };
                return self.add_whole(member, target, whole);
            }
            Change::Experts(experts) if is_own && tool.conventions().writes_expert_stacks => {
                Factors {
                    layer: Layer::Experts,
                    sums: (0..experts.count).map(|expert| sum(&experts.pair(expert))).collect(),
                    magnitudes: None,
                }
            }
            Change::Experts(_) => return Err(cannot("factors for a stack of experts")),
            Change::Update(update, frame) => {
                let (pair, magnitudes) = update.low_rank().ok_or_else(|| cannot(update.name()))?;
                let kernel = self.kernel(target, frame)?.map(Frame::Convolution);
                let layer = match kernel.as_ref().unwrap_or(frame) {
                    Frame::Linear | Frame::Flat => Layer::Linear,
                    Frame::Embedding => Layer::Embedding,
                    Frame::Convolution(inner) if is_own => Layer::Convolution(inner.clone()),
                    Frame::Convolution(_) => return Err(cannot("factors for a convolution")),
                    Frame::Stored => return Err(cannot("target_parameters")),
                };
                if target.parameter != "weight" {
                    return Err(cannot("factors for a MultiheadAttention"));
                } else if magnitudes.is_some() && member.weight != 1.0 {
                    return Err(cannot("DoRA at a weight other than 1"));
                } else if magnitudes.is_some() && layer == Layer::Embedding && !is_own {
                    return Err(cannot("DoRA on an embedding, normalised along the other axis"));
                }
                Factors { layer, sums: vec![sum(pair)], magnitudes: magnitudes.cloned() }
            }
        };
        let may_be_tied =
            roles::is_token_embedding(&target.module) || roles::is_head(&target.module);
        if may_be_tied && !self.settle_tying(member, target, &factors)? {
            return Ok(());
        }
        self.merge(self.name(member, target)?, factors, origin(member, target))
    }

    /// The axes after `out`, if factors that were saved flat are for a convolution.
    fn kernel(&self, target: &Target, frame: &Frame) -> Result<Option<Vec<usize>>> {
        let module = &target.module;
        if *frame != Frame::Flat || module_names::is_usual(module) {
            return Ok(None);
        }
        let Some((base, resolver)) = &self.base else {
            bail!(
                InvalidArgument,
                "the factors of {module} do not show whether it is a convolution; give the base with {}",
                options::model_for_saving()
            );
        };
        let shape = resolver.key(&target.path())?.and_then(|key| base.catalog().shape(&key));
        Ok(shape.filter(|shape| shape.len() > 2).map(|shape| shape[1..].into()))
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
            Some((base, _))
                if !self.translates || (is_own && tool.conventions().has_one_class_per_model) =>
            {
                Ok(names::parent(&rename::apply(base.renames, &target.path())).into())
            }
            None if !self.translates => Ok(module.to_string()),
            Some((base, resolver)) => naming::in_memory(
                base.catalog(),
                names::parent(&base::key(resolver, target)?),
                tool,
            ),
            None if module_names::is_usual(module) => Ok(module.to_string()),
            None if is_own && (module.starts_with("model.layers.") || &**module == "lm_head") => {
                Ok(module.to_string())
            }
            None => bail!(
                InvalidArgument,
                "what {module} is in {tool} depends on the model; give the base with {}",
                options::model_for_saving()
            ),
        }
    }

    /// Some dialects apply an embedding's factors to a tied head too, and others do not. This adds
    /// the head's factors where they have to be spelled out, and returns whether the target's own
    /// factors are still needed.
    fn settle_tying(
        &mut self,
        member: &Member,
        target: &Target,
        factors: &Factors,
    ) -> Result<bool> {
        let (contents, module) = (&member.contents, &target.module);
        if contents.hints.is_for_other_task && !roles::is_head(&target.module) {
            return Err(self.cannot(target, "factors that were trained without the model's head"));
        }
        let base = self.base.as_ref().map(|(base, _)| *base);
        let tied = base.and_then(|base| Some((base.catalog(), base.ties.embeddings.as_ref()?)));
        let Some((catalog, tied)) = tied.filter(|_| contents.dialect != self.tool) else {
            return Ok(true);
        };
        let has_head = contents.targets.iter().any(|target| roles::is_head(&target.module));
        let [from, to] = [contents.dialect, self.tool].map(|it| it.conventions().shares_tied_table);
        match (tied.is_tied, from, to) {
            (None, ..) => bail!(
                Unsupported,
                "what the factors of {module} do depends on whether the head is tied, and the base's config does not say; set tie_word_embeddings in it"
            ),
            (Some(true), true, false) if !has_head => {
                let Summand { pair, scale } = &factors.sums[0][0];
                let term = Summand { pair: pair.t(), scale: *scale };
                let head = naming::in_memory(catalog, names::parent(&tied.head), self.tool)?;
                let sums = vec![vec![term]];
                self.merge(
                    head,
                    Factors { layer: Layer::Linear, sums, magnitudes: None },
                    origin(member, target),
                )?;
            }
            (Some(true), false, true) => {
                ensure!(
                    contents.keeps_tying,
                    Unsupported,
                    "the adapter changes {module} and the tensor that is tied to it in different ways, but {} has one module for both; fuse the adapter instead, which unties them",
                    self.tool
                );
                return Ok(!roles::is_head(module));
            }
            _ => {}
        }
        Ok(true)
    }

    fn merge(&mut self, module: String, factors: Factors, origin: Origin) -> Result<()> {
        self.gathered.origins.entry(module.clone()).or_default().push(origin);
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
            (&earlier.layer, earlier.sums.len(), earlier.shape())
                == (&factors.layer, factors.sums.len(), factors.shape()),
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
            && let Some(key) = resolver.key(&target.path())?
            && whole.is_in_place
            && base.holds(&key, &whole.tensor)?
        {
            return Ok(());
        }
        let is_kept = self.tool.conventions().writes_whole_tensors
            && member.contents.dialect == self.tool
            && whole.tensor.dtype.is_real();
        let path = target.path();
        ensure!(
            (is_kept && member.weight == 1.0) || self.base.is_some() || !whole.is_in_place,
            InvalidArgument,
            "{path} is saved whole, and can be left out only if it is the base's own; give the base with {}",
            options::model_for_saving()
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
