//! Turning a fine-tuned model into an adapter.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use lorafuse::ErrorKind::*;
use lorafuse::{Checkpoint, DType, ExtractOptions, Rank, Result, RunOptions, SaveReport};
use serde_json::{Value, json};

use crate::support::*;

const Q: &str = "model.layers.0.self_attn.q_proj.weight";
const TABLE: &str = "model.embed_tokens.weight";

fn extract_with(
    base: &Folder,
    tuned: &Folder,
    rank: Rank,
    options: ExtractOptions,
) -> Result<(Folder, SaveReport)> {
    let (base, tuned, out) = (Checkpoint::open(base)?, Checkpoint::open(tuned)?, Folder::new());
    let report = lorafuse::extract(&base, &tuned, rank, &out, &options.overwrite(true));
    assert!(report.is_ok() || snapshot(&out).is_empty());
    Ok((out, report?))
}

fn extract(base: &Model, tuned: &Model, rank: usize) -> Result<(Folder, SaveReport)> {
    extract_with(&base.save(), &tuned.save(), Rank::Fixed(rank), ExtractOptions::new())
}

/// The model with a change of rank 2 to each tensor whose name has one of these words.
fn trained(model: &Model, words: &[&str]) -> Model {
    let (mut tuned, mut random) = (model.clone(), Random(21));
    for (name, tensor) in &mut tuned.tensors {
        if words.iter().any(|word| name.contains(word)) {
            let old = Nd::of(tensor);
            let change =
                random.array(&[old.rows(), 2], 0.3).dot(&random.array(&[2, old.cols()], 0.3));
            *tensor = old.plus(1.0, &change).tensor(tensor.dtype());
        }
    }
    tuned
}

/// Asserts that the adapter, fused into the base, gives the tuned model. Returns the configs of the
/// adapter and of that fusion.
#[track_caller]
fn assert_round_trip(base: &Model, tuned: &Model, adapter: &Folder) -> [Value; 2] {
    let fused = fuse(&base.save(), adapter).unwrap();
    for (name, tensor) in &tuned.tensors {
        assert_rounded(fused.get(name).expect(name), &Nd::of(tensor));
    }
    assert!(
        fused.iter().all(|it| tuned.tensors.contains_key(it.0) || base.tensors.contains_key(it.0))
    );
    [
        read_json(adapter.join("adapter_config.json")),
        serde_json::from_str(fused.config().unwrap()).unwrap(),
    ]
}

fn keys(adapter: &Folder) -> Vec<String> {
    read_model(adapter).iter().map(|it| it.0.replace("base_model.model.", "")).collect()
}

#[test]
fn a_fused_adapter_comes_back_on_any_number_of_threads() {
    let shapes: [(&str, &[usize]); 3] = [
        ("h.0.tall.weight", &[310, 270]),
        ("h.0.wide.weight", &[261, 333]),
        ("h.0.thin.weight", &[9, 400]),
    ];
    let base = Model::with(&shapes, json!({}));
    let lora = Lora::on(&base, &[""], 8, 5);
    let mut tuned = base.clone();
    tuned.tensors = lora.expected(&base, 0.02).into_iter().map(|it| (it.0, it.1.f32())).collect();
    let (base, tuned) = (base.save(), tuned.save());
    let [(out, report), (again, _)] = [1, 3].map(|threads| {
        extract_with(&base, &tuned, Rank::Fixed(8), ExtractOptions::new().threads(threads)).unwrap()
    });
    assert_eq!(snapshot(&out), snapshot(&again));
    assert!(report.least_kept().unwrap().kept() > 0.99999 && report.warnings().is_empty());
    let tensors = read_model(&out);
    for module in lora.factors.keys() {
        let factor = |role| {
            Nd::of(tensors.get(&format!("base_model.model.{module}.lora_{role}.weight")).unwrap())
        };
        let (found, whole) = (factor("B").dot(&factor("A")), lora.update(module));
        assert!(found.distance(&whole.plus(0.02 - 1.0, &whole)) < 1e-4, "{module}");
    }
}

