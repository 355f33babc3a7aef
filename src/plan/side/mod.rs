//! The side files of a result: the base's, and in their place those that were saved with an adapter.
//!
//! Every file beside an adapter is used, is known to be training state, or is named to the user.

pub mod arguments;
mod choice;
pub mod settings;
pub mod tokenizer;
pub mod unused;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::adapter::Member;
use crate::catalog::{Catalog, config};
use crate::common::error::{Error, ErrorKind, Problems, Result};
use crate::container::damage;
use crate::container::output::{Content, SideFiles};
use crate::container::tokenizer::{ENCODING, Tokenizer};
use tokenizer::Candidates;

#[derive(Default)]
pub struct Side {
    /// The files that loaders read. An export adds the base's others, such as its licence.
    pub files: SideFiles,
    pub base_tokenizer: Arc<Tokenizer>,
    /// The result's tokenizer, unless its files are the base's.
    pub new_tokenizer: Option<Arc<Tokenizer>>,
    /// The tokenizer whose chat template the result has, unless that is the base's.
    pub template: Option<Arc<Tokenizer>>,
    /// Files of the base that would be untrue of the result, if it has them.
    pub stale: Vec<PathBuf>,
    /// Why the files cannot be written, such as a conflict between two tokenizers. The tensors are
    /// right all the same, so a fusion in memory only warns of it.
    pub refusal: Option<Error>,
}

impl Side {
    /// The side files of a fused model. `tokenizer` is the one that the user chose.
    pub fn of_model(members: &[Member], tokenizer: Option<&Path>, base: &Catalog) -> Result<Self> {
        let root = base.folder.as_deref();
        let mut side = Self {
            files: root.map(SideFiles::loaded_from).unwrap_or_default(),
            base_tokenizer: Arc::new(root.map(Tokenizer::in_folder).unwrap_or_default()),
            ..Self::default()
        };
        let mut problems = Problems::default();
        problems.keep(side.add_unused(members, Some(base)));
        let candidates = problems.keep(Candidates::of(members, tokenizer));
        let taken = candidates.map_or(Ok(()), |candidates| side.add_tokenizer(&candidates));
        let is_wanted = |relative: &Path| relative != Path::new(config::FILE);
        let mut of_files = Problems::default();
        of_files.keep(taken);
        of_files.keep(settings::apply(members, is_wanted, root, &mut side.files));
        side.refusal = of_files.finish().err();
        side.files.warnings.extend(side.refusal.as_ref().map(Error::marked));
        problems.finish()?;
        side.check_files_of_base();
        let tokenizer = side.new_tokenizer.as_ref().unwrap_or(&side.base_tokenizer);
        side.files.warnings.extend(arguments::warnings(members, tokenizer));
        Ok(side)
    }

    /// The side files of an adapter that is saved. The base only shows which of them training changed.
    pub fn of_adapter(
        members: &[Member],
        tokenizer: Option<&Path>,
        base: Option<&Catalog>,
    ) -> Result<SideFiles> {
        let root = base.and_then(|base| base.folder.as_deref());
        let mut side = Self::default();
        side.add_unused(members, base)?;
        let candidates = Candidates::of(members, tokenizer)?;
        let choice = candidates.choose(&root.map(Tokenizer::in_folder).unwrap_or_default())?;
        choice.apply(&Tokenizer::default(), &mut side.files);
        settings::apply(members, |_| true, root, &mut side.files)?;
        side.files.warnings.extend(arguments::left_behind(members));
        Ok(side.files)
    }

    /// Fails if the files cannot be written.
    pub fn check(&self) -> Result<()> {
        self.refusal.clone().map_or(Ok(()), Err)
    }

    fn add_unused(&mut self, members: &[Member], base: Option<&Catalog>) -> Result<()> {
        let mut problems = Problems::default();
        for beside in members.iter().filter_map(|member| member.contents.beside.as_ref()) {
            self.files.warnings.extend(problems.keep(unused::account(beside, base)).flatten());
            self.files.warnings.extend(unused::rewritten_base(beside, base));
        }
        problems.finish()
    }

    fn add_tokenizer(&mut self, candidates: &Candidates) -> Result<()> {
        let base = &self.base_tokenizer;
        let choice = candidates.choose(base)?;
        choice.apply(base, &mut self.files);
        self.new_tokenizer = choice.whole.filter(|own| !own.has_same_files(base, &ENCODING));
        self.template = choice.template;
        Ok(())
    }

    /// A damaged file of the base makes the result no worse than the base, so it is only a warning.
    fn check_files_of_base(&mut self) {
        let SideFiles { files, from_adapter, warnings, .. } = &mut self.files;
        for (relative, content) in files {
            if let Content::Copy(path) = content
                && !from_adapter.contains_key(relative)
                && let Err(error) = damage::check(path, ErrorKind::InvalidCheckpoint)
            {
                warnings.push(error.marked());
            }
        }
    }
}
