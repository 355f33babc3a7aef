//! Stored formats: which are read, which are refused, and what the config says about the result.

use lorafuse::{Checkpoint, ErrorKind, Stage, Tensor};

use super::*;

#[test]
fn bits_changes_touched_tensors_only_and_every_description_of_them() {
    let mut model = packed(4, 64, DType::F16);
    model.config["text_config"] = json!({"quantization": model.config["quantization"]});
    let (base, lora) = (model.map(), lora(0.01, 1));
    let want = unpack(&base, Q).plus(1.0, &lora.update(Q));
    for bits in [3, 6, 8] {
        let result = fused(&base, &lora.peft(), Fusion::new().bits(bits)).unwrap();
        assert_within_a_step(&unpack(&result, Q), &want, bits, 64);
        assert_eq!(unpack(&result, OTHER), unpack(&base, OTHER));
        let (config, described) = (
            config(&result),
            json!({"group_size": 64, "bits": 4, "mode": "affine", Q: {"group_size": 64, "bits": bits, "mode": "affine"}}),
        );
        assert_eq!(
            [
                &config["quantization"],
                &config["quantization_config"],
                &config["text_config"]["quantization"]
            ],
            [&described; 3]
        );
    }
    refused(fused(&base, &lora.peft(), Fusion::new().bits(7)), ErrorKind::Unsupported, &["7 bits"]);
    refused(
        fused(&base, &lora.peft(), Fusion::new().bits(8).dequantize(true)),
        ErrorKind::InvalidArgument,
        &["both"],
    );
}

#[test]
fn dequantizing_makes_the_whole_model_dense() {
    let mut model = dense(SHAPE);
    model.quantize(OTHER, 4, 64, DType::F16);
    model.quantize(Q, 6, 32, DType::F16);
    let (base, lora) = (model.map(), lora(0.01, 1));
    for (fusion, dtype) in
        [(Fusion::new(), DType::F16), (Fusion::new().dtype(DType::F32), DType::F32)]
    {
        let result = fused(&base, &lora.mlx(), fusion.dequantize(true)).unwrap();
        let [changed, other] =
            [Q, OTHER].map(|module| result.get(&format!("{module}.weight")).unwrap());
        assert_rounded(changed, &unpack(&base, Q).plus(1.0, &lora.update(Q)));
        assert_rounded(other, &unpack(&base, OTHER));
        assert_eq!(
            (result.len(), changed.dtype(), config(&result)),
            (3, dtype, json!({"num_hidden_layers": 2}))
        );
    }
    refused(
        fused(&base, &lora.mlx(), Fusion::new().dtype(DType::F32)),
        ErrorKind::InvalidArgument,
        &["Fusion::dequantize"],
    );
}

#[test]
fn small_float_formats_dequantize() {
    let magnitudes = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
    let codes: Vec<u8> = (0..32).map(|at| (at * 37 + 11) as u8).collect();
    let value = |at: usize| {
        let code = codes[at / 2] >> (at % 2 * 4) & 15;
        magnitudes[usize::from(code & 7)] * if code < 8 { 1.0 } else { -1.0 } * [0.25, 2.0][at / 32]
    };
    let mut model = dense([2, 32]);
    model
        .tensors
        .insert(format!("{Q}.weight"), Tensor::from_bytes(DType::U32, &[2, 4], &codes).unwrap());
    model.tensors.insert(
        format!("{Q}.scales"),
        Tensor::from_bytes(DType::U8, &[2, 1], &[125, 128]).unwrap(),
    );
    model.config["quantization"] = json!({"group_size": 32, "bits": 4, "mode": "mxfp4"});
    let lora = Lora::new([(Q, [2, 32])], 2, 1);
    let result = fused(&model.map(), &lora.mlx(), Fusion::new().dequantize(true)).unwrap();
    let weight = Nd::from_fn(2, 32, |row, col| value(row * 32 + col));
    assert_rounded(result.get(&format!("{Q}.weight")).unwrap(), &weight.plus(1.0, &lora.update(Q)));

    let mut dora = Draft::mlx("dora");
    let sum = weight.plus(1.5, &dora.linear(Q, [2, 32]));
    let magnitudes = dora.add(&format!("{Q}.m"), &[2]).values;
    let norm = |row| (0..32).map(|col| sum.at(row, col).powi(2)).sum::<f64>().sqrt();
    let result = fused(&model.map(), &dora.save(), Fusion::new().dequantize(true)).unwrap();
    assert_rounded(
        result.get(&format!("{Q}.weight")).unwrap(),
        &Nd::from_fn(2, 32, |row, col| magnitudes[row] * sum.at(row, col) / norm(row)),
    );

    for (extra, kind, mention) in [
        (format!("{Q}.biases"), ErrorKind::InvalidCheckpoint, "has biases"),
        ("experts.down_proj_blocks".into(), ErrorKind::Unsupported, "down_proj_blocks"),
    ] {
        let mut map = model.map();
        map.insert(extra, model.tensors[&format!("{Q}.scales")].clone());
        refused(fused(&map, &lora.mlx(), Fusion::new().dequantize(true)), kind, &[mention]);
    }
}

