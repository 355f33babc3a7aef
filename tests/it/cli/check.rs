use lorafuse::DType;
use serde_json::json;

use super::{Desk, FUSE};
use crate::support::*;

const CHECK: &str = "check --model base --adapter adapter";

#[test]
fn says_what_fusing_would_do_and_writes_nothing() {
    let desk = Desk::of(Model::gpt2(2));
    let modules = ["h.0.attn.c_proj", "h.1.attn.c_proj"];
    desk.put("adapter", &Lora::new(modules.map(|module| (module, [HIDDEN; 2])), 2, 5).peft());
    let before = snapshot(&desk.folder);
    desk.run(CHECK).says(&[
        "would change 2 tensors",
        "scale 2.5 (from the config)",
        "Conv1D, as the shape of h.0.attn.c_attn.weight shows",
        "c_proj (2)",
    ]);
    let planned = desk.run(&format!("{CHECK} --dtype f16 --json")).json();
    assert_eq!(snapshot(&desk.folder), before);

    assert_eq!(planned["layout"], "conv1d");
    assert_eq!(planned["tensors"][0]["retained"], json!(null));
    desk.run(&format!("{FUSE} --dtype f16")).says(&[]);
    let written = read_model(desk.folder.join("out"));
    assert_eq!(planned["bytes"], written.iter().map(|(_, t)| t.bytes().len()).sum::<usize>());
}

#[test]
fn reads_no_value_of_the_base() {
    let mut model = Model::llama(1, DType::F32);
    let poisoned = Nd::from_fn(HIDDEN, HIDDEN, |_, _| f64::NAN).f32();
    model.tensors.insert("model.layers.0.self_attn.q_proj.weight".into(), poisoned);
    let desk = Desk::of(model);
    desk.run(CHECK).says(&["No problems"]);
    assert_eq!(desk.run(&format!("{FUSE} --json")).kinds(), ["not_finite"]);
}

#[test]
fn lists_the_problems_of_every_input_together() {
    let desk = Desk::new();
    let mut poisoned = desk.lora.clone();
    poisoned.factors.values_mut().next().unwrap().1.values[5] = f64::INFINITY;
    desk.put("poisoned", &poisoned.peft());
    desk.put("alien", &Lora::new([("model.layers.0.mlp.gate_proj", [21, HIDDEN])], 2, 1).peft());
    desk.edit("adapter/adapter_config.json", "novelty", true);
    let adapters = "--adapter adapter --adapter absent --adapter poisoned --adapter alien --json";

    let mentions = ["novelty", "absent", "q_proj.lora_A", "gate_proj"];
    let run = desk.run(&format!("check --model base {adapters}")).ends(1, &mentions);
    assert_eq!(run.kinds(), ["unsupported", "not_found", "not_finite", "mismatch"]);

    desk.folder.write("base/model.safetensors", "cut short");
    let run = desk.run(&format!("check --model base {adapters}"));
    assert_eq!(run.kinds(), ["unsupported", "not_found", "invalid_checkpoint", "not_finite"]);
}

#[test]
fn hundreds_of_like_problems_fold_in_text_and_not_in_json() {
    let desk = Desk::of(Model::llama(200, DType::F32));
    // Half of the adapter fits. If less did, it would be taken for another model's.
    let modules = (0..200).flat_map(|at| {
        [("q_proj", HIDDEN), ("v_proj", 8)]
            .map(|(name, rows)| (format!("model.layers.{at}.self_attn.{name}"), [rows, HIDDEN]))
    });
    desk.put("adapter", &Lora::new(modules, 2, 1).peft());
    let run = desk.run(&format!("{CHECK} --json")).ends(1, &["199 more like it"]);
    assert_eq!(run.stderr.lines().count(), 1);
    assert_eq!(run.kinds(), ["mismatch"; 200]);
}

#[test]
fn an_adapter_that_does_not_fit_has_its_declared_base_named() {
    let desk = Desk::new();
    desk.edit("adapter/adapter_config.json", "base_model_name_or_path", "org/name");
    assert_eq!(desk.run(CHECK).says(&[]).stderr, "");
    desk.put("base", &Model::gpt2(1).save());
    desk.run(CHECK).ends(1, &["adapter declares org/name as its base"]);
}

#[test]
fn a_conflict_of_tokenizers_is_found_and_the_flag_that_it_names_settles_it() {
    let desk = Desk::new();
    desk.put("other", &desk.lora.peft());
    desk.folder.write("adapter/vocab.txt", "a\nb").write("other/vocab.txt", "b\na");
    let inputs = "--model base --adapter adapter --adapter other";
    desk.run(&format!("check {inputs}")).ends(1, &["vocab.txt", "--tokenizer"]);
    let chosen = format!("{inputs} --tokenizer other");
    desk.run(&format!("check {chosen}")).says(&["from adapter", "vocab.txt"]);
    assert_eq!(desk.run(&format!("check {chosen} --json")).json()["from_adapter"][0], "vocab.txt");
    for (command, output) in [("fuse", "out"), ("convert --to peft", "blend")] {
        desk.run(&format!("{command} {inputs} --output {output}")).ends(1, &["--tokenizer"]);
        desk.run(&format!("{command} {chosen} --output {output}")).says(&[]);
        assert_eq!(snapshot(desk.folder.join(output))["vocab.txt"], b"b\na");
    }
    desk.run(&format!("verify {chosen} --fused out")).says(&["is the model"]);
}
