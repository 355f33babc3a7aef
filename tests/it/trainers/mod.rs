//! Adapters as trainers other than PEFT and mlx-lm save them, and the accidents of training.

mod accidents;
mod mlx;
mod remedies;
mod tinker;
mod unsloth;

use lorafuse::{Adapter, DType, Fusion, Result};

use crate::experts::{Form, Mixture, store};
use crate::support::*;

const Q: &str = "model.layers.0.self_attn.q_proj";
const FORMS: [Form; 5] = [Form::Separate, Form::Mixtral, Form::Stacked, Form::Fused, Form::GptOss];

/// A model of two layers, and factors of rank 4 for it.
fn pair() -> (Model, Lora) {
    let model = Model::llama(2, DType::F32);
    let lora = Lora::on(&model, &["q_proj", "v_proj"], 4, 3);
    (model, lora)
}

/// Asserts that an adapter with the factors of [`pair`] fuses at this scale.
#[track_caller]
fn assert_scale(adapter: Result<Adapter>, scale: f64) {
    let (model, lora) = pair();
    let got = fuse_with(&model.save(), Fusion::new().adapter(&adapter.unwrap(), 1.0)).unwrap();
    model.assert_fused(&got, &Lora { scale, ..lora }.expected(&model, 1.0));
}

/// Asserts that a draft adds its scale times these products to the experts of a base.
#[track_caller]
fn assert_adds(draft: &Draft, products: &Mixture, (model, mixture): &(Model, Mixture), form: Form) {
    let add = |(base, products): (&[Nd; 3], &[Nd; 3])| {
        [0, 1, 2].map(|at| base[at].plus(1.5, &products[at]))
    };
    draft.assert_gives(model, store(&mixture.iter().zip(products).map(add).collect(), form));
}
