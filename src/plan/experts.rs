//! Mixtures of experts, whose weights one tool stacks, another splits, and a third fuses.

use std::cell::Cell;

use super::quantization::describe;
use super::resolve::Resolver;
use crate::adapter::contents::Contents;
use crate::adapter::update::{Change, Experts, Pair, Spread, Target, Update};
use crate::error::{Result, bail, ensure};
use crate::format::header::Stored;
use crate::{Catalog, Dialect, names};

#[derive(Clone, Copy, PartialEq)]
enum Projection {
    Gate,
    Up,
    Down,
    GateUp,
}

impl Projection {
    const ALL: [Self; 4] = [Self::Gate, Self::Up, Self::Down, Self::GateUp];

    fn names(self) -> &'static [&'static str] {
        match self {
            Self::Gate => &["gate_proj", "w1"],
            Self::Up => &["up_proj", "w3", "fc1"],
            Self::Down => &["down_proj", "w2", "fc2", "output_linear"],
            Self::GateUp => &["gate_up_proj", "input_linear"],
        }
    }
}

/// Modules between a block and its experts' projections.
const CONTAINERS: [&str; 4] = ["experts.switch_glu", "switch_mlp", "experts", ""];

/// Where the base keeps one projection of a block's experts.
enum Home {
    /// A weight for each expert, named by what goes before and after its number.
    Separate(String, &'static str),
    Stacked(String),
}

/// One expert's update, placed.
pub struct Share {
    pub key: String,
    /// Which matrix of a stack, and how many the adapter has.
    pub expert: Option<(usize, Option<usize>)>,
    pub pair: Pair,
    pub transposed: bool,
}

/// One mixture in the base.
struct Block<'a> {
    catalog: &'a Catalog,
    path: String,
}

