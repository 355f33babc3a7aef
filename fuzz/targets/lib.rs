//! What the fuzz targets share. A target passes if it returns: any `Err` is a proper refusal.
//!
//! Mutating a real file nearly always breaks its offsets, and so never gets past the header. Two
//! targets therefore take an *outline*: a config, then a line for each tensor, as `name F32 4 3`.

use std::collections::BTreeMap;

use lorafuse::{Adapter, Checkpoint, Fusion, ReadOptions, Split, Stage};
use safetensors::Dtype;
use safetensors::tensor::TensorView;

/// Divides the parts of an input.
pub const RULE: &str = "\n--\n";

/// The safetensors file of an outline's lines. Every value is finite, in each float type.
pub fn weights(lines: &str) -> Option<Vec<u8>> {
    static VALUES: [u8; 1 << 14] = [0x3c; _];
    let tensor = |line: &str| {
        let mut words = line.split(' ');
        let name = words.next()?.to_owned();
        let dtype: Dtype = serde_json::from_value(words.next()?.into()).ok()?;
        let shape: Vec<usize> = words.map(|word| word.parse().ok()).collect::<Option<_>>()?;
        let bits = shape.iter().try_fold(dtype.bitsize(), |bits, length| bits.checked_mul(*length));
        Some((name, TensorView::new(dtype, shape, VALUES.get(..bits? / 8)?).ok()?))
    };
    // The writer panics on a name that is given twice.
    let tensors: BTreeMap<_, _> = lines.lines().filter_map(tensor).collect();
    safetensors::serialize(tensors, None).ok()
}

/// Opens an adapter, and reads all of it.
pub fn open(weights: &[u8], config: Option<&str>) -> Option<Adapter> {
    let adapter = Adapter::from_bytes(weights, config, &ReadOptions::new()).ok()?;
    adapter.check_values().ok()?;
    for target in adapter.info().targets() {
        adapter.update_norm(target.module()).ok();
    }
    Some(adapter)
}

/// Fuses in memory: whole, made dense, and as each of two stages.
pub fn fuse(base: &Checkpoint, adapter: &Adapter) {
    let (catalog, fusion) = (base.catalog(), Fusion::new().adapter(adapter, 0.5).threads(1));
    let stages =
        [Split::Even, Split::Bytes].into_iter().enumerate().filter_map(|(index, split)| {
            Some(fusion.clone().stage(Stage::split(catalog, index, 2, split).ok()?))
        });
    for fusion in stages.chain([fusion.clone(), fusion.clone().dequantize(true)]) {
        fusion.plan(catalog).and_then(|plan| plan.load(base)).ok();
    }
}
