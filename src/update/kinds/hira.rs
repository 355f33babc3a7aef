//! HiRA: `W + W ⊙ (B·A)`, where `⊙` multiplies element by element.

use super::{Kind, Method, lora};
use crate::common::error::{Result, ensure};
use crate::update::factor::matrix::Matrix;
use crate::update::factor::pair::Pair;
use crate::update::module::Module;
use crate::update::reference::{self, Blocks, Reference, combine};
use crate::update::target::Target;
use crate::update::term::{Product, Term};
use crate::update::{Fit, Update, Usage};

const LINEAR: [&str; 2] = ["hira_A", "hira_B"];
const EMBEDDING: [&str; 2] = ["hira_embedding_A", "hira_embedding_B"];

pub const KIND: Kind = Kind {
    method: Method::Hira,
    peft_type: ("HIRA", None),
    tensors: &[LINEAR[0], LINEAR[1], EMBEDDING[0], EMBEDDING[1]],
    alpha_field: None,
    is_add_on: false,
    reader: |fields, stated| {
        if stated == Some(Method::Hira) {
            fields.ignore(&["hira_dropout", "init_weights"]);
            // PEFT saves `rank_pattern` and builds its layers without it. No scale depends on a rank.
            if fields.get("rank_pattern").is_some() {
                fields.hide(&["r", "rank_pattern"]);
            }
        }
        Box::new(read)
    },
};

fn read(module: &mut Module) -> Result<Vec<Target>> {
    let is_embedding = EMBEDDING.iter().any(|role| module.get(role).is_some());
    let tensors = module.take(if is_embedding { EMBEDDING } else { LINEAR })?;
    let (pair, frame) = lora::factors(tensors, is_embedding)?;
    module.unscaled(Hira(pair), frame)
}

#[derive(Debug)]
struct Hira(Pair);

impl Update for Hira {
    fn name(&self) -> &'static str {
        "HiRA"
    }

    fn shape(&self) -> [Option<usize>; 2] {
        self.0.shape().map(Some)
    }

    fn rank(&self) -> Option<usize> {
        Some(self.0.rank())
    }

    fn tensor(&self) -> &Matrix {
        &self.0.a
    }

    fn is_untrained(&self) -> Option<bool> {
        Some(self.0.is_zero())
    }

    fn check_fit(&self, fit: Fit) -> Result<()> {
        ensure!(
            !fit.is_scaled_table,
            Unsupported,
            "this model multiplies what its embedding looks up, and PEFT adds HiRA's change after that, so a fused one would be too strong; run the adapter unmerged"
        );
        Ok(())
    }

    fn can_be_cut(&self) -> bool {
        false
    }

    fn term(&self, usage: Usage) -> Result<Term> {
        Ok(Term::Gains(Product::new(self.0.open(usage.transposed, usage.cache)?, usage.strength)))
    }

    fn reference<'a>(&'a self, usage: Usage<'a>, _: Blocks) -> Result<Reference<'a>> {
        let product = reference::Product::new(&self.0, 1.0, usage)?;
        Ok(Box::new(move |rows, old| Ok(combine(product.rows(rows)?, old, |gain, old| gain * old))))
    }

    /// A tool may round the gain, and its product with the weight.
    fn weight_roundings(&self) -> u8 {
        2
    }
}
