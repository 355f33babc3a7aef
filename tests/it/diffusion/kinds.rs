//! LyCORIS's kinds of update, and where each one's scale comes from.

use lorafuse::ErrorKind::{InvalidAdapter, NotFinite, Unsupported};
use lorafuse::{DType, Dialect, Method, ReadOptions, ScaleSource, Tensor};

use super::*;

const MODULE: &str = "lora_unet_layer";

fn base(shape: &[usize]) -> Net {
    Net::new(1).layers(&[("layer", shape)])
}

/// `sum(core[i, j, tap] * up[out, i] * down[j, in])`
fn tucker(up: &Nd, core: &Nd, down: &Nd) -> Nd {
    let (rank, taps) = (core.rows(), core.cols() / core.rows());
    Nd::from_fn(up.rows(), down.cols() * taps, |row, col| {
        let term = |at: usize| {
            let (i, j) = (at / rank, at % rank);
            up.at(row, i) * core.at(i, j * taps + col % taps) * down.at(j, col / taps)
        };
        (0..rank * rank).map(term).sum()
    })
}

fn kron(one: &Nd, other: &Nd) -> Nd {
    let [rows, cols] = [other.rows(), other.cols()];
    Nd::from_fn(one.rows() * rows, one.cols() * cols, |row, col| {
        one.at(row / rows, col / cols) * other.at(row % rows, col % cols)
    })
}

/// An adapter of each kind for a weight of this shape, with its update. Its alpha is 3, and its rank 2.
fn every_kind(module: &str, shape: &[usize]) -> Vec<(Net, Nd)> {
    let (out, channels, taps) = (shape[0], shape[1], &shape[2..]);
    let cols: usize = shape[1..].iter().product();
    let (core, pointwise) = ([&[2, 2], taps].concat(), vec![1; taps.len()]);
    let make = |kind: usize| {
        let mut net = Net::new(5);
        net.alpha(module, 3.0);
        let mut add = |role: &str, shape: &[usize]| net.add(&format!("{module}.{role}"), shape);
        let mut side = |n: usize, has_core: bool| {
            let [a, b] = ["a", "b"].map(|it| format!("hada_w{n}_{it}"));
            match has_core {
                true => tucker(
                    &add(&a, &[2, out]).t(),
                    &add(&format!("hada_t{n}"), &core),
                    &add(&b, &[2, channels]),
                ),
                false => add(&a, &[out, 2]).dot(&add(&b, &[2, cols])),
            }
        };
        let update = match kind {
            0 | 5 => {
                let (one, two) = (side(1, kind == 5), side(2, kind == 5));
                Nd::from_fn(out, cols, |row, col| one.at(row, col) * two.at(row, col))
            }
            1 => {
                let up = add("lora_up.weight", &[&[out, 2], &pointwise[..]].concat());
                up.dot(&add("lora_down.weight", &[&[2], &shape[1..]].concat()))
            }
            // Two whole blocks have the scale 1.
            2 => {
                let inner = add("lokr_w2", &[&[out / 2, channels / 2], taps].concat());
                scaled(&kron(&add("lokr_w1", &[2, 2]), &inner), 1.0 / 1.5)
            }
            3 => kron(
                &add("lokr_w1", &[2, 2]),
                &add("lokr_w2_a", &[out / 2, 2]).dot(&add("lokr_w2_b", &[2, cols / 2])),
            ),
            4 => {
                let outer = add("lokr_w1_a", &[2, 2]).dot(&add("lokr_w1_b", &[2, 2]));
                kron(&outer, &add("lokr_w2", &[&[out / 2, channels / 2], taps].concat()))
            }
            6 => {
                let (a, b) =
                    (add("lokr_w2_a", &[2, out / 2]), add("lokr_w2_b", &[2, channels / 2]));
                kron(&add("lokr_w1", &[2, 2]), &tucker(&a.t(), &add("lokr_t2", &core), &b))
            }
            _ => {
                let up = add("lora_up.weight", &[&[out, 2], &pointwise[..]].concat());
                let down = add("lora_down.weight", &[&[2, channels], &pointwise[..]].concat());
                tucker(&up, &add("lora_mid.weight", &core), &down)
            }
        };
        (net, scaled(&update, 1.5).reshaped(shape))
    };
    (0..if taps.is_empty() { 5 } else { 8 }).map(make).collect()
}

