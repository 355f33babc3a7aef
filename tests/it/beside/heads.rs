//! The config follows the tensors: a new head names its class, and a resized table its size.

use lorafuse::ErrorKind::*;
use lorafuse::{Dialect, SaveOptions};

use super::*;

/// A job whose adapter saves these tensors whole.
pub fn saving(model: Model, tensors: &[(&str, &[usize])], fields: Value) -> Job {
    let modules: Vec<_> = tensors.iter().map(|(key, _)| key.rsplit('.').nth(1)).collect();
    let mut draft = Draft::peft(merged(json!({"modules_to_save": modules}), fields));
    tensors.iter().for_each(|(key, shape)| _ = draft.add(key, shape));
    Job::of(model, draft.save())
}

fn classifier(fields: Value) -> Job {
    saving(Model::llama(1, DType::F32), &[("score.weight", &[2, HIDDEN])], fields)
}

#[test]
fn a_new_head_sets_the_class_that_the_adapters_config_shows() {
    let declared = json!({"auto_mapping": {"base_model_class": "LlamaForTokenClassification"}});
    for (fields, class) in [
        (json!({"task_type": "SEQ_CLS"}), "LlamaForSequenceClassification"),
        (json!({"task_type": "TOKEN_CLS"}), "LlamaForTokenClassification"),
        (declared, "LlamaForTokenClassification"),
    ] {
        let job = classifier(fields);
        is_quiet(job.run().unwrap().warnings());
        job.assert_config(json!({"architectures": [class]}));
    }
    let job =
        saving(Model::llama(1, DType::F32), &[("qa_outputs.weight", &[2, HIDDEN])], json!({}));
    job.run().unwrap();
    job.assert_config(json!({"architectures": ["LlamaForQuestionAnswering"]}));
}

#[test]
fn a_class_that_is_in_doubt_gets_a_warning() {
    let job = classifier(json!({}));
    warns(
        job.run().unwrap().warnings(),
        &["score", "LlamaForSequenceClassification or LlamaForToken"],
    );
    job.assert_config(json!({}));

    let mut model = Model::llama(1, DType::F32);
    model.config =
        merged(model.config, json!({"model_type": "novel", "architectures": ["NovelForCausalLM"]}));
    let job = saving(model, &[("score.weight", &[2, HIDDEN])], json!({"task_type": "SEQ_CLS"}));
    warns(job.run().unwrap().warnings(), &["NovelForSequenceClassification", "not known"]);
    job.assert_config(json!({"architectures": ["NovelForSequenceClassification"]}));
}

#[test]
fn labels_keep_the_names_that_training_gave_them() {
    let job = saving(
        Model::llama(1, DType::F32),
        &[("score.weight", &[3, HIDDEN])],
        json!({"task_type": "SEQ_CLS"}),
    );
    let labels =
        json!({"id2label": {"0": "a", "1": "b", "2": "c"}, "label2id": {"a": 0, "b": 1, "c": 2}});
    job.adapter.write(CONFIG, merged(job.model.config.clone(), labels.clone()).to_string());
    is_quiet(job.run().unwrap().warnings());
    job.assert_config(merged(labels, json!({"architectures": ["LlamaForSequenceClassification"]})));
}

#[test]
fn a_converted_classifier_keeps_its_task() {
    let job = classifier(json!({"task_type": "TOKEN_CLS"}));
    let mut draft = Draft::peft(json!({"task_type": "TOKEN_CLS", "modules_to_save": ["score"]}));
    draft.add("score.weight", &[2, HIDDEN]);
    draft.linear("model.layers.0.self_attn.q_proj", [HIDDEN, HIDDEN]);
    let (original, options) = (draft.save(), SaveOptions::new().overwrite(true));
    Adapter::open(&original).unwrap().save(&job.adapter, Dialect::Peft, &options).unwrap();
    job.run().unwrap();
    job.assert_config(json!({"architectures": ["LlamaForTokenClassification"]}));
}

#[test]
fn a_head_with_no_embedding_sets_the_vocabulary() {
    let head: [(&str, &[usize]); 2] = [("lm_head.weight", &[7, 4]), ("lm_head.bias", &[7])];
    let body: (&str, &[usize]) = ("wav2vec2.masked_spec_embed", &[4]);
    let old: [(&str, &[usize]); 2] = [("lm_head.weight", &[5, 4]), ("lm_head.bias", &[5])];
    for kind in ["wav2vec2", "novel"] {
        let config =
            json!({"model_type": kind, "architectures": ["Wav2Vec2ForCTC"], "vocab_size": 5});
        let job = saving(Model::with(&[body, old[0], old[1]], config), &head, json!({}));
        is_quiet(job.run().unwrap().warnings());
        job.assert_config(json!({"vocab_size": 7}));
    }
    let config = json!({"model_type": "wav2vec2", "architectures": ["Wav2Vec2ForPreTraining"], "vocab_size": 5});
    let job = saving(Model::with(&[body], config), &head, json!({}));
    job.run().unwrap();
    job.assert_config(json!({"vocab_size": 7, "architectures": ["Wav2Vec2ForCTC"]}));
}

