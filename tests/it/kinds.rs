//! Each kind of update, alone and with others.

use lorafuse::ErrorKind::*;
use lorafuse::{Adapter, Fusion, Result, WeightMap};
use serde_json::json;

use crate::support::*;

/// Small, and large enough for several of the executor's blocks.
const SHAPES: [[usize; 2]; 2] = [[6, 10], [1050, 520]];

fn single(key: &str, shape: &[usize]) -> Model {
    Model::with(&[(key, shape)], json!({}))
}

/// Compares with the reference, and one thread with three.
#[track_caller]
fn check(model: &Model, draft: &Draft, (key, want): (impl Into<String>, Nd)) {
    let (base, adapter) = (model.save(), Adapter::open(draft.save()).unwrap());
    let [one, three] = [1, 3].map(|threads| {
        fuse_with(&base, Fusion::new().adapter(&adapter, 1.0).threads(threads)).unwrap()
    });
    model.assert_fused(&one, &[(key.into(), want)].into());
    assert_same(&one, &three);
}

fn with_row_norms(matrix: &Nd, norms: &Nd) -> Nd {
    let cols = matrix.cols();
    let found: Vec<f64> = matrix
        .values
        .chunks(cols)
        .map(|row| row.iter().map(|x| x * x).sum::<f64>().sqrt())
        .collect();
    Nd::from_fn(matrix.rows(), cols, |row, col| {
        matrix.at(row, col) * norms.values[row] / found[row]
    })
    .reshaped(&matrix.shape)
}

fn kron(outer: &Nd, inner: &Nd) -> Nd {
    let (rows, cols) = (inner.rows(), inner.cols());
    Nd::from_fn(outer.rows() * rows, outer.cols() * cols, |r, c| {
        outer.at(r / rows, c / cols) * inner.at(r % rows, c % cols)
    })
}

#[test]
fn lora_fuses_into_embeddings_in_both_dialects() {
    for mut draft in [Draft::peft(json!({})), Draft::mlx("lora")] {
        let model = single("wpe.weight", &[7, 7]);
        let product = draft.embedding("wpe", [7, 7]);
        check(&model, &draft, model.updated("wpe.weight", &product));
    }
}

#[test]
fn dora_rescales_the_rows_of_a_linear_layer() {
    for shape in SHAPES {
        let model = single("w.weight", &shape);
        for (mut draft, key) in [
            (Draft::peft(json!({"use_dora": true})), "w.lora_magnitude_vector"),
            (Draft::mlx("dora"), "w.m"),
        ] {
            let sum = model.updated("w.weight", &draft.linear("w", shape)).1;
            let want = with_row_norms(&sum, &draft.add(key, &shape[..1]));
            check(&model, &draft, ("w.weight", want));
            draft.add(key, &shape[1..]);
            refused(draft.fuse(&model), InvalidAdapter, &[key, "values"]);
        }
    }
}

#[test]
fn dora_rescales_columns_of_an_embedding_in_peft_and_rows_in_mlx_lm() {
    for shape in SHAPES {
        let model = single("wpe.weight", &shape);
        let mut draft = Draft::peft(json!({"use_dora": true}));
        let sum = model.updated("wpe.weight", &draft.embedding("wpe", shape)).1;
        let want =
            with_row_norms(&sum.t(), &draft.add("wpe.lora_magnitude_vector", &shape[1..])).t();
        check(&model, &draft, ("wpe.weight", want));
    }
    let (model, mut draft) = (single("wpe.weight", &[6, 6]), Draft::mlx("dora"));
    let sum = model.updated("wpe.weight", &draft.embedding("wpe", [6, 6])).1;
    let want = with_row_norms(&sum, &draft.add("wpe.m", &[6]));
    check(&model, &draft, ("wpe.weight", want));
}

