use lorafuse::{DType, Tensor};
use serde_json::json;

use super::{Desk, FUSE};
use crate::support::*;

#[test]
fn describes_an_adapter() {
    let desk = Desk::new();
    desk.edit("adapter/adapter_config.json", "base_model_name_or_path", "org/name");
    desk.edit("adapter/adapter_config.json", "revision", "v2");
    for path in ["adapter", "adapter/adapter_model.safetensors"] {
        desk.run(&format!("inspect {path}")).says(&[
            ": PEFT LoRA adapter\n",
            "2.5 (from the config)",
            "org/name@v2",
            "q_proj, v_proj (4 each)",
        ]);
    }
    desk.put("mlx", &desk.lora.mlx());
    let object = desk.run("inspect mlx --json").json();
    assert_eq!(
        (&object["type"], &object["adapter"]["dialect"]),
        (&json!("adapter"), &json!("mlx"))
    );
    assert_eq!(
        object["targets"][1],
        json!({"module": "model.layers.0.self_attn.v_proj", "parameter": "weight", "rank": 3, "own_scale": 2.5})
    );
}

#[test]
fn describes_a_model_with_a_shard_missing() {
    let (desk, model) = (Desk::new(), Model::gpt2(3));
    let shard_of = |name: &str| usize::from(name.starts_with("h.2"));
    desk.put("base", &Folder::sharded(&model.tensors, &model.config, shard_of));
    let bytes: usize = model.tensors.values().map(|tensor| tensor.bytes().len()).sum();
    assert_eq!(
        desk.run("inspect base --json").json(),
        json!({"ok": true, "problems": [], "warnings": [], "type": "model", "model": "base",
               "model_type": "gpt2", "shards": ["model-0.safetensors", "model-1.safetensors"],
               "missing_shards": [], "tensor_count": 12, "bytes": bytes, "dtypes": {"F32": 12},
               "quantization": [], "layers": 3, "layout": "conv1d",
               "layout_evidence": "h.0.attn.c_attn.weight", "tied": true, "fusions": []})
    );
    std::fs::remove_file(desk.folder.join("base/model-1.safetensors")).unwrap();
    desk.run("inspect base").says(&["gpt2 model", "missing      model-1.safetensors", "F32 (9)"]);
}

/// Two 4-bit weights and an 8-bit one, all `[2, 64]`.
fn quantized() -> Desk {
    let mut model = Model::llama(1, DType::F32);
    let mut random = Random(4);
    for (module, bits) in [("a", 4), ("b", 4), ("c", 8)] {
        let codes: Vec<_> = (0..16 * bits).map(|_| random.next() as u8).collect();
        let codes = Tensor::from_bytes(DType::U32, &[2, 2 * bits], &codes).unwrap();
        model.tensors.insert(format!("{module}.weight"), codes);
        for part in ["scales", "biases"] {
            model.tensors.insert(format!("{module}.{part}"), random.array(&[2, 2], 0.1).f32());
        }
    }
    model.config["quantization"] =
        json!({"bits": 4, "group_size": 32, "c": {"bits": 8, "group_size": 32}});
    let desk = Desk::of(model);
    desk.put("adapter", &Lora::new([("a", [2, 64])], 1, 2).peft());
    desk
}

#[test]
fn shows_quantization_as_fusing_changes_it() {
    let desk = quantized();
    desk.run("inspect base").says(&["4-bit affine in groups of 32 (2 weights), 8-bit affine"]);
    assert_eq!(desk.run(&format!("{FUSE} --bits 8 --json")).json()["tensors"][0]["bits"], 8);
    assert_eq!(
        desk.run("inspect out --json").json()["quantization"],
        json!([{"mode": "affine", "bits": 4, "group_size": 32, "weights": 1},
               {"mode": "affine", "bits": 8, "group_size": 32, "weights": 2}])
    );
    desk.run(&format!("{FUSE} --de-quantize --overwrite")).says(&[]);
    assert_eq!(desk.run("inspect out --json").json()["quantization"], json!([]));
}

#[test]
fn names_a_foreign_quantization() {
    let desk = Desk::new();
    desk.edit("base/config.json", "quantization_config", json!({"quant_method": "hqq"}));
    let object = desk.run("inspect base --json").ends(0, &["warning: ", "hqq"]).json();
    assert_eq!(object["quantization"], json!(null));
}

#[test]
fn a_damaged_adapter_gets_an_adapters_error() {
    let desk = Desk::new();
    desk.folder.write("adapter/adapter_model.safetensors", "cut short");
    assert_eq!(desk.run("inspect adapter --json").kinds(), ["invalid_adapter"]);
}

#[test]
fn charts_the_norm_of_each_layers_update() {
    let desk = Desk::new();
    let norms = desk.run("inspect adapter --json").json()["update_norms"].take();
    assert_eq!(norms.as_array().unwrap().len(), 4);
    for layer in 0..4 {
        let update = |name| desk.lora.update(&format!("model.layers.{layer}.self_attn.{name}"));
        let values = [update("q_proj").values, update("v_proj").values].concat();
        let want = values.iter().map(|value| value * value).sum::<f64>().sqrt();
        assert_eq!(norms[layer]["layer"], layer);
        assert!((norms[layer]["norm"].as_f64().unwrap() / want - 1.0).abs() < 1e-6);
    }

    let single = |value| Nd::from_fn(1, 1, |_, _| value);
    let sizes = [("h.2.q", 1.0), ("h.9.q", 6.0), ("h.10.q", 3.0), ("lm_head", 0.5)];
    let factors = sizes.map(|(module, size)| (module.into(), (single(size), single(1.0))));
    desk.put("adapter", &Lora { factors: factors.into(), rank: 1, scale: 1.0 }.peft());
    let chart = "
  update norm  0.5 in lm_head
  update norm  in each of h, at most 6 in layer 9
                 █
                 █ ▄
               ▄ █ █
               2  10
";
    desk.run("inspect adapter").says(&[chart]);
}
