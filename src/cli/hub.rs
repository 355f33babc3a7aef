//! The answer to a hub id in a build without the feature `hub`.

use std::path::PathBuf;

use lorafuse::{Error, ErrorKind, Result};

use super::inputs::Need;
use super::source::HubId;

pub fn fetch(id: &HubId, _: Need, _: &mut Vec<String>) -> Result<PathBuf> {
    Err(Error::new(
        ErrorKind::NotFound,
        format_args!(
            "{id} does not exist, and this lorafuse was built without the feature `hub`; check the path, or download it with `hf download` and give its folder"
        ),
    ))
}
