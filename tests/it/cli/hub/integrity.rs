//! What is fetched, and what is found in the cache, is checked against the hub's listing.

use std::fs::File;
use std::time::SystemTime;

use super::mock::Mishap;
use super::*;
use crate::support::snapshot;

#[test]
fn a_shard_that_arrives_wrong_is_neither_used_nor_cached() {
    let cases = [
        (Mishap::Flip, "has the SHA-256"),
        (Mishap::Resize(-1), "bytes, and should have"),
        (Mishap::Resize(1), "has more than"),
    ];
    for (mishap, flaw) in cases {
        let (desk, hub) = desk_and_hub();
        hub.spoil(SHARD, vec![mishap; 3]);
        run(&desk, &hub, FUSE).ends(1, &["cannot fetch model-1.safetensors of org/base", flaw]);
        assert_shard_not_cached(&desk);
        assert!(!desk.folder.join("out").exists());
        run(&desk, &hub, FUSE).ends(0, &[flaw, "trying again"]);
        desk.assert_fused("out", 1.0);
    }
}

#[test]
fn a_small_file_is_checked_by_its_git_id() {
    let desk = Desk::new();
    let [(name, mut base), adapter] = repos(&desk);
    base.main.insert("notes.txt".into(), b"hello\n".into());
    let hub = MockHub::start([(name, base), adapter]);
    hub.spoil("notes.txt", vec![Mishap::Flip; 2]);
    // This is what `git hash-object` prints.
    run(&desk, &hub, FUSE).ends(1, &["should have ce013625030ba8dba906f756967f9e9ca394464a"]);
    run(&desk, &hub, FUSE).says(&[]);
    assert_eq!(snapshot(desk.folder.join("out"))["notes.txt"], b"hello\n");
}

#[test]
fn an_error_page_is_reported_by_its_status_and_not_cached() {
    let (desk, hub) = desk_and_hub();
    hub.spoil("tokenizer.json", [Mishap::Status(403, String::new())]);
    run(&desk, &hub, FUSE).ends(1, &["cannot fetch tokenizer.json", "HTTP 403"]);
    desk.run(FUSE).ends(1, &["org/base", "HF_HUB_OFFLINE"]);
    run(&desk, &hub, FUSE).says(&[]);
    assert_eq!(snapshot(desk.folder.join("out"))["tokenizer.json"], b"tokenizer.json");
}

fn truncate(path: &std::path::Path) {
    File::options().write(true).open(path).unwrap().set_len(9).unwrap();
}

#[test]
fn a_damaged_cached_file_is_refused_offline_and_fetched_again_online() {
    let (desk, hub) = desk_and_hub();
    run(&desk, &hub, FUSE).says(&[]);
    let first = snapshot(desk.folder.join("out"));
    for name in [SHARD, "model.safetensors.index.json", "tokenizer.json"] {
        for damage in [flip, truncate] {
            damage(&cached(&desk, name));
            let damaged = fs::read(cached(&desk, name)).unwrap();
            desk.run(FUSE).ends(1, &[&format!("is damaged: {name} has"), "HF_HUB_OFFLINE"]);
            hub.take_downloads();
            let run = run(&desk, &hub, FUSE).ends(0, &["of org/base was fetched again"]);
            assert_eq!(hub.take_downloads(), [format!("org/base/{name}")]);
            assert!(snapshot(desk.folder.join("out")) == first);
            let copy = run.stderr.split_once("kept as ").unwrap().1.lines().next().unwrap();
            assert_eq!(fs::read(copy).unwrap(), damaged);
        }
    }
}

#[test]
fn an_edited_file_of_some_megabytes_is_kept_when_it_is_fetched_again() {
    let desk = Desk::new();
    let [(name, mut base), adapter] = repos(&desk);
    base.main.insert("words.txt".into(), vec![b'a'; 2 << 20]);
    let hub = MockHub::start([(name, base), adapter]);
    run(&desk, &hub, FUSE).says(&[]);
    let edited = vec![b'b'; 3 << 20];
    fs::write(cached(&desk, "words.txt"), &edited).unwrap();
    let run = run(&desk, &hub, FUSE).ends(0, &["words.txt of org/base was fetched", "kept as "]);
    let copy = run.stderr.split_once("kept as ").unwrap().1.lines().next().unwrap();
    assert!(fs::read(copy).unwrap() == edited);
}

#[test]
fn a_shard_that_is_cut_short_stops_neither_a_check_nor_another_stage() {
    let (desk, hub) = desk_and_hub();
    run(&desk, &hub, FUSE).says(&[]);
    truncate(&cached(&desk, SHARD));
    desk.run("inspect org/base").ends(1, &["is damaged: model-1.safetensors has 9 bytes"]);
    hub.take_downloads();
    run(&desk, &hub, "check --model org/base --adapter adapter").says(&[]);
    assert_eq!(hub.take_downloads(), [""; 0]);
    run(&desk, &hub, &format!("{FUSE} --layers 2..3")).says(&["Fused 2 tensors"]);
}

#[test]
fn a_blob_with_no_link_is_used_only_if_it_is_sound() {
    let (desk, hub) = desk_and_hub();
    run(&desk, &hub, FUSE).says(&[]);
    flip(&cached(&desk, SHARD));
    fs::remove_dir_all(cache(&desk).join("snapshots")).unwrap();
    hub.take_downloads();
    run(&desk, &hub, FUSE).says(&[]);
    assert_eq!(hub.take_downloads(), ["org/base/model-1.safetensors"]);
    desk.assert_fused("out", 1.0);
}

#[test]
fn a_large_cached_file_is_hashed_once_and_again_when_it_changes() {
    let desk = Desk::new();
    let [(name, mut base), adapter] = repos(&desk);
    base.main.insert("large.txt".into(), vec![b'a'; (1 << 20) + 1]);
    let hub = MockHub::start([(name, base), adapter]);
    let (path, records) = (cached(&desk, "large.txt"), cache(&desk).join(".lorafuse"));
    let set_time = |time| File::open(&path).unwrap().set_modified(time).unwrap();
    // Only hashing can notice this.
    let flip_unseen = || {
        let time = fs::metadata(&path).unwrap().modified().unwrap();
        flip(&path);
        set_time(time);
    };
    let is_fetched = || {
        run(&desk, &hub, FUSE).says(&[]);
        hub.take_downloads().contains(&"org/base/large.txt".into())
    };
    assert!(is_fetched());
    flip_unseen();
    assert!(!is_fetched());
    set_time(SystemTime::UNIX_EPOCH);
    assert!(is_fetched());

    // Python's client leaves no records.
    fs::remove_dir_all(&records).unwrap();
    flip_unseen();
    assert!(is_fetched());
    fs::remove_dir_all(&records).unwrap();
    assert!(!is_fetched());
    flip_unseen();
    assert!(!is_fetched());

    // A cache that cannot keep records is not hashed on every run.
    fs::remove_dir_all(&records).unwrap();
    fs::write(&records, "").unwrap();
    assert!(!is_fetched());
}

#[test]
fn hidden_hashes_leave_the_size_to_check_and_are_not_saved() {
    let desk = Desk::new();
    let [(name, mut base), adapter] = repos(&desk);
    base.hides_hashes = true;
    let hub = MockHub::start([(name, base), adapter]);
    hub.spoil(SHARD, [Mishap::Resize(-1)]);
    run(&desk, &hub, FUSE).ends(0, &["bytes, and should have"]);
    desk.assert_fused("out", 1.0);
    assert!(!cache(&desk).join("trees").exists());
}
