//! Progress, cancelling, prepared swaps and limits on modules.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, RwLock};

use lorafuse::*;

use crate::support::*;

type Seen = Arc<Mutex<Vec<(u64, u64)>>>;

/// Options that note each report of progress, and cancel at the one of this number.
fn watching(last: usize) -> (RunOptions, Seen) {
    let (seen, flag) = (Seen::default(), Arc::new(AtomicBool::new(last == 0)));
    let shared = seen.clone();
    let options = RunOptions::new().cancel_on(flag.clone()).progress(move |progress| {
        let mut seen = shared.lock().unwrap();
        seen.push((progress.done_bytes(), progress.total_bytes()));
        flag.fetch_or(seen.len() == last, Ordering::Relaxed);
    });
    (options, seen)
}

#[test]
fn every_long_call_reports_progress_and_stops_when_cancelled() {
    let model = Model::llama(4, DType::F32);
    let (folder, output) = (model.save(), Folder::new());
    let adapter = Adapter::open(Lora::on(&model, &["q_proj"], 2, 2).peft()).unwrap();
    let base = Checkpoint::open(&folder).unwrap();
    let plan = Fusion::new().threads(1).adapter(&adapter, 1.0).plan(base.catalog()).unwrap();
    plan.export(&base, output.join("out"), &ExportOptions::new()).unwrap();
    let fused = Checkpoint::open(output.join("out")).unwrap();
    let slot = Slot::with_options(model.map(), Fusion::new().threads(1)).unwrap();

    let fuse_into = |options: &RunOptions| {
        let mut map = model.map();
        let outcome = plan.fuse_into_with(&mut map, options);
        outcome.map(drop).inspect_err(|_| assert_same(&map, &model.map()))
    };
    let allocate = |tensor: &TensorInfo| Ok(vec![0; tensor.byte_len()]);
    let all = model.tensors.values().map(|tensor| tensor.bytes().len() as u64).sum();
    let changed = (4 * HIDDEN * HIDDEN * 4) as u64;
    type Call<'a> = &'a dyn Fn(&RunOptions) -> Result<()>;
    let calls: [(Call, u64); 5] = [
        (&|options| plan.load_with(&base, options).map(drop), all),
        (&|options| plan.load_into(&base, options, allocate).map(drop), all),
        (&|options| plan.verify_with(&base, &fused, options).map(drop), all),
        (&fuse_into, changed),
        (&|options| slot.prepare(&adapter, 1.0, options).map(drop), changed),
    ];
    for (call, total) in calls {
        let (options, seen) = watching(usize::MAX);
        call(&options).unwrap();
        let seen = seen.lock().unwrap().clone();
        assert!(seen.len() > 3 && seen.is_sorted() && seen.iter().all(|seen| seen.1 == total));
        assert_eq!(seen.last(), Some(&(total, total)));
        // Even at the last report, the caller is told that nothing happened.
        for last in [0, 2, seen.len()] {
            let (options, seen) = watching(last);
            refused(call(&options), ErrorKind::Cancelled, &["nothing was changed"]);
            assert_eq!(seen.lock().unwrap().len(), last);
        }
    }
}

#[test]
fn a_swap_is_prepared_beside_a_request_and_committed_without_work() {
    let model = Model::llama(2, DType::BF16);
    let loras = [Lora::on(&model, &["q_proj"], 2, 2), Lora::on(&model, &["v_proj"], 3, 3)];
    let [one, other] = loras.each_ref().map(|lora| Adapter::open(lora.peft()).unwrap());
    let slot = RwLock::new(Slot::new(model.map()));
    slot.write().unwrap().swap(&one, 1.0).unwrap();

    let request = slot.read().unwrap();
    let prepare = || slot.read().unwrap().prepare(&other, -0.5, &RunOptions::new()).unwrap();
    let prepared = std::thread::scope(|scope| scope.spawn(prepare).join().unwrap());
    model.assert_fused(request.weights(), &loras[0].expected(&model, 1.0));
    drop(request);

    let places = |map: &WeightMap| Vec::from_iter(map.iter().map(|(_, it)| it.bytes().as_ptr()));
    let (mut slot, ready) = (slot.into_inner().unwrap(), places(prepared.weights()));
    let previous = slot.commit(prepared).unwrap();
    assert_eq!(places(slot.weights()), ready);
    model.assert_fused(slot.weights(), &loras[1].expected(&model, -0.5));
    assert_eq!(slot.active_adapter().unwrap().unwrap().scale(), -0.5);

    slot.commit(previous).unwrap();
    model.assert_fused(slot.weights(), &loras[0].expected(&model, 1.0));
}

