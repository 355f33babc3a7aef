//! Finds the weights that produce a projection's inputs, and so decide how large each input is.
//!
//! They only help to choose the columns that are rounded most exactly. A wrong guess therefore adds
//! a little noise, and never biases the result.

use super::Step;
use crate::catalog::Catalog;
use crate::codec::describe;
use crate::common::{limits, names};
use crate::family::gguf::{self, Producers};
use crate::family::layers;

/// Steps that read the weights upstream of this step's. For `down_proj` those are `gate_proj` and
/// `up_proj`. For a projection that begins attention or an MLP, it is the norm before it.
pub fn of(catalog: &Catalog, step: &Step) -> Vec<Step> {
    let (&[rows, cols], module) = (&step.shape[..], names::parent(&step.name)) else {
        return Vec::new();
    };
    let block = names::parent(module);
    let named = |parent: &str, name: &str, shape: &[usize]| {
        reading(catalog, &names::join(parent, &format!("{name}.weight")), shape)
    };
    let first_norm = |parent: &str, norms: &[&str]| {
        Vec::from_iter(norms.iter().find_map(|norm| named(parent, norm, &[cols])))
    };
    match gguf::producers(names::leaf(module)) {
        Some(Producers::Norm(norms)) => first_norm(block, norms),
        Some(Producers::Projections(all)) => {
            all.iter().filter_map(|name| named(block, name, &[cols, rows])).collect()
        }
        None if !layers::is_output_projection(module) => {
            first_norm(names::parent(block), layers::norms_before(block))
        }
        None if layers::is_attention(block) || rows == cols => Vec::new(),
        None => {
            let siblings = catalog.names_in(block).filter(|key| names::leaf(key) == "weight");
            siblings.filter_map(|key| reading(catalog, key, &[cols, rows])).take(2).collect()
        }
    }
}

/// `None` unless the base has the weight, in this shape and in a format that can be decoded.
fn reading(catalog: &Catalog, key: &str, wanted: &[usize]) -> Option<Step> {
    let (from, shape) = describe(catalog, key).ok()?;
    let cols = wanted.get(1).copied().unwrap_or(1);
    (*shape == *wanted && from.check(cols).is_ok() && cols <= limits::ROW_LENGTH)
        .then(|| Step::reading(catalog.shared(key), from, shape, cols))
}