#[test]
fn a_low_rank_keeps_the_largest_part_and_warns_if_that_is_little() {
    let base = Model::llama(1, DType::F32);
    let (svd, mut tuned) =
        (Random(2).with_spectrum([HIDDEN, HIDDEN], &[5.0, 4.0, 3.0, 2.0]), base.clone());
    tuned.tensors.insert(Q.into(), base.get(Q).plus(1.0, &truncated(&svd, 4)).f32());
    for (wanted, rank, kept) in [(Rank::Fixed(1), 1, 25.0), (Rank::Energy(0.9), 3, 50.0)] {
        let (out, report) =
            extract_with(&base.save(), &tuned.save(), wanted, ExtractOptions::new()).unwrap();
        assert!(report.rank() == rank && (report.kept().unwrap() - kept / 54.0).abs() < 1e-6);
        assert_eq!(report.warnings().concat().contains("keeps only 0.463"), rank == 1);
        let expected = [(Q.into(), base.get(Q).plus(1.0, &truncated(&svd, rank)))];
        base.assert_fused(&fuse(&base.save(), &out).unwrap(), &expected.into());
    }
}

#[test]
fn norms_and_biases_are_whole_and_what_is_unchanged_is_left_out() {
    let base = Model::llama(2, DType::F32);
    let tuned = trained(&base, &["0.self_attn.v_proj", "1.self_attn.v_proj.bias", "model.norm"]);
    let (out, report) = extract(&base, &tuned, 2).unwrap();
    let [config, _] = assert_round_trip(&base, &tuned, &out);
    let expected = [
        "model.layers.0.self_attn.v_proj.base_layer.bias",
        "model.layers.0.self_attn.v_proj.lora_A.weight",
        "model.layers.0.self_attn.v_proj.lora_B.weight",
        "model.layers.1.self_attn.v_proj.bias",
        "model.norm.weight",
    ];
    assert_eq!((keys(&out), report.whole().len()), (expected.map(String::from).into(), 3));
    assert_eq!(
        [&config["modules_to_save"], &config["bias"]],
        [&json!(["model.norm"]), &json!("all")]
    );
}

#[test]
fn a_model_that_was_only_saved_in_another_type_has_not_changed() {
    let base = Model::llama(1, DType::F32);
    for dtype in [DType::BF16, DType::F16] {
        let mut tuned = base.clone();
        tuned.tensors.values_mut().for_each(|it| *it = Nd::of(it).tensor(dtype));
        refused(extract(&base, &tuned, 2).map(drop), InvalidArgument, &["nothing to extract"]);

        let tuned = trained(&tuned, &["model.norm", "q_proj"]);
        let (out, report) = extract(&base, &tuned, HIDDEN).unwrap();
        assert_eq!((report.modules(), report.whole()), (1, &["model.norm.weight".to_owned()][..]));
        let saved = read_model(&out);
        assert!(
            saved.get("base_model.model.model.norm.weight")
                == tuned.tensors.get("model.norm.weight")
        );
        assert_rounded(fuse(&base.save(), &out).unwrap().get(Q).unwrap(), &tuned.get(Q));
    }
}

#[test]
fn conv1d_is_transposed_and_a_tied_table_stays_tied() {
    let base = Model::gpt2(1);
    let tuned = trained(&base, &[""]);
    let (out, report) = extract(&base, &tuned, 2).unwrap();
    let [config, fused] = assert_round_trip(&base, &tuned, &out);
    assert_eq!(config["modules_to_save"], json!(["transformer.ln_f", "transformer.wpe"]));
    assert!(config["fan_in_fan_out"] == true && fused["tie_word_embeddings"] != false);
    assert!(keys(&out).contains(&"lm_head.lora_A.weight".into()));
    assert!(report.warnings().concat().contains("would add twice"));
}

