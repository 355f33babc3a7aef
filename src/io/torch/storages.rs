//! Turns the views in a pickle into tensors of a file.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use super::pickle::{View, truncated};
use crate::common::error::{Result, ensure};
use crate::common::limits;
use crate::io::header::Stored;
use crate::io::input::Input;
use crate::io::strided::Strided;

/// `find` says where in the input a storage is. Equal views get the same input and offset.
pub fn tensors(
    input: &Arc<Input>,
    views: Vec<(&str, View)>,
    find: impl Fn(&str) -> Result<Range<u64>>,
) -> Result<Vec<Arc<Stored>>> {
    let (mut tensors, mut seen, mut gathered) = (Vec::new(), HashSet::new(), HashMap::new());
    let mut allowance = input.len().saturating_mul(limits::PICKLE_COPIES);
    for (name, view) in views {
        if !seen.insert(name) {
            return Err(truncated(format_args!("the entry {name} is repeated")));
        }
        let (storage, size) = (find(view.storage)?, view.dtype.bits() / 8);
        let fits = end(&view).is_some_and(|end| end <= (storage.end - storage.start) / size as u64)
            && view.shape.iter().all(|length| *length <= limits::AXIS_LENGTH);
        // An axis of length zero hides the others from the count of bytes, but not from later products.
        let padded: Vec<_> = view.shape.iter().map(|length| *length.max(&1)).collect();
        if !fits || view.dtype.bytes_for(&padded).is_none() {
            return Err(truncated(format_args!("{name} reaches past its storage")));
        }
        let first = storage.start + (view.offset * size) as u64;
        let strided = (!view.shape.contains(&0))
            .then(|| Strided::new(first, size, &view.shape, &view.strides));
        let (input, offset) = match strided.filter(|it| !it.is_contiguous()) {
            None => (input.clone(), first),
            Some(strided) => {
                ensure!(
                    strided.len() <= allowance,
                    Limit,
                    "its strided tensors are past the limit of {} times its size; make them contiguous before saving",
                    limits::PICKLE_COPIES
                );
                allowance -= strided.len();
                let new = |strided: &Strided| Arc::new(Input::view(input, strided.clone()));
                (gathered.entry(strided).or_insert_with_key(new).clone(), 0)
            }
        };
        let (name, dtype, shape) = (name.into(), view.dtype, view.shape.into());
        tensors.push(Arc::new(Stored { name, dtype, shape, input, offset }));
    }
    Ok(tensors)
}

/// How many elements a view's storage must have.
fn end(view: &View) -> Option<u64> {
    if view.shape.contains(&0) {
        return Some(view.offset as u64);
    }
    let reach = |end: usize, (length, stride): (&usize, &usize)| {
        end.checked_add((length - 1).checked_mul(*stride)?)
    };
    let mut axes = view.shape.iter().zip(&view.strides);
    axes.try_fold(view.offset.checked_add(1)?, reach).map(|end| end as u64)
}
