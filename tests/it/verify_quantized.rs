//! `Plan::verify` on 4-bit weights, where a small update lies within rounding of the base.

use lorafuse::FindingKind::*;
use lorafuse::{Adapter, Checkpoint, DType, ExportOptions, Fusion, Tensor, Verification};
use serde_json::json;

use crate::support::{Folder, Lora, Model, Nd, Random};
use crate::verify::{assert_finds, verify};

const MODULE: &str = "model.layers.0.self_attn.q_proj";
const KEY: &str = "model.layers.0.self_attn.q_proj.weight";

/// A model of one weight, on the nearest codes of a grid from each group's least value to its greatest.
fn quantized(values: &Nd) -> Model {
    let (mut codes, mut scales, mut biases) = (Vec::new(), Vec::new(), Vec::new());
    for group in values.values.chunks(64) {
        let low = group.iter().copied().fold(f64::MAX, f64::min);
        let scale = (group.iter().copied().fold(f64::MIN, f64::max) - low) / 15.0;
        let code = |value: f64| ((value - low) / scale).round() as u8;
        codes.extend(group.chunks(2).map(|two| code(two[0]) | code(two[1]) << 4));
        scales.push(scale);
        biases.push(low);
    }
    let (rows, cols) = (values.rows(), values.cols());
    let by_group = |values| Nd { shape: vec![rows, cols / 64], values }.f32();
    let tensors = [
        (KEY.to_owned(), Tensor::from_bytes(DType::U32, &[rows, cols / 8], &codes).unwrap()),
        (format!("{MODULE}.scales"), by_group(scales)),
        (format!("{MODULE}.biases"), by_group(biases)),
    ];
    Model {
        tensors: tensors.into(),
        config: json!({"quantization": {"bits": 4, "group_size": 64}}),
    }
}

/// Values that are on such a grid already, and an update of a twentieth of its step.
fn case(size: usize) -> (Nd, Lora) {
    let mut random = Random(7);
    let mut code = |at: usize| [0, 15].get(at % 64).copied().unwrap_or_else(|| random.below(16));
    let values = (0..size * size).map(|at| code(at) as f64 / 8.0 - 1.0).collect();
    let lora = Lora { scale: 0.04, ..Lora::new([(MODULE, [size, size])], 4, 2) };
    (Nd { shape: vec![size, size], values }, lora)
}

fn ours(base: &Model, lora: &Lora, scale: f64, options: Fusion) -> Verification {
    let (folder, adapter, output) = (base.save(), lora.peft(), Folder::new());
    let checkpoint = Checkpoint::open(&folder).unwrap();
    let plan = options.adapter(&Adapter::open(&adapter).unwrap(), scale).plan(checkpoint.catalog());
    plan.unwrap().export(&checkpoint, output.join("fused"), &ExportOptions::new()).unwrap();
    verify(base, &adapter, output.join("fused"))
}

#[test]
fn stochastic_rounding_passes_at_the_right_scale_only() {
    let (values, lora) = case(256);
    let base = quantized(&values);
    for options in [Fusion::new(), Fusion::new().bits(8), Fusion::new().dequantize(true)] {
        let found = ours(&base, &lora, 1.0, options);
        assert_finds(&found, &[]);
        assert!(
            found.warnings().is_empty() && (found.median_retained().unwrap() - 1.0).abs() < 0.1
        );
    }
    assert_finds(&ours(&base, &lora, 2.0, Fusion::new()), &[(WrongScale, KEY)]);
    assert_finds(&ours(&base, &lora, 0.5, Fusion::new()), &[(RoundedAway, KEY)]);
    assert_finds(&verify(&base, &lora.peft(), base.save()), &[(MissingUpdate, KEY)]);
}

#[test]
fn the_nearest_code_erases_a_small_update_and_keeps_a_large_one() {
    let (values, small) = case(128);
    let nearest = |lora: &Lora| {
        let fused = quantized(&values.plus(1.0, &lora.update(MODULE)));
        verify(&quantized(&values), &lora.peft(), fused.save())
    };
    assert_finds(&nearest(&small), &[(RoundedAway, KEY)]);
    assert_finds(&nearest(&Lora { scale: 1.0, ..small }), &[]);
}

#[test]
fn a_wrong_scale_of_one_group_is_found() {
    let (values, lora) = case(64);
    let lora = Lora { scale: 1.0, ..lora };
    let mut wrong = values.plus(1.0, &lora.update(MODULE));
    wrong.values[70] += 5.0;
    let found = verify(&quantized(&values), &lora.peft(), quantized(&wrong).save());
    assert_finds(&found, &[(WrongValues, KEY)]);
}

#[test]
fn an_update_too_small_to_measure_passes_with_a_warning() {
    let (values, lora) = case(64);
    let found = ours(&quantized(&values), &Lora { scale: 0.004, ..lora }, 1.0, Fusion::new());
    assert_finds(&found, &[]);
    assert!(found.warnings()[0].contains(KEY));
}