impl Block<'_> {
    fn home(&self, projection: Projection) -> Option<Home> {
        let experts = names::join(&self.path, "experts");
        projection.names().iter().find_map(|&name| {
            if self.catalog.has(&format!("{experts}.0.{name}.weight")) {
                return Some(Home::Separate(experts.clone(), name));
            }
            let modules = CONTAINERS
                .iter()
                .map(|container| names::join(&names::join(&self.path, container), name));
            let mut keys = modules.flat_map(|module| [format!("{module}.weight"), module]);
            keys.find(|key| self.catalog.shape(key).is_some_and(|shape| shape.len() == 3))
                .map(Home::Stacked)
        })
    }

    /// The stored shape of one expert's matrix.
    fn matrix(&self, projection: Projection) -> Option<[usize; 2]> {
        let key = match self.home(projection)? {
            Home::Separate(experts, name) => format!("{experts}.0.{name}.weight"),
            Home::Stacked(key) => key,
        };
        describe(self.catalog, &key).ok()?.1.last_chunk().copied()
    }

    /// Whether the experts are stored `[in, out]`. The fused projection is twice as wide as the down
    /// projection's input, which only one orientation allows.
    fn is_transposed(&self) -> bool {
        let shapes = self.matrix(Projection::GateUp).zip(self.matrix(Projection::Down));
        shapes.is_some_and(|([hidden, twice], [inner, out])| twice == 2 * inner && hidden == out)
    }

    /// `[out, in]`
    fn shape(&self, projection: Projection) -> Option<[usize; 2]> {
        let [rows, cols] = self.matrix(Projection::Down)?;
        let [hidden, inner] = if self.is_transposed() { [cols, rows] } else { [rows, cols] };
        Some(match projection {
            Projection::Gate | Projection::Up => [inner, hidden],
            Projection::GateUp => [2 * inner, hidden],
            Projection::Down => [hidden, inner],
        })
    }

    /// GPT-OSS interleaves its gate and up outputs. Its experts are also the ones that have biases.
    fn is_gpt_oss(&self) -> bool {
        let has = |name| self.catalog.has(&format!("{}.experts.{name}", self.path));
        has("gate_up_proj_bias")
            || has("gate_proj.bias")
            || self.catalog.config.is_type(|name| name == "gpt_oss")
    }

    /// The keys of a projection's separate experts, which must be as many as the adapter's.
    fn separate(
        &self,
        experts: &str,
        name: &str,
        needed: usize,
        is_exact: bool,
    ) -> Result<impl Fn(usize) -> String> {
        let key = move |expert| format!("{experts}.{expert}.{name}.weight");
        let has = |expert| self.catalog.has(&key(expert));
        ensure!(
            has(needed - 1) && !(is_exact && has(needed)),
            Mismatch,
            "it is for {needed} experts, and the base has {}, as {experts}.N.{name}; use the base that the adapter was trained on",
            (0..).take_while(|expert| has(*expert)).count()
        );
        Ok(key)
    }

    /// Where the gate's or the up projection's outputs lie among the `total` fused ones.
    fn spread(&self, projection: Projection, total: usize) -> Spread {
        let second = usize::from(projection == Projection::Up);
        if self.is_gpt_oss() {
            Spread { first: second, step: 2, total }
        } else {
            Spread { first: second * total / 2, step: 1, total }
        }
    }

    /// Places pairs of `[out, in]`, each with its expert's number, or gives `None` if there is no place.
    fn place(
        &self,
        projection: Projection,
        pairs: Vec<(usize, Pair)>,
        count: Option<usize>,
    ) -> Result<Option<Vec<Share>>> {
        let transposed = self.is_transposed();
        let outputs = pairs[0].1.shape()[0];
        match self.home(projection) {
            Some(Home::Stacked(key)) => {
                let share = |(expert, pair)| Share {
                    key: key.clone(),
                    expert: Some((expert, count)),
                    pair,
                    transposed,
                };
                Ok(Some(pairs.into_iter().map(share).collect()))
            }
            Some(Home::Separate(experts, name)) => {
                let needed = count.unwrap_or(pairs[0].0.saturating_add(1));
                let key = self.separate(&experts, name, needed, count.is_some())?;
                Ok(Some(
                    pairs
                        .into_iter()
                        .map(|(expert, pair)| Share {
                            key: key(expert),
                            expert: None,
                            pair,
                            transposed,
                        })
                        .collect(),
                ))
            }
            None if projection == Projection::GateUp
                && outputs.is_multiple_of(2)
                && self.home(Projection::Gate).is_some() =>
            {
                let half = |side| {
                    let Spread { first, step, .. } = self.spread(side, outputs);
                    let rows = |pair: &Pair| {
                        Pair::new(
                            pair.b.every_row(first, step).row_range(0..outputs / 2),
                            pair.a.clone(),
                        )
                    };
                    self.place(
                        side,
                        pairs.iter().map(|(expert, pair)| (*expert, rows(pair))).collect(),
                        count,
                    )
                };
                Ok(half(Projection::Gate)?
                    .zip(half(Projection::Up)?)
                    .map(|(gate, up)| gate.into_iter().chain(up).collect()))
            }
            None if matches!(projection, Projection::Gate | Projection::Up)
                && self.home(Projection::GateUp).is_some() =>
            {
                let spread = Some(self.spread(projection, 2 * outputs));
                self.place(
                    Projection::GateUp,
                    pairs
                        .into_iter()
                        .map(|(expert, pair)| (expert, Pair { spread, ..pair }))
                        .collect(),
                    count,
                )
            }
            None => Ok(None),
        }
    }
}

/// Places one adapter's expert factors.
pub struct Placer<'a> {
    catalog: &'a Catalog,
    resolver: &'a Resolver<'a>,
    adapter: &'a Contents,
    /// Whether PEFT's products are `[in, out]`, if any expert matrix is oblong and so shows it.
    are_flipped: Option<bool>,
    /// Set once an orientation has been taken for granted that the files do not prove.
    pub has_assumed: Cell<bool>,
}

impl<'a> Placer<'a> {
    pub fn new(catalog: &'a Catalog, resolver: &'a Resolver<'a>, adapter: &'a Contents) -> Self {
        let placer =
            Self { catalog, resolver, adapter, are_flipped: None, has_assumed: Cell::new(false) };
        let evidence = adapter.targets.iter().find_map(|target| {
            let Change::Experts(experts @ Experts { is_interleaved: true, .. }) = &target.change
            else {
                return None;
            };
            let (block, projection, _) = placer.recognise(target).ok()??;
            let ([out, input], found) = (block.shape(projection)?, experts.pair(0).shape());
            (out != input && (found == [out, input] || found == [input, out]))
                .then_some(found[0] == input)
        });
        Self { are_flipped: evidence, ..placer }
    }

