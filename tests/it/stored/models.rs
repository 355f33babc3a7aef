//! Whole models: their files, their stages, and what `verify` says of them.

use lorafuse::{Checkpoint, ExportOptions, FindingKind, Report, SaveOptions, Stage, Tensor};

use super::*;
use crate::verify::{assert_finds, verify};

pub fn export(base: &Folder, adapter: &Folder, fusion: Fusion, out: &Folder) -> Report {
    let (base, adapter) = (Checkpoint::open(base).unwrap(), Adapter::open(adapter).unwrap());
    let plan = fusion.adapter(&adapter, 1.0).plan(base.catalog()).unwrap();
    plan.export(&base, out.join("out"), &ExportOptions::new()).unwrap()
}

#[test]
fn exports_loads_stages_and_maps_agree_and_verify() {
    for layout in layouts::all(SMALL) {
        let (model, adapter) = (model_of(&layout, &[Q, OTHER]), lora(SMALL, 0.1).peft());
        // The tensors of one weight lie in both shards.
        let base = Folder::sharded(&model.tensors, &model.config, |name| name.len() % 2);
        for dequantize in [false, true] {
            let (fusion, out) = (|| Fusion::new().dequantize(dequantize), Folder::new());
            let loaded = fused(&model, &adapter, fusion().threads(1)).unwrap();
            export(&base, &adapter, fusion().threads(3), &out);
            assert_same(&read_model(out.join("out")), &loaded);
            assert_finds(&verify(&model, &adapter, out.join("out")), &[]);

            let stage = fused(&model, &adapter, fusion().stage(Stage::layers(0..1))).unwrap();
            let own = loaded.iter().filter(|(name, _)| name.starts_with(Q));
            assert_same(&stage, &own.map(|(name, tensor)| (name, tensor.clone())).collect());

            let mut map = model.map();
            let plan =
                fusion().adapter(&Adapter::open(&adapter).unwrap(), 1.0).plan(&map.catalog());
            plan.unwrap().fuse_into(&mut map).unwrap();
            assert_same(&map, &loaded);
        }
    }
}

#[test]
fn verify_finds_a_missing_update_and_a_changed_bystander() {
    for layout in layouts::all(SMALL) {
        let (model, adapter) = (model_of(&layout, &[Q, OTHER]), lora(SMALL, 0.1).peft());
        let result = fused(&model, &adapter, Fusion::new()).unwrap();
        // The right update, in the wrong layer.
        let mut swapped = model.clone();
        for (ending, _) in &layout.parts {
            swapped.tensors.insert(
                format!("{OTHER}{ending}"),
                result.get(&format!("{Q}{ending}")).unwrap().clone(),
            );
        }
        let verification = verify(&model, &adapter, swapped.save());
        let mut found: Vec<_> =
            verification.findings().iter().map(|it| (it.subject(), it.kind())).collect();
        found.sort_by_key(|(subject, _)| *subject);
        let keys = [Q, OTHER].map(|module| format!("{module}.weight"));
        let expected =
            [(&*keys[0], FindingKind::MissingUpdate), (&*keys[1], FindingKind::ChangedBystander)];
        assert_eq!(found, expected, "{}", layout.name);
    }
}

#[test]
fn a_dense_result_has_no_trace_of_the_quantization() {
    let mut model = model_of(&layouts::gptq(SMALL, 4, json!({})), &[Q, OTHER]);
    let scale = format!("{Q}.input_scale");
    model.tensors.insert(scale.clone(), Random(1).array(&[1], 1.0).f32());
    let base =
        Folder::sharded(&model.tensors, &model.config, |name| usize::from(!name.starts_with(Q)));
    base.write("quantize_config.json", "{}");
    let adapter = lora(SMALL, 0.1).peft();
    for dequantize in [false, true] {
        let out = Folder::new();
        export(&base, &adapter, Fusion::new().dequantize(dequantize), &out);
        let places = &read_json(out.join("out/model.safetensors.index.json"))["weight_map"];
        let traces = [
            out.join("out/quantize_config.json").exists(),
            read_json(out.join("out/config.json")).get("quantization_config").is_some(),
            places.get(&scale).is_some(),
        ];
        assert_eq!(traces, [!dequantize; 3]);
        assert_finds(&verify(&model, &adapter, out.join("out")), &[]);
        // Each weight stays in its shard.
        let ending = if dequantize { "weight" } else { "qweight" };
        assert_ne!(places[format!("{Q}.{ending}")], places[format!("{OTHER}.{ending}")]);
    }
}

