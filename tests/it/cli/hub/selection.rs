//! Which files of which revision are fetched.

use lorafuse::DType;
use serde_json::json;

use super::mock::TAGGED;
use super::*;
use crate::stored;
use crate::support::*;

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
    let offline = Run::of(aimed(&desk, &hub.endpoint, FUSE).env("HF_HUB_OFFLINE", "true"));
    assert!(!offline.says(&[]).stderr.contains("cached copy"));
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
fn headers_come_with_the_tensors_that_give_bitsandbytes_shapes() {
    let layout = stored::layouts::bitsandbytes([256, 1024], "nf4", true, DType::U8);
    let modules = [stored::Q, "model.layers.1.self_attn.q_proj"];
    let adapter = stored::lora([256, 1024], 0.1).peft();
    let repos =
        [("org/base", stored::model_of(&layout, &modules).save()), ("org/adapter", adapter)];
    let (desk, hub) = (Desk::new(), MockHub::start(repos.map(|(id, it)| (id, Repo::of(&it)))));
    let line = "check --model org/base --adapter org/adapter --json";
    let report = run(&desk, &hub, line).ends(0, &[]).json();
    assert_eq!(report["tensors"][0]["shape"], json!([256, 1024]));
    assert!(!hub.take_downloads().contains(&"org/base/model.safetensors".into()));

    hub.spoil("base/resolve", vec![super::mock::Mishap::Whole; 100]);
    run(&desk, &hub, line).ends(1, &["will not send a part"]);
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
    run(&desk, &hub, FUSE).ends(1, &["org/base is gated (HTTP 401)", "HF_TOKEN"]);
    Run::of(aimed(&desk, &hub.endpoint, FUSE).env("HF_TOKEN", "wrong")).ends(1, &["is gated"]);
    let mut command = aimed(&desk, &hub.endpoint, &format!("{FUSE} -vv"));
    assert!(!Run::of(command.env("HF_TOKEN", "let-me-in")).says(&[]).stderr.contains("let-me-in"));

    let missing = run(&desk, &hub, "inspect org/absent --json");
    assert_eq!(missing.ends(1, &["neither a path here nor a repository"]).kinds(), ["not_found"]);
}

#[test]
fn what_cannot_succeed_fetches_no_weights() {
    let desk = Desk::new();
    let pickled = Repo::of(Folder::new().write("consolidated.00.pth", "."));
    let hub = MockHub::start(repos(&desk).into_iter().chain([("org/pickled", pickled)]));
    let lines = [
        ("--model org/adapter --adapter adapter", "wrong way round"),
        ("--model base --adapter org/base", "wrong way round"),
        ("--model org/pickled --adapter adapter", "but consolidated.00.pth"),
        ("--model base --adapter org/pickled", "no adapter"),
        ("--model org/base --adapter adaptor", "adaptor does not exist"),
    ];
    for (inputs, mention) in lines {
        run(&desk, &hub, &format!("fuse {inputs} --output out")).ends(1, &[mention]);
    }
    assert_eq!(hub.take_downloads(), [""; 0]);
}

#[test]
fn a_listed_file_cannot_lead_out_of_the_cache() {
    let desk = Desk::new();
    let [(name, mut base), adapter] = repos(&desk);
    base.main.insert("../stray.json".into(), b"{}".into());
    run(&desk, &MockHub::start([(name, base), adapter]), FUSE)
        .ends(1, &["../stray.json leads out"]);
}

#[test]
fn check_finds_another_base_and_a_fused_adapter_from_headers_alone() {
    let desk = Desk::new();
    desk.run("fuse --model base --adapter adapter --output out").says(&[]);
    desk.edit("adapter/adapter_config.json", "base_model_name_or_path", "org/base-instruct");
    let fused = Folder::new();
    for (name, bytes) in snapshot(desk.folder.join("out")) {
        fused.write(&name, bytes);
    }
    let hub = MockHub::start([("org/base", Repo::of(&fused))]);
    run(&desk, &hub, "check --model org/base --adapter adapter")
        .ends(0, &["declares org/base-instruct", "this model is org/base;", "already fused"]);
    assert_eq!(hub.take_downloads(), ["org/base/config.json"]);
}

