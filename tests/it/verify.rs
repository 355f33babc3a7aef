//! `Plan::verify` on dense checkpoints that are merged here, rightly and wrongly.

use lorafuse::FindingKind::{self, *};
use lorafuse::{Adapter, Checkpoint, DType, Fusion, Tensor, Verification};

use crate::support::*;

const QUERY: &str = "model.layers.0.self_attn.q_proj";
const KEY: &str = "model.layers.0.self_attn.q_proj.weight";
const NORM: &str = "model.norm.weight";

pub fn verify(base: &Model, adapter: &Folder, fused: impl AsRef<std::path::Path>) -> Verification {
    let folder = base.save();
    let base = Checkpoint::open(&folder).unwrap();
    let plan = Fusion::new().adapter(&Adapter::open(adapter).unwrap(), 1.0).plan(base.catalog());
    plan.unwrap().verify(&base, &Checkpoint::open(fused.as_ref()).unwrap()).unwrap()
}

#[track_caller]
pub fn assert_finds(verification: &Verification, expected: &[(FindingKind, &str)]) {
    let found = verification.findings().iter().map(|finding| (finding.kind(), finding.subject()));
    assert_eq!(found.collect::<Vec<_>>(), expected, "{verification:?}");
    assert_eq!(verification.passed(), expected.is_empty());
}

fn merged(base: &Model, lora: &Lora, dtype: DType) -> Model {
    let mut fused = base.clone();
    let weights = lora.expected(base, 1.0).into_iter();
    fused.tensors.extend(weights.map(|(name, values)| (name, values.tensor(dtype))));
    fused
}

/// Checks that a right merge passes, and verifies it again after an edit.
fn after(dtype: DType, edit: impl FnOnce(&mut Model, &Model, &Lora)) -> Verification {
    let base = Model::llama(2, dtype);
    let lora = Lora::on(&base, &["q_proj", "v_proj"], 5, 2);
    let mut fused = merged(&base, &lora, dtype);
    let twin = verify(&base, &lora.peft(), fused.save());
    assert_finds(&twin, &[]);
    assert_eq!((twin.compared(), twin.warnings()), (base.tensors.len(), &[][..]));
    edit(&mut fused, &base, &lora);
    verify(&base, &lora.peft(), fused.save())
}

fn nudge(model: &mut Model, name: &str, by: f64) {
    let mut values = model.get(name);
    values.values[5] += by;
    model.tensors.insert(name.into(), values.tensor(model.tensors[name].dtype()));
}

#[test]
fn a_missing_halved_doubled_or_transposed_update_is_named() {
    for dtype in [DType::F32, DType::F16, DType::BF16] {
        for (share, kind) in [(0.0, MissingUpdate), (0.5, WrongScale), (2.0, WrongScale)] {
            let found = after(dtype, |fused, base, lora| {
                fused.tensors.insert(KEY.into(), lora.expected(base, share)[KEY].tensor(dtype));
            });
            assert_finds(&found, &[(kind, KEY)]);
            assert!((found.findings()[0].retained().unwrap() - share).abs() < 0.01);
        }
        let found = after(dtype, |fused, base, lora| {
            let values = base.get(KEY).plus(1.0, &lora.update(QUERY).t());
            fused.tensors.insert(KEY.into(), values.tensor(dtype));
        });
        assert_finds(&found, &[(Transposed, KEY)]);
    }
}

#[test]
fn single_wrong_values_are_found_worst_first() {
    for (dtype, by) in [(DType::F32, 1e-4), (DType::BF16, 0.1), (DType::F16, f64::NAN)] {
        let found = after(dtype, |fused, _, _| nudge(fused, KEY, by));
        assert_finds(&found, &[(WrongValues, KEY)]);
        assert!(found.findings()[0].message().contains("1 of 144 values; [0, 5]"));
    }
    for (by, order) in [(2e-7, [0, 1]), (1.0, [1, 0])] {
        let found = after(DType::F32, |fused, _, _| {
            nudge(fused, KEY, 0.01);
            nudge(fused, NORM, by);
        });
        assert_finds(&found, &order.map(|at| [(WrongValues, KEY), (ChangedBystander, NORM)][at]));
    }
}

#[test]
fn ranks_that_cancel_in_a_row_of_one_column_are_no_fault() {
    let mut base = Model::with(&[("gate.weight", &[64, 1])], serde_json::json!({}));
    base.tensors.insert("gate.weight".into(), Random(4).array(&[64, 1], 1e-5).f32());
    let mut lora = Lora::new([("gate", [64, 1])], 2, 3);
    let (b, a) = lora.factors.get_mut("gate").unwrap();
    // In every other row, the second term all but undoes the first.
    for row in b.values.chunks_mut(2).step_by(2) {
        row[1] = f64::from((-row[0] * a.values[0] / a.values[1]) as f32);
    }
    let (b, a) = &lora.factors["gate"];
    let in_f32 = Nd::from_fn(64, 1, |row, _| {
        let term = |k| b.at(row, k) as f32 * lora.scale as f32 * a.at(k, 0) as f32;
        f64::from(base.get("gate.weight").at(row, 0) as f32 + (term(0) + term(1)))
    });
    let mut fused = base.clone();
    fused.tensors.insert("gate.weight".into(), in_f32.f32());
    assert_finds(&verify(&base, &lora.peft(), fused.save()), &[]);
    nudge(&mut fused, "gate.weight", 1e-4);
    assert_finds(&verify(&base, &lora.peft(), fused.save()), &[(WrongValues, "gate.weight")]);
}

