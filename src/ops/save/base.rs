//! What the base model shows about an adapter that is being saved.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use crate::adapter::Member;
use crate::adapter::contents::Contents;
use crate::catalog::Catalog;
use crate::codec;
use crate::common::error::{Problems, Result, ensure, error};
use crate::container::Checkpoint;
use crate::family::gguf;
use crate::io::header::Stored;
use crate::plan::options::Options;
use crate::plan::place::layout::Conv1dPolicy;
use crate::plan::place::rename::{self, Rename};
use crate::plan::place::resolve::{Index, Resolver};
use crate::plan::place::root;
use crate::plan::planner;
use crate::plan::tying::Ties;
use crate::update::factor::matrix;
use crate::update::target::Target;

pub struct Base<'a> {
    checkpoint: &'a Checkpoint,
    catalog: &'a Catalog,
    index: Index<'a>,
    pub renames: &'a [Rename],
    pub ties: Ties,
}

impl<'a> Base<'a> {
    /// Fails unless every part of the adapter fits the model, whose dense view is `catalog`.
    pub fn new(
        checkpoint: &'a Checkpoint,
        catalog: &'a Catalog,
        members: &[Member],
        renames: &'a [Rename],
    ) -> Result<Self> {
        rename::check(renames, members)?;
        ensure!(
            gguf::stated(&checkpoint.catalog().config).is_none(),
            InvalidArgument,
            "a GGUF model does not show what other tools call its modules; give the safetensors model as the base"
        );
        // The side files are settled for all the parts together, and not here.
        let tensors = Catalog { folder: None, ..checkpoint.catalog().clone() };
        let mut problems = Problems::default();
        for member in members {
            let alone = vec![member.clone()];
            let renames = rename::used(renames, &alone);
            // Factors are saved as `[out, in]`, however this copy of the model stores its weights.
            let options =
                Options { conv1d: Conv1dPolicy::Transpose, renames, ..Options::default() };
            problems.keep(planner::plan(&options, alone, Vec::new(), &tensors));
        }
        problems.finish()?;
        let index = Index::new(catalog);
        let ties = Ties::indexed(&index);
        let index = index.with_aliases(ties.aliases(catalog));
        Ok(Self { checkpoint, catalog, index, renames, ties })
    }

    pub fn catalog(&self) -> &'a Catalog {
        self.catalog
    }

    /// The files that hold its tensors.
    pub fn paths(&self) -> BTreeSet<&Path> {
        self.checkpoint.inputs.iter().map(|path| path.as_path()).collect()
    }

    pub fn resolver(&self, adapter: &Contents) -> Result<Resolver<'_>> {
        root::resolver(&self.index, self.renames, adapter)
    }

    /// Whether a tensor that an adapter saved is only the base's own `key` again.
    pub fn holds(&self, key: &str, saved: &Stored) -> Result<bool> {
        let tied = self.ties.followers().find(|(own, _)| *own == key && !self.catalog().has(key));
        let key = tied.map_or(key, |(_, leader)| leader);
        Ok(!codec::is_scaled(self.checkpoint.catalog(), key)
            && matrix::are_equal(self.checkpoint.tensor(key)?, saved)?)
    }
}

/// The base's key for a target.
pub fn key(resolver: &Resolver, target: &Target) -> Result<Arc<str>> {
    let path = target.path();
    resolver.key(&path)?.ok_or_else(|| {
        error!(
            Unsupported,
            "{path} is not one tensor of the base, so its name cannot be translated; fuse the adapter instead"
        )
    })
}
