//! The columns that are rounded most exactly are found by GGUF's names too.

use lorafuse::{Adapter, Fusion};

use super::*;

const COLUMN: usize = 40;

/// The squared error in `COLUMN` of a Q8_0 projection, when `times` scales the row of `producer`
/// that makes that column's input.
fn error(producer: &str, times: f64, [module, stored]: [&str; 2]) -> f64 {
    let (mut base, mut random) = (Gguf::new("qwen2", &[("block_count", 1)]), Random(3));
    let shapes: [(_, &[_]); 6] = [
        ("attn_norm", &[256]),
        ("attn_v", &[256, 256]),
        ("ffn_norm", &[256]),
        ("ffn_gate", &[320, 256]),
        ("ffn_up", &[320, 256]),
        ("ffn_down", &[256, 320]),
    ];
    for (name, shape) in shapes {
        let mut values = random.array(shape, 1.0);
        let is_norm = shape.len() == 1;
        if is_norm {
            values.values.fill(1.0);
        }
        if name == producer {
            let row = values.values.chunks_mut(if is_norm { 1 } else { shape[1] }).nth(COLUMN);
            row.unwrap().iter_mut().for_each(|value| *value *= times);
        }
        let tensor = if is_norm { Stored::f32(&values) } else { Stored::q8_0(&values) };
        base.tensors.insert(format!("blk.0.{name}.weight"), tensor);
    }
    let (key, mut draft) =
        (format!("blk.0.{stored}.weight"), Draft::peft(json!({"lora_alpha": 2})));
    let before = base.get(&key);
    let update = draft.linear(&format!("model.layers.0.{module}"), [before.rows(), before.cols()]);
    // No value moves by more than a fifth of a step.
    let scale = 0.2 / 126.0 / update.values.iter().fold(0.0, |most, it| it.abs().max(most));
    let folder = draft.save();
    let fusion = Fusion::new().adapter(&Adapter::open(&folder).unwrap(), scale);
    let off = base.fuse_with(fusion).unwrap().0.get(&key).plus(-1.0, &before).plus(-scale, &update);
    (0..off.rows()).map(|row| off.at(row, COLUMN).powi(2)).sum()
}

#[test]
fn a_column_that_may_meet_large_inputs_gets_its_update_far_more_exactly() {
    let cases = [
        ("attn_norm", ["self_attn.v_proj", "attn_v"]),
        ("ffn_norm", ["mlp.up_proj", "ffn_up"]),
        ("ffn_gate", ["mlp.down_proj", "ffn_down"]),
        ("ffn_up", ["mlp.down_proj", "ffn_down"]),
    ];
    for (producer, projection) in cases {
        let [usual, large] = [1.0, 4.0].map(|times| error(producer, times, projection));
        assert!(large * 10.0 < usual, "{producer}: {large} against {usual}");
    }
}