#[test]
fn other_tools_tensors_are_refused_if_the_config_does_not_declare_them() {
    let adapter = lora(0.01, 1).peft();
    let formats = [
        ("bitsandbytes", "weight.absmax"),
        ("GPTQ", "g_idx"),
        ("AWQ", "qweight"),
        ("block-FP8", "weight_scale_inv"),
    ];
    for (name, leaf) in formats {
        let mut model = dense(SHAPE);
        model.tensors.insert(format!("{OTHER}.{leaf}"), Random(1).array(&[2], 1.0).f32());
        refused(
            fused(&model.map(), &adapter, Fusion::new()),
            ErrorKind::Unsupported,
            &[name, "quantization_config"],
        );
    }
    let mut model = dense([2, 4]);
    model.tensors.insert(
        format!("{Q}.weight"),
        Tensor::from_bytes(DType::F8E4M3, &[2, 4], &[1; 8]).unwrap(),
    );
    refused(
        fused(&model.map(), &Lora::new([(Q, [2, 4])], 1, 1).peft(), Fusion::new()),
        ErrorKind::Unsupported,
        &[Q, "F8_E4M3"],
    );
}

#[test]
fn a_config_that_does_not_describe_the_tensors_is_refused() {
    let adapter = lora(0.01, 1).peft();
    let attempt = |edit: &dyn Fn(&mut Model)| {
        let mut model = packed(4, 64, DType::F16);
        edit(&mut model);
        fused(&model.map(), &adapter, Fusion::new())
    };
    let set = |field: &'static str, value: Value| {
        move |model: &mut Model| model.config["quantization"][field] = value.clone()
    };
    let global_scale = |model: &mut Model| {
        drop(model.tensors.insert(format!("{Q}.global_scale"), Random(1).array(&[1], 1.0).f32()))
    };
    refused(attempt(&global_scale), ErrorKind::Unsupported, &["global_scale"]);
    refused(attempt(&set("bits", json!(8))), ErrorKind::InvalidCheckpoint, &[Q, "8-bit"]);
    refused(attempt(&set("group_size", json!(32))), ErrorKind::InvalidCheckpoint, &[Q, "group 32"]);
    refused(attempt(&set("bits", json!(7))), ErrorKind::Unsupported, &["7 bits"]);
    refused(attempt(&set("group_size", json!(0))), ErrorKind::Unsupported, &["groups of 0"]);
    refused(attempt(&set("mode", json!("ternary"))), ErrorKind::Unsupported, &["ternary"]);
    refused(
        attempt(&|model| model.config = json!({})),
        ErrorKind::InvalidCheckpoint,
        &["no bits and group_size"],
    );
    refused(
        attempt(&|model| drop(model.tensors.remove(&format!("{Q}.biases")))),
        ErrorKind::InvalidCheckpoint,
        &["biases", "missing"],
    );
}

