//! Fetching through the library, as a front end other than the command does it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::{env, thread};

use lorafuse::{ErrorKind, Event, ExportOptions, Fusion, Inputs, Need, Source};

use super::mock::Mishap;
use super::*;

const IS_CHILD: &str = "LORAFUSE_TEST_FRONT_END";

/// The hub's settings are variables, so `front_end` runs in a second copy of the calling test.
/// The first copy prepares the desk and the hub, and gets them back once the second has passed.
fn with_hub(prepare: impl Fn(&Desk, &MockHub), front_end: impl Fn()) -> Option<(Desk, MockHub)> {
    if env::var_os(IS_CHILD).is_some() {
        front_end();
        return None;
    }
    let (desk, hub) = desk_and_hub();
    prepare(&desk, &hub);
    let like = aimed(&desk, &hub.endpoint, "fuse");
    let mut child = Command::new(env::current_exe().unwrap());
    for (name, value) in like.get_envs() {
        match value {
            Some(value) => child.env(name, value),
            None => child.env_remove(name),
        };
    }
    child.current_dir(like.get_current_dir().unwrap()).env(IS_CHILD, "1");
    let output = child.args(["--exact", thread::current().name().unwrap()]).output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(text.contains("ok. 1 passed"), "{text}");
    Some((desk, hub))
}

fn base() -> Source {
    Source::parse("org/base").unwrap()
}

/// Inputs that are cancelled by the first event that passes the test.
fn cancelled_by(test: impl Fn(&Event) -> bool + Send + Sync + 'static) -> Inputs {
    let flag = Arc::new(AtomicBool::new(false));
    let inputs = Inputs::new().cancel_on(flag.clone());
    inputs.on_event(move |event| _ = flag.fetch_or(test(event), Ordering::Relaxed))
}

#[test]
fn the_declared_base_is_fetched_with_a_note_and_progress() {
    let declare = |desk: &Desk, _: &MockHub| {
        desk.edit("adapter/adapter_config.json", "base_model_name_or_path", "org/base");
    };
    let front_end = || {
        let events = Arc::new(Mutex::new(Vec::new()));
        let seen = events.clone();
        let mut inputs = Inputs::new().on_event(move |it| seen.lock().unwrap().push(it.clone()));
        let (adapter, scale) = Source::parse_scaled("adapter:0.5").unwrap();
        inputs.add_adapter(&adapter, scale).unwrap();
        let source = inputs.declared_base().unwrap();
        let base = inputs.open_model(&source, &Need::weights()).unwrap();
        let plan = inputs.plan(Fusion::new(), &source, base.catalog()).unwrap();
        plan.export(&base, "out", &ExportOptions::new()).unwrap();

        let events = events.lock().unwrap();
        let [Event::Note(note), .., Event::Fetching(last), Event::Idle] = &events[..] else {
            panic!("{events:?}");
        };
        assert!(note.contains("declared base, org/base"));
        assert!(last.total_bytes() > 0 && last.done_bytes() == last.total_bytes());
    };
    if let Some((desk, _)) = with_hub(declare, front_end) {
        desk.assert_fused("out", 0.5);
    }
}

#[test]
fn a_model_of_headers_is_never_read_as_zeros() {
    let front_end = || {
        let mut inputs = Inputs::new();
        let base = inputs.open_model(&base(), &Need::headers()).unwrap();
        let plan = Fusion::new().plan(base.catalog()).unwrap();
        let exported = plan.export(&base, "out", &ExportOptions::new());
        for error in [plan.load(&base).unwrap_err(), exported.unwrap_err()] {
            assert!(error.to_string().contains("only the headers of org/base"), "{error}");
        }
    };
    if let Some((desk, _)) = with_hub(|_, _| {}, front_end) {
        assert!(!desk.folder.join("out").exists());
    }
}

#[test]
fn cancelling_stops_a_transfer_and_leaves_no_part_of_it() {
    let front_end = || {
        let mut inputs =
            cancelled_by(|event| matches!(event, Event::Fetching(it) if it.done_bytes() > 0));
        let error = inputs.open_model(&base(), &Need::weights()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Cancelled);
    };
    if let Some((desk, hub)) = with_hub(|_, _| {}, front_end) {
        assert_eq!(hub.take_downloads().len(), 1);
        assert_eq!(fs::read_dir(cache(&desk).join("blobs")).unwrap().count(), 0);
    }
}

#[test]
fn cancelling_ends_the_wait_before_a_retry() {
    let spoil = |_: &Desk, hub: &MockHub| hub.spoil(SHARD, [Mishap::Hangup]);
    let front_end = || {
        let mut inputs = cancelled_by(|event| matches!(event, Event::Note(_)));
        let error = inputs.open_model(&base(), &Need::weights()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Cancelled);
    };
    if let Some((desk, hub)) = with_hub(spoil, front_end) {
        assert!(hub.gets(SHARD).len() <= 1);
        assert_shard_not_cached(&desk);
    }
}