#[test]
fn each_resized_table_sets_its_own_field() {
    let [tokens, per_layer] = ["embed_tokens", "embed_tokens_per_layer"]
        .map(|it| format!("model.language_model.{it}.weight"));
    let text = |tokens, per_layer| json!({"text_config": {"model_type": "gemma4_text", "vocab_size": tokens, "vocab_size_per_layer_input": per_layer}});
    let config = merged(json!({"model_type": "gemma4"}), text(5, 5));
    let model = Model::with(&[(&tokens, &[5, 4]), (&per_layer, &[5, 6])], config);
    let job = saving(model, &[(&per_layer, &[8, 6])], json!({}));
    job.run().unwrap();
    job.assert_config(text(5, 8));

    let positions = "embeddings.position_embeddings.weight";
    let config =
        json!({"model_type": "bert", "architectures": ["BertModel"], "max_position_embeddings": 5});
    let model = Model::with(
        &[(positions, &[5, 4]), ("embeddings.word_embeddings.weight", &[3, 4])],
        config,
    );
    let job = saving(model.clone(), &[(positions, &[9, 4])], json!({}));
    job.run().unwrap();
    job.assert_config(json!({"max_position_embeddings": 9}));

    // No field is known to state this table's size.
    let unknown = Model { config: json!({"model_type": "novel"}), ..model };
    refused(saving(unknown, &[(positions, &[9, 4])], json!({})).plan(), Mismatch, &[positions]);
}

#[test]
fn a_classifier_may_grow_its_embedding_without_the_head_that_it_does_not_use() {
    let table: (&str, &[usize]) = ("model.embed_tokens.weight", &[VOCABULARY + 1, HIDDEN]);
    let (model, task) = (Model::llama(1, DType::F32), json!({"task_type": "SEQ_CLS"}));
    let job = saving(model.clone(), &[table, ("score.weight", &[2, HIDDEN])], task);
    job.run().unwrap();
    job.assert_config(
        json!({"architectures": ["LlamaForSequenceClassification"], "vocab_size": 20}),
    );
    refused(saving(model, &[table], json!({})).plan(), Mismatch, &["lm_head.weight"]);
}

#[test]
fn a_config_that_is_older_than_its_types_text_config_does_not_get_one() {
    let mut model = Model::llama(1, DType::F32);
    let class =
        json!({"model_type": "qwen2_vl", "architectures": ["Qwen2VLForConditionalGeneration"]});
    model.config = merged(model.config, class);
    let shape = &[VOCABULARY + 2, HIDDEN][..];
    let job = saving(
        model,
        &[("model.embed_tokens.weight", shape), ("lm_head.weight", shape)],
        json!({}),
    );
    job.run().unwrap();
    job.assert_config(json!({"vocab_size": 21}));
}

#[test]
fn a_head_of_another_class_may_have_norms_and_numbered_layers() {
    let config = json!({"model_type": "segformer", "architectures": ["SegformerModel"]});
    let model = Model::with(&[("encoder.layer_norm.0.weight", &[4])], config);
    let head: [(&str, &[usize]); 3] = [
        ("decode_head.linear_projections.0.proj.weight", &[5, 4]),
        ("decode_head.batch_norm.weight", &[5]),
        ("decode_head.classifier.weight", &[3, 5, 1, 1]),
    ];
    let mut draft = Draft::peft(json!({"modules_to_save": ["decode_head"]}));
    let values = head.map(|(key, shape)| (key, draft.add(key, shape)));
    let config = draft.assert_gives(&model, values);
    assert_eq!(config["architectures"], json!(["SegformerForSemanticSegmentation"]));
    assert_eq!(config["id2label"].as_object().unwrap().len(), 3);

    let mut other = model.clone();
    other.config = json!({"model_type": "vit"});
    refused(draft.fuse(&other), Mismatch, &["decode_head.batch_norm"]);
}

#[test]
fn whispers_classifier_is_known_by_its_last_layer() {
    let config = json!({"model_type": "whisper", "architectures": ["WhisperModel"]});
    let model = Model::with(&[("encoder.layer_norm.weight", &[4])], config);
    let head: [(&str, &[usize]); 2] =
        [("projector.weight", &[5, 4]), ("classifier.weight", &[2, 5])];
    let job = saving(model, &head, json!({}));
    is_quiet(job.run().unwrap().warnings());
    job.assert_config(json!({"architectures": ["WhisperForAudioClassification"]}));
}
