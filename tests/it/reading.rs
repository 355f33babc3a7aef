//! Reading plain LoRA: forms, scales, and what is refused.

use lorafuse::ErrorKind::*;
use lorafuse::{Adapter, DType, Fusion, ReadOptions, Result, ScaleSource, Tensor};
use serde_json::{Value, json};

use crate::support::*;

const Q: &str = "model.layers.0.self_attn.q_proj";

fn pair() -> (Model, Lora) {
    let model = Model::llama(2, DType::F32);
    let lora = Lora::on(&model, &["q_proj", "v_proj"], 4, 3);
    (model, lora)
}

fn configured(extra: Value) -> Result<Adapter> {
    let lora = pair().1;
    Adapter::open(Folder::peft(&lora.peft_tensors(), &merged(lora.peft_config(), extra)))
}

fn edited(edit: impl FnOnce(&mut Tensors)) -> Result<Adapter> {
    let lora = pair().1;
    let mut tensors = lora.peft_tensors();
    edit(&mut tensors);
    Adapter::open(Folder::peft(&tensors, &lora.peft_config()))
}

#[track_caller]
fn assert_scale(adapter: Result<Adapter>, scale: f64) {
    let (model, lora) = pair();
    let got = fuse_with(&model.save(), Fusion::new().adapter(&adapter.unwrap(), 1.0)).unwrap();
    model.assert_fused(&got, &Lora { scale, ..lora }.expected(&model, 1.0));
}

#[test]
fn factors_of_each_type_fuse_from_a_folder_or_a_file_in_both_dialects() {
    for dtype in [DType::F32, DType::F16, DType::BF16] {
        let (model, mut lora) = pair();
        for (b, a) in lora.factors.values_mut() {
            (*b, *a) = (Nd::of(&b.tensor(dtype)), Nd::of(&a.tensor(dtype)));
        }
        let cast = |tensors: Tensors, end: &str| -> Tensors {
            tensors
                .iter()
                .map(|(key, tensor)| (format!("{key}{end}"), Nd::of(tensor).tensor(dtype)))
                .collect()
        };
        for (folder, file) in [
            (Folder::peft(&cast(lora.peft_tensors(), ""), &lora.peft_config()), "adapter_model"),
            (Folder::mlx(&cast(lora.mlx_tensors(), ""), &lora.mlx_config()), "adapters"),
            (Folder::mlx(&cast(lora.mlx_tensors(), ".weight"), &lora.mlx_config()), "adapters"),
        ] {
            for path in [folder.path().into(), folder.join(&format!("{file}.safetensors"))] {
                let fusion = Fusion::new().adapter(&Adapter::open(path).unwrap(), 1.0);
                model.assert_fused(
                    &fuse_with(&model.save(), fusion).unwrap(),
                    &lora.expected(&model, 1.0),
                );
            }
        }
    }
}

#[test]
fn alpha_comes_from_the_config_then_the_header_and_they_must_agree() {
    let lora = pair().1;
    let open = |header: Value, config: Option<Value>| {
        let config = config.map(|config| config.to_string());
        Adapter::from_bytes(
            &safetensors(&lora.peft_tensors(), header),
            config.as_deref(),
            &ReadOptions::new(),
        )
    };
    for (header, config, scale, source) in [
        (json!({"alpha": "10"}), Some(lora.peft_config()), 2.5, ScaleSource::Config),
        (json!({"alpha": "6"}), None, 1.5, ScaleSource::Header),
        (json!({"lora_alpha": "6"}), Some(json!({"r": 4})), 1.5, ScaleSource::Header),
        (json!({}), None, 1.0, ScaleSource::Default),
    ] {
        let adapter = open(header, config).unwrap();
        assert_eq!(adapter.info().scale_source(), Some(source));
        assert_eq!(adapter.info().warnings().concat().contains("scale is 1"), scale == 1.0);
        assert_scale(Ok(adapter), scale);
    }
    refused(
        open(json!({"alpha": "6"}), Some(lora.peft_config())),
        InvalidAdapter,
        &["is 6", "is 10"],
    );
    refused(
        open(json!({"alpha": "6"}), Some(lora.mlx_config())),
        InvalidAdapter,
        &["is 6", "is 2.5"],
    );
    refused(
        open(json!({"alpha": "6", "lora_alpha": "7"}), None),
        InvalidAdapter,
        &["is 6", "is 7"],
    );
    refused(open(json!({"alpha": "six"}), None), InvalidAdapter, &["six"]);
    refused(open(json!({"alpha": "inf"}), None), NotFinite, &["alpha"]);
    refused(
        open(json!({}), Some(json!({"lora_alpha": 8, "num_layers": 2}))),
        Unsupported,
        &["num_layers"],
    );
}

