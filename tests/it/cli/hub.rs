//! Hub ids, against a mock of the hub on loopback.

use std::net::TcpListener;
use std::process::Command;

use lorafuse::DType;
use serde_json::json;

use super::mock_hub::{COMMIT, MockHub, Repo, TAGGED};
use super::{Desk, Run};
use crate::support::*;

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
                  original/params.json checkpoint-9/config.json model.gguf";
    extras.split_whitespace().for_each(|name| _ = base.write(name, name));
    let adapter = desk.lora.peft();
    let extras = "chat_template.jinja adapter_model.bin optimizer.pt README.md \
                  checkpoint-9/adapter_model.safetensors checkpoint-9/tokenizer.json";
    extras.split_whitespace().for_each(|name| _ = adapter.write(name, name));
    [("org/base", Repo::of(&base)), ("org/adapter", Repo::of(&adapter))]
}

#[test]
fn fetches_only_what_is_needed_once_and_then_works_offline() {
    let desk = Desk::new();
    let hub = MockHub::start(repos(&desk));
    desk.run(FUSE).ends(1, &["org/adapter", "HF_HUB_OFFLINE"]);
    run(&desk, &hub, FUSE).says(&["model        org/base\n", "chat_template.jinja"]);
    desk.assert_fused("out", 1.0);
    let wanted = "org/adapter/adapter_config.json org/adapter/adapter_model.safetensors \
        org/adapter/chat_template.jinja org/base/1_Pooling/config.json \
        org/base/2_Dense/model.safetensors org/base/config.json org/base/model-0.safetensors \
        org/base/model-1.safetensors org/base/model-2.safetensors org/base/model-3.safetensors \
        org/base/model.safetensors.index.json org/base/tokenizer.json";
    assert_eq!(hub.take_downloads(), Vec::from_iter(wanted.split_whitespace()));
    let cache = desk.hub_home.join("hub/models--org--base");
    assert_eq!(std::fs::read_to_string(cache.join("refs/main")).unwrap(), COMMIT);
    assert!(cache.join("snapshots").join(COMMIT).join("config.json").is_symlink());

    let first = snapshot(desk.folder.join("out"));
    run(&desk, &hub, FUSE).says(&[]);
    assert_eq!(hub.take_downloads(), [""; 0]);
    let requests = hub.requests();
    Run::of(aimed(&desk, &hub.endpoint, FUSE).env("HF_HUB_OFFLINE", "true"))
        .ends(0, &["copy of org/adapter has no tokenizer"]);
    assert_eq!(hub.requests(), requests);
    assert!(snapshot(desk.folder.join("out")) == first);
}

#[test]
fn a_stage_fetches_only_its_shards() {
    let desk = Desk::new();
    let hub = MockHub::start(repos(&desk));
    run(&desk, &hub, &format!("{FUSE} --layers 1..3")).says(&["Fused 4 tensors"]);
    let mut shards = hub.take_downloads();
    shards.retain(|name| name.contains("/model-"));
    assert_eq!(shards, ["org/base/model-1.safetensors", "org/base/model-2.safetensors"]);
    desk.run("fuse --model base --adapter adapter --output local --layers 1..3").says(&[]);
    assert_same(&read_model(desk.folder.join("out")), &read_model(desk.folder.join("local")));
}

#[test]
fn check_and_inspect_fetch_headers_and_no_values() {
    // So many tensors that the header takes a second request.
    let desk = Desk::of(Model::llama(200, DType::F32));
    let hub = MockHub::start([("org/base", Repo::of(&desk.model.save())), repos(&desk)[1].clone()]);
    for line in ["check --adapter adapter --json --model", "inspect --json"] {
        let mut local = desk.run(&format!("{line} base")).json();
        local["model"] = "org/base".into();
        assert_eq!(run(&desk, &hub, &format!("{line} org/base")).json(), local);
    }
    assert_eq!(hub.take_downloads(), ["org/base/config.json"]);
    desk.run("inspect org/base").ends(1, &["HF_HUB_OFFLINE"]);
    run(&desk, &hub, "inspect org/adapter").says(&["org/adapter: PEFT LoRA adapter"]);
}