/// Adds magnitudes to a module, and returns what they and its update together add to the weight.
fn with_dora(adapter: &mut Net, module: &str, weight: &Nd, update: &Nd, axis: usize) -> Nd {
    let mut shape = vec![1; weight.shape.len()];
    shape[axis] = weight.shape[axis];
    let magnitudes = adapter.add(&format!("{module}.dora_scale"), &shape).values;
    let (sum, taps) = (weight.plus(1.0, update), weight.cols() / weight.shape[1]);
    let index = |row: usize, col: usize| [row, col / taps][axis];
    let mut squares = vec![0.0; magnitudes.len()];
    for (at, value) in sum.values.iter().enumerate() {
        squares[index(at / sum.cols(), at % sum.cols())] += value * value;
    }
    let change = Nd::from_fn(sum.rows(), sum.cols(), |row, col| {
        let at = index(row, col);
        sum.at(row, col) * magnitudes[at] / squares[at].sqrt() - weight.at(row, col)
    });
    change.reshaped(&weight.shape)
}

#[test]
fn every_kind_fuses_alone_and_under_dora_along_either_axis() {
    for shape in [&[6, 6][..], &[6, 4, 3], &[4, 6, 3, 2]] {
        let base = base(shape);
        for (plain, update) in every_kind(MODULE, shape) {
            for axis in [None, Some(0), Some(1)] {
                let (mut adapter, weight) = (plain.clone(), &base.values["layer.weight"]);
                let change = axis.map_or(update.clone(), |it| {
                    with_dora(&mut adapter, MODULE, weight, &update, it)
                });
                let (fusion, _file) = fusion(&adapter, 0.7).unwrap();
                let got = fused_with(base.file(), fusion).unwrap();
                base.assert_updated(&got, &[("layer.weight", scaled(&change, 0.7))]);
            }
        }
    }
}

#[test]
fn norms_along_the_inputs_take_in_every_block_of_a_large_weight() {
    let shape = [1100, 128, 2, 2];
    let (base, mut adapter) = (base(&shape), Net::new(5));
    let update = adapter.kohya(MODULE, &shape);
    let change = with_dora(&mut adapter, MODULE, &base.values["layer.weight"], &update, 1);
    base.assert_updated(&fused(base.file(), &adapter).unwrap(), &[("layer.weight", change)]);
}

#[test]
fn every_kind_is_worked_out_in_the_adapters_view_of_a_layer() {
    let (split, joined) = (flux(), flux_original());
    let keys = ["q", "k", "v"].map(|it| format!("transformer_blocks.0.attn.to_{it}.weight"));
    let parts = (0..3).map(|at| placed(&split.values[&keys[at]], at * D, 3 * D));
    let qkv = parts.reduce(|sum, part| sum.plus(1.0, &part)).unwrap();
    for axis in [None, Some(0), Some(1)] {
        let changes = |module: &'static str, weight: Nd| {
            every_kind(module, &weight.shape).into_iter().map(move |(mut adapter, update)| {
                let change = axis.map_or(update.clone(), |it| {
                    with_dora(&mut adapter, module, &weight, &update, it)
                });
                (adapter, change)
            })
        };
        for (adapter, change) in changes("lora_unet_double_blocks_0_img_attn_qkv", qkv.clone()) {
            let updates = [0, 1, 2].map(|at| (&*keys[at], rows(&change, at * D, D)));
            split.assert_updated(&fused(split.file(), &adapter).unwrap(), &updates);
        }
        let key = "double_blocks.0.img_attn.qkv.weight";
        for (adapter, change) in
            changes("transformer.transformer_blocks.0.attn.to_k", rows(&joined.values[key], D, D))
        {
            joined.assert_updated(
                &fused(joined.file(), &adapter).unwrap(),
                &[(key, placed(&change, D, 3 * D))],
            );
        }
        let key = "norm_out.linear.weight";
        for (adapter, change) in
            changes("lora_unet_final_layer_adaLN_modulation_1", swapped(&split.values[key]))
        {
            split.assert_updated(
                &fused(split.file(), &adapter).unwrap(),
                &[(key, swapped(&change))],
            );
        }
    }
}

