//! `verify` on merges that were converted as mlx-lm does it.

use lorafuse::FindingKind::*;
use lorafuse::Verification;
use serde_json::json;

use super::{save_as_mlx, shifted};
use crate::support::*;
use crate::verify::{assert_finds, verify};

const BLOCK: &str = "model.layers.0.mlp";
const EXPERTS: usize = 3;
/// Each projection's `[out, in]`.
const PROJECTIONS: [(&str, [usize; 2]); 3] =
    [("gate_proj", [6, 4]), ("up_proj", [6, 4]), ("down_proj", [4, 6])];

fn stack(matrices: &[Nd]) -> Nd {
    let shape = [&[matrices.len()], &matrices[0].shape[..]].concat();
    Nd { shape, values: matrices.iter().flat_map(|it| it.values.clone()).collect() }
}

fn unstack(stack: &Nd) -> Vec<Nd> {
    let matrix = |values: &[f64]| Nd { shape: stack.shape[1..].into(), values: values.into() };
    stack.values.chunks(stack.cols()).map(matrix).collect()
}

fn stack_key(projection: &str) -> String {
    format!("{BLOCK}.switch_mlp.{projection}.weight")
}

fn set(model: &mut Model, key: &str, values: &Nd) {
    model.tensors.insert(key.into(), values.f32());
}

/// A merge of mlx-lm's, with its adapter and its base.
struct Merge {
    base: Model,
    draft: Draft,
    fused: Model,
}

impl Merge {
    /// The base has its experts `apart`, with gate and up `fused`, `alternating`, or `transposed`.
    fn of_experts(layout: &str) -> Self {
        let model_type = if layout == "alternating" { "gpt_oss" } else { "qwen3_moe" };
        let base = Model::with(&[], json!({"model_type": model_type}));
        let mut merge = Self { fused: base.clone(), base, draft: Draft::mlx("lora") };
        let mut random = Random(5);
        let [gate, up, down] = PROJECTIONS.map(|(name, [out, input])| {
            let module = format!("{BLOCK}.switch_mlp.{name}");
            let old = unstack(&random.array(&[EXPERTS, out, input], 1.0));
            let a = unstack(&merge.draft.add(&format!("{module}.lora_a"), &[EXPERTS, 2, input]));
            let b = unstack(&merge.draft.add(&format!("{module}.lora_b"), &[EXPERTS, out, 2]));
            let new = Vec::from_iter((0..EXPERTS).map(|e| old[e].plus(1.5, &b[e].dot(&a[e]))));
            set(&mut merge.fused, &stack_key(name), &stack(&new));
            for (e, old) in old.iter().enumerate().filter(|_| layout == "apart") {
                set(&mut merge.base, &format!("{BLOCK}.experts.{e}.{name}.weight"), old);
            }
            old
        });
        let join = |(gate, up): (&Nd, &Nd)| {
            Nd::from_fn(12, 4, |row, col| match layout {
                "alternating" => [gate, up][row % 2].at(row / 2, col),
                _ => [gate, up][row / 6].at(row % 6, col),
            })
        };
        let gate_up = Vec::from_iter(gate.iter().zip(&up).map(join));
        for (name, mut all) in [("gate_up_proj", gate_up), ("down_proj", down)] {
            if ["transposed", "alternating"].contains(&layout) {
                all = all.iter().map(Nd::t).collect();
            }
            if layout != "apart" {
                set(&mut merge.base, &format!("{BLOCK}.experts.{name}"), &stack(&all));
            }
        }
        merge
    }

    /// Adds tensors that the adapter does not change.
    fn with(mut self, original: &[(&str, &Nd)], converted: &[(&str, &Nd)]) -> Self {
        original.iter().for_each(|(key, values)| set(&mut self.base, key, values));
        converted.iter().for_each(|(key, values)| set(&mut self.fused, key, values));
        self
    }

