//! Blending adapters, and saving them for PEFT and mlx-lm.

use lorafuse::Dialect::{MlxLm, Peft};
use lorafuse::{Adapter, BlendOptions, Checkpoint, DType, ErrorKind, Fusion, SaveOptions};
use serde_json::{Value, json};

use crate::support::*;

const Q: &str = "model.layers.0.self_attn.q_proj";

/// The adapter keeps its file open, so the folder may go.
fn open(folder: Folder) -> Adapter {
    Adapter::open(&folder).unwrap()
}

fn on(base: &Folder) -> SaveOptions {
    SaveOptions::new().base(&Checkpoint::open(base).unwrap())
}

#[test]
fn a_blend_is_the_weighted_sum_before_and_after_saving() {
    let model = Model::llama(2, DType::F32);
    let one = Lora::on(&model, &["q_proj", "v_proj"], 2, 2);
    let other = Lora::on(&model, &["q_proj", "up_proj"], 3, 3);
    let mut expected = one.expected(&model, 0.5);
    for (key, fused) in other.expected(&model, -2.0) {
        let update = fused.plus(-1.0, &model.get(&key));
        expected.entry(key).and_modify(|sum| *sum = sum.plus(1.0, &update)).or_insert(fused);
    }
    let (base, folders, output) = (model.save(), [one.peft(), other.mlx()], Folder::new());
    let [first, second] = folders.each_ref().map(|folder| Adapter::open(folder).unwrap());
    let blend = Adapter::blend(&[(&first, 0.5), (&second, -2.0)]).unwrap();
    let fused = fuse_with(&base, Fusion::new().adapter(&blend, 1.0)).unwrap();
    model.assert_fused(&fused, &expected);
    let together = Fusion::new().adapter(&first, 0.5).adapter(&second, -2.0);
    assert_same(&fused, &fuse_with(&base, together).unwrap());

    let update = expected[&format!("{Q}.weight")].plus(-1.0, &model.get(&format!("{Q}.weight")));
    let norm = update.values.iter().map(|value| value * value).sum::<f64>().sqrt();
    assert!((blend.update_norm(Q).unwrap().unwrap() - norm).abs() < 1e-9);
    assert_eq!(blend.update_norm("lm_head").unwrap(), None);

    for dialect in [Peft, MlxLm] {
        for (options, warnings) in [(SaveOptions::new(), 1), (on(&base), 0)] {
            let report = blend.save(&output, dialect, &options.overwrite(true)).unwrap();
            assert_eq!(
                (report.modules(), report.rank(), report.warnings().len()),
                (6, 5, warnings)
            );
            let saved = Adapter::open(&output).unwrap();
            assert_eq!((saved.info().dialect(), saved.info().ranks()), (Some(dialect), vec![5]));
            model.assert_fused(&fuse(&base, &output).unwrap(), &expected);
        }
    }
}

#[test]
fn peft_gets_one_rank_and_a_whole_number_alpha() {
    let (model, output) = (Model::llama(1, DType::F32), Folder::new());
    let base = model.save();
    // The factors are not rounded if alpha is whole, or becomes so when it is doubled.
    for (scale, alpha, is_unrounded) in
        [(10.0 / 3.0, 10, true), (2.5, 15, true), (-1.0, 3, true), (3f64.sqrt(), 3, false)]
    {
        let lora = Lora { scale, ..Lora::on(&model, &["q_proj"], 3, 2) };
        let narrow = Lora { scale, ..Lora::on(&model, &["v_proj"], 1, 3) };
        let blend =
            Adapter::blend(&[(&open(lora.mlx()), 1.0), (&open(narrow.mlx()), 1.0)]).unwrap();
        blend.save(&output, Peft, &SaveOptions::new().overwrite(true)).unwrap();
        let config = read_json(output.join("adapter_config.json"));
        assert_eq!((config["r"].as_u64(), config["lora_alpha"].as_u64()), (Some(3), Some(alpha)));
        assert_eq!((&config["rank_pattern"], &config["alpha_pattern"]), (&json!({}), &json!({})));

        let (mut expected, fused) = (lora.expected(&model, 1.0), fuse(&base, &output).unwrap());
        expected.extend(narrow.expected(&model, 1.0));
        model.assert_fused(&fused, &expected);
        let norms = [&blend, &Adapter::open(&output).unwrap()]
            .map(|it| it.update_norm(Q).unwrap().unwrap());
        assert_eq!((norms[0] / norms[1] - 1.0).abs() < 1e-14, is_unrounded);
    }
}

