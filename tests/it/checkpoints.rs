//! Checkpoints whose files contradict each other.

use std::process::Command;

use lorafuse::ErrorKind::{InvalidCheckpoint, Io};
use lorafuse::{Checkpoint, DType};
use serde_json::{Value, json};

use crate::support::*;

const INDEX: &str = "model.safetensors.index.json";

#[test]
fn an_index_must_agree_with_its_shards() {
    let model = Model::with(&[("a", &[1]), ("b", &[2]), ("c", &[3])], json!({}));
    let base = Folder::sharded(&model.tensors, &model.config, |name| usize::from(name == "a"));
    let open =
        |map: Value| Checkpoint::open(base.write(INDEX, json!({"weight_map": map}).to_string()));
    let (zero, one) = ("model-0.safetensors", "model-1.safetensors");
    refused(open(Value::Null), InvalidCheckpoint, &["no weight_map"]);
    refused(open(json!({"a": zero, "b": zero})), InvalidCheckpoint, &["puts a in", "lacks it"]);

    // Of two copies the index says which counts, if it names the tensor.
    base.write(one, safetensors(&model.tensors, Value::Null));
    assert!(open(json!({"a": one, "b": zero, "c": zero})).is_ok());
    refused(open(json!({"a": one, "b": zero})), InvalidCheckpoint, &["c is in both"]);
}

#[test]
fn a_folder_with_no_tensors_is_no_checkpoint() {
    refused(Checkpoint::open(Folder::new()), InvalidCheckpoint, &["has neither"]);
    let empty = Folder::model(&Tensors::new(), &json!({}));
    refused(Checkpoint::open(&empty), InvalidCheckpoint, &["holds no tensor"]);

    let piped = Folder::new();
    assert!(
        Command::new("mkfifo").arg(piped.join("model.safetensors")).status().unwrap().success()
    );
    refused(Checkpoint::open(&piped), Io, &["not a regular file"]);
}

#[test]
fn a_config_is_read_through_a_byte_order_mark_and_pythons_numbers() {
    let base = Model::llama(1, DType::F32).save();
    let text = r#"{"model_type": "mamba2", "time_step_limit": [0.0, Infinity]}"#;
    let base = Checkpoint::open(base.write("config.json", format!("\u{feff}{text}"))).unwrap();
    assert_eq!(
        (base.catalog().model_type(), base.catalog().config()),
        (Some("mamba2"), Some(text))
    );
}
