//! Denoisers in FP8 and in GGUF.

use lorafuse::ErrorKind::{NotFinite, Unsupported};
use lorafuse::{DType, Tensor};

use super::*;
use crate::support::gguf::{self, Gguf, Stored};

const KEY: &str = "double_blocks.0.img_attn.qkv.weight";

fn e4m3(code: u8) -> f64 {
    let (exponent, fraction) = (i32::from(code >> 3 & 15), f64::from(code & 7) / 8.0);
    let size =
        if exponent == 0 { fraction / 64.0 } else { (1.0 + fraction) * 2f64.powi(exponent - 7) };
    if code < 128 { size } else { -size }
}

/// An adapter for the middle third of the joined weight, and its update of the whole.
fn adapter() -> (Net, Nd) {
    let mut adapter = Net::new(5);
    let update = adapter.kohya("lora_transformer_transformer_blocks_0_attn_to_k", &[D, D]);
    (adapter, placed(&update, D, 3 * D))
}

/// FLUX with one weight in FP8, and with a scale under this name.
fn fp8(scale: Option<&str>) -> Tensors {
    let (mut tensors, mut random) = (flux_original().tensors(), Random(9));
    let codes: Vec<_> =
        (0..3 * D * D).map(|_| (random.below(64) + 128 * random.below(2)) as u8).collect();
    tensors.insert(KEY.into(), Tensor::from_bytes(DType::F8E4M3, &[3 * D, D], &codes).unwrap());
    let half = Nd { shape: vec![], values: vec![0.5] }.f32();
    tensors.extend(scale.map(|name| (KEY.replace("weight", name), half)));
    tensors
}

#[test]
fn fp8_with_or_without_a_scale_stays_fp8() {
    for name in [None, Some("scale_weight"), Some("weight_scale")] {
        let (tensors, (adapter, update)) = (fp8(name), adapter());
        let file = File::of(safetensors(&tensors, json!({})));
        let (fusion, _file) = fusion(&adapter, 1.0).unwrap();
        let got = fused_with(&file, fusion.clone()).unwrap();
        assert!(
            got.iter()
                .map(|(key, it)| (key, it.dtype()))
                .eq(tensors.iter().map(|(key, it)| (&**key, it.dtype())))
        );
        let decode = |codes: &Tensor, scale: f64| {
            Nd::from_fn(3 * D, D, |row, col| scale * e4m3(codes.bytes()[row * D + col]))
        };
        let scale =
            name.map_or(1.0, |it| Nd::of(got.get(&KEY.replace("weight", it)).unwrap()).values[0]);
        let wanted =
            decode(&tensors[KEY], if name.is_some() { 0.5 } else { 1.0 }).plus(1.0, &update);
        for (got, wanted) in decode(got.get(KEY).unwrap(), scale).values.iter().zip(&wanted.values)
        {
            assert!(
                (got - wanted).abs() <= wanted.abs() / 8.0 + scale / 512.0,
                "{got} for {wanted}"
            );
        }
        let dense = fused_with(&file, fusion.dequantize(true).dtype(DType::F32)).unwrap();
        assert!(dense.iter().map(|(key, _)| key).eq(flux_original().values.keys()));
        assert_rounded(dense.get(KEY).unwrap(), &wanted);
    }
}

#[test]
fn a_components_own_quantization_is_kept_or_taken_out_of_its_config() {
    let ((folder, _), out) = (flux_pipeline(), Folder::new());
    let tensors = fp8(Some("weight_scale_inv"));
    folder
        .write("transformer/diffusion_pytorch_model.safetensors", safetensors(&tensors, json!({})));
    let config =
        |method: &str| json!({"quantization_config": {"quant_method": method}}).to_string();
    folder.write("transformer/config.json", config("fp8"));
    let (fusion, _file) = fusion(&adapter().0, 1.0).unwrap();
    for (is_dense, dtype, wanted) in
        [(false, DType::F8E4M3, config("fp8")), (true, DType::BF16, "{}".into())]
    {
        export(&folder, fusion.clone().dequantize(is_dense), &out.join("out")).unwrap();
        assert_eq!(read_model(out.join("out/transformer")).get(KEY).unwrap().dtype(), dtype);
        assert_eq!(read_json(out.join("out/transformer/config.json")).to_string(), wanted);
    }
    folder.write("text_encoder/config.json", config("gptq"));
    refused(Checkpoint::open(&folder), Unsupported, &["different ways"]);
}

