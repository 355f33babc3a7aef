//! Blends that cannot be saved as one adapter without changing what they do.

use lorafuse::Dialect::{MlxLm, Peft};
use lorafuse::ErrorKind::{InvalidArgument, Limit, Mismatch, NotFinite, Unsupported};
use lorafuse::{
    Adapter, BlendOptions, Checkpoint, DType, Dialect, Result, SaveOptions, SaveReport,
};
use serde_json::json;

use crate::support::*;

const Q: &str = "model.layers.0.self_attn.q_proj";
const SQUARE: [usize; 2] = [HIDDEN, HIDDEN];
const TABLE: [usize; 2] = [VOCABULARY, HIDDEN];

fn open(draft: &Draft) -> Adapter {
    Adapter::open(draft.save()).unwrap()
}

/// A PEFT adapter with factors for one linear layer.
fn on(module: &str, shape: [usize; 2]) -> Draft {
    let mut draft = Draft::peft(json!({}));
    draft.linear(module, shape);
    draft
}

fn save(parts: &[&Draft], dialect: Dialect, base: Option<&Model>) -> Result<SaveReport> {
    let (adapters, place) = (Vec::from_iter(parts.iter().copied().map(open)), Folder::new());
    let (base, mut options) = (base.map(Model::save), SaveOptions::new());
    if let Some(base) = &base {
        options = options.base(&Checkpoint::open(base)?);
    }
    let parts: Vec<_> = adapters.iter().map(|adapter| (adapter, 1.0)).collect();
    Adapter::blend(&parts)?.save(place.join("out"), dialect, &options)
}

#[test]
fn names_that_only_a_base_could_settle() {
    let (with_head, headless) = (on(Q, SQUARE), on("layers.0.self_attn.q_proj", SQUARE));
    refused(
        save(&[&with_head, &headless], Peft, None),
        Mismatch,
        &["different classes", "SaveOptions::base"],
    );

    let mut both = on(Q, SQUARE);
    both.linear("transformer.layers.0.self_attn.q_proj", SQUARE);
    let norm = open(&both).update_norm("layers.0.self_attn.q_proj");
    refused(norm, InvalidArgument, &["could be any of"]);

    let mut model = Model::llama(1, DType::F32);
    model.config["model_type"] = "mixtral".into();
    let up = on("model.layers.0.mlp.up_proj", [21, HIDDEN]);
    refused(save(&[&up], MlxLm, Some(&model)), Unsupported, &["no certain counterpart"]);

    let stack = Random(1).array(&[2, 3, 4], 1.0).f32();
    model.tensors.insert("model.layers.0.mlp.switch_mlp.down_proj.weight".into(), stack);
    let expert = on("model.layers.0.mlp.experts.1.down_proj", [3, 4]);
    refused(save(&[&expert], MlxLm, Some(&model)), Unsupported, &["not one tensor"]);

    let mut table = Draft::mlx("lora");
    table.embedding("model.embed_tokens", TABLE);
    model.config = json!({"model_type": "llama"});
    refused(save(&[&table], Peft, Some(&model)), Unsupported, &["whether the head is tied"]);
}

#[test]
fn whole_tensors_that_do_not_fit_one_adapter() {
    let mut head = Draft::peft(json!({"modules_to_save": ["lm_head"]}));
    head.add("lm_head.weight", &TABLE);
    refused(save(&[&head], Peft, None), Unsupported, &["no low-rank factors"]);
    refused(save(&[&head, &head], Peft, None), Mismatch, &["two parts replace"]);
    let factors = on("lm_head", TABLE);
    refused(save(&[&head, &factors], Peft, None), Unsupported, &["replaced whole"]);

    let mut with_copy = on(Q, SQUARE);
    with_copy.add("lm_head.weight", &TABLE);
    refused(
        save(&[&with_copy], MlxLm, None),
        InvalidArgument,
        &["saved whole", "SaveOptions::base"],
    );
}

#[test]
fn factors_that_do_not_add_up() {
    let mut table = Draft::peft(json!({}));
    table.embedding("w", [3, 3]);
    refused(save(&[&on("w", [3, 3]), &table], Peft, None), Mismatch, &["different layers"]);

    let experts = |inputs| {
        let mut draft = Draft::peft(json!({"target_parameters": ["experts.down_proj"]}));
        draft.add("mlp.experts.lora_A.weight", &[4, inputs]);
        draft.add("mlp.experts.lora_B.weight", &[3, 4]);
        open(&draft)
    };
    let blend = Adapter::blend(&[(&experts(5), 1.0), (&experts(6), 1.0)]).unwrap();
    refused(blend.update_norm("mlp.experts"), Mismatch, &["different shapes"]);

    let (place, options) = (Folder::new(), SaveOptions::new());
    let wide = Adapter::open(Lora::new([("w", [1, 1])], 40_000, 1).peft()).unwrap();
    let blend = Adapter::blend_with(&[(&wide, 1.0); 2], &BlendOptions::new().max_rank(1 << 20));
    refused(blend.unwrap().save(place.join("out"), Peft, &options), Limit, &["80000"]);

    let mut large = on("w", [3, 3]);
    large.config["lora_alpha"] = 1e30.into();
    let blend = Adapter::blend(&[(&open(&large), 1e30)]).unwrap();
    refused(blend.save(place.join("out"), Peft, &options), NotFinite, &["smaller weight"]);
    assert!(snapshot(&place).is_empty());
}
