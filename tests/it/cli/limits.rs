//! Input past a limit is refused by file and limit, in an address space of 2 GB.

use serde_json::json;

use super::{Desk, FUSE};

const WEIGHTS: &str = "adapter/adapter_model.safetensors";
const CONFIG: &str = "adapter/adapter_config.json";
const INDEX: &str = "base/model.safetensors.index.json";

#[track_caller]
fn assert_past(desk: &Desk, file: &str, limit: &str) {
    let run = desk.run_under("-v 2000000", &format!("{FUSE} --json"));
    assert!(run.kinds().iter().all(|kind| kind == "limit"), "{run:#?}");
    run.ends(1, &[file, limit]);
    assert_eq!(desk.names(), ["adapter", "base"]);
}

fn with(file: &str, content: impl AsRef<[u8]>) -> Desk {
    let desk = Desk::new();
    desk.folder.write(file, content);
    desk
}

fn entries(count: usize, value: &str) -> String {
    let entries: Vec<_> = (0..count).map(|key| format!("\"{key}\":{value}")).collect();
    format!("{{{}}}", entries.join(","))
}

#[test]
fn a_header_of_too_many_bytes_or_tensors() {
    let empty = r#"{"dtype":"U8","shape":[0],"data_offsets":[0,0]}"#;
    let many = entries(1_000_001, empty);
    let many = [&(many.len() as u64).to_le_bytes(), many.as_bytes()].concat();
    for file in [WEIGHTS, "base/model.safetensors"] {
        assert_past(&with(file, &many), file, "1000000");
        let desk = with(file, (3_u64 << 30).to_le_bytes());
        desk.folder.extend(file, 4 << 30);
        assert_past(&desk, file, "100000000");
    }
}

#[test]
fn json_of_too_many_bytes_entries_or_levels() {
    for file in [CONFIG, INDEX] {
        let desk = with(file, "{");
        desk.folder.extend(file, 4 << 30);
        assert_past(&desk, file, "100000000");
        // Parsed, this would take 3 GB.
        let zeros = format!("{{\"weight_map\":[{}0]}}", "0,".repeat(40_000_000));
        assert_past(&with(file, zeros), file, "1000000");
        let deep = format!("{{\"r\":{}{}}}", "[".repeat(200), "]".repeat(200));
        assert_past(&with(file, deep), file, "128");
    }
}

#[test]
fn patterns_that_are_too_large_too_many_or_too_slow() {
    let many: serde_json::Map<_, _> = (0..1025).map(|n| (format!("^{n}+"), json!(3))).collect();
    for (field, value, file, limit) in [
        ("target_modules", json!("a".repeat(65537)), CONFIG, "65536"),
        ("target_modules", json!("((a{1000}){1000}){1000}"), CONFIG, "10485760"),
        ("rank_pattern", many.into(), CONFIG, "1024"),
        ("target_modules", json!(r"(?:.|.|(?=.).)*(?=!)\b!"), WEIGHTS, "100000"),
    ] {
        let desk = Desk::new();
        desk.edit(CONFIG, field, value);
        assert_past(&desk, file, limit);
    }
}

#[test]
fn a_shard_name_cannot_leave_the_folder() {
    let outside = Desk::new();
    let absolute = outside.folder.join("base/model.safetensors");
    for shard in ["../adapter/adapter_model.safetensors", "a/b", "..", absolute.to_str().unwrap()] {
        let desk = with(INDEX, json!({"weight_map": {"lm_head.weight": shard}}).to_string());
        desk.run(FUSE).ends(1, &[shard, "not a file of the checkpoint's own folder"]);
        assert_eq!(desk.names(), ["adapter", "base"]);
    }
}
