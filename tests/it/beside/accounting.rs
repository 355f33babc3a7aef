//! Each file beside an adapter is used, known to be training state, or named.

use std::fs;

use lorafuse::ErrorKind::*;
use lorafuse::{Dialect, SaveOptions};

use super::*;

const NORM: &str = "model.norm.weight";

#[test]
fn training_state_is_passed_over_and_anything_else_is_named() {
    let job = Job::new();
    let state = "optimizer.pt scheduler.pt scaler.pt rng_state_1.pth training_args.bin \
        trainer_state.json README.md all_results.json trainer_log.jsonl training_loss.png args.json \
        additional_config.json latest zero_to_fp32.py global_step9/x.pt runs/a/events \
        checkpoint-5/vit.safetensors 0000100_adapters.safetensors adapter_model.bin .git/HEAD";
    state.split_whitespace().for_each(|name| _ = job.adapter.write(name, "state"));
    job.base.write("modeling.py", "same");
    job.adapter.write("modeling.py", "same");
    is_quiet(job.run().unwrap().warnings());

    job.adapter.write("prompt.txt", "x").write("connector/pytorch_model.bin", "x");
    job.adapter.write("probe.safetensors", weights("probe.weight", &[3], 1).0);
    let other = safetensors(&lora(&job.model).peft_tensors(), json!({}));
    job.adapter.write("step9.safetensors", other);
    let named = ["probe.safetensors, step9.safetensors, connector, prompt.txt", "does not get"];
    warns(job.plan().unwrap().report().warnings(), &named);
}

#[test]
fn trained_weights_in_a_second_file_are_applied() {
    for file in ["vit.safetensors", "non_lora_trainables.bin", "trainable_params.bin"] {
        let job = Job::new();
        let (bytes, values) = weights(&format!("base_model.model.{NORM}"), &[HIDDEN], 4);
        job.adapter.write(file, bytes);
        is_quiet(job.run().unwrap().warnings());
        let mut expected = lora(&job.model).expected(&job.model, 1.0);
        expected.insert(NORM.into(), values);
        job.model.assert_fused(&read_model(job.out("")), &expected);
    }
}

#[test]
fn a_second_file_may_be_empty_of_tensors_and_is_named_if_it_does_not_fit() {
    let job = Job::new();
    job.adapter.write("vit.safetensors", safetensors(&Tensors::new(), json!({})));
    is_quiet(job.run().unwrap().warnings());
    job.adapter.write("vit.safetensors", weights("model.mm_projector.0.weight", &[3, 4], 4).0);
    refused(job.plan(), Mismatch, &["vit.safetensors", "mm_projector"]);
    job.adapter.write("vit.safetensors", safetensors(&lora(&job.model).peft_tensors(), json!({})));
    refused(job.plan(), InvalidAdapter, &["vit.safetensors", "factors"]);
    job.adapter.write("vit.safetensors", weights(NORM, &[HIDDEN], 4).0);
    job.adapter.write("mm_projector.bin", weights(NORM, &[HIDDEN], 5).0);
    refused(job.plan(), InvalidAdapter, &["vit.safetensors", "mm_projector.bin", "other values"]);
}

#[test]
fn an_unknown_file_with_the_models_tensors_is_refused_and_its_remedy_works() {
    let job = Job::new();
    let (bytes, values) = weights(NORM, &[HIDDEN], 4);
    job.adapter.write("extra.safetensors", bytes);
    refused(job.plan(), Unsupported, &["extra.safetensors", NORM, "non_lora_trainables.bin"]);
    fs::rename(job.adapter.join("extra.safetensors"), job.adapter.join("non_lora_trainables.bin"))
        .unwrap();
    job.run().unwrap();
    assert_rounded(read_model(job.out("")).get(NORM).unwrap(), &values);
}

#[test]
fn a_value_head_is_copied_and_named() {
    let job = Job::new();
    let bytes = weights("v_head.summary.weight", &[1, HIDDEN], 4).0;
    job.adapter.write("value_head.safetensors", &bytes);
    warns(job.run().unwrap().warnings(), &["value_head.safetensors", "LLaMA-Factory"]);
    assert_eq!(fs::read(job.out("value_head.safetensors")).unwrap(), bytes);
}

