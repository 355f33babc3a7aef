//! Variants that cannot be decoded, and tensors that contradict their config.

use lorafuse::ErrorKind::{self, InvalidCheckpoint, NotFinite, Unsupported};
use lorafuse::{Catalog, Tensor, TensorInfo};
use serde_json::Value;

use super::*;

#[track_caller]
fn assert_refused(model: &Model, fusion: Fusion, kind: ErrorKind, mentions: &[&str]) {
    refused(fused(model, &lora(SMALL, 0.1).peft(), fusion), kind, mentions);
}

fn gptq(extra: Value) -> Layout {
    layouts::gptq(SMALL, 4, extra)
}

fn nf4() -> Layout {
    layouts::bitsandbytes(SMALL, "nf4", true, DType::U8)
}

#[test]
fn settings_that_cannot_be_proved_or_do_not_fit_are_named() {
    let packed = || layouts::packed(SMALL, 4, true, false);
    let fp8 = || layouts::fp8(SMALL, [32, 64], DType::F32);
    let scattered = || gptq(json!({"desc_act": true}));
    for (layout, changes, kind, mention) in [
        (
            packed(),
            json!({"transform_config": {"config_groups": {"v": {}}}}),
            Unsupported,
            "rotated",
        ),
        (
            packed(),
            json!({"sparsity_config": {"format": "dense", "sparsity_structure": "2:4"}}),
            Unsupported,
            "sparse",
        ),
        (packed(), json!({"format": "nvfp4-pack-quantized"}), Unsupported, "nvfp4-pack-quantized"),
        (packed(), json!({"config_groups": {}}), InvalidCheckpoint, "config_groups"),
        (packed(), json!({"quant_method": "hqq"}), Unsupported, "hqq"),
        (layouts::awq(SMALL), json!({"version": "gemv"}), Unsupported, "gemv"),
        (layouts::awq(SMALL), json!({"backend": "llm-awq"}), Unsupported, "AutoAWQ's packing"),
        (
            layouts::awq(SMALL),
            json!({"group_size": 64}),
            InvalidCheckpoint,
            "qzeros should be I32 [3, 12]",
        ),
        (gptq(json!({})), json!({"checkpoint_format": "marlin"}), Unsupported, "marlin"),
        (gptq(json!({})), json!({"rotation": "hadamard"}), Unsupported, "hadamard"),
        (gptq(json!({})), json!({"bits": 5}), Unsupported, "5 bits"),
        (gptq(json!({})), json!({"group_size": 0}), InvalidCheckpoint, "group_size"),
        (
            gptq(json!({"sym": true})),
            json!({"checkpoint_format": "gptq_v2"}),
            InvalidCheckpoint,
            "symmetric",
        ),
        (
            gptq(json!({"checkpoint_format": "gptq_v2"})),
            json!({"checkpoint_format": "gptq"}),
            Unsupported,
            "two ways",
        ),
        (scattered(), json!({"desc_act": false}), InvalidCheckpoint, "set desc_act to true"),
        (
            fp8(),
            json!({"weight_block_size": [128, 128]}),
            InvalidCheckpoint,
            "should be F32 [1, 2]",
        ),
        (gptq(json!({})), json!({"dynamic": {".*": {"desc_act": true}}}), Unsupported, "dynamic"),
        (gptq(json!({})), json!({"dynamic": {".*": {"bits": 5}}}), Unsupported, "5 bits"),
        (fp8(), json!({"weight_scale_semantics": "inverse"}), Unsupported, "inverse"),
        (fp8(), json!({"fmt": "e5m2"}), Unsupported, "e5m2"),
        (nf4(), json!({"quant_method": null, "load_in_4bit": null}), Unsupported, "bitsandbytes"),
    ] {
        let mut model = model_of(&layout, &[Q]);
        model.config["quantization_config"] = merged(layout.settings, changes);
        for fusion in [Fusion::new(), Fusion::new().dequantize(true)] {
            assert_refused(&model, fusion, kind, &[mention]);
        }
    }
}