#[test]
fn dora_and_ia3_follow_the_outputs_of_a_conv1d() {
    let (model, key) = (Model::gpt2(1), "h.0.attn.c_proj.weight");
    let mut draft = Draft::peft(json!({"use_dora": true}));
    let sum = model.get(key).t().plus(1.5, &draft.linear("h.0.attn.c_proj", [12, 12]));
    let want = with_row_norms(&sum, &draft.add("h.0.attn.c_proj.lora_magnitude_vector", &[12])).t();
    check(&model, &draft, (key, want));
    let mut draft = Draft::peft(json!({"peft_type": "IA3"}));
    let (gains, base) = (draft.add("h.0.attn.c_proj.ia3_l", &[12, 1]), model.get(key));
    check(&model, &draft, (key, Nd::from_fn(12, 12, |r, c| base.at(r, c) * gains.values[c])));
}

#[test]
fn lora_and_dora_fuse_into_a_convolution_of_the_same_kernel() {
    let model = single("w.weight", &[5, 4, 3, 2]);
    let mut draft = Draft::peft(json!({}));
    let product = draft
        .add("w.lora_B.weight", &[5, 2, 1, 1])
        .dot(&draft.add("w.lora_A.weight", &[2, 4, 3, 2]));
    let (key, sum) = model.updated("w.weight", &product);
    check(&model, &draft, (&key, sum.clone()));
    refused(draft.fuse(&single(&key, &[5, 4, 2, 3])), Mismatch, &["[5, 4, 3, 2]", "[5, 4, 2, 3]"]);
    draft.config["use_dora"] = true.into();
    let want = with_row_norms(&sum, &draft.add("w.lora_magnitude_vector", &[1, 5, 1, 1]));
    check(&model, &draft, (key, want));
}

#[test]
fn ia3_scales_outputs_with_their_bias_or_inputs_without_it() {
    for (shape, gain_shape, feedforward) in [
        (&[4, 4][..], &[4, 1][..], false),
        (&[4, 4], &[1, 4], true),
        (&[4, 4, 3, 1], &[1, 4, 1, 1], false),
        (&[4, 4, 3, 1], &[1, 4, 1, 1], true),
    ] {
        let model = Model::with(&[("dwconv.weight", shape), ("dwconv.bias", &[4])], json!({}));
        let listed = if feedforward { "conv" } else { "other" };
        let mut draft = Draft::peft(json!({"peft_type": "IA3", "feedforward_modules": [listed]}));
        let gains = draft.add("dwconv.ia3_l", gain_shape).values;
        let scaled = |key: &'static str| {
            let base = model.get(key);
            let gain =
                |r: usize, c: usize| gains[if feedforward { c * 4 / base.cols() } else { r }];
            (
                key,
                Nd::from_fn(4, base.cols(), |r, c| base.at(r, c) * gain(r, c))
                    .reshaped(&base.shape),
            )
        };
        let keys = ["dwconv.weight"].into_iter().chain((!feedforward).then_some("dwconv.bias"));
        draft.assert_gives(&model, keys.map(scaled));
    }
}

#[test]
fn loha_adds_an_elementwise_product() {
    for shape in SHAPES {
        let (model, mut draft) =
            (single("w.weight", &shape), Draft::peft(json!({"peft_type": "LOHA"})));
        let one = draft.product("w", ["hada_w1_a", "hada_w1_b"], shape);
        let two = draft.product("w", ["hada_w2_a", "hada_w2_b"], shape);
        let product = Nd::from_fn(shape[0], shape[1], |r, c| one.at(r, c) * two.at(r, c));
        check(&model, &draft, model.updated("w.weight", &product));
        draft.add("w.hada_w2_a", &[3, 2]);
        refused(draft.fuse(&model), InvalidAdapter, &["two products"]);
    }
}

