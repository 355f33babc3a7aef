//! Trainable tokens: some rows of an embedding are replaced. Despite its name, PEFT's
//! `trainable_tokens_delta` holds the new rows, and not their differences from the old ones.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde_json::Value;

use super::{Kind, Method, Reader};
use crate::common::error::{Result, bail, ensure};
use crate::family::roles;
use crate::io::fields::Fields;
use crate::io::json;
use crate::io::pattern::Suffixes;
use crate::update::factor::dense::add_scaled;
use crate::update::factor::matrix::Matrix;
use crate::update::module::{CONFIG, Module, expect_shape};
use crate::update::reference::{self, Blocks, Reference, combine};
use crate::update::target::{Frame, Target};
use crate::update::term::Term;
use crate::update::{Update, Usage};

const VALUES: &str = "trainable_tokens_delta";

pub const KIND: Kind = Kind {
    method: Method::Tokens,
    peft_type: ("TRAINABLE_TOKENS", None),
    tensors: &[VALUES],
    alpha_field: None,
    is_add_on: true,
    reader,
};

fn reader(fields: &mut Fields, stated: Option<Method>) -> Reader {
    let is_alone = stated == Some(Method::Tokens);
    let field = if is_alone { "token_indices" } else { "trainable_token_indices" };
    let lists = fields.read(field, "a list of token numbers, or one for each module", parse_lists);
    let lists = lists.unwrap_or_default();
    let modules: Suffixes = lists.iter().map(|(module, _)| module.clone()).collect();
    Box::new(move |module| {
        // A head that is tied to the embedding has the embedding's tokens, and no list of its own.
        let tied = || {
            let embedding = || lists.iter().position(|(name, _)| roles::is_token_embedding(name));
            roles::is_head(module.path).then(embedding)?
        };
        let list = modules.first_match(module.path).or_else(tied);
        read(module, list.map(|at| &lists[at].1)).map(|target| vec![target])
    })
}

/// The token numbers, by the ending of their module's path. An empty ending stands for any module.
fn parse_lists(value: &Value) -> Option<Vec<(String, Arc<[usize]>)>> {
    let list = |value: &Value| value.as_array()?.iter().map(json::count).collect::<Option<_>>();
    match value.as_object() {
        Some(modules) => {
            modules.iter().map(|(module, value)| Some((module.clone(), list(value)?))).collect()
        }
        None => Some(vec![(String::new(), list(value)?)]),
    }
}

fn read(module: &mut Module, indices: Option<&Arc<[usize]>>) -> Result<Target> {
    let [values] = module.take([VALUES])?;
    let Some(indices) = indices else {
        bail!(
            InvalidAdapter,
            "{} replaces rows, but {CONFIG} does not say which in trainable_token_indices",
            values.name
        );
    };
    let fits = matches!(values.shape[..], [rows, _] if rows == indices.len());
    expect_shape(&values, fits, format_args!("[{}, width]", indices.len()))?;
    ensure!(
        indices.iter().collect::<BTreeSet<_>>().len() == indices.len(),
        InvalidAdapter,
        "trainable_token_indices names a token of {} twice",
        module.path
    );
    let tokens = Tokens { indices: indices.clone(), values: Matrix::of(&values) };
    Ok(Target::updating(module.path, tokens, Frame::Stored, 1.0))
}

#[derive(Clone, Debug)]
struct Tokens {
    indices: Arc<[usize]>,
    values: Matrix,
}

impl Tokens {
    /// The new rows that lie in `rows`, each with its position there.
    fn within(&self, rows: std::ops::Range<usize>) -> impl Iterator<Item = (usize, Matrix)> {
        let first = rows.start;
        let inside = self.indices.iter().enumerate().filter(move |(_, index)| rows.contains(index));
        inside.map(move |(at, index)| (index - first, self.values.row_range(at..at + 1)))
    }
}

impl Update for Tokens {
    fn name(&self) -> &'static str {
        "trainable tokens"
    }

    fn shape(&self) -> [Option<usize>; 2] {
        [None, Some(self.values.cols)]
    }

    fn rank(&self) -> Option<usize> {
        None
    }

    fn tensor(&self) -> &Matrix {
        &self.values
    }

    fn is_untrained(&self) -> Option<bool> {
        None
    }

    fn term(&self, usage: Usage) -> Result<Term> {
        let (tokens, strength) = (self.clone(), usage.strength);
        Ok(Term::per_block(move |block| {
            for (row, new) in tokens.within(block.rows.clone()) {
                let new = new.read(block.cache)?.values;
                block.sums.row_gains()[row] -= strength;
                add_scaled(block.sums.extra()?.row_mut(row), strength as f32, &new);
            }
            Ok(())
        }))
    }

    fn reference<'a>(&'a self, usage: Usage<'a>, _: Blocks) -> Result<Reference<'a>> {
        Ok(Box::new(move |rows, old| {
            let mut change = Vec::with_capacity(old.len());
            for (row, old) in rows.zip(old.chunks(usage.cols)) {
                change.extend(match self.indices.iter().position(|index| *index == row) {
                    Some(at) => {
                        let new = reference::read(&self.values.row_range(at..at + 1), usage)?;
                        combine(new, old, |new, old| new - old)
                    }
                    None => vec![0.0; old.len()],
                });
            }
            Ok(change)
        }))
    }

    fn replaced_rows(&self) -> Option<(&[usize], &Matrix)> {
        Some((&self.indices, &self.values))
    }

    fn fits_transposed(&self, _: usize) -> bool {
        false
    }
}
