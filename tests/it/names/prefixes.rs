//! Prefixes that may be added or dropped, and the part of the base that an adapter starts at.

use lorafuse::ErrorKind::*;

use super::*;

#[test]
fn wrappers_may_differ_whatever_the_type() {
    for config in [json!({}), of_type("not_in_transformers"), of_type("llama")] {
        for (module, base) in [
            ("transformer.h.0.q", &["h.0.q"][..]),
            ("layers.0.q", &["model.layers.0.q"]),
            ("base_model.layers.0.q", &["transformer.layers.0.q"]),
            ("model.layers.0.q", &["model.layers.0.q", "mtp.layers.0.q", "visual.layers.0.q"]),
            ("model.layers.0.q", &["model.language_model.layers.0.q", "mtp.layers.0.q"]),
            ("model.language_model.layers.0.q", &["language_model.model.layers.0.q"]),
            ("model.layers.0.q", &["model.layers.0.q", "vision_model.transformer.layers.0.q"]),
            ("model.layers.0.q", &["model.text_model.layers.0.q", "model.visual.layers.0.q"]),
            ("model.visual.blocks.0.q", &["vision_tower.blocks.0.q", "model.blocks.0.q"]),
            ("model.vision_tower.layers.0.q", &["vision_tower.vision_model.layers.0.q"]),
        ] {
            let (model, (draft, products)) = (squares(base, config.clone()), adapting(&[module]));
            assert_lands(draft.fuse(&model), &model, base, &products);
        }
    }
}

#[test]
fn only_the_prefix_of_the_bases_own_type_is_dropped() {
    let bare = ["encoder.layer.0.q", "pooler.dense"];
    let prefixed = ["bert.encoder.layer.0.q", "bert.pooler.dense"];
    for (modules, base) in [(prefixed, bare), (bare, prefixed)] {
        let (model, (draft, products)) = (squares(&base, of_type("bert")), adapting(&modules));
        assert_lands(draft.fuse(&model), &model, &base, &products);
    }
    for config in [json!({}), of_type("roberta")] {
        refused(adapting(&prefixed).0.fuse(&squares(&bare, config)), Mismatch, &["bert.encoder"]);
    }
    for first in ["talker", "nonsense", "encoder", "mtp", "visual"] {
        let (draft, _) = adapting(&[&format!("{first}.model.layers.0.q")]);
        refused(draft.fuse(&squares(&["model.layers.0.q"], of_type("qwen3"))), Mismatch, &[first]);
    }
}

#[test]
fn a_name_is_not_looked_for_in_another_stack_or_under_another_module() {
    for (modules, base) in [
        (&["model.layers.1.q"][..], &["model.layers.0.q", "vision_tower.layers.1.q"][..]),
        (&["model.layers.0.q"], &["vision_tower.layers.0.q"]),
        (&["model.layers.0.q", "v_head.dense"], &["model.layers.0.q", "model.dense"]),
    ] {
        let result = adapting(modules).0.fuse(&squares(base, json!({})));
        refused(result, Mismatch, &["no such tensor"]);
    }
}

#[test]
fn two_names_may_not_mean_one_tensor_nor_two_stacks_one_stack() {
    let model = squares(&["model.layers.0.q", "model.layers.1.q", "model.dense"], json!({}));
    for modules in [["model.layers.0.q", "layers.1.q"], ["model.dense", "transformer.dense"]] {
        refused(adapting(&modules).0.fuse(&model), Mismatch, &["would both be"]);
    }
}

#[test]
fn a_prefix_that_two_spellings_could_mean_is_refused_until_it_is_renamed() {
    let base = ["model.layers.0.q", "transformer.layers.0.q"];
    let (model, (draft, products)) = (squares(&base, json!({})), adapting(&["layers.0.q"]));
    let message = refused(draft.fuse(&model), Mismatch, &["several places"]);
    assert_eq!(offered(&message).len(), 2);
    for (rename, module) in offered(&message).into_iter().zip(base) {
        assert_lands(fuse_renamed(&model, &draft, &[rename]), &model, &[module], &products);
    }
}

