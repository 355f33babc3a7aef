//! The command on 64 threads.

use lorafuse::DType;

use super::{Desk, FUSE};
use crate::support::Model;

/// A model with enough tensors that all 64 threads are started.
fn desk() -> Desk {
    Desk::of(Model::llama(12, DType::F32))
}

#[test]
fn a_small_address_space_gets_fewer_threads() {
    let desk = desk();
    for (kibibytes, threads) in [(400_000, 1), (600_000, 2), (900_000, 3)] {
        let line = format!("{FUSE} --overwrite --threads 64 --verbose");
        desk.run_under(&format!("-v {kibibytes}"), &line)
            .ends(0, &[&format!("threads={threads} ")]);
        desk.assert_fused("out", 1.0);
    }
}

#[test]
#[ignore = "takes minutes"]
fn five_thousand_runs_are_clean() {
    let desk = desk();
    desk.run(FUSE).says(&[]);
    desk.assert_fused("out", 1.0);
    let read = || std::fs::read(desk.folder.join("out/model.safetensors")).unwrap();
    let expected = read();
    for _ in 0..5000 {
        desk.run(&format!("{FUSE} --overwrite --threads 64")).says(&[]);
        assert!(read() == expected);
    }
}
