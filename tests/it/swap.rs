//! Changing the adapter of a loaded model.

use lorafuse::{DType, ErrorKind, Fusion, HotSwap, ScaleSource, Slot};

use crate::support::*;

#[test]
fn an_engine_that_implements_nothing_says_so() {
    struct Engine;
    impl HotSwap for Engine {}
    refused(Engine.load_adapter("any".as_ref(), 1.0), ErrorKind::Unsupported, &[]);
    refused(Engine.unload_adapter(), ErrorKind::Unsupported, &[]);
    refused(Engine.active_adapter(), ErrorKind::Unsupported, &[]);
}

#[test]
fn a_thousand_swaps_leave_no_trace() {
    let model = Model::llama(1, DType::BF16);
    let one = Lora::on(&model, &["q_proj"], 2, 2);
    let other = Lora::on(&model, &["q_proj", "v_proj"], 3, 3);
    let (folders, mut slot) = ([one.peft(), other.mlx()], Slot::new(model.map()));
    for swap in 0..1000 {
        slot.load_adapter(folders[swap % 2].path(), 0.3 + swap as f64 / 500.0).unwrap();
    }
    slot.load_adapter(folders[0].path(), -0.5).unwrap();
    model.assert_fused(slot.weights(), &one.expected(&model, -0.5));
    slot.unload_adapter().unwrap();
    assert_same(slot.weights(), &model.map());
    assert_eq!(slot.active_adapter().unwrap(), None);
}

#[test]
fn a_failed_load_leaves_the_previous_adapter_or_none() {
    let model = Model::llama(2, DType::F16);
    let good = Lora::on(&model, &["q_proj"], 2, 2).peft();
    let foreign = Lora::on(&Model::llama(3, DType::F16), &["v_proj"], 2, 2).peft();
    let mut slot = Slot::new(model.map());
    for _ in 0..2 {
        let (before, active) = (slot.weights().clone(), slot.active_adapter().unwrap());
        refused(slot.load_adapter(&good.join("absent"), 1.0), ErrorKind::NotFound, &[]);
        refused(slot.load_adapter(foreign.path(), 1.0), ErrorKind::Mismatch, &[]);
        refused(slot.load_adapter(good.path(), f64::NAN), ErrorKind::NotFinite, &[]);
        // Only arithmetic shows that this overflows F16.
        refused(slot.load_adapter(good.path(), 1e9), ErrorKind::NotFinite, &["q_proj"]);
        assert_same(slot.weights(), &before);
        assert_eq!(slot.active_adapter().unwrap(), active);
        slot.load_adapter(good.path(), 1.0).unwrap();
    }
}

#[test]
fn the_info_describes_the_active_adapter_and_only_its_targets_are_held_twice() {
    let model = Model::llama(1, DType::F32);
    let lora = Lora::on(&model, &["v_proj"], 3, 2);
    let mut config = lora.peft_config();
    config["base_model_name_or_path"] = "some/other-model".into();
    config["revision"] = "v2".into();
    let (adapter, mut slot) = (Folder::peft(&lora.peft_tensors(), &config), Slot::new(model.map()));
    slot.load_adapter(adapter.path(), -2.0).unwrap();

    let info = slot.active_adapter().unwrap().unwrap();
    assert_eq!((info.path(), info.scale(), info.ranks()), (Some(adapter.path()), -2.0, vec![3]));
    assert_eq!(info.scale_source(), Some(ScaleSource::Config));
    assert_eq!((info.base_model(), info.base_revision()), (Some("some/other-model"), Some("v2")));
    let modules: Vec<_> = info.targets().iter().map(|target| target.module()).collect();
    assert_eq!(modules, ["model.layers.0.self_attn.v_proj"]);
    for (name, tensor) in slot.weights().iter() {
        let is_shared = tensor.bytes().as_ptr() == model.tensors[name].bytes().as_ptr();
        assert_eq!(is_shared, !name.ends_with("v_proj.weight"), "{name}");
    }
}

#[test]
fn an_unusable_config_fails_only_the_adapter_that_needs_it() {
    let model = Model::llama(1, DType::F32).tied();
    let base = model.save();
    base.write("config.json", "{ not JSON");
    let mut slot = Slot::new(fuse_with(&base, Fusion::new()).unwrap());
    let plain = Lora::on(&model, &["q_proj"], 2, 2);
    slot.load_adapter(plain.peft().path(), 1.0).unwrap();
    let head = Lora::new([("lm_head", [VOCABULARY, HIDDEN])], 2, 3).peft();
    refused(slot.load_adapter(head.path(), 1.0), ErrorKind::InvalidCheckpoint, &["config.json"]);
    model.assert_fused(slot.weights(), &plain.expected(&model, 1.0));
}

#[test]
fn a_slots_options_have_no_adapter_and_no_conversion() {
    let model = Model::llama(1, DType::F32);
    let adapter = lorafuse::Adapter::open(Lora::on(&model, &["q_proj"], 2, 1).peft()).unwrap();
    let slot = |options| Slot::with_options(model.map(), options);
    let options = lorafuse::Fusion::new;
    refused(slot(options().adapter(&adapter, 1.0)), ErrorKind::InvalidArgument, &["`swap`"]);
    refused(slot(options().dtype(DType::F16)), ErrorKind::InvalidArgument, &["cannot convert"]);

    let mut slot = slot(options().threads(1)).unwrap();
    refused(slot.swap(&adapter, 1e39), ErrorKind::NotFinite, &["scale is 1e39"]);
    slot.swap(&adapter, 1.0).unwrap();
    assert_same(&slot.into_base(), &model.map());
}