#[test]
fn budgets_shapes_and_weights_are_checked() {
    let folders = [([1, 1], 2048), ([1, 1], 1), ([1, 2], 1)]
        .map(|(shape, rank)| Lora::new([(Q, shape)], rank, 2).peft());
    let [deep, small, wide] = folders.each_ref().map(|folder| Adapter::open(folder).unwrap());
    let full = Adapter::blend(&[(&deep, 1.0), (&deep, 1.0)]).unwrap();
    let parts = [(&full, 1.0), (&small, 1.0)];
    refused(Adapter::blend(&parts), ErrorKind::Limit, &[Q, "4097", "4096"]);
    let roomy = BlendOptions::new().max_rank(4097);
    Adapter::blend_with(&parts, &roomy.clone().max_elements(8194)).unwrap();
    refused(Adapter::blend_with(&parts, &roomy.max_elements(8193)), ErrorKind::Limit, &["8194"]);
    refused(Adapter::blend(&[(&small, 1.0), (&wide, 1.0)]), ErrorKind::Mismatch, &[Q, "[1, 2]"]);
    refused(Adapter::blend(&[(&small, f64::NAN)]), ErrorKind::NotFinite, &[]);
    refused(Adapter::blend(&[]), ErrorKind::InvalidArgument, &[]);
}

#[test]
fn names_are_translated_only_through_a_base_of_a_known_type() {
    let (mut model, output) = (Model::gpt2(1), Folder::new());
    let adapter = open(Lora::new([("transformer.h.0.attn.c_proj", [HIDDEN, HIDDEN])], 2, 2).peft());
    let save = |options| adapter.save(output.join("out"), MlxLm, &options);
    refused(save(SaveOptions::new()), ErrorKind::InvalidArgument, &["c_proj", "SaveOptions::base"]);
    refused(save(on(&Model::llama(1, DType::F32).save())), ErrorKind::Mismatch, &["c_proj"]);
    let known = model.save();
    model.config["model_type"] = "novel".into();
    refused(save(on(&model.save())), ErrorKind::Unsupported, &["c_proj", "novel"]);
    assert!(snapshot(&output).is_empty());
    save(on(&known)).unwrap();
    let config = read_json(output.join("out/adapter_config.json"));
    assert_eq!(config["lora_parameters"]["keys"], json!(["model.h.0.attn.c_proj"]));
}

#[test]
fn tied_ends_keep_their_meaning() {
    let model = Model::llama(1, DType::F32).tied();
    let (base, output) = (model.save(), Folder::new());
    let mut adapter = Lora::new([("model.embed_tokens", [HIDDEN, VOCABULARY])], 2, 2).mlx();
    let expected = fuse(&base, &adapter).unwrap();
    for (dialect, modules) in [(Peft, 2), (MlxLm, 1)] {
        let saved = Folder::new();
        let report = open(adapter).save(&saved, dialect, &on(&base).overwrite(true)).unwrap();
        assert_eq!(report.modules(), modules);
        assert_same(&fuse(&base, &saved).unwrap(), &expected);
        adapter = saved;
    }
    let head = open(Lora::new([("lm_head", [VOCABULARY, HIDDEN])], 2, 2).peft());
    refused(head.save(output.join("out"), MlxLm, &on(&base)), ErrorKind::Unsupported, &["lm_head"]);
}

#[test]
fn trained_biases_are_saved_in_place_and_not_as_modules() {
    let model = Model::llama(1, DType::F32);
    let (base, v) = (model.save(), "model.layers.0.self_attn.v_proj");
    for (module, shape, leaf) in [(v, [7, HIDDEN], "base_layer.bias"), (Q, [HIDDEN; 2], "bias")] {
        let mut draft = Draft::peft(json!({"bias": "all"}));
        let update = model.updated(&format!("{module}.weight"), &draft.linear(module, shape));
        let bias = (format!("{v}.bias"), draft.add(&format!("{v}.{leaf}"), &[7]));
        let saved = Folder::new();
        open(draft.save()).save(&saved, Peft, &SaveOptions::new().overwrite(true)).unwrap();
        model.assert_fused(&fuse(&base, &saved).unwrap(), &[update, bias].into());
        let config: Value =
            serde_json::from_slice(&snapshot(&saved)["adapter_config.json"]).unwrap();
        assert_eq!([&config["bias"], &config["modules_to_save"]], [&json!("all"), &Value::Null]);
    }
}

