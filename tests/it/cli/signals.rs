//! Signals in the middle of writing.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command};
use std::time::Duration;

use lorafuse::DType;
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

use super::{Desk, FUSE, Run};
use crate::support::*;

const SLOW: &str = "fuse --model big --adapter adapter --output out --overwrite --dtype f32 --json";
const CLEAN: [&str; 4] = ["adapter", "base", "big", "out"];

/// A desk with an earlier output, and a model that takes a while: its extra shard is a hole.
fn desk() -> Desk {
    let desk = Desk::new();
    desk.run(FUSE).says(&[]);
    desk.put("big", &desk.model.save());
    let big = desk.folder.join("big");
    fs::rename(big.join("model.safetensors"), big.join("model-00001-of-00002.safetensors"))
        .unwrap();
    let filler = Folder::hollow(&[("filler.weight", DType::BF16, &[16384, 4096])]);
    fs::rename(filler.join("model.safetensors"), big.join("model-00002-of-00002.safetensors"))
        .unwrap();
    desk
}

fn signal(child: &Child, signal: Signal) {
    kill_process(Pid::from_child(child), signal).unwrap();
}

/// Starts the command, and freezes it as soon as it has begun to write.
fn frozen(desk: &Desk, command: &mut Command) -> Child {
    let is_begun =
        |name: &String| name.starts_with('.') && desk.folder.join(name).join("new").exists();
    let mut child = command.spawn().unwrap();
    while !desk.names().iter().any(is_begun) {
        assert!(child.try_wait().unwrap().is_none(), "{:?}", child.wait_with_output());
        std::thread::sleep(Duration::from_millis(1));
    }
    signal(&child, Signal::STOP);
    waitpid(Some(Pid::from_child(&child)), WaitOptions::UNTRACED).unwrap();
    child
}

#[test]
fn a_signal_leaves_everything_as_it_was_and_is_passed_on() {
    // If these tests run under `nohup`, a handler here gives children the default again.
    let always = std::sync::Arc::new(true.into());
    signal_hook::flag::register_conditional_default(Signal::HUP.as_raw(), always).unwrap();
    let desk = desk();
    let small = || ["adapter", "base", "out"].map(|name| snapshot(desk.folder.join(name)));
    let before = (small(), snapshot(desk.folder.join("big")));
    for sent in [Signal::INT, Signal::TERM, Signal::HUP] {
        let child = frozen(&desk, &mut desk.command(SLOW));
        signal(&child, sent);
        signal(&child, Signal::CONT);
        let output = child.wait_with_output().unwrap();
        assert_eq!(output.status.signal(), Some(sent.as_raw()), "{output:?}");
        assert_eq!(Run::from(output).kinds(), ["cancelled"]);
        assert_eq!(desk.names(), CLEAN);
    }
    assert!((small(), snapshot(desk.folder.join("big"))) == before);
}

#[test]
fn convert_cleans_up_too() {
    let desk = Desk::new();
    let names: Vec<_> = (0..32)
        .flat_map(|layer| {
            ["A", "B"].map(|it| format!("model.layers.{layer}.q_proj.lora_{it}.weight"))
        })
        .collect();
    let shapes = [[16, 4096], [4096, 16]].iter().cycle();
    let tensors: Vec<_> =
        names.iter().zip(shapes).map(|(name, shape)| (&**name, DType::BF16, &shape[..])).collect();
    let big = Folder::hollow(&tensors);
    fs::rename(big.join("model.safetensors"), big.join("adapter_model.safetensors")).unwrap();
    desk.put("big", &big);
    desk.put("out", &desk.lora.mlx());
    let before = snapshot(desk.folder.join("out"));

    let line = "convert --adapter big --to peft --output out --overwrite --json";
    let child = frozen(&desk, &mut desk.command(line));
    signal(&child, Signal::TERM);
    signal(&child, Signal::CONT);
    let output = child.wait_with_output().unwrap();
    assert_eq!(output.status.signal(), Some(Signal::TERM.as_raw()), "{output:?}");
    assert_eq!(Run::from(output).kinds(), ["cancelled"]);
    assert_eq!(desk.names(), CLEAN);
    assert!(snapshot(desk.folder.join("out")) == before);
}

#[test]
fn under_nohup_a_hangup_is_ignored() {
    let desk = desk();
    let mut command = desk.program("nohup");
    let child = frozen(&desk, command.arg(env!("CARGO_BIN_EXE_lorafuse")).args(SLOW.split(' ')));
    signal(&child, Signal::HUP);
    signal(&child, Signal::CONT);
    Run::from(child.wait_with_output().unwrap()).says(&[]);
    assert!(desk.folder.join("out/model-00002-of-00002.safetensors").exists());
}

#[test]
fn the_next_run_reclaims_a_killed_runs_folder_and_not_a_living_ones() {
    let desk = desk();
    let mut child = frozen(&desk, &mut desk.command(SLOW));
    let with_leftover = desk.names();
    assert_eq!(with_leftover[1..], CLEAN);
    let alongside = desk.run("fuse --model base --adapter adapter:2 --output out --overwrite");
    signal(&child, Signal::KILL);
    child.wait().unwrap();
    alongside.says(&[]);
    assert_eq!(desk.names(), with_leftover);
    desk.assert_fused("out", 2.0);

    desk.run(&format!("{FUSE} --overwrite")).says(&[]);
    assert_eq!(desk.names(), CLEAN);
    desk.assert_fused("out", 1.0);
}
