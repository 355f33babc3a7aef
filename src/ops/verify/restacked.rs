//! Finds the weights of a plan inside the stacks that mlx-lm makes of them: one matrix for each
//! expert, or for each head of a latent attention.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::portion::Portion;
use crate::catalog::Catalog;
use crate::codec::describe;
use crate::common::names;
use crate::family::Framework;
use crate::family::mlx_conversion::{ALTERNATING_BIASES, LATENT_ATTENTION};
use crate::family::transform::{Rows, Transform};
use crate::plan::place::experts;
use crate::plan::place::pieces::Piece;
use crate::plan::place::resolve::{Index, Resolver};
use crate::plan::step::Step;

/// The steps that the fused model has no tensor for, by name.
type Missing<'a> = BTreeMap<&'a str, &'a Step>;

/// All that one fused tensor is made of, each portion with the name of its step.
type Contents = Vec<(Arc<str>, Portion)>;

/// The portions of each weight, by its name.
#[derive(Default)]
pub struct Restacked(BTreeMap<Arc<str>, Vec<Portion>>);

impl Restacked {
    /// Claims each of the fused model's `unclaimed` tensors that consists wholly of missing weights.
    pub fn find(
        base: &Catalog,
        missing: &Missing,
        fused: &Catalog,
        unclaimed: &mut BTreeSet<&str>,
    ) -> Self {
        let mut found = Self::default();
        if missing.is_empty() || unclaimed.is_empty() {
            return found;
        }
        let index = Index::new(base);
        let resolver = Resolver { framework: Framework::MlxLm, ..index.resolver() };
        let mut seen = BTreeSet::new();
        unclaimed.retain(|key| {
            let search = Search { resolver: &resolver, missing, key: fused.shared(key) };
            let shape = describe(fused, key).map(|(_, shape)| shape).unwrap_or_default();
            let contents = match shape[..] {
                _ if shape.contains(&0) => None,
                [count, rows, cols] => search
                    .heads([count, rows, cols])
                    .or_else(|| search.experts([count, rows, cols])),
                [count, outputs] => search.biases(count, outputs),
                _ => None,
            };
            // A second stack of the same values must not make up for one that is missing.
            let is_new = |(name, it): &(Arc<str>, Portion)| {
                seen.insert((name.clone(), it.taken.first, it.turned.clone().map(|it| it.start)))
            };
            let Some(contents) = contents.filter(|all| all.iter().all(is_new)) else { return true };
            for (name, portion) in contents {
                found.0.entry(name).or_default().push(portion);
            }
            false
        });
        found
    }

    /// The portions of a step's weight, and whether they are all of it.
    pub fn take(&mut self, step: &Step) -> (Vec<Portion>, bool) {
        let portions = self.0.remove(&step.name).unwrap_or_default();
        let count: usize = portions.iter().map(|it| it.taken.count * it.cols).sum();
        (portions, count > 0 && count == step.shape.iter().product::<usize>())
    }
}

/// The search for what the fused model's `key` consists of. Each way fails unless the shapes fit.
struct Search<'a> {
    resolver: &'a Resolver<'a>,
    missing: &'a Missing<'a>,
    key: Arc<str>,
}

impl Search<'_> {
    fn portion(&self, at: usize, cols: usize, taken: Rows) -> Portion {
        Portion { key: self.key.clone(), at, cols, taken, turned: None }
    }

    /// If the key ends in one of two parts: the whole beside it, and whether the key is the second.
    fn whole(&self, [whole, parts @ ..]: [&str; 3]) -> Option<(&Step, bool)> {
        let at = parts.iter().position(|part| names::ends_with(&self.key, part))?;
        let path = [self.key.strip_suffix(parts[at])?, whole].concat();
        Some((self.missing.get(&*self.resolver.key(&path).ok()??)?, at == 1))
    }

    fn experts(&self, [count, rows, cols]: [usize; 3]) -> Option<Contents> {
        let portion = |(expert, Piece { key, transform }): (usize, Piece)| {
            let Transform { take: None, put, transposed, expert: in_stack } = transform else {
                return None;
            };
            let (first, stored) = match (in_stack, &self.missing.get(&*key)?.shape[..]) {
                (None, &[height, width]) => (0, [height, width]),
                (Some(_), &[all, height, width]) if all == count => {
                    (expert * height, [height, width])
                }
                _ => return None,
            };
            let [total, length] = if transposed { [stored[1], stored[0]] } else { stored };
            let mut taken = put.unwrap_or(Rows::range(0, total, total));
            if (taken.count, taken.total, taken.interleaved, length) != (rows, total, None, cols) {
                return None;
            }
            let turned = transposed.then(|| first..first + cols);
            taken.first += if transposed { 0 } else { first };
            Some((key, Portion { turned, ..self.portion(expert * rows, cols, taken) }))
        };
        let pieces = experts::find_stack(self.resolver, &self.key, count, rows)?;
        pieces.into_iter().enumerate().map(portion).collect()
    }

    fn heads(&self, [heads, rows, cols]: [usize; 3]) -> Option<Contents> {
        let (step, is_values) = self.whole(LATENT_ATTENTION)?;
        let [total, width] = step.shape[..] else { return None };
        let (each, [own, length]) =
            (total / heads, if is_values { [rows, cols] } else { [cols, rows] });
        let portion = |head: usize| {
            let (taken, turned) = if is_values {
                (Rows::range((head + 1) * each - own, own, total), None)
            } else {
                (Rows::range(0, width, width), Some(head * each..head * each + own))
            };
            (step.name.clone(), Portion { turned, ..self.portion(head * rows, cols, taken) })
        };
        (each * heads == total && own < each && length == width)
            .then(|| (0..heads).map(portion).collect())
    }

    fn biases(&self, count: usize, outputs: usize) -> Option<Contents> {
        let (step, is_up) = self.whole(ALTERNATING_BIASES)?;
        let portion = self.portion(0, 1, Rows::half(is_up, true, 2 * count * outputs));
        (step.shape[..] == [count, 2 * outputs]).then(|| vec![(step.name.clone(), portion)])
    }
}
