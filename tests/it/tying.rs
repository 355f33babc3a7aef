//! Tied embeddings, and the sizes that the config records.

use lorafuse::ErrorKind::*;
use lorafuse::{Adapter, Checkpoint, DType, Fusion};
use serde_json::json;

use crate::support::*;

const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";
const FLAG: &str = "tie_word_embeddings";
const TABLE: [usize; 2] = [VOCABULARY, HIDDEN];

fn tied() -> (Model, Nd) {
    let model = Model::llama(1, DType::F32).tied();
    let shared = model.get(EMBEDDING);
    (model, shared)
}

#[test]
fn peft_on_one_end_unties_and_mlx_lm_does_not() {
    let (mut model, shared) = tied();
    model.config["text_config"] = json!({FLAG: true});
    let mut draft = Draft::peft(json!({}));
    let head = shared.plus(1.5, &draft.linear("lm_head", TABLE));
    let config = draft.assert_gives(&model, [(HEAD, head)]);
    assert!(config[FLAG] == false && config["text_config"][FLAG] == false);
    assert!(draft.fuse(&model).unwrap().report().unwrap().is_untied());

    let mut draft = Draft::peft(json!({}));
    let embedding = shared.plus(1.5, &draft.embedding("model.embed_tokens", TABLE));
    assert_eq!(
        draft.assert_gives(&model, [(EMBEDDING, embedding.clone()), (HEAD, shared.clone())])[FLAG],
        false
    );
    draft.config["task_type"] = "SEQ_CLS".into();
    assert_eq!(draft.assert_gives(&model, [(EMBEDDING, embedding)])[FLAG], true);

    let mut draft = Draft::mlx("lora");
    let embedding = shared.plus(1.5, &draft.embedding("model.embed_tokens", TABLE));
    assert_eq!(draft.assert_gives(&model, [(EMBEDDING, embedding)])[FLAG], true);
}

#[test]
fn ends_that_are_changed_alike_stay_tied_and_count_once() {
    let (model, shared) = tied();
    let mut draft =
        Draft::peft(json!({"ensure_weight_tying": true, "target_modules": ["embed_tokens"]}));
    let embedding = shared.plus(1.5, &draft.embedding("model.embed_tokens", TABLE));
    for (ours, theirs) in [("A", "B"), ("B", "A")] {
        let factor = Nd::of(&draft.tensors[&format!("model.embed_tokens.lora_embedding_{ours}")]);
        draft.tensors.insert(format!("lm_head.lora_{theirs}.weight"), factor.t().f32());
    }
    assert_eq!(draft.assert_gives(&model, [(EMBEDDING, embedding.clone())])[FLAG], true);
    let head = shared.plus(1.5, &draft.linear("lm_head", TABLE));
    assert_eq!(draft.assert_gives(&model, [(EMBEDDING, embedding), (HEAD, head)])[FLAG], false);
}

#[test]
fn trained_tokens_reach_a_tied_head_unless_it_has_its_own() {
    let (model, shared) = tied();
    let replaced =
        |token, row: Nd| {
            Nd::from_fn(VOCABULARY, HIDDEN, |r, c| {
                if r == token { row.values[c] } else { shared.at(r, c) }
            })
        };
    let mut draft =
        Draft::peft(json!({"trainable_token_indices": {"embed_tokens": [3], "lm_head": [5]}}));
    let embedding = replaced(
        3,
        draft.add("model.embed_tokens.token_adapter.trainable_tokens_delta", &[1, HIDDEN]),
    );
    assert_eq!(draft.assert_gives(&model, [(EMBEDDING, embedding.clone())])[FLAG], true);
    let head = replaced(5, draft.add("lm_head.token_adapter.trainable_tokens_delta", &[1, HIDDEN]));
    assert_eq!(
        draft.assert_gives(&model, [(EMBEDDING, embedding), (HEAD, head.clone())])[FLAG],
        false
    );
    draft.tensors.retain(|key, _| key.starts_with("lm_head"));
    assert_eq!(draft.assert_gives(&model, [(HEAD, head)])[FLAG], false);
}