#[test]
fn a_null_group_size_of_a_module_is_the_usual_one_and_not_the_models() {
    let mut model = Model::with(&[("a.weight", &[3, 128]), ("b.weight", &[3, 128])], json!({}));
    model.quantize("a", 4, 32, DType::F32);
    model.quantize("b", 6, 64, DType::F32);
    let wanted = unpack(&model.map(), "b");
    for field in ["quantization", "quantization_config"] {
        model.config[field]["b"]["group_size"].take();
    }
    let dense = fuse_with(&model.save(), Fusion::new().dequantize(true)).unwrap();
    assert_rounded(dense.get("b.weight").unwrap(), &wanted);
}

#[test]
fn the_formats_of_absent_shards_are_passed_over_and_contradictions_are_not() {
    let mut model = packed(4, 64, DType::BF16);
    let formats = |model: &Model| {
        let base = Folder::sharded(&model.tensors, &model.config, |key| key.starts_with(Q).into());
        std::fs::remove_file(base.join("model-0.safetensors")).unwrap();
        let base = Checkpoint::open(&base)?;
        base.catalog().quantized_weights().map(|all| Vec::from_iter(all.into_keys()).concat())
    };
    assert_eq!(formats(&model).unwrap(), format!("{Q}.weight"));
    model.config["quantization"][Q] = json!({"bits": 8, "group_size": 64});
    refused(formats(&model), ErrorKind::InvalidCheckpoint, &[Q]);
}

#[test]
fn a_method_of_quantizing_that_is_not_known_is_refused_too() {
    let mut model = dense(SHAPE);
    model.config["quantization_config"] = json!({"quant_method": "novel"});
    let result = fused(&model.map(), &lora(0.01, 1).peft(), Fusion::new());
    refused(result, ErrorKind::Unsupported, &["quantized with novel"]);
}

#[test]
fn a_stage_does_not_need_the_scales_of_another_stages_weight() {
    let model = packed(4, 64, DType::BF16);
    let apart = |key: &str| usize::from(key == format!("{OTHER}.scales"));
    let base = Folder::sharded(&model.tensors, &model.config, apart);
    let first = || fuse_with(&base, Fusion::new().stage(Stage::layers(0..1)).dequantize(true));
    let expected = first().unwrap();
    std::fs::remove_file(base.join("model-1.safetensors")).unwrap();
    assert_same(&first().unwrap(), &expected);
}

#[test]
fn projections_that_were_adapted_apart_go_into_their_rows_of_a_quantized_matrix() {
    // The matrix is worked on in two blocks, and the last projection lies in both.
    let (block, [rows, cols]) = ("model.layers.0.self_attn", [150, 4096]);
    let holder = format!("{block}.qkv_proj");
    let shapes = [
        (format!("{holder}.weight"), vec![rows, cols]),
        (format!("{block}.o_proj.weight"), vec![2, 64]),
    ];
    let mut model = Model::of(shapes, DType::F16, json!({"model_type": "phi3"}));
    model.quantize(&holder, 8, 64, DType::F16);
    model.quantize(&format!("{block}.o_proj"), 4, 64, DType::F16);
    let (base, module) = (model.map(), format!("{block}.v_proj"));
    let lora = Lora::new([(&module, [43, cols])], 2, 1);
    let update = lora.update(&module);
    let padded = |row: usize, col| row.checked_sub(107).map_or(0.0, |own| update.at(own, col));
    let want = unpack(&base, &holder).plus(1.0, &Nd::from_fn(rows, cols, padded));

    let result = fused(&base, &lora.peft(), Fusion::new()).unwrap();
    assert_within_a_step(&unpack(&result, &holder), &want, 8, 64);
    let result = fused(&base, &lora.peft(), Fusion::new().dequantize(true)).unwrap();
    assert_rounded(result.get(&format!("{holder}.weight")).unwrap(), &want);
}
