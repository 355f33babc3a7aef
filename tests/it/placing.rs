//! Layouts and forms: which way round an update goes in, and which tensors cannot take one.

use lorafuse::ErrorKind::*;
use lorafuse::{Adapter, Conv1dPolicy, DType, Fusion, Layout, Result, Stage, Tensor, WeightMap};
use serde_json::json;

use crate::support::*;

const PROJECTION: &str = "h.0.attn.c_proj.weight";

fn with_policy(model: &Model, draft: &Draft, policy: Conv1dPolicy) -> Result<WeightMap> {
    fuse_with(
        &model.save(),
        Fusion::new().adapter(&Adapter::open(draft.save())?, 1.0).conv1d(policy),
    )
}

#[test]
fn the_policy_and_the_dialect_decide_about_conv1d() {
    let model = Model::gpt2(2);
    assert_eq!(model.map().catalog().layout(), Layout::Conv1d);
    for policy in [Conv1dPolicy::Auto, Conv1dPolicy::Refuse, Conv1dPolicy::Transpose] {
        for (mut draft, is_peft) in [(Draft::peft(json!({})), true), (Draft::mlx("lora"), false)] {
            let table = model.updated("wpe.weight", &draft.embedding("wpe", [9, 12]));
            model.assert_fused(
                &with_policy(&model, &draft, policy).unwrap(),
                &[table.clone()].into(),
            );

            let square = model.updated(PROJECTION, &draft.linear("h.0.attn.c_proj", [12, 12]).t());
            let oblong =
                model.updated("h.1.mlp.c_fc.weight", &draft.linear("h.1.mlp.c_fc", [48, 12]).t());
            let result = with_policy(&model, &draft, policy);
            if policy == Conv1dPolicy::Transpose || (policy == Conv1dPolicy::Auto && is_peft) {
                model.assert_fused(&result.unwrap(), &[table, square, oblong].into());
            } else {
                let mentions = [
                    "h.0.attn.c_attn.weight is [12, 36]",
                    "h.0.attn.c_proj, h.1.mlp.c_fc",
                    "converted",
                    "Conv1dPolicy::Transpose",
                ];
                refused(result, Layout, &mentions);
            }
        }
    }
}

#[test]
fn a_square_conv1d_projection_passes_the_shape_check_and_is_still_refused() {
    let (mut model, mut draft) = (Model::gpt2(1), Draft::mlx("lora"));
    let product = draft.linear("model.h.0.attn.c_proj", [12, 12]);
    refused(draft.fuse(&model), Layout, &["h.0.attn.c_proj"]);
    // Only the sibling changes, so the projection's shape was never the reason.
    model.tensors.insert("h.0.attn.c_attn.weight".into(), Random(1).array(&[36, 12], 1.0).f32());
    draft.assert_gives(&model, [model.updated(PROJECTION, &product)]);
}

#[test]
fn a_layout_without_clear_evidence_is_refused() {
    let (mut model, mut draft) = (Model::gpt2(2), Draft::peft(json!({})));
    let product = draft.linear("h.0.attn.c_proj", [12, 12]);
    let base =
        Folder::sharded(&model.tensors, &model.config, |key| usize::from(key.contains("c_attn")));
    std::fs::remove_file(base.join("model-1.safetensors")).unwrap();
    let fusion = Fusion::new().adapter(&Adapter::open(draft.save()).unwrap(), 1.0);
    refused(
        fuse_with(&base, fusion.stage(Stage::matching(|key| key == PROJECTION))),
        NotFound,
        &["model-1"],
    );

    model.tensors.insert("h.1.attn.c_attn.weight".into(), Random(1).array(&[36, 12], 1.0).f32());
    refused(
        with_policy(&model, &draft, Conv1dPolicy::Transpose),
        Layout,
        &["ambiguous", "[12, 36]", "[36, 12]"],
    );
    model.tensors.retain(|key, _| !key.contains("c_attn"));
    draft.assert_gives(&model, [model.updated(PROJECTION, &product.t())]);
    model.tensors.retain(|key, _| !key.contains("c_fc"));
    model.config = json!({});
    draft.assert_gives(&model, [model.updated(PROJECTION, &product)]);
    draft.config["fan_in_fan_out"] = true.into();
    refused(
        draft.fuse(&model),
        Layout,
        &["ambiguous", "fan_in_fan_out to false", "h.0.attn.c_proj"],
    );
    draft.config["fan_in_fan_out"] = false.into();
    draft.assert_gives(&model, [model.updated(PROJECTION, &product)]);
}

#[test]
fn the_transpose_hint_is_given_for_exact_transposes_only() {
    let mut draft = Draft::peft(json!({}));
    draft.linear("model.w", [3, 5]);
    for shape in [&[5, 3][..], &[5, 4], &[3, 6], &[15], &[3, 5, 1], &[0, 5], &[]] {
        let result = draft.fuse(&Model::with(&[("w.weight", shape)], json!({})));
        let message = refused(
            result,
            Mismatch,
            &["model.w.weight is [3, 5]", &format!("base's w.weight is {shape:?}")],
        );
        assert_eq!(message.contains("transposes"), shape == [5, 3], "{message}");
    }
}

