//! Warnings about adapters that are sound, but probably not what training produced.

use lorafuse::{Adapter, Checkpoint, DType, Fusion, Stage};
use serde_json::{Value, json};

use super::{Q, assert_scale, pair};
use crate::support::*;

fn warnings_of(model: &Model, adapter: &Folder, fusion: Fusion) -> String {
    let (base, adapter) =
        (Checkpoint::open(model.save()).unwrap(), Adapter::open(adapter).unwrap());
    fusion.adapter(&adapter, 1.0).plan(base.catalog()).unwrap().report().warnings().concat()
}

/// The factors of `q_proj` and `v_proj` in the modules whose names have one of these parts.
fn only(model: &Model, parts: &[&str]) -> Lora {
    let mut lora = Lora::on(model, &["q_proj", "v_proj"], 2, 1);
    lora.factors.retain(|module, _| parts.iter().any(|part| module.contains(part)));
    lora
}

fn peft_warnings(model: &Model, lora: &Lora, extra: Value) -> String {
    warnings_of(
        model,
        &Folder::peft(&lora.peft_tensors(), &merged(lora.peft_config(), extra)),
        Fusion::new(),
    )
}

#[test]
fn a_scale_of_zero_is_warned_of() {
    let (model, lora) = pair();
    assert!(peft_warnings(&model, &lora, json!({"lora_alpha": 0})).contains("scale is 0 for 4 "));
    let one = peft_warnings(&model, &lora, json!({"alpha_pattern": {Q: 0}}));
    assert!(one.contains("scale is 0 for 1 ") && one.contains(Q), "{one}");
    let zero = Lora { scale: 0.0, ..lora.clone() };
    assert!(warnings_of(&model, &zero.mlx(), Fusion::new()).contains("scale is 0"));
    assert_eq!(peft_warnings(&model, &lora, json!({})), "");
}

#[test]
fn a_peft_config_without_alpha_means_eight() {
    let lora = pair().1;
    let open = |config: Value| Adapter::open(Folder::peft(&lora.peft_tensors(), &config));
    let mut config = json!({"peft_type": "LORA", "r": 4});
    let warning = open(config.clone()).unwrap().info().warnings().concat();
    assert!(warning.contains("it is 8") && warning.contains("as lora_alpha"), "{warning}");
    assert_scale(open(config.clone()), 2.0);
    assert_scale(open(merged(config.clone(), json!({"use_rslora": true}))), 4.0);
    config["lora_alpha"] = 10.into();
    assert_scale(open(config), 2.5);
}

#[test]
fn selected_modules_without_factors_are_warned_of() {
    let model = Model::llama(3, DType::F32);
    let first_stage = only(&model, &[".0.", ".1."]);
    let missing =
        "2 modules, from model.layers.2.self_attn.q_proj to model.layers.2.self_attn.v_proj";
    for extra in [
        json!({}),
        json!({"target_modules": "all-linear"}),
        json!({"target_modules": ".*[qv]_proj"}),
        json!({"layers_to_transform": [0, 1, 2]}),
        json!({"target_modules": [], "target_parameters": ["q_proj.weight", "v_proj.weight"]}),
    ] {
        let warning = peft_warnings(&model, &first_stage, extra);
        assert!(warning.contains(missing), "{warning}");
    }
    assert!(warnings_of(&model, &first_stage.mlx(), Fusion::new()).contains(missing));
    let both = json!({"target_modules": ["q_proj", "v_proj"]});
    assert!(peft_warnings(&model, &only(&model, &["q_proj"]), both).contains("3 modules"));

    // The warning has the base's names, which may lack the adapter's prefix.
    let mut bare = model.clone();
    bare.tensors = model
        .tensors
        .into_iter()
        .map(|(key, tensor)| (key.replace("model.", ""), tensor))
        .collect();
    assert!(peft_warnings(&bare, &first_stage, json!({})).contains("from layers.2."));
}

#[test]
fn layers_that_the_config_leaves_out_are_not_warned_of() {
    let model = Model::llama(3, DType::F32);
    let last = only(&model, &[".1.", ".2."]);
    for extra in [
        json!({"layers_to_transform": [1, 2]}),
        json!({"layers_to_transform": [1, 2], "target_modules": "all-linear"}),
        json!({"exclude_modules": r".*\.0\..*"}),
        json!({"target_modules": ".*[12].*[qv]_proj"}),
        json!({"target_modules": last.factors.keys().collect::<Vec<_>>()}),
        json!({"target_modules": null}),
    ] {
        assert_eq!(peft_warnings(&model, &last, extra), "");
    }
    let keyed = |keys: Value| json!({"lora_parameters": {"scale": 2, "keys": keys}});
    for extra in [
        json!({"num_layers": 2}),
        merged(keyed(json!(["self_attn.q_proj", "self_attn.v_proj"])), json!({"num_layers": 2})),
        keyed(json!(last.factors.keys().collect::<Vec<_>>())),
    ] {
        let folder = Folder::mlx(&last.mlx_tensors(), &merged(last.mlx_config(), extra));
        assert_eq!(warnings_of(&model, &folder, Fusion::new()), "");
    }
}

#[test]
fn modules_that_training_did_not_have_are_not_warned_of() {
    let plain = Model::llama(3, DType::F32);
    let (all, first_two) = (only(&plain, &[""]), only(&plain, &[".0.", ".1."]));
    assert_eq!(warnings_of(&plain, &all.peft(), Fusion::new().stage(Stage::layers(0..1))), "");

    let mut with_tower = plain.clone();
    let query = plain.tensors[&format!("{Q}.weight")].clone();
    with_tower.tensors.insert("vision_tower.layers.0.self_attn.q_proj.weight".into(), query);
    assert_eq!(peft_warnings(&with_tower, &all, json!({})), "");

    let mut hybrid = plain.clone();
    hybrid.tensors.retain(|key, _| !key.contains("2.self_attn"));
    assert_eq!(peft_warnings(&hybrid, &first_two, json!({})), "");

    let mut with_extra_layer = plain.clone();
    with_extra_layer.config["num_hidden_layers"] = 2.into();
    assert_eq!(peft_warnings(&with_extra_layer, &first_two, json!({})), "");

    let mut sharing_keys = plain.clone();
    sharing_keys.config["num_kv_shared_layers"] = 1.into();
    assert_eq!(
        peft_warnings(&sharing_keys, &only(&plain, &["q_proj", ".0.", ".1."]), json!({})),
        ""
    );
}
