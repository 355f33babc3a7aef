//! LoRA whose first factors were cut out of the weight: `W − B₀·A₀ + s B·A`. Training ran on the
//! residual `W − B₀·A₀`, which is not saved, so it is worked out again from the base.

use super::Method;
use super::lora::Lora;
use crate::common::error::{Result, ensure};
use crate::common::options;
use crate::family::roles;
use crate::io::fields::Fields;
use crate::linalg;
use crate::update::factor::matrix::Matrix;
use crate::update::factor::pair::Pair;
use crate::update::module::Module;
use crate::update::reference::{self, Blocks, Leeway, Reference};
use crate::update::target::{Frame, Target};
use crate::update::term::{Product, Term};
use crate::update::weight::Weight;
use crate::update::{Fit, Update, Usage};

/// `B₀` and `A₀`, as `[out, rank]` and `[rank, in]`.
pub type Cut<T = f64> = [linalg::Matrix<T>; 2];

/// One way of cutting. Its functions are given the trained factors, for their rank and their keys.
#[derive(Debug)]
pub struct Start {
    pub name: &'static str,
    pub cut: fn(&Weight, &Pair) -> Result<Cut<f32>>,
    /// The same from the whole weight and the adapter's scale, for `verify`. It also gives how far a
    /// value of the product may be off if a tool decomposes in f32.
    pub reference: fn(&linalg::Matrix, &Pair, f64) -> Result<(Cut, f64)>,
}

/// The remedy where the base does not determine what was cut out.
pub const CONVERT: &str = "save the adapter as plain LoRA, by passing path_initial_model_for_weight_conversion to save_pretrained";

/// Refuses what a config of this method may not have beside it.
pub fn check_config(fields: &mut Fields, method: Method) {
    if fields.get("target_parameters").is_some() {
        let message = format_args!(
            "target_parameters is set, and {method} starts only from the weights of linear layers; use the config that was saved with these weights"
        );
        fields.refuse("target_parameters", message);
    }
}

pub fn target(module: &Module, pair: Pair, frame: Frame, start: &'static Start) -> Result<Target> {
    let (path, name) = (module.path, start.name);
    // PEFT starts an embedding's factors as usual, and cuts nothing out of it.
    if frame == Frame::Embedding {
        return module.scaled(Lora(pair), frame);
    }
    ensure!(
        frame == Frame::Linear,
        InvalidAdapter,
        "{path} is a convolution, and init_lora_weights says {name}, which PEFT cannot start one with; use the config that was saved with these weights"
    );
    ensure!(
        !roles::is_head(path),
        Unsupported,
        "init_lora_weights says {name}, so training rewrote {path}, and with it any embedding that is tied to it; save the adapter with save_embedding_layers=True, or run it unmerged"
    );
    // A layer that is narrower than `r` gives all the ranks that it has, at the scale of `r`.
    let (own, stated) = (pair.rank(), module.scales.stated_rank(module.config_path)?);
    let rank = stated.filter(|rank| *rank > own && pair.shape().contains(&own)).unwrap_or(own);
    let scale = module.scales.scale(module.config_path, rank)?;
    Ok(Target::updating(path, Residual { pair, start }, frame, scale))
}

#[derive(Debug)]
struct Residual {
    pair: Pair,
    start: &'static Start,
}

impl Update for Residual {
    fn name(&self) -> &'static str {
        self.start.name
    }

    fn shape(&self) -> [Option<usize>; 2] {
        self.pair.shape().map(Some)
    }

    fn rank(&self) -> Option<usize> {
        Some(self.pair.rank())
    }

    fn tensor(&self) -> &Matrix {
        &self.pair.a
    }

    fn is_untrained(&self) -> Option<bool> {
        None
    }

    fn check_fit(&self, Fit { shape: [outputs, inputs], is_quantized, .. }: Fit) -> Result<()> {
        let (name, rank) = (self.start.name, self.pair.rank());
        ensure!(
            !is_quantized,
            Unsupported,
            "it is quantized, and {name} needs the exact weight to find what training cut out of it; fuse into the unquantized model, if need be with {}, or {CONVERT}. If the model given is the residual that training made, pass {}",
            options::quantize(),
            options::ignore_config_field("init_lora_weights")
        );
        ensure!(
            rank <= outputs.min(inputs),
            Mismatch,
            "it is [{outputs}, {inputs}], so {name} cannot have cut factors of rank {rank} out of it; use the config that was saved with these weights"
        );
        Ok(())
    }

    fn can_be_cut(&self) -> bool {
        false
    }

    fn term(&self, usage: Usage) -> Result<Term> {
        let (pair, cut, scale) = (self.pair.clone(), self.start.cut, usage.scale as f32);
        Ok(Term::Derived(Box::new(move |weight| {
            let [cut_b, mut cut_a] = cut(weight, &pair)?;
            let (b, a) = pair.read(false, weight.usage.cache)?;
            let left = |out: usize, k: usize| match k.checked_sub(a.rows) {
                None => -cut_b.at(out, k),
                Some(k) => scale * b.row(out)[k],
            };
            let left = linalg::Matrix::from_fn(b.rows, 2 * a.rows, left)?;
            cut_a.rows += a.rows;
            cut_a.values.extend(a.values);
            Product::computed([left, cut_a], weight.usage)
        })))
    }

    fn reference<'a>(&'a self, usage: Usage<'a>, weight: Blocks) -> Result<Reference<'a>> {
        Ok(self.reference_with_leeway(usage, weight)?.0)
    }

    fn reference_with_leeway<'a>(
        &'a self,
        usage: Usage<'a>,
        weight: Blocks,
    ) -> Result<(Reference<'a>, Leeway)> {
        let weight = reference::whole(usage, weight)?;
        let ([cut_b, cut_a], absolute) = (self.start.reference)(&weight, &self.pair, usage.scale)?;
        let (b, a) = (reference::read(&self.pair.b, usage)?, reference::read(&self.pair.a, usage)?);
        let rank = self.pair.rank();
        let left = linalg::Matrix::from_fn(weight.rows, 2 * rank, |out, k| {
            if k < rank { usage.scale * b[out * rank + k] } else { -cut_b.at(out, k - rank) }
        })?;
        let right = linalg::Matrix {
            rows: 2 * rank,
            cols: weight.cols,
            values: [a, cut_a.values].concat(),
        };
        let (reference, leeway) = reference::of_factors([left, right], usage)?;
        Ok((reference, Leeway { absolute, ..leeway }))
    }

    fn fits_transposed(&self, _: usize) -> bool {
        false
    }

    /// A tool rounds the residual, and then its sum with the update.
    fn weight_roundings(&self) -> u8 {
        2
    }
}
