//! What is said about names that no rule explains, and the caller's own renames.

use lorafuse::ErrorKind::*;
use lorafuse::{Checkpoint, Dialect, SaveOptions};

use super::*;

const WRONG_BASE: &str = "use the base";

fn in_layers(stack: &str, inner: &[&str], layers: usize) -> Vec<String> {
    let layer = |layer| inner.iter().map(move |inner| format!("{stack}.{layer}.{inner}"));
    (0..layers).flat_map(layer).collect()
}

fn borrowed(names: &[String]) -> Vec<&str> {
    names.iter().map(String::as_str).collect()
}

#[test]
fn the_nearest_key_comes_with_renames_that_work() {
    let usual = ["attn.q_proj", "attn.v_proj"];
    for (stack, inner) in [
        ("student.model.layers", usual),
        ("model.layers", ["attention.q_proj", "attention.v_proj"]),
        ("net.blocks", ["attn.q", "attn.v"]),
    ] {
        // One layer gives a list of problems, and six give one sentence.
        for layers in [1, 6] {
            let base = in_layers("model.layers", &usual, layers);
            let model = squares(&borrowed(&base), of_type("llama"));
            let (draft, products) = adapting(&borrowed(&in_layers(stack, &inner, layers)));
            let message = refused(draft.fuse(&model), Mismatch, &["model.layers.0.attn.q_proj"]);
            assert!(!message.contains(WRONG_BASE), "{message}");
            let mut renames = offered(&message);
            renames.sort();
            renames.dedup();
            let result = fuse_renamed(&model, &draft, &renames);
            assert_lands(result, &model, &borrowed(&base), &products);
        }
    }
}

#[test]
fn the_base_is_blamed_if_it_has_too_few_layers_or_nothing_that_fits() {
    let model = Model::llama(2, DType::F32);
    for (module, shape, mention) in [
        ("model.layers.2.self_attn.q_proj", [HIDDEN; 2], "has 2 layers"),
        ("model.layers.0.self_attn.kv_proj", [5, HIDDEN], "nor another that could be it"),
    ] {
        let mut draft = Draft::peft(json!({}));
        draft.linear(module, shape);
        let message = refused(draft.fuse(&model), Mismatch, &[module, mention, WRONG_BASE]);
        assert_eq!(offered(&message), []);
    }
}

#[test]
fn an_adapter_for_another_architecture_gets_one_sentence() {
    let model = Model::llama(30, DType::F32);
    for stack in ["model.layers", "transformer.h"] {
        let mut draft = Draft::peft(json!({}));
        for module in in_layers(stack, &["self_attn.q_proj", "mlp.up_proj"], 30) {
            draft.linear(&module, [16, 8]);
        }
        let mentions = ["60 of the 60", "for another model", WRONG_BASE];
        let message = refused(draft.fuse(&model), Mismatch, &mentions);
        assert_eq!(message.lines().count(), 1, "{message}");
    }
}

#[test]
fn renames_take_whole_names_apply_in_order_and_must_match() {
    let model = squares(&["model.layers.0.q", "model.layers.0.qq"], json!({}));
    let (draft, products) = adapting(&["a.b.layers.0.qq"]);
    let result =
        fuse_renamed(&model, &draft, &[("a", ""), ("b.layers", "model.layers"), ("qq", "q")]);
    assert_lands(result, &model, &["model.layers.0.q"], &products);
    let result = fuse_renamed(&model, &draft, &[("a.b", "model"), ("q", "qq")]);
    refused(result, InvalidArgument, &["(\"q\", \"qq\") matches nothing", "model.layers.0.qq"]);
    refused(fuse_renamed(&model, &draft, &[("", "model")]), InvalidArgument, &["what to rename"]);
}

#[test]
fn a_saved_adapter_has_the_new_names() {
    let model = squares(&["model.layers.0.self_attn.q_proj"], of_type("llama"));
    let (draft, products) = adapting(&["student.layers.0.self_attn.q_proj"]);
    let (base, folder, place) = (model.save(), draft.save(), Folder::new());
    let (adapter, output) = (Adapter::open(&folder).unwrap(), place.join("out"));
    let options = SaveOptions::new().rename("student", "model");
    refused(
        adapter.save(&output, Dialect::Peft, &options),
        InvalidArgument,
        &["SaveOptions::base"],
    );
    adapter.save(&output, Dialect::Peft, &options.base(&Checkpoint::open(&base).unwrap())).unwrap();
    let result = fuse_with(&base, Fusion::new().adapter(&Adapter::open(&output).unwrap(), 1.0));
    assert_lands(result, &model, &["model.layers.0.self_attn.q_proj"], &products);
}

#[cfg(feature = "cli")]
#[test]
fn the_flag_in_the_commands_message_can_be_pasted() {
    use crate::cli::{Desk, FUSE};

    let (desk, mut lora) = (Desk::new(), Desk::new().lora);
    lora.factors =
        lora.factors.into_iter().map(|(name, it)| (format!("student.{name}"), it)).collect();
    desk.put("adapter", &lora.peft());
    let flag = "--rename student.model.layers=model.layers";
    desk.run(FUSE).ends(1, &[flag]);
    desk.run(&format!("{FUSE} --rename student")).ends(2, &["FROM=TO"]);
    desk.run(&format!("{FUSE} {flag}")).says(&[]);
    desk.assert_fused("out", 1.0);
    desk.run(&format!("verify --model base --adapter adapter --fused out {flag}")).says(&[]);
}
