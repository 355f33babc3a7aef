//! How messages name options.

use std::path::Path;

use lorafuse::{Adapter, DType, Spelling};
use serde_json::json;

use crate::support::*;

/// The error for an adapter whose config has this unknown field.
fn unknown_field(name: &str) -> lorafuse::Error {
    let lora = Lora::on(&Model::llama(1, DType::F32), &["q_proj"], 2, 1);
    let config = merged(lora.peft_config(), json!({name: true}));
    Adapter::open(Folder::peft(&lora.peft_tensors(), &config)).unwrap_err()
}

#[test]
fn each_front_end_sees_its_own_spelling() {
    let error = unknown_field("use_new");
    let command = error.spelled(Spelling::Command);
    for (error, remedy) in [
        (&error, r#"ReadOptions::ignore_config_field("use_new")"#),
        (&command, "--ignore-config-field use_new"),
        (&command.spelled(Spelling::Python), r#"ignore_config_field=["use_new"]"#),
    ] {
        assert!(error.to_string().ends_with(&format!("nothing, pass {remedy}")), "{error}");
        assert_eq!(error.problems()[0].message(), error.to_string());
    }
}

#[test]
fn a_name_that_looks_like_an_option_stays_text() {
    let mark = "<option 0123456789abcdef>";
    let marked = |mark| format!("a{mark}b{mark}c{mark}d{mark}e");
    for name in ["Fusion::dequantize(true)", "--dequantize", &marked(mark), &marked("\u{1f}")] {
        let shown = name.replace('\u{1f}', r"\u{1f}");
        for spelling in [Spelling::Rust, Spelling::Command, Spelling::Python] {
            let text = unknown_field(name).spelled(spelling).to_string();
            assert!(text.contains(&format!("the field {shown} is true")), "{text}");
        }
    }
}

#[test]
fn no_message_of_the_library_holds_a_flag() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let flag = regex::Regex::new("--[a-z]").unwrap();
    let exempt = ["cli", "common/options.rs"].map(|path| source.join(path));
    let entries = walkdir::WalkDir::new(&source).into_iter();
    let mut found = Vec::new();
    for entry in entries.filter_entry(|entry| !exempt.iter().any(|path| path == entry.path())) {
        let path = entry.unwrap().into_path();
        if path.extension().is_some_and(|extension| extension == "rs") {
            let text = std::fs::read_to_string(&path).unwrap();
            let code = text.lines().filter(|line| !line.trim_start().starts_with("//"));
            // Another program's command line stands between backticks.
            let lines = code.filter(|line| line.split('`').step_by(2).any(|it| flag.is_match(it)));
            found.extend(lines.map(|line| format!("{}: {}", path.display(), line.trim())));
        }
    }
    assert!(found.is_empty(), "name options through src/common/options.rs: {found:#?}");
}