#[test]
fn rslora_and_the_first_matching_pattern_set_the_scale() {
    assert_scale(configured(json!({"use_rslora": true})), 5.0);
    assert_scale(configured(json!({"r": 9, "rank_pattern": {"proj": 1, "[qv]_proj": 4}})), 2.5);
    assert_scale(configured(json!({"alpha_pattern": {"proj": 1, "._proj": 2, "q_proj": 3}})), 0.5);
    let (model, lora) = pair();
    let adapter = configured(json!({"alpha_pattern": {Q: 20}})).unwrap();
    let mut expected = lora.expected(&model, 1.0);
    let key = format!("{Q}.weight");
    expected.insert(key.clone(), model.get(&key).plus(2.0, &lora.update(Q)));
    model.assert_fused(
        &fuse_with(&model.save(), Fusion::new().adapter(&adapter, 1.0)).unwrap(),
        &expected,
    );
}

#[test]
fn factors_that_contradict_each_other_are_refused_by_key() {
    let (a, b) = (format!("{Q}.lora_A.weight"), format!("{Q}.lora_B.weight"));
    let put = |key: &str, shape: &[usize]| {
        edited(|tensors| {
            drop(tensors.insert(format!("{Q}.{key}"), Random(1).array(shape, 1.0).f32()))
        })
    };
    assert_scale(edited(|_| ()), 2.5);
    refused(edited(|tensors| drop(tensors.remove(&b))), InvalidAdapter, &[&a, "no lora_B"]);
    refused(edited(Tensors::clear), InvalidAdapter, &["empty"]);
    refused(
        put("lora_A.default.weight", &[4, 12]),
        InvalidAdapter,
        &[&a, "lora_A.default", "duplicates"],
    );
    let later = "model.layers.1.self_attn.q_proj";
    let mixed = edited(|tensors| {
        let factor = tensors.remove(&format!("{later}.lora_B.weight")).unwrap();
        tensors.insert(format!("{later}.lora_b"), factor);
    });
    refused(mixed, InvalidAdapter, &[&format!("{later}.lora_A"), "lora_b", "mix"]);
    refused(put("lora_A.weight", &[5, 12]), InvalidAdapter, &["rank 5", "rank 4"]);
    refused(put("lora_A.weight", &[0]), InvalidAdapter, &[&a, "ZeRO-3"]);
    refused(put("lora_F", &[4, 1]), Unsupported, &["lora_F"]);
    refused(put("lora_B.bias", &[12]), InvalidAdapter, &["lora_bias"]);
    refused(put("lora_magnitude_vector", &[12]), InvalidAdapter, &["DoRA", "LoRA"]);
    for shape in [&[][..], &[48], &[4, 12, 1]] {
        refused(put("lora_A.weight", shape), InvalidAdapter, &["shape"]);
        refused(put("lora_B.weight", shape), InvalidAdapter, &["shape"]);
    }
    let whole_numbers = Tensor::from_bytes(DType::U8, &[4, 12], &[1; 48]).unwrap();
    refused(
        edited(|tensors| drop(tensors.insert(a.clone(), whole_numbers))),
        Unsupported,
        &[&a, "U8"],
    );
    let other = Lora::on(&pair().0, &["up_proj"], 4, 1).mlx_tensors();
    let both = safetensors(pair().1.peft_tensors().iter().chain(&other), Value::Null);
    refused(Adapter::from_bytes(&both, None, &ReadOptions::new()), InvalidAdapter, &["one tool"]);
}

