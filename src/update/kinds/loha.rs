//! LoHa: `W + s (B₁·A₁) ⊙ (B₂·A₂)`, where `⊙` multiplies element by element.

use super::{Kind, Method};
use crate::common::error::{Result, ensure};
use crate::update::factor::matrix::Matrix;
use crate::update::factor::pair::Pair;
use crate::update::module::{Module, expect_shape};
use crate::update::reference::{self, Blocks, Reference, combine};
use crate::update::target::{Frame, Target};
use crate::update::term::{Block, Product, Term};
use crate::update::{Update, Usage};

pub const KIND: Kind = Kind {
    method: Method::LoHa,
    peft_type: ("LOHA", None),
    tensors: &["hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b", "hada_t1", "hada_t2"],
    alpha_field: Some("alpha"),
    is_add_on: false,
    reader: |fields, _| {
        fields.ignore(&LYCORIS_TRAINING_FIELDS);
        Box::new(read)
    },
};

pub(super) const LYCORIS_TRAINING_FIELDS: [&str; 4] =
    ["init_weights", "rank_dropout", "module_dropout", "use_effective_conv2d"];

/// A pair as LyCORIS saves it. If it has the core of a Tucker decomposition, as a convolution may,
/// the first factor is stored transposed.
pub(super) fn lycoris_pair(module: &mut Module, roles: [&str; 2], core: &str) -> Result<Pair> {
    let [b, a] = module.take(roles)?;
    expect_shape(&b, b.shape.len() == 2, "a matrix")?;
    expect_shape(&a, a.shape.len() == 2, "a matrix")?;
    let Some(core) = module.take_optional(core) else {
        return Pair::checked(Matrix::of(&b), Matrix::of(&a));
    };
    let pair = Pair::checked(Matrix::of(&b).t(), Matrix::of(&a))?;
    expect_shape(&core, core.shape.starts_with(&[pair.rank(); 2]), "[rank, rank, ...]")?;
    Ok(Pair { core: Some(Matrix::of(&core).into()), ..pair })
}

fn read(module: &mut Module) -> Result<Vec<Target>> {
    let one = lycoris_pair(module, ["hada_w1_a", "hada_w1_b"], "hada_t1")?;
    let two = lycoris_pair(module, ["hada_w2_a", "hada_w2_b"], "hada_t2")?;
    ensure!(
        one.shape() == two.shape() && one.rank() == two.rank(),
        InvalidAdapter,
        "the two products of {} are {:?} of rank {} and {:?} of rank {}; save the adapter again",
        module.path,
        one.shape(),
        one.rank(),
        two.shape(),
        two.rank()
    );
    Ok(vec![module.scaled(LoHa(one, two), Frame::Flat)?])
}

#[derive(Debug)]
struct LoHa(Pair, Pair);

impl Update for LoHa {
    fn name(&self) -> &'static str {
        "LoHa"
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
        Some(self.1.is_zero() || self.0.is_zero())
    }

    fn term(&self, usage: Usage) -> Result<Term> {
        let open = |pair: &Pair| pair.open(usage.transposed, usage.cache);
        let one = Product::new(open(&self.0)?, usage.scale * usage.strength);
        let add = |block: &mut Block| {
            let pairs = block.products[0].iter().zip(block.products[1]);
            let sums = block.sums.extra()?.values.iter_mut();
            sums.zip(pairs).for_each(|(sum, (one, two))| *sum += one * two);
            Ok(())
        };
        Ok(Term::PerBlock(vec![one, Product::new(open(&self.1)?, 1.0)], Box::new(add)))
    }

    fn reference<'a>(&'a self, usage: Usage<'a>, _: Blocks) -> Result<Reference<'a>> {
        let one = reference::Product::new(&self.0, usage.scale, usage)?;
        let two = reference::Product::new(&self.1, 1.0, usage)?;
        Ok(Box::new(move |rows, _| {
            Ok(combine(one.rows(rows.clone())?, &two.rows(rows)?, |one, two| one * two))
        }))
    }
}
