//! Quantised bases: the format stays, the update survives, and the report says how much of it.

use lorafuse::{
    Adapter, Checkpoint, DType, ErrorKind, ExportOptions, Fusion, Result, Stage, Tensor, WeightMap,
};
use serde_json::{Value, json};

use crate::support::*;

const Q: &str = "model.layers.0.self_attn.q_proj";
const OTHER: &str = "model.layers.1.self_attn.k_proj";
const SHAPE: [usize; 2] = [200, 384];

fn dense(shape: [usize; 2]) -> Model {
    let shapes = [
        (format!("{Q}.weight"), shape.to_vec()),
        (format!("{OTHER}.weight"), vec![3, 128]),
        ("model.norm.weight".into(), vec![5]),
    ];
    Model::of(shapes, DType::BF16, json!({"num_hidden_layers": 2}))
}

fn packed(bits: usize, group: usize, real: DType) -> Model {
    let mut model = dense(SHAPE);
    model.quantize(Q, bits, group, real);
    model.quantize(OTHER, bits, group, real);
    model
}

/// Factors whose update has about this root mean square.
fn lora(size: f64, seed: u64) -> Lora {
    Lora { scale: size * 6.0, ..Lora::new([(Q, SHAPE)], 4, seed) }
}

fn fused(map: &WeightMap, adapter: &Folder, fusion: Fusion) -> Result<WeightMap> {
    let mut map = map.clone();
    fusion.adapter(&Adapter::open(adapter)?, 1.0).plan(&map.catalog())?.fuse_into(&mut map)?;
    Ok(map)
}

fn config(map: &WeightMap) -> Value {
    serde_json::from_str(map.config().unwrap()).unwrap()
}

fn dot(one: &Nd, other: &Nd) -> f64 {
    one.values.iter().zip(&other.values).map(|(a, b)| a * b).sum()
}

/// The share retained, and the relative rounding error, from the stored values.
fn survival(before: &Nd, after: &Nd, update: &Nd) -> (f64, f64) {
    let moved = after.plus(-1.0, before);
    let off = moved.plus(-1.0, update);
    (dot(&moved, update) / dot(update, update), (dot(&off, &off) / dot(update, update)).sqrt())
}

#[track_caller]
fn assert_within_a_step(got: &Nd, want: &Nd, bits: usize, group: usize) {
    assert_eq!(got.values.len(), want.values.len());
    let top = f64::from((1 << bits) - 1);
    for (got, want) in got.values.chunks(group).zip(want.values.chunks(group)) {
        let (low, high) = want
            .iter()
            .fold((f64::MAX, f64::MIN), |(low, high), value| (low.min(*value), high.max(*value)));
        let allowed = (high - low) / top * (1.0 + 2.0 / top) + 0.016 * high.abs().max(low.abs());
        assert!(
            got.iter().zip(want).all(|(got, want)| (got - want).abs() <= allowed),
            "{got:?} should be {want:?}"
        );
    }
}

#[test]
fn small_and_large_updates_survive_in_every_width_and_group() {
    let formats = [(2, 32), (3, 64), (4, 128), (4, 64), (5, 32), (6, 64), (8, 128)];
    for (at, (bits, group)) in formats.into_iter().enumerate() {
        let base = packed(bits, group, [DType::F32, DType::F16, DType::BF16][at % 3]).map();
        let (before, step) = (unpack(&base, Q), 2.0 / f64::from((1 << bits) - 1));
        // The nearest code would erase nearly all of the first.
        for lora in [lora(step / 12.0, 1), lora(2.0, 2)] {
            let result = fused(&base, &lora.mlx(), Fusion::new()).unwrap();
            let (after, update) = (unpack(&result, Q), lora.update(Q));
            assert_within_a_step(&after, &before.plus(1.0, &update), bits, group);
            let (retained, error) = survival(&before, &after, &update);
            assert!((retained - 1.0).abs() < 0.05, "{bits} bits retained {retained}");

            let [reported] = result.report().unwrap().tensors() else {
                panic!("one tensor changes")
            };
            assert!((reported.retained().unwrap() - retained).abs() < 1e-3);
            assert!((reported.rounding_error().unwrap() / error - 1.0).abs() < 1e-2);
            assert_eq!(
                (reported.bits(), reported.shape(), result.config()),
                (Some(bits), &SHAPE[..], base.config())
            );
            for (name, tensor) in base.iter() {
                let new = result.get(name).unwrap();
                assert!(
                    (new.dtype(), new.shape()) == (tensor.dtype(), tensor.shape())
                        && (name.starts_with(Q) || new == tensor)
                );
            }
        }
    }
}

