//! GPT-2's forward pass on `lorafuse::mlx`, in three steps that different processes can take.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Context, Result, bail};
use lorafuse::mlx::Array;
use lorafuse::{DType, Layout, Tensor, WeightMap};
use serde_json::Value;

/// A model, or a stage of one, and the keys and values of the tokens that it has seen.
pub struct Gpt2<'a> {
    weights: &'a WeightMap,
    is_conv1d: bool,
    heads: usize,
    layer_count: usize,
    epsilon: f32,
    /// By layer, each `[heads, tokens, width]`.
    cache: BTreeMap<usize, [Tensor; 2]>,
}

impl<'a> Gpt2<'a> {
    pub fn new(weights: &'a WeightMap) -> Result<Self> {
        let config: Value = serde_json::from_str(weights.config().context("no config.json")?)?;
        let count = |name| {
            let count = config[name].as_u64().filter(|count| *count > 0);
            count.with_context(|| format!("config.json has no {name}, so this is not GPT-2"))
        };
        let is_conv1d = match weights.catalog().layout() {
            Layout::Conv1d => true,
            Layout::Linear => false,
            other => bail!("the model's layout is {other}"),
        };
        Ok(Self {
            weights,
            is_conv1d,
            heads: count("n_head")? as usize,
            layer_count: count("n_layer")? as usize,
            epsilon: config["layer_norm_epsilon"].as_f64().unwrap_or(1e-5) as f32,
            cache: BTreeMap::new(),
        })
    }

    /// The layers of the whole model, whether or not this map holds them.
    pub fn layers(&self) -> Range<usize> {
        0..self.layer_count
    }

    /// The hidden states, `[tokens, hidden]`, of tokens that follow `seen` others.
    pub fn embed(&self, tokens: &[u32], seen: usize) -> Result<Array> {
        let positions = self.weight("wpe.weight")?.slice(0, seen..seen + tokens.len());
        let positions = positions.context("the text is longer than the model's context")?;
        Ok(self.weight("wte.weight")?.take(tokens)?.add(&positions)?)
    }

    /// Passes the hidden states of new tokens through some layers, which remember them.
    pub fn run(&mut self, mut x: Array, layers: Range<usize>) -> Result<Array> {
        for layer in layers {
            let name = |part| format!("h.{layer}.{part}");
            let qkv = self.project(&self.normalise(&x, &name("ln_1"))?, &name("attn.c_attn"))?;
            let attended = self.attend(&qkv, layer)?;
            x = x.add(&self.project(&attended, &name("attn.c_proj"))?)?;
            let wide = self.project(&self.normalise(&x, &name("ln_2"))?, &name("mlp.c_fc"))?;
            x = x.add(&self.project(&gelu(&wide)?, &name("mlp.c_proj"))?)?;
        }
        Ok(x)
    }

    /// The likeliest token after the last of these hidden states.
    pub fn head(&self, x: &Array) -> Result<u32> {
        let count = x.shape()[0];
        let last = self.normalise(&x.slice(0, count - 1..count)?, "ln_f")?;
        // An adapter that changes one end of a tied model gives it a head of its own.
        let table = self.weight("lm_head.weight").or_else(|_| self.weight("wte.weight"))?;
        let best = last.matmul(&table.transpose(&[1, 0])?)?.argmax(1)?.eval()?;
        Ok(u32::from_le_bytes(best.bytes().try_into()?))
    }

    fn weight(&self, name: &str) -> Result<Array> {
        let prefixes = ["", "transformer.", "model."];
        let found = prefixes.iter().find_map(|prefix| self.weights.get(&format!("{prefix}{name}")));
        Ok(found
            .with_context(|| format!("the model has no {name}"))?
            .to_array()?
            .astype(DType::F32)?)
    }

    fn project(&self, x: &Array, module: &str) -> Result<Array> {
        let weight = self.weight(&format!("{module}.weight"))?;
        let y = x.matmul(&if self.is_conv1d { weight } else { weight.transpose(&[1, 0])? })?;
        self.add_bias(&y, module)
    }

    fn add_bias(&self, x: &Array, module: &str) -> Result<Array> {
        Ok(x.add(&self.weight(&format!("{module}.bias"))?.broadcast_to(x.shape())?)?)
    }

    fn normalise(&self, x: &Array, module: &str) -> Result<Array> {
        let mean = |x: &Array| {
            x.sum(1)?.multiply_scalar(1.0 / x.shape()[1] as f32)?.broadcast_to(x.shape())
        };
        let centred = x.subtract(&mean(x)?)?;
        let deviation = mean(&centred.multiply(&centred)?)?.add_scalar(self.epsilon)?.sqrt()?;
        let gain = self.weight(&format!("{module}.weight"))?.broadcast_to(x.shape())?;
        self.add_bias(&centred.divide(&deviation)?.multiply(&gain)?, module)
    }

    fn attend(&mut self, qkv: &Array, layer: usize) -> Result<Array> {
        let (count, hidden) = (qkv.shape()[0], qkv.shape()[1] / 3);
        let width = hidden / self.heads;
        let part = |at: usize| {
            let part = qkv.slice(1, at * hidden..(at + 1) * hidden)?;
            part.reshape(&[count, self.heads, width])?.transpose(&[1, 0, 2])
        };
        let (queries, mut keys, mut values) = (part(0)?, part(1)?, part(2)?);
        if let Some([old_keys, old_values]) = self.cache.get(&layer) {
            keys = old_keys.to_array()?.concatenate(&keys, 1)?;
            values = old_values.to_array()?.concatenate(&values, 1)?;
        }
        self.cache.insert(layer, [keys.eval()?, values.eval()?]);

        let total = keys.shape()[1];
        let is_later = |at: usize| at % total > total - count + at / total;
        let mask: Vec<_> =
            (0..count * total).map(|at| if is_later(at) { f32::MIN } else { 0.0 }).collect();
        let scores = queries.matmul(&keys.transpose(&[0, 2, 1])?)?;
        let mask = Array::from_f32(&mask, &[count, total])?.broadcast_to(scores.shape())?;
        let shares = scores.multiply_scalar((width as f32).powf(-0.5))?.add(&mask)?.softmax(2)?;
        Ok(shares.matmul(&values)?.transpose(&[1, 0, 2])?.reshape(&[count, hidden])?)
    }
}

/// The approximation by `tanh` that GPT-2 was trained with.
fn gelu(x: &Array) -> lorafuse::Result<Array> {
    let inner = x.multiply(x)?.multiply(x)?.multiply_scalar(0.044715)?.add(x)?;
    let gate =
        inner.multiply_scalar(std::f32::consts::FRAC_2_PI.sqrt())?.tanh()?.add_scalar(1.0)?;
    x.multiply(&gate)?.multiply_scalar(0.5)
}
