//! Whose tokenizer the result gets, and what the configs then say.

use lorafuse::ErrorKind::*;

use super::*;

fn job() -> Job {
    let job = Job::with(json!({"eos_token_id": 2, "bos_token_id": 1}));
    tokenizer(&job.base, VOCABULARY, json!({"eos_token": "t2", "bos_token": "t1"}));
    job.base.write(GENERATION, r#"{"eos_token_id": 2, "top_k": 3}"#);
    job
}

#[test]
fn new_end_and_pad_tokens_reach_both_configs() {
    let job = job();
    let roles = json!({"eos_token": {"content": "t7"}, "pad_token": "t4", "bos_token": "t1"});
    tokenizer(&job.adapter, VOCABULARY, roles);
    let report = job.run().unwrap();
    is_quiet(report.warnings());
    assert_eq!(report.config_changes().len(), 4);
    job.assert_config(json!({"eos_token_id": 7, "pad_token_id": 4}));
    assert_eq!(
        job.json(GENERATION),
        json!({"eos_token_id": [7, 2], "top_k": 3, "pad_token_id": 4})
    );

    // The adapter's own generation config stands, if it stops at that token.
    let own = r#"{"eos_token_id": [3, 7], "pad_token_id": 5}"#;
    job.adapter.write(GENERATION, own);
    job.run().unwrap();
    assert_eq!(job.text(GENERATION), own);
}

#[test]
fn a_new_end_token_reaches_every_level_that_states_one() {
    let job = Job::with(json!({"eos_token_id": [2, 3], "text_config": {"eos_token_id": 2}}));
    tokenizer(&job.adapter, VOCABULARY, json!({"eos_token": "t7"}));
    job.run().unwrap();
    job.assert_config(json!({"eos_token_id": [7, 2, 3], "text_config": {"eos_token_id": 7}}));
}

#[test]
fn a_token_that_is_as_in_the_bases_tokenizer_changes_no_config() {
    let job = job();
    tokenizer(&job.base, VOCABULARY, json!({"eos_token": "t9"}));
    tokenizer(&job.adapter, VOCABULARY, json!({"eos_token": "t9", "padding_side": "left"}));
    assert!(job.run().unwrap().config_changes().is_empty());
}

#[test]
fn a_new_end_token_whose_id_is_not_known_gets_a_warning() {
    let job = job();
    job.adapter
        .write("tokenizer.model", "other")
        .write("tokenizer_config.json", r#"{"eos_token":"x"}"#);
    warns(job.run().unwrap().warnings(), &["eos_token", "is now x", "set eos_token_id"]);
}

#[test]
fn ids_past_the_embedding_get_a_warning_with_both_numbers() {
    let job = job();
    tokenizer(&job.adapter, 22, json!({"eos_token": "t2", "pad_token": "t21"}));
    warns(job.plan().unwrap().report().warnings(), &["needs 22 rows", "id 21", "has 19"]);
    job.run().unwrap();
    // Such a pad token would keep the model from loading.
    job.assert_config(json!({}));
    tokenizer(&job.adapter, 20, json!({"eos_token": "t2", "image_token": "t19"}));
    is_quiet(job.run().unwrap().warnings());
}

#[test]
fn the_bases_tokenizer_saved_again_does_not_conflict_with_a_changed_one() {
    let job = job();
    let (changed, again) =
        (json!({"eos_token": "t7"}), json!({"eos_token": {"content": "t2"}, "v": 5}));
    for [first, second] in [[&changed, &again], [&again, &changed]] {
        let other = lora(&job.model).peft();
        tokenizer(&other, VOCABULARY, first.clone());
        other.write("tokenizer.json", format!("{:#}", read_json(other.join("tokenizer.json"))));
        tokenizer(&job.adapter, VOCABULARY, second.clone());
        job.run_with(Fusion::new().adapter(&Adapter::open(&other).unwrap(), 1.0)).unwrap();
        assert_eq!(job.json("tokenizer_config.json"), changed);
    }
}

#[test]
fn a_real_conflict_is_refused_until_a_tokenizer_is_chosen() {
    let job = job();
    let other = lora(&job.model).peft();
    tokenizer(&other, VOCABULARY, json!({"eos_token": "t8"}));
    tokenizer(&job.adapter, VOCABULARY, json!({"eos_token": "t7"}));
    let fusion = || Fusion::new().adapter(&Adapter::open(&other).unwrap(), 1.0);
    refused(job.plan_with(fusion()), Mismatch, &["tokenizer_config.json", "Fusion::tokenizer"]);
    for (folder, id) in [(&other, 8), (&job.adapter, 7), (&job.base, 2)] {
        job.run_with(fusion().tokenizer(folder)).unwrap();
        assert_eq!(job.json("tokenizer_config.json")["eos_token"], format!("t{id}"));
        job.assert_config(json!({"eos_token_id": id}));
    }
    refused(job.plan_with(fusion().tokenizer(&job.place)), InvalidArgument, &["not a tokenizer"]);

    // A model in memory gets no tokenizer, so its tensors are still fused.
    let fusion = fusion().adapter(&Adapter::open(&job.adapter).unwrap(), 1.0);
    let plan = fusion.plan(&job.model.map().catalog()).unwrap();
    warns(plan.report().warnings(), &["differ"]);
    let base = Checkpoint::open(&job.base).unwrap();
    let loaded = fusion.plan(base.catalog()).unwrap().load(&base).unwrap();
    warns(loaded.report().unwrap().warnings(), &["differ"]);
    refused(
        plan.export(&base, job.place.join("new"), &ExportOptions::new()),
        Mismatch,
        &["differ"],
    );
}