    fn verify(&self, edit: impl FnOnce(&mut Model)) -> Verification {
        let mut fused = self.fused.clone();
        edit(&mut fused);
        verify(&self.base, &self.draft.save(), save_as_mlx(&fused))
    }

    /// Asserts that the merge passes, and that a wrong value in any row of the fused `key` is found.
    #[track_caller]
    fn assert_checks(&self, key: &str) {
        assert_finds(&self.verify(|_| {}), &[]);
        let right = self.fused.get(key);
        for at in (0..right.values.len()).step_by(right.shape[right.shape.len() - 1] + 1) {
            let mut wrong = right.clone();
            wrong.values[at] += 0.01;
            let found = self.verify(|fused| set(fused, key, &wrong));
            assert!(matches!(found.findings(), [it] if it.message().contains(key)), "{found:?}");
        }
    }
}

#[test]
fn restacked_experts_are_compared_wherever_the_base_has_them() {
    for layout in ["apart", "fused", "alternating", "transposed"] {
        let merge = Merge::of_experts(layout);
        assert_eq!(merge.verify(|_| {}).compared(), merge.base.tensors.len());
        PROJECTIONS.iter().for_each(|(name, _)| merge.assert_checks(&stack_key(name)));
    }
}

#[test]
fn an_expert_that_was_skipped_is_named() {
    let (merge, key) = (Merge::of_experts("apart"), format!("{BLOCK}.experts.1.up_proj.weight"));
    let mut experts = unstack(&merge.fused.get(&stack_key("up_proj")));
    experts[1] = merge.base.get(&key);
    let found = merge.verify(|fused| set(fused, &stack_key("up_proj"), &stack(&experts)));
    assert_finds(&found, &[(MissingUpdate, &key)]);
}

#[test]
fn the_stacks_must_hold_each_value_once() {
    let (merge, whole) = (Merge::of_experts("fused"), format!("{BLOCK}.experts.gate_up_proj"));
    let (gate, up) = (stack_key("gate_proj"), stack_key("up_proj"));
    assert_finds(&merge.verify(|it| _ = it.tensors.remove(&up)), &[(MissingTensor, &whole)]);
    let twice = merge.verify(|fused| {
        fused.tensors.remove(&up);
        set(fused, &format!("{BLOCK}.experts.gate_proj.weight"), &merge.fused.get(&gate));
    });
    assert_finds(&twice, &[(MissingTensor, &whole), (ExtraTensor, &gate)]);

    for layout in ["apart", "fused"] {
        let merge = Merge::of_experts(layout);
        let right = merge.fused.get(&up);
        let experts = unstack(&right);
        let (fewer, more) = (stack(&experts[..2]), stack(&[&experts[..], &experts[..1]].concat()));
        for wrong in [fewer, more, right.reshaped(&[EXPERTS, 4, 6])] {
            let found = merge.verify(|fused| set(fused, &up, &wrong));
            let kinds = Vec::from_iter(found.findings().iter().map(|it| it.kind()));
            assert!(kinds.contains(&MissingTensor) && kinds.contains(&ExtraTensor), "{found:?}");
        }
    }
}

#[test]
fn alternating_biases_and_the_heads_of_a_latent_attention_are_followed() {
    let key = |name: &str| format!("{BLOCK}.experts.{name}");
    let biases = Random(6).array(&[EXPERTS, 12], 1.0);
    let [gate, up] =
        [0, 1].map(|side| Nd::from_fn(EXPERTS, 6, |e, at| biases.at(e, 2 * at + side)));
    let converted = [(&*key("gate_proj.bias"), &gate), (&*key("up_proj.bias"), &up)];
    let merge =
        Merge::of_experts("alternating").with(&[(&key("gate_up_proj_bias"), &biases)], &converted);
    converted.iter().for_each(|(key, _)| merge.assert_checks(key));

    let key = |name: &str| format!("model.layers.0.self_attn.{name}.weight");
    let whole = Random(7).array(&[10, 4], 1.0);
    let keys = stack(&[0, 5].map(|first| Nd::from_fn(4, 3, |row, col| whole.at(first + col, row))));
    let values =
        stack(&[3, 8].map(|first| Nd::from_fn(2, 4, |row, col| whole.at(first + row, col))));
    let converted = [(&*key("embed_q"), &keys), (&*key("unembed_out"), &values)];
    let mut merge = Merge::of_experts("apart").with(&[(&key("kv_b_proj"), &whole)], &converted);
    converted.iter().for_each(|(key, _)| merge.assert_checks(key));

    merge.draft.linear("model.layers.0.self_attn.kv_b_proj", [10, 4]);
    assert_eq!(merge.verify(|_| {}).findings()[0].kind(), NotCompared);
}

