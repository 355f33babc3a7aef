//! An update goes through the changes that the converter made to its tensor.

use lorafuse::ErrorKind::*;
use lorafuse::{Adapter, DType, Fusion};

use super::*;
use crate::methods::cases;

/// Converting a fusion gives what fusing into the converted base gives.
#[track_caller]
fn assert_commutes(draft: &Draft, strength: f64) {
    let (model, folder) = (llama(), draft.save());
    let fusion = Fusion::new().adapter(&Adapter::open(&folder).unwrap(), strength);
    let want = converted(fuse_with(&model.save(), fusion.clone()).unwrap().iter());
    let base = converted(&model.tensors);
    assert_ne!(base.tensors, want.tensors);
    assert_same_values(&base.fuse_with(fusion).unwrap().0, &want);
}

#[test]
fn every_kind_of_update_follows_the_order_of_llamas_queries_and_keys() {
    let with = |mut draft: Draft, tensors: &[(&str, &[usize])]| {
        tensors.iter().for_each(|(role, shape)| _ = draft.add(&format!("{Q}.{role}"), shape));
        draft
    };
    let with_factors = |mut draft: Draft, tensors| {
        draft.linear(Q, [WIDTH, WIDTH]);
        with(draft, tensors)
    };
    let kind = |name: &str| Draft::peft(json!({"peft_type": name}));
    let (left, right): (&[_], &[_]) = (&[WIDTH, 2], &[2, WIDTH]);
    let mut ia3 = kind("IA3");
    ia3.config = json!({"peft_type": "IA3"});
    let drafts = [
        lora(),
        with_factors(Draft::mlx("lora"), &[]),
        with_factors(
            Draft::peft(json!({"use_dora": true})),
            &[("lora_magnitude_vector", &[WIDTH])],
        ),
        with_factors(Draft::peft(json!({"lora_bias": true})), &[("lora_B.bias", &[WIDTH])]),
        with(
            kind("LOHA"),
            &[("hada_w1_a", left), ("hada_w1_b", right), ("hada_w2_a", left), ("hada_w2_b", right)],
        ),
        with(kind("LOKR"), &[("lokr_w1", &[2, 4]), ("lokr_w2", &[16, 8])]),
        with(ia3, &[("ia3_l", &[WIDTH, 1])]),
        with(
            Draft::peft(json!({"modules_to_save": ["q_proj"]})),
            &[("weight", &[WIDTH, WIDTH]), ("bias", &[WIDTH])],
        ),
    ];
    for draft in drafts {
        assert_commutes(&draft, 1.0);
        assert_commutes(&draft, 0.5);
    }
    let both = [("lora_magnitude_vector", &[WIDTH][..]), ("base_layer.weight", &[WIDTH, WIDTH])];
    let mut draft = with(Draft::peft(json!({"use_dora": true})), &both);
    draft.linear(Q, [WIDTH, WIDTH]);
    refused(converted(&llama().tensors).fuse(draft.save()), Unsupported, &["rescales"]);
}

#[test]
fn a_tied_head_is_untied_only_if_the_two_ends_come_to_differ() {
    let (mut peft, mut head, mut mlx) = (Draft::peft(json!({})), lora(), Draft::mlx("lora"));
    peft.embedding(EMBEDDING, [TOKENS, WIDTH]);
    head.linear("lm_head", [TOKENS, WIDTH]);
    mlx.embedding(EMBEDDING, [TOKENS, WIDTH]);
    let mut base = converted(&llama().tensors);
    for (draft, is_untied) in [(&peft, true), (&head, true), (&mlx, false)] {
        assert_commutes(draft, 1.0);
        let (fused, _) = base.fuse(draft.save()).unwrap();
        assert_eq!(fused.tensors.contains_key("output.weight"), is_untied);
    }
    let mut gemma = Gguf { tensors: base.tensors.clone(), ..Gguf::new("gemma2", &[]) };
    refused(gemma.fuse(peft.save()), Unsupported, &["gemma2", "token_embd.weight"]);
    gemma.set("general.architecture", text("gemma3")).fuse(peft.save()).unwrap();

    let table = base.get("token_embd.weight");
    let (fused, report) = base.add("output.weight", &table).fuse(mlx.save()).unwrap();
    assert_eq!(fused.get("output.weight"), table);
    assert!(report.warnings()[0].contains("whether its output.weight was tied"));
}

