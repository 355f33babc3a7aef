//! Every form of an adapter's experts on every form of a base's.

use std::collections::BTreeMap;

use lorafuse::ErrorKind::*;
use lorafuse::{Adapter, DType, Fusion, Stage};
use serde_json::{Value, json};

use crate::support::*;

pub const BLOCK: &str = "model.layers.0.mlp";
const NAMES: [&str; 3] = ["gate_proj", "up_proj", "down_proj"];
pub const EXPERTS: usize = 3;
pub const WIDTH: usize = 8;

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Separate,
    Mixtral,
    Stacked,
    Fused,
    /// Fused, `[in, out]`, and with the gate's and the up projection's outputs interleaved.
    GptOss,
}

/// Each expert's gate, up and down matrices, `[out, in]`.
pub type Mixture = Vec<[Nd; 3]>;

pub fn shapes(inner: usize) -> [[usize; 2]; 3] {
    [[inner, WIDTH], [inner, WIDTH], [WIDTH, inner]]
}

fn stack(matrices: impl Iterator<Item = Nd>) -> Nd {
    let all: Vec<_> = matrices.collect();
    Nd {
        shape: [&[all.len()], &all[0].shape[..]].concat(),
        values: all.iter().flat_map(|matrix| matrix.values.clone()).collect(),
    }
}

/// Which of the two projections, and which of its rows, a row of the fused one is.
fn unfuse(form: Form, inner: usize, row: usize) -> (usize, usize) {
    if form == Form::GptOss { (row % 2, row / 2) } else { (row / inner, row % inner) }
}

pub fn store(mixture: &Mixture, form: Form) -> BTreeMap<String, Nd> {
    let separate = |block: &str, names: [&str; 3]| {
        let all = (0..mixture.len()).flat_map(|expert| (0..3).map(move |at| (expert, at)));
        all.map(|(expert, at)| {
            (format!("{block}.experts.{expert}.{}.weight", names[at]), mixture[expert][at].clone())
        })
        .collect()
    };
    let turn = |matrix: Nd| if form == Form::GptOss { matrix.t() } else { matrix };
    let fused = |expert: &[Nd; 3]| {
        let inner = expert[0].rows();
        turn(Nd::from_fn(2 * inner, WIDTH, |row, col| {
            let (at, row) = unfuse(form, inner, row);
            expert[at].at(row, col)
        }))
    };
    match form {
        Form::Separate => separate(BLOCK, NAMES),
        Form::Mixtral => separate("model.layers.0.block_sparse_moe", ["w1", "w3", "w2"]),
        Form::Stacked => (0..3)
            .map(|at| {
                (
                    format!("{BLOCK}.switch_mlp.{}.weight", NAMES[at]),
                    stack(mixture.iter().map(|expert| expert[at].clone())),
                )
            })
            .collect(),
        Form::Fused | Form::GptOss => BTreeMap::from([
            (format!("{BLOCK}.experts.gate_up_proj"), stack(mixture.iter().map(fused))),
            (
                format!("{BLOCK}.experts.down_proj"),
                stack(mixture.iter().map(|expert| turn(expert[2].clone()))),
            ),
        ]),
    }
}

pub fn base(count: usize, inner: usize, form: Form) -> (Model, Mixture) {
    let mut random = Random(5);
    let mixture: Mixture =
        (0..count).map(|_| shapes(inner).map(|shape| random.array(&shape, 1.0))).collect();
    let tensors = store(&mixture, form)
        .into_iter()
        .map(|(key, values)| (key, values.tensor(DType::F32)))
        .collect();
    (
        Model {
            tensors,
            config: json!({"model_type": if form == Form::GptOss { "gpt_oss" } else { "other" }}),
        },
        mixture,
    )
}

/// Adds PEFT's interleaved factors, and returns each expert's product as `[out, in]`.
fn interleaved(
    draft: &mut Draft,
    nesting: &str,
    [out, input]: [usize; 2],
    is_flipped: bool,
) -> Vec<Nd> {
    let [rows, cols] = if is_flipped { [input, out] } else { [out, input] };
    let a = draft.add(&format!("{BLOCK}.experts{nesting}.lora_A.weight"), &[2 * EXPERTS, cols]);
    let b = draft.add(&format!("{BLOCK}.experts{nesting}.lora_B.weight"), &[rows, 2 * EXPERTS]);
    let product = |e: usize| {
        Nd::from_fn(rows, cols, |r, c| {
            (0..2).map(|k| b.at(r, k * EXPERTS + e) * a.at(2 * e + k, c)).sum()
        })
    };
    (0..EXPERTS).map(|e| if is_flipped { product(e).t() } else { product(e) }).collect()
}

