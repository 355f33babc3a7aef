//! Every value of every variant, beside the tests' own decoding.

use super::*;
use crate::methods::cases;

/// It has more than one block, and rows that cross bitsandbytes' runs and end in FP8's tiles.
const SHAPE: [usize; 2] = [288, 480];

/// Fuses an update of this size. It returns the share retained, and the error's share of the result.
fn check(layout: &Layout, shape: [usize; 2], size: f64) -> (f64, f64) {
    let (model, lora) = (model_of(layout, &[Q]), lora(shape, size));
    let (old, update) = (decode(layout, &model.map(), Q, shape).0, lora.update(Q));
    let result = fused(&model, &lora.peft(), Fusion::new()).unwrap();
    let (new, want) = (decode(layout, &result, Q, shape), old.plus(1.0, &update));
    assert_within_a_gap(layout, &new, &want);
    assert_eq!(result.len(), model.tensors.len());
    let retained = dot(&new.0.plus(-1.0, &old), &update) / dot(&update, &update);
    let reported = result.report().unwrap().tensors()[0].retained().unwrap();
    assert!((reported - retained).abs() < 1e-3, "{}: {reported} is not {retained}", layout.name);
    let error = new.0.plus(-1.0, &want);
    (retained, (dot(&error, &error) / dot(&want, &want)).sqrt())
}

#[test]
fn an_update_far_below_a_step_survives_in_each_format() {
    for layout in layouts::all(SHAPE) {
        let step =
            2.0 / if layout.name.starts_with("fp8") { 32.0 } else { layout.levels.len() as f64 };
        let (retained, _) = check(&layout, SHAPE, step / 12.0);
        assert!((retained - 1.0).abs() < 0.05, "{} kept {retained}", layout.name);
    }
}

#[test]
fn grids_follow_an_update_that_is_larger_than_the_weights() {
    for layout in layouts::all(SMALL) {
        let (retained, error) = check(&layout, SMALL, 3.0);
        let allowed =
            if layout.name.starts_with("fp8") { 0.04 } else { 2.5 / layout.levels.len() as f64 };
        assert!(
            (retained - 1.0).abs() < 0.05 && error < allowed,
            "{}: {retained}, {error}",
            layout.name
        );
    }
}

#[test]
fn a_band_too_large_to_keep_is_computed_twice() {
    let shape = [1184, 1024];
    let (retained, _) = check(&layouts::fp8(shape, shape, DType::F32), shape, 0.3);
    assert!((retained - 1.0).abs() < 0.01, "{retained}");
}

#[test]
fn shapes_that_fill_no_whole_word_or_byte_fuse_too() {
    let shape = [37, 45];
    let nf4 = layouts::bitsandbytes(shape, "nf4", true, DType::U8);
    for layout in
        [nf4, layouts::packed(shape, 4, false, false), layouts::packed(shape, 8, true, false)]
    {
        check(&layout, shape, 0.2);
    }
}

#[test]
fn dequantizing_gives_each_format_s_values() {
    for layout in layouts::all(SHAPE) {
        let (model, lora) = (model_of(&layout, &[Q]), lora(SHAPE, 0.1));
        let result = fused(&model, &lora.peft(), Fusion::new().dequantize(true)).unwrap();
        let want = decode(&layout, &model.map(), Q, SHAPE).0.plus(1.0, &lora.update(Q));
        let weight = result.get(&format!("{Q}.weight")).unwrap();
        assert_eq!((weight.dtype(), result.len()), (DType::F16, 2), "{}", layout.name);
        assert_rounded(weight, &want);
    }
}

#[test]
fn rows_with_no_update_keep_their_bytes() {
    for layout in layouts::all(SMALL) {
        let (model, mut lora) = (model_of(&layout, &[Q]), lora(SMALL, 0.1));
        lora.factors.values_mut().for_each(|(_, b)| b.values.fill(0.0));
        let result = fused(&model, &lora.peft(), Fusion::new()).unwrap();
        assert_same(&result, &model.map());
    }
}

#[test]
fn grids_shrink_with_a_gain_along_either_axis() {
    for (layout, is_feedforward) in
        layouts::all(SMALL).into_iter().zip([false, true].into_iter().cycle())
    {
        let model = model_of(&layout, &[Q]);
        let feedforward = if is_feedforward { json!(["q_proj"]) } else { json!([]) };
        let shape = if is_feedforward { [1, SMALL[1]] } else { [SMALL[0], 1] };
        let gains = Nd::from_fn(shape[0], shape[1], |row, col| 0.1 + (row + col) as f64 / 4096.0);
        let tensors = [(format!("base_model.model.{Q}.ia3_l"), gains.f32())].into();
        let config = json!({"peft_type": "IA3", "target_modules": ["q_proj"], "feedforward_modules": feedforward});
        let result = fused(&model, &Folder::peft(&tensors, &config), Fusion::new()).unwrap();
        let (old, old_gaps) = decode(&layout, &model.map(), Q, SMALL);
        let gain = |row, col| gains.values[if is_feedforward { col } else { row }];
        let want = Nd::from_fn(SMALL[0], SMALL[1], |row, col| old.at(row, col) * gain(row, col));
        let new = decode(&layout, &result, Q, SMALL);
        assert_within_a_gap(&layout, &new, &want);
        // Nested scales cannot go far below their offset.
        let [new, old] = [new.1, old_gaps].map(|gaps| gaps.values.iter().sum::<f64>());
        assert!(
            new < old * if layout.name.contains("nested true") { 0.8 } else { 0.3 },
            "{}",
            layout.name
        );
    }
}

