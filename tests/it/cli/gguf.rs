//! Every command takes GGUF.

use super::Desk;
use crate::support::gguf::{Gguf, converted, llama};

#[test]
fn a_gguf_model_and_adapter_go_through_every_command() {
    let desk = Desk::of(llama());
    converted(&desk.model.tensors).save(&desk.folder, "base.gguf");
    let inputs = "--model base.gguf --adapter adapter";
    desk.run(&format!("check {inputs}")).says(&[]);
    desk.run(&format!("fuse {inputs} --output x.gguf --upload-repo a/b")).ends(2, &["hf upload"]);
    desk.run(&format!("fuse {inputs} --output tuned.gguf")).says(&["Fused 4 tensors"]);
    desk.run(&format!("verify {inputs} --fused tuned.gguf")).says(&[]);
    desk.run(&format!("verify {inputs} --fused base.gguf")).ends(1, &[]);
    desk.run(&format!("verify {inputs} --fused base")).ends(1, &["GGUF"]);
    desk.run("inspect tuned.gguf").says(&["llama", "tied", "adapter"]);

    desk.run(&format!("convert {inputs} --to gguf --output lora.gguf")).says(&["llama.cpp"]);
    desk.run("inspect lora.gguf").says(&["llama.cpp", "q_proj"]);
    desk.run("verify --model base.gguf --adapter lora.gguf --fused tuned.gguf").says(&[]);
    desk.run("fuse --model base --adapter lora.gguf --output out").says(&[]);
    desk.assert_fused("out", 1.0);
    assert_eq!(Gguf::read(desk.folder.join("lora.gguf")).tensors.len(), 8);
}
