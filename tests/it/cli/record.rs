//! The record of a fusion: what it holds, and what `check`, `inspect` and `verify` make of it.

use std::fs;
use std::os::unix::fs::symlink;

use lorafuse::{Adapter, Checkpoint, ExportOptions, Fusion};
use serde_json::{Value, json};

use super::{Desk, FUSE, assert_mentions};
use crate::support::*;

const ALREADY: &str = "already fused into this model";

/// The metadata of a file as the safetensors library reads it, and where the tensors' bytes start.
fn header(desk: &Desk, file: &str) -> (Value, usize) {
    let bytes = fs::read(desk.folder.join(file)).unwrap();
    let (len, header) = safetensors::SafeTensors::read_metadata(&bytes).unwrap();
    (json!(header.metadata()), 8 + len)
}

fn record(desk: &Desk, file: &str) -> Value {
    serde_json::from_str(header(desk, file).0["lorafuse"].as_str().unwrap()).unwrap()
}

#[track_caller]
pub fn warnings(desk: &Desk, line: &str) -> String {
    let object = desk.run(&format!("{line} --json")).says(&[]).json();
    let warnings = object["warnings"].as_array().unwrap().iter();
    Vec::from_iter(warnings.map(|it| it.as_str().unwrap())).join("\n")
}

/// Adds the adapter `later`, which has trained one of its factors a little further.
fn add_later_checkpoint(desk: &Desk) {
    let mut later = desk.lora.clone();
    let (b, _) = later.factors.values_mut().nth(5).unwrap();
    *b = b.plus(0.01, b);
    desk.put("later", &later.peft());
}

#[test]
fn a_record_of_version_1_is_read_and_its_fingerprints_are_still_made() {
    let desk = Desk::new();
    let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/record-v1");
    symlink(fixture, desk.folder.join("v1")).unwrap();
    let fusions = json!([{
        "base": {"name": "acme/Tiny-1M", "fingerprint": "2cff0fee764be470", "stage": null},
        "adapters": [{"name": "adapter", "fingerprint": "03231c6432d8fd26", "scale": 0.5}],
    }]);
    let object = desk.run("inspect v1/fused --json").json();
    assert_eq!((&object["fusions"], &object["warnings"]), (&fusions, &json!([])));
    desk.run("inspect v1/fused").says(&["fused from   acme/Tiny-1M", "adapter at the scale 0.5"]);
    assert_mentions(&warnings(&desk, "check --model v1/fused --adapter v1/adapter"), &[ALREADY]);
    desk.run("fuse --model v1/base --adapter v1/adapter:0.5 --output out").says(&[]);
    assert_eq!(desk.run("inspect out --json").json()["fusions"], fusions);
}

#[test]
fn equal_inputs_give_equal_bytes_wherever_they_lie() {
    let desk = Desk::new();
    desk.run(FUSE).says(&[]);
    let expected = snapshot(desk.folder.join("out"));
    desk.put("far/copy", &desk.model.save());
    desk.put("far/adapter", &desk.lora.peft());
    symlink("adapter", desk.folder.join("latest")).unwrap();
    for inputs in [
        "--model far/copy --adapter far/adapter/ --threads 1",
        "--model ./base/. --adapter far/../adapter/adapter_model.safetensors --threads 3",
        "--model base/config.json --adapter latest",
    ] {
        desk.run(&format!("fuse {inputs} --output again --overwrite")).says(&[]);
        assert!(snapshot(desk.folder.join("again")) == expected, "{inputs}");
    }
    let base = Checkpoint::open(desk.folder.join("base")).unwrap();
    let fusion = Fusion::new().adapter(&Adapter::open(desk.folder.join("adapter")).unwrap(), 1.0);
    let output = desk.folder.join("library");
    fusion.plan(base.catalog()).unwrap().export(&base, &output, &ExportOptions::new()).unwrap();
    assert!(snapshot(output) == expected);
}

#[test]
fn only_the_smallest_changed_shard_gets_the_record_and_it_moves_by_a_block() {
    let desk = Desk::new();
    // The first shard is the smallest, but no adapter changes it.
    let shard_of = |name: &str| match name {
        "model.norm.weight" => 0,
        _ if name.contains("layers.3") => 2,
        _ => 1,
    };
    desk.put("sharded", &Folder::sharded(&desk.model.tensors, &desk.model.config, shard_of));
    add_later_checkpoint(&desk);
    desk.run(FUSE).says(&[]);
    desk.run("fuse --model sharded --adapter adapter --output once").says(&[]);
    desk.run("fuse --model once --adapter later --output twice").says(&[]);
    let file = |folder: &str, shard: usize| format!("{folder}/model-{shard}.safetensors");
    assert_eq!(record(&desk, &file("once", 2)), record(&desk, "out/model.safetensors"));
    assert_eq!(record(&desk, &file("twice", 2))["fusions"][1]["adapters"][0]["name"], "later");
    for folder in ["once", "twice"] {
        let [before, after] =
            ["sharded", folder].map(|it| fs::read(desk.folder.join(&file(it, 0))));
        assert!(before.unwrap() == after.unwrap());
        assert_eq!(header(&desk, &file(folder, 1)), header(&desk, &file("sharded", 1)));
        assert_eq!(header(&desk, &file(folder, 2)).1, header(&desk, &file("sharded", 2)).1 + 4096);
    }
    // A stage without that shard's tensors takes the record along.
    desk.run("fuse --model once --adapter later --output stage --layers 1..2").says(&[]);
    desk.run("inspect stage").says(&["adapter at the scale 1", "later at the scale 1"]);
}