#[test]
fn dora_takes_its_norms_from_the_decoded_weight() {
    let nf4 = layouts::bitsandbytes(SMALL, "nf4", true, DType::U8);
    for layout in [nf4, layouts::awq(SMALL), layouts::gptq(SMALL, 4, json!({"desc_act": true}))] {
        let (model, mut dora) = (model_of(&layout, &[Q]), Draft::mlx("dora"));
        let sum = decode(&layout, &model.map(), Q, SMALL).0.plus(1.5, &dora.linear(Q, SMALL));
        let magnitudes = dora.add(&format!("{Q}.m"), &[SMALL[0]]).values;
        let norms: Vec<_> = sum
            .values
            .chunks(SMALL[1])
            .map(|row| row.iter().map(|it| it * it).sum::<f64>().sqrt())
            .collect();
        let want = Nd::from_fn(SMALL[0], SMALL[1], |row, col| {
            magnitudes[row] * sum.at(row, col) / norms[row]
        });
        let result = fused(&model, &dora.save(), Fusion::new()).unwrap();
        assert_within_a_gap(&layout, &decode(&layout, &result, Q, SMALL), &want);
    }
}

#[test]
fn each_of_gpt_oss_s_experts_gets_its_own_update() {
    let (module, [experts, out, input]) = ("model.layers.0.mlp.experts.down_proj", [3, 288, 64]);
    let (shape, layout) =
        ([experts * out, input], layouts::gpt_oss(experts, [experts * out, input]));
    let mut model = model_of(&layout, &[module]);
    model.config["model_type"] = "gpt_oss".into();
    // The same adapter on the dense model says what each value should be.
    let old = decode(&layout, &model.map(), module, shape).0;
    let turned = |values: &Nd| {
        Nd::from_fn(experts * input, out, |row, col| {
            values.at(row / input * out + col, row % input)
        })
    };
    let mut dense =
        Model::of([("model.norm.weight", vec![5])], DType::F16, json!({"model_type": "gpt_oss"}));
    dense.tensors.insert(module.into(), turned(&old).reshaped(&[experts, input, out]).f32());
    let mut adapter =
        Draft::peft(json!({"target_modules": [], "target_parameters": ["mlp.experts.down_proj"]}));
    let rank = experts * adapter.config["r"].as_u64().unwrap() as usize;
    adapter.add("base_model.model.model.layers.0.mlp.experts.lora_A.weight", &[rank, input]);
    adapter.add("base_model.model.model.layers.0.mlp.experts.lora_B.weight", &[out, rank]);
    let want = Nd::of(adapter.fuse(&dense).unwrap().get(module).unwrap());

    let result = fused(&model, &adapter.save(), Fusion::new()).unwrap();
    let (new, gaps) = decode(&layout, &result, module, shape);
    assert_within_a_gap(&layout, &(turned(&new), turned(&gaps)), &want);
    let result = fused(&model, &adapter.save(), Fusion::new().dequantize(true)).unwrap();
    assert_rounded(result.get(module).unwrap(), &want);
}

#[test]
fn a_conv1d_is_stored_as_a_linear_layer_and_comes_out_as_it_was() {
    let (module, shape) = ("transformer.h.0.attn.c_attn", [288, 96]);
    for layout in
        [layouts::bitsandbytes(shape, "nf4", true, DType::U8), layouts::gptq(shape, 4, json!({}))]
    {
        let mut model = model_of(&layout, &[module]);
        model.config["model_type"] = "gpt2".into();
        let lora = Lora::new([(module, shape)], 4, 1);
        let want = decode(&layout, &model.map(), module, shape).0.plus(1.0, &lora.update(module));
        let result = fused(&model, &lora.peft(), Fusion::new()).unwrap();
        assert_within_a_gap(&layout, &decode(&layout, &result, module, shape), &want);
        let result = fused(&model, &lora.peft(), Fusion::new().dequantize(true)).unwrap();
        assert_rounded(result.get(&format!("{module}.weight")).unwrap(), &want.t());

        let adapter = lora.peft();
        let fusion = Fusion::new().adapter(&Adapter::open(&adapter).unwrap(), 1.0);
        let layers = fusion.plan(&model.map().catalog()).unwrap().layers().unwrap();
        let layer = layers.get(&format!("{module}.weight")).unwrap().unwrap();
        assert_eq!([layer.outputs(), layer.inputs()], shape);
    }
}

#[test]
fn updates_that_read_the_weight_work_in_each_format() {
    // GPTQ and AWQ store the inputs as rows, and here those take two bands.
    let shape = [736, 192];
    let formats = layouts::all(SMALL).into_iter().map(|layout| (layout, SMALL));
    let large = [(layouts::gptq(shape, 4, json!({})), shape), (layouts::awq(shape), shape)];
    for (layout, shape) in formats.chain(large) {
        let model = model_of(&layout, &[Q]);
        let old = decode(&layout, &model.map(), Q, shape).0;
        let rotation = cases::oft(Q, shape[1], 12, json!({}), cases::NEUMANN);
        for case in [rotation, cases::hra(Q, shape[1], false), cases::hira(Q, shape)] {
            let result = fused(&model, &case.draft.save(), Fusion::new()).unwrap();
            assert_within_a_gap(&layout, &decode(&layout, &result, Q, shape), &(case.adapt)(&old));
        }
    }
}
