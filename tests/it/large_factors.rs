//! Factors that are too large to hold, and are read by the block or by the expert.

use lorafuse::{Adapter, Checkpoint, DType, ExportOptions, Fusion};
use serde_json::json;

use crate::support::*;

const TABLE: &str = "model.embed_tokens";
const EXPERTS: &str = "model.layers.0.mlp.experts";

fn for_experts(rank: usize) -> serde_json::Value {
    let parameters = ["mlp.experts.down_proj"];
    json!({"peft_type": "LORA", "r": rank, "lora_alpha": 3, "target_parameters": parameters})
}

/// Asserts that the draft gives this tensor, and that `verify`, which also streams, agrees.
fn assert_fuses(model: &Model, draft: &Draft, expected: (String, Nd)) {
    let (base, output) = (model.save(), Folder::new());
    let base = Checkpoint::open(&base).unwrap();
    let fusion = Fusion::new().adapter(&Adapter::open(draft.save()).unwrap(), 1.0);
    let plan = fusion.plan(base.catalog()).unwrap();
    plan.export(&base, output.join("out"), &ExportOptions::new()).unwrap();
    model.assert_fused(&read_model(output.join("out")), &[expected].into());
    assert!(plan.verify(&base, &Checkpoint::open(output.join("out")).unwrap()).unwrap().passed());
}

#[test]
fn an_embeddings_factor_gives_the_same_values_when_it_is_read_in_blocks() {
    let (key, shape) = (format!("{TABLE}.weight"), [300_007, 3]);
    let model = Model::with(&[(&key, &shape)], json!({"tie_word_embeddings": false}));
    let mut draft = Draft::peft(json!({}));
    let product = draft.embedding(TABLE, shape);
    assert_fuses(&model, &draft, model.updated(&key, &product));
}

#[test]
fn interleaved_experts_get_their_own_factors_when_the_cache_holds_only_some() {
    let (key, [count, outputs]) = (format!("{EXPERTS}.down_proj"), [7, 113_003]);
    let model = Model::with(&[(&key, &[count, outputs, 3])], json!({}));
    let mut draft = Draft::peft(for_experts(2));
    let a = draft.add(&format!("{EXPERTS}.lora_A.weight"), &[2 * count, 3]).values;
    let b = draft.add(&format!("{EXPERTS}.lora_B.weight"), &[outputs, 2 * count]).values;
    let mut expected = model.get(&key);
    for (at, value) in expected.values.iter_mut().enumerate() {
        let (expert, row, col) = (at / 3 / outputs, at / 3 % outputs, at % 3);
        let product = |k| b[(row * 2 + k) * count + expert] * a[(expert * 2 + k) * 3 + col];
        *value += 1.5 * (product(0) + product(1));
    }
    assert_fuses(&model, &draft, (key, expected));
}

/// Fuses factors of zeros that take no disk, and returns by how many MiB the peak memory rose.
fn growth(
    weight: (&str, DType, &[usize]),
    factors: &[(&str, DType, &[usize])],
    config: &str,
) -> u64 {
    let (base, adapter) = (Folder::hollow(&[weight]), Folder::hollow(factors));
    adapter.write("adapter_config.json", config);
    let (before, output) = (own_status("VmHWM"), Folder::new());
    let (base, adapter) = (Checkpoint::open(&base).unwrap(), adapter.join("model.safetensors"));
    let fusion = Fusion::new().adapter(&Adapter::open(adapter).unwrap(), 1.0).threads(2);
    let plan = fusion.plan(base.catalog()).unwrap();
    plan.export(&base, output.join("out"), &ExportOptions::new()).unwrap();
    (own_status("VmHWM") - before) >> 10
}

#[test]
fn an_embeddings_factor_of_64_mib_is_never_in_memory() {
    alone(|| {
        let [a, b] = ["A", "B"].map(|factor| format!("wpe.lora_embedding_{factor}"));
        let factors = [(&*a, DType::F32, &[256, 1 << 16][..]), (&b, DType::F32, &[8, 256])];
        let config = json!({"peft_type": "LORA", "r": 256, "lora_alpha": 1}).to_string();
        let grown = growth(("wpe.weight", DType::BF16, &[1 << 16, 8]), &factors, &config);
        assert!(grown < 48, "{grown} MiB");
    });
}

#[test]
fn the_interleaved_factors_of_256_experts_are_never_all_in_memory() {
    alone(|| {
        let [key, a, b] =
            ["down_proj", "lora_A.weight", "lora_B.weight"].map(|name| format!("{EXPERTS}.{name}"));
        // B takes 128 MiB.
        let factors = [(&*a, DType::F32, &[4096, 16][..]), (&b, DType::F32, &[8192, 4096])];
        let config = for_experts(16).to_string();
        let grown = growth((&key, DType::BF16, &[256, 8192, 16]), &factors, &config);
        assert!(grown < 96, "{grown} MiB");
    });
}
