use std::fs::{self, File};
use std::time::SystemTime;

use serde_json::json;

use super::Desk;
use crate::support::*;

#[test]
fn a_blend_in_either_dialect_fuses_to_the_sum() {
    let desk = Desk::new();
    let other = Lora::on(&desk.model, &["q_proj", "v_proj"], 2, 11);
    desk.put("other", other.mlx().write("chat_template.jinja", "trained with this"));
    let mut expected = desk.lora.expected(&desk.model, 0.5);
    for (name, weight) in &mut expected {
        *weight = weight.plus(-2.0, &other.update(name.trim_end_matches(".weight")));
    }
    for (to, file) in [("peft", "adapter_model.safetensors"), ("mlx", "adapters.safetensors")] {
        let line =
            format!("convert --adapter adapter:0.5 --adapter other:-2 --to {to} --output {to}");
        desk.run(&line).says(&["8 modules, rank 5", "times -2"]);
        desk.run(&line).ends(1, &["--overwrite"]);
        let object = desk.run(&format!("{line} --overwrite --model base --json")).json();
        let bytes = desk.folder.join(to).join(file).metadata().unwrap().len();
        let facts = ["dialect", "modules", "rank", "bytes", "model"].map(|name| &object[name]);
        assert_eq!(json!(facts), json!([to, 8, 5, bytes, "base"]));
        assert_eq!(object["adapters"][1]["scale"], -2.0);

        desk.run(&format!("fuse --model base --adapter {to} --output out --overwrite")).says(&[]);
        desk.model.assert_fused(&read_model(desk.folder.join("out")), &expected);
        assert_eq!(snapshot(desk.folder.join("out"))["chat_template.jinja"], b"trained with this");
    }
}

#[test]
fn an_adapter_is_checked_against_a_model_that_is_given() {
    let desk = Desk::new();
    desk.put("adapter", &Lora::new([("model.layers.9.mlp.up_proj", [21, HIDDEN])], 2, 1).peft());
    let line = "convert --adapter adapter --to peft --output out";
    desk.run(&format!("{line} --model base")).ends(1, &["model.layers.9.mlp.up_proj"]);
    desk.run(&format!("{line} --model absent")).ends(1, &["absent does not exist"]);
    assert_eq!(desk.names(), ["adapter", "base"]);
    desk.run(line).says(&["1 module,"]);
}

#[test]
fn only_a_folder_with_an_adapter_and_nothing_else_is_replaced() {
    let desk = Desk::new();
    let line = "convert --adapter adapter --to peft --output out";
    let force = format!("{line} --overwrite");
    let assert_kept = |mentions: &[&str]| {
        let before = snapshot(&desk.folder);
        for line in [line, &force] {
            assert!(!desk.run(line).ends(1, mentions).stderr.contains("--overwrite"));
        }
        assert!(snapshot(&desk.folder) == before);
    };
    desk.folder.write("out/adapter_model.safetensors", "not tensors");
    assert_kept(&["not an adapter folder", "adapter_model.safetensors"]);
    for file in ["optimizer.pt", "0000100_adapters.safetensors", "README.md", "train.py"] {
        desk.put("out", desk.lora.mlx().write(file, "mine"));
        assert_kept(&[&format!("also holds {file},")]);
    }

    let (usual, renamed) = (desk.lora.peft(), desk.lora.peft());
    let card = "---\nlibrary_name: peft\ntags:\n- lora\n---\n\n# Model Card for Model ID\n\n\
        <!-- A hint. -->\n\n- **License:** [More Information Needed] <!--x-->\n### Uses\n\n- PEFT 0.17.1";
    usual.write("README.md", card);
    usual.write("tokenizer.json", "{}").write(".DS_Store", "");
    // The same card is the user's once it is newer than the adapter.
    desk.put("out", &usual);
    let config = File::open(desk.folder.join("out/adapter_config.json")).unwrap();
    config.set_modified(SystemTime::UNIX_EPOCH).unwrap();
    assert_kept(&["also holds README.md,"]);
    // PEFT keeps what a person wrote when it saves again, and the card is then the older file.
    let edits = [
        ("[More Information Needed]", "MIT"),
        ("<!-- A hint. -->", "Trained on my letters."),
        ("tags:", "license: mit\ntags:"),
    ];
    for (blank, filled) in edits {
        desk.put("out", &usual);
        desk.folder.write("out/README.md", card.replace(blank, filled));
        let written = File::open(desk.folder.join("out/README.md")).unwrap();
        written.set_modified(SystemTime::UNIX_EPOCH).unwrap();
        assert_kept(&["also holds README.md,"]);
    }

    fs::rename(renamed.join("adapter_model.safetensors"), renamed.join("style.safetensors"))
        .unwrap();
    for earlier in [usual, renamed, desk.lora.mlx()] {
        desk.put("out", &earlier);
        desk.run(line).ends(1, &["pass --overwrite"]);
        desk.run(&force).says(&[]);
        let files = snapshot(desk.folder.join("out"));
        assert!(files.keys().eq(["adapter_config.json", "adapter_model.safetensors"]));
    }
}
