//! Rounding: an update survives in a quantized weight, and the report says how much of it did.

use lorafuse::{Checkpoint, ErrorKind, ExportOptions, Stage};

use super::*;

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
        for (scale, bits) in [(0.06, 4), (3.0, 4), (0.06, 5)] {
            lora.scale = scale;
            let result = fused(&base, &lora.peft(), Fusion::new().bits(bits)).unwrap();
            let off = unpack(&result, &module)
                .plus(-1.0, &unpack(&base, &module))
                .plus(-1.0, &lora.update(&module));
            let energy = |col| (0..off.rows()).map(|row| off.at(row, col).powi(2)).sum::<f64>();
            assert!(energy(70) * 100.0 < energy(71), "{sign} at {scale} in {bits} bits");
        }
    }
}

/// The share of its update that an anchor keeps, with BF16 biases at or near `size`, of either sign.
fn retained_by_anchors(size: f64, bits: usize) -> f64 {
    let (shape @ [rows, cols], norm) = ([8192, 256], "model.layers.0.input_layernorm.weight");
    let (mut model, weight) = (dense(shape), format!("{Q}.weight"));
    let mut values = model.get(&weight);
    values.values.iter_mut().for_each(|value| *value = (*value * 1.2).clamp(-size, size));
    model.tensors.insert(weight, values.f32());
    let gains = Nd::from_fn(1, cols, |_, col| if col % 64 == 7 { 30.0 } else { 1.0 });
    model.tensors.insert(norm.into(), Nd { shape: vec![cols], ..gains }.f32());
    model.quantize(Q, 4, 64, DType::BF16);
    let (base, lora) = (model.map(), Lora { scale: 0.004, ..Lora::new([(Q, shape)], 4, 1) });
    let result = fused(&base, &lora.peft(), Fusion::new().bits(bits)).unwrap();
    let chosen = |all: Nd| Nd::from_fn(rows, cols / 64, |row, group| all.at(row, group * 64 + 7));
    survival(&chosen(unpack(&base, Q)), &chosen(unpack(&result, Q)), &chosen(lora.update(Q))).0
}

#[test]
fn such_a_column_keeps_its_update_where_a_bias_is_a_power_of_two() {
    let retained = retained_by_anchors(1.0, 4);
    assert!((retained - 1.0).abs() < 0.1, "{retained}");
}

#[test]
fn such_a_column_keeps_its_update_where_a_bias_moves_as_coarsely_as_the_codes() {
    for bits in [4, 5, 6, 8] {
        let retained = retained_by_anchors(1.2, bits);
        assert!((retained - 1.0).abs() < 0.1, "{retained} at {bits} bits");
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
fn embeddings_experts_dora_and_saved_tensors_stay_quantized() {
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
        &[Q, "0.9", "Fusion::dtype(DType::F32)"],
    );
    assert_eq!(std::fs::read_dir(&out).unwrap().count(), 0);

    let report = export(Fusion::new()).unwrap();
    assert!(report.median_retained().unwrap() < 0.3);
    assert!(
        matches!(report.warnings(), [warning] if warning.contains(Q) && warning.contains("Fusion::dtype(DType::F32)"))
    );
    let report = export(Fusion::new().min_retained(0.99).dtype(DType::F32)).unwrap();
    assert!(report.warnings().is_empty());
}

#[test]
fn noise_that_is_large_beside_the_update_is_a_warning_whose_remedy_works() {
    let base = packed(4, 64, DType::F16).map();
    let warnings = |size, fusion| {
        let result = fused(&base, &lora(size, 1).peft(), fusion).unwrap();
        result.report().unwrap().warnings().to_vec()
    };
    let found = warnings(0.002, Fusion::new());
    assert!(
        matches!(&found[..], [warning] if warning.contains("noise") && warning.contains("Fusion::bits(8)")),
        "{found:?}"
    );
    assert_eq!(warnings(0.002, Fusion::new().bits(8)), [""; 0]);
    assert_eq!(warnings(0.02, Fusion::new()), [""; 0]);
}

#[test]
fn rows_that_the_kernels_take_in_several_pieces_get_every_kind_of_term() {
    let shape @ [rows, cols] = [19, 2 * 2048 + 192];
    let mut model = dense(shape);
    model.quantize(Q, 5, 64, DType::F32);
    let (base, mut random) = (model.map(), Random(2));
    let before = unpack(&base, Q);

    let lora = Lora::new([(Q, shape)], 19, 1);
    let (gains, saved) = (random.array(&[1, cols], 2.0), random.array(&shape, 1.0));
    let peft =
        |key: String, values: &Nd, config| Folder::peft(&[(key, values.f32())].into(), &config);
    let ia3 = json!({"peft_type": "IA3", "feedforward_modules": ["q_proj"]});
    let whole = json!({"peft_type": "LORA", "modules_to_save": ["q_proj"]});
    let scaled = Nd::from_fn(rows, cols, |row, col| before.at(row, col) * gains.values[col]);
    let cases = [
        (lora.peft(), before.plus(1.0, &lora.update(Q))),
        (peft(format!("{Q}.ia3_l"), &gains, ia3), scaled),
        (peft(format!("{Q}.weight"), &saved, whole), saved.clone()),
    ];
    for (adapter, want) in cases {
        let result = fused(&base, &adapter, Fusion::new()).unwrap();
        assert_within_a_step(&unpack(&result, Q), &want, 5, 64);
        let result = fused(&base, &adapter, Fusion::new().dequantize(true)).unwrap();
        let off = unpack(&result, Q).plus(-1.0, &want);
        assert!(off.values.iter().all(|off| off.abs() < 1e-4));
    }
}
