//! The two orders in which Unsloth has packed the factors of fused experts.

use lorafuse::Adapter;
use lorafuse::ErrorKind::*;
use serde_json::{Value, json};

use super::{FORMS, assert_adds};
use crate::experts::{BLOCK, EXPERTS, Form, Mixture, base, peft_fused};
use crate::support::*;

const GROUPED: &str = "grouped_by_expert";
const RANK_MAJOR: &str = "rank_major";

/// PEFT's factors for the fused and the down projection, each packed again if its layout says so.
fn trained(
    form: Form,
    inner: usize,
    is_flipped: bool,
    layouts: [&str; 2],
    marks: Value,
) -> (Draft, Mixture) {
    let (mut draft, products) = peft_fused(form, inner, is_flipped);
    for (nesting, layout) in [".base_layer", ""].into_iter().zip(layouts) {
        let b = draft.tensors.get_mut(&format!("{BLOCK}.experts{nesting}.lora_B.weight")).unwrap();
        let old = Nd::of(b);
        if layout == GROUPED {
            *b = Nd::from_fn(old.rows(), old.cols(), |row, col| {
                old.at(row, col % 2 * EXPERTS + col / 2)
            })
            .f32();
        }
    }
    draft.config["auto_mapping"] = json!({"unsloth_fixed": true});
    draft.config = merged(draft.config, marks);
    (draft, products)
}

fn detail([fused, down]: [&str; 2]) -> Value {
    json!({"unsloth_fused_expert_lora": {"lora_A_layout": GROUPED, "parameters": {
        "gate_up_proj": {"lora_B_layout": fused, "num_experts": EXPERTS},
        "down_proj": {"lora_B_layout": down, "num_experts": EXPERTS},
    }}})
}

#[test]
fn each_marker_is_followed_on_every_form_of_base() {
    let flat = |layout| json!({"lora_B_layout": layout});
    let cases = [
        ([GROUPED; 2], flat(GROUPED)),
        ([RANK_MAJOR; 2], merged(flat(RANK_MAJOR), detail([RANK_MAJOR; 2]))),
        ([GROUPED, RANK_MAJOR], detail([GROUPED, RANK_MAJOR])),
        ([RANK_MAJOR, GROUPED], json!({"auto_mapping": detail([RANK_MAJOR, GROUPED])})),
    ];
    for form in FORMS {
        for (layouts, marks) in &cases {
            for is_flipped in [false, true] {
                let (draft, products) = trained(form, 5, is_flipped, *layouts, marks.clone());
                assert_adds(&draft, &products, &base(EXPERTS, 5, form), form);
            }
        }
    }
}

#[test]
fn with_no_marker_the_error_gives_the_field_to_add() {
    for layout in [GROUPED, RANK_MAJOR] {
        let (mut draft, products) = trained(Form::Fused, 5, false, [layout; 2], json!({}));
        let field = format!(r#""lora_B_layout": "{layout}""#);
        refused(Adapter::open(draft.save()), InvalidAdapter, &["Unsloth", &field]);
        draft.config = merged(draft.config, serde_json::from_str(&format!("{{{field}}}")).unwrap());
        assert_adds(&draft, &products, &base(EXPERTS, 5, Form::Fused), Form::Fused);
    }
}

#[test]
fn no_marker_is_needed_without_experts_or_at_rank_one() {
    let (_, lora) = super::pair();
    let config = merged(lora.peft_config(), json!({"auto_mapping": {"unsloth_fixed": true}}));
    super::assert_scale(Adapter::open(Folder::peft(&lora.peft_tensors(), &config)), lora.scale);
    let (draft, _) = trained(Form::Fused, 5, false, [RANK_MAJOR; 2], json!({"r": 1}));
    assert_eq!(Adapter::open(draft.save()).unwrap().info().ranks(), [1]);
}

#[test]
fn markers_that_are_unknown_or_disagree_are_refused() {
    let open = |marks| Adapter::open(trained(Form::Fused, 5, false, [GROUPED; 2], marks).0.save());
    refused(open(detail(["mixed", GROUPED])), Unsupported, &["gate_up_proj", "mixed"]);
    refused(open(json!({"lora_B_layout": 3})), Unsupported, &["lora_B_layout"]);
    let both = merged(detail([GROUPED; 2]), json!({"lora_B_layout": RANK_MAJOR}));
    refused(open(both), InvalidAdapter, &[GROUPED, RANK_MAJOR]);
    let mut marks = detail([GROUPED; 2]);
    marks["unsloth_fused_expert_lora"]["lora_A_layout"] = RANK_MAJOR.into();
    refused(open(marks), Unsupported, &["lora_A_layout"]);
    let other_rank = merged(detail([GROUPED; 2]), json!({"r": 3}));
    refused(open(other_rank), InvalidAdapter, &["for 2 experts", "gives 3"]);
}

#[test]
fn the_config_may_name_the_wrapper_of_a_clipped_layer() {
    let layer = "model.vision_tower.layers.0.self_attn.q_proj.linear";
    let key = format!("{layer}.weight");
    let model = Model::with(&[(&key, &[5, 4])], json!({}));
    let patterns =
        json!({"lora_alpha": 7, "alpha_pattern": {"q_proj": 3}, "target_modules": ["q_proj"]});
    let mut draft = Draft::peft(patterns);
    let product = draft.linear(layer, [5, 4]);
    draft.assert_gives(&model, [model.updated(&key, &product)]);
    draft.config["target_modules"] = json!(["v_proj"]);
    refused(draft.fuse(&model), InvalidAdapter, &[layer, "target_modules"]);
}
