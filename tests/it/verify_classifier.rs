//! `Plan::verify` on classifiers as PEFT merges them, without the head that they were pretrained with.

use lorafuse::FindingKind::MissingTensor;
use lorafuse::{DType, Verification};
use serde_json::json;

use crate::support::*;
use crate::verify::{assert_finds, verify};

const SQUARE: &[usize] = &[HIDDEN, HIDDEN];

/// Verifies a right merge that names this class and lacks the tensors that start with `dropped`.
fn merged(
    base: &Model,
    module: &str,
    head: Option<&str>,
    class: &str,
    dropped: &[&str],
) -> Verification {
    let mut draft = Draft::peft(json!({"modules_to_save": head.as_slice()}));
    let (key, values) =
        base.updated(&format!("{module}.weight"), &draft.linear(module, [HIDDEN; 2]));
    let mut fused = base.clone();
    fused.tensors.insert(key, values.f32());
    if let Some(key) = head.map(|head| format!("{head}.weight")) {
        fused.tensors.insert(key.clone(), draft.add(&key, &[2, HIDDEN]).f32());
    }
    fused.tensors.retain(|key, _| !dropped.iter().any(|start| key.starts_with(start)));
    fused.config["architectures"] = json!([class]);
    verify(base, &draft.save(), fused.save())
}

#[test]
fn a_language_models_head_may_be_missing_only_from_a_classifier() {
    let base = Model::llama(1, DType::F32);
    let verify = |head, class, dropped| {
        merged(&base, "model.layers.0.self_attn.q_proj", head, class, dropped)
    };
    let (classifier, score) = ("LlamaForSequenceClassification", Some("score"));
    assert_finds(&verify(score, classifier, &["lm_head"]), &[]);
    let run = verify(score, classifier, &["lm_head", "model.norm", "score"]);
    assert_finds(&run, &[(MissingTensor, "model.norm.weight"), (MissingTensor, "score.weight")]);
    for run in
        [verify(score, "LlamaForCausalLM", &["lm_head"]), verify(None, classifier, &["lm_head"])]
    {
        assert!(run.findings().iter().any(|it| it.subject() == "lm_head.weight"), "{run:?}");
    }
}

#[test]
fn berts_pooler_may_be_missing_only_from_a_class_that_has_none() {
    let shapes = [
        ("bert.embeddings.word_embeddings.weight", &[VOCABULARY, HIDDEN][..]),
        ("bert.encoder.layer.0.attention.self.query.weight", SQUARE),
        ("bert.pooler.dense.weight", SQUARE),
        ("cls.predictions.transform.dense.weight", SQUARE),
        ("cls.seq_relationship.weight", &[2, HIDDEN]),
    ];
    let base =
        Model::with(&shapes, json!({"model_type": "bert", "architectures": ["BertForMaskedLM"]}));
    let query = "bert.encoder.layer.0.attention.self.query";
    let verify = |class| merged(&base, query, Some("classifier"), class, &["cls.", "bert.pooler"]);
    assert_finds(&verify("BertForTokenClassification"), &[]);
    let run = verify("BertForSequenceClassification");
    assert_finds(&run, &[(MissingTensor, "bert.pooler.dense.weight")]);
}
