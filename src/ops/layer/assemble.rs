//! Makes an adapter of layers that the caller holds.
//!
//! The layers are written in a dialect, in memory, and read again. So they pass every check that a
//! file does, and the adapter acts like one that the dialect's tool saved.

use std::sync::Arc;

use super::Layer;
use crate::adapter::contents::Contents;
use crate::adapter::{self, ReadOptions};
use crate::common::dtype::DType;
use crate::common::error::{Result, ensure, error};
use crate::dialect::Dialect;
use crate::dialect::writing::{self, Factors, Gathered, Piece};
use crate::family::roles;
use crate::io::header::{self, Stored};
use crate::io::input::Input;
use crate::io::json;
use crate::mlx::Tensor;
use crate::update::factor::matrix::Matrix;
use crate::update::factor::pair::Pair;
use crate::update::factor::sum::Summand;

pub fn assemble(
    layers: impl Iterator<Item = (String, Layer)>,
    dialect: Dialect,
) -> Result<Contents> {
    let mut gathered = Gathered::default();
    for (module, layer) in layers {
        ensure!(
            !gathered.factors.contains_key(&module),
            InvalidArgument,
            "{module} is given two layers; to add both, blend two adapters"
        );
        ensure!(
            !module.is_empty() && !module.ends_with(".weight"),
            InvalidArgument,
            "{module:?} is not the path of a module; give a weight's name without its .weight"
        );
        let factors = factors(&module, &layer);
        gathered.factors.insert(module, factors);
    }
    ensure!(!gathered.factors.is_empty(), InvalidArgument, "an adapter needs at least one layer");
    gathered.choose_scale(dialect);

    let describe_files = dialect.spec().write.ok_or_else(|| {
        error!(
            InvalidArgument,
            "an adapter for {dialect} follows its base; make it in another dialect, and save it with that base"
        )
    })?;
    let files = describe_files(&gathered);
    let parts: Vec<_> = files.pieces.iter().flat_map(Piece::parts).cloned().collect();
    let mut weights = header::write(&files.metadata, &parts, None);
    for piece in &files.pieces {
        piece.write(gathered.scale, &mut |bytes| {
            weights.extend_from_slice(bytes);
            Ok(())
        })?;
    }
    adapter::from_bytes(&weights, Some(&json::to_text(&files.config)), &ReadOptions::new())
}

fn factors(module: &str, layer: &Layer) -> Factors {
    let matrix = |role: &str, tensor: &Tensor| {
        let name = format!("the factor {role} of {module}");
        let input = Arc::new(Input::in_memory(&name, tensor.bytes().into()));
        let (name, shape) = (name.into(), tensor.shape().into());
        Matrix::of(&Arc::new(Stored { name, dtype: DType::F32, shape, input, offset: 0 }))
    };
    let pair = Pair::new(matrix("B", layer.b_transposed()).t(), matrix("A", layer.a()));
    // For an embedding, a `Layer` counts the tokens as its outputs. PEFT and mlx-lm count them as
    // its inputs.
    let (kind, pair) = if roles::is_embedding(module) {
        (writing::Layer::Embedding, pair.t())
    } else {
        (writing::Layer::Linear, pair)
    };
    let sums = vec![vec![Summand { pair, scale: layer.scale().into() }]];
    Factors { layer: kind, sums, magnitudes: None }
}
