//! An adapter's tokenizer and chat template, in the metadata.

use lorafuse::ErrorKind::*;

use super::*;

const NAMES: &str = "tokenizer.ggml.tokens";
const TYPES: &str = "tokenizer.ggml.token_type";
const BASE_TOKENS: [&str; TOKENS] =
    ["a", "b", "c", "d", "e", "f", "g", "<s>", "<|free|>", "[PAD9]"];

fn types(types: &[u32]) -> Value {
    array(types.iter().map(|it| (5, count(*it).1)))
}

fn base() -> Gguf {
    let mut base = converted(&llama().tensors);
    base.set(NAMES, array(BASE_TOKENS.map(text)))
        .set(TYPES, types(&[1, 1, 1, 1, 1, 1, 1, 3, 3, 5]));
    base.set("tokenizer.ggml.model", text("gpt2")).set("tokenizer.ggml.eos_token_id", count(7));
    base.set("tokenizer.chat_template", text("old")).set("llama.vocab_size", count(TOKENS as u32));
    base
}

/// An adapter whose tokenizer has the base's first tokens, and these after `<s>`.
fn with_tokenizer(draft: &Draft, added: &[serde_json::Value], end: &str) -> Folder {
    let vocab: serde_json::Value = BASE_TOKENS[..7].iter().copied().zip(0..).collect();
    let first = json!({"content": "<s>", "special": true});
    let added = [&[first], added].concat().into_iter().zip(7..);
    let added = Vec::from_iter(added.map(|(token, id)| merged(token, json!({"id": id}))));
    let folder = draft.save();
    folder.write(
        "tokenizer.json",
        json!({"added_tokens": added, "model": {"vocab": vocab}}).to_string(),
    );
    folder.write("tokenizer_config.json", json!({"eos_token": end}).to_string());
    folder
}

fn resizing(rows: usize) -> Draft {
    let mut draft = lora();
    draft.config["modules_to_save"] = json!(["embed_tokens", "lm_head"]);
    draft.add("model.embed_tokens.weight", &[rows, WIDTH]);
    draft.add("lm_head.weight", &[rows, WIDTH]);
    draft
}

#[test]
fn the_adapters_template_and_end_token_replace_the_bases() {
    let free = [json!({"content": "<|free|>"})];
    let same = with_tokenizer(&lora(), &free, "<s>");
    let (_, report) = base().fuse(same.write("chat_template.jinja", "old")).unwrap();
    assert_eq!((report.config_changes(), report.warnings()), (&[][..], &[][..]));

    let adapter = with_tokenizer(&lora(), &free, "<|free|>");
    adapter
        .write("chat_template.jinja", "new")
        .write("additional_chat_templates/tool_use.jinja", "tools");
    let (mut fused, report) = base().fuse(&adapter).unwrap();
    let mut want = base();
    want.set("tokenizer.ggml.eos_token_id", count(8)).set("tokenizer.chat_template", text("new"));
    want.set("tokenizer.chat_template.tool_use", text("tools"));
    want.set("tokenizer.chat_templates", array([text("tool_use")]));
    fused.metadata.remove("lorafuse.record");
    assert_eq!(fused.metadata, want.metadata);
    let changes = report.config_changes().join("\n");
    assert!(changes.contains("eos_token_id = 8") && changes.contains("chat_template"), "{changes}");
}

#[test]
fn added_tokens_take_free_rows_and_new_ones() {
    let added = [
        json!({"content": "<|tool|>"}),
        json!({"content": "x"}),
        json!({"content": "y", "special": true}),
    ];
    let (fused, _) = base().fuse(with_tokenizer(&resizing(12), &added, "y")).unwrap();
    let names = [&BASE_TOKENS[..8], &["<|tool|>", "x", "y", "[PAD11]"]].concat();
    assert_eq!(fused.metadata[NAMES], array(names.into_iter().map(text)));
    assert_eq!(fused.metadata[TYPES], types(&[1, 1, 1, 1, 1, 1, 1, 3, 3, 4, 3, 5]));
    assert_eq!(fused.metadata["llama.vocab_size"], count(12));
    assert_eq!(fused.metadata["tokenizer.ggml.eos_token_id"], count(10));
    assert_eq!(fused.tensors["output.weight"].shape, [12, WIDTH]);

    let (_, report) = base().fuse(with_tokenizer(&lora(), &added, "<s>")).unwrap();
    assert!(report.warnings()[0].contains("save_embedding_layers"));
    let (fused, _) = base().fuse(resizing(9).save()).unwrap();
    assert_eq!(fused.metadata[NAMES], array(BASE_TOKENS[..9].iter().map(text)));
}

#[test]
fn a_tokenizer_that_would_split_texts_otherwise_is_refused() {
    let route = "convert_hf_to_gguf.py";
    let stripping = with_tokenizer(&lora(), &[json!({"content": "x", "lstrip": true})], "<s>");
    refused(base().fuse(stripping), Unsupported, &["lstrip", route]);
    let other = with_tokenizer(&lora(), &[], "<s>");
    other.write("tokenizer.json", json!({"model": {"vocab": {"a": 0, "z": 1}}}).to_string());
    refused(base().fuse(other), Unsupported, &["z at the id 1", route]);
    refused(base().fuse(with_tokenizer(&lora(), &[], "<end>")), Unsupported, &["<end>", route]);
    refused(base().fuse(resizing(12).save()), Unsupported, &["12 rows", "tokenizer"]);
    refused(base().fuse(resizing(8).save()), Unsupported, &["<|free|>", route]);
}
