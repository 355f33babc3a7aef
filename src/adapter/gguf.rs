//! Opens an adapter that is one GGUF file.

use std::sync::Arc;

use super::contents::Contents;
use crate::codec::ggml;
use crate::common::dtype::DType;
use crate::common::error::{ErrorKind, Result};
use crate::io::gguf::{self, Tensor};
use crate::io::header::{Metadata, Stored};
use crate::io::input::Input;
use crate::{container, dialect};

pub fn read(input: &Arc<Input>) -> Result<Contents> {
    let (kind, path) = (ErrorKind::InvalidAdapter, input.path().display());
    let header = gguf::read(input, kind)?;
    let settings =
        dialect::gguf::settings(&header.metadata).map_err(|error| error.within(&path))?;
    let stored = container::gguf::tensors(input, &header, kind)?.into_iter();
    let tensors = stored.zip(&header.tensors).map(|((stored, _), listed)| dense(stored, listed));
    let contents = tensors
        .collect::<Result<_>>()
        .and_then(|it| Contents::read(it, &Metadata::new(), settings));
    contents.map_err(|error| error.within(&path))
}

/// Quantized factors are decoded into memory, as the executor reads factors by element.
fn dense(stored: Arc<Stored>, listed: &Tensor) -> Result<Arc<Stored>> {
    let Some(storage) = ggml::storage(listed.type_id).filter(|it| it.is_quantized()) else {
        return Ok(stored);
    };
    let values = storage.decode(&[&stored], 0..listed.shape.iter().product());
    let values = values.map_err(|error| error.within(&listed.name))?;
    let bytes = values.into_iter().flat_map(|value| (value as f32).to_le_bytes()).collect();
    let input = Arc::new(Input::in_memory(stored.input.path(), bytes));
    let (name, shape) = (stored.name.clone(), listed.shape.clone());
    Ok(Arc::new(Stored { name, dtype: DType::F32, shape, input, offset: 0 }))
}
