//! What `verify` says about a model whose tensors are right, and whose other files are not.

use std::fs;

use lorafuse::{FindingKind, Verification};

use super::*;

impl Job {
    fn verify(&self) -> Verification {
        let [base, fused] =
            [self.base.path(), &self.out("")].map(|it| Checkpoint::open(it).unwrap());
        self.plan().unwrap().verify(&base, &fused).unwrap()
    }

    /// Fuses, sees that the result passes, and then puts these files of the base in it.
    fn verify_with_stale(&self, names: &[&str]) -> Verification {
        self.run().unwrap();
        let right = self.verify();
        assert!(right.passed(), "{right:?}");
        is_quiet(right.warnings());
        names.iter().for_each(|name| _ = fs::copy(self.base.join(name), self.out(name)).unwrap());
        self.verify()
    }
}

#[track_caller]
fn finds(verification: &Verification, kind: FindingKind, subjects: &[&str]) {
    let found: Vec<_> =
        verification.findings().iter().map(|it| (it.kind(), it.subject())).collect();
    assert_eq!(found, subjects.iter().map(|subject| (kind, *subject)).collect::<Vec<_>>());
}

#[test]
fn a_config_that_lacks_what_training_changed_is_a_fault() {
    let job = Job::with(json!({"eos_token_id": 2, "rope_theta": 9}));
    job.adapter.write(CONFIG, r#"{"rope_scaling": {"type": "linear", "factor": 2}}"#);
    tokenizer(&job.adapter, VOCABULARY, json!({"eos_token": "t7", "pad_token": "t3"}));
    let wrong = job.verify_with_stale(&[CONFIG]);
    finds(&wrong, FindingKind::WrongConfig, &["eos_token_id", "rope_scaling"]);
    warns(wrong.warnings(), &["pad_token_id", "should be 3"]);

    // Another version of transformers says the same in other words.
    let rope = json!({"rope_type": "linear", "factor": 2.0, "rope_theta": 9.0});
    let same = json!({"rope_parameters": rope, "rope_theta": null, "eos_token_id": [2, 7], "pad_token_id": 3});
    fs::write(job.out(CONFIG), merged(job.model.config.clone(), same).to_string()).unwrap();
    assert!(job.verify().passed());
}

#[test]
fn a_config_that_contradicts_the_bases_is_a_fault() {
    let job = Job::with(json!({"rope_theta": 9}));
    job.run().unwrap();
    fs::write(
        job.out(CONFIG),
        merged(job.model.config.clone(), json!({"rope_theta": 8})).to_string(),
    )
    .unwrap();
    finds(&job.verify(), FindingKind::WrongConfig, &["rope_theta"]);
}

#[test]
fn a_missing_setting_that_may_be_the_classs_default_is_a_warning() {
    let job = Job::new();
    job.adapter.write(CONFIG, r#"{"sliding_window": 4096}"#);
    let silent = job.verify_with_stale(&[CONFIG]);
    assert!(silent.passed());
    warns(silent.warnings(), &["sliding_window", "should be 4096"]);
}

#[test]
fn a_stale_class_or_size_is_a_fault() {
    let head: [(&str, &[usize]); 1] = [("score.weight", &[2, HIDDEN])];
    let job = heads::saving(Model::llama(1, DType::F32), &head, json!({"task_type": "SEQ_CLS"}));
    finds(&job.verify_with_stale(&[CONFIG]), FindingKind::WrongConfig, &["architectures"]);

    let table = "embeddings.token_type_embeddings.weight";
    let config =
        json!({"model_type": "bert", "architectures": ["BertModel"], "type_vocab_size": 2});
    let job =
        heads::saving(Model::with(&[(table, &[2, 4])], config), &[(table, &[3, 4])], json!({}));
    finds(&job.verify_with_stale(&[CONFIG]), FindingKind::WrongConfig, &["type_vocab_size"]);
}

#[test]
fn a_stale_dense_module_is_a_fault_and_a_rounded_one_is_not() {
    const DENSE: &str = "2_Dense/model.safetensors";
    let job = Job::new();
    for (folder, seed) in [(&job.base, 1), (&job.adapter, 2)] {
        modules(folder, &["2_Dense"]);
        folder.write(DENSE, weights("linear.weight", &[3, 4], seed).0);
    }
    finds(&job.verify_with_stale(&[DENSE]), FindingKind::WrongValues, &[DENSE]);
    let rounded = weights("linear.weight", &[3, 4], 2).1.tensor(DType::BF16);
    let rounded = safetensors(&Tensors::from([("linear.weight".into(), rounded)]), json!({}));
    fs::write(job.out(DENSE), rounded).unwrap();
    assert!(job.verify().passed());
}

#[test]
fn a_side_file_that_is_stale_left_out_or_damaged_is_a_warning() {
    let job = Job::new();
    for (folder, count) in [(&job.base, 18), (&job.adapter, 19)] {
        tokenizer(folder, count, json!({}));
        folder.write(GENERATION, json!({"top_k": count}).to_string());
        folder.write("chat_template.jinja", count.to_string());
    }
    job.base.write("preprocessor_config.json", "{}");
    for (name, mention) in [
        (GENERATION, GENERATION),
        ("tokenizer.json", "tokenizer"),
        ("chat_template.jinja", "chat template"),
    ] {
        let stale = job.verify_with_stale(&[name]);
        assert!(stale.passed());
        warns(stale.warnings(), &["lacks", mention]);
        fs::remove_file(job.out(name)).unwrap();
        warns(job.verify().warnings(), &["lacks", mention]);
    }
    job.run().unwrap();
    fs::write(job.out("preprocessor_config.json"), POINTER).unwrap();
    warns(job.verify().warnings(), &["preprocessor_config.json", "git lfs pull"]);
}
