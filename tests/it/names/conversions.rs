//! The renames, splits and joins of transformers' conversion table, and fused projections.

use std::ops::Range;

use lorafuse::Checkpoint;
use lorafuse::ErrorKind::*;

use super::*;

/// A matrix of `total` rows that is zero but for these rows, which are the product's in order.
fn placed(product: &Nd, rows: impl IntoIterator<Item = usize>, total: usize) -> Nd {
    let rows: Vec<_> = rows.into_iter().collect();
    assert_eq!(rows.len(), product.rows());
    Nd::from_fn(total, product.cols(), |row, col| {
        rows.iter().position(|it| *it == row).map_or(0.0, |own| product.at(own, col))
    })
}

fn rows(matrix: &Nd, range: Range<usize>) -> Nd {
    Nd::from_fn(range.len(), matrix.cols(), |row, col| matrix.at(range.start + row, col))
}

/// Asserts the fused values, and that verification accepts them and does not accept the base.
#[track_caller]
fn assert_gives<const N: usize>(draft: &Draft, model: &Model, expected: [(String, Nd); N]) {
    draft.assert_gives(model, expected.clone());
    let mut fused = model.clone();
    fused.tensors.extend(expected.map(|(key, values)| (key, values.f32())));
    let folders = [model.save(), fused.save(), draft.save()];
    let [base, fused] = [0, 1].map(|at| Checkpoint::open(&folders[at]).unwrap());
    let fusion = Fusion::new().adapter(&Adapter::open(&folders[2]).unwrap(), 1.0);
    let plan = fusion.plan(base.catalog()).unwrap();
    assert!(plan.verify(&base, &fused).unwrap().passed());
    assert!(!plan.verify(&base, &base).unwrap().passed());
}

#[test]
fn a_rename_holds_for_its_own_type_alone() {
    for (model_type, in_memory, on_disk) in [
        ("exaone", "model.layers.0.mlp.up_proj", "transformer.h.0.mlp.c_fc_1"),
        ("vit", "layers.0.attention.q_proj", "encoder.layer.0.attention.attention.query"),
        ("clip_text_model", "encoder.layers.0.mlp.fc1", "text_model.encoder.layers.0.mlp.fc1"),
        ("gpt_neox", "lm_head", "embed_out"),
        ("mixtral", "model.layers.0.mlp.gate", "model.layers.0.block_sparse_moe.gate"),
        ("dory", "model.layers.1.mlp.up_proj", "backbone.layers.3.mixer.up_proj"),
    ] {
        // The adapter and the base may each be older or newer than the rename.
        for (module, key) in [(in_memory, on_disk), (on_disk, on_disk), (on_disk, in_memory)] {
            let (draft, products) = adapting(&[module]);
            let model = squares(&[key], of_type(model_type));
            assert_lands(draft.fuse(&model), &model, &[key], &products);
        }
        let result = adapting(&[on_disk]).0.fuse(&squares(&[in_memory], of_type("llama")));
        refused(result, Mismatch, &["no such tensor"]);
    }
}

#[test]
fn a_nested_model_brings_the_renames_of_its_type() {
    let key = "language_model.model.layers.0.block_sparse_moe.gate";
    let config = |text: &str| json!({"model_type": "llava", "text_config": of_type(text)});
    let (draft, products) = adapting(&["model.language_model.layers.0.mlp.gate"]);
    let model = squares(&[key], config("minimax"));
    assert_lands(draft.fuse(&model), &model, &[key], &products);
    refused(draft.fuse(&squares(&[key], config("llama"))), Mismatch, &["no such tensor"]);
}

#[test]
fn a_conditional_rename_depends_on_the_other_keys() {
    let (draft, products) = adapting(&["model.vision_tower.layers.0.mlp.fc1"]);
    let [fc0, fc1, fc2] = [0, 1, 2].map(|n| format!("vision_tower.encoder.blocks.0.mlp.fc{n}"));
    for base in [[&*fc0, &*fc1], [&*fc1, &*fc2]] {
        let model = squares(&base, of_type("kimi_k25"));
        assert_lands(draft.fuse(&model), &model, &base, &products);
    }
}