fn squares(modules: &[&str]) -> Model {
    Model::of(
        modules.iter().map(|module| (format!("{module}.weight"), vec![4, 4])),
        DType::F32,
        json!({}),
    )
}

#[test]
fn only_a_head_may_be_new() {
    let model = squares(&["model.layers.0.q", "lm_head", "mm_projector.first"]);
    for (key, is_new) in [
        ("v_head.summary.weight", true),
        ("model.mm_projector.in_proj.weight", false),
        ("lm_head.bias", false),
        ("lm_head.other.weight", false),
        ("model.layers.0.k.weight", false),
        ("final_norm.weight", false),
    ] {
        let mut draft = Draft::peft(json!({"modules_to_save": [key.rsplit_once('.').unwrap().0]}));
        let values = draft.add(key, &[4, 4]);
        if is_new {
            draft.assert_gives(&model, [(key, values)]);
        } else {
            refused(draft.fuse(&model), Mismatch, &[key, "no such tensor"]);
        }
    }
}

#[test]
fn what_cannot_follow_conversion_to_mlx_does_not_cross_between_the_tools() {
    for (model_type, key, shape, mention) in [
        ("llama", "model.norm.weight", &[4][..], None),
        ("qwen3_5", "model.visual.blocks.0.norm1.weight", &[4], None),
        ("muse_spark", "model.layers.0.post_attention_layernorm.weight", &[4], None),
        ("qwen3_5", "model.layers.0.linear_attn.norm.weight", &[4], None),
        ("mamba", "layers.0.conv.weight", &[4, 3, 3], Some("axes")),
        ("falcon_h1", "layers.0.q.weight", &[4, 4], Some("constants")),
    ] {
        let model = Model::with(&[(key, shape)], json!({"model_type": model_type}));
        let peft = Draft::peft(json!({"modules_to_save": [key.strip_suffix(".weight")]}));
        for (mut draft, own_format) in [(peft, "pt"), (Draft::mlx("full"), "mlx")] {
            let expected = [(key.into(), draft.add(key, shape))].into();
            for format in ["pt", "mlx"] {
                let base = model.save();
                base.write(
                    "model.safetensors",
                    safetensors(&model.tensors, json!({"format": format})),
                );
                let result = fuse(&base, &draft.save());
                match mention.filter(|_| format != own_format) {
                    Some(mention) => drop(refused(result, Mismatch, &[key, mention])),
                    None => model.assert_fused(&result.unwrap(), &expected),
                }
                base.write("config.json", "{");
                assert_eq!(fuse(&base, &draft.save()).is_ok(), format == own_format);
            }
        }
    }
}

#[test]
fn tensors_that_cannot_be_used_or_computed_on_are_refused() {
    let mut draft = Draft::peft(json!({"peft_type": "IA3"}));
    draft.add("w.ia3_l", &[1, 4]);
    let of_shape = |shape: &[usize]| Model::with(&[("w.weight", shape)], json!({}));
    assert!(draft.fuse(&of_shape(&[2, 4])).is_ok());
    refused(draft.fuse(&of_shape(&[0, 4])), Mismatch, &["w.weight is empty"]);
    let wide = Tensor::from_bytes(DType::F16, &[1, 4, (1 << 20) + 1], &vec![0; (8 << 20) + 8]);
    let wide = Model { tensors: [("w.weight".into(), wide.unwrap())].into(), config: json!({}) };
    refused(draft.fuse(&wide), Limit, &["4194304"]);
    draft.add("w.lora_A.weight", &[2, 4]);
    refused(draft.fuse(&of_shape(&[2, 4])), InvalidAdapter, &["lora_A", "cannot be part of"]);

    let (mut model, mut draft) = (squares(&["w"]), Draft::mlx("full"));
    draft
        .tensors
        .insert("w.weight".into(), Tensor::from_bytes(DType::U8, &[4, 4], &[1; 16]).unwrap());
    refused(draft.fuse(&model), Mismatch, &["U8", "F32"]);
    model.tensors.insert("w.scales".into(), draft.add("w.scales", &[4, 1]).f32());
    draft.tensors.retain(|key, _| key == "w.scales");
    refused(draft.fuse(&model), Unsupported, &["w.scales", "quantized"]);
}

#[test]
fn a_missing_target_is_named_as_the_base_would_name_it() {
    let mut draft = Draft::peft(json!({"bias": "all"}));
    draft.linear("transformer.h.0.attn.c_proj", [12, 12]);
    draft.add("transformer.h.0.ln_1.bias", &[12]);
    let mentions = ["it would be h.0.ln_1.bias", "use the base"];
    refused(draft.fuse(&Model::gpt2(1)), Mismatch, &mentions);
}
