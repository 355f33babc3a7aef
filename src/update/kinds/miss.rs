//! MiSS: one trained block `M` is added again and again, so that `W[o, i]` gains `M[i mod r, o]`.
//!
//! With `mini`, `M` is narrow and repeats along the outputs too. With `bat`, each `r` outputs have a
//! square `M` of their own, and each square `X` of their weights gains `X·M + M`.

use super::{Kind, Method, Reader};
use crate::common::error::{Result, ensure};
use crate::io::fields::Fields;
use crate::linalg;
use crate::mlx::algebra::View;
use crate::update::factor::dense::Dense;
use crate::update::factor::matrix::Matrix;
use crate::update::module::{Module, expect_shape};
use crate::update::reference::{self, Blocks, Reference};
use crate::update::target::{Frame, Target};
use crate::update::term::{Patch, Product, Term};
use crate::update::{Fit, Update, Usage};

const BLOCK: &str = "miss_block";

pub const KIND: Kind = Kind {
    method: Method::Miss,
    peft_type: ("MISS", None),
    tensors: &[BLOCK],
    alpha_field: None,
    is_add_on: false,
    reader,
};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Form {
    #[default]
    Balance,
    /// With the width of its block.
    Mini(usize),
    Bat,
}

fn reader(fields: &mut Fields, stated: Option<Method>) -> Reader {
    let form = (stated == Some(Method::Miss)).then(|| {
        fields.ignore(&["miss_dropout"]);
        let width = fields.rank("mini_r").unwrap_or(1);
        let form = fields.read("init_weights", r#"true, false, "bat" or "mini""#, |value| {
            match value.as_str() {
                Some("bat") => Some(Form::Bat),
                Some("mini") => Some(Form::Mini(width)),
                _ => value.as_bool().map(|_| Form::Balance),
            }
        });
        form.unwrap_or_default()
    });
    Box::new(move |module| read(module, form.ok_or_else(|| module.needs("init_weights"))?))
}

fn read(module: &mut Module, form: Form) -> Result<Vec<Target>> {
    let [block] = module.take([BLOCK])?;
    let (fits, expected) = match (form, &block.shape[..]) {
        (Form::Balance, shape) => (shape.len() == 2, r#"[r, out] unless init_weights is "bat""#),
        (Form::Mini(width), shape) => (shape.get(1..) == Some(&[width]), "[r, mini_r]"),
        (Form::Bat, shape) => (matches!(shape, [_, r, c] if r == c), "[out / r, r, r]"),
    };
    expect_shape(&block, fits, expected)?;
    let block = Matrix::with_cols(&block, block.shape[1]);
    module.unscaled(Miss { block, form }, Frame::Linear)
}

#[derive(Debug)]
struct Miss {
    /// With `bat` it is `[out, r]`: the squares, one below the other.
    block: Matrix,
    form: Form,
}

/// The change that `bat` makes, from the squares.
fn bat(squares: &Dense, Patch { outputs, values, .. }: &Patch) -> Result<Dense> {
    let (size, mut change, mut at) = (squares.cols, Dense::zeros(values.rows, values.cols)?, 0);
    for group in outputs.chunk_by(|one, next| one / size == next / size) {
        let span = at..at + group.len() * values.cols;
        let sums = &mut change.values[span.clone()];
        for (row, output) in sums.chunks_mut(values.cols).zip(group) {
            row.chunks_mut(size).for_each(|run| run.copy_from_slice(squares.row(*output)));
        }
        let square = View::new(&squares.values[group[0] / size * size * size..], size, size);
        View::new(&values.values[at..], span.len() / size, size).add_product(square, sums)?;
        at = span.end;
    }
    Ok(change)
}

impl Update for Miss {
    fn name(&self) -> &'static str {
        "MiSS"
    }

    fn shape(&self) -> [Option<usize>; 2] {
        match self.form {
            Form::Balance => [Some(self.block.cols), None],
            Form::Mini(_) => [None, None],
            Form::Bat => [Some(self.block.rows), None],
        }
    }

    fn rank(&self) -> Option<usize> {
        Some(if self.form == Form::Bat { self.block.cols } else { self.block.rows })
    }

    fn tensor(&self) -> &Matrix {
        &self.block
    }

    fn is_untrained(&self) -> Option<bool> {
        Some(self.block.is_zero())
    }

    fn check_fit(&self, Fit { shape: [outputs, inputs], .. }: Fit) -> Result<()> {
        let Matrix { rows, cols, .. } = self.block;
        let fits = match self.form {
            Form::Balance | Form::Mini(_) => outputs.is_multiple_of(cols) && rows <= inputs,
            Form::Bat => inputs.is_multiple_of(cols),
        };
        ensure!(
            fits,
            Mismatch,
            "it has {outputs} outputs and {inputs} inputs, which {} of the shape {:?} does not tile; use the base that the adapter was trained on",
            self.block.key(),
            self.block.tensor.shape
        );
        Ok(())
    }

    fn can_be_cut(&self) -> bool {
        false
    }

    fn term(&self, usage: Usage) -> Result<Term> {
        let (block, [outputs, inputs]) = (self.block.read(usage.cache)?, usage.shape());
        if self.form == Form::Bat {
            let reach = block.cols;
            return Ok(Term::Mixed { reach, mix: Box::new(move |patch| bat(&block, patch)) });
        }
        let rank = block.rows;
        let b = linalg::Matrix::from_fn(outputs, rank, |out, k| block.row(k)[out % block.cols])?;
        let a = linalg::Matrix::from_fn(rank, inputs, |k, input| f32::from(input % rank == k))?;
        Product::computed([b, a], usage).map(Term::Product)
    }

    fn reference<'a>(&'a self, usage: Usage<'a>, weight: Blocks) -> Result<Reference<'a>> {
        let Matrix { rows, cols, .. } = self.block;
        let block = reference::read(&self.block, usage)?;
        reference::by_output(usage, weight, move |output, old| {
            let change = |input: usize| {
                if self.form != Form::Bat {
                    return block[input % rows * cols + output % cols];
                }
                let (run, column) = (&old[input - input % cols..][..cols], input % cols);
                let square = block[(output - output % cols) * cols + column..].iter().step_by(cols);
                let mixed: f64 = run.iter().zip(square).map(|(old, factor)| old * factor).sum();
                mixed + block[output * cols + column]
            };
            old.iter().enumerate().map(|(input, old)| old + change(input)).collect()
        })
    }

    fn is_product(&self) -> bool {
        self.form != Form::Bat
    }

    fn weight_roundings(&self) -> u8 {
        u8::from(self.form == Form::Bat)
    }
}