#[test]
fn an_update_that_the_type_cannot_hold_is_rounded_away() {
    let base = Model::llama(1, DType::BF16);
    let lora = Lora { scale: 1e-3, ..Lora::on(&base, &["q_proj"], 3, 2) };
    let stored_as = |dtype| verify(&base, &lora.peft(), merged(&base, &lora, dtype).save());
    assert_finds(&stored_as(DType::F32), &[]);
    assert_finds(&stored_as(DType::BF16), &[(RoundedAway, KEY)]);
}

#[test]
fn missing_extra_reshaped_and_unreadable_tensors_are_named() {
    let found = after(DType::F32, |fused, _, _| {
        let norm = fused.tensors.remove(NORM).unwrap();
        fused.tensors.insert(format!("{QUERY}.lora_A.weight"), norm.clone());
        fused.tensors.insert("lm_head.weight".into(), norm);
        let bytes = Tensor::from_bytes(DType::F8E4M3, &[HIDDEN, HIDDEN], &[1; 144]);
        fused.tensors.insert(KEY.into(), bytes.unwrap());
        fused.config["vocab_size"] = 20.into();
    });
    let factor = format!("{QUERY}.lora_A.weight");
    let expected = [
        (WrongShape, "lm_head.weight"),
        (ExtraTensor, &factor),
        (NotCompared, KEY),
        (MissingTensor, NORM),
        (WrongConfig, "vocab_size"),
    ];
    assert_finds(&found, &expected);
}

#[test]
fn another_type_and_a_delta_rounded_before_the_sum_pass() {
    let found = after(DType::BF16, |fused, base, lora| {
        let delta = Nd::of(&lora.update(QUERY).tensor(DType::BF16));
        fused.tensors.insert(KEY.into(), base.get(KEY).plus(1.0, &delta).tensor(DType::BF16));
        fused.tensors.values_mut().for_each(|tensor| *tensor = Nd::of(tensor).tensor(DType::F16));
    });
    assert_finds(&found, &[]);
}

#[test]
fn gpt2_passes_renamed_resharded_and_transposed_but_not_half_transposed() {
    let (mut base, square) = (Model::gpt2(1), "h.0.attn.c_proj");
    let lora = Lora::new([(square, [HIDDEN, HIDDEN])], 2, 3);
    let key = format!("{square}.weight");
    let mut right = base.tensors.clone();
    right.insert(key.clone(), base.get(&key).plus(1.0, &lora.update(square).t()).f32());
    base.tensors.insert("h.0.attn.bias".into(), Random(4).array(&[1, 1, 9, 9], 1.0).f32());
    let saved = |prefix: &str, flipped: &str| {
        let entry = |(name, tensor): (&String, &Tensor)| {
            let tensor =
                if name.contains(flipped) { Nd::of(tensor).t().f32() } else { tensor.clone() };
            (format!("{prefix}.{name}"), tensor)
        };
        let tensors = right.iter().map(entry).collect();
        verify(&base, &lora.peft(), Folder::sharded(&tensors, &base.config, |name| name.len() % 3))
    };
    assert_finds(&saved("model", ".c_"), &[]);
    let renamed = saved("transformer", "nothing");
    assert_finds(&renamed, &[]);
    assert!(renamed.warnings()[0].contains("h.0.attn.bias"));
    assert_finds(&saved("transformer", "c_proj"), &[(WrongValues, &key)]);
}

#[test]
fn a_changed_head_must_be_stored_and_flagged_as_untied() {
    let (head, embedding) = ("lm_head.weight", "model.embed_tokens.weight");
    let base = Model::llama(1, DType::F32).tied();
    let lora = Lora::new([("lm_head", [VOCABULARY, HIDDEN])], 2, 3);
    let values = base.get(embedding).plus(1.0, &lora.update("lm_head")).f32();
    let saved = |key: &str, is_tied: bool| {
        let mut fused = base.clone();
        fused.tensors.insert(key.into(), values.clone());
        fused.config["tie_word_embeddings"] = is_tied.into();
        verify(&base, &lora.peft(), fused.save())
    };
    assert_finds(&saved(head, false), &[]);
    assert_finds(&saved(head, true), &[(WrongTying, head)]);
    assert_finds(&saved(embedding, true), &[(WrongTying, head), (ChangedBystander, embedding)]);
}

#[test]
fn a_head_that_stays_tied_may_be_stored_as_a_copy() {
    let base = Model::llama(1, DType::F32).tied();
    let (lora, head) = (Lora::on(&base, &["q_proj"], 2, 3), "lm_head.weight");
    let mut fused = merged(&base, &lora, DType::F32);
    fused.config["tie_word_embeddings"] = false.into();
    assert_finds(&verify(&base, &lora.peft(), fused.save()), &[(WrongTying, head)]);
    fused.tensors.insert(head.into(), base.tensors["model.embed_tokens.weight"].clone());
    assert_finds(&verify(&base, &lora.peft(), fused.save()), &[]);
    nudge(&mut fused, head, 0.01);
    assert_finds(&verify(&base, &lora.peft(), fused.save()), &[(ChangedBystander, head)]);
}
