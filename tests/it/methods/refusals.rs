//! What these methods refuse. Each case fuses before it is spoiled.

use lorafuse::ErrorKind::{self, *};
use serde_json::Value;

use super::*;

fn linear(shape: &[usize]) -> Model {
    Model::with(&[("w.weight", shape)], json!({}))
}

#[track_caller]
fn assert_refused(
    mut case: Case,
    spoil: impl FnOnce(&mut Draft, &mut Model),
    kind: ErrorKind,
    mentions: &[&str],
) {
    let mut model = linear(&SMALL);
    fuse(&model.save(), &save(&case.draft)).unwrap();
    spoil(&mut case.draft, &mut model);
    refused(fuse(&model.save(), &save(&case.draft)), kind, mentions);
}

fn neumann(config: Value) -> Case {
    oft("w", 48, 8, config, NEUMANN)
}

#[test]
fn a_config_that_cannot_be_followed_is_refused_by_its_field() {
    for (case, field, value, kind) in [
        (adalora("w", SMALL), "rank_pattern", json!({"w.lora_E": [true]}), InvalidAdapter),
        (adalora("w", SMALL), "rank_pattern", json!({"w": 3}), InvalidAdapter),
        (adalora("w", SMALL), "init_r", json!(null), InvalidAdapter),
        (adalora("w", SMALL), "lora_alpha", json!(null), InvalidAdapter),
        (adalora("w", SMALL), "lora_alpha", json!(0), Unsupported),
        (neumann(json!({})), "num_cayley_neumann_terms", json!(1 << 30), InvalidAdapter),
        (neumann(json!({})), "block_share", json!(true), InvalidAdapter),
        (neumann(json!({})), "apply_GS", json!(true), Unsupported),
        (vera("w", SMALL), "save_projection", json!(false), Unsupported),
        (vera("w", SMALL), "r", json!(4), InvalidAdapter),
        (hra("w", 48, false), "r", json!(4), InvalidAdapter),
        (miss("w", SMALL, json!(true)), "init_weights", json!("other"), InvalidAdapter),
        (miss("w", SMALL, json!("bat")), "init_weights", json!(true), InvalidAdapter),
        (miss("w", SMALL, json!("mini")), "mini_r", json!(2), InvalidAdapter),
        (pissa("w", SMALL), "init_lora_weights", json!("pissa_niter_4"), Unsupported),
        (pissa("w", SMALL), "use_dora", json!(true), Unsupported),
        (pissa("w", SMALL), "target_parameters", json!(["w.weight"]), Unsupported),
    ] {
        assert_refused(case, |draft, _| draft.config[field] = value, kind, &[field]);
    }
}

#[test]
fn a_method_whose_tensors_do_not_say_enough_needs_its_config() {
    for (case, field) in [
        (adalora("w", SMALL), "init_r"),
        (neumann(json!({})), "use_cayley_neumann"),
        (hra("w", 48, false), "apply_GS"),
        (miss("w", SMALL, json!(true)), "init_weights"),
    ] {
        let folder = save(&case.draft);
        std::fs::remove_file(folder.join("adapter_config.json")).unwrap();
        refused(Adapter::open(&folder), InvalidAdapter, &[field, "put the config"]);
    }
}

#[test]
fn a_tensor_of_the_wrong_shape_is_named() {
    for (case, key, shape) in [
        (adalora("w", SMALL), "w.lora_E", &[1, 3][..]),
        (adalora("w", SMALL), "w.lora_B", &[24, 2]),
        (adalora("w", SMALL), "w.lora_A", &[3]),
        (neumann(json!({})), "w.oft_R.weight", &[6, 27]),
        (neumann(json!({})), "w.oft_R.weight", &[]),
        (boft("w", SMALL, 2, 4), "w.boft_R", &[4, 12, 4, 4]),
        (boft("w", SMALL, 2, 4), "w.boft_R", &[2, 16, 3, 3]),
        (boft("w", SMALL, 2, 4), "w.boft_R", &[1, 12, 4, 2]),
        (boft("w", SMALL, 2, 4), "w.boft_s", &[24]),
        (vera("w", SMALL), "vera_A", &[4, 48]),
        (vera("w", SMALL), "vera_B", &[23, 5]),
        (hra("w", 48, false), "w.hra_u", &[48]),
        (miss("w", SMALL, json!("bat")), "w.miss_block", &[3, 8, 4]),
    ] {
        assert_refused(
            case,
            |draft, _| drop(draft.add(key, shape)),
            InvalidAdapter,
            &[key, "shape"],
        );
    }
    let huge = |draft: &mut Draft, _: &mut Model| drop(draft.add("w.boft_R", &[15, 1 << 14, 2, 2]));
    assert_refused(boft("w", SMALL, 2, 4), huge, Limit, &["32768 inputs"]);
    let many = |draft: &mut Draft, _: &mut Model| {
        draft.config["r"] = 4097.into();
        draft.add("w.hra_u", &[48, 4097]);
    };
    assert_refused(hra("w", 48, false), many, Limit, &["4097 reflections"]);
}

#[test]
fn a_weight_that_the_tensors_do_not_cover_is_refused() {
    for (case, shape, mention) in [
        (neumann(json!({})), [24, 56], "[any, 48]"),
        (neumann(json!({"block_share": true})), [24, 44], "do not divide"),
        (vera("w", SMALL), [24, 145], "covers only 144"),
        (miss("w", SMALL, json!(true)), [24, 6], "does not tile"),
        (miss("w", SMALL, json!("mini")), [22, 48], "does not tile"),
        (miss("w", SMALL, json!("bat")), [24, 44], "does not tile"),
    ] {
        assert_refused(case, |_, model| *model = linear(&shape), Mismatch, &["w.weight", mention]);
    }
    refused(pissa("w", [1, 48]).draft.fuse(&linear(&[1, 48])), Mismatch, &["rank 2"]);
}

