//! Follows the remedies that messages about an adapter offer, and checks the values they lead to.

use std::fs;

use lorafuse::ErrorKind::*;
use lorafuse::{Adapter, Fusion, ReadOptions};
use serde_json::{Value, json};

use super::{Q, assert_scale, pair};
use crate::support::*;

const CONFIG: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";

fn configured(extra: Value) -> Folder {
    let lora = pair().1;
    Folder::peft(&lora.peft_tensors(), &merged(lora.peft_config(), extra))
}

fn ignoring(folder: &Folder, field: &str) -> lorafuse::Result<Adapter> {
    Adapter::open_with(folder, &ReadOptions::new().ignore_config_field(field))
}

#[test]
fn ignoring_is_never_suggested_for_a_scale_a_rank_or_a_layout() {
    for (field, value) in [
        ("scale", json!(2)),
        ("alpha", json!("high")),
        ("lora_rank", json!(4)),
        ("loraScaling", json!(true)),
        ("transposed", json!(true)),
        ("gamma", json!(0.5)),
        ("gamma", json!("0.5")),
        ("gamma", json!([1, 2])),
        ("style", json!("rank_major")),
        ("lora_parameters", json!({"scale": 20})),
    ] {
        let folder = configured(json!({field: value}));
        let message =
            refused(Adapter::open(&folder), Unsupported, &[field, "tool that trained it"]);
        assert!(!message.contains("ignore"), "{message}");
        assert_scale(ignoring(&folder, field), 2.5);
    }
}

#[test]
fn ignoring_a_field_works_where_it_is_suggested() {
    for (field, extra) in [
        ("seed", json!({"seed": 42})),
        ("trainer_version", json!({"trainer_version": "1.5"})),
        ("init_lora_weights", json!({"init_lora_weights": "novel"})),
        ("init_lora_weights", json!({"init_lora_weights": "pissa_niter_4"})),
        ("layer_replication", json!({"layer_replication": [[0, 1], [0, 1]]})),
        ("init_lora_weights", json!({"init_lora_weights": "corda", "corda_config": {"a": 1}})),
    ] {
        let folder = configured(extra);
        refused(Adapter::open(&folder), Unsupported, &[&format!("ignore_config_field({field:?})")]);
        assert_scale(ignoring(&folder, field), 2.5);
    }
    let loftq =
        configured(json!({"init_lora_weights": "loftq", "loftq_config": {"loftq_bits": 4}}));
    assert!(
        !refused(Adapter::open(&loftq), Unsupported, &["merge it with PEFT"]).contains("ignore")
    );
}

#[test]
fn an_old_mlx_lm_scale_is_settled_in_the_config() {
    let open = |parameters: Value| {
        let config = json!({"lora_layers": 2, "use_dora": false, "lora_parameters": parameters});
        Adapter::open(Folder::mlx(&pair().1.mlx_tensors(), &config))
    };
    let mentions =
        ["is 6 if", "and 3 otherwise", "Set lora_parameters.scale", "remove lora_parameters.alpha"];
    let message =
        refused(open(json!({"rank": 4, "alpha": 8, "scale": 3})), InvalidAdapter, &mentions);
    assert!(!message.contains("ignore"), "{message}");
    for scale in [6.0, 3.0] {
        assert_scale(open(json!({"rank": 4, "scale": scale})), scale);
    }
}

#[test]
fn a_missing_alpha_is_given_as_the_scale_only_for_plain_lora() {
    let (model, lora) = pair();
    let folder = Folder::new();
    folder.write("adapters.npz", "");
    refused(Adapter::open(&folder), Unsupported, &["mx.save_safetensors", "give the scale"]);
    folder.write("converted.safetensors", safetensors(&lora.mlx_tensors(), Value::Null));
    let adapter = Adapter::open(&folder).unwrap();
    assert!(adapter.info().warnings().concat().contains("alpha / rank as its scale"));
    let got = fuse_with(&model.save(), Fusion::new().adapter(&adapter, lora.scale)).unwrap();
    model.assert_fused(&got, &lora.expected(&model, 1.0));

    let mut tensors = lora.mlx_tensors();
    tensors.insert(format!("{Q}.m"), Random(1).array(&[HIDDEN], 1.0).f32());
    let dora = Adapter::from_bytes(&safetensors(&tensors, Value::Null), None, &ReadOptions::new());
    assert!(dora.unwrap().info().warnings().concat().contains("put the config"));
}

#[test]
fn either_of_two_alphas_can_be_corrected() {
    let lora = pair().1;
    let open = |header: &str, stated: u8| {
        let config = merged(lora.peft_config(), json!({"lora_alpha": stated})).to_string();
        let weights = safetensors(&lora.peft_tensors(), json!({"alpha": header}));
        Adapter::from_bytes(&weights, Some(&config), &ReadOptions::new())
    };
    refused(open("6", 10), InvalidAdapter, &["correct the one"]);
    assert_scale(open("6", 6), 1.5);
    assert_scale(open("10", 10), 2.5);
}

#[test]
fn the_file_or_folder_that_a_message_lists_can_be_given() {
    let lora = pair().1;
    let (weights, config) =
        (safetensors(&lora.peft_tensors(), Value::Null), lora.peft_config().to_string());
    let run = Folder::new();
    fs::create_dir(run.join("checkpoint-9")).unwrap();
    run.write(&format!("checkpoint-9/{WEIGHTS}"), &weights)
        .write(&format!("checkpoint-9/{CONFIG}"), &config);
    refused(Adapter::open(&run), InvalidAdapter, &["one of its folders: checkpoint-9"]);
    assert_scale(Adapter::open(run.join("checkpoint-9")), 2.5);

    for [wanted, other] in
        [["checkpoint-9.safetensors", "last.safetensors"], [WEIGHTS, "adapters.safetensors"]]
    {
        let folder = Folder::new();
        folder.write(CONFIG, &config).write(wanted, &weights).write(other, "");
        refused(Adapter::open(&folder), InvalidAdapter, &["the file that you mean", wanted, other]);
        assert_scale(Adapter::open(folder.join(wanted)), 2.5);
    }
}

#[test]
fn either_of_two_duplicates_can_be_removed() {
    let lora = pair().1;
    let keys = [format!("{Q}.lora_A.weight"), format!("{Q}.lora_A.default.weight")];
    let mut tensors = lora.peft_tensors();
    tensors.insert(keys[1].clone(), tensors[&keys[0]].clone());
    let open = |tensors: &Tensors| Adapter::open(Folder::peft(tensors, &lora.peft_config()));
    refused(open(&tensors), InvalidAdapter, &["remove one of them"]);
    for key in keys {
        let mut fewer = tensors.clone();
        fewer.remove(&key);
        assert_scale(open(&fewer), 2.5);
    }
}

#[test]
fn weights_with_a_downloaders_marker_are_refused_until_it_is_gone() {
    let (folder, marker) = (configured(json!({})), format!("{WEIGHTS}.aria2"));
    folder.write(&marker, "");
    for path in [folder.path().into(), folder.join(WEIGHTS)] {
        refused(Adapter::open(path), InvalidAdapter, &[&marker, "remove that marker"]);
    }
    fs::remove_file(folder.join(&marker)).unwrap();
    assert_scale(Adapter::open(&folder), 2.5);
}
