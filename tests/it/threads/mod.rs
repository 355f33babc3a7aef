//! Many threads at once. MLX crashes if a stream is made while another thread evaluates.

use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{env, fs, thread};

use lorafuse::mlx::Array;
use lorafuse::{Adapter, DType, Fusion};

use crate::support::*;

/// Runs the calling test in a process with `window.c` preloaded.
fn with_the_window_open(test: impl FnOnce()) {
    let scratch = Folder::new();
    let preload = |command: &mut Command| {
        let (library, log) = (scratch.join("window.so"), scratch.join("log"));
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/it/threads/window.c");
        let mut compiler = Command::new("cc");
        compiler.args(["-shared", "-fPIC", source, "-o"]).arg(&library);
        assert!(compiler.status().unwrap().success());
        fs::write(&log, "").unwrap();
        command.env("LD_PRELOAD", library).env("STREAM_LOG", log);
    };
    alone_with(preload, test);
}

/// For each stream that has been made, how often MLX had looked up an encoder by then.
fn streams_made() -> Vec<usize> {
    let log = fs::read_to_string(env::var("STREAM_LOG").unwrap()).unwrap();
    log.lines().map(|line| line.parse().unwrap()).collect()
}

fn square(value: f32) -> f32 {
    let array = Array::from_f32(&[value], &[1]).unwrap();
    array.multiply(&array).unwrap().eval().unwrap().to_f32().unwrap()[0]
}

#[test]
fn fusions_on_64_threads_make_no_stream_even_when_several_run_at_once() {
    with_the_window_open(|| {
        let model = Model::llama(12, DType::F32);
        let lora = Lora::on(&model, &["q_proj", "k_proj", "v_proj", "o_proj"], 3, 1);
        let (base, adapter) = (model.save(), Adapter::open(lora.peft()).unwrap());
        let fusion = Fusion::new().adapter(&adapter, 1.0).threads(64);
        let expected = lora.expected(&model, 1.0);
        let fuse = || model.assert_fused(&fuse_with(&base, fusion.clone()).unwrap(), &expected);
        thread::scope(|scope| (0..3).for_each(|_| drop(scope.spawn(fuse))));
        assert_eq!(streams_made().len(), 0);

        // An evaluation does make one, which shows that it would have been seen.
        assert_eq!(square(3.0), 9.0);
        assert_eq!(streams_made().len(), 1);
    });
}

#[test]
fn no_stream_is_made_while_another_thread_evaluates() {
    const THREADS: usize = 16;
    with_the_window_open(|| {
        let started = AtomicUsize::new(0);
        let evaluate = |value: f32| {
            assert_eq!(square(value), value * value);
            started.fetch_add(1, Ordering::SeqCst);
            while started.load(Ordering::SeqCst) < THREADS {
                assert_eq!(square(value), value * value);
            }
        };
        thread::scope(|scope| {
            // Each thread starts once all the earlier ones are evaluating.
            for number in 0..THREADS {
                let thread = scope.spawn(move || evaluate(number as f32));
                while started.load(Ordering::SeqCst) <= number {
                    assert!(!thread.is_finished() || started.load(Ordering::SeqCst) == THREADS);
                    thread::yield_now();
                }
            }
        });
        let made = streams_made();
        assert!(made.len() == THREADS && made[THREADS - 1] >= THREADS - 1, "{made:?}");
    });
}
