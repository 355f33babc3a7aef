//! Hub ids, against a mock of the hub on loopback.

mod diffusion;
mod integrity;
mod library;
mod mock;
mod network;
mod offline;
mod selection;
mod torch;
mod variables;
mod xet;

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use mock::{COMMIT, MockHub, Repo};

use super::{Desk, Run};
use crate::support::Folder;

/// The shard of the second layer.
const SHARD: &str = "model-1.safetensors";
const FUSE: &str = "fuse --model org/base --adapter org/adapter --output out --overwrite";

fn aimed(desk: &Desk, endpoint: &str, line: &str) -> Command {
    let mut command = desk.command(line);
    command.env_remove("HF_HUB_OFFLINE").env("HF_ENDPOINT", endpoint);
    command.env("NO_PROXY", "*").env("no_proxy", "*");
    command
}

fn run(desk: &Desk, hub: &MockHub, line: &str) -> Run {
    Run::of(&mut aimed(desk, &hub.endpoint, line))
}

/// The desk's model with a shard for each layer, and its adapter, amid what real repositories have.
fn repos(desk: &Desk) -> [(&'static str, Repo); 2] {
    let shard_of = |name: &str| match name.split('.').nth(2).and_then(|part| part.parse().ok()) {
        Some(layer) => layer,
        None => 3 * usize::from(!name.contains("embed")),
    };
    let base = Folder::sharded(&desk.model.tensors, &desk.model.config, shard_of);
    let extras = "tokenizer.json 1_Pooling/config.json 2_Dense/model.safetensors pytorch_model.bin \
                  pytorch_model.bin.index.json consolidated.safetensors onnx/config.json \
                  original/params.json checkpoint-9/config.json model.gguf config.json.bak";
    extras.split_whitespace().for_each(|name| _ = base.write(name, name));
    let adapter = desk.lora.peft();
    let extras = "chat_template.jinja adapter_model.bin optimizer.pt README.md \
                  checkpoint-9/adapter_model.safetensors checkpoint-9/tokenizer.json";
    extras.split_whitespace().for_each(|name| _ = adapter.write(name, name));
    [("org/base", Repo::of(&base)), ("org/adapter", Repo::of(&adapter))]
}

/// A desk, and a hub that has its model and adapter.
fn desk_and_hub() -> (Desk, MockHub) {
    let desk = Desk::new();
    let hub = MockHub::start(repos(&desk));
    (desk, hub)
}

/// The model's folder in the cache.
fn cache(desk: &Desk) -> PathBuf {
    desk.hub_home.join("hub/models--org--base")
}

/// One of the model's files in the cache.
fn cached(desk: &Desk, name: &str) -> PathBuf {
    cache(desk).join("snapshots").join(COMMIT).join(name)
}

/// Changes a bit of a file's last byte.
fn flip(path: &std::path::Path) {
    let mut bytes = fs::read(path).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(path, bytes).unwrap();
}

/// Asserts that nothing of `SHARD` is in the cache, whole or in part.
#[track_caller]
fn assert_shard_not_cached(desk: &Desk) {
    assert!(!cached(desk, SHARD).is_symlink());
    let id = mock::etag(SHARD, &repos(desk)[0].1.main[SHARD]);
    for blob in fs::read_dir(cache(desk).join("blobs")).unwrap() {
        assert!(!blob.unwrap().file_name().to_str().unwrap().contains(&id));
    }
}
