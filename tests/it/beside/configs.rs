//! What is taken from a `config.json` beside an adapter.

use lorafuse::ErrorKind::*;

use super::*;

/// A job whose adapter has the base's config with these fields set.
fn trained(base: Value, fields: Value) -> Job {
    let job = Job::with(base);
    job.adapter.write(CONFIG, merged(job.model.config.clone(), fields).to_string());
    job
}

#[test]
fn positions_labels_and_tokens_are_carried_and_the_way_of_loading_is_not() {
    let carried = json!({"rope_scaling": {"type": "linear", "factor": 4.0}, "max_position_embeddings": 256,
        "id2label": {"0": "no", "1": "yes"}, "eos_token_id": [5, 6], "image_token_index": 9});
    let loading = json!({"quantization_config": {"quant_method": "bitsandbytes"}, "use_cache": false,
        "torch_dtype": "float16", "attention_dropout": 0.1, "newer_default": 3});
    let base = json!({"max_position_embeddings": 64, "use_cache": true, "attention_dropout": 0.0});
    let job = trained(base, merged(carried.clone(), loading));
    let report = job.run().unwrap();
    is_quiet(report.warnings());
    assert_eq!(report.config_changes().len(), 5);
    assert!(
        report.config_changes().iter().any(|it| it.starts_with("max_position_embeddings = 256"))
    );
    job.assert_config(carried);
}

#[test]
fn rotary_settings_are_compared_and_written_in_the_bases_form() {
    let older = json!({"rope_theta": 100.0, "rope_scaling": null});
    let newer = json!({"rope_parameters": {"rope_type": "default", "rope_theta": 100}});
    let older_scaled =
        json!({"rope_theta": 100.0, "rope_scaling": {"rope_type": "linear", "factor": 2}});
    let newer_scaled =
        json!({"rope_parameters": {"rope_type": "linear", "factor": 2, "rope_theta": 100.0}});
    let by_layer = |main: &Value| json!({"rope_parameters": {"full_attention": main["rope_parameters"], "sliding_attention": {"rope_theta": 7}}});
    for (base, own, result) in [
        (&older, &newer, &older),
        (&json!({}), &newer, &json!({"rope_theta": 100})),
        (&json!({}), &json!({"rope_theta": 10000}), &json!({})),
        (&newer, &older, &newer),
        (&older, &newer_scaled, &older_scaled),
        (&newer, &older_scaled, &newer_scaled),
        (&older_scaled, &older, &older),
        (&older_scaled, &json!({}), &older_scaled),
        (&older, &by_layer(&newer), &older),
        (&by_layer(&newer), &older_scaled, &by_layer(&newer_scaled)),
    ] {
        let job = Job::with(base.clone());
        job.adapter.write(CONFIG, own.to_string());
        is_quiet(job.run().unwrap().warnings());
        job.assert_config(result.clone());
    }
}

#[test]
fn a_setting_goes_to_the_level_at_which_the_base_has_it() {
    let flat = |length| json!({"max_position_embeddings": length});
    let nested = |length| json!({"text_config": flat(length)});
    for (base, own, result) in [
        (nested(8), nested(9), nested(9)),
        (nested(8), flat(9), nested(9)),
        (flat(8), nested(9), flat(9)),
    ] {
        let job = Job::with(base);
        job.adapter.write(CONFIG, own.to_string());
        job.run().unwrap();
        job.assert_config(result);
    }
}

#[test]
fn what_the_tensors_do_not_allow_and_other_changes_are_named() {
    let own =
        json!({"hidden_act": "gelu", "pad_token_id": 19, "id2label": {"0": "a"}, "vocab_size": 30});
    let job = trained(json!({"hidden_act": "silu"}), own);
    warns(
        job.run().unwrap().warnings(),
        &["hidden_act = \"gelu\"", "pad_token_id", "id2label", "vocab_size"],
    );
    job.assert_config(json!({}));

    // This type has a table of positions, which would no longer load.
    let job = trained(
        json!({"model_type": "bert", "max_position_embeddings": 8}),
        json!({"max_position_embeddings": 9}),
    );
    warns(job.run().unwrap().warnings(), &["max_position_embeddings = 9"]);
    job.assert_config(json!({}));
}

#[test]
fn two_adapters_may_not_change_a_setting_in_different_ways() {
    let job = trained(json!({"rope_theta": 1}), json!({"rope_theta": 2}));
    let other = lora(&job.model).peft();
    let both = || job.run_with(Fusion::new().adapter(&Adapter::open(&other).unwrap(), 1.0));
    other.write(CONFIG, job.model.config.to_string());
    both().unwrap();
    job.assert_config(json!({"rope_theta": 2}));
    other.write(CONFIG, r#"{"rope_theta": 3}"#);
    refused(both(), Mismatch, &["rope_theta", "different ways"]);
}