    /// The block and projection that a target names, and the expert if it names one.
    fn recognise(&self, target: &Target) -> Result<Option<(Block<'a>, Projection, Option<usize>)>> {
        let path = target.path();
        let module = path.strip_suffix(".weight").unwrap_or(&path);
        let projection = Projection::ALL
            .into_iter()
            .find(|projection| projection.names().contains(&names::leaf(module)));
        let mut outer = names::parent(module);
        let expert = names::number(names::leaf(outer))
            .filter(|_| names::leaf(names::parent(outer)) == "experts");
        if expert.is_some() {
            outer = names::parent(outer);
        }
        let container = CONTAINERS
            .iter()
            .find(|container| names::ends_with(outer, container))
            .map_or(0, |container| container.len() + 1);
        let block = self.resolver.module(&outer[..outer.len().saturating_sub(container)])?;
        Ok(block
            .zip(projection)
            .map(|(path, projection)| (Block { catalog: self.catalog, path }, projection, expert)))
    }

    /// The shares of a target that is a stack of factors, or of one expert's LoRA that has no weight
    /// of its own in the base. `None` if the base has no such experts.
    pub fn place(&self, target: &Target) -> Result<Option<Vec<Share>>> {
        self.shares(target).map_err(|error| error.within(target.path()))
    }

    /// A whole stack of mlx-lm's, cut into the base's separate experts.
    pub fn unstack(
        &self,
        target: &Target,
        stack: &Stored,
    ) -> Result<Option<Vec<(String, Stored)>>> {
        let found = self.recognise(target)?.filter(|_| self.adapter.dialect == Dialect::MlxLm);
        let (Some((block, projection, None)), [count, matrix @ ..]) = (found, &stack.shape[..])
        else {
            return Ok(None);
        };
        let (Some(Home::Separate(experts, name)), [_, _]) = (block.home(projection), matrix) else {
            return Ok(None);
        };
        let key = block
            .separate(&experts, name, *count, true)
            .map_err(|error| error.within(target.path()))?;
        let bytes = stack.part().bytes() / *count as u64;
        let slice = |expert| Stored {
            name: stack.name.clone(),
            dtype: stack.dtype,
            shape: matrix.into(),
            input: stack.input.clone(),
            offset: stack.offset + expert as u64 * bytes,
        };
        Ok(Some((0..*count).map(|expert| (key(expert), slice(expert))).collect()))
    }

    fn shares(&self, target: &Target) -> Result<Option<Vec<Share>>> {
        match (&target.change, self.recognise(target)?) {
            (Change::Update(Update::LowRank(pair), _), Some((block, projection, Some(expert)))) => {
                block.place(projection, vec![(expert, pair.clone())], None)
            }
            (Change::Experts(experts), Some((block, projection, None)))
                if block.home(Projection::Down).is_some() =>
            {
                let is_flipped = experts.is_interleaved && self.is_flipped(&block, projection)?;
                let natural =
                    |pair: Pair| if is_flipped { Pair::new(pair.a.t(), pair.b.t()) } else { pair };
                let pairs = (0..experts.count)
                    .map(|expert| (expert, natural(experts.pair(expert))))
                    .collect();
                block.place(projection, pairs, Some(experts.count))
            }
            // Any other stack of mlx-lm's is under the same name in a converted base.
            (Change::Experts(experts), _) if !experts.is_interleaved => {
                let share = |key: &String, expert| Share {
                    key: key.clone(),
                    expert: Some((expert, Some(experts.count))),
                    pair: experts.pair(expert),
                    transposed: false,
                };
                Ok(self
                    .resolver
                    .tensor(&target.path())?
                    .map(|key| (0..experts.count).map(|expert| share(&key, expert)).collect()))
            }
            _ => Ok(None),
        }
    }

    /// PEFT changed the orientation of these factors in 0.19.1. Shapes show it unless all are square.
    fn is_flipped(&self, block: &Block, projection: Projection) -> Result<bool> {
        let is_square = block.shape(projection).is_some_and(|[out, input]| out == input);
        if self.are_flipped.is_some() || !is_square {
            return Ok(self.are_flipped.unwrap_or(false));
        }
        const CHANGE: [usize; 3] = [0, 19, 1];
        let hints = &self.adapter.hints;
        // Llama 4 holds its experts `[in, out]` and, unlike the others that do, does not tell PEFT.
        let is_llama4 = self.catalog.config.is_type(|name| name.starts_with("llama4"));
        let is_in_out = is_llama4 || block.is_gpt_oss();
        let is_out_in =
            !is_in_out && matches!(block.home(Projection::Down), Some(Home::Separate(..)));
        match (hints.peft_version, hints.is_development_build) {
            (Some(version), is_early) if version > CHANGE || (version == CHANGE && !is_early) => {
                self.has_assumed.set(self.has_assumed.get() || block.is_gpt_oss());
                Ok(is_llama4)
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
