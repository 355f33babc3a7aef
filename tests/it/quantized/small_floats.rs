//! mxfp4, mxfp8 and nvfp4 hold an update in their own format.

use lorafuse::{Checkpoint, ErrorKind, ExportOptions, FindingKind, Tensor};

use super::*;
use crate::verify::{assert_finds, verify};

const MODES: [(&str, usize, usize); 3] = [("mxfp4", 4, 32), ("mxfp8", 8, 32), ("nvfp4", 4, 16)];

/// The values of the codes that have no sign, in rising order.
pub fn magnitudes(bits: usize) -> Vec<f64> {
    let e4m3 = |code: i32| match code / 8 {
        0 => f64::from(code) / 512.0,
        exponent => f64::from(8 + code % 8) * 2f64.powi(exponent - 10),
    };
    if bits == 4 {
        vec![0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]
    } else {
        (0..127).map(e4m3).collect()
    }
}

/// The values of a scale's byte.
fn scales(mode: &str) -> Vec<f64> {
    if mode == "nvfp4" { magnitudes(8) } else { (-127..128).map(|e| 2f64.powi(e)).collect() }
}

/// The index of the nearest of these rising values.
fn nearest(values: &[f64], to: f64) -> usize {
    let above = values.partition_point(|value| *value < to).clamp(1, values.len() - 1);
    above - usize::from(to - values[above - 1] < values[above] - to)
}

/// A model whose `Q` holds these values, with each scale and each code rounded to the nearest.
fn stored(values: &Nd, (mode, bits, group): (&str, usize, usize)) -> Model {
    let (levels, scales) = (magnitudes(bits), scales(mode));
    let (mut codes, mut scale_codes) = (vec![0; values.values.len() * bits / 8], Vec::new());
    for (index, values) in values.values.chunks(group).enumerate() {
        let size = values.iter().fold(0.0, |size, value| value.abs().max(size));
        let scale = nearest(&scales, size / levels[levels.len() - 1]);
        scale_codes.push(scale as u8);
        for (at, value) in (index * group..).zip(values) {
            let sign = usize::from(*value < 0.0) << (bits - 1);
            let code = sign | nearest(&levels, value.abs() / scales[scale]);
            codes[at * bits / 8] |= (code << (at * bits % 8)) as u8;
        }
    }
    let (rows, cols) = (values.rows(), values.cols());
    let mut model = dense([1, 1]);
    let parts = [
        ("weight", Tensor::from_bytes(DType::U32, &[rows, cols * bits / 32], &codes)),
        ("scales", Tensor::from_bytes(DType::U8, &[rows, cols / group], &scale_codes)),
    ];
    model.tensors.extend(parts.map(|(leaf, tensor)| (format!("{Q}.{leaf}"), tensor.unwrap())));
    model.config["quantization"] = json!({"group_size": group, "bits": bits, "mode": mode});
    model
}

fn decoded(map: &WeightMap, (mode, bits, group): (&str, usize, usize)) -> Nd {
    let [codes, scale_codes] =
        ["weight", "scales"].map(|leaf| map.get(&format!("{Q}.{leaf}")).unwrap());
    let (levels, scales, cols) = (magnitudes(bits), scales(mode), scale_codes.shape()[1] * group);
    assert_eq!(codes.shape()[1] * 32, cols * bits);
    Nd::from_fn(codes.shape()[0], cols, |row, col| {
        let at = row * cols + col;
        let code = usize::from(codes.bytes()[at * bits / 8]) >> (at * bits % 8) & ((1 << bits) - 1);
        let sign = if code >> (bits - 1) == 1 { -1.0 } else { 1.0 };
        let scale = scales[usize::from(scale_codes.bytes()[at / group])];
        sign * levels[code & ((1 << (bits - 1)) - 1)] * scale
    })
}

fn weights() -> Nd {
    Random(3).array(&SHAPE, 1.0)
}