#[test]
fn rescaled_inputs_get_a_warning_unless_the_adapter_declares_this_base() {
    let recipe = "stage:\n  modifiers:\n    SmoothQuantModifier: {}\n";
    for (layout, recipe, method) in [
        (layouts::awq(SMALL), "", Some("AWQ")),
        (layouts::int8_by_channel(SMALL, true), recipe, Some("SmoothQuant")),
        (layouts::int8_by_channel(SMALL, true), "GPTQModifier", None),
    ] {
        let (saved, parent) = (model_of(&layout, &[Q]).save(), Folder::new());
        for (name, bytes) in snapshot(saved.write("recipe.yaml", recipe)) {
            parent.write(&format!("Tiny-1B-AWQ/{name}"), bytes);
        }
        let base = Checkpoint::open(parent.join("Tiny-1B-AWQ")).unwrap();
        for (declared, is_this) in [("org/Tiny-1B", false), ("org/Tiny-1B-AWQ", true)] {
            let lora = lora(SMALL, 0.1);
            let config = merged(lora.peft_config(), json!({"base_model_name_or_path": declared}));
            let adapter = Folder::peft(&lora.peft_tensors(), &config);
            let plan =
                Fusion::new().adapter(&Adapter::open(&adapter).unwrap(), 1.0).plan(base.catalog());
            let warnings = plan.unwrap().report().warnings().join("\n");
            let warned = ["AWQ", "SmoothQuant"]
                .into_iter()
                .find(|it| warnings.contains(&format!("{it} rescaled")));
            assert_eq!(warned, method.filter(|_| !is_this), "{warnings}");
        }
    }
}

#[test]
fn each_weight_is_listed_once_with_its_format() {
    for (layout, expected) in [
        (layouts::awq(SMALL), ("awq", 4, 32)),
        (layouts::bitsandbytes(SMALL, "nf4", true, DType::U8), ("nf4", 4, 64)),
        (layouts::fp8(SMALL, [32, 64], DType::F32), ("fp8", 8, 2048)),
    ] {
        let catalog = model_of(&layout, &[Q, OTHER]).map().catalog();
        let formats = catalog.quantized_weights().unwrap();
        let formats: Vec<_> =
            formats.values().map(|it| (it.mode(), it.bits(), it.group_size())).collect();
        assert_eq!(formats, [expected; 2]);
    }
}

#[test]
fn the_targets_decide_between_groups_that_both_fit() {
    let shape = [96, 64];
    let (mut layout, lora) = (layouts::fp8(shape, [48, 64], DType::F32), lora(shape, 0.1));
    layout.parts[1].0 = ".weight_scale";
    let group = |target: &str, rows: usize| json!({"targets": [target], "weights": {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [rows, 64]}});
    let mut with_target = |target: &str| {
        let groups = json!({"a": group("re:.*mlp", 64), "b": group(target, 48)});
        layout.settings = json!({"quant_method": "compressed-tensors", "config_groups": groups});
        model_of(&layout, &[Q])
    };
    let (named, unnamed) = (with_target("re:.*q_proj$"), with_target("Linear"));
    let result = fused(&named, &lora.peft(), Fusion::new().dequantize(true)).unwrap();
    let want = decode(&layout, &named.map(), Q, shape).0.plus(1.0, &lora.update(Q));
    assert_rounded(result.get(&format!("{Q}.weight")).unwrap(), &want);
    refused(
        fused(&unnamed, &lora.peft(), Fusion::new()),
        lorafuse::ErrorKind::Unsupported,
        &["targets do not decide"],
    );
}

