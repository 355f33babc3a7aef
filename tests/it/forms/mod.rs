//! Models before and after conversion to MLX. A map that the caller built has no header to say which
//! it is.

mod crossing;
mod verifying;

use lorafuse::{Adapter, Conv1dPolicy, ErrorKind, Form, Fusion, Layout, Result, WeightMap};
use serde_json::{Value, json};

use crate::support::*;

const SQUARE: &str = "h.1.attn.c_proj";
const WEIGHT: &str = "h.1.attn.c_proj.weight";

/// A model of the square projection and perhaps one more weight.
fn partial(other: Option<(&str, &[usize])>, config: Value) -> Model {
    Model::with(&Vec::from_iter(other.into_iter().chain([(WEIGHT, &[4, 4][..])])), config)
}

fn gpt2() -> Value {
    json!({"model_type": "gpt2"})
}

fn fuse(model: &Model, form: Option<Form>, draft: &Draft, fusion: Fusion) -> Result<WeightMap> {
    let mut map = model.map();
    form.into_iter().for_each(|form| map.set_form(form));
    let fusion = fusion.adapter(&Adapter::open(draft.save())?, 1.0);
    fusion.plan(&map.catalog())?.fuse_into(&mut map)?;
    Ok(map)
}

#[track_caller]
fn assert_gives(model: &Model, form: Option<Form>, draft: &Draft, expected: (String, Nd)) {
    model.assert_fused(&fuse(model, form, draft, Fusion::new()).unwrap(), &[expected].into());
}

fn shifted(array: &Nd, by: f64) -> Nd {
    Nd { shape: array.shape.clone(), values: array.values.iter().map(|it| it + by).collect() }
}

/// The model's files, with the header that mlx-lm writes.
fn save_as_mlx(model: &Model) -> Folder {
    let folder = model.save();
    folder.write("model.safetensors", safetensors(&model.tensors, json!({"format": "mlx"})));
    folder
}

fn whole(module: &str, shape: &[usize]) -> (Draft, (String, Nd)) {
    let mut draft = Draft::peft(json!({"modules_to_save": [module]}));
    let key = format!("{module}.weight");
    let values = draft.add(&key, shape);
    (draft, (key, values))
}

#[test]
fn a_lone_square_projection_is_refused_until_the_form_is_stated() {
    let mut draft = Draft::peft(json!({}));
    let product = draft.linear(SQUARE, [4, 4]);
    for config in [gpt2(), json!({}), json!({"model_type": "never_heard_of"})] {
        let model = partial(None, config);
        assert_eq!(model.map().catalog().layout(), Layout::Unknown);
        for policy in [Conv1dPolicy::Auto, Conv1dPolicy::Refuse, Conv1dPolicy::Transpose] {
            let outcome = fuse(&model, None, &draft, Fusion::new().conv1d(policy));
            refused(outcome, ErrorKind::Layout, &[SQUARE, "WeightMap::set_form"]);
        }
        assert_gives(&model, Some(Form::Mlx), &draft, model.updated(WEIGHT, &product));
    }
    let model = partial(None, gpt2());
    assert_gives(&model, Some(Form::Original), &draft, model.updated(WEIGHT, &product.t()));
    let refusing = Fusion::new().conv1d(Conv1dPolicy::Refuse);
    refused(fuse(&model, Some(Form::Original), &draft, refusing), ErrorKind::Layout, &["Conv1D"]);
}

#[test]
fn another_projection_or_the_models_type_settles_the_layout() {
    let mut draft = Draft::peft(json!({}));
    let product = draft.linear(SQUARE, [4, 4]);
    for (key, conv1d_shape) in [("h.0.mlp.c_fc.weight", [4, 9]), ("h.0.mlp.c_proj.weight", [9, 4])]
    {
        let model = partial(Some((key, &conv1d_shape)), gpt2());
        assert_gives(&model, None, &draft, model.updated(WEIGHT, &product.t()));
        let model = partial(Some((key, &[conv1d_shape[1], conv1d_shape[0]])), gpt2());
        assert_gives(&model, None, &draft, model.updated(WEIGHT, &product));
    }
    for name in ["gpt_bigcode", "qwen"] {
        let model = partial(None, json!({"model_type": name}));
        assert_gives(&model, None, &draft, model.updated(WEIGHT, &product));
    }
}

