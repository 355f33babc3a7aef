//! One layer's low-rank update, applied beside the base weight and not fused into it.

mod assemble;
mod planned;

pub use assemble::assemble;
pub use planned::Layers;

use crate::adapter::{Member, lookup};
use crate::common::dtype::DType;
use crate::common::error::{Result, bail, ensure};
use crate::mlx::Array;
use crate::mlx::tensor::Tensor;
use crate::update::factor::cache::Cache;
use crate::update::factor::dense::Dense;
use crate::update::factor::sum::{self, Summand};
use crate::update::target::{Change, Frame};

/// Partial sums of a dot product. The compiler may not reorder one sum, but it vectorises these.
const LANES: usize = 32;
/// Ranks that share one pass over the output.
const GROUP: usize = 4;

/// The update of one linear layer, for `output += scale * B.(A.x)` in f32. Cloning is cheap.
///
/// ```
/// // A is [rank, in] and B is [out, rank].
/// let layer = lorafuse::Layer::new(&[1.0, 2.0], &[1.0, 0.0, -1.0], 1, 0.5)?;
/// let mut output = [10.0; 3];
/// layer.apply(&[2.0, 3.0], &mut output)?;
/// assert_eq!(output, [14.0, 10.0, 6.0]);
/// # Ok::<(), lorafuse::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Layer {
    /// `[rank, in]`
    a: Tensor,
    /// Transposed, `[rank, out]`, so that both products run along long rows.
    b: Tensor,
    scale: f32,
}

impl Layer {
    /// Copies row-major factors: `a` as `[rank, in]` and `b` as `[out, rank]`.
    pub fn new(a: &[f32], b: &[f32], rank: usize, scale: f32) -> Result<Self> {
        for (name, values) in [("A", a), ("B", b)] {
            ensure!(
                !values.is_empty() && values.len().is_multiple_of(rank),
                InvalidArgument,
                "{name} has {} values, and needs a positive multiple of the rank, {rank}",
                values.len()
            );
            ensure!(
                values.iter().all(|value| value.is_finite()),
                NotFinite,
                "{name} holds NaN or infinity"
            );
        }
        let b = Dense { rows: b.len() / rank, cols: rank, values: b.into() };
        Self::of(a, &b.transposed()?, scale)
    }

    fn of(a: &[f32], transposed_b: &Dense, scale: f32) -> Result<Self> {
        check_scale(scale)?;
        let Dense { rows: rank, cols: outputs, values: b } = transposed_b;
        let a = Tensor::from_f32(a, &[*rank, a.len() / rank])?;
        Ok(Self { a, b: Tensor::from_f32(b, &[*rank, *outputs])?, scale })
    }

    /// The rank; for a blend, the sum of its parts' ranks.
    pub fn rank(&self) -> usize {
        self.a.shape()[0]
    }

    /// The length of an input.
    pub fn inputs(&self) -> usize {
        self.a.shape()[1]
    }

    /// The length of an output.
    pub fn outputs(&self) -> usize {
        self.b.shape()[1]
    }

    /// The factor `A`, as `F32` of the shape `[rank, in]`.
    pub fn a(&self) -> &Tensor {
        &self.a
    }

    /// The transpose of the factor `B`, as `F32` of the shape `[rank, out]`.
    pub fn b_transposed(&self) -> &Tensor {
        &self.b
    }

    /// The number that multiplies the product of the two factors. Where the parts of a sum have
    /// different scales, those are already multiplied into the factors, and this is 1.
    pub fn scale(&self) -> f32 {
        self.scale
    }

    /// Adds the update for `input` to the first [`outputs`](Self::outputs) values of `output`.
    ///
    /// It allocates nothing. On a wrong length it returns an error and leaves `output` as it was.
    pub fn apply(&self, input: &[f32], output: &mut [f32]) -> Result<()> {
        self.apply_scaled(input, output, 1.0)
    }

    /// [`apply`](Self::apply), with the update multiplied by `scale` for this call only.
    pub fn apply_scaled(&self, input: &[f32], output: &mut [f32], scale: f32) -> Result<()> {
        let scale = check_scale(self.scale * scale)?;
        let (inputs, outputs) = (self.inputs(), self.outputs());
        ensure!(
            input.len() == inputs && output.len() >= outputs,
            InvalidArgument,
            "the layer needs an input of {inputs} values and an output of at least {outputs}, and was given {} and {}",
            input.len(),
            output.len()
        );
        let [a, b] = [&self.a, &self.b].map(|factor| bytemuck::cast_slice(factor.bytes()));
        let (output, grouped) = (&mut output[..outputs], self.rank() / GROUP * GROUP);
        let ((a, a_rest), (b, b_rest)) =
            (a.split_at(grouped * inputs), b.split_at(grouped * outputs));
        accumulate::<GROUP>(a, b, scale, input, output);
        accumulate::<1>(a_rest, b_rest, scale, input, output);
        Ok(())
    }

