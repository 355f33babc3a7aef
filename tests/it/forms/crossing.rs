//! An adapter of one tool, on a base in the other's form.

use lorafuse::{Adapter, Conv1dPolicy, DType, ErrorKind, Fusion, Result, Tensor, WeightMap};
use serde_json::json;

use super::{SQUARE, WEIGHT, gpt2, partial, save_as_mlx, shifted, whole};
use crate::support::*;

const NORM: &str = "model.layers.0.input_layernorm";
const CONVOLUTION: &str = "model.layers.0.linear_attn.conv1d";

fn fuse_all(base: &Folder, fusion: Fusion, drafts: &[(&Draft, f64)]) -> Result<WeightMap> {
    let add = |fusion: Fusion, (draft, scale): &(&Draft, f64)| {
        fusion.adapter(&Adapter::open(draft.save()).unwrap(), *scale)
    };
    fuse_with(base, drafts.iter().fold(fusion, add))
}

fn full(key: &str, shape: &[usize]) -> (Draft, Nd) {
    let mut draft = Draft::mlx("full");
    let values = draft.add(key, shape);
    (draft, values)
}

#[test]
fn a_whole_norm_gains_or_loses_one() {
    let (peft, (key, from_peft)) = whole(NORM, &[5]);
    let (mlx, from_mlx) = full(&key, &[5]);
    for model_type in ["qwen3_5_moe", "qwen3_next", "step3p5", "muse_spark"] {
        let model = Model::with(&[(&key, &[5])], json!({"model_type": model_type}));
        for (draft, base, new) in [
            (&peft, save_as_mlx(&model), shifted(&from_peft, 1.0)),
            (&peft, model.save(), from_peft.clone()),
            (&mlx, save_as_mlx(&model), from_mlx.clone()),
            (&mlx, model.save(), shifted(&from_mlx, -1.0)),
        ] {
            for scale in [1.0, 0.25] {
                let old = model.get(&key);
                let expected = [(key.clone(), old.plus(scale, &new.plus(-1.0, &old)))].into();
                let fused = fuse_all(&base, Fusion::new(), &[(draft, scale)]).unwrap();
                model.assert_fused(&fused, &expected);
            }
        }
    }
}

#[test]
fn a_base_that_mlx_lm_would_still_convert_is_original_whatever_its_header_says() {
    let (draft, saved) = whole(NORM, &[5]);
    for (model_type, sign, shape) in [
        ("qwen3_5", "model.layers.0.linear_attn.conv1d.weight", &[5, 1, 3][..]),
        ("step3p5", "model.layers.0.moe.gate.weight", &[2, 5]),
        ("muse_spark", "model.layers.0.post_attention_residual_gate.gate", &[5]),
    ] {
        let config = json!({"model_type": model_type});
        let model = Model::with(&[(&saved.0, &[5]), (sign, shape)], config);
        let fused = fuse(&save_as_mlx(&model), &draft.save()).unwrap();
        model.assert_fused(&fused, &[saved.clone()].into());
    }
}

#[test]
fn a_carried_tensor_must_fit_and_be_the_only_replacement() {
    let (peft, (key, _)) = whole(NORM, &[4]);
    let base = save_as_mlx(&Model::with(&[(&key, &[4])], json!({"model_type": "qwen3_5"})));
    for other in [&whole(NORM, &[4]).0, &full(&key, &[4]).0] {
        let both = fuse_all(&base, Fusion::new(), &[(&peft, 1.0), (other, 1.0)]);
        refused(both, ErrorKind::Mismatch, &[&key, "two replacements"]);
    }
    for shape in [&[5][..], &[2, 2]] {
        refused(fuse(&base, &whole(NORM, shape).0.save()), ErrorKind::Mismatch, &[&key]);
    }
}

