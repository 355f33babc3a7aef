use std::collections::BTreeMap;

use lorafuse::DType;
use serde_json::json;

use super::{Desk, FUSE};
use crate::support::*;

#[test]
fn fuses_and_sums_up() {
    let desk = Desk::new();
    desk.folder.write("base/pytorch_model.bin", "other weights");
    desk.folder.write("adapter/chat_template.jinja", "{{ messages }}");
    let run = desk.run(FUSE).says(&[
        "Fused 8 tensors into out (",
        "adapter: PEFT LoRA, rank 3, scale 2.5 (from the config)\n",
        "median 1.000, least 1.000 in model.layers.",
        "from adapter chat_template.jinja\n",
        "left out     pytorch_model.bin\n",
    ]);
    assert_eq!(run.stderr, "");
    desk.assert_fused("out", 1.0);
}

#[test]
fn json_gives_each_tensors_retained_share_and_rounding_error() {
    let desk = Desk::of(Model::llama(2, DType::BF16));
    let object = desk.run("fuse --model base --adapter adapter:0.01 --output out --json").json();
    let got = read_model(desk.folder.join("out"));
    let tensors = object["tensors"].as_array().unwrap();
    assert_eq!(tensors.len(), 4);
    let mut shares = Vec::new();
    for tensor in tensors {
        let name = tensor["name"].as_str().unwrap();
        let update = desk.lora.update(name.trim_end_matches(".weight"));
        let change = Nd::of(got.get(name).unwrap()).plus(-1.0, &desk.model.get(name));
        let dot = |a: &Nd, b: &Nd| a.values.iter().zip(&b.values).map(|(a, b)| a * b).sum::<f64>();
        let (error, size) = (change.plus(-0.01, &update), 1e-4 * dot(&update, &update));
        let retained = tensor["retained"].as_f64().unwrap();
        assert!((retained - 0.01 * dot(&change, &update) / size).abs() < 1e-3);
        let relative = (dot(&error, &error) / size).sqrt();
        assert!((tensor["rounding_error"].as_f64().unwrap() - relative).abs() < 1e-3);
        assert_eq!((&tensor["action"], &tensor["dtype"]), (&json!("updated"), &json!("BF16")));
        shares.push(retained);
    }
    shares.sort_by(f64::total_cmp);
    assert_eq!(object["least_retained"], shares[0]);
    assert_eq!(object["median_retained"], shares[1].midpoint(shares[2]));
    assert_eq!(
        object["adapters"],
        json!([{"source": "adapter", "dialect": "peft", "methods": ["lora"], "ranks": [3],
                "own_scales": [2.5], "scale_source": "config", "scale": 0.01,
                "base_model": null, "base_revision": null}])
    );
}

#[test]
fn several_adapters_add_at_their_scales() {
    let desk = Desk::new();
    desk.put("mlx", &desk.lora.mlx());
    desk.run("fuse --model base --adapter adapter:0.5 --adapter mlx:-2 --output out").says(&[
        "times 0.5",
        "mlx: mlx-lm LoRA",
        "times -2",
    ]);
    desk.assert_fused("out", -1.5);
}

#[test]
fn a_missing_alpha_is_a_warning_on_stderr_and_in_json() {
    let desk = Desk::new();
    std::fs::remove_file(desk.folder.join("adapter/adapter_config.json")).unwrap();
    desk.run(FUSE).says(&["scale 1 (no alpha is given)"]).ends(0, &["warning: ", "alpha"]);
    desk.assert_fused("out", 1.0 / desk.lora.scale);
    let object = desk.run(&format!("{FUSE} --overwrite --json")).ends(0, &["warning: "]).json();
    assert_eq!(object["adapters"][0]["scale_source"], "default");
    assert!(object["warnings"][0].as_str().unwrap().contains("alpha"));
}

#[test]
fn untying_and_config_changes_are_reported() {
    let desk = Desk::of(Model::llama(1, DType::F32).tied());
    desk.put("adapter", &Lora::new([("lm_head", [VOCABULARY, HIDDEN])], 2, 3).peft());
    desk.run(FUSE).says(&["untied", "tie_word_embeddings = false"]);
    let object = desk.run(&format!("{FUSE} --overwrite --json")).json();
    assert_eq!(object["untied"], true);
    assert_eq!(object["config_changes"], json!(["tie_word_embeddings = false"]));
    assert_eq!(object["tensors"][0]["action"], "added");
}

#[test]
fn a_lost_update_warns_and_fails_under_min_retained() {
    let desk = Desk::of(Model::llama(1, DType::BF16));
    let faint = "fuse --model base --adapter adapter:1e-4 --output out";
    let run = desk.run(&format!("{faint} --min-retained 0.9 --json")).ends(1, &["--dtype f32"]);
    assert_eq!(run.kinds(), ["update_lost"; 2]);
    assert_eq!(run.json()["problems"][0]["subject"], "model.layers.0.self_attn.q_proj.weight");
    assert_eq!(desk.names(), ["adapter", "base"]);

    desk.run(faint).ends(0, &["warning: rounding kept less than 0.9"]);
    desk.run(&format!("{faint} --min-retained 0.9 --dtype f32 --overwrite")).says(&[]);
    let got = read_model(desk.folder.join("out"));
    assert!(got.iter().all(|(_, tensor)| tensor.dtype() == DType::F32));
}