#[test]
fn differences_take_only_the_callers_scale() {
    let (base, mut adapter) = (base(&[4, 2, 1, 2, 2]), Net::new(5));
    let updates = [
        ("layer.weight", adapter.kohya(MODULE, &[4, 2, 1, 2, 2])),
        ("layer.weight", adapter.add("lora_unet_layer.diff", &[4, 2, 1, 2, 2])),
        ("layer.bias", adapter.add("lora_unet_layer.diff_b", &[4])),
    ];
    let (fusion, file) = fusion(&adapter, 0.5).unwrap();
    let got = fused_with(base.file(), fusion).unwrap();
    base.assert_updated(&got, &updates.map(|(key, update)| (key, scaled(&update, 0.5))));
    assert_eq!(Adapter::open(file).unwrap().info().methods(), [Method::Lora, Method::Difference]);
}

#[test]
fn the_header_gives_each_component_its_scale() {
    let ((folder, base), mut adapter) = (flux_pipeline(), Net::new(5));
    let mut config = json!({
        "transformer.r": 2, "transformer.lora_alpha": 6, "transformer.alpha_pattern": {"^proj_out": 1},
        "text_encoder.r": 2, "text_encoder.lora_alpha": 4, "text_encoder.use_rslora": true,
    });
    adapter.metadata["lora_adapter_metadata"] = config.to_string().into();
    let updates = [
        ("transformer.proj_out", 0.5),
        ("transformer.single_transformer_blocks.0.proj_out", 3.0),
        ("text_encoder.encoder.layers.0.mlp.fc1", 4.0 / 2f64.sqrt()),
    ];
    let updates = updates.map(|(module, scale)| {
        let key = format!("{module}.weight");
        (scaled(&adapter.diffusers(module, &base.values[&key].shape), scale), key)
    });
    let updates = updates.each_ref().map(|(update, key)| (&**key, update.clone()));
    base.assert_updated(&fused(&folder, &adapter).unwrap(), &updates);
    let info = Adapter::open(adapter.file()).unwrap().info().clone();
    assert_eq!(
        (info.dialect(), info.scale_source()),
        (Some(Dialect::Diffusers), Some(ScaleSource::Header))
    );
    assert!(info.warnings().is_empty());

    let mut with_alpha = adapter.clone();
    with_alpha.alpha("transformer.proj_out", 2.0);
    refused(Adapter::open(with_alpha.file()), InvalidAdapter, &["scale 1", "gives 0.5"]);
    for (field, value, kind, mention) in [
        ("text_encoder.r", json!(4), InvalidAdapter, "gives 4"),
        ("transformer.use_dora", json!(true), InvalidAdapter, "no magnitudes"),
        ("transformer.init_lora_weights", json!("pissa"), Unsupported, "pissa"),
    ] {
        config[field] = value;
        adapter.metadata["lora_adapter_metadata"] = config.to_string().into();
        refused(Adapter::open(adapter.file()), kind, &["lora_adapter_metadata", mention]);
    }
    let ignoring = ["r", "use_dora", "init_lora_weights"]
        .into_iter()
        .fold(ReadOptions::new(), ReadOptions::ignore_config_field);
    assert!(Adapter::open_with(adapter.file(), &ignoring).is_ok());
}

