//! Dropped connections, a hub that is busy or silent, and other processes that use the cache.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::Child;
use std::sync::{Arc, Barrier};
use std::time::{Duration, SystemTime};

use super::mock::Mishap;
use super::*;

const REVISION: &str = "org/base/revision";

fn status(code: u16, header: &str) -> Mishap {
    Mishap::Status(code, format!("{header}\r\n"))
}

#[test]
fn a_dropped_download_goes_on_from_where_it_stopped() {
    let (desk, hub) = desk_and_hub();
    hub.spoil(REVISION, [Mishap::Hangup]);
    hub.spoil("org/base/tree", [Mishap::Cut]);
    // These are more than the retries of a download that gets no further.
    hub.spoil(SHARD, vec![Mishap::Cut; 6]);
    run(&desk, &hub, FUSE).ends(0, &["model-1.safetensors: the connection failed"]);
    desk.assert_fused("out", 1.0);
    let half = fs::metadata(cached(&desk, SHARD)).unwrap().len() / 2;
    assert_eq!(hub.gets(SHARD)[1].headers["range"], format!("bytes={half}-"));
    assert_eq!(hub.gets(SHARD).len(), 7);
}

#[test]
fn a_server_that_ignores_the_range_starts_the_file_again() {
    let (desk, hub) = desk_and_hub();
    hub.spoil(SHARD, [Mishap::Cut, Mishap::Whole]);
    run(&desk, &hub, FUSE).says(&[]);
    desk.assert_fused("out", 1.0);
    assert_eq!(hub.gets(SHARD).len(), 2);
}

#[test]
fn a_dropped_header_is_asked_for_again() {
    let (desk, hub) = desk_and_hub();
    hub.spoil(SHARD, [Mishap::Cut]);
    run(&desk, &hub, "check --model org/base --adapter adapter").ends(0, &["trying again"]);
}

#[test]
fn retries_end_and_the_path_is_not_blamed() {
    let (desk, hub) = desk_and_hub();
    hub.spoil(SHARD, vec![Mishap::Hangup; 100]);
    let run = run(&desk, &hub, FUSE).ends(1, &["cannot fetch model-1.safetensors of org/base"]);
    assert!(!run.stderr.contains("path"), "{run:#?}");
    assert_eq!(hub.gets(SHARD).len(), 5);
    assert_shard_not_cached(&desk);
}

#[test]
fn the_wait_that_the_hub_asks_for_is_kept() {
    let (desk, hub) = desk_and_hub();
    hub.spoil(REVISION, [status(429, "Retry-After: 2")]);
    hub.spoil(SHARD, [status(503, "Retry-After: 2")]);
    hub.spoil("tokenizer.json", [status(429, "RateLimit: \"resolvers\";r=0;t=2")]);
    run(&desk, &hub, FUSE).ends(0, &["HTTP 429", "HTTP 503", "trying again in 2s"]);
    desk.assert_fused("out", 1.0);
    for part in [REVISION, SHARD, "tokenizer.json"] {
        let [refused, next] = &hub.gets(part)[..] else { panic!("{part}") };
        assert!(next.time - refused.time >= Duration::from_secs(2), "{part}");
    }
}

#[test]
fn a_wait_of_hours_is_reported_and_not_kept() {
    let tomorrow = httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(86_400));
    for wait in ["86400", &tomorrow] {
        let (desk, hub) = desk_and_hub();
        hub.spoil(REVISION, [status(429, &format!("Retry-After: {wait}"))]);
        run(&desk, &hub, FUSE).ends(1, &["HTTP 429", "asks for a wait of 86", "try again later"]);
    }
}

#[test]
fn a_hub_that_keeps_failing_is_reported_by_its_status() {
    let (desk, hub) = desk_and_hub();
    hub.spoil(REVISION, vec![status(502, "Retry-After: 0"); 100]);
    run(&desk, &hub, FUSE).ends(1, &["of org/base: the hub answered HTTP 502 Bad Gateway"]);
    assert_eq!(hub.gets(REVISION).len(), 5);
}

#[test]
fn a_warm_cache_stands_in_at_once_when_the_hub_refuses() {
    let (desk, hub) = desk_and_hub();
    run(&desk, &hub, FUSE).says(&[]);
    for (part, code) in [(REVISION, 429), (REVISION, 401), (REVISION, 500), ("base/tree", 429)] {
        fs::remove_dir_all(desk.folder.join("out")).unwrap();
        hub.spoil(part, [status(code, "Retry-After: 1")]);
        run(&desk, &hub, FUSE).ends(0, &[&format!("HTTP {code}"), "org/base is the cached copy"]);
        desk.assert_fused("out", 1.0);
    }
    hub.spoil(REVISION, [status(404, "X-Error-Code: RevisionNotFound")]);
    run(&desk, &hub, FUSE).ends(1, &["no revision main"]);
}

