//! A caller's limit on the modules that adapters may change.

use std::fmt;
use std::sync::Arc;

use crate::common::error::{Problems, error};
use crate::common::names;

#[derive(Clone)]
pub struct Allowed(pub Arc<dyn Fn(&str) -> bool + Send + Sync>);

impl Allowed {
    /// Refuses each of these changed tensors whose module does not pass the caller's test.
    pub fn check<'a>(&self, changed: impl Iterator<Item = &'a str>, problems: &mut Problems) {
        for key in changed.filter(|key| !(self.0)(names::parent(key))) {
            let error = error!(
                Limit,
                "the adapter changes {key}, and adapters are not allowed to change that module here; use one that leaves it alone"
            );
            problems.push(error.about(key));
        }
    }
}

impl fmt::Debug for Allowed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Allowed(by name)")
    }
}
