//! MLX's formats, on the layers that `mlx_lm.convert -q` chooses.
//!
//! The tensors keep the base's names and form, and mlx-lm converts them when it loads the result.

use super::tool::Tool;
use crate::catalog::{Catalog, Form};
use crate::codec::{self, Storage};
use crate::common::dtype::DType;
use crate::common::error::{Result, bail};
use crate::common::options;
use crate::family::quantizing::{MlxFamily, PRECISE};
use crate::io::json::Object;
use crate::plan::place::form::form_of;
use crate::plan::step::Step;
use crate::plan::step::request::{QuantizedFormat, Request};

pub struct MlxLm {
    family: &'static MlxFamily,
    request: Request,
}

impl MlxLm {
    pub fn new(request: Request, catalog: &Catalog) -> Result<Self> {
        let (model_type, option) = (catalog.model_type().unwrap_or_default(), options::quantize());
        let Some(family) = MlxFamily::of(model_type) else {
            bail!(
                Unsupported,
                "lorafuse does not know which layers mlx-lm quantizes in a model of the type {model_type}; drop {option}, and if mlx-lm has that type, run mlx_lm.convert -q on the result"
            )
        };
        if form_of(catalog) != Some(Form::Mlx)
            && let Some(key) = catalog.names().find(|key| (family.needs_conversion)(key))
        {
            bail!(
                Unsupported,
                "mlx-lm has to convert this model's weights, such as {key}, before they are quantized; drop {option} and run mlx_lm.convert -q on the result, or convert the base without -q and fuse into that"
            )
        }
        Ok(Self { family, request })
    }

    /// The format of most layers, for weights of the type `real`.
    fn usual(&self, real: DType) -> Storage {
        match self.request.quantize {
            Some(QuantizedFormat::Affine(bits)) => {
                codec::affine(bits, self.request.group_size, real)
            }
            _ => codec::MXFP4,
        }
    }
}

impl Tool for MlxLm {
    fn storage(&self, step: &Step) -> Option<Storage> {
        let (real, &cols) = (step.to.real(), step.shape.last()?);
        let usual = self.family.takes(&step.name, &step.shape).then(|| self.usual(real))?;
        // mlx-lm first sees whether the usual format would fit.
        let is_precise = self.family.is_precise(&step.name) && usual.check(cols).is_ok();
        Some(if is_precise { codec::affine(PRECISE.0, Some(PRECISE.1), real) } else { usual })
    }

    fn fits(&self, storage: Storage, shape: &[usize]) -> bool {
        shape.last().is_some_and(|cols| storage.check(*cols).is_ok())
    }

    /// It drops the head's codes when it loads them, and then fails at their scales.
    fn drops_tied_head(&self) -> bool {
        true
    }

    fn describe(&self, steps: &[Step]) -> Object {
        let mut description = codec::mlx_description(self.usual(DType::F32));
        for step in steps {
            step.to.record(&step.name, &mut description);
        }
        ["quantization", "quantization_config"]
            .map(|field| (field.to_owned(), description.clone()))
            .into_iter()
            .collect()
    }
}