#[test]
fn a_config_that_contradicts_the_factors_is_refused() {
    for (wrong, right, mention) in [
        (json!({"r": 8}), json!({"r": 4.0}), "rank 4, but r in adapter_config.json is 8"),
        (
            json!({"rank_pattern": {"q_proj": 2}}),
            json!({"rank_pattern": {"k_proj": 2}}),
            "rank_pattern",
        ),
        (
            json!({"target_modules": ["v_proj", "proj"]}),
            json!({"target_modules": "all-linear"}),
            "target_modules",
        ),
        (
            json!({"target_modules": "[qv]_proj"}),
            json!({"target_modules": "(?!vis).*[qv]_proj"}),
            "target_modules",
        ),
        (
            json!({"exclude_modules": ["q_proj"]}),
            json!({"exclude_modules": ["proj"]}),
            "exclude_modules",
        ),
        (
            json!({"exclude_modules": ".*0.*"}),
            json!({"exclude_modules": "q_proj"}),
            "exclude_modules",
        ),
        (
            json!({"layers_to_transform": 1}),
            json!({"layers_to_transform": [0, 1]}),
            "layers_to_transform",
        ),
        (
            json!({"layers_to_transform": [0, 1], "layers_pattern": "h"}),
            json!({"layers_to_transform": [0, 1], "layers_pattern": "layers"}),
            "layers_to_transform",
        ),
        (
            json!({"target_modules": [], "target_parameters": ["gate.weight"]}),
            json!({"target_modules": [], "target_parameters": ["weight"]}),
            "target_modules",
        ),
        (json!({"use_dora": true}), json!({"use_dora": false}), "DoRA"),
        (json!({"lora_bias": true}), json!({"lora_bias": false}), "lora_bias"),
    ] {
        refused(configured(wrong), InvalidAdapter, &[Q, mention]);
        assert_scale(configured(right), 2.5);
    }
    refused(configured(json!({"target_modules": "("})), InvalidAdapter, &["not valid"]);
    refused(configured(json!({"r": "four"})), InvalidAdapter, &["four", "whole number"]);
}