#[test]
fn a_head_that_training_untied_is_measured_against_the_table() {
    let base = Model::llama(1, DType::F32).tied();
    let mut tuned = base.clone();
    tuned.tensors.insert("lm_head.weight".into(), trained(&base, &[TABLE]).tensors[TABLE].clone());
    tuned.config["tie_word_embeddings"] = false.into();
    let (out, _) = extract(&base, &tuned, 2).unwrap();
    assert_eq!(keys(&out), ["lm_head.lora_A.weight", "lm_head.lora_B.weight"]);
    assert_eq!(assert_round_trip(&base, &tuned, &out)[1]["tie_word_embeddings"], false);
}

#[test]
fn new_tokens_are_whole_even_if_no_layer_changed() {
    let base = Model::llama(1, DType::F32).tied();
    let mut tuned = base.clone();
    tuned.tensors.insert(TABLE.into(), Random(8).array(&[VOCABULARY + 2, HIDDEN], 1.0).f32());
    tuned.config["vocab_size"] = (VOCABULARY + 2).into();
    let (out, report) = extract(&base, &tuned, 2).unwrap();
    let [_, fused] = assert_round_trip(&base, &tuned, &out);
    assert_eq!(report.whole(), ["lm_head.weight", TABLE]);
    assert!(fused["vocab_size"] == VOCABULARY + 2 && fused["tie_word_embeddings"] == true);
    assert!(report.warnings().concat().contains("resize_token_embeddings(21)"));
}

#[test]
fn a_new_head_brings_its_class_and_labels_and_the_tokenizer_follows() {
    let base = Model::llama(1, DType::F32);
    let mut tuned = trained(&base, &["q_proj"]);
    let plain = extract(&base, &tuned, 2).unwrap().0;
    assert!(!plain.join("config.json").exists());

    tuned.tensors.remove("lm_head.weight");
    tuned.tensors.insert("score.weight".into(), Random(8).array(&[2, HIDDEN], 1.0).f32());
    let changes = json!({"architectures": ["LlamaForSequenceClassification"], "id2label": {"0": "no", "1": "yes"}, "rope_theta": 5e5});
    tuned.config = merged(tuned.config, changes.clone());
    let folder = tuned.save();
    folder.write("chat_template.jinja", "trained with this").write("optimizer.pt", "state");
    let (out, report) =
        extract_with(&base.save(), &folder, Rank::Fixed(2), ExtractOptions::new()).unwrap();
    let [config, fused] = assert_round_trip(&base, &tuned, &out);
    assert!(config["task_type"] == "SEQ_CLS" && merged(fused.clone(), changes) == fused, "{fused}");
    let warnings = report.warnings().concat();
    assert!(warnings.contains("lacks lm_head.weight"));
    assert!(warnings.contains("rope_theta, id2label, and PEFT reads no"), "{warnings}");
    let files =
        ["adapter_config.json", "adapter_model.safetensors", "chat_template.jinja", "config.json"];
    assert_eq!(Vec::from_iter(snapshot(&out).into_keys()), files);
}

#[test]
fn a_module_that_peft_copies_has_all_its_tensors() {
    let shapes: [(&str, &[usize]); 8] = [
        ("h.0.fc.weight", &[5, 4]),
        ("h.0.mixer.A_log", &[3]),
        ("h.0.mixer.in_proj.weight", &[6, 4]),
        ("h.0.conv.weight", &[4, 1, 3]),
        ("h.0.conv.bias", &[4]),
        ("norm.weight", &[4]),
        ("h.0.pre_norm.weight", &[4]),
        ("scale", &[1]),
    ];
    let mut base = Model::with(&shapes, json!({}));
    base.tensors.insert("h.0.attn.bias".into(), Random(1).array(&[1, 1, 2, 2], 1.0).f32());
    let mut tuned = trained(&base, &["fc", "mixer", "conv.weight"]);
    tuned.tensors.insert("norm.weight".into(), Random(9).array(&[4], 1.0).f32());
    tuned.tensors.remove("h.0.attn.bias");
    let (out, report) = extract(&base, &tuned, 2).unwrap();
    let [config, _] = assert_round_trip(&base, &tuned, &out);
    assert_eq!(config["modules_to_save"], json!(["h.0.conv", "h.0.mixer", "h.0.pre_norm", "norm"]));
    assert_eq!((report.whole().len(), report.modules()), (6, 1));
    assert!(
        matches!(report.warnings(), [only] if only.ends_with("h.0.conv, h.0.mixer")),
        "{report:?}"
    );

    refused(
        extract(&base, &trained(&tuned, &["scale"]), 2).map(drop),
        Unsupported,
        &["scale changed"],
    );
}

