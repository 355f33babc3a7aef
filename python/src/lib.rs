//! `lorafuse._native`: runs the command's own code for the Python package.
//!
//! The package turns a call into arguments, and the outcome comes back as JSON. Like the command,
//! this uses only the library's public API.

mod buffer;
mod caller;
#[path = "../../src/cli/mod.rs"]
mod cli;
mod memory;

use std::ffi::OsString;
use std::path::PathBuf;

use clap::Parser;
use pyo3::prelude::*;

use buffer::Buffer;
use caller::{Answer, Caller};
use cli::args::Job;
use cli::outcome::Failure;
use memory::{Changes, Lent};

/// A subcommand and its flags, without those of the command as a whole.
#[derive(Parser)]
struct JobArgs {
    #[command(subcommand)]
    job: Job,
}

fn parse<T: Parser>(arguments: &[OsString]) -> Result<T, Failure> {
    let program = OsString::from("lorafuse");
    T::try_parse_from([&program].into_iter().chain(arguments)).map_err(Failure::Usage)
}

/// Runs the command, and gives its exit code. The first argument is the program's name.
#[pyfunction]
fn main(arguments: Vec<OsString>) -> u8 {
    cli::main(arguments)
}

/// Runs a subcommand.
#[pyfunction]
fn run(arguments: Vec<OsString>, host: &Bound<PyAny>) -> PyResult<Answer> {
    let (answer, _) = Caller::serve(host, |caller| {
        let JobArgs { job } = parse(&arguments)?;
        cli::run(&job, caller)
    })?;
    Ok(answer)
}

/// Loads a model into buffers from `host.allocate`, and writes its other files to `side_files`.
#[pyfunction]
fn load(
    arguments: Vec<OsString>,
    host: &Bound<PyAny>,
    side_files: Option<PathBuf>,
) -> PyResult<(Answer, Option<Changes>)> {
    Caller::serve(host, |caller| memory::load(&parse(&arguments)?, side_files.as_deref(), caller))
}

/// Fuses from the caller's tensors, and puts those that change in buffers from `host.allocate`.
#[pyfunction]
fn fuse_from(
    arguments: Vec<OsString>,
    host: &Bound<PyAny>,
    tensors: Vec<(String, String, Vec<usize>, Buffer)>,
    config: Option<String>,
) -> PyResult<(Answer, Option<Changes>)> {
    Caller::serve(host, |caller| {
        memory::fuse_from(&parse(&arguments)?, &Lent::new(&tensors, config)?, caller)
    })
}

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(main, module)?)?;
    module.add_function(wrap_pyfunction!(run, module)?)?;
    module.add_function(wrap_pyfunction!(load, module)?)?;
    module.add_function(wrap_pyfunction!(fuse_from, module)?)
}