#[test]
fn qwens_rows_keep_their_order_and_an_unknown_architecture_is_refused() {
    let (mut draft, weight) = (Draft::peft(json!({})), Random(1).array(&[WIDTH, WIDTH], 1.0));
    let product = draft.linear(Q, [WIDTH, WIDTH]);
    let base = |name| Gguf::new(name, &[]).add("blk.0.attn_q.weight", &weight).clone();
    let (fused, _) = base("qwen3").fuse(draft.save()).unwrap();
    assert_rounded(&fused.tensors["blk.0.attn_q.weight"].tensor(), &weight.plus(1.5, &product));
    refused(base("minicpm").fuse(draft.save()), Unsupported, &["minicpm", "convert_hf_to_gguf.py"]);
    refused(base("llama").fuse(draft.save()), InvalidCheckpoint, &["attn_q", "numbers of heads"]);
}

#[test]
fn key_heads_may_be_stated_by_layer_or_not_at_all() {
    let (model, adapter) = (llama(), lora().save());
    let want = converted(fuse(&model.save(), &adapter).unwrap().iter());
    let mut base = converted(&model.tensors);
    base.set("llama.attention.head_count_kv", array([count(1), count(2)]));
    assert_same_values(&base.fuse(&adapter).unwrap().0, &want);

    let mut draft = Draft::peft(json!({}));
    let product = swapped(&draft.linear(K, [16, WIDTH]), [4, 2, 2, 1]);
    base.metadata.remove("llama.attention.head_count_kv");
    let (fused, key) = (base.fuse(draft.save()).unwrap().0, "blk.1.attn_k.weight");
    assert_rounded(&fused.tensors[key].tensor(), &base.get(key).plus(1.5, &product));
}

#[test]
fn qwen3_5_has_its_value_heads_dealt_out_and_its_vectors_recoded() {
    let counts = [("ssm.group_count", 2), ("ssm.time_step_rank", 6), ("ssm.inner_size", 12)];
    let (mut base, mut random) = (Gguf::new("qwen35", &counts), Random(2));
    base.add("blk.0.ssm_out.weight", &random.array(&[4, 12], 1.0));
    base.add("blk.0.attn_qkv.weight", &random.array(&[20, 4], 1.0));
    base.add("blk.0.ssm_a", &random.array(&[6], 1.0));
    base.add("blk.0.attn_norm.weight", &random.array(&[4], 1.0));
    let dealt = |values: &Nd, size| swapped(values, [1, 2, 3, size]);
    let mapped = |it: Nd, function: fn(f64) -> f64| Nd {
        values: it.values.into_iter().map(function).collect(),
        ..it
    };

    let mut draft = Draft::peft(json!({"modules_to_save": ["input_layernorm", "A_log"]}));
    let block = "model.language_model.layers.0";
    let out = draft.linear(&format!("{block}.linear_attn.out_proj"), [4, 12]);
    let values = dealt(&draft.linear(&format!("{block}.linear_attn.in_proj_v"), [12, 4]), 2);
    let values = Nd::from_fn(20, 4, |row, col| if row < 8 { 0.0 } else { values.at(row - 8, col) });
    let logs = draft.add(&format!("{block}.linear_attn.A_log"), &[6]);
    let norm = draft.add(&format!("{block}.input_layernorm.weight"), &[4]);
    let mut want = base.clone();
    want.add(
        "blk.0.ssm_out.weight",
        &base.get("blk.0.ssm_out.weight").plus(1.5, &dealt(&out.t(), 2).t()),
    );
    want.add("blk.0.attn_qkv.weight", &base.get("blk.0.attn_qkv.weight").plus(1.5, &values));
    want.add("blk.0.ssm_a", &mapped(dealt(&logs, 1), |value| -value.exp()));
    want.add("blk.0.attn_norm.weight", &mapped(norm, |value| value + 1.0));
    let folder = draft.save();
    assert_same_values(&base.fuse(&folder).unwrap().0, &want);

    let adapter = Adapter::open(&folder).unwrap();
    refused(base.fuse_with(Fusion::new().adapter(&adapter, 0.5)), Unsupported, &["A_log"]);
    let twice = Fusion::new().adapter(&adapter, 1.0).adapter(&adapter, 1.0);
    refused(base.fuse_with(twice), Mismatch, &["two replacements"]);

    let mut draft = Draft::peft(json!({"peft_type": "LOHA"}));
    let module = format!("{block}.linear_attn.out_proj");
    let one = draft.product(&module, ["hada_w1_a", "hada_w1_b"], [4, 12]);
    let other = draft.product(&module, ["hada_w2_a", "hada_w2_b"], [4, 12]);
    let change = dealt(&Nd::from_fn(12, 4, |col, row| one.at(row, col) * other.at(row, col)), 2);
    let (fused, key) = (base.fuse(draft.save()).unwrap().0, "blk.0.ssm_out.weight");
    assert_rounded(&fused.tensors[key].tensor(), &base.get(key).plus(1.5, &change.t()));
}

