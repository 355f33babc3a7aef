//! A GGUF file, byte for byte, as an adapter and as a model.

#![no_main]

use std::sync::LazyLock;

use lorafuse::{Adapter, Checkpoint, ExportOptions, Fusion, ModelInfo};

/// It fits the models that seed.py writes. Without an adapter, most metadata is never looked at.
static ADAPTER: LazyLock<Adapter> = LazyLock::new(|| {
    let modules = ["layers.0.self_attn.k_proj", "layers.1.mlp.down_proj"];
    let factors =
        |it| format!("model.{it}.lora_A.weight F32 2 32\nmodel.{it}.lora_B.weight F32 8 2\n");
    let weights = lorafuse_fuzz::weights(&modules.map(factors).concat()).unwrap();
    let config = r#"{"peft_type": "LORA", "r": 2, "lora_alpha": 4}"#;
    lorafuse_fuzz::open(&weights, Some(config)).unwrap()
});

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    lorafuse_fuzz::open(file, None);
    let folder = tempfile::tempdir().unwrap();
    let [path, output] = ["model.gguf", "fused.gguf"].map(|name| folder.path().join(name));
    std::fs::write(&path, file).unwrap();
    let Ok(base) = Checkpoint::open(&path) else { return };
    ModelInfo::of(&base);
    let fusion = Fusion::new().threads(1);
    fusion.clone().dequantize(true).plan(base.catalog()).and_then(|plan| plan.load(&base)).ok();
    lorafuse_fuzz::fuse(&base, &ADAPTER);
    let plan = fusion.adapter(&ADAPTER, 1.0).plan(base.catalog());
    if plan.and_then(|plan| plan.export(&base, &output, &ExportOptions::new())).is_ok() {
        Checkpoint::open(&output).expect("a result must open");
    }
});
