//! Finds the weights that set the size of a projection's inputs. They only steer where rounding is
//! most exact, so a wrong guess costs a little noise and no bias.

use super::quantization::describe;
use super::step::{Source, Step};
use crate::{Catalog, limits, names};

const OUTPUT_PROJECTIONS: [&str; 9] =
    ["o_proj", "out_proj", "c_proj", "dense", "wo", "down_proj", "w2", "fc2", "dense_4h_to_h"];
const NORMS_BEFORE_ATTENTION: [&str; 3] = ["input_layernorm", "attention_norm", "ln_1"];
/// Where there are several, the first is the one.
const NORMS_BEFORE_MLP: [&str; 4] =
    ["pre_feedforward_layernorm", "post_attention_layernorm", "ffn_norm", "ln_2"];

/// For an MLP's last projection, its gate and up projections; for a block's first, the norm before it.
pub fn of(catalog: &Catalog, step: &Step) -> Vec<Step> {
    let (&[rows, cols], module) = (&step.shape[..], names::parent(&step.name)) else {
        return Vec::new();
    };
    let block = names::parent(module);
    let is_attention = names::leaf(block).contains("att");
    let shaped = |key: &str, wanted: &[usize]| {
        let (storage, shape) = describe(catalog, key).ok()?;
        let row = wanted.get(1).copied().unwrap_or(1);
        (shape == wanted && storage.real().is_real() && row <= limits::ROW_LENGTH).then(|| Step {
            name: key.into(),
            shape,
            cols: row,
            source: Source::Base(key.into()),
            from: storage,
            to: storage,
            edits: Vec::new(),
            feeders: Vec::new(),
        })
    };
    if !OUTPUT_PROJECTIONS.contains(&names::leaf(module)) {
        let norms: &[_] = if is_attention { &NORMS_BEFORE_ATTENTION } else { &NORMS_BEFORE_MLP };
        let key = |norm| names::join(names::parent(block), &format!("{norm}.weight"));
        norms.iter().find_map(|norm| shaped(&key(norm), &[cols])).into_iter().collect()
    } else if is_attention || rows == cols {
        Vec::new()
    } else {
        let siblings = catalog.names_in(block).filter(|key| names::leaf(key) == "weight");
        siblings.filter_map(|key| shaped(key, &[cols, rows])).take(2).collect()
    }
}