#[test]
fn a_revision_goes_with_a_scale_and_may_be_declared() {
    let desk = Desk::new();
    let (mut stronger, mut other) = (desk.lora.clone(), desk.model.clone());
    stronger.scale *= 3.0;
    other.tensors.remove("model.layers.0.self_attn.q_proj.weight");
    let hub = MockHub::start([
        ("org/adapter", Repo::of(&desk.lora.peft()).tagged("refs/pr/1", &stronger.peft())),
        ("gpt", Repo::of(&other.save()).tagged("v2", &desk.model.save())),
    ]);
    let line = "fuse --output out --overwrite --adapter";
    for revision in ["refs/pr/1", TAGGED] {
        run(&desk, &hub, &format!("{line} org/adapter@{revision}:0.5 --model hf://gpt@v2"))
            .says(&[]);
        desk.assert_fused("out", 1.5);
    }
    run(&desk, &hub, &format!("{line} org/adapter@v9 --model base")).ends(1, &["no revision v9"]);

    desk.edit("adapter/adapter_config.json", "base_model_name_or_path", "gpt");
    run(&desk, &hub, &format!("{line} adapter")).ends(1, &["q_proj"]);
    desk.edit("adapter/adapter_config.json", "revision", "v2");
    run(&desk, &hub, &format!("{line} adapter")).ends(0, &["declared base, gpt@v2"]);
    desk.assert_fused("out", 1.0);
}

#[test]
fn an_index_that_names_none_of_the_files_is_passed_over() {
    let desk = Desk::new();
    let base = desk.model.save();
    let index = json!({"weight_map": {"lm_head.weight": "model-00001-of-00002.safetensors"}});
    base.write("model.safetensors.index.json", index.to_string()).write("codec/a.safetensors", "");
    let hub = MockHub::start([("org/base", Repo::of(&base))]);
    run(&desk, &hub, "fuse --model org/base --adapter adapter --output out")
        .ends(0, &["not fetched (codec/a.safetensors)"]);
    desk.assert_fused("out", 1.0);
}

#[test]
fn gated_and_missing_repositories_have_their_own_messages() {
    let desk = Desk::new();
    let [(name, mut base), adapter] = repos(&desk);
    base.token = Some("let-me-in");
    let hub = MockHub::start([(name, base), adapter]);
    run(&desk, &hub, FUSE).ends(1, &["org/base is gated", "HF_TOKEN"]);
    Run::of(aimed(&desk, &hub.endpoint, FUSE).env("HF_TOKEN", "wrong")).ends(1, &["is gated"]);
    let mut command = aimed(&desk, &hub.endpoint, &format!("{FUSE} -vv"));
    assert!(!Run::of(command.env("HF_TOKEN", "let-me-in")).says(&[]).stderr.contains("let-me-in"));

    let missing = run(&desk, &hub, "inspect org/absent --json");
    assert_eq!(missing.ends(1, &["neither a path here nor a repository"]).kinds(), ["not_found"]);
}

#[test]
fn what_cannot_succeed_fetches_no_weights() {
    let desk = Desk::new();
    let pickled = Repo::of(Folder::new().write("pytorch_model.bin", "."));
    let hub = MockHub::start(repos(&desk).into_iter().chain([("org/pickled", pickled)]));
    let lines = [
        ("--model org/adapter --adapter adapter", "wrong way round"),
        ("--model base --adapter org/base", "wrong way round"),
        ("--model org/pickled --adapter adapter", "but pytorch_model.bin"),
        ("--model base --adapter org/pickled", "no adapter"),
        ("--model org/base --adapter adaptor", "adaptor does not exist"),
    ];
    for (inputs, mention) in lines {
        run(&desk, &hub, &format!("fuse {inputs} --output out")).ends(1, &[mention]);
    }
    assert_eq!(hub.take_downloads(), [""; 0]);
}

#[test]
fn a_silent_hub_is_given_up_on_and_the_cache_stands_in() {
    let desk = Desk::new();
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut command = aimed(&desk, &format!("http://{}", silent.local_addr().unwrap()), FUSE);
    command.env("HF_HUB_DOWNLOAD_TIMEOUT", "0.2");
    Run::of(&mut command).ends(1, &["cannot be reached", "200ms"]);
    run(&desk, &MockHub::start(repos(&desk)), FUSE).says(&[]);
    Run::of(command.args(["--adapter", "adapter"]))
        .ends(0, &["org/base is the cached copy", "copy of org/adapter has no tokenizer"]);
    desk.assert_fused("out", 2.0);
}

#[test]
fn an_error_page_is_not_cached_as_a_file() {
    let desk = Desk::new();
    let [(name, mut base), adapter] = repos(&desk);
    base.expired = Some("tokenizer.json");
    run(&desk, &MockHub::start([(name, base), adapter]), FUSE).ends(1, &["tokenizer.json arrived"]);
    desk.run(FUSE).ends(1, &["org/base", "HF_HUB_OFFLINE"]);
    run(&desk, &MockHub::start(repos(&desk)), FUSE).says(&[]);
    assert_eq!(snapshot(desk.folder.join("out"))["tokenizer.json"], b"tokenizer.json");
}

#[test]
fn a_listed_file_cannot_lead_out_of_the_cache() {
    let desk = Desk::new();
    let [(name, mut base), adapter] = repos(&desk);
    base.main.insert("../stray.json".into(), b"{}".into());
    run(&desk, &MockHub::start([(name, base), adapter]), FUSE)
        .ends(1, &["../stray.json leads out"]);
}