#[test]
fn verify_is_not_satisfied_by_a_grid_that_would_excuse_any_value() {
    let layout = layouts::int8_by_channel(SMALL, true);
    let (model, adapter) = (model_of(&layout, &[Q]), lora(SMALL, 0.1).peft());
    let (mut coarse, key) = (model.clone(), format!("{Q}.weight"));
    let codes = Tensor::from_bytes(DType::I8, &SMALL, &vec![0; SMALL[0] * SMALL[1]]).unwrap();
    coarse.tensors.insert(key.clone(), codes);
    coarse.tensors.insert(format!("{key}_scale"), Nd::from_fn(SMALL[0], 1, |_, _| 50.0).f32());
    assert_finds(&verify(&model, &adapter, coarse.save()), &[(FindingKind::WrongValues, &key)]);
}

#[test]
fn verify_finds_a_dense_result_whose_config_still_says_quantized() {
    let (model, adapter) = (model_of(&layouts::awq(SMALL), &[Q]), lora(SMALL, 0.1).peft());
    let dense = fused(&model, &adapter, Fusion::new().dequantize(true)).unwrap();
    let mut stale = model.clone();
    stale.tensors = dense.iter().map(|(name, tensor)| (name.into(), tensor.clone())).collect();
    let expected = [(FindingKind::WrongConfig, "quantization_config")];
    assert_finds(&verify(&model, &adapter, stale.save()), &expected);
}

#[test]
fn dequantizing_a_map_removes_the_scales_of_activations() {
    let mut model = model_of(&layouts::awq(SMALL), &[Q]);
    model.tensors.insert(format!("{Q}.input_scale"), Random(1).array(&[1], 1.0).f32());
    let mut map = model.map();
    let fusion = Fusion::new().dequantize(true).dtype(DType::F32);
    fusion.plan(&map.catalog()).unwrap().fuse_into(&mut map).unwrap();
    let names: Vec<_> = map.iter().map(|(name, _)| name).collect();
    assert_eq!(names, [&format!("{Q}.weight"), "model.norm.weight"]);
    let kind = lorafuse::ErrorKind::InvalidArgument;
    refused(Fusion::new().dtype(DType::F32).plan(&model.map().catalog()), kind, &["dequantize"]);
}

#[test]
fn shapes_decide_which_of_gptq_s_dynamic_settings_a_module_has() {
    let (layout, lora) = (layouts::gptq(SMALL, 8, json!({})), lora(SMALL, 0.1));
    let mut model = model_of(&layout, &[Q]);
    let own = json!({"bits": 8, "group_size": layout.settings["group_size"]});
    let dynamic = json!({"-:.*mlp.*": {}, "+:.*k_proj": {"bits": 2}, ".*q_proj": own});
    let changes = json!({"bits": 4, "group_size": 128, "dynamic": dynamic});
    model.config["quantization_config"] = merged(layout.settings.clone(), changes);
    let result = fused(&model, &lora.peft(), Fusion::new()).unwrap();
    let want = decode(&layout, &model.map(), Q, SMALL).0.plus(1.0, &lora.update(Q));
    assert_within_a_gap(&layout, &decode(&layout, &result, Q, SMALL), &want);
}

#[test]
fn an_adapter_is_converted_against_a_base_that_has_no_tensor_named_weight() {
    let (mut model, lora) = (model_of(&layouts::awq(SMALL), &[Q]), lora(SMALL, 0.1));
    model.config["model_type"] = "llama".into();
    let (base, from_mlx, out) = (model.save(), lora.mlx(), Folder::new());
    let options = SaveOptions::new().base(&Checkpoint::open(&base).unwrap());
    let adapter = Adapter::open(&from_mlx).unwrap();
    adapter.save(out.join("peft"), lorafuse::Dialect::Peft, &options).unwrap();
    let fusion = Fusion::new().dequantize(true);
    let result = fuse_with(&base, fusion.adapter(&Adapter::open(out.join("peft")).unwrap(), 1.0));
    let want = decode(&layouts::awq(SMALL), &model.map(), Q, SMALL).0.plus(1.0, &lora.update(Q));
    assert_rounded(result.unwrap().get(&format!("{Q}.weight")).unwrap(), &want);
}
