//! VeRA: `W + diag(b) B·diag(d) A`. Only `b` and `d` are trained. `A` and `B` are random and shared,
//! and each module takes as many of `B`'s rows and of `A`'s columns as it needs.

use std::sync::Arc;

use super::{Kind, Method, Reader};
use crate::common::error::{Result, ensure};
use crate::io::fields::Fields;
use crate::io::header::Stored;
use crate::linalg;
use crate::update::factor::matrix::Matrix;
use crate::update::factor::pair::Pair;
use crate::update::module::{Module, expect_shape};
use crate::update::reference::{self, Blocks, Leeway, Reference};
use crate::update::target::{Frame, Target};
use crate::update::term::{Product, Term};
use crate::update::{Fit, Update, Usage};

const TRAINED: [&str; 2] = ["vera_lambda_b", "vera_lambda_d"];
pub const SHARED: [&str; 2] = ["vera_A", "vera_B"];

pub const KIND: Kind = Kind {
    method: Method::Vera,
    peft_type: ("VERA", None),
    tensors: &[TRAINED[0], TRAINED[1], SHARED[0], SHARED[1]],
    alpha_field: None,
    is_add_on: false,
    reader,
};

fn reader(fields: &mut Fields, stated: Option<Method>) -> Reader {
    if stated == Some(Method::Vera) {
        fields.ignore(&["projection_prng_key", "vera_dropout", "d_initial", "init_weights"]);
        if fields.has("save_projection") && !fields.flag("save_projection") {
            let message = "save_projection is false, so VeRA's shared matrices were not saved, and only torch's generator can draw them again; merge it with PEFT";
            fields.refuse("save_projection", message);
        }
    }
    Box::new(read)
}

fn read(module: &mut Module) -> Result<Vec<Target>> {
    let [of_outputs, of_ranks] = module.take(TRAINED)?;
    ensure!(
        SHARED.iter().any(|role| module.get(role).is_some()),
        Unsupported,
        "{} needs vera_A and vera_B, which the file lacks, as it does if save_projection was false; merge it with PEFT",
        module.path
    );
    let [a, b] = module.take(SHARED)?;
    expect_shape(&of_outputs, of_outputs.shape.len() == 1, "[out]")?;
    expect_shape(&of_ranks, of_ranks.shape.len() == 1, "[rank]")?;
    let (outputs, rank) = (of_outputs.count(), of_ranks.count());
    let has_rank = matches!(a.shape[..], [rows, _] if rows == rank);
    expect_shape(&a, has_rank, format_args!("[{rank}, in] for {}", of_ranks.name))?;
    let covers = matches!(b.shape[..], [rows, cols] if rows >= outputs && cols == rank);
    expect_shape(&b, covers, format_args!("[{outputs} or more, {rank}] for {}", of_outputs.name))?;
    let shared = Pair::new(Matrix::of(&b).row_range(0..outputs), Matrix::of(&a));
    module.unscaled(Vera { shared, of_outputs, of_ranks }, Frame::Linear)
}

#[derive(Debug)]
struct Vera {
    /// `A` has all its columns, since only the weight shows how many are used.
    shared: Pair,
    of_outputs: Arc<Stored>,
    of_ranks: Arc<Stored>,
}

impl Vera {
    fn a(&self, usage: Usage) -> Matrix {
        self.shared.a.t().row_range(0..usage.shape()[1]).t()
    }
}

impl Update for Vera {
    fn name(&self) -> &'static str {
        "VeRA"
    }

    fn shape(&self) -> [Option<usize>; 2] {
        [Some(self.shared.b.rows), None]
    }

    fn rank(&self) -> Option<usize> {
        Some(self.shared.rank())
    }

    fn tensor(&self) -> &Matrix {
        &self.shared.a
    }

    fn is_untrained(&self) -> Option<bool> {
        Some([&self.of_outputs, &self.of_ranks].iter().any(|it| Matrix::vector(it).is_zero()))
    }

    fn check_fit(&self, Fit { shape: [_, inputs], .. }: Fit) -> Result<()> {
        ensure!(
            inputs <= self.shared.a.cols,
            Mismatch,
            "it has {inputs} inputs, and {} covers only {}; use the base that the adapter was trained on",
            self.shared.a.key(),
            self.shared.a.cols
        );
        Ok(())
    }

    fn can_be_cut(&self) -> bool {
        false
    }

    fn term(&self, usage: Usage) -> Result<Term> {
        let scaled = |matrix: &Matrix, gains| {
            let mut values = matrix.read(usage.cache)?;
            let gains = Matrix::vector(gains).read(usage.cache)?.values;
            for (row, gain) in values.values.chunks_mut(values.cols).zip(gains) {
                row.iter_mut().for_each(|value| *value *= gain);
            }
            Ok(linalg::Matrix { rows: values.rows, cols: values.cols, values: values.values })
        };
        let b: Result<_> = scaled(&self.shared.b, &self.of_outputs);
        Product::computed([b?, scaled(&self.a(usage), &self.of_ranks)?], usage).map(Term::Product)
    }

    fn reference<'a>(&'a self, usage: Usage<'a>, weight: Blocks) -> Result<Reference<'a>> {
        Ok(self.reference_with_leeway(usage, weight)?.0)
    }

    fn reference_with_leeway<'a>(
        &'a self,
        usage: Usage<'a>,
        _: Blocks,
    ) -> Result<(Reference<'a>, Leeway)> {
        let ([outputs, inputs], rank) = (usage.shape(), self.shared.rank());
        let read = |matrix: &Matrix| reference::read(matrix, usage);
        let (b, of_outputs) = (read(&self.shared.b)?, read(&Matrix::vector(&self.of_outputs))?);
        let (a, of_ranks) = (read(&self.a(usage))?, read(&Matrix::vector(&self.of_ranks))?);
        let left = |out: usize, k: usize| of_outputs[out] * b[out * rank + k] * of_ranks[k];
        let left = linalg::Matrix::from_fn(outputs, rank, left)?;
        reference::of_factors([left, linalg::Matrix { rows: rank, cols: inputs, values: a }], usage)
    }

    fn is_product(&self) -> bool {
        true
    }

    fn fits_transposed(&self, size: usize) -> bool {
        self.shared.b.rows == size
    }
}
