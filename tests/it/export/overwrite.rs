//! What an export replaces, and what it never does.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::sync::Arc;

use lorafuse::{Checkpoint, DType, ErrorKind, ExportOptions, Fusion, Split, Stage};

use super::{Job, midway};
use crate::support::*;

/// Asserts a refusal before any work, with and without the flag, that does not advise the flag.
#[track_caller]
fn assert_kept(job: &Job, mentions: &[&str]) {
    let before = snapshot(&job.place);
    for overwrite in [false, true] {
        let options = midway(|| panic!("it was begun")).overwrite(overwrite);
        let outcome = job.export(Fusion::new(), job.out(), &options);
        assert!(!refused(outcome, ErrorKind::Destination, mentions).contains("overwrite(true)"));
    }
    assert!(snapshot(&job.place) == before);
}

#[test]
fn a_folder_that_is_no_checkpoint_is_kept() {
    let job = Job::new();
    job.place.write("out/notes.md", "mine").write("out/models/a/b", "mine");
    assert_kept(&job, &["not a checkpoint folder", "models/, notes.md"]);
    fs::remove_dir_all(job.out()).unwrap();

    job.place.write("out/config.json", "{}").write("out/model.safetensors", "not tensors");
    assert_kept(&job, &["not a checkpoint folder", "config.json, model.safetensors"]);
    fs::remove_dir_all(job.out()).unwrap();

    job.place.write("out", "mine");
    assert_kept(&job, &["is a file"]);
    let below = job.overwrite(job.out().join("below"));
    refused(below, ErrorKind::Destination, &["not inside a folder"]);
}

#[test]
fn a_loose_file_of_tensors_does_not_make_a_folder_ours() {
    let cases: [(&[&str], &str); 3] = [
        (&[], "holds embeddings.safetensors,"),
        (&["models/a/b", "notes.md"], "embeddings.safetensors, models/, notes.md"),
        (&["config.json", "train.py", "data/x"], "holds data/, embeddings.safetensors, train.py"),
    ];
    for (files, listed) in cases {
        let job = Job::new();
        let tensors = fs::read(job.base.join("model.safetensors")).unwrap();
        job.place.write("out/embeddings.safetensors", tensors);
        for file in files {
            job.place.write(&format!("out/{file}"), "{}");
        }
        assert_kept(&job, &[listed]);
    }
}

#[test]
fn a_checkpoint_with_anything_else_in_it_is_kept() {
    let job = Job::new();
    job.base.write("1_Pooling/config.json", "{}");
    job.run().unwrap();
    for (file, listed) in [
        ("optimizer.pt", "optimizer.pt"),
        ("trainer_state.json", "trainer_state.json"),
        ("runs/a/checkpoint-500/model.safetensors", "runs/"),
        ("best/adapter_config.json", "best/"),
        ("model-best.safetensors", "model-best.safetensors"),
        ("README.md", "README.md"),
        (".git/HEAD", ".git/"),
        (".env", ".env"),
        ("._folder/file", "._folder/"),
        ("1_Pooling/notes.md", "1_Pooling/notes.md"),
        ("tokenizer.json/notes.md", "tokenizer.json/notes.md"),
        ("additional_chat_templates/notes.md", "additional_chat_templates/notes.md"),
    ] {
        job.place.write(&format!("out/{file}"), "mine");
        assert_kept(&job, &[&format!("also holds {listed},")]);
        // The remedy works.
        fs::rename(job.out().join(listed), Folder::new().join("moved")).unwrap();
        job.overwrite(job.out()).unwrap();
    }
    job.assert_fused();
}

#[test]
fn a_long_list_of_what_is_in_the_way_is_cut_short() {
    let job = Job::new();
    for number in 10..35 {
        job.place.write(&format!("out/{number}.txt"), "mine");
    }
    assert_kept(&job, &["holds 10.txt, 11.txt", "29.txt and 5 more"]);
}

