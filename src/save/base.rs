//! What the base model shows about an adapter that is being saved.

use std::collections::BTreeSet;
use std::path::Path;

use crate::adapter::matrix;
use crate::adapter::update::Target;
use crate::error::{Problems, Result, error};
use crate::format::header::Stored;
use crate::plan::resolve::Resolver;
use crate::plan::tying::Ends;
use crate::{Adapter, Catalog, Checkpoint, Conv1dPolicy, Fusion};

pub struct Base<'a> {
    checkpoint: &'a Checkpoint,
    pub ends: Option<Ends>,
}

impl<'a> Base<'a> {
    /// Fails unless every part of the adapter fits the model.
    pub fn new(checkpoint: &'a Checkpoint, adapter: &Adapter) -> Result<Self> {
        let mut problems = Problems::default();
        for member in adapter.members.iter() {
            // Factors are saved as `[out, in]`, however this copy of the model stores its weights.
            let fusion = Fusion::new().conv1d(Conv1dPolicy::Transpose);
            let alone = Adapter::of_members(vec![member.clone()]);
            problems.keep(fusion.adapter(&alone, 1.0).plan(checkpoint.catalog()));
        }
        problems.finish()?;
        Ok(Self { checkpoint, ends: Ends::of(checkpoint.catalog()) })
    }

    pub fn catalog(&self) -> &'a Catalog {
        self.checkpoint.catalog()
    }

    /// The files that hold its tensors.
    pub fn paths(&self) -> BTreeSet<&Path> {
        let tensors = self.catalog().names().filter_map(|name| self.checkpoint.tensor(name).ok());
        tensors.map(|tensor| tensor.input.path()).collect()
    }

    pub fn resolver(&self) -> Resolver<'_> {
        Resolver::new(self.catalog(), self.ends.iter().flat_map(Ends::aliases))
    }

    /// Whether a tensor that an adapter saved is only the base's own `key` again.
    pub fn holds(&self, key: &str, saved: &Stored) -> Result<bool> {
        let tied = self.ends.as_ref().filter(|ends| ends.head == key && !self.catalog().has(key));
        let own = self.checkpoint.tensor(tied.map_or(key, |ends| &ends.embedding))?;
        matrix::are_equal(own, saved)
    }
}

/// The base's key for a target.
pub fn key(resolver: &Resolver, target: &Target) -> Result<String> {
    let path = target.path();
    resolver.tensor(&path)?.ok_or_else(|| {
        error!(
            Unsupported,
            "{path} is not one tensor of the base, so its name cannot be translated; fuse the adapter instead"
        )
    })
}
