//! Downloads from Xet, which is how the real hub serves weights.

use std::time::Duration;

use super::mock::{Mishap, xet_hash};
use super::*;

/// A desk, a hub that has its model in Xet, and the path of the block that holds `SHARD`.
fn with_xet() -> (Desk, MockHub, String) {
    let desk = Desk::new();
    let [(name, mut base), adapter] = repos(&desk);
    base.has_xet = true;
    let block = format!("/xorbs/{}", xet_hash(&base.main[SHARD]));
    (desk, MockHub::start([(name, base), adapter]), block)
}

#[test]
fn weights_come_from_xet_and_their_headers_do_not_need_it() {
    let (desk, hub, block) = with_xet();
    run(&desk, &hub, "check --model org/base --adapter adapter").says(&[]);
    assert_eq!(hub.gets("/xorbs/").len(), 0);
    run(&desk, &hub, FUSE).says(&[]);
    desk.assert_fused("out", 1.0);
    assert_eq!(hub.gets(&block).len(), 1);
    assert!(!hub.take_downloads().iter().any(|name| name.contains("/model-")));
}

#[test]
fn xet_can_be_turned_off() {
    let (desk, hub, _) = with_xet();
    Run::of(aimed(&desk, &hub.endpoint, FUSE).env("HF_HUB_DISABLE_XET", "1")).says(&[]);
    desk.assert_fused("out", 1.0);
    assert_eq!(hub.gets("xet-read-token").len(), 0);
}

#[test]
fn wrong_bytes_from_xet_are_refused() {
    let (desk, hub, block) = with_xet();
    hub.spoil(&block, vec![Mishap::Flip; 3]);
    run(&desk, &hub, FUSE).ends(1, &[SHARD, "SHA-256"]);
    assert_shard_not_cached(&desk);
    run(&desk, &hub, FUSE).ends(0, &["SHA-256", "trying again"]);
    desk.assert_fused("out", 1.0);
}

#[test]
fn a_xet_download_that_falls_silent_is_given_up_on() {
    let (desk, hub, block) = with_xet();
    hub.spoil(&block, vec![Mishap::Stall; 100]);
    Run::of(aimed(&desk, &hub.endpoint, FUSE).env("HF_HUB_DOWNLOAD_TIMEOUT", "2"))
        .ends(1, &["cannot fetch model-1.safetensors of org/base: no answer for 2s"]);
    assert_eq!(hub.gets(&block).len(), 2);
    assert_shard_not_cached(&desk);
}

#[test]
fn a_block_that_takes_longer_than_the_timeout_to_arrive_is_not_silence() {
    let (desk, hub, block) = with_xet();
    hub.spoil(&block, vec![Mishap::Trickle(Duration::from_secs(4)); 2]);
    Run::of(aimed(&desk, &hub.endpoint, FUSE).env("HF_HUB_DOWNLOAD_TIMEOUT", "2")).says(&[]);
    desk.assert_fused("out", 1.0);
}
