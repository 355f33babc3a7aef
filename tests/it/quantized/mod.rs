//! Quantized bases, and the small models that their tests share.

mod formats;
mod from_dense;
mod growth;
mod rounding;
mod small_floats;

use lorafuse::{Adapter, DType, Fusion, Result, WeightMap};
use serde_json::{Value, json};

use crate::support::*;

const Q: &str = "model.layers.0.self_attn.q_proj";
const OTHER: &str = "model.layers.1.self_attn.k_proj";
const SHAPE: [usize; 2] = [200, 384];

fn dense(shape: [usize; 2]) -> Model {
    let shapes = [
        (format!("{Q}.weight"), shape.to_vec()),
        (format!("{OTHER}.weight"), vec![3, 128]),
        ("model.norm.weight".into(), vec![5]),
    ];
    Model::of(shapes, DType::BF16, json!({"num_hidden_layers": 2}))
}

fn packed(bits: usize, group: usize, real: DType) -> Model {
    let mut model = dense(SHAPE);
    model.quantize(Q, bits, group, real);
    model.quantize(OTHER, bits, group, real);
    model
}

/// Factors whose update has about this root mean square.
fn lora(size: f64, seed: u64) -> Lora {
    Lora { scale: size * 6.0, ..Lora::new([(Q, SHAPE)], 4, seed) }
}

fn fused(map: &WeightMap, adapter: &Folder, fusion: Fusion) -> Result<WeightMap> {
    let mut map = map.clone();
    fusion.adapter(&Adapter::open(adapter)?, 1.0).plan(&map.catalog())?.fuse_into(&mut map)?;
    Ok(map)
}

fn config(map: &WeightMap) -> Value {
    serde_json::from_str(map.config().unwrap()).unwrap()
}

fn dot(one: &Nd, other: &Nd) -> f64 {
    one.values.iter().zip(&other.values).map(|(a, b)| a * b).sum()
}

/// The share retained, and the relative rounding error, from the stored values.
fn survival(before: &Nd, after: &Nd, update: &Nd) -> (f64, f64) {
    let moved = after.plus(-1.0, before);
    let off = moved.plus(-1.0, update);
    (dot(&moved, update) / dot(update, update), (dot(&off, &off) / dot(update, update)).sqrt())
}

#[track_caller]
fn assert_within_a_step(got: &Nd, want: &Nd, bits: usize, group: usize) {
    assert_eq!(got.values.len(), want.values.len());
    let top = f64::from((1 << bits) - 1);
    for (got, want) in got.values.chunks(group).zip(want.values.chunks(group)) {
        let (low, high) = want
            .iter()
            .fold((f64::MAX, f64::MIN), |(low, high), value| (low.min(*value), high.max(*value)));
        let allowed = (high - low) / top * (1.0 + 2.0 / top) + 0.016 * high.abs().max(low.abs());
        assert!(
            got.iter().zip(want).all(|(got, want)| (got - want).abs() <= allowed),
            "{got:?} should be {want:?}"
        );
    }
}
