//! Quantizes the result of fusing into a dense base: chooses the weights, and says so in the config.
//!
//! Each file here follows the tool that a format belongs to.

mod mlx_lm;
mod tool;
mod transformers;

use super::step::Step;
use super::step::request::{QuantizedFormat, Request};
use super::tying::Ties;
use super::tying::settle::Outcome;
use crate::catalog::Catalog;
use crate::codec;
use crate::common::error::{Result, ensure};
use crate::common::{limits, options};
use crate::family::diffusion;
use crate::io::json::Object;
use tool::Tool;

/// What quantizing adds to a plan, beside the formats of its steps.
#[derive(Default)]
pub struct Quantized {
    fields: Object,
    /// The base's tensors that the result does without.
    pub left_out: Vec<String>,
    pub warning: Option<String>,
}

impl Quantized {
    /// Edits the config, and adds a line to `changes` for each edit.
    pub fn record(&self, fields: &mut Object, changes: &mut Vec<String>) {
        changes.extend(self.fields.keys().map(|field| format!("{field} added")));
        fields.extend(self.fields.clone());
    }
}

/// Gives the steps the format that the request asks for, if it asks for one. `owns` says which
/// tensors the result has.
pub fn apply(
    request: Request,
    catalog: &Catalog,
    steps: &mut Vec<Step>,
    tying: &mut Outcome,
    owns: &dyn Fn(&str) -> bool,
) -> Result<Quantized> {
    let Some(format) = request.quantize else { return Ok(Quantized::default()) };
    check_base(catalog)?;
    let tool: &dyn Tool = match format {
        QuantizedFormat::Affine(_) | QuantizedFormat::Mxfp4 => {
            &mlx_lm::MlxLm::new(request, catalog)?
        }
        QuantizedFormat::Fp8 => &transformers::FineGrainedFp8::new(catalog)?,
    };
    let tied = (tool.drops_tied_head() && !tying.is_untied).then(|| stored_twice(catalog));
    let tied = tied.flatten().filter(|pair| pair.iter().all(|key| owns(key)));
    let left_out = Vec::from_iter(tied.clone().map(|[_, head]| head));
    steps.retain(|step| !left_out.iter().any(|key| **key == *step.name));
    tying.equal.extend(tied);

    let mut misfits = Vec::new();
    for step in steps.iter_mut().filter(|step| step.to.real().is_real() && step.rows() > 0) {
        let (Some(storage), Some(&cols)) = (tool.storage(step), step.shape.last()) else {
            continue;
        };
        // An update that treats a weight as a convolution has longer rows than the groups lie in.
        let has_rows = cols <= limits::ROW_LENGTH && (step.edits.is_empty() || step.cols == cols);
        if has_rows && tool.fits(storage, &step.shape) {
            (step.to, step.cols) = (storage, cols);
        } else if owns(&step.name) {
            misfits.push((step.name.clone(), step.shape.clone(), storage));
        }
    }
    let warning = misfits.first().map(|(key, shape, storage)| {
        format!(
            "{} of the weights stay dense, as their shapes do not suit {storage}; one is {key}, which is {shape:?}",
            misfits.len()
        )
    });
    ensure!(
        !catalog.is_whole || steps.iter().any(|step| step.to.is_quantized()) || warning.is_none(),
        Unsupported,
        "nothing would be quantized: {}; choose a format whose groups divide the rows, or drop {}",
        warning.unwrap_or_default(),
        options::quantize()
    );
    Ok(Quantized { fields: tool.describe(steps), left_out, warning })
}

/// Refuses a base that is not a dense model with a config.
fn check_base(catalog: &Catalog) -> Result<()> {
    let option = options::quantize();
    ensure!(
        !diffusion::is_model(catalog),
        Unsupported,
        "{option} knows the layers of language models only; drop it, and quantize the result with the tool that is to load it"
    );
    let is_unstated = |field: &&str| catalog.config.all(field).is_empty();
    ensure!(
        catalog.config.metadata().is_none(),
        InvalidArgument,
        "a GGUF model keeps its own types; drop {option}, and for other types run llama-quantize on the result"
    );
    ensure!(
        !codec::has_quantized(catalog)
            && ["quantization", "quantization_config"].iter().all(is_unstated),
        InvalidArgument,
        "the base is already quantized, and {option} needs a dense one; drop it to keep the base's format, or use the dense model"
    );
    ensure!(
        catalog.config.fields()?.is_some() && catalog.model_type().is_some(),
        InvalidCheckpoint,
        "the base has no config.json with a model_type, which {option} needs to choose the layers; use the config that came with the weights"
    );
    Ok(())
}

/// The embedding and the head, if they are tied and the base stores both.
fn stored_twice(catalog: &Catalog) -> Option<[String; 2]> {
    let pair = Ties::of(catalog).embeddings.filter(|it| it.is_tied == Some(true))?;
    Some([pair.embedding, pair.head]).filter(|keys| keys.iter().all(|key| catalog.has(key)))
}