#[test]
fn lokr_adds_a_kronecker_product_of_whole_or_factored_sides() {
    for (shape, is_factored) in
        [(SHAPES[0], [false, false]), (SHAPES[0], [true, true]), (SHAPES[1], [false, true])]
    {
        let (model, mut draft) =
            (single("w.weight", &shape), Draft::peft(json!({"peft_type": "LOKR"})));
        let mut side = |name: &str, shape: [usize; 2], is_factored| match is_factored {
            true => draft.product("w", [&format!("{name}_a"), &format!("{name}_b")], shape),
            false => draft.add(&format!("w.{name}"), &shape),
        };
        let outer = side("lokr_w1", [3, 2], is_factored[0]);
        let inner = side("lokr_w2", [shape[0] / 3, shape[1] / 2], is_factored[1]);
        check(&model, &draft, model.updated("w.weight", &kron(&outer, &inner)));
    }
}

#[test]
fn lokr_on_a_one_dimensional_kernel_follows_torchs_kron_of_unequal_ranks() {
    let (model, mut draft) =
        (single("w.weight", &[6, 10, 4]), Draft::peft(json!({"peft_type": "LOKR"})));
    let (w1, w2) = (draft.add("w.lokr_w1", &[2, 5]), draft.add("w.lokr_w2", &[3, 2, 4]));
    // kron([1, 2, 5], [3, 2, 4]) is [3, 4, 20], which PEFT then reshapes.
    let value = |i: usize, at: usize| {
        let (j, k) = (at / 20, at % 20);
        w1.at(j / 2, k / 4) * w2.at(i, j % 2 * 4 + k % 4)
    };
    check(&model, &draft, model.updated("w.weight", &Nd::from_fn(3, 80, value).reshaped(&[6, 40])));
}

#[test]
fn loha_expands_the_cores_of_a_convolution() {
    let (model, mut draft) =
        (single("w.weight", &[5, 3, 2, 4]), Draft::peft(json!({"peft_type": "LOHA"})));
    let [one, two] = [1, 2].map(|side| {
        let core = draft.add(&format!("w.hada_t{side}"), &[2, 2, 2, 4]);
        let a = draft.add(&format!("w.hada_w{side}_a"), &[2, 5]);
        let b = draft.add(&format!("w.hada_w{side}_b"), &[2, 3]);
        Nd::from_fn(5, 24, |out, at| {
            let term = |(i, j)| core.at(i, j * 8 + at % 8) * a.at(i, out) * b.at(j, at / 8);
            [(0, 0), (0, 1), (1, 0), (1, 1)].map(term).iter().sum()
        })
    });
    check(
        &model,
        &draft,
        model.updated("w.weight", &Nd::from_fn(5, 24, |r, c| one.at(r, c) * two.at(r, c))),
    );
}

#[test]
fn trainable_tokens_replace_rows_in_the_order_of_the_config() {
    let (model, tokens) = (single("wte.weight", &SHAPES[1]), [1049, 3, 600]);
    let mut draft = Draft::peft(json!({"trainable_token_indices": tokens}));
    let (rows, base) =
        (draft.add("wte.token_adapter.trainable_tokens_delta", &[3, 520]), model.get("wte.weight"));
    let value = |r, c| {
        tokens.iter().position(|token| *token == r).map_or(base.at(r, c), |at| rows.at(at, c))
    };
    check(&model, &draft, ("wte.weight", Nd::from_fn(1050, 520, value)));
    refused(
        together(&model, &[(&draft, 1.0), (&draft, 1.0)]),
        Mismatch,
        &["two adapters replace row"],
    );
    for (tokens, kind, mention) in [
        (json!([1050, 3, 4]), Mismatch, "token 1050"),
        (json!([3, 3, 4]), InvalidAdapter, "twice"),
        (json!([3, 4]), InvalidAdapter, "[2, width]"),
        (json!(null), InvalidAdapter, "does not say which"),
    ] {
        draft.config["trainable_token_indices"] = tokens;
        refused(draft.fuse(&model), kind, &[mention]);
    }
}