#[test]
fn mlx_lm_has_its_own_names_for_some_types() {
    for (model_type, module, key) in [
        ("gpt_neox", "model.h.0.attention.dense", "gpt_neox.layers.0.attention.dense"),
        ("gpt_neox", "model.embed_out", "lm_head"),
        ("mixtral", "model.layers.0.block_sparse_moe.gate", "model.layers.0.mlp.gate"),
    ] {
        let (model, mut draft) = (squares(&[key], of_type(model_type)), Draft::mlx("lora"));
        let product = draft.linear(module, [4, 4]);
        assert_lands(draft.fuse(&model), &model, &[key], &[product]);
    }
}

#[test]
fn updates_go_into_the_rows_that_transformers_cuts_out_of_one_tensor() {
    let key = "encoder.layers.0.attn.Wqkv.weight";
    let model = Model::with(&[(key, &[15, 4])], of_type("nomic_bert"));
    let mut draft = Draft::peft(json!({}));
    let query = placed(&draft.linear("layers.0.self_attn.q_proj", [5, 4]), 0..5, 15);
    let value = placed(&draft.linear("layers.0.self_attn.v_proj", [5, 4]), 10..15, 15);
    assert_gives(&draft, &model, [model.updated(key, &query.plus(1.0, &value))]);
    draft.linear("layers.0.self_attn.k_proj", [3, 4]);
    refused(draft.fuse(&model), Mismatch, &["k_proj.weight has 3 rows", "has 5", key]);
}

#[test]
fn whole_tensors_biases_and_dora_follow_a_cut_too() {
    let [weight, bias] =
        ["weight", "bias"].map(|leaf| format!("encoder.layer.0.attention.qkv_proj.{leaf}"));
    let model = Model::with(&[(&weight, &[15, 4]), (&bias, &[15])], of_type("gte"));
    let with_key_rows = |key: &str, new: &Nd| {
        let old = model.get(key);
        let value = |row, col| if row / 5 == 1 { new.at(row - 5, col) } else { old.at(row, col) };
        (key.to_owned(), Nd::from_fn(15, old.cols(), value).reshaped(&old.shape))
    };
    let (module, own) = ("layers.0.self_attn.k_proj", |key| rows(&model.get(key), 5..10));

    let mut draft = Draft::peft(json!({"modules_to_save": ["k_proj"]}));
    let saved = draft.add(&format!("{module}.weight"), &[5, 4]);
    let saved_bias = draft.add(&format!("{module}.bias"), &[5]);
    assert_gives(
        &draft,
        &model,
        [with_key_rows(&weight, &saved), with_key_rows(&bias, &saved_bias)],
    );

    let mut draft = Draft::peft(json!({"lora_bias": true}));
    let sum = own(&weight).plus(1.5, &draft.linear(module, [5, 4]));
    let sum_bias = own(&bias).plus(1.5, &draft.add(&format!("{module}.lora_B.bias"), &[5]));
    assert_gives(&draft, &model, [with_key_rows(&weight, &sum), with_key_rows(&bias, &sum_bias)]);

    let mut draft = Draft::peft(json!({"use_dora": true}));
    let sum = own(&weight).plus(1.5, &draft.linear(module, [5, 4]));
    let magnitudes = draft.add(&format!("{module}.lora_magnitude_vector"), &[5]);
    let norm = |row| (0..4).map(|col| sum.at(row, col).powi(2)).sum::<f64>().sqrt();
    let rescaled =
        Nd::from_fn(5, 4, |row, col| sum.at(row, col) * magnitudes.values[row] / norm(row));
    assert_gives(&draft, &model, [with_key_rows(&weight, &rescaled)]);
}