#[test]
fn stages_and_layer_ranges_make_up_the_whole() {
    let desk = Desk::new();
    let mut all = BTreeMap::new();
    for (part, layers) in
        [("--stage 0/3", "0..2"), ("--layers 2..3", "2..3"), ("--stage 2/3", "3..4")]
    {
        desk.run(&format!("{FUSE} --overwrite {part}"))
            .says(&[&format!("layers {layers} of 4; only a part of the model")]);
        for (name, tensor) in read_model(desk.folder.join("out")).iter() {
            assert!(all.insert(name.to_owned(), tensor.clone()).is_none(), "{name} twice");
        }
    }
    desk.model.assert_fused(&all.into_iter().collect(), &desk.lora.expected(&desk.model, 1.0));
    let object = desk.run(&format!("{FUSE} --overwrite --stage 1/2 --json")).json();
    assert_eq!(object["stage"], json!({"first": 2, "end": 4, "model_layers": 4}));
    desk.run(&format!("{FUSE} --overwrite --stage 0/5")).ends(1, &["4 layers", "5 stages"]);
    desk.run(&format!("{FUSE} --overwrite --layers 3..5")).ends(1, &["3..5", "0..4"]);
}

#[test]
fn an_existing_output_needs_overwrite() {
    let desk = Desk::new();
    desk.run("fuse --model base --adapter adapter:2 --output out").says(&[]);
    desk.run(FUSE).ends(1, &["--overwrite"]);
    desk.assert_fused("out", 2.0);
    desk.run(&format!("{FUSE} --overwrite --threads 3")).says(&[]);
    desk.assert_fused("out", 1.0);
}

#[test]
fn mlx_lms_lines_run_unchanged() {
    let desk = Desk::new();
    desk.run("fuse --model base").ends(2, &["--adapter"]);
    desk.put("adapters", &desk.lora.mlx());
    desk.run("fuse --model base").says(&["into fused_model"]);
    desk.assert_fused("fused_model", 1.0);
    desk.run("fuse --model base --adapter-path adapter --save-path out --trust-remote-code")
        .says(&["adapter: PEFT"]);
    desk.assert_fused("out", 1.0);
    desk.run("fuse --model base --adapter adapter").ends(2, &["--output"]);
}

#[test]
fn mlx_lms_other_flags_are_answered_by_name() {
    let desk = Desk::new();
    for flag in ["--hf-path a/b", "--export-gguf", "--gguf-path m.gguf"] {
        let name = flag.split(' ').next().unwrap();
        desk.run(&format!("{FUSE} {flag}")).ends(2, &[&format!("mlx-lm's {name};")]);
    }
    assert_eq!(desk.names(), ["adapter", "base"]);
}

#[test]
fn without_a_model_the_declared_base_is_used_and_named() {
    let (desk, line) = (Desk::new(), "fuse --adapter adapter --output out");
    let declare = |folder: &str, base: &str| {
        desk.edit(&format!("{folder}/adapter_config.json"), "base_model_name_or_path", base);
    };
    desk.run(line).ends(1, &["declares", "--model"]);
    declare("adapter", "/trainer/base");
    desk.run(line).ends(1, &["/trainer/base", "--model"]);
    declare("adapter", "base");
    desk.put("other", &desk.lora.peft());
    declare("other", "org/name");
    desk.run(&format!("{line} --adapter other")).ends(1, &["different bases: base, org/name"]);
    desk.run(line).ends(0, &["declared base, base"]);
    desk.assert_fused("out", 1.0);
}

#[test]
fn conv1d_and_ignored_fields_reach_the_library() {
    let desk = Desk::of(Model::gpt2(1));
    let lora = Lora::new([("h.0.attn.c_proj", [HIDDEN, HIDDEN])], 2, 5);
    desk.put("adapter", &lora.mlx());
    assert_eq!(desk.run(&format!("{FUSE} --json")).kinds(), ["layout"]);
    desk.put("adapter", &lora.peft());
    desk.run(&format!("{FUSE} --conv1d refuse")).ends(1, &["h.0.attn.c_attn.weight"]);
    desk.edit("adapter/adapter_config.json", "novelty", true);
    desk.run(FUSE).ends(1, &["--ignore-config-field"]);
    desk.run(&format!("{FUSE} --ignore-config-field novelty")).says(&[]);
    let name = "h.0.attn.c_proj.weight";
    let want = desk.model.get(name).plus(1.0, &lora.update("h.0.attn.c_proj").t());
    desk.model.assert_fused(&read_model(desk.folder.join("out")), &[(name.into(), want)].into());
}

#[test]
fn a_part_of_a_model_is_not_uploaded() {
    let desk = Desk::of(gguf::llama());
    for (flag, value) in [("--stage", "0/2"), ("--layers", "0..1")] {
        let line = format!("fuse --model base --adapter adapter --output out {flag} {value}");
        desk.run(&format!("{line} --upload-repo a/b")).ends(2, &[flag, "--upload-repo"]);
    }
}