#[test]
fn a_lora_bias_adds_and_saved_tensors_replace() {
    let model =
        Model::with(&[("w.weight", &[3, 5]), ("w.bias", &[3]), ("norm.weight", &[5])], json!({}));
    let mut draft = Draft::peft(json!({"lora_bias": true}));
    let weight = model.updated("w.weight", &draft.linear("w", [3, 5]));
    let bias = model.updated("w.bias", &draft.add("w.lora_B.bias", &[3]));
    draft.assert_gives(&model, [weight, bias]);
    refused(draft.fuse(&single("w.weight", &[3, 5])), Mismatch, &["w.bias", "unmerged"]);

    let mut draft = Draft::peft(json!({"bias": "all", "modules_to_save": ["norm"]}));
    let weight = draft.add("w.base_layer.weight", &[3, 5]).plus(1.5, &draft.linear("w", [3, 5]));
    let (bias, norm) = (
        draft.add("w.base_layer.bias", &[3]),
        draft.add("norm.modules_to_save.default.weight", &[5]),
    );
    draft.add("norm.original_module.weight", &[5]);
    draft.assert_gives(&model, [("w.weight", weight), ("w.bias", bias), ("norm.weight", norm)]);
    draft.add("norm.modules_to_save.weight", &[5]);
    refused(draft.fuse(&model), InvalidAdapter, &["duplicates"]);

    let mut draft = Draft::mlx("full");
    let weight = draft.add("w.weight", &[3, 5]);
    draft.assert_gives(&model, [("w.weight", weight)]);
    draft.add("w.weight", &[4, 5]);
    refused(draft.fuse(&model), Mismatch, &["[4, 5]", "[3, 5]"]);
}

#[test]
fn the_output_of_a_multihead_attention_counted_twice_in_old_peft() {
    let model = Model::with(
        &[("attn.in_proj_weight", &[12, 4]), ("attn.out_proj.weight", &[4, 4])],
        json!({}),
    );
    for (version, times) in [
        (json!("0.22.0"), 1.0),
        (json!("0.21.1.dev0@a"), 1.0),
        (json!("0.21.1"), 2.0),
        (json!(null), 2.0),
    ] {
        let mut draft = Draft::peft(json!({"target_modules": ["attn"], "peft_version": version}));
        let input = model.updated("attn.in_proj_weight", &draft.linear("attn", [12, 4]));
        let output = model
            .get("attn.out_proj.weight")
            .plus(1.5 * times, &draft.linear("attn.base_layer.out_proj", [4, 4]));
        draft.assert_gives(&model, [input, ("attn.out_proj.weight".into(), output)]);
    }
}

fn together(model: &Model, drafts: &[(&Draft, f64)]) -> Result<WeightMap> {
    let add = |fusion: Fusion, (draft, scale): &(&Draft, f64)| {
        fusion.adapter(&Adapter::open(draft.save()).unwrap(), *scale)
    };
    fuse_with(&model.save(), drafts.iter().fold(Fusion::new(), add))
}

#[test]
fn each_change_is_measured_against_the_base_scaled_and_summed_in_any_order() {
    let model = single("w.weight", &[6, 10]);
    let base = model.get("w.weight");
    let (mut lora, mut dora) = (Draft::mlx("lora"), Draft::peft(json!({"use_dora": true})));
    let (mut ia3, mut full) = (Draft::peft(json!({"peft_type": "IA3"})), Draft::mlx("full"));
    let gains = ia3.add("w.ia3_l", &[1, 10]);
    let results = [
        base.plus(1.5, &lora.linear("w", [6, 10])),
        with_row_norms(
            &base.plus(1.5, &dora.linear("w", [6, 10])),
            &dora.add("w.lora_magnitude_vector", &[6]),
        ),
        Nd::from_fn(6, 10, |r, c| base.at(r, c) * gains.values[c]),
        full.add("w.weight", &[6, 10]),
    ];
    for scales in [[0.5, -0.75, 2.0, 0.25], [1.0; 4], [0.0; 4]] {
        let add = |sum: Nd, (result, scale): (&Nd, f64)| sum.plus(scale, &result.plus(-1.0, &base));
        let want = results.iter().zip(scales).fold(base.clone(), add);
        let mut drafts: Vec<_> = [&lora, &dora, &ia3, &full].into_iter().zip(scales).collect();
        for _ in 0..2 {
            assert_rounded(together(&model, &drafts).unwrap().get("w.weight").unwrap(), &want);
            drafts.reverse();
        }
    }
    refused(
        together(&model, &[(&full, 0.5), (&full, 0.5)]),
        Mismatch,
        &["w.weight", "two replacements"],
    );
}

