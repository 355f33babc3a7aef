//! Turns the caller's options into the storage of each weight, and edits the config to match.

use super::Step;
use crate::catalog::Catalog;
use crate::catalog::config::for_each_level;
use crate::codec::{self, Storage};
use crate::common::dtype::DType;
use crate::common::error::{Result, ensure};

use crate::common::options;
use crate::family::gguf;
use crate::io::json::Object;

/// A format that a dense model can be [quantized](crate::Fusion::quantize) to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum QuantizedFormat {
    /// MLX's usual format, with codes of this many bits: 2, 3, 4, 5, 6 or 8.
    Affine(usize),
    /// MLX's 4-bit floats, in groups of 32.
    Mxfp4,
    /// transformers' 8-bit floats, with a scale for each tile of 128 by 128.
    Fp8,
}

/// What the caller asked the result to be stored as.
#[derive(Clone, Copy, Debug, Default)]
pub struct Request {
    pub dtype: Option<DType>,
    pub dequantize: bool,
    pub bits: Option<usize>,
    /// The share of extra bytes that may be spent on wider codes.
    pub max_growth: Option<f64>,
    pub quantize: Option<QuantizedFormat>,
    pub group_size: Option<usize>,
}

impl Request {
    /// Refuses options that contradict each other or do not suit the base.
    pub fn check(self, catalog: &Catalog) -> Result<()> {
        let is_quantized = || codec::has_quantized(catalog);
        self.check_quantize()?;
        if let Some(dtype) = self.dtype {
            ensure!(
                dtype.is_real(),
                InvalidArgument,
                "the result cannot be {dtype}; choose F32, F16 or BF16"
            );
            ensure!(
                self.dequantize || !is_quantized(),
                InvalidArgument,
                "the base is quantized, so a dtype needs {} too",
                options::dequantize()
            );
        }
        if let Some(bits) = self.bits {
            ensure!(
                !self.dequantize,
                InvalidArgument,
                "a result cannot be both dequantized and of {bits} bits"
            );
            codec::check_width(bits)?;
            ensure!(
                is_quantized(),
                InvalidArgument,
                "the base is not quantized, so there is no width to change; pass {} in the place of {}",
                options::quantize_to(bits),
                options::bits()
            );
        }
        if let Some(share) = self.max_growth {
            ensure!(
                (0.0..=1.0).contains(&share),
                InvalidArgument,
                "the share to grow by is {share}, and must be from 0 to 1"
            );
            ensure!(
                !self.dequantize && self.bits.is_none(),
                InvalidArgument,
                "{} chooses the widths, so it cannot go with {}; drop one of them",
                options::max_growth(),
                if self.dequantize { options::dequantize() } else { options::bits() }
            );
            ensure!(
                is_quantized(),
                InvalidArgument,
                "the base is not quantized, so there is no code to widen; drop {}",
                options::max_growth()
            );
        }
        if self.dequantize || self.quantize.is_some() {
            codec::check_can_dequantize(catalog)?;
        }
        Ok(())
    }

    fn check_quantize(self) -> Result<()> {
        let (quantize, group_size) = (options::quantize(), options::group_size());
        ensure!(
            self.quantize.is_none()
                || !(self.dequantize || self.bits.is_some() || self.max_growth.is_some()),
            InvalidArgument,
            "{quantize} is for a dense base, and {}, {} and {} are for a quantized one; drop those that do not suit the base",
            options::dequantize(),
            options::bits(),
            options::max_growth()
        );
        if let Some(QuantizedFormat::Affine(bits)) = self.quantize {
            let format = codec::affine(bits, self.group_size, DType::F32);
            // Every size of group divides a row of no values, so this checks the format alone.
            return format.check(0);
        }
        ensure!(
            self.group_size.is_none(),
            InvalidArgument,
            "only MLX's affine formats, as with {}, have a choice of group size; drop {group_size}",
            options::quantize_to(4)
        );
        Ok(())
    }

    /// The request as it applies to one tensor. Some of a GGUF model's have to stay F32.
    pub fn for_tensor(self, catalog: &Catalog, key: &str) -> Self {
        let is_pinned = self.dtype.is_some()
            && gguf::stated(&catalog.config).is_some()
            && catalog
                .describe(key)
                .is_ok_and(|(dtype, shape)| dtype == DType::F32 && gguf::needs_f32(key, shape));
        Self { dtype: self.dtype.filter(|_| !is_pinned), ..self }
    }

    /// The storage in the result of a weight that the base stores as `from`. `is_touched` says
    /// whether an adapter changes the weight.
    pub fn storage(self, from: Storage, is_touched: bool) -> Result<Storage> {
        if from.real().is_real() && (self.dequantize || self.dtype.is_some()) {
            Ok(Storage::dense(self.dtype.unwrap_or(from.real())))
        } else if is_touched {
            from.updated(self.bits)
        } else {
            Ok(from)
        }
    }

    /// Edits the config to match the steps, and adds a line to `changes` for each edit.
    pub fn record(self, steps: &[Step], fields: &mut Object, changes: &mut Vec<String>) {
        for_each_level(fields, "", &mut |level, fields| {
            if self.dequantize {
                codec::config::remove(level, fields, changes);
            } else {
                let weights = steps.iter().map(|step| (&*step.name, step.to));
                codec::config::record(weights, level, fields, changes);
            }
            if let Some(dtype) = self.dtype {
                codec::config::set_dtype(dtype, level, fields, changes);
            }
        });
    }
}
