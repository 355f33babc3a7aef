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
