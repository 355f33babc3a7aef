//! A budget of extra bytes, spent on wider codes.

use std::collections::BTreeMap;

use lorafuse::{Checkpoint, ErrorKind, Stage};

use super::*;

const SIZE: [usize; 2] = [48, 128];
/// The bytes that one more bit costs in a weight of that size.
const BIT: usize = 48 * 128 / 8;

/// A query and a value projection in each of four layers.
fn modules() -> Vec<String> {
    let of_layer = |at| ["q", "v"].map(|it| format!("model.layers.{at}.self_attn.{it}_proj"));
    (0..4).flat_map(of_layer).collect()
}

fn model(modules: &[String]) -> Model {
    let shapes = modules.iter().map(|module| (format!("{module}.weight"), SIZE.to_vec()));
    let mut model = Model::of(shapes, DType::F16, json!({"num_hidden_layers": 4}));
    modules.iter().for_each(|module| model.quantize(module, 4, 64, DType::F16));
    model
}

fn adapter(modules: &[String]) -> Lora {
    Lora { scale: 0.06, ..Lora::new(modules.iter().map(|module| (&**module, SIZE)), 4, 1) }
}

fn bytes(map: &WeightMap) -> usize {
    map.iter().map(|(_, tensor)| tensor.bytes().len()).sum()
}

/// The widths, from the shapes of the codes.
fn widths(map: &WeightMap, modules: &[String]) -> Vec<usize> {
    let words = |module| map.get(&format!("{module}.weight")).unwrap().shape()[1];
    modules.iter().map(|module| words(module) * 32 / SIZE[1]).collect()
}

#[test]
fn the_budget_goes_to_the_most_sensitive_weights_and_is_never_passed() {
    let modules = modules();
    let (base, lora) = (model(&modules).map(), adapter(&modules));
    let cases = BTreeMap::from([
        (BIT - 1, [4, 4, 4, 4, 4, 4, 4, 4]),
        (BIT, [4, 4, 4, 4, 4, 4, 4, 5]),
        (4 * BIT, [4, 5, 4, 4, 4, 4, 5, 6]),
        (35 * BIT, [8; 8]),
    ]);
    for (budget, expected) in cases {
        let share = (budget as f64 + 0.5) / bytes(&base) as f64;
        let result = fused(&base, &lora.peft(), Fusion::new().max_growth(share)).unwrap();
        assert_eq!(widths(&result, &modules), expected);
        assert!(bytes(&result) <= bytes(&base) + budget);
        for (module, bits) in modules.iter().zip(expected) {
            let want = unpack(&base, module).plus(1.0, &lora.update(module));
            assert_within_a_step(&unpack(&result, module), &want, bits, 64);
        }
    }
}

#[test]
fn every_budget_gives_widths_that_exist() {
    let modules = modules();
    let (base, lora) = (model(&modules).map(), adapter(&modules).peft());
    for percent in (0..100).step_by(3) {
        let fusion = Fusion::new().max_growth(f64::from(percent) / 100.0);
        let result = fused(&base, &lora, fusion).unwrap();
        assert!(widths(&result, &modules).iter().all(|bits| [4, 5, 6, 8].contains(bits)));
        assert!(bytes(&result) * 100 <= bytes(&base) * (100 + percent as usize));
    }
}

#[test]
fn untouched_weights_and_separate_experts_keep_their_width() {
    let mut modules = modules();
    modules.extend((0..2).map(|at| format!("model.layers.3.mlp.experts.{at}.up_proj")));
    let (base, lora) = (model(&modules).map(), adapter(&modules[7..9]));
    let result = fused(&base, &lora.peft(), Fusion::new().max_growth(1.0)).unwrap();
    assert_eq!(widths(&result, &modules), [4, 4, 4, 4, 4, 4, 4, 8, 4, 4]);
}

#[test]
fn a_stage_gets_the_bytes_of_the_whole_model_or_is_refused() {
    let modules = modules();
    let (model, lora) = (model(&modules), adapter(&modules).peft());
    let folder = model.save();
    let base = Checkpoint::open(&folder).unwrap();
    let fusion = Fusion::new().adapter(&Adapter::open(&lora).unwrap(), 1.0).max_growth(0.12);
    let load = |fusion: Fusion| fusion.plan(base.catalog()).unwrap().load(&base).unwrap();
    let (whole, stage) = (load(fusion.clone()), load(fusion.clone().stage(Stage::layers(0..2))));
    assert_eq!(widths(&stage, &modules[..4]), [4, 5, 4, 4]);
    assert!(stage.iter().all(|(name, it)| it.bytes() == whole.get(name).unwrap().bytes()));

    let part = load(Fusion::new().stage(Stage::layers(0..2)));
    let plan = fusion.stage(Stage::layers(0..2)).plan(&part.catalog());
    refused(plan, ErrorKind::InvalidArgument, &["Fusion::max_growth", "whole checkpoint"]);
}

#[test]
fn warnings_offer_a_budget_and_say_when_one_is_unused_or_in_the_way() {
    let base = packed(4, 64, DType::F16).map();
    let warnings = |size, fusion| {
        let result = fused(&base, &lora(size, 1).peft(), fusion).unwrap();
        result.report().unwrap().warnings().join("\n")
    };
    let growing = |share| Fusion::new().max_growth(share);
    assert!(warnings(0.002, Fusion::new()).contains("Fusion::max_growth(0.1)"));
    assert!(!warnings(0.002, Fusion::new().bits(4)).contains("max_growth"));
    assert!(warnings(0.002, growing(0.0)).contains("drop Fusion::max_growth and pass"));
    assert!(warnings(0.02, growing(0.01)).contains("has no effect"));
    assert_eq!(warnings(0.02, growing(0.5)), "");
}

#[test]
fn a_budget_that_cannot_be_used_is_refused() {
    let (base, lora) = (packed(4, 64, DType::F16).map(), lora(0.01, 1).peft());
    let growing = Fusion::new().max_growth(0.1);
    for (base, fusion, words) in [
        (&base, growing.clone().bits(8), "Fusion::bits"),
        (&base, growing.clone().dequantize(true), "Fusion::dequantize"),
        (&base, Fusion::new().max_growth(f64::NAN), "from 0 to 1"),
        (&base, Fusion::new().max_growth(10.0), "from 0 to 1"),
        (&dense(SHAPE).map(), growing, "not quantized"),
    ] {
        refused(fused(base, &lora, fusion), ErrorKind::InvalidArgument, &[words]);
    }
}