    /// `output` plus the update for a batch: `input` is `[.., in]` and `output` is `[.., out]`.
    ///
    /// It is computed in f32 on the input's device, and rounded once to the output's type.
    pub fn apply_batch(&self, input: &Array, output: &Array) -> Result<Array> {
        self.apply_batch_scaled(input, output, 1.0)
    }

    /// [`apply_batch`](Self::apply_batch), with the update multiplied by `scale` for this call only.
    pub fn apply_batch_scaled(&self, input: &Array, output: &Array, scale: f32) -> Result<Array> {
        let scale = check_scale(self.scale * scale)?;
        let (inputs, outputs) = (self.inputs(), self.outputs());
        let batch = input.shape().strip_suffix(&[inputs]);
        let Some(batch) = batch.filter(|_| batch == output.shape().strip_suffix(&[outputs])) else {
            bail!(
                InvalidArgument,
                "the layer needs an input of [.., {inputs}] and an output of [.., {outputs}], and was given {:?} and {:?}",
                input.shape(),
                output.shape()
            );
        };
        for dtype in [input.dtype(), output.dtype()] {
            ensure!(
                dtype.is_real(),
                InvalidArgument,
                "the layer was given {dtype}, and needs F32, F16 or BF16; use `astype`"
            );
        }
        let rows = input.astype(DType::F32)?.reshape(&[batch.iter().product(), inputs])?;
        let hidden = rows.matmul(&self.a.to_array()?.transpose(&[1, 0])?)?;
        let update = hidden.multiply_scalar(scale)?.matmul(&self.b.to_array()?)?;
        update.reshape(output.shape())?.add(&output.astype(DType::F32)?)?.astype(output.dtype())
    }
}

fn check_scale(scale: f32) -> Result<f32> {
    ensure!(scale.is_finite(), NotFinite, "the scale is {scale}, and must be a finite number");
    Ok(scale)
}

pub fn layer(members: &[Member], module: &str) -> Result<Layer> {
    let mut terms = Vec::new();
    for (member, target) in lookup::targets_of(members, module)? {
        member.contents.check_is_in_own_order("be applied unfused")?;
        let pair = match &target.change {
            Change::Update(update, Frame::Linear | Frame::Flat) => update.plain_lora(),
            _ => None,
        };
        let Some(pair) = pair else {
            bail!(
                Unsupported,
                "the change that {} makes to {} is not plain LoRA on a linear layer, so it cannot be applied unfused; fuse the adapter",
                member.contents.label(),
                target.path()
            );
        };
        terms.push(Summand { pair: pair.clone(), scale: target.scale * member.weight });
    }
    ensure!(
        !terms.is_empty(),
        InvalidArgument,
        "the adapter does not change {module}; `info().targets()` lists the modules that it does"
    );
    let rank = terms.iter().map(|term| term.pair.rank()).sum();
    let scale = sum::common_scale(terms.iter());
    let [b, a] = sum::concatenate(&terms, rank, scale, &Cache::default())?;
    Layer::of(&a.values, &b, scale as f32)
}

/// Applies the rows of `a` and `b`, `N` at a time.
fn accumulate<const N: usize>(a: &[f32], b: &[f32], scale: f32, input: &[f32], output: &mut [f32]) {
    let (inputs, outputs) = (input.len(), output.len());
    for (a, b) in a.chunks_exact(N * inputs).zip(b.chunks_exact(N * outputs)) {
        let hidden: [f32; N] = std::array::from_fn(|k| scale * dot(&a[k * inputs..], input));
        let rows: [&[f32]; N] = std::array::from_fn(|k| &b[k * outputs..][..outputs]);
        for (at, value) in output.iter_mut().enumerate() {
            *value += (1..N).fold(hidden[0] * rows[0][at], |sum, k| sum + hidden[k] * rows[k][at]);
        }
    }
}

/// The product of `input` with the start of `row`.
fn dot(row: &[f32], input: &[f32]) -> f32 {
    let (row, row_rest) = row[..input.len()].as_chunks::<LANES>();
    let (input, input_rest) = input.as_chunks::<LANES>();
    let mut lanes = [0.0; LANES];
    for (row, input) in row.iter().zip(input) {
        for lane in 0..LANES {
            lanes[lane] += row[lane] * input[lane];
        }
    }
    let rest = row_rest.iter().zip(input_rest).map(|(one, other)| one * other);
    lanes.into_iter().chain(rest).sum()
}
