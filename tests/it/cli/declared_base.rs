//! The warning that an adapter declares another base than the one given.

use super::record::warnings;
use super::{Desk, assert_mentions};

const SMOL: &str = "HuggingFaceTB/SmolLM2-135M";
const INSTRUCT: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// The warnings for an adapter that declares one name, and a model in this folder whose config has another.
fn check(declared: &str, folder: &str, configured: &str) -> String {
    let desk = Desk::new();
    desk.edit("adapter/adapter_config.json", "base_model_name_or_path", declared);
    desk.put(folder, &desk.model.save());
    desk.edit(&format!("{folder}/config.json"), "_name_or_path", configured);
    warnings(&desk, &format!("check --model {folder} --adapter adapter"))
}

#[test]
fn a_sibling_of_the_declared_base_gets_a_warning_that_names_both() {
    for (folder, configured, evidence) in [
        (
            "hub/models--HuggingFaceTB--SmolLM2-135M/snapshots/93ef",
            "",
            "is HuggingFaceTB/SmolLM2-135M;",
        ),
        ("SmolLM2-135M", "", "is SmolLM2-135M;"),
        ("base", SMOL, "config.json calls it HuggingFaceTB/SmolLM2-135M;"),
    ] {
        assert_mentions(&check(INSTRUCT, folder, configured), &["adapter: ", INSTRUCT, evidence]);
    }
    assert_mentions(&check(SMOL, "SmolLM2-135M-Instruct", SMOL), &["is SmolLM2-135M-Instruct;"]);
}

#[test]
fn mirrors_and_folders_of_any_name_get_none() {
    for (declared, folder, configured) in [
        (INSTRUCT, "hub/models--mlx-community--SmolLM2-135M-Instruct-4bit/snapshots/93ef", ""),
        ("unsloth/SmolLM2-135M-bnb-4bit", "base", SMOL),
        (INSTRUCT, "my-model", "/scratch/run/checkpoint-90"),
        ("models/base", "SmolLM2-135M", SMOL),
        // A fine-tune's config often keeps the name of the model that it started from.
        (INSTRUCT, "SmolLM2-135M-Instruct", SMOL),
    ] {
        assert_eq!(check(declared, folder, configured), "", "{declared} and {folder}");
    }
}

#[test]
fn a_fused_model_is_known_by_the_base_in_its_record() {
    let desk = Desk::new();
    desk.put("SmolLM2-135M", &desk.model.save());
    desk.run("fuse --model SmolLM2-135M --adapter adapter --output out").says(&[]);
    let check = |declared: &str| {
        desk.edit("adapter/adapter_config.json", "base_model_name_or_path", declared);
        warnings(&desk, "check --model out --adapter adapter:-1")
    };
    assert_mentions(&check(INSTRUCT), &[INSTRUCT, "was fused from SmolLM2-135M;"]);
    assert_eq!([check(SMOL), check("me/my-upload")], ["", ""]);
}