#[test]
fn a_header_that_had_no_metadata_gets_the_format_that_transformers_asks_for() {
    let desk = Desk::new();
    desk.folder.write("base/model.safetensors", safetensors(&desk.model.tensors, Value::Null));
    desk.run(FUSE).says(&[]);
    assert_eq!(header(&desk, "out/model.safetensors").0["format"], "pt");
}

#[test]
fn an_adapter_that_is_in_the_model_already_gets_a_warning() {
    let desk = Desk::new();
    add_later_checkpoint(&desk);
    desk.put("renamed", &desk.lora.peft());
    desk.run("fuse --model base --adapter adapter:0.5 --output out").says(&[]);
    assert_eq!(warnings(&desk, "fuse --model out --adapter later --output both"), "");
    for job in ["check", "fuse --output twice"] {
        let found = warnings(&desk, &format!("{job} --model both --adapter renamed"));
        assert_mentions(&found, &["renamed: ", ALREADY, "scale 0.5", "makes that 1.5"]);
    }
    desk.run("inspect both").says(&["adapter at the scale 0.5", "later at the scale 1"]);
    let loaded = lorafuse::load(desk.folder.join("out"), desk.folder.join("adapter")).unwrap();
    assert_mentions(&loaded.report().unwrap().warnings().concat(), &[ALREADY]);
    let fusion = Fusion::new().adapter(&Adapter::open(desk.folder.join("adapter")).unwrap(), 1.0);
    let plan = fusion.plan(&loaded.catalog()).unwrap();
    assert_mentions(&plan.report().warnings().concat(), &[ALREADY]);

    assert_eq!(warnings(&desk, "fuse --model out --adapter adapter:-0.5 --output undone"), "");
    assert_eq!(warnings(&desk, "check --model undone --adapter adapter"), "");
}

#[test]
fn a_record_that_cannot_be_read_is_a_warning_and_its_text_stays_text() {
    let desk = Desk::new();
    let give = |text: &str| {
        let file = safetensors(&desk.model.tensors, json!({"format": "pt", "lorafuse": text}));
        desk.folder.write("base/model.safetensors", file);
    };
    for (text, why) in [
        (r#"{"version":1,"fusions":[{"#, "damaged"),
        (r#"{"version":1,"fusions":"\u001b[2J"}"#, "damaged"),
        (r#"{"version":2,"other":[]}"#, "version 2"),
        (&" ".repeat(1_000_001), "limit"),
    ] {
        give(text);
        for job in ["inspect base", "check --model base --adapter adapter"] {
            assert_mentions(&warnings(&desk, job), &["record", why]);
        }
        assert_mentions(&warnings(&desk, &format!("{FUSE} --overwrite")), &[why]);
        desk.assert_fused("out", 1.0);
        assert_eq!(warnings(&desk, "inspect out"), "");
    }
    let adapters = [json!({"name": "\u{1b}[2J\n", "fingerprint": "f", "scale": 1, "new": true})];
    let fusions = [json!({"base": {"fingerprint": "f"}, "adapters": adapters})];
    give(&json!({"version": 1, "fusions": fusions}).to_string());
    assert!(!desk.run("inspect base").says(&["[2J\\n at the scale 1"]).stdout.contains('\u{1b}'));
}

#[test]
fn shards_of_two_fusions_get_a_warning() {
    let desk = Desk::new();
    let shard_of = |name: &str| usize::from(name.contains("layers"));
    desk.put("base", &Folder::sharded(&desk.model.tensors, &desk.model.config, shard_of));
    desk.put("head", &Lora::on(&desk.model, &["lm_head"], 2, 3).peft());
    desk.run("fuse --model base --adapter head --output out").says(&[]);
    desk.run("fuse --model base --adapter adapter --output other").says(&[]);
    let [from, to] = ["other", "out"].map(|it| desk.folder.join(it).join("model-1.safetensors"));
    fs::copy(from, to).unwrap();
    assert_mentions(&warnings(&desk, "inspect out"), &["differs between its shards"]);
    desk.run("fuse --model out --adapter adapter --output again").says(&[]);
    assert_eq!(warnings(&desk, "inspect again"), "");
}

#[test]
fn verify_blames_another_base_and_not_the_merge() {
    let desk = Desk::new();
    let (mut tuned, key) = (desk.model.clone(), "model.layers.2.mlp.up_proj.weight");
    tuned.tensors.insert(key.into(), tuned.get(key).plus(0.01, &tuned.get(key)).f32());
    desk.put("tuned", &tuned.save());
    add_later_checkpoint(&desk);
    desk.run(FUSE).says(&[]);
    desk.run("fuse --model base --adapter adapter --output stage --layers 2..4").says(&[]);
    desk.run("fuse --model out --adapter later --output both").says(&[]);
    let verify = |line: &str| desk.run(&format!("verify --json --model {line}"));
    for line in [
        "tuned --adapter adapter --fused out",
        "tuned --adapter adapter --fused stage --layers 2..4",
        "base --adapter later --fused both",
    ] {
        assert_eq!(verify(line).kinds(), ["other_base"], "{line}");
    }
    verify("base --adapter adapter --adapter later --fused both").says(&[]);

    // With the right base the findings stand, and the record explains them.
    for line in ["--fused out", "--fused out --layers 0..2"] {
        let run = verify(&format!("base --adapter adapter:2 {line}"));
        assert!(run.kinds().iter().any(|kind| kind == "wrong_scale"), "{line}");
        assert_mentions(&run.json()["warnings"].to_string(), &["adapter at the scale 1"]);
    }
    assert_eq!(verify("out --adapter later --fused out").kinds()[0], "missing_update");
}