#[test]
fn gpt2s_square_projection_is_already_turned() {
    let (mut base, mut random) = (Gguf::new("gpt2", &[]), Random(3));
    base.add("blk.0.attn_qkv.weight", &random.array(&[18, 6], 1.0));
    base.add("blk.0.attn_output.weight", &random.array(&[6, 6], 1.0));
    let (key, module) = ("blk.0.attn_output.weight", "transformer.h.0.attn.c_proj");
    for mut draft in [Draft::peft(json!({"fan_in_fan_out": true})), Draft::mlx("lora")] {
        let want = base.get(key).plus(1.5, &draft.linear(module, [6, 6]));
        assert_rounded(&base.fuse(draft.save()).unwrap().0.tensors[key].tensor(), &want);
    }
    let mut draft = Draft::peft(json!({"modules_to_save": ["c_proj"]}));
    let want = draft.add(&format!("{module}.weight"), &[6, 6]).t();
    assert_rounded(&base.fuse(draft.save()).unwrap().0.tensors[key].tensor(), &want);
}

#[test]
fn one_experts_update_goes_into_its_place_in_the_stack() {
    let (mut base, mut random) = (Gguf::new("llama", &[("expert_count", 3)]), Random(4));
    for (name, shape) in [("gate", [3, 5, 4]), ("up", [3, 5, 4]), ("down", [3, 4, 5])] {
        base.add(&format!("blk.0.ffn_{name}_exps.weight"), &random.array(&shape, 1.0));
    }
    let mut draft = Draft::peft(json!({}));
    let product = draft.linear("model.layers.0.block_sparse_moe.experts.1.w3", [5, 4]);
    let change =
        Nd::from_fn(3, 20, |expert, at| if expert == 1 { product.values[at] } else { 0.0 });
    let (mut want, key) = (base.clone(), "blk.0.ffn_up_exps.weight");
    want.add(key, &base.get(key).plus(1.5, &change));
    assert_same_values(&base.fuse(draft.save()).unwrap().0, &want);
}