#[test]
fn veras_shared_matrices_must_be_there_and_be_used() {
    let only = |is_shared| {
        move |draft: &mut Draft, _: &mut Model| {
            draft.tensors.retain(|key, _| key.starts_with("vera_") == is_shared);
        }
    };
    assert_refused(vera("w", SMALL), only(false), Unsupported, &["vera_A", "save_projection"]);
    assert_refused(vera("w", SMALL), only(true), InvalidAdapter, &["vera_A"]);
    let stray = |draft: &mut Draft, _: &mut Model| drop(draft.add("vera_A", &[5, 48]));
    assert_refused(hira("w", SMALL), stray, InvalidAdapter, &["vera_A"]);
}

#[test]
fn what_older_releases_of_peft_computed_differently_is_refused() {
    let old = |draft: &mut Draft, _: &mut Model| {
        draft.tensors.clear();
        draft.add("w.oft_r", &[6, 8, 8]);
    };
    assert_refused(neumann(json!({})), old, Unsupported, &["oft_r", "0.16"]);

    let case = neumann(json!({"peft_version": "0.21.1"}));
    case.draft.fuse(&linear(&[24, 48, 1, 1])).unwrap();
    refused(case.draft.fuse(&linear(&[24, 12, 2, 2])), Unsupported, &["0.22", "unmerged"]);

    let convolution = |draft: &mut Draft, _: &mut Model| {
        draft.config.as_object_mut().unwrap().remove("exclude_modules");
        draft.add("w.boft_s", &[1, 24]);
    };
    assert_refused(boft("w", SMALL, 2, 4), convolution, Unsupported, &["0.14"]);

    let mut draft = olora(MODULE, [24, 24]).draft;
    draft.config["fan_in_fan_out"] = true.into();
    draft.fuse(&model([24, 24], true)).unwrap();
    draft.config["peft_version"] = "0.21.1".into();
    refused(draft.fuse(&model([24, 24], true)), Unsupported, &["fan_in_fan_out", "0.22"]);
}

#[test]
fn reflections_need_directions() {
    let vectors = |value: fn(usize, usize) -> f64| {
        move |draft: &mut Draft, _: &mut Model| {
            draft.tensors.insert("w.hra_u".into(), Nd::from_fn(48, 3, value).f32());
        }
    };
    assert_refused(hra("w", 48, false), vectors(|_, k| k as f64), NotFinite, &["hra_u", "zeros"]);
    assert_refused(hra("w", 48, true), vectors(|i, k| (i + k) as f64), Unsupported, &["apply_GS"]);
}

#[test]
fn pissa_and_olora_need_a_base_that_determines_what_was_cut_out() {
    let base = |value: fn(usize, usize) -> f64| {
        move |_: &mut Draft, model: &mut Model| {
            model.tensors.insert("w.weight".into(), Nd::from_fn(24, 48, value).f32());
        }
    };
    let remedy = "path_initial_model_for_weight_conversion";
    let identity = base(|i, j| f64::from(i == j));
    assert_refused(pissa("w", SMALL), identity, Unsupported, &["singular values 2 and 3", remedy]);
    let twins = base(|i, j| (i + j / 2) as f64);
    assert_refused(olora("w", SMALL), twins, Unsupported, &["first 2 inputs", remedy]);
    for case in [pissa, olora] {
        let damaged = base(|i, j| if (i, j) == (3, 9) { f64::NAN } else { (i * j) as f64 });
        assert_refused(case("w", SMALL), damaged, NotFinite, &["the base's w.weight"]);
        let mut model = linear(&[24, 64]);
        model.quantize("w", 8, 32, DType::F32);
        refused(case("w", [24, 64]).draft.fuse(&model), Unsupported, &["quantized", remedy]);

        refused(open(&case("lm_head", SMALL).draft), Unsupported, &["lm_head", "tied"]);
        let mut draft = case("w", SMALL).draft;
        draft.add("conv.lora_A.weight", &[2, 4, 3, 3]);
        draft.add("conv.lora_B.weight", &[4, 2, 1, 1]);
        refused(open(&draft), InvalidAdapter, &["conv is a convolution"]);
    }
}

#[test]
fn hira_is_refused_on_an_embedding_that_scales_its_output() {
    let mut draft = draft("HIRA", json!({}));
    draft.product("table", ["hira_embedding_B", "hira_embedding_A"], [4, 6]);
    let model = |config| Model::with(&[("table.weight", &[6, 4])], config);
    draft.fuse(&model(json!({"scale_embedding": false}))).unwrap();
    for config in [json!({"scale_embedding": true}), json!({"model_type": "gemma2"})] {
        refused(draft.fuse(&model(config)), Unsupported, &["table.weight", "unmerged"]);
    }
}

#[test]
fn rotations_do_not_follow_a_convolution_whose_axes_mlx_moved() {
    for case in [hra("w", 48, false), neumann(json!({})), neumann(json!({"block_share": true}))] {
        let model = linear(&[24, 2, 2, 12]);
        let base = model.save();
        base.write("model.safetensors", safetensors(&model.tensors, json!({"format": "mlx"})));
        refused(fuse(&base, &case.draft.save()), Mismatch, &["reorders the axes"]);
    }
}
