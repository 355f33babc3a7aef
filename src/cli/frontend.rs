//! What a subcommand needs of whoever started it.
//!
//! The Python package compiles this folder too. It turns keyword arguments into flags and runs the
//! same subcommands with a front end of its own, so the two cannot differ in what they do.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use lorafuse::{Inputs, Progress, Result, RunOptions, Summary};

use super::outcome::Text;

/// Shows how far some work is, and erases that when it is dropped.
pub type ProgressView = Box<dyn Fn(&Progress) + Send + Sync>;

pub trait Frontend {
    /// Inputs that show their notes and progress to the user.
    fn inputs(&self) -> Inputs;

    fn progress(&self, verb: &'static str) -> ProgressView;

    /// The flag by which the user stops work that has something to clean up.
    fn stop_flag(&self) -> Result<Arc<AtomicBool>>;

    /// The options for work that has nothing to clean up.
    fn run_options(&self, verb: &'static str) -> RunOptions;

    /// Reports work that succeeded, and gives the exit code.
    fn success(&self, text: &Text, summary: Summary) -> u8;

    /// Reports work that found problems in what it examined, and gives the exit code.
    fn faults(&self, text: &Text, summary: Summary, headline: &str) -> u8;
}
