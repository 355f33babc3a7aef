//! The answer to a hub id in a build without the feature `hub`.

use std::path::PathBuf;

use lorafuse::{Error, ErrorKind, Result};

use super::inputs::Need;
use super::source::HubId;

#[derive(Default)]
pub struct Hub {
    pub warnings: Vec<String>,
}

impl Hub {
    pub fn fetch(&mut self, id: &HubId, _: Need) -> Result<PathBuf> {
        let message = format!(
            "{id} does not exist, and this lorafuse was built without the feature `hub`; check the path, or fetch it with `hf download` and give its folder"
        );
        Err(Error::new(ErrorKind::NotFound, message))
    }
}