#[test]
fn a_whole_depthwise_convolution_takes_the_shape_of_the_bases() {
    let (peft, (key, from_peft)) = whole(CONVOLUTION, &[5, 1, 3]);
    let (mlx, from_mlx) = full(&key, &[5, 3, 1]);
    let model = |shape| Model::with(&[(&key, shape)], json!({"model_type": "mamba"}));
    peft.assert_gives(&model(&[5, 3, 1]), [(&key, from_peft.reshaped(&[5, 3, 1]))]);
    mlx.assert_gives(&model(&[5, 1, 3]), [(&key, from_mlx.reshaped(&[5, 1, 3]))]);
    refused(peft.fuse(&model(&[3, 5, 1])), ErrorKind::Mismatch, &[&key]);
}

#[test]
fn a_quantized_base_whose_convolutions_are_original_is_original() {
    let (draft, (key, saved)) = whole("model.layers.0.conv.conv", &[5, 1, 3]);
    let config = json!({"model_type": "lfm2", "quantization": {"bits": 4, "group_size": 32}});
    let shapes = [(&*key, &[5, 1, 3][..]), ("w.scales", &[1, 1]), ("w.biases", &[1, 1])];
    let mut model = Model::with(&shapes, config);
    let codes = Tensor::from_bytes(DType::U32, &[1, 4], &[7; 16]).unwrap();
    model.tensors.insert("w.weight".into(), codes);
    draft.assert_gives(&model, [(&key, saved)]);
}

#[test]
fn lora_on_a_convolution_follows_its_channels_if_the_shape_shows_that_they_moved() {
    let lora = |inner: [usize; 3]| {
        let mut draft = Draft::peft(json!({}));
        let a = draft.add("stem.lora_A.weight", &[&[2], &inner[..]].concat());
        let product = draft.add("stem.lora_B.weight", &[5, 2, 1, 1]).dot(&a);
        (draft, product)
    };
    let model = |shape: &[usize]| Model::with(&[("stem.weight", shape)], json!({}));
    let ((draft, product), converted) = (lora([4, 2, 3]), model(&[5, 2, 3, 4]));
    let moved = Nd::from_fn(5, 24, |row, col| {
        let (y, x, channel) = (col / 12, col / 4 % 3, col % 4);
        product.at(row, channel * 6 + y * 3 + x)
    });
    let fused = fuse(&save_as_mlx(&converted), &draft.save()).unwrap();
    converted.assert_fused(&fused, &[converted.updated("stem.weight", &moved)].into());

    for (draft, shape) in [(draft, [5, 3, 2, 4]), (lora([3, 3, 3]).0, [5, 3, 3, 3])] {
        let outcome = fuse(&save_as_mlx(&model(&shape)), &draft.save());
        refused(outcome, ErrorKind::Mismatch, &["stem.weight", "reorders the axes"]);
    }
}

#[test]
fn mlx_lms_whole_projections_go_into_conv1d_layers_on_the_terms_of_its_factors() {
    let qkv = "h.1.attn.c_attn.weight";
    let model = partial(Some((qkv, &[4, 12])), gpt2());
    let (mut draft, square) = full(WEIGHT, &[4, 4]);
    let oblong = draft.add(qkv, &[12, 4]);
    refused(draft.fuse(&model), ErrorKind::Layout, &[SQUARE, "Conv1D"]);
    let fusion = Fusion::new().conv1d(Conv1dPolicy::Transpose);
    let fused = fuse_all(&model.save(), fusion, &[(&draft, 1.0)]).unwrap();
    model.assert_fused(&fused, &[(WEIGHT.into(), square.t()), (qkv.into(), oblong.t())].into());
}

#[test]
fn a_turned_projection_takes_lora_beside_it_but_not_dora() {
    let model = partial(Some(("h.1.attn.c_attn.weight", &[12, 4])), gpt2());
    let (mut draft, (key, saved)) = whole(SQUARE, &[4, 4]);
    let product = draft.linear(SQUARE, [4, 4]);
    draft.assert_gives(&model, [(key, saved.t().plus(1.5, &product))]);
    draft.config["use_dora"] = true.into();
    draft.add(&format!("{SQUARE}.lora_magnitude_vector"), &[4]);
    refused(draft.fuse(&model), ErrorKind::Unsupported, &[WEIGHT, "rescales"]);
}
