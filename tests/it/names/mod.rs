//! Which of the base's tensors an adapter's name means.

mod conversions;
mod misfits;
mod prefixes;
mod ties;

use lorafuse::{Adapter, DType, Fusion, Result, WeightMap};
use serde_json::{Value, json};

use crate::support::*;

/// A model in which every weight has the same shape, so that only names can tell them apart.
fn squares(modules: &[&str], config: Value) -> Model {
    let shapes = modules.iter().map(|module| (format!("{module}.weight"), vec![4, 4]));
    Model::of(shapes, DType::F32, config)
}

fn of_type(model_type: &str) -> Value {
    json!({"model_type": model_type})
}

/// An adapter for these modules of such a model, and the product of each one's factors.
fn adapting(modules: &[&str]) -> (Draft, Vec<Nd>) {
    let mut draft = Draft::peft(json!({}));
    let products = modules.iter().map(|module| draft.linear(module, [4, 4])).collect();
    (draft, products)
}

/// Asserts that the products are added to these modules of the base, and that nothing else changes.
#[track_caller]
fn assert_lands(got: Result<WeightMap>, model: &Model, modules: &[&str], products: &[Nd]) {
    let updated = |(module, product)| model.updated(&format!("{module}.weight"), product);
    model.assert_fused(&got.unwrap(), &modules.iter().zip(products).map(updated).collect());
}

fn fuse_renamed(model: &Model, draft: &Draft, renames: &[(&str, &str)]) -> Result<WeightMap> {
    let fusion = Fusion::new().adapter(&Adapter::open(draft.save())?, 1.0);
    let fusion = renames.iter().fold(fusion, |fusion, (from, to)| fusion.rename(from, to));
    fuse_with(&model.save(), fusion)
}

/// The renames that a message offers, in order.
fn offered(message: &str) -> Vec<(&str, &str)> {
    let calls = message.split("Fusion::rename(\"").skip(1);
    calls.map(|call| call.split_once("\")").unwrap().0.split_once("\", \"").unwrap()).collect()
}