#[test]
fn an_incomplete_cache_does_not_stand_in() {
    let (desk, hub) = desk_and_hub();
    run(&desk, &hub, FUSE).says(&[]);
    fs::remove_file(cached(&desk, SHARD)).unwrap();
    hub.spoil(REVISION, [status(401, "X-Error-Code: RepoNotFound"), status(429, "Retry-After: 0")]);
    run(&desk, &hub, FUSE).ends(1, &["lacks model-1.safetensors", "HTTP 401"]);
    run(&desk, &hub, FUSE).ends(0, &["HTTP 429", "trying again"]);
}

#[test]
fn a_silent_hub_is_given_up_on_and_the_cache_stands_in() {
    let (desk, hub) = desk_and_hub();
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut command = aimed(&desk, &format!("http://{}", silent.local_addr().unwrap()), FUSE);
    command.env("HF_HUB_DOWNLOAD_TIMEOUT", "0.2");
    Run::of(&mut command).ends(1, &["cannot be reached", "200ms"]);
    run(&desk, &hub, FUSE).says(&[]);
    Run::of(command.args(["--adapter", "adapter"])).ends(0, &["org/base is the cached copy"]);
    desk.assert_fused("out", 2.0);
}

#[test]
fn the_timeout_is_for_silence_and_not_for_a_whole_download() {
    let (desk, hub) = desk_and_hub();
    hub.spoil(SHARD, [Mishap::Stall, Mishap::Trickle(Duration::from_secs(4))]);
    Run::of(aimed(&desk, &hub.endpoint, FUSE).env("HF_HUB_DOWNLOAD_TIMEOUT", "2"))
        .ends(0, &["model-1.safetensors: no answer for 2s"]);
    desk.assert_fused("out", 1.0);
    assert_eq!(hub.gets(SHARD).len(), 2);
}

#[test]
fn a_renamed_repository_is_followed() {
    let (desk, hub) = desk_and_hub();
    run(&desk, &hub, "fuse --model former/base --adapter adapter --output out").says(&[]);
    desk.assert_fused("out", 1.0);
}

/// Starts a run, and returns when it says that it waits for `SHARD`.
fn start_waiter(command: &mut Command) -> Child {
    let mut child = command.spawn().unwrap();
    let mut lines = BufReader::new(child.stderr.as_mut().unwrap()).lines();
    assert!(lines.any(|it| it.unwrap().contains(&format!("another process to fetch {SHARD}"))));
    child
}

#[test]
fn a_second_run_waits_for_a_download_and_does_not_repeat_it() {
    let ((desk, hub), barrier) = (desk_and_hub(), Arc::new(Barrier::new(2)));
    hub.spoil(SHARD, [Mishap::Pause(barrier.clone())]);
    let first = aimed(&desk, &hub.endpoint, FUSE).spawn().unwrap();
    barrier.wait();
    let line = FUSE.replace("--output out", "--output second");
    let second = start_waiter(&mut aimed(&desk, &hub.endpoint, &line));
    barrier.wait();
    for (child, output) in [(first, "out"), (second, "second")] {
        Run::from(child.wait_with_output().unwrap()).says(&[]);
        desk.assert_fused(output, 1.0);
    }
    assert_eq!(hub.gets(SHARD).len(), 1);
}

#[test]
fn another_process_is_waited_for_only_while_its_download_grows() {
    let (desk, hub) = desk_and_hub();
    let id = mock::etag(SHARD, &repos(&desk)[0].1.main[SHARD]);
    let create = |name: String| {
        desk.hub_home.write(&name, "");
        File::create(desk.hub_home.join(&name)).unwrap()
    };
    // These are the names that Python's client uses.
    let lock = create(format!("hub/.locks/models--org--base/{id}.lock"));
    let mut partial = create(format!("hub/models--org--base/blobs/{id}.1a2b3c4d.incomplete"));
    lock.lock().unwrap();
    let mut command = aimed(&desk, &hub.endpoint, FUSE);
    let waiter = start_waiter(command.env("HF_HUB_DOWNLOAD_TIMEOUT", "2"));
    for _ in 0..40 {
        partial.write_all(b".").unwrap();
        std::thread::sleep(Duration::from_millis(100));
    }
    assert_eq!(hub.gets(SHARD).len(), 0);
    Run::from(waiter.wait_with_output().unwrap()).says(&[]);
    desk.assert_fused("out", 1.0);
}

#[test]
fn what_a_killed_run_left_is_removed() {
    let ((desk, hub), barrier) = (desk_and_hub(), Arc::new(Barrier::new(2)));
    let partials = || {
        let blobs = fs::read_dir(cache(&desk).join("blobs")).unwrap().map(|it| it.unwrap().path());
        blobs.filter(|path| path.extension().is_some()).count()
    };
    hub.spoil(SHARD, [Mishap::Pause(barrier.clone())]);
    let mut killed = aimed(&desk, &hub.endpoint, FUSE).spawn().unwrap();
    barrier.wait();
    killed.kill().and_then(|()| killed.wait()).unwrap();
    barrier.wait();
    assert_eq!(partials(), 1);
    run(&desk, &hub, FUSE).says(&[]);
    assert_eq!(partials(), 0);
}
