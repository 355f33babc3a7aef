//! Bases that FP8, compressed-tensors, bitsandbytes, GPTQ, AWQ or gpt-oss's MXFP4 quantized.

pub mod layouts;
mod models;
mod published;
mod refusals;
mod values;

use layouts::{Layout, Raw};
use lorafuse::{Adapter, DType, Fusion, Result, WeightMap};
use serde_json::json;

use crate::support::*;

pub const Q: &str = "model.layers.0.self_attn.q_proj";
const OTHER: &str = "model.layers.1.self_attn.q_proj";
pub const SMALL: [usize; 2] = [96, 192];

/// A model in which each of these modules has the layout's tensors.
pub fn model_of(layout: &Layout, modules: &[&str]) -> Model {
    let config =
        json!({"num_hidden_layers": 2, "dtype": "float16", "quantization_config": layout.settings});
    let mut model = Model::of([("model.norm.weight", vec![5])], DType::F16, config);
    for (module, (ending, tensor)) in
        modules.iter().flat_map(|it| layout.parts.iter().map(move |part| (it, part)))
    {
        model.tensors.insert(format!("{module}{ending}"), tensor.clone());
    }
    model
}

/// A module's values as `[out, in]`, and the wider of the gaps beside each.
fn decode(layout: &Layout, map: &WeightMap, module: &str, [out, input]: [usize; 2]) -> (Nd, Nd) {
    let parts = layout.parts.iter().map(|(ending, like)| {
        let tensor = map.get(&format!("{module}{ending}")).unwrap();
        assert_eq!(
            (tensor.dtype(), tensor.shape()),
            (like.dtype(), like.shape()),
            "{}",
            layout.name
        );
        Raw::of(tensor)
    });
    let gap = |level: &f64| {
        let side = |sign: f64| {
            let distances = layout.levels.iter().map(|other| (other - level) * sign);
            distances.filter(|it| *it > 0.0).reduce(f64::min).unwrap_or(0.0)
        };
        side(1.0).max(side(-1.0))
    };
    let (parts, gaps): (Vec<_>, Vec<_>) =
        (parts.collect(), layout.levels.iter().map(gap).collect());
    let (values, gaps) = (0..out * input)
        .map(|at| (layout.read)(&parts, at / input, at % input))
        .map(|(code, zero, scale)| ((layout.levels[code] - zero) * scale, gaps[code] * scale.abs()))
        .unzip();
    (Nd { shape: vec![out, input], values }, Nd { shape: vec![out, input], values: gaps })
}

/// Factors for `Q` whose update has about this root mean square. The weights' is about 0.5.
pub fn lora(shape: [usize; 2], size: f64) -> Lora {
    Lora { scale: size * 6.0, ..Lora::new([(Q, shape)], 4, 1) }
}

fn fused(model: &Model, adapter: &Folder, fusion: Fusion) -> Result<WeightMap> {
    fuse_with(&model.save(), fusion.adapter(&Adapter::open(adapter)?, 1.0))
}

fn dot(one: &Nd, other: &Nd) -> f64 {
    one.values.iter().zip(&other.values).map(|(a, b)| a * b).sum()
}

#[track_caller]
fn assert_within_a_gap(layout: &Layout, (got, gaps): &(Nd, Nd), want: &Nd) {
    for (at, ((got, gap), want)) in
        got.values.iter().zip(&gaps.values).zip(&want.values).enumerate()
    {
        assert!(
            (got - want).abs() <= gap + 1e-5,
            "{}: value {at} is {got}, not {want}",
            layout.name
        );
    }
}
