//! Metadata that is being changed, with an account of each change.

use crate::common::error::printable;
use crate::io::gguf::metadata::{Metadata, Value};

#[derive(Default)]
pub struct Editor {
    pub metadata: Metadata,
    pub changes: Vec<String>,
    pub warnings: Vec<String>,
}

impl Editor {
    /// Sets a count, unless it is already so in whichever type. `why` follows it in the report.
    pub fn set_count(&mut self, key: &str, count: usize, why: &str) {
        if self.metadata.count(key) != Some(count as u64) {
            self.metadata.set(key, Value::of_u32(count as u32));
            self.changes.push(printable(&format!("{key} = {count}{why}")));
        }
    }
}
