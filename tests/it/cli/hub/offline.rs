//! The cache alone, and the list of files that it shares with Python's client.

use serde_json::json;

use super::*;
use crate::support::read_json;

fn tree(desk: &Desk) -> PathBuf {
    cache(desk).join(format!("trees/{COMMIT}.json"))
}

/// Fills the cache with the desk's model, and lists these further files as Python would.
fn cache_lacking(desk: &Desk, absent: &[&str]) {
    let root = "hub/models--org--base";
    let mut files = json!({});
    for name in absent {
        files[name] = json!({"size": 5, "blob_id": "1".repeat(40)});
    }
    let mut present = crate::support::snapshot(desk.folder.join("base"));
    present.insert("tokenizer.json".into(), b"{}".into());
    for (name, content) in present {
        let (id, size) = (mock::etag(&name, &content), content.len());
        files[&name] = match id.len() {
            40 => json!({"size": size, "blob_id": id}),
            _ => json!({"size": size, "blob_id": COMMIT, "lfs_sha256": id, "lfs_size": size}),
        };
        desk.hub_home.write(&format!("{root}/snapshots/{COMMIT}/{name}"), content);
    }
    let tree = json!({"format_version": 1, "files": files}).to_string();
    desk.hub_home.write(&format!("{root}/trees/{COMMIT}.json"), tree);
    desk.hub_home.write(&format!("{root}/refs/main"), COMMIT);
}

const FUSE: &str = "fuse --model org/base --adapter adapter --output out";

#[test]
fn a_copy_that_lacks_its_chat_template_is_refused() {
    let desk = Desk::new();
    cache_lacking(&desk, &["chat_template.jinja", "README.md"]);
    let refusal = desk.run(FUSE).ends(1, &["org/base lacks chat_template.jinja, and HF_HUB_OFF"]);
    assert!(!desk.folder.join("out").exists());
    desk.run("check --model org/base --adapter adapter").says(&[]);

    let folder = refusal.stderr.split_once("or give ").unwrap().1.split_once(" to use").unwrap().0;
    Run::of(desk.command("fuse --adapter adapter --output out --model").arg(folder)).says(&[]);
    desk.assert_fused("out", 1.0);
}

#[test]
fn a_copy_that_lacks_only_what_no_loader_reads_is_used_with_a_warning() {
    let desk = Desk::new();
    cache_lacking(&desk, &["README.md", "pytorch_model.bin", "original/params.json"]);
    desk.run(FUSE).ends(0, &["org/base lacks README.md;"]);
    desk.assert_fused("out", 1.0);
}

#[test]
fn a_copy_with_no_usable_list_is_used_with_a_warning() {
    let desk = Desk::new();
    cache_lacking(&desk, &["chat_template.jinja"]);
    let (text, line) = (fs::read_to_string(tree(&desk)).unwrap(), format!("{FUSE} --overwrite"));
    let newer = text.replace("\"format_version\":1", "\"format_version\":2");
    for text in [&newer, &text[..40], &text.replace("chat_template", "../outside")] {
        fs::write(tree(&desk), text).unwrap();
        desk.run(&line).ends(0, &["org/base has no list of files"]);
    }
    fs::remove_file(cached(&desk, "tokenizer.json")).unwrap();
    desk.run(&line).ends(0, &["org/base has no tokenizer"]);
}

#[test]
fn an_adapter_that_lacks_its_chat_template_is_refused() {
    let (desk, hub) = desk_and_hub();
    let line = "fuse --model base --adapter org/adapter --output out --overwrite";
    run(&desk, &hub, line).says(&[]);
    let template = format!("hub/models--org--adapter/snapshots/{COMMIT}/chat_template.jinja");
    fs::remove_file(desk.hub_home.join(&template)).unwrap();
    desk.run(line).ends(1, &["org/adapter lacks chat_template.jinja"]);
}

#[test]
fn the_whole_list_is_saved_in_pythons_format() {
    let desk = Desk::new();
    let [(name, mut base), _] = repos(&desk);
    base.has_xet = true;
    let files = base.main.clone();
    run(&desk, &MockHub::start([(name, base)]), "inspect org/base").says(&[]);
    let tree = read_json(tree(&desk));
    assert_eq!(tree["format_version"], 1);
    assert!(tree["files"].as_object().unwrap().keys().eq(files.keys()));
    let id = mock::etag("model.gguf", b"model.gguf");
    assert_eq!(tree["files"]["model.gguf"], json!({"size": 10, "blob_id": id}));
    let (saved, shard) = (&tree["files"][SHARD], &files[SHARD]);
    let expected = json!({
        "size": shard.len(),
        "blob_id": saved["blob_id"].as_str().filter(|id| id.len() == 40).unwrap(),
        "lfs_sha256": mock::etag(SHARD, shard),
        "lfs_size": shard.len(),
        "xet_hash": mock::xet_hash(shard),
    });
    assert_eq!(*saved, expected);
}
