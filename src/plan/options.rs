//! How the caller wants a fusion done, apart from its adapters.

use std::path::PathBuf;

use super::allowed::Allowed;
use super::place::layout::Conv1dPolicy;
use super::place::rename::Rename;
use super::stage::Stage;
use super::step::request::Request;
use crate::common::error::{Result, ensure};
use crate::common::limits;
use crate::mlx::Device;

#[derive(Clone, Debug, Default)]
pub struct Options {
    pub stage: Option<Stage>,
    pub conv1d: Conv1dPolicy,
    pub renames: Vec<Rename>,
    pub request: Request,
    pub allowed: Option<Allowed>,
    /// The tokenizer that the result gets, whatever the adapters have.
    pub tokenizer: Option<PathBuf>,
    pub min_retained: Option<f64>,
    pub device: Device,
    /// `None` is one thread for each core.
    pub threads: Option<usize>,
}

impl Options {
    pub fn check(&self) -> Result<()> {
        let share = self.min_retained.unwrap_or(0.0);
        ensure!(
            (0.0..=1.0).contains(&share),
            InvalidArgument,
            "the share to retain is {share}, and must be from 0 to 1"
        );
        let threads = self.threads.unwrap_or(1);
        ensure!(
            (1..=limits::THREADS).contains(&threads),
            InvalidArgument,
            "{threads} threads were asked for; choose 1 to {}",
            limits::THREADS
        );
        Ok(())
    }

    /// The options on which the result depends, except the stage, as text that can be compared.
    pub fn settings(&self) -> String {
        format!("{:?}", (self.conv1d, &self.renames, self.request, self.min_retained, self.device))
    }
}
