//! A dense base is fused into and quantized in one pass. tests/interop compares with the real tools.

use lorafuse::QuantizedFormat::{Affine, Fp8, Mxfp4};
use lorafuse::{Checkpoint, ErrorKind, ExportOptions, FindingKind, QuantizedFormat, Stage};

use super::*;
use crate::verify::{assert_finds, verify};

const EMBEDDING: &str = "model.embed_tokens";
const HEAD: &str = "lm_head";
const ROUTER: &str = "model.layers.1.mlp.gate";

/// A model of this type with `Q`, `OTHER`, an embedding, a head and these other weights.
fn model(model_type: &str, others: &[(&str, &[usize])]) -> Model {
    let own: [(_, &[usize]); 5] = [
        (Q, &SHAPE),
        (OTHER, &[3, 128]),
        (EMBEDDING, &[19, 128]),
        (HEAD, &[19, 128]),
        ("model.norm", &[128]),
    ];
    let shapes =
        own.iter().chain(others).map(|(it, shape)| (format!("{it}.weight"), shape.to_vec()));
    let config =
        json!({"model_type": model_type, "num_hidden_layers": 2, "tie_word_embeddings": false});
    Model::of(shapes, DType::BF16, config)
}

fn to(format: QuantizedFormat) -> Fusion {
    Fusion::new().quantize(format)
}

fn quantized_modules(map: &WeightMap) -> Vec<&str> {
    map.iter().filter_map(|(name, _)| name.strip_suffix(".scales")).collect()
}

/// The values that `mx.quantize` stores for these, with scales of the type `real`.
fn on_affine_grid(exact: &Nd, bits: usize, group: usize, real: DType) -> Vec<f64> {
    let stored = |value: f32| match real {
        DType::BF16 => half::bf16::from_f32(value).to_f64(),
        DType::F16 => half::f16::from_f32(value).to_f64(),
        _ => f64::from(value),
    };
    let top = ((1 << bits) - 1) as f32;
    let of_group = |values: &[f64]| {
        let values: Vec<_> = values.iter().map(|value| *value as f32).collect();
        let low = values.iter().copied().fold(f32::MAX, f32::min);
        let high = values.iter().copied().fold(f32::MIN, f32::max);
        let (edge, other) = if -low > high { (low, high) } else { (high, low) };
        let scale = edge / (edge / ((other - edge) / top)).round_ties_even();
        let code = |value: &f32| ((value - edge) / scale).round_ties_even().clamp(0.0, top);
        Vec::from_iter(values.iter().map(|it| f64::from(code(it)) * stored(scale) + stored(edge)))
    };
    exact.values.chunks(group).flat_map(of_group).collect()
}

#[test]
fn each_width_holds_the_unrounded_fusion_on_the_grid_that_mlx_chooses() {
    let (model, lora) = (model("llama", &[]), lora(0.05, 3));
    let adapter = lora.peft();
    let exact = fused(&model.map(), &adapter, Fusion::new().dtype(DType::F32)).unwrap();
    let cases = [(2, 32), (3, 64), (4, 128), (5, 32), (6, 128), (8, 64)];
    for ((bits, group), real) in
        cases.into_iter().zip([DType::BF16, DType::F16, DType::F32].repeat(2))
    {
        let fusion = to(Affine(bits)).group_size(group).dtype(real);
        let got = fused(&model.map(), &adapter, fusion).unwrap();
        assert_eq!(quantized_modules(&got), [HEAD, EMBEDDING, Q, OTHER]);
        for module in quantized_modules(&got) {
            let want = on_affine_grid(&unpack(&exact, module), bits, group, real);
            assert!(unpack(&got, module).values == want, "{module} at {bits} bits");
        }
        let description = json!({"group_size": group, "bits": bits, "mode": "affine"});
        assert_eq!(config(&got)["quantization"], description);
        assert_eq!(config(&got)["quantization_config"], description);

        let before = model.get(&format!("{Q}.weight"));
        let (retained, noise) = survival(&before, &unpack(&got, Q), &lora.update(Q));
        let [report] = got.report().unwrap().tensors() else { panic!("only Q changes") };
        assert_eq!(report.bits(), Some(bits));
        assert!((report.retained().unwrap() - retained).abs() < 1e-3, "{retained} {report:?}");
        assert!((report.rounding_error().unwrap() / noise - 1.0).abs() < 1e-3);
    }
}

