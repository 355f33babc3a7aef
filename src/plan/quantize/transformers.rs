//! FP8, on the layers that transformers' `FineGrainedFP8Config` chooses.

use std::collections::BTreeSet;

use serde_json::json;

use super::tool::Tool;
use crate::catalog::{Catalog, Form};
use crate::codec::{self, Storage};
use crate::common::error::{Result, bail, ensure};
use crate::common::{names, options};
use crate::family::quantizing::{FP8_TYPES, HEAD, is_fp8_layer};
use crate::family::{experts, roles};
use crate::io::json::Object;
use crate::plan::place::form::form_of;
use crate::plan::step::Step;

/// The rows and the columns that share a scale.
const TILE: usize = 128;

pub struct FineGrainedFp8;

impl FineGrainedFp8 {
    pub fn new(catalog: &Catalog) -> Result<Self> {
        let (model_type, option) = (catalog.model_type().unwrap_or_default(), options::quantize());
        let remedy = format!("drop {option}, and load the result with FineGrainedFP8Config");
        ensure!(
            FP8_TYPES.contains(&model_type),
            Unsupported,
            "lorafuse does not know which layers transformers quantizes in a model of the type {model_type}; {remedy}"
        );
        ensure!(
            form_of(catalog) != Some(Form::Mlx),
            Unsupported,
            "FP8 is for transformers, and this base was converted for mlx-lm; use the original model, or pass {}",
            options::quantize_to(8)
        );
        let is_stack = |key: &&str| names::leaf(names::parent(key)) == experts::LIST;
        if let Some(key) = catalog.names().find(is_stack) {
            bail!(
                Unsupported,
                "{key} is a stack of experts, which lorafuse cannot write as FP8; {remedy}"
            )
        }
        Ok(Self)
    }
}

/// The module whose weight this is, and the weight's shape, if it is a matrix.
fn matrix(step: &Step) -> Option<(&str, [usize; 2])> {
    step.name.strip_suffix(".weight").zip(step.shape[..].try_into().ok())
}

impl Tool for FineGrainedFp8 {
    fn storage(&self, step: &Step) -> Option<Storage> {
        let (_, shape) = matrix(step).filter(|(module, _)| is_fp8_layer(module))?;
        Some(codec::fp8_blocks(step.to.real(), shape))
    }

    /// transformers quantizes no weight with a short tile, and cannot decode one on a CPU.
    fn fits(&self, _storage: Storage, shape: &[usize]) -> bool {
        shape.iter().all(|length| length.is_multiple_of(TILE))
    }

    fn drops_tied_head(&self) -> bool {
        false
    }

    /// transformers expects FP8 in every linear layer that the config does not name.
    fn describe(&self, steps: &[Step]) -> Object {
        let dense = steps.iter().filter(|step| !step.to.is_quantized()).filter_map(matrix);
        let layers = dense.map(|(module, _)| module).filter(|it| !roles::is_embedding(it));
        let skipped: BTreeSet<_> = layers.map(module_in_memory).chain([HEAD]).collect();
        let description = json!({
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": [TILE, TILE],
            "modules_to_not_convert": skipped,
        });
        Object::from_iter([("quantization_config".into(), description)])
    }
}

/// transformers holds all the experts of a layer in one module.
fn module_in_memory(module: &str) -> &str {
    let list = names::parent(names::parent(module));
    if names::leaf(list) == experts::LIST { list } else { module }
}
