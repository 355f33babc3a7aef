//! Which of the base's other files the result gets.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use lorafuse::{Checkpoint, DType, ErrorKind};
use serde_json::json;

use super::Job;
use crate::support::*;

#[test]
fn side_files_are_copied_through_links_and_other_weights_are_listed() {
    let (job, elsewhere) = (Job::new(), Folder::new());
    elsewhere.write("blob", "vocabulary").write("folder/inner.txt", "inner");
    symlink(elsewhere.join("blob"), job.base.join("tokenizer.json")).unwrap();
    symlink(elsewhere.join("folder"), job.base.join("linked")).unwrap();
    let own = Model::of([("linear.weight", vec![2])], DType::F32, json!({}));
    job.base
        .write(".gitattributes", "*")
        .write("1_Pooling/config.json", "{}")
        .write("2_Dense/pytorch_model.bin", "dense")
        .write("training_args.bin", "args")
        .write("spk_dict.pt", "speakers");
    job.base
        .write("codec/model.safetensors", safetensors(&own.tensors, json!({})))
        .write("original/params.json", "{}");
    let stale = [
        ".git",
        "adapter_config.json",
        "checkpoint-500",
        "consolidated.safetensors",
        "copy/model.safetensors",
        "llama.pt",
        "lora",
        "model.onnx.data",
        "onnx",
        "original/consolidated.00.pth",
        "pytorch_model.bin",
        "pytorch_model.bin.index.json",
    ];
    for name in stale {
        let file = match name {
            ".git" | "onnx" | "checkpoint-500" => format!("{name}/file"),
            "lora" => format!("{name}/adapter_config.json"),
            _ => name.into(),
        };
        job.base.write(&file, safetensors(&job.model.tensors, json!({})));
    }

    assert_eq!(job.run().unwrap().files_left_out(), stale.map(PathBuf::from));
    let mut written = snapshot(job.out());
    written.remove("model.safetensors").unwrap();
    let kept = [
        ".gitattributes",
        "1_Pooling/config.json",
        "2_Dense/pytorch_model.bin",
        "codec/model.safetensors",
        "config.json",
        "linked/inner.txt",
        "original/params.json",
        "spk_dict.pt",
        "tokenizer.json",
        "training_args.bin",
    ];
    assert_eq!(
        written,
        kept.map(|name| (name.to_owned(), fs::read(job.base.join(name)).unwrap())).into()
    );
    assert!(!job.out().join("tokenizer.json").is_symlink());
}

#[test]
fn a_file_that_the_model_needs_and_that_cannot_be_read_is_an_error() {
    for target in ["missing", "."] {
        let job = Job::new();
        symlink(target, job.base.join("tokenizer.json")).unwrap();
        assert!(job.run().unwrap_err().to_string().contains("tokenizer.json"));
        assert!(job.beside().is_empty());
    }
}

#[test]
fn a_link_that_leads_nowhere_is_left_out_and_listed() {
    let job = Job::new();
    let links = [("above", "."), ("itself", "itself"), ("latest", "missing")];
    links.iter().for_each(|(name, target)| symlink(target, job.base.join(name)).unwrap());
    let report = job.run().unwrap();
    assert_eq!(report.files_left_out(), links.map(|(name, _)| PathBuf::from(name)));
    assert!(report.warnings().iter().any(|it| it.contains("latest cannot be read")));
    assert!(snapshot(job.out()).keys().eq(["config.json", "model.safetensors"]));
}

#[cfg(target_os = "linux")]
#[test]
fn what_we_have_no_right_to_read_is_left_out_and_listed() {
    let job = Job::new();
    job.base.write("lost+found/1", "").write("logs/1", "").write("notes/secret.txt", "");
    job.base.write("notes/open.txt", "");
    let closed = ["logs", "lost+found", "notes/secret.txt"];
    closed.iter().for_each(|name| set_mode(job.base.join(name), 0));
    let report = unprivileged(|| job.run());
    closed.iter().for_each(|name| set_mode(job.base.join(name), 0o700));
    assert_eq!(report.unwrap().files_left_out(), closed.map(PathBuf::from));
    assert!(snapshot(job.out()).keys().eq(["config.json", "model.safetensors", "notes/open.txt"]));
}

#[test]
fn spare_and_private_files_are_not_carried() {
    let job = Job::new();
    let left_out = [
        ".DS_Store",
        "._config.json",
        ".env",
        ".venv",
        "2_Dense/.env",
        "2_Dense/model.safetensors.bak",
        "config.json~",
        "lost+found",
        "model.safetensors.1",
        "model.safetensors.bak",
        "model.safetensors.part",
        "model.safetensors_before",
        "prod.env",
        "pytorch_model.bin.1",
        "pytorch_model.bin.BAK",
    ];
    for name in left_out {
        let is_folder = [".venv", "lost+found"].contains(&name);
        job.base.write(&if is_folder { format!("{name}/file") } else { name.into() }, "private");
    }
    job.base.write(".gitattributes", "*").write("LICENSE-2.0", "").write("tokenizer.model.v3", "");
    let template = "additional_chat_templates/tools.jinja";
    job.adapter.write(template, "tools").write("additional_chat_templates/._tools.jinja", "");

    assert_eq!(job.run().unwrap().files_left_out(), left_out.map(PathBuf::from));
    let kept = [
        ".gitattributes",
        "LICENSE-2.0",
        template,
        "config.json",
        "model.safetensors",
        "tokenizer.model.v3",
    ];
    assert_eq!(Vec::from_iter(snapshot(job.out()).into_keys()), kept);
}

#[test]
fn a_file_that_may_still_be_downloading_is_refused() {
    let mut job = Job::new();
    job.base = Folder::sharded(&job.model.tensors, &job.model.config, |name| name.len() % 2);
    job.base.write("tokenizer.json", "{}");
    for marker in
        ["model-1.safetensors.aria2", "model-0.safetensors.incomplete", "tokenizer.json.aria2"]
    {
        job.base.write(marker, "");
        refused(job.run(), ErrorKind::InvalidCheckpoint, &["may be unfinished", marker]);
        assert_eq!(Checkpoint::open(&job.base).is_err(), marker.starts_with("model"));
        assert!(job.beside().is_empty());
        fs::remove_file(job.base.join(marker)).unwrap();
    }
    // This one is about a file that is not used.
    job.base.write("pytorch_model.bin.aria2", "");
    assert_eq!(job.run().unwrap().files_left_out(), [PathBuf::from("pytorch_model.bin.aria2")]);
    job.assert_fused();
}