#[test]
fn two_adapters_may_carry_the_same_frozen_copy() {
    let model = single("lm_head.weight", &[6, 10]);
    let [mut one, mut two] = [(); 2].map(|()| Draft::peft(json!({})));
    let copy = one.add("lm_head.base_layer.weight", &[6, 10]);
    two.tensors = one.tensors.clone();
    let want =
        copy.plus(1.5, &one.linear("lm_head", [6, 10])).plus(0.75, &two.linear("lm_head", [6, 10]));
    assert_rounded(
        together(&model, &[(&two, 0.5), (&one, 1.0)]).unwrap().get("lm_head.weight").unwrap(),
        &want,
    );
    two.add("lm_head.base_layer.weight", &[6, 10]);
    refused(together(&model, &[(&one, 1.0), (&two, 1.0)]), Mismatch, &["two replacements"]);
}

#[test]
fn a_lycoris_core_spreads_its_factors_over_the_taps_of_a_convolution() {
    let (model, mut draft) =
        (single("w.weight", &[6, 10, 2, 2]), Draft::peft(json!({"peft_type": "LOKR"})));
    let (outer, core) = (draft.add("w.lokr_w1", &[2, 2]), draft.add("w.lokr_t2", &[2, 2, 2, 2]));
    let (a, b) = (draft.add("w.lokr_w2_a", &[2, 3]), draft.add("w.lokr_w2_b", &[2, 5]));
    let inner = Nd::from_fn(3, 20, |row, col| {
        let term = |(i, j)| core.at(i, j * 4 + col % 4) * a.at(i, row) * b.at(j, col / 4);
        [(0, 0), (0, 1), (1, 0), (1, 1)].into_iter().map(term).sum()
    });
    check(&model, &draft, model.updated("w.weight", &kron(&outer, &inner)));
}

#[test]
fn a_new_tensor_is_taken_whole_at_any_scale_with_a_warning() {
    let mut draft = Draft::peft(json!({"modules_to_save": ["score"]}));
    let head = draft.add("score.weight", &[2, 10]);
    for scale in [1.0, 0.5] {
        let got = together(&single("w.weight", &[6, 10]), &[(&draft, scale)]).unwrap();
        assert_rounded(got.get("score.weight").unwrap(), &head);
        assert_eq!(got.report().unwrap().warnings().concat().contains("taken whole"), scale != 1.0);
    }
}

#[test]
fn dora_cannot_rescale_a_row_of_zeros() {
    let mut model = Model::with(&[("w.weight", &[2, 3])], json!({}));
    let mut draft = Draft::peft(json!({"use_dora": true}));
    draft.linear("w", [2, 3]);
    draft.add("w.lora_magnitude_vector", &[2]);
    let zeros = |cols| Nd::from_fn(2, cols, |_, _| 0.0).f32();
    model.tensors.insert("w.weight".into(), zeros(3));
    draft.tensors.insert("w.lora_B.weight".into(), zeros(2));
    refused(draft.fuse(&model), lorafuse::ErrorKind::NotFinite, &["w.weight", "DoRA"]);
}

#[test]
fn lokr_is_transposed_into_a_conv1d() {
    let (model, mut draft) = (Model::gpt2(1), Draft::peft(json!({"peft_type": "LOKR"})));
    let outer = draft.add("h.0.attn.c_proj.lokr_w1", &[3, 3]);
    let inner = draft.add("h.0.attn.c_proj.lokr_w2", &[4, 4]);
    check(&model, &draft, model.updated("h.0.attn.c_proj.weight", &kron(&outer, &inner).t()));
}