#[test]
fn mxfp4_has_the_least_scale_that_clips_nothing_and_rounds_ties_to_even() {
    let row = [6.0, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, -0.125, -2.75];
    let values = Nd::from_fn(3, 32, |at, col| match (at, col) {
        (1, 0) => 6.5,
        (0 | 1, _) => row.get(col).copied().unwrap_or(0.0),
        _ => 0.0,
    });
    let mut model = model("llama", &[]);
    model.tensors.insert(format!("{OTHER}.weight"), values.tensor(DType::BF16));
    let got = fuse_with(&model.save(), to(Mxfp4)).unwrap();
    let part = |leaf| got.get(&format!("{OTHER}.{leaf}")).unwrap().bytes();
    assert_eq!(part("scales"), [127, 128, 0]);
    assert_eq!(part("weight")[..5], [0x07, 0x22, 0x44, 0x66, 0xd8]);
    assert_eq!(part("weight")[16..21], [0x05, 0x11, 0x22, 0x44, 0xb8]);
    assert_eq!(part("weight")[32..], [0; 16]);
    assert_eq!(config(&got)["quantization"], json!({"group_size": 32, "bits": 4, "mode": "mxfp4"}));
}

#[test]
fn exporting_loading_stages_and_maps_agree_and_verify_accepts_the_result() {
    let (model, adapter) = (model("llama", &[]), lora(0.1, 3).peft());
    let base = Folder::sharded(&model.tensors, &model.config, |name| usize::from(name.contains(Q)));
    let checkpoint = Checkpoint::open(&base).unwrap();
    for format in [Affine(2), Affine(4), Affine(8), Mxfp4] {
        let fusion = to(format).adapter(&Adapter::open(&adapter).unwrap(), 1.0);
        let (plan, output) = (fusion.plan(checkpoint.catalog()).unwrap(), Folder::new());
        plan.export(&checkpoint, &output, &ExportOptions::new().overwrite(true)).unwrap();
        let whole = read_model(&output);
        assert_same(&whole, &plan.load(&checkpoint).unwrap());
        assert_same(&whole, &fused(&model.map(), &adapter, to(format)).unwrap());
        let stage = |layer| fuse_with(&base, fusion.clone().stage(Stage::layers(layer..layer + 1)));
        let stages = [0, 1].map(|layer| stage(layer).unwrap());
        let tensors = stages.iter().flat_map(|stage| stage.iter());
        assert_same(&whole, &tensors.map(|(name, it)| (name.to_owned(), it.clone())).collect());
        assert_finds(&verify(&model, &adapter, &output), &[]);
    }
    let output = Folder::new();
    let plan = to(Affine(8)).plan(checkpoint.catalog()).unwrap();
    plan.export(&checkpoint, &output, &ExportOptions::new().overwrite(true)).unwrap();
    let missing = [(FindingKind::MissingUpdate, &*format!("{Q}.weight"))];
    assert_finds(&verify(&model, &adapter, &output), &missing);
}

#[test]
fn only_a_loss_that_chance_cannot_explain_is_warned_of() {
    let map = model("llama", &[]).map();
    let reports = (0..6).map(|seed| {
        let got = fused(&map, &lora(1e-4, seed).peft(), to(Affine(4))).unwrap();
        got.report().unwrap().clone()
    });
    let reports: Vec<_> = reports.collect();
    assert!(reports.iter().any(|report| report.median_retained().unwrap() < 0.9));
    assert!(reports.iter().all(|report| report.warnings().is_empty()), "{reports:?}");

    // A model that was dequantized lies on the grid, so a small update is rounded away.
    let mut map = map;
    for fusion in [to(Mxfp4), Fusion::new().dequantize(true)] {
        fusion.plan(&map.catalog()).unwrap().fuse_into(&mut map).unwrap();
    }
    let adapter = lora(0.01, 3).peft();
    let got = fused(&map, &adapter, to(Mxfp4)).unwrap();
    let remedy = "pass Fusion::quantize(QuantizedFormat::Affine(8)), or drop Fusion::quantize";
    let [warning] = got.report().unwrap().warnings() else { panic!("{:?}", got.report()) };
    assert!(warning.ends_with(remedy), "{warning}");
    refused(fused(&map, &adapter, to(Mxfp4).min_retained(0.9)), ErrorKind::UpdateLost, &[remedy]);
    fused(&map, &adapter, to(Affine(8)).min_retained(0.9)).unwrap();
}

