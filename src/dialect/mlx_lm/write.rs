//! An adapter in mlx-lm's format, which has one rank and one scale for all modules.

use serde_json::json;

use crate::dialect::writing::{Factors, Files, Gathered, Layer, Orient, Piece, f32_part};

pub fn files(gathered: &Gathered) -> Files<'_> {
    let rank = gathered.highest_rank();
    // Keys from the root name exactly the modules that have factors, in whichever layers they are.
    let keys: Vec<_> = gathered.factors.keys().collect();
    let fields = [
        ("fine_tune_type", json!(if gathered.is_dora() { "dora" } else { "lora" })),
        ("model", json!(gathered.base_model)),
        ("num_layers", json!(-1)),
        (
            "lora_parameters",
            json!({"rank": rank, "scale": gathered.scale, "dropout": 0.0, "keys": keys}),
        ),
    ];
    let pieces = gathered.factors.iter().map(|(module, factors)| piece(module, factors, rank));
    Files {
        metadata: [("format".into(), "mlx".into())].into(),
        config: fields.into_iter().map(|(name, value)| (name.into(), value)).collect(),
        pieces: pieces.collect(),
    }
}

fn piece<'a>(module: &str, factors: &'a Factors, rank: usize) -> Piece<'a> {
    let (count, [outputs, inputs]) = (factors.sums.len(), factors.shape());
    let (a, b, orient): (_, _, Orient) = if factors.layer == Layer::Experts {
        (vec![count, rank, inputs], vec![count, outputs, rank], |a, b| Ok([a, b.transposed()?]))
    } else {
        (vec![inputs, rank], vec![rank, outputs], |a, b| Ok([a.transposed()?, b]))
    };
    let part = |role, shape| f32_part(format!("{module}.{role}"), shape);
    let mut parts = vec![part("lora_a", a), part("lora_b", b)];
    parts.extend(factors.magnitudes.iter().map(|magnitudes| part("m", vec![magnitudes.cols])));
    Piece::Factors { factors, parts, rank, orient }
}
