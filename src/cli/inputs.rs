//! From arguments to an open checkpoint and a fusion.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use lorafuse::{Adapter, Catalog, Conv1d, DType, Fusion, ReadOptions, Result, Split, Stage};

use super::args::{self, InputArgs, ResultArgs};

/// Splits `PATH:SCALE`. A path that exists as it stands has no scale, whatever it looks like.
fn split_scale(argument: &OsStr) -> (&Path, f64) {
    let bytes = argument.as_bytes();
    let split = bytes.iter().rposition(|byte| *byte == b':').and_then(|at| {
        Some((
            Path::new(OsStr::from_bytes(&bytes[..at])),
            str::from_utf8(&bytes[at + 1..]).ok()?.parse().ok()?,
        ))
    });
    split.filter(|_| !Path::new(argument).exists()).unwrap_or((Path::new(argument), 1.0))
}

impl InputArgs {
    pub fn fusion(&self) -> Result<Fusion> {
        let options = self
            .ignore_config_field
            .iter()
            .fold(ReadOptions::new(), ReadOptions::ignore_config_field);
        let mut fusion = Fusion::new().conv1d(match self.conv1d {
            args::Conv1d::Auto => Conv1d::Auto,
            args::Conv1d::Refuse => Conv1d::Refuse,
            args::Conv1d::Transpose => Conv1d::Transpose,
        });
        for argument in &self.adapter {
            let (path, scale) = split_scale(argument);
            fusion = fusion.adapter(&Adapter::open_with(path, &options)?, scale);
        }
        Ok(fusion)
    }
}

impl ResultArgs {
    pub fn stage(&self, catalog: &Catalog) -> Result<Option<Stage>> {
        let split = self
            .stage
            .map(|(index, count)| Stage::split(catalog, index, count, Split::Even))
            .transpose()?;
        Ok(split.or(self.layers.clone().map(Stage::layers)))
    }

    pub fn apply(&self, mut fusion: Fusion, catalog: &Catalog) -> Result<Fusion> {
        if let Some(dtype) = self.dtype {
            fusion = fusion.dtype(match dtype {
                args::Dtype::F32 => DType::F32,
                args::Dtype::F16 => DType::F16,
                args::Dtype::Bf16 => DType::BF16,
            });
        }
        if let Some(bits) = self.bits {
            fusion = fusion.bits(bits);
        }
        if let Some(stage) = self.stage(catalog)? {
            fusion = fusion.stage(stage);
        }
        Ok(fusion.dequantize(self.dequantize))
    }
}