pub fn peft_fused(form: Form, inner: usize, is_flipped: bool) -> (Draft, Mixture) {
    let mut draft =
        Draft::peft(json!({"target_parameters": ["experts.down_proj", "gate_up_proj"]}));
    let fused = interleaved(&mut draft, ".base_layer", [2 * inner, WIDTH], is_flipped);
    let down = interleaved(&mut draft, "", [WIDTH, inner], is_flipped);
    let half = |fused: &Nd, at| {
        let rows: Vec<_> = (0..2 * inner).filter(|row| unfuse(form, inner, *row).0 == at).collect();
        Nd::from_fn(inner, WIDTH, |row, col| fused.at(rows[row], col))
    };
    (
        draft,
        fused
            .iter()
            .zip(down)
            .map(|(fused, down)| [half(fused, 0), half(fused, 1), down])
            .collect(),
    )
}

fn peft_separate(inner: usize) -> (Draft, Mixture) {
    let mut draft = Draft::peft(json!({}));
    let expert = |e| {
        [0, 1, 2].map(|at| {
            draft.linear(&format!("{BLOCK}.experts.{e}.{}", NAMES[at]), shapes(inner)[at])
        })
    };
    let products = (0..EXPERTS).map(expert).collect();
    (draft, products)
}

fn mlx_stacked(inner: usize) -> (Draft, Mixture) {
    let mut draft = Draft::mlx("lora");
    let factors = [0, 1, 2].map(|at| {
        let ([out, input], module) =
            (shapes(inner)[at], format!("{BLOCK}.switch_mlp.{}", NAMES[at]));
        (
            draft.add(&format!("{module}.lora_b"), &[EXPERTS, out, 2]),
            draft.add(&format!("{module}.lora_a"), &[EXPERTS, 2, input]),
        )
    });
    let slice = |all: &Nd, e: usize| {
        Nd::from_fn(all.shape[1], all.shape[2], |r, c| all.at(e, r * all.shape[2] + c))
    };
    (
        draft,
        (0..EXPERTS)
            .map(|e| factors.each_ref().map(|(b, a)| slice(b, e).dot(&slice(a, e))))
            .collect(),
    )
}

#[test]
fn every_form_of_factors_fuses_into_every_form_of_base_across_shards() {
    for form in [Form::Separate, Form::Mixtral, Form::Stacked, Form::Fused, Form::GptOss] {
        // With 4 the fused projection is square, and with 8 the down projection.
        for inner in [5, 4, 8] {
            let (model, mixture) = base(EXPERTS, inner, form);
            let folder = Folder::sharded(&model.tensors, &model.config, |key| {
                key.bytes().map(usize::from).sum::<usize>() % 3
            });
            for (draft, products) in [
                peft_fused(form, inner, false),
                peft_fused(form, inner, true),
                peft_separate(inner),
                mlx_stacked(inner),
            ] {
                let add = |(base, products): (&[Nd; 3], &[Nd; 3])| {
                    [0, 1, 2].map(|at| base[at].plus(1.5, &products[at]))
                };
                let expected = store(&mixture.iter().zip(&products).map(add).collect(), form);
                model.assert_fused(&fuse(&folder, &draft.save()).unwrap(), &expected);
            }
        }
    }
}

#[test]
fn factors_for_a_stack_of_one_expert_need_a_base_with_one() {
    let mut draft = Draft::peft(json!({"target_parameters": ["mlp.experts.down_proj"]}));
    let product = draft.linear(&format!("{BLOCK}.experts"), shapes(5)[2]);
    let (model, _) = base(1, 5, Form::Separate);
    let key = format!("{BLOCK}.experts.0.down_proj.weight");
    draft.assert_gives(&model, [model.updated(&key, &product)]);
    refused(draft.fuse(&base(3, 5, Form::Separate).0), Mismatch, &["1 experts", "has 3"]);
}