#[test]
fn a_whole_square_projection_is_turned_to_the_form_of_the_base() {
    let (draft, saved) = whole(SQUARE, &[4, 4]);
    let qkv = "h.1.attn.c_attn.weight";
    assert_gives(&partial(Some((qkv, &[4, 12])), gpt2()), None, &draft, saved.clone());
    assert_gives(&partial(None, gpt2()), Some(Form::Original), &draft, saved.clone());

    let converted = partial(Some((qkv, &[12, 4])), gpt2());
    assert_gives(&converted, None, &draft, (saved.0, saved.1.t()));
    // Without a config, nothing shows that the layer was a Conv1D.
    let mut map: WeightMap = partial(None, gpt2()).tensors.into_iter().collect();
    map.set_form(Form::Mlx);
    let fusion = Fusion::new().adapter(&Adapter::open(draft.save()).unwrap(), 1.0);
    refused(fusion.plan(&map.catalog()), ErrorKind::Mismatch, &["transposes"]);
    refused(
        fuse(&partial(None, gpt2()), None, &draft, Fusion::new()),
        ErrorKind::Layout,
        &["set_form"],
    );
}

#[test]
fn a_shifted_norm_needs_the_form_and_other_changes_do_not() {
    let (norm, conv) =
        ("model.layers.0.input_layernorm", "model.layers.0.linear_attn.conv1d.weight");
    let (draft, saved) = whole(norm, &[4]);
    let model = |other: (&str, &[usize])| {
        Model::with(&[(&saved.0, &[4]), other], json!({"model_type": "qwen3_5_text"}))
    };
    let plain = model(("model.layers.0.mlp.up_proj.weight", &[6, 4]));
    refused(fuse(&plain, None, &draft, Fusion::new()), ErrorKind::Layout, &["adds 1", "set_form"]);
    let shifted = (saved.0.clone(), shifted(&saved.1, 1.0));
    assert_gives(&plain, Some(Form::Mlx), &draft, shifted.clone());
    assert_gives(&plain, Some(Form::Original), &draft, saved.clone());
    assert_gives(&model((conv, &[4, 1, 3])), None, &draft, saved.clone());
    assert_gives(&model((conv, &[4, 3, 1])), None, &draft, shifted);

    let mut lora = Draft::peft(json!({}));
    let product = lora.linear("model.layers.0.mlp.up_proj", [6, 4]);
    assert_gives(&plain, None, &lora, plain.updated("model.layers.0.mlp.up_proj.weight", &product));
}

#[test]
fn a_convolution_needs_the_form_only_if_its_shape_fits_both() {
    for (shape, fits_both) in [([5, 2, 3, 3], false), ([5, 3, 3, 3], true)] {
        let (draft, saved) = whole("stem", &shape);
        let model = Model::with(&[("stem.weight", &shape)], json!({}));
        if fits_both {
            refused(fuse(&model, None, &draft, Fusion::new()), ErrorKind::Layout, &["reorders"]);
        }
        assert_gives(&model, fits_both.then_some(Form::Original), &draft, saved);
    }
}

#[test]
fn a_plan_holds_only_for_the_form_that_it_was_made_for() {
    let (mut map, mut draft) = (partial(None, gpt2()).map(), Draft::peft(json!({})));
    draft.linear(SQUARE, [4, 4]);
    map.set_form(Form::Original);
    let fusion = Fusion::new().adapter(&Adapter::open(draft.save()).unwrap(), 1.0);
    let plan = fusion.plan(&map.catalog()).unwrap();
    map.set_form(Form::Mlx);
    refused(plan.fuse_into(&mut map), ErrorKind::Mismatch, &["another form"]);
}