#[test]
fn nothing_infinite_is_accepted() {
    let (model, mut lora) = pair();
    let fusion = Fusion::new().adapter(&configured(json!({})).unwrap(), f64::NAN);
    refused(fuse_with(&model.save(), fusion), NotFinite, &["scale"]);
    let fusion = Fusion::new().adapter(&configured(json!({"lora_alpha": 1e30})).unwrap(), 1e30);
    refused(fuse_with(&model.save(), fusion), NotFinite, &["times 1e30", Q]);
    let folder = lora.peft();
    folder.write("adapter_config.json", r#"{"lora_alpha": NaN}"#);
    refused(Adapter::open(&folder), NotFinite, &["lora_alpha"]);
    lora.factors.get_mut(Q).unwrap().1.values[5] = f64::INFINITY;
    refused(fuse(&model.save(), &lora.peft()), NotFinite, &[Q, "lora_A"]);
    refused(Adapter::open(lora.peft()).unwrap().check_values(), NotFinite, &[Q, "lora_A"]);
}

#[test]
fn an_unknown_field_is_refused_unless_it_is_off_or_ignored() {
    assert_scale(
        configured(
            json!({"a": null, "b": false, "c": [], "d": {}, "e": "", "enable_lora": null, "merge_weights": true}),
        ),
        2.5,
    );
    for value in [json!(true), json!(["y"]), json!({"on": true}), json!("x")] {
        let lora = pair().1;
        let folder = Folder::peft(
            &lora.peft_tensors(),
            &merged(lora.peft_config(), json!({"use_new": value})),
        );
        refused(Adapter::open(&folder), Unsupported, &[r#"ignore_config_field("use_new")"#]);
        assert_scale(
            Adapter::open_with(&folder, &ReadOptions::new().ignore_config_field("use_new")),
            2.5,
        );
    }
}

#[test]
fn what_is_not_an_update_of_this_base_is_refused_with_a_remedy() {
    for (field, value, remedy) in [
        ("peft_type", json!("PROMPT_TUNING"), "unmerged"),
        ("peft_type", json!("FOURIERFT"), "merge it with PEFT"),
        ("alora_invocation_tokens", json!([5]), "unmerged"),
        ("use_qalora", json!(true), "unmerged"),
        ("layer_replication", json!([[0, 2]]), "layers have been copied"),
        ("enable_lora", json!([true, false]), "PEFT that trained it"),
        ("init_lora_weights", json!("pissa_niter_4"), "path_initial_model"),
        ("init_lora_weights", json!("corda"), "path_initial_model"),
        ("init_lora_weights", json!("loftq"), "merge it with PEFT"),
        ("init_lora_weights", json!("novel"), "does not know"),
    ] {
        refused(configured(json!({field: value})), Unsupported, &[field, remedy]);
    }
    assert_scale(configured(json!({"init_lora_weights": "gaussian"})), 2.5);
    assert_scale(configured(json!({"init_lora_weights": true, "corda_config": {"a": 1}})), 2.5);
}

#[test]
fn an_mlx_config_is_read_by_its_age_and_held_to_its_keys_and_layers() {
    let (model, lora) = pair();
    let saved = |config: Value| Folder::mlx(&lora.mlx_tensors(), &config);
    let old = json!({"lora_layers": 2, "lora_parameters": {"rank": 4, "alpha": 8, "scale": 3}});
    assert_scale(Adapter::open(saved(old.clone())), 6.0);
    assert_scale(Adapter::open(saved(merged(old.clone(), json!({"fine_tune_type": "lora"})))), 3.0);
    let unclear = saved(merged(old, json!({"use_dora": false})));
    refused(Adapter::open(&unclear), InvalidAdapter, &["ambiguous", "is 6", "and 3"]);
    assert_scale(
        Adapter::open_with(
            &unclear,
            &ReadOptions::new().ignore_config_field("lora_parameters.alpha"),
        ),
        3.0,
    );

    let keyed =
        |keys: Value| Adapter::open(saved(json!({"lora_parameters": {"scale": 2, "keys": keys}})));
    assert_scale(keyed(json!(["self_attn.q_proj", "self_attn.v_proj"])), 2.0);
    refused(keyed(json!(["self_attn.v_proj"])), InvalidAdapter, &[Q, "keys"]);
    refused(
        fuse(&model.save(), &saved(merged(lora.mlx_config(), json!({"num_layers": 1.0})))),
        Mismatch,
        &[Q, "num_layers"],
    );
    refused(
        Adapter::open(saved(json!({"fine_tune_type": "new"}))),
        Unsupported,
        &["fine_tune_type"],
    );
}

#[test]
fn keys_wrapped_by_training_code_give_the_same_result() {
    let lora = pair().1;
    let open = |rename: &dyn Fn(&str) -> String| {
        let tensors: Tensors =
            lora.peft_tensors().into_iter().map(|(key, tensor)| (rename(&key), tensor)).collect();
        Adapter::from_bytes(
            &safetensors(&tensors, Value::Null),
            Some(&lora.peft_config().to_string()),
            &ReadOptions::new(),
        )
    };
    assert_scale(open(&|key| format!("module._orig_mod.base_model.model.{key}")), 2.5);
    assert_scale(open(&|key| key.replace(".self_attn", "._orig_mod.self_attn")), 2.5);
    assert_scale(open(&|key| key.replace(".weight", ".default.weight")), 2.5);
    let two_names = |key: &str| {
        key.replace(".weight", if key.contains("q_proj") { ".en.weight" } else { ".fr.weight" })
    };
    refused(open(&two_names), InvalidAdapter, &["en, fr"]);
    refused(
        open(&|key| key.replace("layers.1", "_orig_mod.layers.0")),
        InvalidAdapter,
        &["_orig_mod", "duplicates"],
    );
}

#[test]
fn an_untrained_adapter_is_warned_of_even_beside_saved_modules() {
    let warns = |zeroed: &str| {
        let adapter = edited(|tensors| {
            for (_, tensor) in tensors.iter_mut().filter(|(key, _)| key.contains(zeroed)) {
                *tensor = Random(1).array(tensor.shape(), 0.0).f32();
            }
            tensors.insert("score.weight".into(), Random(1).array(&[2, 12], 1.0).f32());
        });
        adapter.unwrap().info().warnings().concat().contains("untrained")
    };
    assert!(warns("lora_B") && !warns("q_proj.lora_B"));
}

#[test]
fn limits_are_errors_that_state_them() {
    refused(configured(json!({"target_modules": "a".repeat(65537)})), Limit, &["65536"]);
    refused(configured(json!({"target_modules": r"(?:.|.|(?=.).)*(?=!)\b!"})), Limit, &["100000"]);
    let of_rank = |rank| Adapter::open(Lora::new([("w", [1, 1])], rank, 1).peft());
    assert!(of_rank(65536).is_ok());
    refused(of_rank(65537), Limit, &["65536"]);
    let of_shape = |shape: Value| {
        let header =
            json!({"w": {"dtype": "F32", "shape": shape, "data_offsets": [0, 0]}}).to_string();
        Adapter::from_bytes(
            &[&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat(),
            None,
            &ReadOptions::new(),
        )
    };
    refused(of_shape(json!(vec![0; 17])), Limit, &["16 axes"]);
    refused(of_shape(json!([0, 1u64 << 31])), Limit, &["2147483647"]);
    refused(of_shape(json!([0, 1 << 30, 1 << 30, 1 << 30])), InvalidAdapter, &["do not fit"]);
    let folder = pair().1.peft();
    refused(Adapter::open_with(&folder, &ReadOptions::new().max_bytes(99)), Limit, &["99"]);
    std::fs::File::create(folder.join("adapter_config.json"))
        .unwrap()
        .set_len(100_000_001)
        .unwrap();
    refused(Adapter::open(&folder), Limit, &["100000000"]);
}

#[test]
fn an_error_folds_like_problems_and_escapes_names() {
    let lora = Lora::on(&Model::llama(16, DType::F32), &["q_proj"], 2, 1);
    let error = fuse(&Model::llama(9, DType::F32).save(), &lora.peft()).unwrap_err();
    assert_eq!(error.problems().len(), 7);
    assert_eq!(error.problems()[0].subject(), Some("model.layers.10.self_attn.q_proj"));
    let shown = error.to_string();
    assert!(
        shown.contains("has 9 layers") && shown.contains("6 more") && !shown.contains('\n'),
        "{shown}"
    );
    let shown = refused(configured(json!({"a\u{1b}[2J\nb": 1})), Unsupported, &[r"a\u{1b}[2J\nb"]);
    assert!(!shown.contains(char::is_control));
}

#[test]
fn a_config_that_lacks_a_rank_or_has_no_names_is_refused() {
    refused(configured(json!({"target_modules": [3]})), InvalidAdapter, &["list of names"]);
    let mut draft = Draft::peft(json!({"peft_type": "LOKR", "r": null}));
    draft.add("w.lokr_w1", &[2, 2]);
    draft.add("w.lokr_w2", &[2, 2]);
    refused(Adapter::open(draft.save()), InvalidAdapter, &["depends on r"]);
    refused(Adapter::open(Folder::new()), InvalidAdapter, &["the folder that training wrote"]);
    refused(Adapter::open(Folder::new().write("adapters.npz", "")), Unsupported, &["npz"]);
}

#[test]
fn an_mlx_config_is_held_to_the_factors_and_the_header() {
    let (_, lora) = pair();
    let open = |config: Value| Adapter::open(Folder::mlx(&lora.mlx_tensors(), &config));
    let other_rank = json!({"lora_parameters": {"rank": lora.rank + 1, "scale": 2}});
    refused(open(other_rank), InvalidAdapter, &["lora_parameters.rank"]);
    // Some trainers add PEFT's field to mlx-lm's dump of options.
    assert_scale(open(merged(lora.mlx_config(), json!({"lora_alpha": 64}))), lora.scale);

    let folder = Folder::mlx(&lora.mlx_tensors(), &json!({"lora_parameters": {"alpha": 4}}));
    folder.write("adapters.safetensors", safetensors(&lora.mlx_tensors(), json!({"alpha": "5"})));
    refused(Adapter::open(folder), InvalidAdapter, &["lora_parameters.alpha"]);
}

#[test]
fn the_factors_of_an_embedding_are_matrices() {
    let mut draft = Draft::peft(json!({}));
    draft.add("wte.lora_embedding_A", &[2, 5, 1]);
    draft.add("wte.lora_embedding_B", &[4, 2, 1]);
    refused(Adapter::open(draft.save()), InvalidAdapter, &["[rank, in]"]);
}
