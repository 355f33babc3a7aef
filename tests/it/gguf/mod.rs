//! GGUF models and adapters. tests/interop checks the same against llama.cpp's own tools.

mod adapters;
mod anchors;
mod container;
mod families;
mod tokens;

use serde_json::json;

use crate::support::gguf::*;
use crate::support::*;

const Q: &str = "model.layers.0.self_attn.q_proj";
const K: &str = "model.layers.1.self_attn.k_proj";
const EMBEDDING: &str = "model.embed_tokens";

/// LoRA on a query and a key projection of [`llama`].
fn lora() -> Draft {
    let mut draft = Draft::peft(json!({}));
    draft.linear(Q, [WIDTH, WIDTH]);
    draft.linear(K, [16, WIDTH]);
    draft
}

#[track_caller]
fn assert_same_values(got: &Gguf, want: &Gguf) {
    assert_eq!(Vec::from_iter(got.tensors.keys()), Vec::from_iter(want.tensors.keys()));
    for (name, stored) in &got.tensors {
        assert_rounded(&stored.tensor(), &want.get(name));
    }
}
