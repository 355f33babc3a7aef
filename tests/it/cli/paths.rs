//! How `--model` and `--adapter` are read.

use super::{Desk, Run};
use crate::support::Folder;

fn fuse(desk: &Desk, adapter: &str) -> Run {
    Run::of(desk.command("fuse --model base --output out --overwrite --adapter").arg(adapter))
}

#[test]
fn paths_may_have_spaces_colons_and_accents() {
    let desk = Desk::new();
    desk.put("modèle de base:7", &desk.model.save());
    desk.put("été 12:30/mon adaptateur", &desk.lora.peft());
    let mut command = desk.command("fuse --model");
    command.args(["modèle de base:7", "--adapter", "été 12:30/mon adaptateur:0.25"]);
    Run::of(command.args(["--output", "résultat: 1/fusionné"])).says(&["résultat: 1/fusionné"]);
    desk.assert_fused("résultat: 1/fusionné", 0.25);
}

#[cfg(target_os = "linux")]
#[test]
fn a_path_need_not_be_utf8() {
    use std::ffi::OsStr;
    use std::os::unix::ffi::OsStrExt;

    let desk = Desk::new();
    let name = desk.folder.path().join(OsStr::from_bytes(b"caf\xe9"));
    std::fs::rename(desk.folder.join("adapter"), name).unwrap();
    let mut command = desk.command("fuse --model base --output out --json --adapter");
    let object = Run::of(command.arg(OsStr::from_bytes(b"caf\xe9:2"))).json();
    assert_eq!(object["adapters"][0]["source"], "caf\u{fffd}");
    desk.assert_fused("out", 2.0);
}

#[test]
fn a_folder_whose_name_looks_like_a_scale_is_a_folder() {
    let desk = Desk::new();
    for name in ["run:2", "run:nan", "0.5"] {
        desk.put(name, &desk.lora.peft());
    }
    for (argument, strength) in [("run:2", 1.0), ("run:2:3", 3.0), ("run:nan", 1.0), ("0.5", 1.0)] {
        fuse(&desk, argument).says(&[]);
        desk.assert_fused("out", strength);
    }
}

#[test]
fn two_readings_are_refused_with_a_spelling_for_each() {
    let desk = Desk::new();
    desk.put("adapter:2", &desk.lora.peft());
    fuse(&desk, "adapter:2").ends(1, &["write adapter:2:1 for the first, or adapter/:2 for"]);
    for (argument, strength) in [("adapter:2:1", 1.0), ("adapter/:2", 2.0)] {
        fuse(&desk, argument).says(&[]);
        desk.assert_fused("out", strength);
    }
}

#[test]
fn a_scale_must_be_a_finite_number() {
    let desk = Desk::new();
    for scale in ["nan", "inf", "-inf", "1e39"] {
        fuse(&desk, &format!("adapter:{scale}")).ends(1, &[&format!("is {scale},"), "finite"]);
    }
    fuse(&desk, "adapter:0,5").ends(1, &["\"0,5\"", "number"]);
    assert_eq!(desk.names(), ["adapter", "base"]);
    fuse(&desk, "adapter:0").says(&[]);
    desk.assert_fused("out", 0.0);
}

#[test]
fn a_mistyped_path_is_a_missing_path() {
    let desk = Desk::new();
    desk.put("runs/one", &desk.lora.peft());
    for path in ["adaptor", "runs/two", "./org/name", "a/b/c", "/org/name"] {
        for scale in ["", ":2"] {
            fuse(&desk, &format!("{path}{scale}"))
                .ends(1, &[&format!("{path} does not exist; check the path")]);
        }
    }
}

#[test]
fn a_local_path_wins_over_a_hub_id() {
    let desk = Desk::new();
    desk.put("org/name@v1", &desk.lora.peft());
    fuse(&desk, "org/name@v1:2").says(&[]);
    desk.assert_fused("out", 2.0);
}

#[test]
fn the_scheme_marks_a_hub_id_whatever_folders_are_here() {
    let desk = Desk::new();
    desk.folder.write("hf/file", "").write("org/file", "");
    for argument in ["hf://org/name", "hf://org/name:2"] {
        fuse(&desk, argument).ends(1, &["error: org/name ", "hub"]);
    }
}

#[test]
fn inputs_the_wrong_way_round_are_called_that() {
    let desk = Desk::new();
    desk.run("fuse --model adapter --adapter base --output out").ends(1, &["wrong way round"]);
    desk.put("runs", Folder::new().write("checkpoint-5/adapter_config.json", "{}"));
    desk.run("inspect runs").ends(1, &["checkpoint-5"]);
}

#[cfg(not(feature = "hub-client"))]
#[test]
fn a_hub_id_needs_the_feature() {
    fuse(&Desk::new(), "org/name@v1:2").ends(1, &["org/name@v1 ", "the feature `hub`"]);
}

#[test]
fn an_output_that_is_named_like_a_file_does_not_become_a_folder() {
    let desk = Desk::new();
    for job in ["fuse --model base", "convert --to mlx"] {
        for name in ["x.gguf", "x.GGUF"] {
            let run = desk.run(&format!("{job} --adapter adapter --output {name} --json"));
            assert_eq!(run.ends(1, &[name, "folder", "such as x"]).kinds(), ["destination"]);
        }
    }
    assert_eq!(desk.names(), ["adapter", "base"]);
    for name in ["x", "x-0.5B", "x.safetensors"] {
        desk.run(&format!("fuse --model base --adapter adapter --output {name}")).says(&[]);
        desk.assert_fused(name, 1.0);
    }
}
