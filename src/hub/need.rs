//! How much of a repository a job reads.

use crate::catalog::Catalog;
use crate::common::error::Result;
use crate::plan::stage::Stage;

type ChooseStage<'a> = &'a dyn Fn(&Catalog) -> Result<Stage>;

#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "hub-client"), expect(dead_code))]
pub enum Need<'a> {
    Adapter,
    /// The values of a model or of one stage, and the files that an export copies.
    Weights(Option<ChooseStage<'a>>),
    /// A model's names, shapes and config.
    Headers,
    /// Those, and the side files that loaders read, to compare with an adapter's.
    SideFiles,
    /// `Adapter` or `Headers`, whichever fits.
    Either,
}