#[test]
fn untying_writes_all_that_the_flag_tied_or_is_refused() {
    let table: &[usize] = &[9, 4];
    let bert = [
        ("bert.embeddings.word_embeddings.weight", table),
        ("cls.predictions.bias", &[9]),
        ("cls.predictions.transform.bias", &[4]),
    ];
    let (model, mut draft) = (Model::with(&bert, json!({})), Draft::peft(json!({})));
    let head = model.get(bert[0].0).plus(1.5, &draft.linear("cls.predictions.decoder", [9, 4]));
    draft.assert_gives(
        &model,
        [
            ("cls.predictions.decoder.weight", head),
            ("cls.predictions.decoder.bias", model.get(bert[1].0)),
        ],
    );

    let (model, mut draft) =
        (Model::with(&[("shared.weight", table)], json!({})), Draft::peft(json!({})));
    let shared = model.get("shared.weight");
    let head = shared.plus(1.5, &draft.linear("lm_head", [9, 4]));
    draft.assert_gives(
        &model,
        [
            (HEAD, head),
            ("encoder.embed_tokens.weight", shared.clone()),
            ("decoder.embed_tokens.weight", shared),
        ],
    );
    let t5 = Model::with(
        &[("shared.weight", table), ("encoder.block.0.SelfAttention.q.weight", &[4, 4])],
        json!({}),
    );
    refused(draft.fuse(&t5), Unsupported, &["T5", "unmerged"]);
    draft.embedding("encoder.embed_tokens", [9, 4]);
    refused(draft.fuse(&model), Unsupported, &["encoder.embed_tokens", "share"]);

    let (mut model, mut draft) = (
        Model::with(&[("tok.weight", table)], json!({"vocab_size": 9, FLAG: true})),
        Draft::peft(json!({})),
    );
    let product = draft.embedding("tok", [9, 4]);
    refused(draft.fuse(&model), Unsupported, &["tok.weight", FLAG]);
    model.config[FLAG] = false.into();
    draft.assert_gives(&model, [model.updated("tok.weight", &product)]);
}

#[test]
fn a_resized_vocabulary_reaches_the_config_and_must_cover_both_ends() {
    let (untied, tied) = (Model::llama(1, DType::F32), tied().0);
    let mut draft = Draft::peft(json!({"modules_to_save": ["embed_tokens", "lm_head"]}));
    let embedding = draft.add(EMBEDDING, &[23, HIDDEN]);
    for model in [&untied, &tied] {
        refused(draft.fuse(model), Mismatch, &["23 tokens", HEAD, "19"]);
    }
    draft.tensors.insert(HEAD.into(), embedding.f32());
    let config = draft.assert_gives(&tied, [(EMBEDDING, embedding.clone())]);
    assert!(config["vocab_size"] == 23 && config[FLAG] == true);
    let head = draft.add(HEAD, &[23, HIDDEN]);
    for model in [&untied, &tied] {
        let config =
            draft.assert_gives(model, [(EMBEDDING, embedding.clone()), (HEAD, head.clone())]);
        assert!(config["vocab_size"] == 23 && config[FLAG] == false);
    }
}

#[test]
fn labels_follow_the_classifier() {
    let shapes = [("classifier.weight", &[3, 4][..]), ("classifier.bias", &[3])];
    let model = Model::with(&shapes, json!({"id2label": {"0": "no", "1": "maybe", "2": "yes"}}));
    for (labels, first) in [(3, "no"), (5, "LABEL_0")] {
        let mut draft = Draft::peft(json!({"modules_to_save": ["classifier"]}));
        let weight = draft.add("classifier.weight", &[labels, 4]);
        if labels != 3 {
            refused(draft.fuse(&model), Mismatch, &["5 labels", "classifier.bias"]);
        }
        let bias = draft.add("classifier.bias", &[labels]);
        let config =
            draft.assert_gives(&model, [("classifier.weight", weight), ("classifier.bias", bias)]);
        assert_eq!(
            (config["id2label"].as_object().unwrap().len(), &config["id2label"]["0"]),
            (labels, &json!(first))
        );
    }
}

