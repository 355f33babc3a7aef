//! Folders as trainers and downloads leave them, and the tokenizer beside an adapter.

use std::collections::BTreeMap;
use std::fs;

use lorafuse::ErrorKind::*;
use lorafuse::{Adapter, Checkpoint, DType, ExportOptions, Fusion};
use serde_json::{Value, json};

use crate::support::*;

fn pair() -> (Model, Lora) {
    let model = Model::llama(2, DType::F32);
    let lora = Lora::on(&model, &["q_proj"], 2, 3);
    (model, lora)
}

fn holding(files: &[(&str, &str)]) -> Folder {
    let folder = Folder::new();
    for (name, content) in files {
        folder.write(name, content);
    }
    folder
}

#[test]
fn untidy_folders_give_the_same_result_as_clean_ones() {
    let (model, lora) = pair();
    let windows = |config: &Value| format!("\u{feff}{config:#}").replace('\n', "\r\n");
    let adapter = lora.peft();
    adapter.write("adapter_config.json", windows(&lora.peft_config()));
    for name in [
        "optimizer.pt",
        "rng_state.pth",
        "training_args.bin",
        "._adapters.safetensors",
        "checkpoint-5/x",
    ] {
        adapter.write(name, "other");
    }
    let base = Folder::sharded(&model.tensors, &model.config, |key| key.len() % 2);
    base.write("config.json", windows(&model.config));
    base.write(
        "model-9.safetensors",
        safetensors(&Model::llama(3, DType::F16).tensors, Value::Null),
    );

    // A hub cache is links to blobs.
    let cache = Folder::new();
    let [base, adapter] = [("modèle: 1", &base), ("run 2:0.5", &adapter)].map(|(name, source)| {
        fs::create_dir(cache.join(name)).unwrap();
        for entry in fs::read_dir(source).unwrap().map(Result::unwrap) {
            std::os::unix::fs::symlink(entry.path(), cache.join(name).join(entry.file_name()))
                .unwrap();
        }
        cache.join(name)
    });
    model.assert_fused(&lorafuse::load(base, adapter).unwrap(), &lora.expected(&model, 1.0));
}

#[test]
fn a_folder_that_is_something_else_is_told_for_what_it_is() {
    const POINTER: &str = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n";
    let (model, lora) = pair();
    let base = model.save();
    refused(Adapter::open(&base), InvalidAdapter, &["wrong way round"]);
    refused(Adapter::open(base.join("model.safetensors")), InvalidAdapter, &["wrong way round"]);
    refused(Checkpoint::open(lora.peft()), InvalidCheckpoint, &["wrong way round"]);
    for (files, mention) in [
        (&[("adapter_model.safetensors", POINTER)][..], "git lfs pull"),
        (&[("checkpoint-1000/x", ""), ("checkpoint-500/x", "")], "checkpoint-500, checkpoint-1000"),
        (&[("adapter_model.safetensors", ""), ("adapters.safetensors", "")], "both"),
        (&[("a.safetensors", ""), ("b.safetensors", "")], "a.safetensors, b.safetensors"),
        (&[("adapters.safetensors", "cut")], "not a whole safetensors file"),
    ] {
        refused(Adapter::open(holding(files)), InvalidAdapter, &[mention]);
    }
    let outside = json!({"weight_map": {"w": "../x.safetensors"}}).to_string();
    for (file, content, kind, mention) in [
        ("model.safetensors", POINTER, InvalidCheckpoint, "git lfs pull"),
        ("pytorch_model.bin", "", InvalidCheckpoint, "not a file that torch.save writes"),
        ("pytorch_model.bin", POINTER, InvalidCheckpoint, "git lfs pull"),
        ("pytorch_model-00001-of-00002.bin", "", InvalidCheckpoint, "every shard"),
        ("model.pt", "", Unsupported, "rename it to pytorch_model.bin"),
        ("q4.gguf", "", InvalidCheckpoint, "not a whole GGUF file"),
        ("q4.gguf", POINTER, InvalidCheckpoint, "git lfs pull"),
        ("snapshots/a/x", "", InvalidCheckpoint, "snapshots"),
        ("model-00001-of-00002.safetensors", "", InvalidCheckpoint, "every shard"),
        ("model.safetensors.index.json", &outside, InvalidCheckpoint, "own folder"),
        (
            "model.safetensors.index.json",
            r#"{"weight_map": {}}"#,
            InvalidCheckpoint,
            "names no tensor",
        ),
    ] {
        refused(Checkpoint::open(holding(&[(file, content)])), kind, &[mention]);
    }
}

