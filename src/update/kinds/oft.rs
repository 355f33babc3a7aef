//! OFT: `W · Rᵀ`, where `R` is block-diagonal and turns the inputs. An embedding becomes `W · R`.
//!
//! Each block comes from a skew-symmetric `Q`, of which the strict upper triangle is saved. It is the
//! Cayley transform `(I − Q)(I + Q)⁻¹`, or by default a short series that turns the other way.

use super::{Kind, Method, Reader};
use crate::common::error::{Result, bail, ensure};
use crate::common::limits;
use crate::io::fields::Fields;
use crate::io::json;
use crate::linalg;
use crate::update::factor::blocks::BlockDiagonal;
use crate::update::factor::matrix::Matrix;
use crate::update::module::{Module, Tensors, expect_shape};
use crate::update::reference::{self, Blocks, Reference, dot};
use crate::update::target::{Frame, Target};
use crate::update::term::{Patch, Term};
use crate::update::{Fit, Update, Usage};

const LINEAR: &str = "oft_R";
const EMBEDDING: &str = "oft_embedding_R";
/// The tensors of PEFT before 0.16.
const OLDER: [&str; 2] = ["oft_r", "oft_s"];

pub const KIND: Kind = Kind {
    method: Method::Oft,
    peft_type: ("OFT", None),
    tensors: &[LINEAR, EMBEDDING, OLDER[0], OLDER[1]],
    alpha_field: None,
    is_add_on: false,
    reader,
};

#[derive(Clone, Debug)]
struct Options {
    /// The coefficient of each power of `Q`, from the zeroth, unless the transform is exact.
    series: Option<Vec<f64>>,
    /// With `coft`, the most that the norm of all blocks together may be.
    radius: Option<f64>,
    is_shared: bool,
    /// PEFT before 0.22 turned a convolution's patches and then summed those that overlap.
    folds_patches: bool,
}

fn reader(fields: &mut Fields, stated: Option<Method>) -> Reader {
    let options = (stated == Some(Method::Oft)).then(|| options(fields));
    Box::new(move |module| {
        if OLDER.iter().any(|role| module.get(role).is_some()) {
            bail!(
                Unsupported,
                "{} are in the layout of OFT before PEFT 0.16, which lorafuse does not read; merge the adapter with the PEFT that trained it",
                module.keys()
            );
        }
        read(module, options.clone().ok_or_else(|| module.needs("use_cayley_neumann"))?)
    })
}

fn options(fields: &mut Fields) -> Options {
    // The tensors show the size of the blocks. PEFT adjusts it to each layer, and `r` counts them.
    fields.hide(&["r"]);
    fields.ignore(&["oft_block_size", "module_dropout", "init_weights"]);
    let version = fields.version("peft_version");
    let expected = format!("a whole number up to {}", limits::SERIES_TERMS);
    let terms = fields.read("num_cayley_neumann_terms", &expected, |value| {
        json::count(value).filter(|terms| *terms <= limits::SERIES_TERMS)
    });
    let is_series = fields.flag("use_cayley_neumann") || !fields.has("use_cayley_neumann");
    let radius = fields.number("eps").unwrap_or(6e-5);
    Options {
        series: is_series.then(|| series(terms.unwrap_or(5), version.is_some())),
        radius: fields.flag("coft").then_some(radius),
        is_shared: fields.flag("block_share"),
        folds_patches: version < Some([0, 22, 0]),
    }
}

/// The series is `I + 2Q + 2Q² + …`. PEFT 0.18, the first to record its version, began to end it with
/// a power that has the coefficient 1, and is at least the third.
fn series(terms: usize, is_since_0_18: bool) -> Vec<f64> {
    let has_other_end = is_since_0_18 && terms > 2;
    let doubled = if has_other_end { (terms - 2).max(2) } else { terms.saturating_sub(1) };
    [vec![1.0], vec![2.0; doubled], Vec::from_iter(has_other_end.then_some(1.0))].concat()
}

/// Blocks of one input have nothing to train. ZeRO-3 saves the shape `[0]`, so this is not its doing.
pub fn are_emptied(tensors: &Tensors) -> bool {
    matches!(&tensors[..], [(LINEAR | EMBEDDING, tensor)] if matches!(tensor.shape[..], [_, 0]))
}

fn read(module: &mut Module, options: Options) -> Result<Vec<Target>> {
    let is_embedding = module.get(EMBEDDING).is_some();
    let [tensor] = module.take([if is_embedding { EMBEDDING } else { LINEAR }])?;
    if tensor.count() == 0 {
        return Ok(Vec::new());
    }
    let triangles = Matrix::of(&tensor);
    let size = (2 * triangles.cols).isqrt() + 1;
    let is_triangular = tensor.shape.len() == 2 && size * (size - 1) == 2 * triangles.cols;
    expect_shape(&tensor, is_triangular, "[blocks, size * (size - 1) / 2]")?;
    expect_shape(&tensor, !options.is_shared || triangles.rows == 1, "one block, for block_share")?;
    check_size(&triangles, size)?;
    let frame = if is_embedding { Frame::Stored } else { Frame::Flat };
    module.unscaled(Oft { triangles, size, is_embedding, options }, frame)
}

pub(super) fn check_size(tensor: &Matrix, size: usize) -> Result<()> {
    let (key, limit) = (tensor.key(), limits::ROTATED);
    ensure!(size <= limit, Limit, "{key} turns {size} inputs together, past the limit of {limit}");
    Ok(())
}

