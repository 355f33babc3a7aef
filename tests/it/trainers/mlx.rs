//! mlx-lm's files as Unsloth on a Mac and mlx-vlm write them.

use lorafuse::Adapter;
use lorafuse::ErrorKind::*;
use serde_json::{Value, json};

use super::{Q, assert_scale, pair};
use crate::support::*;

fn unsloth_config(extra: Value) -> Value {
    let config = json!({
        "fine_tune_type": "lora", "peft_type": "LORA", "num_layers": 2, "rank": 4, "scale": 2.5,
        "base_model_name_or_path": "org/base", "lora_parameters": {"rank": 4, "scale": 2.5},
    });
    merged(config, extra)
}

#[test]
fn the_two_scales_in_an_unsloth_config_must_agree() {
    let open = |config: Value| Adapter::open(Folder::mlx(&pair().1.mlx_tensors(), &config));
    assert_scale(open(unsloth_config(json!({}))), 2.5);
    assert_eq!(open(unsloth_config(json!({}))).unwrap().info().base_model(), Some("org/base"));
    refused(open(unsloth_config(json!({"scale": 7}))), InvalidAdapter, &["is 7", "is 2.5"]);
    assert_scale(open(unsloth_config(json!({"scale": 7, "lora_parameters": {"rank": 4}}))), 7.0);
    let mut flat = unsloth_config(json!({"scale": 7}));
    flat.as_object_mut().unwrap().remove("lora_parameters");
    assert_scale(open(flat), 7.0);
    // mlx-lm saves any stray option of a run, and trains without it.
    assert_scale(open(merged(pair().1.mlx_config(), json!({"scale": 7, "rank": 0}))), 2.5);
}

#[test]
fn unsloth_may_give_a_module_its_own_rank_and_scale() {
    let (model, usual) = pair();
    let own = Lora { scale: 0.75, ..Lora::new([(Q, [HIDDEN, HIDDEN])], 3, 9) };
    let (mut tensors, mut expected) = (usual.mlx_tensors(), usual.expected(&model, 1.0));
    tensors.extend(own.mlx_tensors());
    expected.extend(own.expected(&model, 1.0));
    let tables = json!({"unsloth_mlx_lora_module_ranks": {Q: 3}, "unsloth_mlx_lora_module_scales": {Q: 0.75}});
    let folder = Folder::mlx(&tensors, &unsloth_config(tables));
    model.assert_fused(&fuse(&model.save(), &folder).unwrap(), &expected);
}

#[test]
fn older_mlx_vlm_factors_are_refused_until_the_config_states_a_scale() {
    let rename =
        |(key, tensor): (String, _)| (key.replace("lora_a", "A").replace("lora_b", "B"), tensor);
    let tensors: Tensors = pair().1.mlx_tensors().into_iter().map(rename).collect();
    let config = json!({"rank": 4, "alpha": 6, "dropout": 0.1});
    let folder = Folder::mlx(&tensors, &config);
    let mentions = ["mlx-vlm", "ambiguous", "is 6 if", "and 1.5 if", r#""scale""#];
    refused(Adapter::open(&folder), InvalidAdapter, &mentions);
    for scale in [6.0, 1.5] {
        let stated = merged(config.clone(), json!({"scale": scale}));
        assert_scale(Adapter::open(Folder::mlx(&tensors, &stated)), scale);
    }
    std::fs::remove_file(folder.join("adapter_config.json")).unwrap();
    refused(Adapter::open(&folder), InvalidAdapter, &["mlx-vlm", "alpha / 4"]);
    assert_scale(Adapter::open(folder.write("adapter_config.json", r#"{"scale": 3}"#)), 3.0);
}