#[test]
fn a_model_that_saves_its_own_adapter_gives_no_prefixes() {
    let (base, mut adapter) = (base(&[6, 4]), Net::new(5));
    adapter.metadata["lora_adapter_metadata"] = json!({"r": 2, "lora_alpha": 5}).to_string().into();
    let update = scaled(&adapter.diffusers("layer", &[6, 4]), 2.5);
    base.assert_updated(&fused(base.file(), &adapter).unwrap(), &[("layer.weight", update)]);
}

#[test]
fn an_alpha_may_be_an_integer_zero_or_absent() {
    let mut adapter = Net::new(5);
    adapter.metadata = json!({"ss_network_alpha": "16", "ss_network_dim": "2"});
    adapter.factors(MODULE, ["lora_down.weight", "lora_up.weight"], &[6, 4]);
    let open = |alpha: Option<(DType, &[u8])>| {
        let mut tensors = adapter.tensors();
        tensors.extend(alpha.map(|(dtype, bytes)| {
            (format!("{MODULE}.alpha"), Tensor::from_bytes(dtype, &[], bytes).unwrap())
        }));
        let opened = Adapter::from_bytes(
            &safetensors(&tensors, adapter.metadata.clone()),
            None,
            &ReadOptions::new(),
        )?;
        Ok((opened.info().own_scales()[0], opened.info().warnings().concat()))
    };
    assert_eq!(open(Some((DType::I64, &5_i64.to_le_bytes()))), Ok((2.5, String::new())));
    assert_eq!(open(Some((DType::I32, &(-1_i32).to_le_bytes()))), Ok((-0.5, String::new())));
    for (alpha, mention) in [(Some((DType::F16, &[0, 0][..])), "alpha is 0"), (None, "no alpha")] {
        let (scale, warning) = open(alpha).unwrap();
        assert!(scale == 1.0 && warning.contains(mention), "{warning}");
    }
    refused(open(Some((DType::F32, &f32::NAN.to_le_bytes()))), NotFinite, &["alpha"]);
}

#[test]
fn every_tensor_is_used_or_named() {
    for (key, shape, kind, mention) in [
        ("lora_unet_other.oft_blocks", &[2, 2, 2][..], Unsupported, "OFT"),
        ("lora_unet_other.a1.weight", &[2, 2], Unsupported, "GLoRA"),
        ("lora_unet_other.w_norm", &[2], Unsupported, "norms"),
        ("diffusion_model.img_in.reshape_weight", &[2], Unsupported, "reshapes"),
        ("double_blocks.0.processor.qkv_lora1.down.weight", &[2, 2], Unsupported, "XLabs"),
        ("lora_controlnet", &[1], Unsupported, "ControlNet"),
        ("emb_params", &[1, 4], Unsupported, "emb_params"),
        ("lora_unet_other.alpha", &[], InvalidAdapter, "no factors"),
        ("lora_unet_other.lora_up.weight", &[6, 2], InvalidAdapter, "no lora_down"),
        ("lora_unet_layer.lora_A.weight", &[2, 4], InvalidAdapter, "duplicates"),
        ("lora_unet_layer.lokr_w1", &[2, 2], InvalidAdapter, "lokr_w2"),
        ("lora_unet_layer.lora_mid.weight", &[3, 2, 3, 3], InvalidAdapter, "[rank, rank"),
        ("lora_unet_layer.dora_scale", &[6], InvalidAdapter, "[out, 1] or [1, in]"),
        ("lora_unet_layer.dora_scale", &[4, 1], InvalidAdapter, "6 values"),
        ("lora_unet_layer.dora_scale", &[1, 2], InvalidAdapter, "each input channel"),
        ("lora_unet_layer.diff", &[0], InvalidAdapter, "empty"),
    ] {
        let mut adapter = Net::new(5);
        adapter.kohya(MODULE, &[6, 4]);
        adapter.add(key, shape);
        refused(Adapter::open(adapter.file()), kind, &[mention]);
    }
}