#[test]
fn one_changed_expert_gives_factors_to_all_and_a_warning_where_peft_passes_over_them() {
    let keys = (0..2).flat_map(|expert| {
        ["w1", "w2", "w3"]
            .map(|it| format!("model.layers.0.block_sparse_moe.experts.{expert}.{it}.weight"))
    });
    for (model_type, is_warned) in [("mixtral", false), ("phimoe", true)] {
        let base = Model::of(
            keys.clone().map(|key| (key, vec![5, 5])),
            DType::F32,
            json!({"model_type": model_type}),
        );
        let tuned = trained(&base, &["1.w3"]);
        let (out, report) = extract(&base, &tuned, 2).unwrap();
        let [config, _] = assert_round_trip(&base, &tuned, &out);
        assert!(
            config["target_modules"]
                .as_array()
                .unwrap()
                .contains(&json!("model.layers.0.mlp.experts.w2"))
        );
        assert_eq!(
            (report.modules(), report.warnings().concat().contains("passes over")),
            (6, is_warned)
        );
    }
}

#[test]
fn a_model_that_is_no_fine_tune_of_the_base_is_refused() {
    let base = Model::llama(2, DType::F32);
    let mut wider = base.clone();
    wider.tensors.insert(Q.into(), Random(1).array(&[HIDDEN + 1, HIDDEN], 1.0).f32());
    for (tuned, mention) in [
        (wider, "is [13, 12] in the tuned model and [12, 12] in the base"),
        (Model::llama(3, DType::F32), "the tuned model has model.layers.2."),
        (Model::llama(1, DType::F32), "the base has model.layers.1."),
        (Model::gpt2(2), "tensors are not in the base"),
    ] {
        refused(extract(&base, &tuned, 2).map(drop), Mismatch, &[mention, "give the base that"]);
    }
}

#[test]
fn changes_that_are_not_training_are_refused() {
    let base = Model::llama(1, DType::F32);
    for key in [Q, "model.norm.weight"] {
        let (mut tuned, mut values) = (base.clone(), base.get(key));
        values.values[3] = f64::NAN;
        tuned.tensors.insert(key.into(), values.f32());
        refused(extract(&base, &tuned, 2).map(drop), NotFinite, &[key, "NaN"]);
    }

    let (base, mut converted) = (Model::gpt2(1), Model::gpt2(1));
    let projections = converted.tensors.iter_mut().filter(|it| it.0.contains(".c_"));
    projections.for_each(|(_, tensor)| *tensor = Nd::of(tensor).t().f32());
    refused(extract(&base, &converted, 2).map(drop), Unsupported, &["converted to MLX"]);

    let dense = Model::with(&[("h.0.fc.weight", &[2, 32])], json!({}));
    let mut quantized = Model::with(
        &[("h.0.fc.scales", &[2, 1]), ("h.0.fc.biases", &[2, 1])],
        json!({"quantization": {"bits": 4, "group_size": 32}}),
    );
    let codes = lorafuse::Tensor::from_bytes(DType::U32, &[2, 4], &[7; 32]).unwrap();
    quantized.tensors.insert("h.0.fc.weight".into(), codes);
    refused(extract(&dense, &quantized, 2).map(drop), Unsupported, &["is quantized"]);
}

