//! The size of an adapter's update, worked out from its factors alone.

use std::collections::{BTreeMap, BTreeSet};

use super::info::AdapterInfo;
use super::{Member, lookup};
use crate::common::error::Result;
use crate::family::diffusion::prefixes;
use crate::update::factor::cache::Cache;
use crate::update::factor::sum::{self, Summand};
use crate::update::target::Change;

/// The Frobenius norm of all that plain LoRA adds to a module, or `None` if it adds nothing there.
pub fn of_module(members: &[Member], module: &str) -> Result<Option<f64>> {
    // By parameter and expert: each is a matrix of its own.
    let mut matrices = BTreeMap::<_, Vec<_>>::new();
    for (member, target) in lookup::targets_of(members, module)? {
        let pairs = match &target.change {
            Change::Update(update, _) => Vec::from_iter(update.plain_lora().cloned()),
            Change::Experts(experts) => (0..experts.count).map(|at| experts.pair(at)).collect(),
            Change::Saved { .. } => Vec::new(),
        };
        for (expert, pair) in pairs.into_iter().enumerate() {
            let summand = Summand { pair, scale: target.scale * member.weight };
            matrices.entry((&target.parameter, expert)).or_default().push(summand);
        }
    }
    let cache = Cache::default();
    let squares = matrices.values().map(|summands| sum::square_norm(summands, &cache));
    let sum: f64 = squares.sum::<Result<_>>()?;
    Ok((!matrices.is_empty()).then(|| sum.max(0.0).sqrt()))
}

/// The size of an adapter's update in one layer, or in one module outside the layers.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
pub struct UpdateNorm {
    path: String,
    layer: Option<usize>,
    norm: f64,
}

impl UpdateNorm {
    /// The path up to the layer's number, such as `model.layers`, or else the whole module.
    pub fn path(&self) -> &str {
        &self.path
    }

    /// The layer's number, which is the first number in the path of its modules.
    pub fn layer(&self) -> Option<usize> {
        self.layer
    }

    /// The Frobenius norm of all updates there together.
    pub fn norm(&self) -> f64 {
        self.norm
    }
}

pub fn by_layer(members: &[Member], info: &AdapterInfo) -> Result<Vec<UpdateNorm>> {
    let modules: BTreeSet<_> = info.targets().iter().map(|target| target.module()).collect();
    let mut norms = BTreeMap::<_, f64>::new();
    for module in modules {
        if let Some(norm) = of_module(members, module)? {
            let total = norms.entry(path_and_layer(module)).or_default();
            *total = total.hypot(norm);
        }
    }
    Ok(norms.into_iter().map(|((path, layer), norm)| UpdateNorm { path, layer, norm }).collect())
}

fn path_and_layer(module: &str) -> (String, Option<usize>) {
    let dotted = prefixes::is_underscored(module).then(|| module.replace('_', "."));
    let parts: Vec<_> = dotted.as_deref().unwrap_or(module).split('.').collect();
    let number = parts.iter().enumerate().find_map(|(at, part)| Some((at, part.parse().ok()?)));
    number.map_or((module.into(), None), |(at, layer)| {
        (module[..parts[..at].join(".").len()].into(), Some(layer))
    })
}