#[test]
fn what_fp8_cannot_hold_or_does_not_explain_is_refused() {
    let (fusion, _file) = fusion(&adapter().0, 1000.0).unwrap();
    let file = |tensors: &Tensors| File::of(safetensors(tensors, json!({})));
    refused(fused_with(file(&fp8(None)), fusion.clone()), NotFinite, &["448"]);
    let mut tensors = fp8(Some("scale_weight"));
    assert!(fused_with(file(&tensors), fusion.clone()).is_ok());
    tensors.insert(KEY.into(), flux_original().values[KEY].f32());
    refused(fused_with(file(&tensors), fusion), Unsupported, &[KEY, "one scale"]);
}

#[test]
fn a_gguf_denoiser_keeps_its_types() {
    let (mut model, (adapter, update)) = (Gguf::new("flux", &[]), adapter());
    flux_original().values.iter().for_each(|(key, values)| _ = model.add(key, values));
    model.add("patch_embedding.weight", &Random(1).array(&[2, 2, 1, 2, 2], 1.0));
    model.tensors.insert(KEY.into(), Stored::q8_0(&flux_original().values[KEY]));
    let file = adapter.file();
    let (got, _) = model.fuse(&file).unwrap();
    let (wanted, found) = (model.get(KEY).plus(1.0, &update), got.get(KEY));
    for row in 0..3 * D {
        let step = (0..D).map(|col| wanted.at(row, col).abs()).fold(0.0, f64::max) / 100.0;
        assert!((0..D).all(|col| (found.at(row, col) - wanted.at(row, col)).abs() <= step));
    }
    assert_eq!(rows(&found, 0, D), rows(&model.get(KEY), 0, D));

    model.set(
        &format!("comfy.gguf.orig_shape.{KEY}"),
        gguf::array([gguf::count(6), gguf::count(512)]),
    );
    refused(model.fuse(&file).map(drop), Unsupported, &[KEY, "another shape"]);
}

#[test]
fn biases_and_kernels_that_were_cast_to_fp8_are_fused_too() {
    let (mut base, mut adapter, mut random) = (flux_original(), Net::new(5), Random(3));
    base.add("patch.weight", &[8, 4, 3, 3]);
    base.add("positions", &[1, 5, 4]);
    base.add("logit_scale", &[]);
    let mut tensors = Tensors::new();
    for (key, old) in &mut base.values {
        let code = |_| (random.below(64) + 128 * random.below(2)) as u8;
        let codes: Vec<_> = old.values.iter().map(code).collect();
        old.values = codes.iter().copied().map(e4m3).collect();
        tensors.insert(key.clone(), Tensor::from_bytes(DType::F8E4M3, &old.shape, &codes).unwrap());
    }
    let bias = adapter.add("lora_transformer_transformer_blocks_0_attn_to_k.diff_b", &[D]);
    let updates = [
        ("patch.weight", adapter.kohya("lora_unet_patch", &[8, 4, 3, 3])),
        ("txt_in.bias", adapter.add("lora_unet_txt_in.diff_b", &[D])),
        ("double_blocks.0.img_attn.qkv.bias", placed(&bias, D, 3 * D)),
    ];
    let (file, (fusion, _file)) =
        (File::of(safetensors(&tensors, json!({}))), fusion(&adapter, 1.0).unwrap());
    let dense = fused_with(&file, fusion.clone().dequantize(true).dtype(DType::F32)).unwrap();
    base.assert_updated(&dense, &updates);
    for (key, got) in fused_with(&file, fusion).unwrap().iter() {
        assert_eq!((got.dtype(), got.shape()), (DType::F8E4M3, tensors[key].shape()));
        for (code, wanted) in got.bytes().iter().zip(Nd::of(dense.get(key).unwrap()).values) {
            assert!((e4m3(*code) - wanted).abs() <= wanted.abs() / 8.0 + 1.0 / 512.0, "{key}");
        }
    }
}

#[test]
fn fp8_with_a_scale_of_another_name_is_refused() {
    for name in ["scale", "fp8_scale", "weight.scale"] {
        let file = File::of(safetensors(&fp8(Some(name)), json!({})));
        refused(fused(file, &adapter().0), Unsupported, &[&KEY.replace("weight", name)]);
    }
    assert!(
        fused(File::of(safetensors(&fp8(Some("input_scale")), json!({}))), &adapter().0).is_ok()
    );
}

#[test]
fn a_gguf_denoiser_is_known_by_its_names_under_any_architecture() {
    let (mut model, (adapter, update)) = (Gguf::new("pig", &[]), adapter());
    flux_original().values.iter().for_each(|(key, values)| _ = model.add(key, values));
    let file = adapter.file();
    let (got, _) = model.fuse(&file).unwrap();
    assert_rounded(&got.get(KEY).f32(), &model.get(KEY).plus(1.0, &update));
}
