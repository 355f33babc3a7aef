//! The orders into which llama.cpp's converter puts a tensor's rows or columns. No shape shows them.

use crate::catalog::config::Config;
use crate::common::error::{Result, error};
use crate::io::json;

pub const HEADS: &str = "num_attention_heads";
pub const KEY_VALUE_HEADS: &str = "num_key_value_heads";
pub const LINEAR_KEY_HEADS: &str = "linear_num_key_heads";
pub const LINEAR_VALUE_HEADS: &str = "linear_num_value_heads";
/// Not a field of transformers, which states the size of one head in its place.
pub const LINEAR_VALUE_SIZE: &str = "linear_value_size";
const LINEAR_VALUE_HEAD_SIZE: &str = "linear_value_head_dim";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Order {
    /// The two halves of each query head alternate, as llama.cpp rotates neighbouring values.
    RotaryQueries,
    /// The same for each key head.
    RotaryKeys,
    /// In linear attention, the value heads of one key head lie together. They are dealt out so that
    /// the first of every key head comes first. They are the last rows of the tensor.
    ValueRows,
    /// The same for the columns.
    ValueColumns,
    /// The same for a tensor that has one row for each value head.
    ValueHeads,
}

impl Order {
    /// The axis of the tensor that is reordered.
    pub fn axis(self) -> usize {
        usize::from(self == Self::ValueColumns)
    }

    /// For each stored index along an axis of `len`, the index that it has in transformers. `config`
    /// is in transformers' terms, where a count may also be a list with one for each layer.
    pub fn sources(self, len: usize, layer: usize, config: &Config) -> Result<Vec<usize>> {
        let stated = |field: &str| {
            let value = *config.all(field).first()?;
            json::count(if value.is_array() { &value[layer] } else { value })
        };
        let sources = || match self {
            Self::RotaryQueries | Self::RotaryKeys => {
                let of_keys = self == Self::RotaryKeys && !config.all(KEY_VALUE_HEADS).is_empty();
                let size = share(len, stated(if of_keys { KEY_VALUE_HEADS } else { HEADS })?)?;
                let half = share(size, 2)?;
                Some((0..len).map(|at| at - at % size + at % 2 * half + at % size / 2).collect())
            }
            Self::ValueRows | Self::ValueColumns | Self::ValueHeads => {
                let (keys, values) = (stated(LINEAR_KEY_HEADS)?, stated(LINEAR_VALUE_HEADS)?);
                let per_key = share(values, keys)?;
                let size = if self == Self::ValueHeads {
                    1
                } else {
                    let by_total = || share(stated(LINEAR_VALUE_SIZE)?, values);
                    stated(LINEAR_VALUE_HEAD_SIZE).or_else(by_total)?
                };
                let first = len.checked_sub(values.checked_mul(size)?)?;
                let source = |at: usize| {
                    let head = at / size;
                    first + (head % keys * per_key + head / keys) * size + at % size
                };
                Some((0..first).chain((0..len - first).map(source)).collect())
            }
        };
        sources().ok_or_else(|| {
            error!(
                InvalidCheckpoint,
                "GGUF orders its {len} rows or columns by head, and the base states no numbers of heads that fit them; use a base with the model's own settings"
            )
        })
    }
}

/// The size of each of `count` equal parts of `total`, if there are such parts.
fn share(total: usize, count: usize) -> Option<usize> {
    total.checked_div(count).filter(|share| *share > 0 && share * count == total)
}