#[test]
fn an_earlier_output_is_replaced_whatever_it_was_made_with() {
    let mut job = Job::new();
    let add_side_files = |base: &Folder| {
        base.write("README.md", "card").write("code/modeling.py", "code").write("vocab.txt", "a");
    };
    let single = std::mem::replace(
        &mut job.base,
        Folder::sharded(&job.model.tensors, &job.model.config, |name| name.len() % 3),
    );
    add_side_files(&single);
    add_side_files(&job.base);
    job.run().unwrap();
    refused(job.run(), ErrorKind::Destination, &["pass overwrite(true)"]);

    // Other shards, and an adapter with a tokenizer, which displaces the base's `vocab.txt`.
    job.base = single;
    for file in [
        "tokenizer.json",
        "tokenizer.model",
        "tokenizer_config.json",
        "vocab.json",
        "merges.txt",
        "spiece.model",
        "sentencepiece.bpe.model",
        "tekken.json",
        "added_tokens.json",
        "special_tokens_map.json",
        "chat_template.jinja",
        "chat_template.json",
        "additional_chat_templates/tools.jinja",
    ] {
        job.adapter.write(file, "{}");
    }
    assert_eq!(job.overwrite(job.out()).unwrap().files_from_adapter().len(), 13);

    job.adapter = job.lora.mlx();
    let stage = Stage::split(Checkpoint::open(&job.base).unwrap().catalog(), 1, 2, Split::Even);
    let force = ExportOptions::new().overwrite(true);
    job.export(Fusion::new().stage(stage.unwrap()), job.out(), &force).unwrap();
    job.overwrite(job.out()).unwrap();
    job.assert_fused();
    assert!(snapshot(job.out()).keys().eq(snapshot(&job.base).keys()));
}

#[test]
fn finders_files_do_not_count() {
    let job = Job::new();
    job.base.write("code/modeling.py", "code");
    job.place.write("out/.DS_Store", "");
    job.overwrite(job.out()).unwrap();
    job.place.write("out/._config.json", "").write("out/code/.DS_Store", "");
    job.overwrite(job.out()).unwrap();
    assert!(snapshot(job.out()).keys().eq(snapshot(&job.base).keys()));
}

#[test]
fn a_file_that_arrives_during_the_work_is_kept() {
    let job = Arc::new(Job::new());
    job.run().unwrap();
    let notes = job.out().join("notes.md");
    let options = midway(move || fs::write(&notes, "mine").unwrap()).overwrite(true);
    let outcome = job.export(Fusion::new().dtype(DType::F32), job.out(), &options);
    refused(outcome, ErrorKind::Destination, &["also holds notes.md"]);
    assert_eq!(snapshot(job.out())["notes.md"], b"mine");
    job.assert_fused();
}

#[test]
fn a_link_in_the_earlier_output_is_not_followed() {
    let (job, elsewhere) = (Job::new(), Folder::new());
    elsewhere.write("tools.jinja", "mine");
    job.run().unwrap();
    symlink(&elsewhere, job.out().join("additional_chat_templates")).unwrap();
    job.overwrite(job.out()).unwrap();
    job.assert_fused();
    assert_eq!(snapshot(&elsewhere)["tools.jinja"], b"mine");
}

#[test]
fn a_replaced_folder_keeps_its_mode() {
    let job = Arc::new(Job::new());
    job.run().unwrap();
    set_mode(job.out(), 0o700);
    let options = midway({
        let job = job.clone();
        move || {
            let hidden = job.beside().into_iter().find(|name| name != "out").unwrap();
            let staged = job.place.join(&hidden).join("new");
            assert_eq!(staged.metadata().unwrap().mode() & 0o7777, 0o700);
            set_mode(job.out(), 0o1710);
        }
    });
    job.export(Fusion::new(), job.out(), &options.overwrite(true)).unwrap();
    assert_eq!(job.out().metadata().unwrap().mode() & 0o7777, 0o1710);
}

#[cfg(target_os = "linux")]
#[test]
fn a_read_only_output_is_refused_before_the_work() {
    let job = Job::new();
    job.run().unwrap();
    set_mode(job.out(), 0o555);
    let outcomes = [false, true].map(|overwrite| {
        let options = midway(|| panic!("it was begun")).overwrite(overwrite);
        unprivileged(|| job.export(Fusion::new(), job.out(), &options))
    });
    set_mode(job.out(), 0o755);
    for outcome in outcomes {
        refused(outcome, ErrorKind::Io, &["cannot replace", "check its permissions"]);
    }
}

#[test]
fn an_input_is_never_replaced() {
    let job = Job::new();
    let link = job.place.join("link");
    symlink(&job.base, &link).unwrap();
    let before = (snapshot(&job.base), snapshot(&job.adapter));
    for output in [job.base.path(), job.adapter.path(), &link, job.base.path().parent().unwrap()] {
        refused(job.overwrite(output), ErrorKind::Destination, &["holds the input"]);
    }
    refused(
        job.overwrite(link.join("fused")),
        ErrorKind::Destination,
        &["inside the model's folder"],
    );
    assert!((snapshot(&job.base), snapshot(&job.adapter)) == before);

    // A base of links, whose files are really in the output.
    let real = job.model.save();
    fs::remove_file(job.base.join("model.safetensors")).unwrap();
    symlink(real.join("model.safetensors"), job.base.join("model.safetensors")).unwrap();
    refused(
        job.overwrite(&real),
        ErrorKind::Destination,
        &["holds the input", "model.safetensors"],
    );
    job.overwrite(job.adapter.join("merged")).unwrap();
}