#[test]
fn a_new_head_has_no_place_and_vectors_stay_f32() {
    let base = converted(&llama().tensors);
    let mut draft = Draft::peft(json!({"modules_to_save": ["score"], "task_type": "SEQ_CLS"}));
    draft.add("score.weight", &[2, WIDTH]);
    refused(base.fuse(draft.save()), Unsupported, &["score.weight", "no place"]);

    let mut draft = Draft::peft(json!({"modules_to_save": ["input_layernorm"]}));
    draft.add("model.layers.0.input_layernorm.weight", &[WIDTH]);
    let fusion = Fusion::new().adapter(&Adapter::open(draft.save()).unwrap(), 1.0);
    let (fused, _) = base.fuse_with(fusion.dtype(DType::F16)).unwrap();
    assert_eq!(fused.metadata["general.file_type"], count(1));
    for stored in fused.tensors.values() {
        assert_eq!(stored.type_id, u32::from(stored.shape.len() == 2));
    }
}

#[test]
fn a_towers_factors_are_left_out_only_if_they_are_zero() {
    let (base, mut draft) = (converted(&llama().tensors), Draft::peft(json!({})));
    let product = draft.linear("model.language_model.layers.0.self_attn.v_proj", [16, WIDTH]);
    let tower = "model.vision_tower.vision_model.encoder.layers.0.self_attn.v_proj";
    draft.linear(tower, [16, WIDTH]);
    refused(base.fuse(draft.save()), Unsupported, &[tower, "--mmproj"]);

    draft.tensors.insert(format!("{tower}.lora_B.weight"), Nd::from_fn(16, 2, |_, _| 0.0).f32());
    let (fused, report) = base.fuse(draft.save()).unwrap();
    let (mut want, key) = (base.clone(), "blk.0.attn_v.weight");
    assert_same_values(&fused, want.add(key, &base.get(key).plus(1.5, &product)));
    assert!(report.warnings().iter().any(|it| it.contains(tower) && it.contains("mmproj")));
}

#[test]
fn an_update_of_rows_that_were_cut_from_gemma_3_gets_the_other_route() {
    let mut base = Gguf::new("gemma3", &[]);
    base.add("token_embd.weight", &Random(7).array(&[TOKENS, WIDTH], 1.0));
    let drafts = |rows| {
        let (mut table, mut head) = (Draft::peft(json!({})), Draft::peft(json!({})));
        table.embedding(EMBEDDING, [rows, WIDTH]);
        head.linear("lm_head", [rows, WIDTH]);
        [table, head]
    };
    for (fitting, longer) in drafts(TOKENS).into_iter().zip(drafts(TOKENS + 2)) {
        base.fuse(fitting.save()).unwrap();
        refused(base.fuse(longer.save()), Unsupported, &["cuts", "convert_hf_to_gguf.py"]);
    }
}

#[test]
fn updates_that_read_the_weight_follow_the_order_of_its_rows() {
    let (model, base) = (llama(), converted(&llama().tensors));
    for case in cases::all(Q, [WIDTH, WIDTH]) {
        let (adapter, key) = (cases::save(&case.draft), format!("{Q}.weight"));
        let mut want = model.clone();
        want.tensors.insert(key.clone(), (case.adapt)(&model.get(&key)).f32());
        assert_same_values(&base.fuse(&adapter).unwrap().0, &converted(&want.tensors));
    }
}

#[test]
fn updates_that_read_the_weight_follow_the_order_of_its_columns() {
    let counts = [("ssm.group_count", 2), ("ssm.time_step_rank", 6), ("ssm.inner_size", 48)];
    let (weight, key) = (Random(2).array(&[24, 48], 1.0), "blk.0.ssm_out.weight");
    let dealt = |values: &Nd| swapped(&values.t(), [1, 2, 3, 8]).t();
    let base = Gguf::new("qwen35", &counts).add(key, &dealt(&weight)).clone();
    for case in cases::all("model.language_model.layers.0.linear_attn.out_proj", [24, 48]) {
        let (fused, _) = base.fuse(cases::save(&case.draft)).unwrap();
        assert_rounded(&fused.tensors[key].tensor(), &dealt(&(case.adapt)(&weight)));
    }
}