#[test]
fn ia3_is_refused_where_its_side_or_its_rows_are_in_doubt() {
    let mut draft = Draft::peft(json!({"peft_type": "IA3"}));
    draft.add("w.ia3_l", &[1, 4, 1, 1]);
    let bare = draft.save();
    std::fs::remove_file(bare.join("adapter_config.json")).unwrap();
    refused(Adapter::open(bare), InvalidAdapter, &["come with its config"]);
    draft.add("w.ia3_l", &[1, 2, 2, 1]);
    refused(Adapter::open(draft.save()), InvalidAdapter, &["[out, 1] or [1, in]"]);

    draft.add("w.ia3_l", &[1, 4]);
    refused(draft.fuse(&single("w.weight", &[4])), Mismatch, &["w.weight"]);
}

#[test]
fn frozen_copies_of_different_shapes_are_not_the_same() {
    let model = Model::llama(1, lorafuse::DType::F32);
    let [short, long] = [VOCABULARY, VOCABULARY + 1].map(|rows| {
        let mut draft = Draft::peft(json!({}));
        draft.linear("model.layers.0.self_attn.q_proj", [HIDDEN; 2]);
        draft.add("lm_head.weight", &[rows, HIDDEN]);
        draft
    });
    let mut turned = Draft::peft(json!({}));
    turned.tensors = short.tensors.clone();
    let values = Nd::of(&short.tensors["lm_head.weight"]);
    turned.tensors.insert("lm_head.weight".into(), values.reshaped(&[HIDDEN, VOCABULARY]).f32());
    for other in [long, turned] {
        refused(together(&model, &[(&short, 1.0), (&other, 1.0)]), Mismatch, &["two replacements"]);
    }
}

#[test]
fn ia3_with_one_gain_takes_its_side_from_the_config() {
    for (shape, listed) in [([1, 4], "other"), ([4, 1], "w")] {
        let mut draft = Draft::peft(json!({"peft_type": "IA3", "feedforward_modules": [listed]}));
        let (model, gain) = (single("w.weight", &shape), draft.add("w.ia3_l", &[1, 1]).values[0]);
        let weight = model.get("w.weight");
        check(&model, &draft, ("w.weight", weight.plus(gain - 1.0, &weight)));
    }
}

#[test]
fn an_out_proj_outside_a_multihead_attention_counts_once() {
    let (model, mut draft) = (single("attn.out_proj.weight", &[4, 4]), Draft::peft(json!({})));
    let want = model.updated("attn.out_proj.weight", &draft.linear("attn.out_proj", [4, 4]));
    check(&model, &draft, want);
}

#[test]
fn a_head_or_a_classifier_may_be_saved_whole_without_the_config_saying_so() {
    for key in ["lm_head.weight", "classifier.weight"] {
        let model = Model::with(&[("w.weight", &[4, 4]), (key, &[2, 4])], json!({}));
        let mut draft = Draft::peft(json!({}));
        let update = model.updated("w.weight", &draft.linear("w", [4, 4]));
        let saved = draft.add(key, &[2, 4]);
        draft.assert_gives(&model, [update, (key.into(), saved)]);
    }
}

#[test]
fn a_saved_module_is_found_under_the_adapters_name() {
    let model = Model::with(&[("w.weight", &[4, 4]), ("norm.weight", &[4])], json!({}));
    let mut draft = Draft::peft(json!({"modules_to_save": ["norm"]}));
    let product = draft.product("w", ["lora_B.en.weight", "lora_A.en.weight"], [4, 4]);
    let norm = ("norm.weight".into(), draft.add("norm.modules_to_save.en.weight", &[4]));
    draft.assert_gives(&model, [model.updated("w.weight", &product), norm]);
}

#[test]
fn a_module_that_is_targeted_itself_is_a_layer_whatever_parameters_are_named() {
    let config = json!({"target_modules": ["w"], "target_parameters": ["gate_proj"]});
    let (model, mut draft) = (single("w.weight", &[6, 4]), Draft::peft(config));
    let want = model.updated("w.weight", &draft.linear("w", [6, 4]));
    check(&model, &draft, want);
}
