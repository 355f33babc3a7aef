//! A place on the hub to publish a result.

use std::fmt;
use std::path::Path;

use crate::common::error::{Error, Result, ensure};
use crate::common::options;
use crate::exec::RunOptions;
use crate::hub::{HubId, Writable};

/// A repository on the Hugging Face hub that the user's token may write to.
///
/// This needs the feature `hub-client`. It reads the `HF_*` variables of Python's client, and
/// blocks, so call it outside an async runtime.
pub struct HubRepository(Writable);

impl HubRepository {
    /// Makes the repository `ORG/NAME` unless it exists, and checks the token. Call this before
    /// fusing, so that a mistake costs no time.
    ///
    /// A repository that exists keeps its visibility. It is an error if that is public and `private`
    /// is set.
    pub fn create(id: &str, private: bool) -> Result<Self> {
        ensure!(
            HubId::parse(id).is_some_and(|id| id.revision.is_none() && id.name.contains('/')),
            InvalidArgument,
            "{id:?} is not the name of a repository; write ORG/NAME, where ORG may be your user name"
        );
        Writable::create(id, private).map(Self)
    }

    /// The address of its page.
    pub fn url(&self) -> String {
        self.0.url()
    }

    /// Publishes an [exported](crate::Plan::export) folder as one commit, and leaves it as it is.
    ///
    /// The commit removes the weights, configs and tokenizer files that the folder does not have.
    /// In place of the folder's `README.md` it has a card that keeps the licence, and names the base
    /// and the adapters. Files are streamed.
    pub fn upload(&self, folder: impl AsRef<Path>, options: &RunOptions) -> Result<()> {
        let folder = folder.as_ref();
        self.0.upload(folder, options).map_err(|error| {
            let message = format!(
                "{}. The fused model is kept in {}; to try again, pass {}",
                error.marked(),
                folder.display(),
                options::overwrite()
            );
            Error::new(error.kind(), message)
        })
    }
}

impl fmt::Debug for HubRepository {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("HubRepository").field(&self.url()).finish()
    }
}
