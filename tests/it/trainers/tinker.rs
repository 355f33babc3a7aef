//! Tinker's names, and its stacks of expert factors.

use lorafuse::ErrorKind::*;
use lorafuse::{Adapter, DType};
use serde_json::json;

use super::{FORMS, assert_adds};
use crate::experts::{BLOCK, EXPERTS, Form, Mixture, base, shapes};
use crate::support::*;

fn draft() -> Draft {
    Draft::peft(json!({
        "target_modules": "all-linear", "task_type": "CAUSAL_LM", "base_model_name_or_path": null,
        "auto_mapping": null, "bias": "none", "init_lora_weights": true, "lora_dropout": 0,
        "megatron_core": "megatron.core", "loftq_config": {}, "rank_pattern": {},
    }))
}

/// Adds stacks whose first axes are `[of A, of B]`, and returns each expert's product.
fn stack(draft: &mut Draft, name: &str, [out, input]: [usize; 2], counts: [usize; 2]) -> Vec<Nd> {
    let a = draft.add(&format!("{BLOCK}.experts.{name}.lora_A.weight"), &[counts[0], 2, input]);
    let b = draft.add(&format!("{BLOCK}.experts.{name}.lora_B.weight"), &[counts[1], out, 2]);
    let product = |e: usize| {
        Nd::from_fn(out, input, |row, col| {
            (0..2)
                .map(|k| b.at(e % counts[1], 2 * row + k) * a.at(e % counts[0], k * input + col))
                .sum()
        })
    };
    (0..EXPERTS).map(product).collect()
}

#[test]
fn either_factor_of_a_stack_may_be_shared_on_every_form_of_base() {
    let sharings = [[1, EXPERTS], [EXPERTS, 1], [EXPERTS, EXPERTS]];
    for form in FORMS {
        for (inner, first) in [(5, 0), (5, 1), (8, 2), (4, 0)] {
            let mut draft = draft();
            let all = [0, 1, 2].map(|at| {
                stack(
                    &mut draft,
                    ["w1", "w3", "w2"][at],
                    shapes(inner)[at],
                    sharings[(first + at) % 3],
                )
            });
            let products: Mixture =
                (0..EXPERTS).map(|e| all.each_ref().map(|all| all[e].clone())).collect();
            assert_adds(&draft, &products, &base(EXPERTS, inner, form), form);
        }
    }
}

#[test]
fn stacks_that_do_not_fit_are_refused() {
    let mut wrong = draft();
    stack(&mut wrong, "w1", shapes(5)[0], [2, EXPERTS]);
    refused(Adapter::open(wrong.save()), InvalidAdapter, &["w1.lora_B", "[2 or 1, out, 2]"]);
    let mut right = draft();
    stack(&mut right, "w1", shapes(5)[0], [1, EXPERTS]);
    refused(right.fuse(&base(4, 5, Form::Separate).0), Mismatch, &["3 experts", "has 4"]);
}

#[test]
fn an_empty_w3_means_that_the_experts_have_no_gate() {
    let (mut model, _) = base(EXPERTS, 5, Form::Separate);
    model.tensors.retain(|key, _| !key.contains("gate_proj"));
    let mut draft = draft();
    let up = stack(&mut draft, "w1", shapes(5)[1], [1, EXPERTS]);
    let down = stack(&mut draft, "w2", shapes(5)[2], [EXPERTS, 1]);
    for factor in ["lora_A", "lora_B"] {
        draft.add(&format!("{BLOCK}.experts.w3.{factor}.weight"), &[0]);
    }
    let expected = (0..EXPERTS).flat_map(|e| {
        [("up_proj", &up[e]), ("down_proj", &down[e])].map(|(name, product)| {
            model.updated(&format!("{BLOCK}.experts.{e}.{name}.weight"), product)
        })
    });
    draft.assert_gives(&model, expected);
    draft.add(&format!("{BLOCK}.experts.w3.lora_A.weight"), &[1, 2, 8]);
    refused(Adapter::open(draft.save()), InvalidAdapter, &["size zero", "w3.lora_B"]);
}

#[test]
fn unembed_tokens_is_the_head_alone_and_attn_is_the_attention() {
    let untied = Model::llama(1, DType::F32);
    for (model, origin) in [(untied.clone(), "lm_head"), (untied.tied(), "model.embed_tokens")] {
        let mut draft = draft();
        let head = draft.linear("model.unembed_tokens", [VOCABULARY, HIDDEN]);
        let query = draft.linear("model.layers.0.attn.q_proj", [HIDDEN, HIDDEN]);
        let expected = [
            ("lm_head.weight".into(), model.updated(&format!("{origin}.weight"), &head).1),
            model.updated("model.layers.0.self_attn.q_proj.weight", &query),
        ];
        assert_eq!(draft.assert_gives(&model, expected)["tie_word_embeddings"], false);
    }
}
