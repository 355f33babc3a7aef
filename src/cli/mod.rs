//! Runs a subcommand, and turns its outcome into output and an exit code.

mod args;
mod fuse;
mod inputs;

use std::io::Write;
use std::process::ExitCode;

use args::{Cli, Command};
use clap::Parser;

pub fn main() -> ExitCode {
    let cli = Cli::parse();
    let outcome = match &cli.command {
        Command::Fuse(args) => fuse::run(args),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            writeln!(std::io::stderr(), "error: {error:#}").ok();
            ExitCode::FAILURE
        }
    }
}