#[test]
fn what_quantizing_does_to_any_weight_is_no_fault_of_an_update() {
    // Coarse codes shrink a weight whose values are mostly small, and so work against a gain.
    let mut model = model("llama", &[]);
    let key = format!("{Q}.weight");
    let uniform = model.get(&key);
    let peaked = Nd::from_fn(SHAPE[0], SHAPE[1], |row, col| uniform.at(row, col).powi(3));
    model.tensors.insert(key, peaked.tensor(DType::BF16));
    let gain = [(format!("{Q}.ia3_l"), Nd::from_fn(SHAPE[0], 1, |_, _| 1.03).f32())];
    let settings =
        json!({"peft_type": "IA3", "target_modules": ["q_proj"], "feedforward_modules": []});
    // An update far below BF16's steps decides each value that lies midway between two levels.
    let cases = [(Folder::peft(&gain.into(), &settings), Affine(2)), (lora(1e-5, 3).peft(), Mxfp4)];
    for (adapter, format) in cases {
        let (base, output) = (model.save(), Folder::new());
        let checkpoint = Checkpoint::open(&base).unwrap();
        let plan =
            to(format).adapter(&Adapter::open(&adapter).unwrap(), 1.0).plan(checkpoint.catalog());
        let options = ExportOptions::new().overwrite(true);
        let report = plan.unwrap().export(&checkpoint, &output, &options).unwrap();
        assert!((report.median_retained().unwrap() - 1.0).abs() > 0.5, "{report:?}");
        assert_eq!(report.warnings(), [""; 0]);
        assert_finds(&verify(&model, &adapter, &output), &[]);
    }
}

#[test]
fn the_layers_and_their_widths_are_those_that_mlx_lm_chooses() {
    let narrow = "model.layers.0.mlp.down_proj";
    let others: [(_, &[usize]); 4] = [
        (ROUTER, &[4, 128]),
        (narrow, &[5, 96]),
        ("vision_tower.layers.0.fc1", &[5, 128]),
        ("model.layers.1.mlp.switch_mlp.up_proj", &[4, 5, 128]),
    ];
    let quantize =
        |model_type| fuse_with(&model(model_type, &others).save(), to(Affine(3))).unwrap();
    let got = quantize("glm4_moe");
    assert_eq!(quantized_modules(&got), [HEAD, EMBEDDING, Q, others[3].0, OTHER]);
    let [warning] = got.report().unwrap().warnings() else { panic!("one weight does not fit") };
    assert!(warning.contains(narrow) && warning.contains("[5, 96]"), "{warning}");

    let got = quantize("qwen3_moe");
    let exact = model("qwen3_moe", &others);
    for (module, bits) in [(ROUTER, 8), (others[3].0, 3)] {
        let want = on_affine_grid(&exact.get(&format!("{module}.weight")), bits, 64, DType::BF16);
        assert!(unpack(&got, module).values == want, "{module}");
    }
}

#[test]
fn fp8_goes_to_linear_layers_of_whole_tiles_and_the_config_names_the_others() {
    let tiled = "model.layers.0.mlp.up_proj";
    let others: [(_, &[usize]); 5] = [
        (tiled, &[256, 384]),
        (ROUTER, &[128, 128]),
        ("model.embed_positions", &[128, 128]),
        ("model.layers.1.mlp.experts.0.up_proj", &[64, 128]),
        ("model.layers.1.mlp.experts.1.up_proj", &[64, 128]),
    ];
    let model = model("qwen3_moe", &others).tied();
    let lora = Lora { scale: 0.5, ..Lora::new([(tiled, [256, 384])], 4, 5) };
    let got = fused(&model.map(), &lora.peft(), to(Fp8)).unwrap();
    let scaled = got.iter().filter_map(|(name, _)| name.strip_suffix(".weight_scale_inv"));
    assert_eq!(scaled.collect::<Vec<_>>(), [tiled]);
    let skipped = [HEAD, Q, "model.layers.1.mlp.experts", ROUTER, OTHER];
    let description = json!({"quant_method": "fp8", "activation_scheme": "dynamic",
                             "weight_block_size": [128, 128], "modules_to_not_convert": skipped});
    assert_eq!(config(&got)["quantization_config"], description);

    let exact = &lora.expected(&model, 1.0)[&format!("{tiled}.weight")];
    let part = |leaf| got.get(&format!("{tiled}.{leaf}")).unwrap();
    let (scales, levels) = (Nd::of(part("weight_scale_inv")), small_floats::magnitudes(8));
    let mut largest = [[0.0_f64; 3]; 2];
    for (at, (code, value)) in part("weight").bytes().iter().zip(&exact.values).enumerate() {
        let (row, col) = (at / 384 / 128, at % 384 / 128);
        largest[row][col] = largest[row][col].max(value.abs());
        let wanted = value / scales.at(row, col);
        let level = levels[usize::from(code & 0x7f)] * if code >> 7 == 1 { -1.0 } else { 1.0 };
        let least = levels.iter().map(|it| (it - wanted.abs()).abs()).fold(f64::MAX, f64::min);
        assert!((level - wanted).abs() <= least + 1e-3, "{level} for {wanted}");
    }
    for (scale, largest) in scales.values.iter().zip(largest.as_flattened()) {
        assert!((scale * 448.0 / largest - 1.0).abs() < 1e-6);
    }
}

