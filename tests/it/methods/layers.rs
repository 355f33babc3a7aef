//! These methods on embeddings, heads, convolutions, and layers of unusual sizes.

use lorafuse::ErrorKind::{InvalidAdapter, InvalidArgument, Mismatch};

use super::*;

const TABLE: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";

#[test]
fn ln_tuning_of_a_tied_head_or_embedding_unties_them() {
    let model = Model::llama(1, DType::F32).tied();
    for (module, own, other) in [("lm_head", HEAD, TABLE), ("model.embed_tokens", TABLE, HEAD)] {
        let mut draft = draft("LN_TUNING", json!({}));
        let copy = draft.add(&format!("{module}.ln_tuning_layers.weight"), &[VOCABULARY, HIDDEN]);
        draft.tensors.insert(format!("{module}.base_layer.weight"), model.get(TABLE).f32());
        let got = draft.fuse(&model).unwrap();
        assert_rounded(got.get(own).unwrap(), &copy);
        assert_rounded(got.get(other).unwrap(), &model.get(TABLE));
    }
}

#[test]
fn ln_tuning_replaces_parameters_of_any_name_and_depth() {
    let keys = [
        ("n.gamma", "n.ln_tuning_layers.gamma"),
        ("n.beta", "n.ln_tuning_layers.beta"),
        ("block.a.weight", "block.ln_tuning_layers.default.a.weight"),
        ("block.b.c.bias", "block.ln_tuning_layers.default.b.c.bias"),
    ];
    let mut model = Model::with(&keys.map(|(key, _)| (key, &[5][..])), json!({}));
    let mut draft = draft("LN_TUNING", json!({"target_modules": ["n", "block"]}));
    let saved = keys.map(|(key, own)| (key, draft.add(own, &[5])));
    draft.assert_gives(&model, saved);

    let count = |it: i64| lorafuse::Tensor::from_bytes(DType::I64, &[], &it.to_le_bytes()).unwrap();
    model.tensors.insert("n.batches".into(), count(3));
    draft.tensors.insert("n.ln_tuning_layers.batches".into(), count(7));
    assert_eq!(draft.fuse(&model).unwrap().get("n.batches").unwrap().bytes(), count(7).bytes());

    draft.add("n.ln_tuning_layers.default.beta", &[5]);
    refused(open(&draft), InvalidAdapter, &["duplicates", "n.beta"]);
    draft.add("n.ln_tuning_layers.second.beta", &[5]);
    refused(open(&draft), InvalidAdapter, &["several adapters"]);
}

#[test]
fn ln_tuning_in_a_blend_is_saved_as_trained_modules() {
    let model = Model::llama(1, DType::F32).tied();
    let mut copies = draft("LN_TUNING", json!({}));
    let head = copies.add("lm_head.ln_tuning_layers.weight", &[VOCABULARY, HIDDEN]);
    let factors = adalora("model.layers.0.self_attn.v_proj", [7, HIDDEN]).draft;
    let [copies, factors] = [copies, factors].map(|it| open(&it).unwrap());
    let (base, output) = (model.save(), Folder::new());
    let blend = Adapter::blend(&[(&copies, 1.0), (&factors, 1.0)]).unwrap();
    blend.save(&output, Dialect::Peft, &saving_for(&base)).unwrap();
    let got = fuse(&base, &output).unwrap();
    assert_rounded(got.get(HEAD).unwrap(), &head);
    assert_rounded(got.get(TABLE).unwrap(), &model.get(TABLE));
}

#[test]
fn pissa_and_olora_cut_nothing_out_of_an_embedding() {
    let model = Model::with(&[("w.weight", &SMALL), ("wpe.weight", &[6, 4])], json!({}));
    for Case { mut draft, adapt, .. } in [pissa("w", SMALL), olora("w", SMALL)] {
        let table = model.get("wpe.weight").plus(1.5, &draft.embedding("wpe", [6, 4]));
        let weight = adapt(&model.get("w.weight"));
        draft.assert_gives(&model, [("w.weight", weight), ("wpe.weight", table)]);
    }
}

