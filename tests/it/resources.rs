//! Memory that runs out, and memory and threads that must not pile up.

use std::thread;

use lorafuse::mlx::{self, Array};
use lorafuse::{Adapter, Checkpoint, DType, ErrorKind, Fusion, HotSwap, Slot, Tensor};
use rustix::process::{Resource, Rlimit, setrlimit};
use serde_json::json;

use crate::support::*;

#[test]
fn memory_that_runs_out_is_an_error_and_the_library_goes_on() {
    alone(|| {
        let model = Model::llama(2, DType::BF16);
        let lora = Lora::on(&model, &["q_proj"], 3, 1);
        let (base, adapter) = (model.save(), lora.peft());
        let large = Folder::hollow(&[("w.weight", DType::BF16, &[1 << 15, 1 << 16])]);
        // Its first factor is read whole, and takes 4 GiB.
        let wide = Folder::hollow(&[("w.weight", DType::BF16, &[1, 1 << 20])]);
        let factors = Folder::hollow(&[
            ("w.lora_A.weight", DType::F32, &[1 << 10, 1 << 20]),
            ("w.lora_B.weight", DType::F32, &[1, 1 << 10]),
        ]);
        let factors = Adapter::open(factors.join("model.safetensors")).unwrap();

        let limit = Some((own_status("VmSize") << 10) + (1 << 30));
        setrlimit(Resource::As, Rlimit { current: limit, maximum: limit }).unwrap();
        for (base, fusion) in [(large, Fusion::new()), (wide, Fusion::new().adapter(&factors, 1.0))]
        {
            refused(fuse_with(&base, fusion.threads(2)), ErrorKind::OutOfMemory, &["4294967296"]);
        }
        let fusion = Fusion::new().threads(2).adapter(&Adapter::open(&adapter).unwrap(), 1.0);
        model.assert_fused(&fuse_with(&base, fusion).unwrap(), &lora.expected(&model, 1.0));
    });
}

#[test]
fn a_computation_is_refused_only_if_one_of_its_steps_does_not_fit() {
    alone(|| {
        let filled =
            |rows| Array::from_f32(&[1.0, 2.0], &[2, 1, 1])?.broadcast_to(&[2, rows, 1 << 12]);
        // Each result takes 64 MiB, and there is room for about six.
        let (step, wide) = (filled(1 << 11).unwrap().eval().unwrap(), filled(1 << 13).unwrap());
        let limit = Some((own_status("VmSize") << 10) + (400 << 20));
        setrlimit(Resource::As, Rlimit { current: limit, maximum: limit }).unwrap();

        let step = step.to_array().unwrap();
        let total = (1..12).fold(step.clone(), |total, _| total.add(&step).unwrap());
        let corner = total.slice(1, 5..6).and_then(|row| row.slice(2, 7..8)).unwrap();
        assert_eq!(corner.eval().unwrap().to_f32().unwrap(), [12.0, 24.0]);

        // The result is small, but the step before it takes 512 MiB.
        let sums = wide.concatenate(&wide, 1).and_then(|both| both.sum(1)).unwrap();
        refused(sums.eval(), ErrorKind::OutOfMemory, &["536870912"]);
    });
}

#[test]
fn freed_memory_is_kept_up_to_the_cache_limit_until_the_cache_is_cleared() {
    alone(|| {
        let bytes = vec![7; 64 << 20];
        let start = own_status("RssAnon");
        let kept_mib = || own_status("RssAnon").saturating_sub(start) >> 10;
        let use_and_free = || drop(Tensor::from_bytes(DType::U8, &[bytes.len()], &bytes).unwrap());
        mlx::set_cache_limit(1 << 30).unwrap();
        use_and_free();
        assert!(kept_mib() >= 60);
        mlx::clear_cache().unwrap();
        assert!(kept_mib() < 8);
        mlx::set_cache_limit(0).unwrap();
        use_and_free();
        assert!(kept_mib() < 8);
    });
}

#[test]
fn a_failure_in_any_workers_block_reaches_the_caller_and_the_next_call_works() {
    let model = Model::with(&[("w.weight", &[64, 1 << 15])], json!({}));
    let lora = Lora::new([("w", [64, 1 << 15])], 1, 3);
    let (adapter, sound) = (Adapter::open(lora.peft()).unwrap(), model.get("w.weight"));
    let fusion = Fusion::new().adapter(&adapter, 1.0).threads(4);
    let plan = fusion.plan(&model.map().catalog()).unwrap();
    for row in [0, 13, 40, 63] {
        let (mut spoiled, mut map) = (sound.clone(), model.map());
        spoiled.values[row << 15] = f64::NAN;
        map.insert("w.weight", spoiled.f32());
        refused(plan.fuse_into(&mut map), ErrorKind::NotFinite, &["the base's w.weight"]);
    }
    let mut map = model.map();
    plan.fuse_into(&mut map).unwrap();
    model.assert_fused(&map, &lora.expected(&model, 1.0));
}

#[test]
fn thousands_of_loads_and_swaps_on_short_lived_threads_leak_nothing() {
    alone(|| {
        let model = Model::with(&[("a.weight", &[64, 64]), ("b.weight", &[64, 64])], json!({}));
        let (base, adapter) = (model.save(), Lora::on(&model, &["a", "b"], 4, 1).peft());
        let checkpoint = Checkpoint::open(&base).unwrap();
        let mut slot = Slot::new(model.map());
        let mut rounds = |count| {
            let mut round = || {
                let fusion = Fusion::new().adapter(&Adapter::open(&adapter).unwrap(), 1.0);
                fusion.threads(3).plan(checkpoint.catalog()).unwrap().load(&checkpoint).unwrap();
                slot.load_adapter(adapter.path(), 2.0).unwrap();
                slot.load_adapter(adapter.path(), 3e38).unwrap_err();
            };
            (0..count).for_each(|_| thread::scope(|scope| scope.spawn(&mut round).join().unwrap()));
            let files = std::fs::read_dir("/proc/self/fd").unwrap().count();
            (own_status("RssAnon"), own_status("Threads"), files)
        };
        let (before, after) = (rounds(300), rounds(3000));
        // A leak of 350 bytes in each round would pass this mebibyte.
        assert!(after.0 < before.0 + 1024, "{before:?} grew to {after:?}");
        // A thread that has been joined may be counted for a moment longer.
        assert!(after.1 <= before.1 + 3 && after.2 == before.2, "{before:?} grew to {after:?}");
    });
}