#[test]
fn a_slot_takes_a_swap_from_its_clone_and_from_no_other() {
    let model = Model::llama(1, DType::F32);
    let lora = Lora::on(&model, &["q_proj"], 2, 2);
    let adapter = Adapter::open(lora.peft()).unwrap();
    let prepare = |slot: Slot| slot.prepare(&adapter, 1.0, &RunOptions::new()).unwrap();
    let mut slot = Slot::new(model.map());
    let foreign = prepare(Slot::new(Model::llama(2, DType::F32).map()));
    refused(slot.commit(foreign), ErrorKind::InvalidArgument, &["another slot"]);
    assert_same(slot.weights(), &model.map());

    let previous = slot.commit(prepare(slot.clone())).unwrap();
    model.assert_fused(slot.weights(), &lora.expected(&model, 1.0));
    assert_same(previous.weights(), &model.map());
}

#[test]
fn an_adapter_that_leaves_the_allowed_modules_is_refused_by_name() {
    let model = Model::llama(2, DType::F32);
    let attention = Fusion::new().allow_modules(|module| module.contains(".self_attn."));
    let mut slot = Slot::with_options(model.map(), attention).unwrap();
    let within = Lora::on(&model, &["q_proj", "v_proj"], 2, 2);
    slot.load_adapter(within.peft().path(), 1.0).unwrap();

    let mut beyond = Draft::peft(serde_json::json!({"modules_to_save": ["norm", "score"]}));
    beyond.linear("model.layers.0.self_attn.q_proj", [HIDDEN, HIDDEN]);
    beyond.linear("model.layers.1.mlp.up_proj", [21, HIDDEN]);
    beyond.add("model.norm.weight", &[HIDDEN]);
    beyond.add("score.weight", &[2, HIDDEN]);
    let error = slot.load_adapter(beyond.save().path(), 1.0).unwrap_err();
    let subjects: Vec<_> = error.problems().iter().filter_map(Problem::subject).collect();
    assert_eq!(
        subjects,
        ["model.layers.1.mlp.up_proj.weight", "model.norm.weight", "score.weight"]
    );
    assert_eq!(error.kind(), ErrorKind::Limit);
    model.assert_fused(slot.weights(), &within.expected(&model, 1.0));
}

#[test]
fn the_limit_sees_the_bases_names_and_what_tying_reaches() {
    let plan = |model: &Model, adapter: Folder, allowed: &'static str| {
        let fusion = Fusion::new().adapter(&Adapter::open(adapter).unwrap(), 1.0);
        fusion.allow_modules(move |module| module == allowed).plan(&model.map().catalog())
    };
    let lora = Lora::new([("transformer.h.0.attn.c_proj", [HIDDEN, HIDDEN])], 2, 2);
    plan(&Model::gpt2(1), lora.peft(), "h.0.attn.c_proj").unwrap();
    refused(
        plan(&Model::gpt2(1), lora.peft(), "transformer.h.0.attn.c_proj"),
        ErrorKind::Limit,
        &[],
    );

    let mut model = Model::llama(1, DType::F32);
    let table = Lora::new([("model.embed_tokens", [HIDDEN, VOCABULARY])], 2, 2);
    plan(&model, table.mlx(), "model.embed_tokens").unwrap();
    model.config["tie_word_embeddings"] = true.into();
    refused(plan(&model, table.mlx(), "model.embed_tokens"), ErrorKind::Limit, &["lm_head.weight"]);
}

const _: () = {
    const fn is_shareable<T: Send + Sync>() {}
    is_shareable::<(Fused<Vec<u8>>, Layers, RunOptions, Swap, TensorInfo)>();
};