#[test]
fn an_adapter_brings_the_same_files_as_a_local_one() {
    let desk = Desk::new();
    let (base, adapter) = (desk.model.save(), desk.lora.peft());
    base.write("vocab.txt", "a\nb").write("generation_config.json", "{}");
    base.write("tokenizer_config.json", r#"{"eos_token":"a"}"#);
    let norm = Tensors::from([("model.norm.weight".into(), Random(3).array(&[HIDDEN], 1.0).f32())]);
    adapter.write("vit.safetensors", safetensors(&norm, json!({})));
    adapter.write("modules.json", r#"[{"path":"pooling"}]"#).write("pooling/config.json", "{}");
    adapter.write("config.json", r#"{"rope_theta":5}"#).write("notes/prompt.txt", "x");
    adapter.write("tokenizer_config.json", r#"{"eos_token":"b"}"#).write("optimizer.pt", "x");
    desk.put("base", &base);
    desk.put("adapter", &adapter);
    let hub = MockHub::start([("org/base", Repo::of(&base)), ("org/adapter", Repo::of(&adapter))]);

    let remote = run(&desk, &hub, "check --model org/base --adapter org/adapter --json").json();
    let local = desk.run("check --model base --adapter adapter --json").json();
    for field in ["config_changes", "from_adapter", "tensors"] {
        assert_eq!(remote[field], local[field]);
    }
    assert_eq!(local["config_changes"].as_array().unwrap().len(), 3);
    run(&desk, &hub, FUSE).ends(0, &["org/adapter also holds notes"]);
    assert!(
        !hub.take_downloads().iter().any(|it| it.contains("optimizer") || it.contains("notes"))
    );
    desk.run("fuse --model base --adapter adapter --output local").ends(0, &["also holds notes"]);
    let [mut remote, mut local] = ["out", "local"].map(|name| snapshot(desk.folder.join(name)));
    // A header names the inputs.
    assert!(remote.remove("model.safetensors").and(local.remove("model.safetensors")).is_some());
    assert_eq!(remote, local);
    assert_same(&read_model(desk.folder.join("out")), &read_model(desk.folder.join("local")));
}

#[test]
fn an_id_names_one_gguf_model_by_its_tag_or_its_path() {
    let (desk, files) = (Desk::of(gguf::llama()), Folder::new());
    let model = gguf::converted(&desk.model.tensors);
    for name in
        ["m-Q4_K_M.gguf", "m-IQ4_K_M.gguf", "m-F16.gguf", "mmproj-m-F16.gguf", "Q8_0/m-Q8_0.gguf"]
    {
        model.clone().set("general.name", gguf::text(name)).save(&files, name);
    }
    let parts = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"];
    model.split().iter().zip(parts).for_each(|(part, name)| _ = part.save(&files, name));
    let hub = MockHub::start([("org/base", Repo::of(&files))]);
    let fuse =
        |id: &str| format!("fuse --model {id} --adapter adapter --output o.gguf --overwrite");

    run(&desk, &hub, &fuse("org/base")).ends(1, &["colon", "m-Q4_K_M.gguf"]);
    run(&desk, &hub, &fuse("org/base:Q5_0")).ends(1, &["names no GGUF file", "m-F16.gguf"]);
    let choices: [(_, &[_]); 5] = [
        ("Q8_0/m-Q8_0.gguf", &["Q8_0/m-Q8_0.gguf"]),
        ("q4_k_m", &["m-Q4_K_M.gguf"]),
        ("F16", &["m-F16.gguf"]),
        ("m-IQ4_K_M.gguf", &["m-IQ4_K_M.gguf"]),
        ("Q8_0", &parts),
    ];
    for (choice, wanted) in choices {
        let line = fuse(&format!("org/base:{choice}"));
        run(&desk, &hub, &line).says(&["Fused 4 tensors"]);
        let wanted = Vec::from_iter(wanted.iter().map(|name| format!("org/base/{name}")));
        assert_eq!(hub.take_downloads(), wanted);
        desk.run(&line).says(&["Fused 4 tensors"]);
    }
}