#[test]
fn a_zero_update_returns_the_bases_bytes() {
    let base = packed(4, 64, DType::BF16).map();
    let result = fused(&base, &lora(0.0, 1).peft(), Fusion::new()).unwrap();
    assert_same(&result, &base);
    assert_eq!(result.report().unwrap().median_retained(), None);
}

#[test]
fn a_second_fusion_draws_afresh_even_with_the_same_adapter() {
    let base = packed(4, 64, DType::F16).map();
    let first = lora(0.01, 1);
    let once = fused(&base, &first.peft(), Fusion::new()).unwrap();
    let noise = |before: &WeightMap, after: &WeightMap, lora: &Lora| {
        unpack(after, Q).plus(-1.0, &unpack(before, Q)).plus(-1.0, &lora.update(Q))
    };
    for second in [first.clone(), lora(0.01, 2)] {
        let twice = fused(&once, &second.peft(), Fusion::new()).unwrap();
        assert!(
            (survival(&unpack(&once, Q), &unpack(&twice, Q), &second.update(Q)).0 - 1.0).abs()
                < 0.06
        );
        let (one, two) = (noise(&base, &once, &first), noise(&once, &twice, &second));
        let correlation = dot(&one, &two) / (dot(&one, &one) * dot(&two, &two)).sqrt();
        assert!(correlation.abs() < 0.05, "{correlation}");
    }
}

#[test]
fn a_column_that_may_meet_large_inputs_gets_its_update_far_more_exactly() {
    let key = |name| format!("model.layers.0.{name}.weight");
    let shapes = [
        ("mlp.up_proj", vec![192, 128]),
        ("mlp.down_proj", vec![128, 192]),
        ("self_attn.q_proj", vec![128, 128]),
        ("input_layernorm", vec![128]),
        ("post_attention_layernorm", vec![128]),
    ];
    // The tensor that shows it, which of its values are scaled and by what, and the module.
    type Chosen = fn(usize) -> bool;
    let cases: [(_, Chosen, _, _); 4] = [
        ("self_attn.q_proj", |at| at % 128 == 70, 0.2, "self_attn.q_proj"),
        ("input_layernorm", |at| at == 70, 100.0, "self_attn.q_proj"),
        ("post_attention_layernorm", |at| at == 70, 100.0, "mlp.up_proj"),
        ("mlp.up_proj", |at| at / 128 == 70, 4.0, "mlp.down_proj"),
    ];
    for (sign, is_scaled, times, module) in cases {
        let mut model = Model::of(
            shapes.clone().map(|(name, shape)| (key(name), shape)),
            DType::F16,
            json!({}),
        );
        let mut values = model.get(&key(sign));
        let scaled = values.values.iter_mut().enumerate().filter(|(at, _)| is_scaled(*at));
        scaled.for_each(|(_, value)| *value *= times);
        model.tensors.insert(key(sign), values.f32());
        // The larger update needs a new grid in most groups.
        let mut lora = Lora::on(&model, &[module], 4, 1);
        for (name, _) in &shapes[..3] {
            model.quantize(&format!("model.layers.0.{name}"), 4, 64, DType::F16);
        }
        let (base, module) = (model.map(), format!("model.layers.0.{module}"));
        for scale in [0.06, 3.0] {
            lora.scale = scale;
            let off = unpack(&fused(&base, &lora.peft(), Fusion::new()).unwrap(), &module)
                .plus(-1.0, &unpack(&base, &module))
                .plus(-1.0, &lora.update(&module));
            let energy = |col| (0..off.rows()).map(|row| off.at(row, col).powi(2)).sum::<f64>();
            assert!(energy(70) * 100.0 < energy(71), "{sign} at {scale}");
        }
    }
}