#[test]
fn an_unequal_split_takes_its_sizes_from_the_base_or_else_from_the_adapter() {
    let key = "model.layers.0.attention.query_key_value.weight";
    let mut model = Model::with(&[(key, &[10, 4])], of_type("param2moe"));
    let mut draft = Draft::peft(json!({}));
    let middle = placed(&draft.linear("model.layers.0.self_attn.k_proj", [2, 4]), 6..8, 10);
    refused(draft.fuse(&model), Unsupported, &[key, "the shapes do not show which"]);

    let output = "model.layers.0.attention.dense.weight";
    model.tensors.insert(output.into(), Random(2).array(&[4, 6], 1.0).f32());
    assert_gives(&draft, &model, [model.updated(key, &middle)]);

    model.tensors.remove(output);
    let last = placed(&draft.linear("model.layers.0.self_attn.v_proj", [2, 4]), 8..10, 10);
    assert_gives(&draft, &model, [model.updated(key, &middle.plus(1.0, &last))]);
}

#[test]
fn rows_that_transformers_reorders_in_each_head_are_put_back() {
    let key = "vision_tower.encoder.blocks.0.wqkv.weight";
    let config = json!({"model_type": "kimi_k25", "vision_config": {"num_attention_heads": 2}});
    let (mut model, mut draft) = (Model::with(&[(key, &[24, 5])], config), Draft::peft(json!({})));
    let keys = draft.linear("model.vision_tower.layers.0.attn.k_proj", [8, 5]);
    let values = draft.linear("model.vision_tower.layers.0.attn.v_proj", [8, 5]);
    let sum = placed(&keys, [8, 10, 9, 11, 12, 14, 13, 15], 24);
    assert_gives(
        &draft,
        &model,
        [model.updated(key, &sum.plus(1.0, &placed(&values, 16..24, 24)))],
    );
    model.config = of_type("kimi_k25");
    refused(draft.fuse(&model), Unsupported, &["vision_config.num_attention_heads"]);
}

#[test]
fn an_update_is_shared_among_the_tensors_that_transformers_joins() {
    let shapes: [(_, &[_]); 2] = [("wte.embedding", &[7, 4]), ("wte.new_embedding", &[2, 4])];
    let (model, mut draft) = (Model::with(&shapes, of_type("molmo2_text")), Draft::peft(json!({})));
    let product = draft.embedding("embed_tokens", [9, 4]);
    let parts = [(shapes[0].0, 0..7), (shapes[1].0, 7..9)];
    assert_gives(&draft, &model, parts.map(|(key, own)| model.updated(key, &rows(&product, own))));
}

#[test]
fn a_square_matrix_that_transformers_transposes_gets_the_transposed_update() {
    let key = "layers.0.feed_forward.shared_up_proj";
    let model = Model::with(&[(key, &[4, 4])], of_type("ergo"));
    let (draft, products) = adapting(&["model.layers.0.mlp.shared_experts.up_proj"]);
    assert_gives(&draft, &model, [model.updated(key, &products[0].t())]);
}

#[test]
fn projections_that_were_adapted_apart_go_into_the_matrix_that_holds_them() {
    let qwen = [("in_proj_q", 0..2), ("in_proj_k", 2..4), ("in_proj_v", 4..10)];
    let phi = [("q_proj", 0..6), ("k_proj", 6..8), ("v_proj", 8..10)];
    for (model_type, block, [fused, output], projections) in [
        ("qwen3_5", "model.layers.0.linear_attn", ["in_proj_qkv", "out_proj"], qwen),
        ("phi3", "model.layers.0.self_attn", ["qkv_proj", "o_proj"], phi),
    ] {
        let [key, output] = [fused, output].map(|module| format!("{block}.{module}.weight"));
        let mut model = Model::with(&[(&key, &[10, 4]), (&output, &[4, 6])], of_type(model_type));
        let (mut draft, mut sum) = (Draft::peft(json!({})), Nd::from_fn(10, 4, |_, _| 0.0));
        // The middle one comes first, since only the base shows where that begins.
        for (name, own) in [1, 2, 0].map(|at| projections[at].clone()) {
            let product = draft.linear(&format!("{block}.{name}"), [own.len(), 4]);
            sum = sum.plus(1.0, &placed(&product, own, 10));
            assert_gives(&draft, &model, [model.updated(&key, &sum)]);
        }
        // Other types may keep the projections head by head.
        model.config = of_type("gpt_neox");
        refused(draft.fuse(&model), Mismatch, &["no such tensor"]);
    }
}