#[test]
fn the_adapters_modules_take_the_place_of_the_bases() {
    let job = Job::new();
    modules(&job.base, &["1_Pooling", "2_Dense", "3_Dense"]);
    job.base
        .write("1_Pooling/config.json", r#"{"mode":"mean"}"#)
        .write("3_Dense/config.json", "{}");
    job.base.write("2_Dense/config.json", "{}");
    job.base.write("2_Dense/pytorch_model.bin", weights("linear.weight", &[3, 4], 1).0);
    modules(&job.adapter, &["1_Pooling", "2_Dense", "3_Normalize"]);
    job.adapter
        .write("1_Pooling/config.json", r#"{"mode":"cls"}"#)
        .write("2_Dense/config.json", "{}");
    job.adapter.write("2_Dense/model.safetensors", weights("linear.weight", &[3, 4], 2).0);

    let report = job.run().unwrap();
    is_quiet(report.warnings());
    let stale = ["2_Dense/pytorch_model.bin", "3_Dense/config.json"];
    assert_eq!(report.files_left_out(), stale.map(PathBuf::from));
    let (mut written, mut own) = (snapshot(job.out("")), snapshot(&job.adapter));
    written.retain(|name, _| ![CONFIG, "model.safetensors"].contains(&name.as_str()));
    own.retain(|name, _| !name.starts_with("adapter"));
    assert_eq!(written, own);

    modules(&job.adapter, &["1_Pooling", "4_Dense"]);
    refused(job.plan(), InvalidAdapter, &["4_Dense", "missing"]);
    modules(&job.adapter, &["../1_Pooling"]);
    refused(job.plan(), InvalidAdapter, &["outside its folder"]);
}

#[test]
fn the_adapters_configs_win_and_two_that_were_changed_conflict() {
    let files = "generation_config.json preprocessor_config.json processor_config.json \
        video_preprocessor_config.json sentence_bert_config.json config_sentence_transformers.json";
    for name in files.split_whitespace() {
        let job = Job::new();
        job.base.write(name, r#"{"a":1}"#);
        job.adapter.write(name, r#"{"a":2}"#);
        let other = lora(&job.model).peft();
        let both = || job.run_with(Fusion::new().adapter(&Adapter::open(&other).unwrap(), 1.0));
        other.write(name, r#"{"transformers_version":"9", "a":1.0}"#);
        assert_eq!(both().unwrap().files_from_adapter(), [PathBuf::from(name)]);
        assert_eq!(job.text(name), r#"{"a":2}"#);
        other.write(name, r#"{"a":3}"#);
        refused(both(), Mismatch, &[name, "differ"]);
    }
}

#[test]
fn the_bases_processor_config_does_not_shadow_the_adapters_image_processor() {
    let job = Job::new();
    job.base.write("processor_config.json", r#"{"image_processor":{"size":1},"patch_size":2}"#);
    job.adapter.write("preprocessor_config.json", r#"{"size":3}"#);
    job.run().unwrap();
    assert_eq!(job.json("processor_config.json"), json!({"patch_size": 2}));
}

#[test]
fn a_damaged_file_is_refused_beside_an_adapter_and_is_a_warning_in_the_base() {
    let large = format!("{{\n  \"a\": {{\n    \"b\": \"{}\"\n  }}", "x".repeat(1 << 20));
    let cases: [(&str, &[u8], &str); 9] = [
        ("tokenizer.json", POINTER.as_bytes(), "git lfs pull"),
        ("tokenizer.model", POINTER.as_bytes(), "git lfs pull"),
        ("merges.txt", b"", "is empty"),
        ("chat_template.jinja", b"", "is empty"),
        ("chat_template.jinja", b"{% for m in messages %}{{ m }}", "cut short"),
        ("tokenizer.model", b"\x0a\x05ab", "cut short"),
        ("tokenizer.json", large.as_bytes(), "cut short"),
        (GENERATION, br#"{"eos_token_id": [1,"#, "cut short"),
        ("modules.json", b"[{", "cut short"),
    ];
    for (name, content, mention) in cases {
        let job = Job::new();
        job.base.write(name, content);
        warns(job.plan().unwrap().report().warnings(), &[name, mention]);
        warns(job.run().unwrap().warnings(), &[name, mention]);
        job.adapter.write(name, content);
        refused(job.plan(), InvalidAdapter, &[name, mention]);
    }
    for name in [CONFIG, "adapter_config.json", "vit.safetensors"] {
        let job = Job::new();
        job.adapter.write(name, POINTER);
        refused(job.plan(), InvalidAdapter, &[name, "git lfs pull"]);
    }
    let job = Job::new();
    job.base
        .write("tokenizer.json", large + "\n}\n")
        .write("tokenizer.model", b"\x0a\x01a\x12\x00");
    job.base.write("chat_template.jinja", "{% if a %}{{ '{% if' }}{% endif %}");
    job.base.write("speakers.json", POINTER);
    warns(job.run().unwrap().warnings(), &["speakers.json", "git lfs pull"]);
}

#[test]
fn a_file_that_may_still_be_downloading_is_refused() {
    for marker in
        ["adapter_model.safetensors.aria2", "vit.safetensors.incomplete", "tokenizer.json.aria2"]
    {
        let job = Job::new();
        tokenizer(&job.adapter, VOCABULARY, json!({}));
        job.adapter.write("vit.safetensors", weights(NORM, &[HIDDEN], 4).0).write(marker, "");
        refused(job.plan(), InvalidAdapter, &["may be unfinished", marker]);
    }
}

#[test]
fn a_converted_adapter_gives_the_same_model() {
    let job = Job::new();
    tokenizer(&job.adapter, VOCABULARY, json!({"eos_token": "t5"}));
    modules(&job.adapter, &["1_Pooling"]);
    job.adapter.write("1_Pooling/config.json", "{}").write(GENERATION, "{}");
    job.adapter.write(CONFIG, r#"{"rope_theta": 5.0}"#);
    job.adapter.write("vit.safetensors", weights(NORM, &[HIDDEN], 4).0);
    job.run().unwrap();

    let converted = Job::of(job.model.clone(), Folder::new());
    let options = SaveOptions::new().overwrite(true);
    Adapter::open(&job.adapter).unwrap().save(&converted.adapter, Dialect::Peft, &options).unwrap();
    converted.run().unwrap();
    let [one, other] = [&job, &converted].map(|job| {
        let mut files = snapshot(job.out(""));
        files.remove("model.safetensors");
        (files, read_model(job.out("")).get(NORM).cloned())
    });
    assert_eq!(one, other);
    assert_eq!(one.0.len(), 6);
}
