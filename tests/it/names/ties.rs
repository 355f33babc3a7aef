//! Ties that transformers' classes declare, under names that no list of heads has.

use lorafuse::ErrorKind::*;

use super::*;

const FLAG: &str = "tie_word_embeddings";

fn with_table(key: &str, model_type: &str) -> Model {
    Model::with(&[(key, &[9, 4])], json!({"model_type": model_type, FLAG: true}))
}

#[test]
fn an_untied_head_is_written_under_the_name_that_its_class_has() {
    let (table, head) = ("model.decoder.embed_tokens.weight", "lm_head.out_proj.weight");
    let (model, mut draft) = (with_table(table, "t5gemma"), Draft::peft(json!({})));
    let embedding = model.updated(table, &draft.embedding("model.decoder.embed_tokens", [9, 4]));
    let config = draft.assert_gives(&model, [embedding, (head.into(), model.get(table))]);
    assert_eq!(config[FLAG], false);
}

#[test]
fn untying_writes_every_name_of_the_tensor() {
    let table = "prophetnet.word_embeddings.weight";
    let (model, mut draft) = (with_table(table, "prophetnet"), Draft::peft(json!({})));
    let shared = model.get(table);
    let head = shared.plus(1.5, &draft.linear("lm_head", [9, 4]));
    let encoder = shared.plus(1.5, &draft.embedding("prophetnet.encoder.word_embeddings", [9, 4]));
    let expected = [
        ("lm_head.weight", head),
        ("prophetnet.encoder.word_embeddings.weight", encoder),
        ("prophetnet.decoder.word_embeddings.weight", shared),
    ];
    assert_eq!(draft.assert_gives(&model, expected)[FLAG], false);
}

#[test]
fn a_tied_tensor_may_be_stored_under_the_heads_name() {
    let (model, mut draft) = (with_table("lm_head.weight", "llama"), Draft::peft(json!({})));
    let (_, embedding) =
        model.updated("lm_head.weight", &draft.embedding("model.embed_tokens", [9, 4]));
    assert_eq!(draft.assert_gives(&model, [("model.embed_tokens.weight", embedding)])[FLAG], false);
}

#[test]
fn a_class_that_ties_nothing_gains_no_head() {
    let table = "text_model.embeddings.token_embedding.weight";
    let (mut model, mut draft) = (with_table(table, "clip"), Draft::peft(json!({})));
    model.config = json!({"model_type": "clip", "architectures": ["CLIPModel"]});
    let product = draft.embedding("text_model.embeddings.token_embedding", [9, 4]);
    assert_eq!(draft.assert_gives(&model, [model.updated(table, &product)]), model.config);
}

#[test]
fn a_tie_that_the_flag_cannot_simply_undo_is_refused() {
    let mut draft = Draft::peft(json!({}));
    draft.linear("lm_head", [9, 4]);
    refused(draft.fuse(&with_table("shared.weight", "t5")), Unsupported, &["cannot be untied"]);

    let base = ["model.decoder.layers.0.mlp.up_proj", "model.decoder.self_conditioning.up_proj"];
    let model = squares(&base, of_type("diffusion_gemma"));
    refused(adapting(&base[..1]).0.fuse(&model), Unsupported, &["uses that tensor in several"]);
    let (draft, products) = adapting(&base[1..]);
    assert_lands(draft.fuse(&model), &model, &base[1..], &products);
}

#[test]
fn layers_that_share_a_block_get_a_copy_each_once_they_differ() {
    let block = |layer: usize| format!("model.layers.{layer}.shared_transformer.q_proj");
    let hybrids = [2, 5, 10, 11].map(|layer| format!("model.layers.{layer}.linear"));
    let stored = [&hybrids[..], &[block(2), block(5)]].concat();
    let config = json!({"model_type": "zamba2", "num_mem_blocks": 2, FLAG: true});
    let model = squares(&Vec::from_iter(stored.iter().map(String::as_str)), config);
    let (draft, products) = adapting(&[&hybrids[0]]);
    assert_lands(draft.fuse(&model), &model, &[&hybrids[0]], &products);

    let key = |layer| format!("{}.weight", block(layer));
    let (draft, products) = adapting(&[&block(2), &block(11)]);
    let expected = [
        model.updated(&key(2), &products[0]),
        (key(10), model.get(&key(2))),
        (key(11), model.updated(&key(5), &products[1]).1),
    ];
    assert_eq!(draft.assert_gives(&model, expected)[FLAG], false);
    let warnings = draft.fuse(&model).unwrap().report().unwrap().warnings().concat();
    assert_eq!(warnings.matches("now have a tensor each").count(), 1, "{warnings}");
}

#[test]
fn the_flag_means_nothing_for_a_class_that_ties_nothing() {
    let config = json!({"model_type": "cpmant", "vocab_size": 4, FLAG: true});
    let mut model = squares(&["cpmant.input_embedding", "lm_head"], config);
    let (draft, products) = adapting(&["lm_head"]);
    refused(draft.fuse(&model), Unsupported, &["seems to tie"]);
    model.config["architectures"] = json!(["CpmAntForCausalLM"]);
    assert_lands(draft.fuse(&model), &model, &["lm_head"], &products);
}