#[test]
fn stacks_that_fit_equally_are_listed_with_renames_that_work() {
    for (modules, parts) in [
        (["model.layers.0.q", "lm_head"], ["talker.", "thinker."]),
        (["model.layers.0.q", "model.layers.1.q"], ["", "code_predictor."]),
        (["encoder.layers.0.q", "encoder.layers.1.q"], ["text_model.", "vision_model."]),
    ] {
        let base = parts.map(|part| modules.map(|module| format!("{part}{module}")));
        let base = base.each_ref().map(|part| part.each_ref().map(String::as_str));
        let (model, (draft, products)) = (squares(&base.concat(), json!({})), adapting(&modules));
        let message = refused(draft.fuse(&model), Mismatch, &["fits 2 parts"]);
        let choices: Vec<_> = message.split(", or ").map(offered).collect();
        assert_eq!(choices.len(), 2);
        for (renames, part) in choices.iter().zip(&base) {
            assert_lands(fuse_renamed(&model, &draft, renames), &model, part, &products);
        }
    }
}

#[test]
fn a_missing_module_or_another_shape_rules_a_stack_out() {
    let (draft, products) = adapting(&["model.layers.0.q", "model.layers.1.q"]);
    let inner = ["talker.model.layers.0.q", "talker.model.layers.1.q"];
    let mut model = squares(&[inner[0], inner[1], "model.layers.0.q"], json!({}));
    assert_lands(draft.fuse(&model), &model, &inner, &products);
    model.tensors.insert("model.layers.1.q.weight".into(), Random(3).array(&[5, 4], 1.0).f32());
    assert_lands(draft.fuse(&model), &model, &inner, &products);

    let (draft, products) = adapting(&["layers.0.q"]);
    let model = squares(&["visual.layers.0.q", "model.layers.0.k"], json!({}));
    assert_lands(draft.fuse(&model), &model, &["visual.layers.0.q"], &products);
}

#[test]
fn the_class_that_was_trained_chooses_among_stacks_that_fit() {
    let towers = ["text_model.encoder.layers.0.q", "vision_model.encoder.layers.0.q"];
    let talker = ["talker.model.layers.0.q", "talker.code_predictor.model.layers.0.q"];
    let nested = ["model.layers.0.q", "inner.model.layers.0.q"];
    let own_class = json!({"architectures": ["OuterModel"]});
    for (module, base, config, class, chosen) in [
        ("encoder.layers.0.q", towers, of_type("clip"), "CLIPTextModel", 0),
        ("encoder.layers.0.q", towers, of_type("clip"), "CLIPVisionModel", 1),
        ("encoder.layers.0.q", towers, of_type("clip"), "CLIPTextModelWithProjection", 0),
        ("model.layers.0.q", talker, json!({}), "TTSTalkerForConditionalGeneration", 0),
        ("model.layers.0.q", talker, json!({}), "TTSTalkerCodePredictorModelForCausalLM", 1),
        ("model.layers.0.q", nested, own_class, "OuterModel", 0),
    ] {
        let (model, (mut draft, products)) = (squares(&base, config), adapting(&[module]));
        draft.config["auto_mapping"] = json!({"base_model_class": "Unrelated"});
        refused(draft.fuse(&model), Mismatch, &["fits 2 parts"]);
        draft.config["auto_mapping"] = json!({"base_model_class": class});
        assert_lands(draft.fuse(&model), &model, &[base[chosen]], &products);
    }
}

#[test]
fn a_stack_that_the_class_rules_out_is_not_used_because_it_fits() {
    let base = ["text_model.encoder.layers.0.q", "vision_model.encoder.layers.0.k"];
    let (mut draft, _) = adapting(&["encoder.layers.0.q"]);
    draft.config["auto_mapping"] = json!({"base_model_class": "CLIPVisionModel"});
    refused(draft.fuse(&squares(&base, of_type("clip"))), Mismatch, &["no such tensor"]);

    let base = ["talker.model.layers.0.q", "talker.code_predictor.model.layers.0.k"];
    let (mut draft, _) = adapting(&["model.layers.0.q"]);
    draft.config["auto_mapping"] = json!({"base_model_class": "TTSCodePredictorForCausalLM"});
    refused(draft.fuse(&squares(&base, json!({}))), Mismatch, &["no such tensor"]);
}

#[test]
fn a_text_model_inside_another_has_the_whole_models_head() {
    let base = ["model.text_model.layers.0.q", "lm_head"];
    let (draft, products) = adapting(&["model.layers.0.q", "lm_head"]);
    let model = squares(&base, json!({}));
    assert_lands(draft.fuse(&model), &model, &base, &products);
}