#[test]
fn a_stored_copy_of_a_tied_head_is_left_out_if_it_is_one() {
    let mut model = model("qwen3", &[]);
    model.config["tie_word_embeddings"] = true.into();
    refused(fuse_with(&model.save(), to(Affine(4))), ErrorKind::InvalidCheckpoint, &["differ"]);

    let table = model.tensors[&format!("{EMBEDDING}.weight")].clone();
    model.tensors.insert(format!("{HEAD}.weight"), table);
    let got = fuse_with(&model.save(), to(Affine(4))).unwrap();
    assert!(got.iter().all(|(name, _)| !name.starts_with(HEAD)));
    let mut map = model.map();
    to(Affine(4)).plan(&map.catalog()).unwrap().fuse_into(&mut map).unwrap();
    assert_same(&got, &map);
    // The last stage has no embedding to use in its place.
    let last = fuse_with(&model.save(), to(Affine(4)).stage(Stage::layers(1..2))).unwrap();
    assert!(unpack(&last, HEAD).values == unpack(&got, EMBEDDING).values);
}

#[test]
fn a_value_that_is_not_finite_is_refused_in_a_weight_with_no_update() {
    for (format, value) in [(Affine(4), f64::NAN), (Mxfp4, f64::NAN), (Mxfp4, f64::INFINITY)] {
        let mut model = model("llama", &[]);
        let values =
            Nd::from_fn(3, 128, |row, col| if (row, col) == (1, 70) { value } else { 1.0 });
        model.tensors.insert(format!("{OTHER}.weight"), values.f32());
        refused(fuse_with(&model.save(), to(format)), ErrorKind::NotFinite, &[OTHER]);
    }
}

#[test]
fn what_cannot_be_quantized_is_refused_with_a_remedy() {
    use ErrorKind::{InvalidArgument, InvalidCheckpoint, Unsupported};
    let expert: [(_, &[usize]); 1] = [("model.layers.1.mlp.experts.0.up_proj", &[5, 128])];
    let (llama, mut packed, mut untyped) =
        (model("llama", &[]), model("llama", &[]), model("", &[]));
    packed.quantize(Q, 4, 64, DType::BF16);
    untyped.config = json!({});
    let mut described = llama.clone();
    described.config["quantization_config"] = json!({"quant_method": "mxfp4"});
    let mut stacked = model("qwen3_5_moe", &[]);
    let stack = Random(1).array(&[2, 128, 128], 1.0).f32();
    stacked.tensors.insert("model.layers.1.mlp.experts.down_proj".into(), stack);
    let converted = model("qwen3_moe", &[("model.layers.1.mlp.switch_mlp.up_proj", &[2, 5, 128])]);
    let cases = [
        (&stacked, to(Fp8), Unsupported, "stack of experts"),
        (&converted, to(Fp8), Unsupported, "converted for mlx-lm"),
        (&model("gpt2", &[]), to(Fp8), Unsupported, "type gpt2"),
        (&packed, to(Affine(4)), InvalidArgument, "already quantized"),
        (&described, to(Affine(4)), InvalidArgument, "already quantized"),
        (&untyped, to(Affine(4)), InvalidCheckpoint, "model_type"),
        (&model("bert", &[]), to(Mxfp4), Unsupported, "type bert"),
        (&model("qwen3_moe", &expert), to(Affine(4)), Unsupported, "experts.0.up_proj"),
        (&Model::llama(1, DType::F32), to(Affine(4)), Unsupported, "nothing would be quantized"),
        (&llama, to(Affine(7)), Unsupported, "7 bits"),
        (&llama, to(Affine(4)).group_size(0), Unsupported, "groups of 0"),
        (&llama, to(Mxfp4).group_size(64), InvalidArgument, "drop Fusion::group_size"),
        (&llama, Fusion::new().group_size(64), InvalidArgument, "drop Fusion::group_size"),
        (&llama, to(Affine(4)).dequantize(true), InvalidArgument, "for a dense base"),
    ];
    for (model, fusion, kind, mention) in cases {
        refused(fuse_with(&model.save(), fusion), kind, &[mention]);
    }
    let file = gguf::converted(&gguf::llama().tensors);
    refused(file.fuse_with(to(Affine(4))).map(drop), InvalidArgument, &["llama-quantize"]);
    // mlx-lm stacks this type's experts together with their scales.
    let got = fuse_with(&model("qwen2_moe", &expert).save(), to(Affine(4))).unwrap();
    assert!(quantized_modules(&got).contains(&expert[0].0));
}