#[test]
fn small_and_large_updates_survive_and_verify() {
    for format in MODES {
        let model = stored(&weights(), format);
        let (folder, before) = (model.save(), decoded(&model.map(), format));
        let base = Checkpoint::open(&folder).unwrap();
        // The nearest code would erase most of the first. The second needs new scales.
        for lora in [lora(if format.1 == 4 { 0.02 } else { 0.004 }, 1), lora(2.0, 2)] {
            let (adapter, output) = (lora.mlx(), Folder::new());
            let fusion = Fusion::new().adapter(&Adapter::open(&adapter).unwrap(), 1.0);
            let plan = fusion.threads(3).plan(base.catalog()).unwrap();
            let report = plan.export(&base, output.join("out"), &ExportOptions::new()).unwrap();
            let result = read_model(output.join("out"));
            assert_same(&result, &fused(&model.map(), &adapter, Fusion::new().threads(1)).unwrap());
            assert_eq!(read_json(output.join("out/config.json")), model.config);

            let (retained, error) = survival(&before, &decoded(&result, format), &lora.update(Q));
            assert!((retained - 1.0).abs() < 0.05, "{format:?} retained {retained}");
            assert!((report.median_retained().unwrap() - retained).abs() < 1e-3);
            assert!((report.median_rounding_error().unwrap() / error - 1.0).abs() < 1e-2);
            assert_finds(&verify(&model, &adapter, output.join("out")), &[]);
        }
    }
}

#[test]
fn verify_finds_an_update_that_was_rounded_away_or_doubled() {
    for format in MODES {
        let (model, key) = (stored(&weights(), format), format!("{Q}.weight"));
        let before = decoded(&model.map(), format);
        let merged = |lora: &Lora, times| stored(&before.plus(times, &lora.update(Q)), format);
        let (small, large) = (lora(if format.1 == 4 { 0.02 } else { 0.002 }, 1), lora(0.5, 2));
        let check = |lora: &Lora, times| verify(&model, &lora.mlx(), merged(lora, times).save());
        assert_finds(&check(&large, 1.0), &[]);
        assert_finds(&check(&small, 1.0), &[(FindingKind::RoundedAway, &key)]);
        assert_finds(&check(&large, 2.0), &[(FindingKind::WrongScale, &key)]);
    }
}

#[test]
fn a_zero_update_keeps_every_byte() {
    for format in MODES {
        let base = stored(&weights(), format).map();
        assert_same(&fused(&base, &lora(0.0, 1).mlx(), Fusion::new()).unwrap(), &base);
    }
}

#[test]
fn mxfp4_widens_to_mxfp8_and_no_other_width_changes() {
    let [mxfp4, mxfp8, nvfp4] = MODES;
    let (base, lora) = (stored(&weights(), mxfp4).map(), lora(0.02, 1));
    let result = fused(&base, &lora.mlx(), Fusion::new().bits(8)).unwrap();
    assert_eq!(
        config(&result)["quantization"][Q],
        json!({"group_size": 32, "bits": 8, "mode": "mxfp8"})
    );
    let (retained, error) =
        survival(&decoded(&base, mxfp4), &decoded(&result, mxfp8), &lora.update(Q));
    assert!((retained - 1.0).abs() < 0.02 && error < 1.2, "{retained} and {error}");

    for (format, bits) in [(mxfp4, 6), (mxfp8, 4), (nvfp4, 8)] {
        let result =
            fused(&stored(&weights(), format).map(), &lora.mlx(), Fusion::new().bits(bits));
        refused(result, ErrorKind::Unsupported, &[Q, format.0, "Fusion::dequantize"]);
    }
}

#[test]
fn a_value_past_nvfp4s_largest_scale_is_an_error() {
    let base = stored(&weights(), MODES[2]).map();
    refused(fused(&base, &lora(1e4, 1).mlx(), Fusion::new()), ErrorKind::NotFinite, &[Q, "nvfp4"]);
}

#[test]
fn the_remedy_for_noise_is_one_that_the_format_has() {
    for (format, can_widen) in MODES.into_iter().zip([true, false, false]) {
        let base = stored(&weights(), format).map();
        let result = fused(&base, &lora(5e-4, 1).mlx(), Fusion::new()).unwrap();
        let warning = result.report().unwrap().warnings().last().unwrap();
        assert!(warning.contains("noise") && warning.contains("Fusion::dequantize"), "{warning}");
        assert_eq!(warning.contains("Fusion::bits(8)"), can_widen, "{warning}");
    }
}