#[test]
fn damaged_and_unknown_tensors_are_named() {
    let state = ".weight.quant_state.bitsandbytes__nf4";
    let text = |text: &str| Tensor::from_bytes(DType::U8, &[text.len()], text.as_bytes()).unwrap();
    let filled = |dtype: DType, shape: &[usize], byte| {
        let len = shape.iter().product::<usize>() * dtype.bits() / 8;
        Tensor::from_bytes(dtype, shape, &vec![byte; len]).unwrap()
    };
    let no_offset = r#"{"shape": [96, 192], "blocksize": 64, "nested_blocksize": 256}"#;
    for (layout, ending, tensor, kind, mention) in [
        (nf4(), state, text("{\"shape\": [96"), InvalidCheckpoint, "is damaged"),
        (nf4(), state, text(r#"{"shape": [2, 48, 192]}"#), Unsupported, "only a matrix"),
        (nf4(), state, text(r#"{"shape": [9999999, 2]}"#), ErrorKind::Limit, "each axis"),
        (nf4(), state, text(&" ".repeat(4097)), ErrorKind::Limit, "4096 bytes"),
        (nf4(), state, text(no_offset), InvalidCheckpoint, "nested_offset"),
        (nf4(), ".weight.quant_map", filled(DType::F32, &[16], 0), InvalidCheckpoint, "quant_map"),
        (
            layouts::llm_int8(SMALL),
            ".weight_format",
            filled(DType::U8, &[], 2),
            Unsupported,
            "tiled",
        ),
        (
            gptq(json!({"desc_act": true})),
            ".g_idx",
            filled(DType::I32, &[192], 255),
            InvalidCheckpoint,
            "g_idx",
        ),
        (
            layouts::fp8(SMALL, SMALL, DType::F32),
            ".weight",
            filled(DType::F8E4M3, &SMALL, 127),
            NotFinite,
            "the base's",
        ),
        (
            layouts::packed(SMALL, 4, true, false),
            ".weight_global_scale",
            filled(DType::F32, &[1], 0),
            Unsupported,
            "comes with",
        ),
    ] {
        let mut model = model_of(&layout, &[Q]);
        model.tensors.insert(format!("{Q}{ending}"), tensor);
        assert_refused(&model, Fusion::new(), kind, &[Q, mention]);
    }
}

#[test]
fn codes_whose_scales_have_other_names_are_not_taken_for_another_model() {
    let mut model = model_of(&nf4(), &[Q]);
    let renamed = |(name, tensor): (String, _)| (name.replace(".weight.", ".weight_"), tensor);
    model.tensors = model.tensors.into_iter().map(renamed).collect();
    assert_refused(&model, Fusion::new(), Unsupported, &[Q, "bitsandbytes"]);
}

#[test]
fn fp8_that_no_config_describes_is_neither_dequantized_nor_quantized() {
    let mut model = model_of(&layouts::fp8(SMALL, SMALL, DType::F32), &[Q]);
    model.config = json!({"model_type": "llama"});
    model.tensors.retain(|name, _| !name.contains("scale"));
    let quantize = Fusion::new().quantize(lorafuse::QuantizedFormat::Affine(4));
    for fusion in [Fusion::new().dequantize(true), quantize] {
        refused(fusion.plan(&model.map().catalog()), Unsupported, &[Q, "decode"]);
    }
}

#[test]
fn what_a_format_cannot_hold_is_refused_with_a_remedy_that_works() {
    let mut model = model_of(&layouts::awq(SMALL), &[Q]);
    assert_refused(&model, Fusion::new().bits(8), Unsupported, &["8 bits", "dequantize"]);
    refused(fused(&model, &lora(SMALL, 1e7).peft(), Fusion::new()), NotFinite, &["overflows F16"]);

    // An adapter for separate projections changes only some outputs of a joined one.
    let mut joined = model_of(&layouts::awq(SMALL), &["model.layers.0.mlp.gate_up_proj"]);
    joined.config["model_type"] = "phi3".into();
    let adapter = Lora::new([("model.layers.0.mlp.up_proj", [48, 192])], 4, 1).peft();
    refused(
        fused(&joined, &adapter, Fusion::new()),
        Unsupported,
        &["only some of its outputs", "dequantize"],
    );
    fused(&joined, &adapter, Fusion::new().dequantize(true)).unwrap();

    model.tensors.insert("model.layers.0.mlp.act.scales".into(), Random(1).array(&[4], 1.0).f32());
    assert_refused(
        &model,
        Fusion::new().dequantize(true),
        Unsupported,
        &["act.scales", "made dense"],
    );
}

#[test]
fn names_and_shapes_alone_do_not_describe_bitsandbytes() {
    let model = model_of(&nf4(), &[Q]);
    let described = model
        .tensors
        .iter()
        .map(|(name, it)| TensorInfo::new(name, it.dtype(), it.shape()).unwrap());
    let mut catalog = Catalog::new(&described.collect::<Vec<_>>()).unwrap();
    catalog.set_config(model.config.to_string());
    let adapter = lora(SMALL, 0.1).peft();
    let fusion = Fusion::new().adapter(&Adapter::open(&adapter).unwrap(), 1.0);
    refused(fusion.plan(&catalog), Unsupported, &["quant_state", "read_descriptions"]);

    catalog.read_descriptions(|name| Some(model.tensors[name].bytes().into()));
    let mut map = model.map();
    fusion.plan(&catalog).unwrap().fuse_into(&mut map).unwrap();
    assert_same(&map, &fused(&model, &adapter, Fusion::new()).unwrap());
}