#[test]
fn the_norm_of_an_update_takes_in_its_core() {
    let (adapter, update) = every_kind(MODULE, &[4, 6, 3, 2]).pop().unwrap();
    let (file, wanted) =
        (adapter.file(), update.values.iter().map(|it| it * it).sum::<f64>().sqrt());
    let norms = Adapter::open(&file).unwrap().update_norms().unwrap();
    assert!((norms[0].norm() / wanted - 1.0).abs() < 1e-6);
}

#[test]
fn pefts_other_methods_go_into_rows_of_a_joined_layer_and_are_not_divided() {
    use crate::methods::cases;
    let fusion = |case: &cases::Case| {
        Fusion::new().adapter(&Adapter::open(cases::save(&case.draft)).unwrap(), 1.0)
    };
    let methods = |module, shape: [usize; 2]| {
        [
            cases::oft(module, shape[1], 2, json!({}), cases::NEUMANN),
            cases::boft(module, shape, 1, 2),
            cases::hra(module, shape[1], false),
            cases::vera(module, shape),
            cases::hira(module, shape),
            cases::olora(module, shape),
        ]
    };
    let (joined, key) = (flux_original(), "double_blocks.0.img_attn.qkv.weight");
    let old = rows(&joined.values[key], D, D);
    for case in methods("transformer_blocks.0.attn.to_k", [D, D]) {
        let change = placed(&(case.adapt)(&old).plus(-1.0, &old), D, 3 * D);
        joined.assert_updated(&fused_with(joined.file(), fusion(&case)).unwrap(), &[(key, change)]);
    }
    for case in methods("double_blocks.0.img_attn.qkv", [3 * D, D]) {
        refused(fused_with(flux().file(), fusion(&case)), Unsupported, &[case.name, "divided"]);
    }
}

#[test]
fn a_lokr_of_two_factored_blocks_has_the_rank_of_the_second() {
    let (base, mut adapter) = (base(&[6, 4]), Net::new(5));
    let mut add = |role: &str, shape: &[usize]| adapter.add(&format!("{MODULE}.{role}"), shape);
    let outer = add("lokr_w1_a", &[2, 1]).dot(&add("lokr_w1_b", &[1, 2]));
    let inner = add("lokr_w2_a", &[3, 2]).dot(&add("lokr_w2_b", &[2, 2]));
    adapter.alpha(MODULE, 3.0);
    let update = [("layer.weight", scaled(&kron(&outer, &inner), 1.5))];
    base.assert_updated(&fused(base.file(), &adapter).unwrap(), &update);
}

#[test]
fn a_kind_without_factors_is_refused_by_name_under_comfyuis_prefix() {
    for (key, mention) in [
        ("diffusion_model.layer.oft_blocks", "OFT"),
        ("diffusion_model.layer.a1.weight", "GLoRA"),
        ("diffusion_model.layer.set_weight", "replaces"),
        ("double_blocks.0.processor.proj_lora1.down.weight", "XLabs"),
    ] {
        let mut adapter = Net::new(5);
        adapter.add(key, &[2, 2]);
        refused(Adapter::open(adapter.file()), Unsupported, &[key, mention]);
    }
}

#[test]
fn a_header_that_describes_another_method_is_not_read_as_lora() {
    let mut adapter = Net::new(5);
    adapter.diffusers("layer", &[6, 4]);
    for (config, method) in [
        (json!({"r": 2, "init_lora_weights": "pissa"}), "PiSSA"),
        (json!({"r": 2, "init_lora_weights": "olora"}), "OLoRA"),
        (json!({"r": 2, "peft_type": "HIRA"}), "HiRA"),
    ] {
        adapter.metadata["lora_adapter_metadata"] = config.to_string().into();
        refused(Adapter::open(adapter.file()), Unsupported, &["lora_adapter_metadata", method]);
    }
}