#[test]
fn norms_must_have_gained_one_and_convolutions_may_have_turned() {
    let (norm, gated) = ("model.norm.weight", "model.layers.0.linear_attn.norm.weight");
    let conv = "model.layers.0.linear_attn.conv1d.weight";
    let (gains, taps) = (Random(8).array(&[4], 1.0), Random(9).array(&[4, 1, 3], 1.0));
    let mut merge = Merge::of_experts("apart").with(
        &[(norm, &gains), (gated, &gains), (conv, &taps)],
        &[(norm, &shifted(&gains, 1.0)), (gated, &gains), (conv, &taps.reshaped(&[4, 3, 1]))],
    );
    assert_finds(&merge.verify(|_| {}), &[(ChangedBystander, norm)]);
    merge.base.config["model_type"] = "qwen3_next".into();
    merge.fused.config = merge.base.config.clone();
    merge.assert_checks(conv);
    for (key, by) in [(norm, 0.0), (norm, 2.0), (gated, 1.0)] {
        let found = merge.verify(|fused| set(fused, key, &shifted(&gains, by)));
        assert_finds(&found, &[(ChangedBystander, key)]);
    }
    // mlx-lm would add 1 to the norms of this model a second time.
    assert_finds(&merge.verify(|fused| set(fused, conv, &taps)), &[(ChangedBystander, norm)]);
}

#[test]
fn a_converted_model_may_lack_only_untouched_tensors_that_mlx_lm_does_not_use() {
    let values = Random(10).array(&[4, 4], 1.0);
    let tower = ["visual.blocks.0.proj.weight", "visual.blocks.1.proj.weight"];
    let unused = ["mtp.fc.weight", "model.layers.1.k_proj.weight", "model.layers.2.q_proj.weight"];
    let used = ["model.layers.0.k_proj.weight", "model.layers.1.q_proj.weight"];
    let all = Vec::from_iter(tower.iter().chain(&unused).chain(&used).map(|key| (*key, &values)));
    let mut merge = Merge::of_experts("apart").with(&all, &all[5..]);
    let layers = json!({"num_hidden_layers": 2, "num_kv_shared_layers": 1});
    merge.base.config = merged(merge.base.config, layers);
    let found = merge.verify(|_| {});
    assert_finds(&found, &[]);
    assert!(found.warnings()[0].contains("mlx-lm does not use (5,"), "{found:?}");

    for key in used {
        assert_finds(&merge.verify(|it| _ = it.tensors.remove(key)), &[(MissingTensor, key)]);
    }
    assert_finds(&merge.verify(|it| set(it, tower[0], &values)), &[(MissingTensor, tower[1])]);
    merge.draft.linear("visual.blocks.1.proj", [4, 4]);
    assert_finds(&merge.verify(|_| {}), &[(MissingTensor, tower[1])]);

    let original = Model { tensors: [(used[0].into(), values.f32())].into(), ..merge.base.clone() };
    let found = verify(&merge.base, &merge.draft.save(), original.save());
    assert!(found.findings().iter().any(|it| it.subject() == unused[0]), "{found:?}");
}
