use lorafuse::DType;

use super::{Desk, FUSE};
use crate::support::*;

const VERIFY: &str = "verify --model base --adapter adapter --fused out";

#[test]
fn passes_a_right_fusion_whole_or_as_a_stage() {
    let desk = Desk::new();
    desk.run(&format!("{FUSE} --dtype bf16")).says(&[]);
    desk.run(VERIFY).says(&["out is the model with the adapter fused in: 23 weights compared"]);
    let object = desk.run(&format!("{VERIFY} --threads 1 --json")).json();
    assert_eq!(object["compared"], desk.model.tensors.len());
    assert!((object["median_retained"].as_f64().unwrap() - 1.0).abs() < 0.01);

    desk.run(&format!("{FUSE} --stage 1/2 --overwrite")).says(&[]);
    desk.run(&format!("{VERIFY} --layers 2..4")).says(&["12 weights compared"]);
    desk.run(VERIFY).ends(1, &["model.embed_tokens.weight"]);
}

#[test]
fn names_the_worst_tensors_and_lists_all_in_json() {
    let desk = Desk::of(Model::llama(8, DType::F32));
    desk.run("fuse --model base --adapter adapter:0.5 --output out").says(&[]);
    let run = desk.run(VERIFY).ends(1, &["16 problems", "_proj.weight", "and 6 more"]);
    assert!(run.stdout.contains("out is NOT the model"));
    assert_eq!(run.stderr.lines().count(), 13);
    assert!(run.stderr.contains("adapter at the scale 0.5"));

    let run = desk.run(&format!("{VERIFY} --json"));
    assert_eq!(run.kinds(), ["wrong_scale"; 16]);
    assert!((run.json()["problems"][0]["retained"].as_f64().unwrap() - 0.5).abs() < 1e-4);
    assert_eq!(run.json()["fused"], "out");
    desk.run("verify --model base --adapter adapter:0.5 --fused out").says(&[]);
}

#[test]
fn catches_the_base_itself_and_a_changed_bystander() {
    let desk = Desk::new();
    let run = desk.run("verify --model base --adapter adapter --fused base --json");
    assert_eq!(run.kinds(), ["missing_update"; 8]);

    let mut forged = desk.model.clone();
    let right = desk.lora.expected(&desk.model, 1.0);
    forged.tensors.extend(right.into_iter().map(|(name, weight)| (name, weight.f32())));
    forged.tensors.insert("model.norm.weight".into(), Random(9).array(&[HIDDEN], 1.0).f32());
    desk.put("out", &forged.save());
    let run = desk.run(&format!("{VERIFY} --json"));
    assert_eq!(run.kinds(), ["changed_bystander"]);
    assert_eq!(run.json()["problems"][0]["subject"], "model.norm.weight");
}

#[test]
fn a_fused_folder_that_cannot_be_read_is_a_refusal() {
    let desk = Desk::new();
    assert_eq!(desk.run(&format!("{VERIFY} --json")).kinds(), ["not_found"]);
    desk.folder.write("out/model.safetensors", "cut short");
    assert_eq!(desk.run(&format!("{VERIFY} --json")).kinds(), ["invalid_checkpoint"]);
}

#[test]
fn a_result_in_the_bases_format_and_a_dense_one_both_need_no_flag() {
    let mut desk = Desk::new();
    let (module, mut model) = ("model.layers.0.self_attn.q_proj", Model::llama(1, DType::F32));
    let codes: Vec<_> = (0..32).map(|at| (at * 37 + 11) as u8).collect();
    let codes = lorafuse::Tensor::from_bytes(DType::U32, &[2, 4], &codes).unwrap();
    let scales = lorafuse::Tensor::from_bytes(DType::U8, &[2, 1], &[125, 128]).unwrap();
    model.tensors.insert(format!("{module}.weight"), codes);
    model.tensors.insert(format!("{module}.scales"), scales);
    model.config["quantization"] =
        serde_json::json!({"group_size": 32, "bits": 4, "mode": "mxfp4"});
    desk.lora = Lora::new([(module, [2, 32])], 2, 1);
    desk.put("base", &model.save());
    desk.put("adapter", &desk.lora.peft());
    for options in ["", " --dequantize --overwrite"] {
        desk.run(&format!("{FUSE}{options}")).says(&[]);
        desk.run(VERIFY).says(&["out is the model"]);
    }
}