#[test]
fn export_load_and_stages_agree_to_the_byte_on_any_thread_count() {
    // Three blocks.
    let shape = [1100, 1024];
    let mut model = dense(shape);
    model.quantize(Q, 3, 32, DType::BF16);
    let (base, out) = (model.save(), Folder::new());
    let adapter = Lora { scale: 0.1, ..Lora::new([(Q, shape)], 2, 1) }.peft();
    let fusion = Fusion::new().adapter(&Adapter::open(&adapter).unwrap(), 1.0);
    let loaded = fuse_with(&base, fusion.clone().threads(1)).unwrap();
    assert_ne!(loaded.get(&format!("{Q}.weight")), model.tensors.get(&format!("{Q}.weight")));

    let checkpoint = Checkpoint::open(&base).unwrap();
    fusion
        .clone()
        .threads(5)
        .plan(checkpoint.catalog())
        .unwrap()
        .export(&checkpoint, out.join("out"), &ExportOptions::new())
        .unwrap();
    assert_same(&read_model(out.join("out")), &loaded);
    assert_same(&fused(&model.map(), &adapter, Fusion::new().threads(2)).unwrap(), &loaded);
    for stage in [Stage::layers(0..1), Stage::matching(|name| name.ends_with("q_proj.weight"))] {
        let part = fuse_with(&base, fusion.clone().stage(stage)).unwrap();
        assert!(
            part.len() == 3 && part.iter().all(|(name, tensor)| loaded.get(name) == Some(tensor))
        );
    }
}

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
fn dequantising_makes_the_whole_model_dense() {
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
        &["--dequantize"],
    );
}

#[test]
fn embeddings_experts_dora_and_saved_tensors_stay_quantised() {
    let (table, stack, head) =
        ("model.embed_tokens", "model.layers.0.mlp.switch_mlp.up_proj", "lm_head");
    let shapes = [(table, vec![9, 64]), (stack, vec![3, 5, 64]), (Q, vec![7, 64])];
    let mut model = Model::of(
        shapes.clone().map(|(module, shape)| (format!("{module}.weight"), shape)),
        DType::F16,
        json!({"tie_word_embeddings": true}),
    );
    model.quantize(Q, 4, 32, DType::F16);
    model.quantize(stack, 4, 32, DType::F16);
    model.quantize(table, 8, 32, DType::F16);
    let (base, mut random) = (model.map(), Random(5));
    let mlx = |tensors: &[(String, &Nd)], kind: &str| {
        let config = json!({"fine_tune_type": kind, "lora_parameters": {"rank": 2, "scale": 0.5}});
        let tensors = tensors.iter().map(|(name, values)| (name.clone(), values.f32())).collect();
        fused(&base, &Folder::mlx(&tensors, &config), Fusion::new()).unwrap()
    };

    let [a, b, stack_a, stack_b] =
        [&[9, 2][..], &[2, 64], &[3, 2, 64], &[3, 5, 2]].map(|shape| random.array(shape, 1.0));
    let result = mlx(
        &[
            (format!("{table}.lora_a"), &a),
            (format!("{table}.lora_b"), &b),
            (format!("{stack}.lora_a"), &stack_a),
            (format!("{stack}.lora_b"), &stack_b),
        ],
        "lora",
    );
    assert_within_a_step(
        &unpack(&result, table),
        &unpack(&base, table).plus(0.5, &a.dot(&b)),
        8,
        32,
    );
    let product = Nd::from_fn(15, 64, |row, col| {
        (0..2).map(|k| stack_b.values[row * 2 + k] * stack_a.at(row / 5, k * 64 + col)).sum()
    });
    assert_within_a_step(
        &unpack(&result, stack),
        &unpack(&base, stack).reshaped(&[15, 64]).plus(0.5, &product),
        4,
        32,
    );

    let [a, b, m] = [&[64, 2][..], &[2, 7], &[7]].map(|shape| random.array(shape, 1.0));
    let result = mlx(
        &[(format!("{Q}.lora_a"), &a), (format!("{Q}.lora_b"), &b), (format!("{Q}.m"), &m)],
        "dora",
    );
    let v = unpack(&base, Q).plus(0.5, &a.dot(&b).t());
    let norm = |row| (0..64).map(|col| v.at(row, col).powi(2)).sum::<f64>().sqrt();
    assert_within_a_step(
        &unpack(&result, Q),
        &Nd::from_fn(7, 64, |row, col| m.values[row] * v.at(row, col) / norm(row)),
        4,
        32,
    );

    // A trained head unties, and is stored as the embedding is.
    let saved = random.array(&[9, 64], 1.0);
    let adapter = Folder::peft(
        &[(format!("{head}.weight"), saved.f32())].into(),
        &json!({"peft_type": "LORA", "modules_to_save": [head]}),
    );
    let result = fused(&base, &adapter, Fusion::new()).unwrap();
    assert_within_a_step(&unpack(&result, head), &saved, 8, 32);
    assert_eq!(
        (unpack(&result, table), &config(&result)["quantization"][head]["bits"]),
        (unpack(&base, table), &json!(8))
    );
}

