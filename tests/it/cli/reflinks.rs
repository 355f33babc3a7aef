//! Results that share blocks with their base. Each test runs again in a mount namespace of its own,
//! with its temporary folders in an image that it has formatted. Only root can mount that.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;
use std::process::Command;
use std::{env, thread};

use serde_json::json;

use super::distributed::pair;
use super::{Desk, FUSE, Run};
use crate::support::gguf::{TOKENS, WIDTH, converted, llama};
use crate::support::*;

/// Names a folder outside the image, and tells a test that it is inside.
const OUTSIDE: &str = "LORAFUSE_TEST_OUTSIDE";
/// An untouched tensor is longer than one job, and is not made of whole blocks.
const UNTOUCHED: [usize; 2] = [3001, 352];
/// Far less than one such tensor.
const LITTLE: u64 = 1 << 20;

#[test]
fn xfs_shares_untouched_tensors() {
    on_image("xfs");
}

#[test]
fn btrfs_shares_untouched_tensors() {
    on_image("btrfs");
}

fn on_image(kind: &str) {
    if let Some(outside) = env::var_os(OUTSIDE) {
        let desk = desk();
        every_layout_takes_little_space_and_has_the_usual_bytes(&desk, outside.as_ref());
        no_rank_writes_over_what_is_shared(&desk);
        only_what_is_not_shared_has_to_fit(&desk);
        return;
    }
    let folder = Folder::new();
    folder.write("image", "").extend("image", 320 << 20);
    let script = format!(
        "mkdir inside && mkfs.{kind} -q image && mount -o loop image inside && echo mounted && \
         TMPDIR=$PWD/inside {OUTSIDE}=$PWD exec \"$0\" --exact {}",
        thread::current().name().unwrap()
    );
    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-c", &script]).arg(env::current_exe().unwrap());
    let run = Run::of(command.current_dir(&folder));
    if run.stdout.lines().any(|line| line == "mounted") {
        run.says(&["1 passed"]);
    } else {
        // The harness would hide what `eprintln` prints.
        let why = run.stderr.trim();
        writeln!(io::stderr(), "Skipped: cannot make and mount an image of {kind}: {why}").ok();
    }
}

/// One model as a file, as shards, as GGUF and as split GGUF, and an adapter that unties its head.
fn desk() -> Desk {
    let mut model = llama();
    let (mut gguf, mut random) = (converted(&model.tensors), Random(3));
    for layer in 0..2 {
        let values = random.array(&UNTOUCHED, 1.0);
        model.tensors.insert(format!("model.layers.{layer}.mlp.up_proj.weight"), values.f32());
        gguf.add(&format!("blk.{layer}.ffn_up.weight"), &values);
    }
    let desk = Desk::of(model);
    let Model { tensors, config } = &desk.model;
    desk.put("shards", &Folder::sharded(tensors, config, |name| name.contains(".1.").into()));
    gguf.save(&desk.folder, "base.gguf");
    for (part, number) in gguf.split().iter().zip(1..) {
        part.save(&desk.folder, &format!("split/m-0000{number}-of-00002.gguf"));
    }
    // As real tools do, this starts the data at a multiple of 8.
    let padded = |len| safetensors(tensors, json!({"format": "pt", "pad": " ".repeat(len)}));
    let aligned = (0..8).map(padded).find(|file| file[0].is_multiple_of(8)).unwrap();
    desk.folder.write("base/model.safetensors", aligned);
    desk.put("head", &Lora::new([("lm_head", [TOKENS, WIDTH])], 2, 5).peft());
    desk
}

fn free_space(desk: &Desk) -> u64 {
    rustix::fs::syncfs(File::open(&desk.folder).unwrap()).unwrap();
    let space = rustix::fs::statvfs(desk.folder.path()).unwrap();
    space.f_bavail * space.f_frsize
}

#[track_caller]
fn assert_takes_little(desk: &Desk, what: &str, work: impl FnOnce()) {
    let before = free_space(desk);
    work();
    let taken = before.saturating_sub(free_space(desk));
    assert!(taken < LITTLE, "{what} took {taken} bytes");
}

fn every_layout_takes_little_space_and_has_the_usual_bytes(desk: &Desk, outside: &Path) {
    for (model, adapter, output) in [
        ("base", "adapter", "file"),
        ("base", "head", "untied"),
        ("shards", "adapter", "shards"),
        ("base.gguf", "adapter", "file.gguf"),
        ("made/file.gguf", "adapter", "again.gguf"),
        ("split", "adapter", "split"),
    ] {
        let line = format!("fuse --model {model} --adapter {adapter} --output");
        assert_takes_little(desk, output, || {
            desk.run(&format!("{line} made/{output}")).says(&[]);
        });
        Run::of(desk.command(&line).arg(outside.join("made").join(output))).says(&[]);
    }
    assert!(snapshot(desk.folder.join("made")) == snapshot(outside.join("made")));
    desk.assert_fused("made/file", 1.0);
    desk.assert_fused("made/shards", 1.0);
    assert!(
        read_model(desk.folder.join("base")).iter().all(|it| desk.model.tensors[it.0] == *it.1)
    );
}

fn no_rank_writes_over_what_is_shared(desk: &Desk) {
    assert_takes_little(desk, "a group", || {
        for run in pair(desk, ["fuse --model base --adapter adapter --output group"; 2]) {
            run.says(&[]);
        }
    });
    desk.assert_fused("group", 1.0);
}

fn only_what_is_not_shared_has_to_fit(desk: &Desk) {
    let (ballast, len) = (desk.folder.join("ballast"), free_space(desk) - 3 * LITTLE);
    let flags = rustix::fs::FallocateFlags::empty();
    rustix::fs::fallocate(File::create(ballast).unwrap(), flags, 0, len).unwrap();
    let size = fs::metadata(desk.folder.join("base/model.safetensors")).unwrap().len();
    assert!(free_space(desk) < size / 2);
    desk.run(FUSE).says(&[]);

    let before = desk.names();
    desk.run(&format!("{FUSE} --overwrite --dtype f16"))
        .ends(1, &["the output needs", "free some space"]);
    assert_eq!(desk.names(), before);
    desk.assert_fused("out", 1.0);
}