#[test]
fn another_number_of_experts_is_refused() {
    for form in [Form::Separate, Form::Stacked, Form::Fused] {
        for count in [2, 4] {
            for (draft, _) in [peft_fused(form, 5, false), mlx_stacked(5)] {
                refused(
                    draft.fuse(&base(count, 5, form).0),
                    Mismatch,
                    &["3 experts", &format!("has {count}")],
                );
            }
        }
        refused(peft_separate(5).0.fuse(&base(2, 5, form).0), Mismatch, &["3 experts", "has 2"]);
    }
    let mut draft = peft_fused(Form::Fused, 5, false).0;
    draft.config["target_parameters"] = json!(["experts.down_proj"]);
    refused(
        draft.fuse(&base(3, 5, Form::Fused).0),
        InvalidAdapter,
        &["cannot tell which parameters"],
    );
}

#[test]
fn square_factors_are_oriented_by_the_version_of_peft_or_refused() {
    for (form, version, is_flipped) in [
        (Form::Separate, json!("0.19.1"), Some(false)),
        (Form::Separate, json!("0.19.0"), Some(true)),
        (Form::Separate, json!("0.19.1.dev0@UNKNOWN"), None),
        (Form::Separate, Value::Null, None),
        (Form::GptOss, json!("0.22.0"), Some(false)),
        (Form::GptOss, json!("0.19.0"), None),
        (Form::GptOss, json!("0.18.1"), Some(false)),
        (Form::Fused, json!("0.18.1"), None),
    ] {
        let (model, mut mixture) = base(EXPERTS, WIDTH, form);
        let mut draft =
            Draft::peft(json!({"target_parameters": ["down_proj"], "peft_version": version}));
        let products = interleaved(&mut draft, "", [WIDTH; 2], is_flipped == Some(true));
        for (expert, product) in mixture.iter_mut().zip(&products) {
            expert[2] = expert[2].plus(1.5, product);
        }
        match is_flipped {
            Some(_) => drop(draft.assert_gives(&model, store(&mixture, form))),
            None => drop(refused(draft.fuse(&model), Layout, &["down_proj", "square", "0.19.1"])),
        }
    }
}

#[test]
fn square_factors_go_the_other_way_on_llama_4_and_warn_on_gpt_oss() {
    for (model_type, is_flipped) in [("llama4_text", true), ("gpt_oss", false)] {
        let (mut model, mut mixture) = base(EXPERTS, WIDTH, Form::GptOss);
        model.config["model_type"] = model_type.into();
        let mut draft =
            Draft::peft(json!({"target_parameters": ["down_proj"], "peft_version": "0.22.0"}));
        for (expert, product) in
            mixture.iter_mut().zip(interleaved(&mut draft, "", [WIDTH; 2], is_flipped))
        {
            expert[2] = expert[2].plus(1.5, &product);
        }
        draft.assert_gives(&model, store(&mixture, Form::GptOss));
        let fused = draft.fuse(&model).unwrap();
        let warnings = fused.report().unwrap().warnings();
        assert_eq!(warnings.iter().any(|warning| warning.contains("transformers 4")), !is_flipped);
    }
}

#[test]
fn a_whole_stack_is_cut_into_separate_experts() {
    let mut draft = Draft::mlx("full");
    let whole = draft.add(&format!("{BLOCK}.switch_mlp.up_proj.weight"), &[EXPERTS, 5, WIDTH]);
    let expert = |e| {
        (
            format!("{BLOCK}.experts.{e}.up_proj.weight"),
            Nd::from_fn(5, WIDTH, |r, c| whole.at(e, r * WIDTH + c)),
        )
    };
    draft.assert_gives(&base(EXPERTS, 5, Form::Separate).0, (0..EXPERTS).map(expert));
    refused(draft.fuse(&base(4, 5, Form::Separate).0), Mismatch, &["3 experts", "has 4"]);
}

#[test]
fn an_absent_shard_never_makes_a_stage_drop_the_update_of_an_expert_that_it_holds() {
    let (model, _) = base(EXPERTS, 5, Form::Fused);
    let folder =
        Folder::sharded(&model.tensors, &model.config, |key| usize::from(key.contains("down")));
    let adapter = Adapter::open(peft_fused(Form::Fused, 5, false).0.save()).unwrap();
    let stage = Stage::matching(|key| key.contains("gate_up"));
    let fusion = Fusion::new().adapter(&adapter, 1.0).stage(stage);
    assert_eq!(fuse_with(&folder, fusion.clone()).unwrap().report().unwrap().tensors().len(), 1);
    std::fs::remove_file(folder.join("model-1.safetensors")).unwrap();
    refused(fuse_with(&folder, fusion), Mismatch, &["gate_up_proj"]);
}