#[test]
fn a_slightly_retrained_whole_tensor_is_an_update_that_is_kept_and_measured() {
    let change = Random(4).array(&SHAPE, 1.0);
    let retrained = |base: &WeightMap, size: f64| {
        let saved = unpack(base, Q).plus(size, &change);
        let adapter = Folder::peft(
            &[(format!("{Q}.weight"), saved.f32())].into(),
            &json!({"peft_type": "LORA", "modules_to_save": ["q_proj"]}),
        );
        fused(base, &adapter, Fusion::new().min_retained(0.9))
    };
    let base = packed(4, 64, DType::F16).map();
    let moved = unpack(&retrained(&base, 0.02).unwrap(), Q).plus(-1.0, &unpack(&base, Q));
    assert!((dot(&moved, &change) / dot(&change, &change) / 0.02 - 1.0).abs() < 0.05);
    refused(retrained(&dense(SHAPE).map(), 1e-4), ErrorKind::UpdateLost, &[Q]);
}

#[test]
fn a_lost_update_is_a_warning_or_on_request_a_failure() {
    // Far below the spacing of bfloat16.
    let (base, adapter, out) = (dense(SHAPE).save(), lora(1e-4, 1).peft(), Folder::new());
    let checkpoint = Checkpoint::open(&base).unwrap();
    let export = |fusion: Fusion| {
        fusion.adapter(&Adapter::open(&adapter)?, 1.0).plan(checkpoint.catalog())?.export(
            &checkpoint,
            out.join("out"),
            &ExportOptions::new().overwrite(true),
        )
    };
    refused(
        export(Fusion::new().min_retained(0.9)),
        ErrorKind::UpdateLost,
        &[Q, "0.9", "--dtype f32"],
    );
    assert_eq!(std::fs::read_dir(&out).unwrap().count(), 0);

    let report = export(Fusion::new()).unwrap();
    assert!(report.median_retained().unwrap() < 0.3);
    assert!(
        matches!(report.warnings(), [warning] if warning.contains(Q) && warning.contains("--dtype f32"))
    );
    let report = export(Fusion::new().min_retained(0.99).dtype(DType::F32)).unwrap();
    assert!(report.warnings().is_empty());
}

#[test]
fn small_float_formats_dequantise_and_are_otherwise_refused() {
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
    refused(
        fused(&model.map(), &lora.mlx(), Fusion::new()),
        ErrorKind::Unsupported,
        &[Q, "mxfp4", "--dequantize"],
    );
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
        ("experts.down_proj_blocks".into(), ErrorKind::Unsupported, "transformers' mxfp4"),
    ] {
        let mut map = model.map();
        map.insert(extra, model.tensors[&format!("{Q}.scales")].clone());
        refused(fused(&map, &lora.mlx(), Fusion::new().dequantize(true)), kind, &[mention]);
    }
}

#[test]
fn other_tools_formats_are_refused_by_name() {
    let adapter = lora(0.01, 1).peft();
    let formats = [
        ("bitsandbytes", "bitsandbytes", "weight.absmax"),
        ("GPTQ", "gptq", "g_idx"),
        ("AWQ", "awq", "qweight"),
        ("block-FP8", "fp8", "weight_scale_inv"),
    ];
    for (name, method, leaf) in formats {
        let (mut by_config, mut by_keys) = (dense(SHAPE), dense(SHAPE));
        by_config.config["quantization_config"] =
            json!({"quant_method": method, "bits": 4, "group_size": 128});
        by_keys.tensors.insert(format!("{OTHER}.{leaf}"), Random(1).array(&[2], 1.0).f32());
        for model in [by_config, by_keys] {
            refused(
                fused(&model.map(), &adapter, Fusion::new()),
                ErrorKind::Unsupported,
                &[name, "unquantised"],
            );
        }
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
fn a_method_of_quantising_that_is_not_known_is_refused_too() {
    let mut model = dense(SHAPE);
    model.config["quantization_config"] = json!({"quant_method": "novel"});
    let result = fused(&model.map(), &lora(0.01, 1).peft(), Fusion::new());
    refused(result, ErrorKind::Unsupported, &["quantised with novel"]);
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