#[test]
fn what_a_format_cannot_hold_is_refused_by_name() {
    let model = Model::llama(1, DType::F32);
    let (base, output, lora) = (model.save(), Folder::new(), Lora::on(&model, &["q_proj"], 2, 2));
    let with = |key: &str, tensor, field: &str| {
        let (mut tensors, mut config) = (lora.peft_tensors(), lora.peft_config());
        tensors.insert(key.into(), tensor);
        config[field] = true.into();
        open(Folder::peft(&tensors, &config))
    };
    let save = |parts: &[(&Adapter, f64)], dialect| {
        Adapter::blend(parts).unwrap().save(&output, dialect, &on(&base).overwrite(true))
    };
    let magnitudes = Random(3).array(&[HIDDEN], 1.0).f32();
    let dora = with(&format!("{Q}.lora_magnitude_vector"), magnitudes, "use_dora");
    let (same, apart) = (open(lora.peft()), open(Lora::on(&model, &["v_proj"], 2, 2).peft()));
    refused(save(&[(&dora, 0.5)], Peft), ErrorKind::Unsupported, &[Q, "weight other than 1"]);
    refused(save(&[(&dora, 1.0), (&same, 1.0)], Peft), ErrorKind::Unsupported, &[Q, "second"]);
    refused(save(&[(&dora, 1.0), (&apart, 1.0)], Peft), ErrorKind::Unsupported, &[Q, "v_proj"]);
    let key = "lm_head.weight";
    let changed = with(key, Random(3).array(&[VOCABULARY, HIDDEN], 1.0).f32(), "inference_mode");
    refused(save(&[(&changed, 1.0)], MlxLm), ErrorKind::Unsupported, &[key, "whole"]);
    let gains = [(format!("{Q}.ia3_l"), Random(3).array(&[HIDDEN, 1], 1.0).f32())].into();
    let ia3 = open(Folder::peft(&gains, &json!({"peft_type": "IA3"})));
    refused(save(&[(&ia3, 1.0)], Peft), ErrorKind::Unsupported, &[Q, "IA3"]);
    let drafts = [
        (json!({"peft_type": "LOHA"}), &["hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b"][..]),
        (json!({"peft_type": "LOKR"}), &["lokr_w1", "lokr_w2"]),
        (json!({"trainable_token_indices": [0, 1]}), &["trainable_tokens_delta"]),
        (json!({"target_parameters": ["q_proj.weight"]}), &["lora_A.weight", "lora_B.weight"]),
    ];
    for (config, roles) in drafts {
        let mut draft = Draft::peft(config);
        roles.iter().for_each(|role| drop(draft.add(&format!("{Q}.{role}"), &[2, 2])));
        refused(
            open(draft.save()).save(&output, Peft, &SaveOptions::new().overwrite(true)),
            ErrorKind::Unsupported,
            &[Q],
        );
    }
    let mut attention = Draft::peft(json!({}));
    attention.linear("attn", [12, 4]);
    attention.linear("attn.base_layer.out_proj", [4, 4]);
    let saved = open(attention.save()).save(&output, Peft, &SaveOptions::new().overwrite(true));
    refused(saved, ErrorKind::Unsupported, &["in_proj_weight", "MultiheadAttention"]);
    let bias =
        with(&format!("{Q}.lora_B.bias"), Random(3).array(&[HIDDEN], 1.0).f32(), "lora_bias");
    refused(
        bias.save(&output, Peft, &SaveOptions::new().overwrite(true)),
        ErrorKind::Unsupported,
        &[Q],
    );
    assert!(snapshot(&output).is_empty());

    let copy = with(key, model.tensors[key].clone(), "inference_mode");
    for (adapter, dialect) in [(&dora, MlxLm), (&changed, Peft), (&copy, MlxLm)] {
        save(&[(adapter, 1.0)], dialect).unwrap();
        let expected = fuse_with(&base, Fusion::new().adapter(adapter, 1.0)).unwrap();
        assert_same(&fuse(&base, &output).unwrap(), &expected);
    }
}

#[test]
fn saving_replaces_only_an_adapter_that_is_no_input_and_only_on_success() {
    let model = Model::llama(1, DType::F32);
    let mut lora = Lora::on(&model, &["q_proj"], 2, 2);
    let (base, input, earlier) = (model.save(), lora.peft(), lora.mlx());
    let before = [&base, &input, &earlier].map(snapshot);
    let (adapter, force) = (Adapter::open(&input).unwrap(), SaveOptions::new().overwrite(true));
    refused(adapter.save(&earlier, Peft, &SaveOptions::new()), ErrorKind::Destination, &["exists"]);
    refused(adapter.save(&input, Peft, &force), ErrorKind::Destination, &["input"]);
    refused(adapter.save(&base, Peft, &force), ErrorKind::Destination, &["adapter folder"]);
    lora.factors.get_mut(Q).unwrap().0.values[3] = f64::NAN;
    refused(open(lora.peft()).save(&earlier, Peft, &force), ErrorKind::NotFinite, &[Q]);
    assert_eq!([&base, &input, &earlier].map(snapshot), before);
}
