use serde_json::json;

use super::{Desk, FUSE};

#[test]
fn an_adapter_is_extracted_from_its_fusion_and_declares_the_base() {
    let desk = Desk::new();
    desk.run(FUSE).says(&[]);
    let line = "extract --model base --tuned out --output back";
    desk.run(line).ends(2, &["--rank <N> or --energy <SHARE>"]);
    desk.run(&format!("{line} --rank 3"))
        .says(&["8 modules, rank 3", "q_proj (4): 1.000 at rank 3"]);
    desk.run(&format!("{line} --rank 3")).ends(1, &["--overwrite"]);
    desk.run("fuse --adapter back --output again").says(&[]);
    desk.assert_fused("again", 1.0);

    let object = desk.run(&format!("{line} --energy 0.01 --overwrite --json")).json();
    let facts = ["model", "tuned", "modules", "rank", "whole"].map(|name| &object[name]);
    assert_eq!(json!(facts), json!(["base", "out", 8, 1, []]));
    assert_eq!(object["approximations"][0]["module"], "model.layers.0.self_attn.q_proj");
    assert!(object["least_kept"].as_f64().unwrap() < object["kept"].as_f64().unwrap());
}

#[test]
fn convert_cuts_and_prunes_only_when_asked() {
    let desk = Desk::new();
    let run = |flags: &str| {
        desk.run(&format!("convert --adapter adapter --to peft --output out --overwrite {flags}"))
    };
    assert!(run("--json").json().get("kept").is_none());
    run("--rank 2").says(&["rank 2", "of the energy; least 0."]);
    let kept = |flags| run(flags).json()["kept"].as_f64().unwrap();
    assert!(kept("--method ties --density 1 --json") > 0.9999);
    assert!(
        kept("--method dare --density 0.5 --json") < kept("--method ties --density 0.5 --json")
    );
    for (flags, mention) in [
        ("--rank 0", "--rank"),
        ("--rank 2 --energy 0.5", "cannot be used with"),
        ("--energy 0", "above 0"),
        ("--method ties", "need --density"),
        ("--density 0.5", "needs --method"),
    ] {
        run(flags).ends(2, &[mention]);
    }
}