#[test]
fn a_resize_that_leaves_the_logit_bias_behind_is_refused() {
    let mut model =
        Model::with(&[("model.shared.weight", &[9, 4]), ("final_logits_bias", &[1, 9])], json!({}));
    let mut draft = Draft::peft(json!({}));
    let weight = model.get("model.shared.weight");
    let head = draft.add("lm_head.base_layer.weight", &[11, 4]);
    draft.tensors.insert("model.shared.weight".into(), head.f32());
    draft.config["modules_to_save"] = json!(["score"]);
    refused(draft.fuse(&model), Mismatch, &["11 tokens", "final_logits_bias"]);
    model.tensors = [("model.shared.weight".into(), weight.f32())].into();
    assert_eq!(draft.assert_gives(&model, [("model.shared.weight", head)])["vocab_size"], 11);
}

#[test]
fn what_the_files_leave_in_doubt_about_an_embedding_is_warned_of() {
    let warnings = |config, mut draft: Draft| {
        draft.embedding("model.embed_tokens", TABLE);
        let got = draft.fuse(&Model { config, ..Model::llama(1, DType::F32) }).unwrap();
        got.report().unwrap().warnings().concat()
    };
    assert!(warnings(json!({}), Draft::mlx("lora")).contains("does not say whether"));
    assert_eq!(warnings(json!({FLAG: false}), Draft::mlx("lora")), "");
    let gemma = || json!({"model_type": "gemma3_text", FLAG: false});
    assert!(warnings(gemma(), Draft::peft(json!({}))).contains("embedding scale"));
    assert_eq!(warnings(gemma(), Draft::peft(json!({"peft_version": "0.18.0"}))), "");
}

#[test]
fn a_stored_head_shares_a_change_only_if_it_really_is_the_embedding() {
    let (mut model, mut draft) = (Model::llama(1, DType::F32), Draft::mlx("lora"));
    model.config[FLAG] = true.into();
    let embedding = model.get(EMBEDDING).plus(1.5, &draft.embedding("model.embed_tokens", TABLE));
    let mut head = model.get(EMBEDDING);
    *head.values.last_mut().unwrap() += 1.0;
    model.tensors.insert(HEAD.into(), head.f32());
    refused(draft.fuse(&model), InvalidCheckpoint, &[HEAD, "the two differ", FLAG]);

    let mut one_end = Draft::peft(json!({}));
    one_end.embedding("model.embed_tokens", TABLE);
    refused(one_end.fuse(&model), InvalidCheckpoint, &[HEAD, "the two differ"]);
    let mut new_head = Draft::peft(json!({"modules_to_save": ["lm_head"]}));
    let trained = new_head.add(HEAD, &TABLE);
    assert_eq!(new_head.assert_gives(&model, [(HEAD, trained)])[FLAG], false);

    let (base, place) = (model.save(), Folder::new());
    let base = Checkpoint::open(&base).unwrap();
    let fusion = Fusion::new().adapter(&Adapter::open(draft.save()).unwrap(), 1.0);
    let plan = fusion.plan(base.catalog()).unwrap();
    refused(plan.export(&base, place.join("out"), &Default::default()), InvalidCheckpoint, &[HEAD]);
    refused(plan.verify(&base, &base), InvalidCheckpoint, &[HEAD]);

    model.tensors.insert(HEAD.into(), model.tensors[EMBEDDING].clone());
    draft.assert_gives(&model, [(EMBEDDING, embedding.clone()), (HEAD, embedding.clone())]);
    model.config["model_type"] = "gemma3_text".into();
    assert_eq!(draft.assert_gives(&model, [(EMBEDDING, embedding)])[FLAG], false);
}

