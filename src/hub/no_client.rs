//! The answer to a hub id in a build without the hub's client.

use std::path::{Path, PathBuf};

use super::event::Observer;
use super::id::HubId;
use super::need::Need;
use crate::common::error::{Error, ErrorKind, Result};
use crate::exec::RunOptions;

#[derive(Default)]
pub struct Hub {
    pub warnings: Vec<String>,
}

impl Hub {
    pub fn fetch(&mut self, id: &HubId, _: Need, _: &Observer) -> Result<PathBuf> {
        let message = format!(
            "{id} does not exist, and this lorafuse was built without the feature `hub`; check the path, or fetch it with `hf download` and give its folder"
        );
        Err(Error::new(ErrorKind::NotFound, message))
    }
}

/// There is never one.
pub enum Writable {}

impl Writable {
    pub fn create(name: &str, _: bool) -> Result<Self> {
        let message = format!(
            "cannot upload to {name}, as this lorafuse was built without the feature `hub`; fuse, replace the base's README.md in the output, and run `hf upload` on it"
        );
        Err(Error::new(ErrorKind::Unsupported, message))
    }

    pub fn url(&self) -> String {
        match *self {}
    }

    pub fn upload(&self, _: &Path, _: &RunOptions) -> Result<()> {
        match *self {}
    }
}
