//! What quantizing asks of the tool that a format belongs to.

use crate::codec::Storage;
use crate::io::json::Object;
use crate::plan::step::Step;

/// How one tool quantizes one model.
pub trait Tool {
    /// The format of a dense step's result, or `None` if the tool does not take such a layer.
    fn storage(&self, step: &Step) -> Option<Storage>;

    /// Whether the tool can store a weight of this shape in the format that it chose.
    fn fits(&self, storage: Storage, shape: &[usize]) -> bool;

    /// Whether the tool stores a head only if it is not tied.
    fn drops_tied_head(&self) -> bool;

    /// The config's new fields.
    fn describe(&self, steps: &[Step]) -> Object;
}
