//! What ms-swift, LLaMA-Factory, Axolotl and sentence-transformers leave in an adapter's folder.

use std::fs;

use lorafuse::ErrorKind::*;
use lorafuse::{Dialect, SaveOptions};

use super::*;

/// Saves ms-swift's arguments, with these in the place of its defaults.
fn swift(job: &Job, arguments: Value) {
    let defaults = json!({"tuner_type": "lora", "rope_scaling": null, "max_model_len": null,
        "problem_type": null, "new_special_tokens": [], "learning_rate": 1e-4});
    job.adapter.write("args.json", merged(defaults, arguments).to_string());
}

#[test]
fn ms_swifts_arguments_set_the_position_scaling_and_the_problem_type() {
    let job = Job::with(json!({"max_position_embeddings": 64, "rope_theta": 100.0}));
    let yarn = json!({"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64});
    let multi = "multi_label_classification";
    swift(&job, json!({"rope_scaling": yarn, "max_model_len": 256, "problem_type": multi}));
    let report = job.run().unwrap();
    is_quiet(report.warnings());
    assert!(report.config_changes().iter().all(|change| change.contains("args.json")));
    job.assert_config(
        json!({"rope_scaling": yarn, "max_position_embeddings": 256, "problem_type": multi}),
    );
    assert!(!job.out("args.json").exists());

    let adapter = Adapter::open(&job.adapter).unwrap();
    let saved = adapter.save(job.place.join("new"), Dialect::Peft, &SaveOptions::new()).unwrap();
    warns(saved.warnings(), &["args.json", "not copied"]);

    let unscaled = json!({"rope_type": "default", "factor": 1.0});
    let of_another_tool = json!({"tuner_type": null, "rope_scaling": yarn});
    let limited = json!({"rope_scaling": unscaled, "max_model_len": 32});
    for arguments in [json!({}), limited, of_another_tool] {
        swift(&job, arguments);
        is_quiet(job.run().unwrap().warnings());
        job.assert_config(json!({}));
    }
}

#[test]
fn position_scaling_without_a_factor_is_named() {
    let job = Job::new();
    swift(&job, json!({"rope_scaling": "linear"}));
    warns(job.run().unwrap().warnings(), &["args.json", "linear", "rope_scaling"]);

    let job = Job::new();
    job.adapter.write("training_args.yaml", "cutoff_len: 256\nrope_scaling: null\n");
    is_quiet(job.run().unwrap().warnings());
    job.adapter.write("training_args.yaml", "cutoff_len: 256\nrope_scaling: yarn\nstage: sft\n");
    warns(job.run().unwrap().warnings(), &["training_args.yaml", "yarn", "rope_scaling"]);
}

#[test]
fn tokens_that_ms_swift_added_are_named_until_the_tokenizer_has_them() {
    let (job, extended) = (Job::new(), Folder::new());
    tokenizer(&job.base, VOCABULARY - 1, json!({}));
    swift(&job, json!({"new_special_tokens": ["<box>"]}));
    warns(job.run().unwrap().warnings(), &["lacks <box>", "args.json", "new_special_tokens"]);

    let added = json!({(VOCABULARY - 1).to_string(): {"content": "<box>"}});
    tokenizer(&extended, VOCABULARY - 1, json!({"added_tokens_decoder": added}));
    is_quiet(job.run_with(Fusion::new().tokenizer(extended.path())).unwrap().warnings());
    assert_eq!(job.json("tokenizer_config.json")["added_tokens_decoder"], added);
}

#[test]
fn the_state_of_these_trainers_is_passed_over() {
    let job = Job::new();
    let state = "balanced_sampler.json profiler_trace.json profiler/rank_0/x dataloader/rank_0.pt \
        iter_0000010/common.pt latest_checkpointed_iteration.txt debug.log running_log.txt";
    state.split_whitespace().for_each(|name| _ = job.adapter.write(name, "state"));
    is_quiet(job.run().unwrap().warnings());
}

#[test]
fn mixlora_is_refused() {
    let job = Job::new();
    let router = weights("model.layers.0.mlp.router.gate.weight", &[2, HIDDEN], 1).0;
    job.adapter.write("mixlora_model.safetensors", router);
    refused(job.plan(), Unsupported, &["mixlora_model.safetensors", "unmerged"]);
}

#[test]
fn a_folder_that_shows_a_rewritten_base_gets_a_warning() {
    let job = Job::new();
    for (name, bytes) in snapshot(&job.base) {
        job.adapter.write(&format!("relora/{name}"), bytes);
    }
    warns(job.run().unwrap().warnings(), &["ReLoRA", "earlier rounds"]);
    let plan = |base: PathBuf, adapter: PathBuf| {
        let (base, adapter) = (Checkpoint::open(base).unwrap(), Adapter::open(adapter).unwrap());
        Fusion::new().adapter(&adapter, 1.0).plan(base.catalog()).unwrap()
    };
    is_quiet(plan(job.adapter.join("relora"), job.adapter.path().into()).report().warnings());

    for (name, bytes) in snapshot(lora(&job.model).peft()) {
        job.place.write(&format!("pissa_backup/{name}"), bytes);
    }
    let backup = plan(job.base.path().into(), job.place.join("pissa_backup"));
    warns(backup.report().warnings(), &["PiSSA", "pissa_converted"]);
}

#[test]
fn the_modules_within_a_router_are_the_adapters() {
    let job = Job::new();
    let dense = "1_Router/query_0_Dense/model.safetensors";
    for (folder, seed) in [(&job.base, 1), (&job.adapter, 2)] {
        modules(folder, &["1_Router"]);
        folder.write("1_Router/router_config.json", "{}");
        folder.write(dense, weights("linear.weight", &[3, 4], seed).0);
    }
    is_quiet(job.run().unwrap().warnings());
    assert_eq!(fs::read(job.out(dense)).unwrap(), fs::read(job.adapter.join(dense)).unwrap());
}