type Files<'a> = &'a [(&'a str, &'a str)];

/// The side files of an export, without white space, and the names reported as the adapter's.
fn exported(
    base_files: Files,
    adapters: &[Files],
) -> lorafuse::Result<(BTreeMap<String, String>, Vec<String>)> {
    let (model, lora) = pair();
    let fill = |folder: Folder, files: Files| {
        for (name, content) in files {
            folder.write(name, content);
        }
        folder
    };
    let (base, out) = (fill(model.save(), base_files), Folder::new());
    let adapters: Vec<_> = adapters.iter().map(|files| fill(lora.peft(), files)).collect();
    let fusion = adapters
        .iter()
        .fold(Fusion::new(), |fusion, folder| fusion.adapter(&Adapter::open(folder).unwrap(), 1.0));
    let checkpoint = Checkpoint::open(&base)?;
    let report = fusion.plan(checkpoint.catalog())?.export(
        &checkpoint,
        out.join("fused"),
        &ExportOptions::new(),
    )?;
    let side = snapshot(out.join("fused"))
        .into_iter()
        .filter(|(name, _)| name != "config.json" && name != "model.safetensors");
    let files = side
        .map(|(name, bytes)| (name, String::from_utf8(bytes).unwrap().replace([' ', '\n'], "")));
    Ok((
        files.collect(),
        report.files_from_adapter().iter().map(|path| path.display().to_string()).collect(),
    ))
}

#[test]
fn the_adapters_tokenizer_and_template_win_and_nothing_stale_shadows_them() {
    const CONFIG: &str = "tokenizer_config.json";
    let (old_field, new_field) =
        ((CONFIG, r#"{"chat_template":"old"}"#), (CONFIG, r#"{"chat_template":"new"}"#));
    let (old_file, new_file) = (("chat_template.jinja", "old"), ("chat_template.jinja", "new"));
    let (old, new, slow) =
        (("tokenizer.json", "[1]"), ("tokenizer.json", "[2]"), ("tokenizer.model", "old"));
    let cases: [(Files, Files, Files, &[&str]); 8] = [
        (&[old, slow, old_field], &[], &[old, slow, old_field], &[]),
        (&[old, slow], &[old], &[old, slow], &[]),
        (&[old, slow, ("added_tokens.json", "{}"), old_file], &[new], &[new, old_file], &[new.0]),
        (&[old_file], &[new_file], &[new_file], &[new_file.0]),
        (&[old_file, ("chat_template.json", "{}")], &[new_field], &[new_field], &[CONFIG]),
        (&[old_field], &[new_file], &[new_file, (CONFIG, "{}")], &[new_file.0]),
        (
            &[old_field],
            &[(CONFIG, r#"{"a":1}"#)],
            &[(CONFIG, r#"{"a":1,"chat_template":"old"}"#)],
            &[CONFIG],
        ),
        (&[old_field, ("special_tokens_map.json", "{}")], &[new_field], &[new_field], &[CONFIG]),
    ];
    for (base, adapter, result, named) in cases {
        let (files, reported) = exported(base, &[adapter]).unwrap();
        assert_eq!(
            files,
            result.iter().map(|(name, content)| (name.to_string(), content.to_string())).collect()
        );
        assert_eq!(reported, named);
    }
    assert!(exported(&[], &[&[new], &[new]]).is_ok());
    refused(exported(&[], &[&[new], &[old]]), Mismatch, &["tokenizer.json", "differ"]);
}