/// The Cayley transform, as `2 (I + Q)⁻¹ − I`.
pub(super) fn cayley(mut skew: linalg::Matrix) -> Result<linalg::Matrix> {
    skew.add_to_diagonal(1.0);
    let mut rotation = skew.inverse()?;
    rotation.values.iter_mut().for_each(|value| *value *= 2.0);
    rotation.add_to_diagonal(-1.0);
    Ok(rotation)
}

/// The same as it is defined, for a reference.
pub(super) fn cayley_by_definition(skew: &linalg::Matrix) -> Result<linalg::Matrix> {
    let with_sign = |sign: f64| {
        linalg::Matrix::from_fn(skew.rows, skew.rows, |i, j| {
            f64::from(i == j) + sign * skew.at(i, j)
        })
    };
    with_sign(-1.0)?.times(&with_sign(1.0)?.inverse()?)
}

#[derive(Debug)]
struct Oft {
    /// A row for each block.
    triangles: Matrix,
    size: usize,
    is_embedding: bool,
    options: Options,
}

impl Oft {
    /// The `Q` of one block.
    fn skew(&self, block: usize, usage: Usage) -> Result<linalg::Matrix> {
        let values = reference::read(&self.triangles.row_range(block..block + 1), usage)?;
        let (size, norm) = (self.size, (2.0 * dot(&values, &values)).sqrt());
        let radius = self.options.radius.map(|all| all / (self.triangles.rows as f64).sqrt());
        let shrink = radius.filter(|radius| norm > *radius).map_or(1.0, |radius| radius / norm);
        let mut skew = linalg::Matrix::zeros(size, size)?;
        let places = (0..size).flat_map(|row| (row + 1..size).map(move |col| (row, col)));
        for ((row, col), value) in places.zip(values) {
            skew.values[row * size + col] = shrink * value;
            skew.values[col * size + row] = -shrink * value;
        }
        Ok(skew)
    }

    /// What multiplies the weight in one block.
    fn factor(&self, block: usize, usage: Usage) -> Result<linalg::Matrix> {
        let skew = self.skew(block, usage)?;
        let rotation = match &self.options.series {
            None => cayley(skew)?,
            Some(series) => {
                let mut sum = linalg::Matrix::zeros(self.size, self.size)?;
                for (at, coefficient) in series.iter().rev().enumerate() {
                    sum = if at > 0 { sum.times(&skew)? } else { sum };
                    sum.add_to_diagonal(*coefficient);
                }
                sum
            }
        };
        if self.is_embedding { Ok(rotation) } else { rotation.transposed() }
    }

    /// One block of `R`, for the reference.
    fn by_definition(&self, block: usize, usage: Usage) -> Result<linalg::Matrix> {
        let skew = self.skew(block, usage)?;
        let Some(series) = &self.options.series else { return cayley_by_definition(&skew) };
        let mut power = linalg::Matrix::from_fn(self.size, self.size, |i, j| f64::from(i == j))?;
        let mut sum = power.clone();
        for coefficient in &series[1..] {
            power = power.times(&skew)?;
            sum.values.iter_mut().zip(&power.values).for_each(|(sum, it)| *sum += coefficient * it);
        }
        Ok(sum)
    }
}

impl Update for Oft {
    fn name(&self) -> &'static str {
        "OFT"
    }

    fn shape(&self) -> [Option<usize>; 2] {
        [None, (!self.options.is_shared).then_some(self.triangles.rows * self.size)]
    }

    fn rank(&self) -> Option<usize> {
        None
    }

    fn tensor(&self) -> &Matrix {
        &self.triangles
    }

    fn is_untrained(&self) -> Option<bool> {
        Some(self.triangles.is_zero())
    }

    fn check_fit(&self, Fit { shape: [_, inputs], taps, .. }: Fit) -> Result<()> {
        ensure!(
            inputs.is_multiple_of(self.size),
            Mismatch,
            "it has {inputs} inputs, which the blocks of {} in {} do not divide; use the base that the adapter was trained on",
            self.size,
            self.triangles.key()
        );
        ensure!(
            taps == 1 || !self.options.folds_patches,
            Unsupported,
            "it is a convolution, where OFT before PEFT 0.22 (see peft_version) added up overlapping patches of the input, which no weight can do; run the adapter unmerged with the PEFT that trained it"
        );
        Ok(())
    }

    fn can_be_cut(&self) -> bool {
        false
    }

    fn term(&self, usage: Usage) -> Result<Term> {
        let ([_, inputs], count) = (usage.shape(), self.triangles.rows);
        let mut all = BlockDiagonal::identity(inputs, self.size)?;
        for block in 0..count {
            let factor = self.factor(block, usage)?;
            let firsts = (block * self.size..inputs).step_by(count * self.size);
            firsts.for_each(|first| all.set(first, &factor));
        }
        let reach = all.reach;
        let mix = move |it: &Patch| all.change(it.values, it.inputs.start, it.wanted.clone());
        Ok(Term::Mixed { reach, mix: Box::new(mix) })
    }

    fn reference<'a>(&'a self, usage: Usage<'a>, weight: Blocks) -> Result<Reference<'a>> {
        let block = |at| {
            let rotation = self.by_definition(at, usage)?;
            if self.is_embedding { rotation.transposed() } else { Ok(rotation) }
        };
        let blocks = (0..self.triangles.rows).map(block).collect::<Result<Vec<_>>>()?;
        reference::by_output(usage, weight, move |_, old| {
            let runs = old.chunks(self.size).zip(blocks.iter().cycle());
            runs.flat_map(|(run, block)| (0..self.size).map(|at| dot(block.row(at), run))).collect()
        })
    }

    /// A tool may round the rotation, and its product with the weight.
    fn weight_roundings(&self) -> u8 {
        2
    }
}
