//! Whole models: their files, their stages, and what `verify` says of them.

use lorafuse::{Checkpoint, ExportOptions, FindingKind, Report, Stage};

use super::*;
use crate::verify::{assert_finds, verify};

fn export(base: &Folder, adapter: &Folder, fusion: Fusion, out: &Folder) -> Report {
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