#[test]
fn a_residual_that_was_saved_is_not_cut_again() {
    let model = Model::with(&[("w.weight", &SMALL)], json!({}));
    let tied = Model::llama(1, DType::F32).tied();
    for start in ["pissa", "olora"] {
        let config = json!({"r": 2, "lora_alpha": 3, "init_lora_weights": start});
        let saved = |module: &str, shape: [usize; 2]| {
            let mut draft = draft("LORA", config.clone());
            let residual = draft.add(&format!("{module}.base_layer.weight"), &shape);
            let adapted = residual.plus(1.5, &draft.linear(module, shape));
            (draft, residual, adapted)
        };
        let (draft, residual, adapted) = saved("lm_head", [VOCABULARY, HIDDEN]);
        let got = draft.fuse(&tied).unwrap();
        assert_rounded(got.get(HEAD).unwrap(), &adapted);
        assert_rounded(got.get(TABLE).unwrap(), &residual);

        let (draft, _, adapted) = saved("w", SMALL);
        draft.assert_gives(&model, [("w.weight", adapted.clone())]);
        let (adapter, other) = (open(&draft).unwrap(), hira("w", SMALL));
        let one = Fusion::new().adapter(&adapter, 1.0);
        let blend = one.clone().adapter(&open(&other.draft).unwrap(), 1.0);
        let base = model.get("w.weight");
        let want = adapted.plus(1.0, &(other.adapt)(&base)).plus(-1.0, &base);
        assert_rounded(fuse_with(&model.save(), blend).unwrap().get("w.weight").unwrap(), &want);
        let twice = one.adapter(&open(&draft).unwrap(), 1.0);
        refused(fuse_with(&model.save(), twice), Mismatch, &["two replacements"]);
    }
}

#[test]
fn a_layer_that_is_narrower_than_r_is_cut_whole_at_the_scale_of_r() {
    let model = Model::with(&[("w.weight", &[2, 48])], json!({}));
    for (start, cut) in [("pissa", 1.0), ("olora", 0.6)] {
        let config = json!({"r": 5, "lora_alpha": 3, "init_lora_weights": start});
        let mut draft = draft("LORA", config);
        let [b, a] = [("B", [2, 2]), ("A", [2, 48])]
            .map(|(role, shape)| draft.add(&format!("w.lora_{role}.weight"), &shape));
        let want = times(1.0 - cut, &model.get("w.weight")).plus(0.6, &b.dot(&a));
        draft.assert_gives(&model, [("w.weight", want)]);
        draft.add("w.lora_B.weight", &[3, 2]);
        refused(open(&draft), InvalidAdapter, &["rank 2", "is 5"]);
    }
}

#[test]
fn oft_leaves_a_layer_alone_if_its_blocks_have_one_input() {
    let model = Model::with(&[("w.weight", &SMALL), ("v.weight", &[4, 6])], json!({}));
    let Case { mut draft, adapt, .. } = oft("w", 48, 8, json!({}), NEUMANN);
    draft.add("v.oft_R.weight", &[6, 0]);
    draft.assert_gives(&model, [("w.weight", adapt(&model.get("w.weight")))]);
    draft.add("v.oft_R.weight", &[0]);
    refused(open(&draft), InvalidAdapter, &["ZeRO-3"]);
}

#[test]
fn adalora_on_a_convolution_is_saved_with_the_bases_kernel() {
    let (model, case) =
        (Model::with(&[("w.weight", &[6, 4, 2, 3])], json!({})), adalora("w", [6, 24]));
    let (adapter, base, output) = (open(&case.draft).unwrap(), model.save(), Folder::new());
    let alone = adapter.save(&output, Dialect::Peft, &SaveOptions::new().overwrite(true));
    refused(alone, InvalidArgument, &["convolution", "give the base"]);
    adapter.save(&output, Dialect::Peft, &saving_for(&base)).unwrap();
    let want = (case.adapt)(&model.get("w.weight").reshaped(&[6, 24])).reshaped(&[6, 4, 2, 3]);
    assert_rounded(fuse(&base, &output).unwrap().get("w.weight").unwrap(), &want);
}