#[test]
fn mlx_lm_unties_a_minicpm_whose_config_is_silent() {
    let ((mut model, shared), mut draft) = (tied(), Draft::mlx("lora"));
    let embedding = shared.plus(1.5, &draft.embedding("model.embed_tokens", TABLE));
    model.config = json!({"model_type": "minicpm"});
    draft.assert_gives(&model, [(EMBEDDING, embedding.clone()), (HEAD, shared)]);
    model.config[FLAG] = true.into();
    draft.assert_gives(&model, [(EMBEDDING, embedding)]);
}

#[test]
fn an_update_of_a_layer_that_the_model_rescales_is_refused() {
    let mut drafts = [(); 3].map(|()| Draft::peft(json!({})));
    drafts[0].embedding("model.embed_tokens", TABLE);
    drafts[1].linear("lm_head", TABLE);
    drafts[2].add("conv.lora_A.weight", &[2, 3, 1, 1]);
    drafts[2].add("conv.lora_B.weight", &[4, 2, 1, 1]);
    let mut mlx = Draft::mlx("lora");
    mlx.linear("lm_head", TABLE);
    let [embedding, head, convolution] = &drafts;
    for (draft, config) in [
        (embedding, json!({"model_type": "muse_spark"})),
        (head, json!({"model_type": "dory"})),
        (convolution, json!({"model_type": "bit"})),
        (&mlx, json!({"model_type": "bailing_moe", "norm_head": true})),
    ] {
        let shapes: [(_, &[_]); 3] =
            [(EMBEDDING, &TABLE), (HEAD, &TABLE), ("conv.weight", &[4, 3, 1, 1])];
        let mut model = Model::with(&shapes, config);
        refused(draft.fuse(&model), Unsupported, &["rescales", "unmerged"]);
        model.config = json!({"model_type": "bailing_moe", "norm_head": false});
        assert_eq!(draft.fuse(&model).unwrap().report().unwrap().tensors().len(), 1);
    }
}

#[test]
fn trained_tokens_stay_out_of_a_head_that_was_trained_whole() {
    let (model, shared) = tied();
    let mut draft =
        Draft::peft(json!({"trainable_token_indices": [3], "modules_to_save": ["lm_head"]}));
    let row = draft.add("model.embed_tokens.token_adapter.trainable_tokens_delta", &[1, HIDDEN]);
    let value = |r, c| if r == 3 { row.values[c] } else { shared.at(r, c) };
    let ends =
        [(EMBEDDING, Nd::from_fn(VOCABULARY, HIDDEN, value)), (HEAD, draft.add(HEAD, &TABLE))];
    assert_eq!(draft.assert_gives(&model, ends)[FLAG], false);
}

#[test]
fn a_frozen_copy_of_one_end_stands_for_both_and_a_report_says_if_they_parted() {
    let (model, mut draft) = (tied().0, Draft::peft(json!({})));
    let (embedding, module) = (draft.add(EMBEDDING, &TABLE), "model.layers.0.self_attn.q_proj");
    let query = model.updated(&format!("{module}.weight"), &draft.linear(module, [HIDDEN; 2]));
    assert!(!draft.fuse(&model).unwrap().report().unwrap().is_untied());

    let head = embedding.plus(1.5, &draft.linear("lm_head", TABLE));
    draft.assert_gives(&model, [(EMBEDDING.into(), embedding), (HEAD.into(), head), query]);
    assert!(draft.fuse(&model).unwrap().report().unwrap().is_untied());
}

#[test]
fn peft_unties_a_model_that_only_its_config_shows_to_have_a_head() {
    let (model, mut draft) = (tied().0, Draft::peft(json!({})));
    let embedding = model.updated(EMBEDDING, &draft.embedding("model.embed_tokens", TABLE));
    assert_eq!(draft.assert_gives(&model, [embedding, (HEAD.into(), tied().1)])[FLAG], false);
}