#[test]
fn it_stops_when_asked_and_never_replaces_a_model() {
    let model = Model::llama(2, DType::F32);
    let (base, tuned) = (model.save(), trained(&model, &["proj"]).save());
    let flag = Arc::new(AtomicBool::new(false));
    let run = RunOptions::new().cancel_on(flag.clone());
    let run = run.progress(move |_| flag.store(true, std::sync::atomic::Ordering::Relaxed));
    let stopped = extract_with(&base, &tuned, Rank::Fixed(2), ExtractOptions::new().run(run));
    refused(stopped.map(drop), Cancelled, &["nothing was written"]);

    let [old, new] = [&base, &tuned].map(|it| Checkpoint::open(it).unwrap());
    let (before, options) = (snapshot(&tuned), ExtractOptions::new().overwrite(true));
    refused(lorafuse::extract(&old, &new, Rank::Fixed(2), &tuned, &options), Destination, &[]);
    assert_eq!(snapshot(&tuned), before);
}

#[test]
fn a_key_that_transformers_loads_as_it_is_keeps_its_name() {
    let swin = "pixel_level_module.encoder.model.encoder.layers.0.blocks.0.intermediate.dense";
    let molmo = json!({"model_type": "molmo3_text", "architectures": ["Molmo3TextModel"]});
    let (whole_molmo, affinity) =
        (json!({"model_type": "molmo3"}), "model.grounding.image_encoder.mask_affinity.conv");
    let mask = json!({"model_type": "maskformer", "architectures": ["MaskFormerModel"]});
    for (config, stored, in_memory) in [
        (&molmo, "layers.0.q_norm", "layers.0.self_attn.q_norm"),
        (&molmo, "layers.0.self_attn.q_norm", "layers.0.self_attn.q_norm"),
        (&whole_molmo, affinity, affinity),
        (&mask, swin, swin),
    ] {
        let key = format!("{stored}.weight");
        let base = Model::with(&[(&key, &[5, 4]), ("other.fc.weight", &[5, 4])], config.clone());
        let tuned = trained(&base, &[""]);
        let (out, _) = extract(&base, &tuned, 2).unwrap();
        let [config, _] = assert_round_trip(&base, &tuned, &out);
        assert_eq!(config["modules_to_save"], json!([in_memory]));
    }
}

#[test]
fn a_pointwise_convolution_in_a_tower_is_no_sign_of_mlx() {
    let with = |conv: &str| {
        let key = format!("audio_embed.encoders.0.{conv}.weight");
        let base = Model::with(&[(&key, &[8, 4, 1]), ("h.0.fc.weight", &[5, 4])], json!({}));
        extract(&base, &trained(&base, &["fc"]), 2).map(drop)
    };
    with("ext_pw_conv_1d").unwrap();
    refused(with("depthwise_conv1d"), Unsupported, &["converted to MLX"]);
}

#[test]
fn a_pipeline_gets_a_warning_that_peft_does_not_load_it() {
    let base = Model::with(&[("transformer_blocks.0.attn.to_q.weight", &[5, 4])], json!({}));
    let [base, tuned] = [&base, &trained(&base, &[""])].map(|model| {
        let (pipeline, saved) = (Folder::new(), model.save());
        let index = json!({"transformer": ["diffusers", "FluxTransformer2DModel"]});
        pipeline.write("model_index.json", index.to_string());
        pipeline.write("transformer/config.json", "{}");
        let weights = pipeline.join("transformer/diffusion_pytorch_model.safetensors");
        std::fs::copy(saved.join("model.safetensors"), weights).unwrap();
        pipeline
    });
    let (_, report) = extract_with(&base, &tuned, Rank::Fixed(2), ExtractOptions::new()).unwrap();
    assert!(report.warnings().concat().contains("PEFT loads neither"), "{report:?}");
}
