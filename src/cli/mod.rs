//! Runs a subcommand, and turns its outcome into output and an exit code.

mod args;
mod chart;
mod check;
mod convert;
mod describe;
mod fuse;
#[cfg_attr(not(feature = "hub"), path = "no_hub.rs")]
mod hub;
mod inputs;
mod inspect;
mod outcome;
mod signals;
mod source;
mod terminal;
mod values;
mod verify;

use std::ffi::OsString;
use std::process::ExitCode;

use args::{Cli, Command};
use clap::{CommandFactory, FromArgMatches};
use outcome::{Failure, Outcome};
use tracing_subscriber::EnvFilter;

pub fn main() -> ExitCode {
    let version = format!("{} (MLX {})", env!("CARGO_PKG_VERSION"), lorafuse::mlx::version());
    let mut parser = Cli::command().version(&*version.leak());
    let arguments: Vec<OsString> = std::env::args_os().collect();
    let parsed = parser.try_get_matches_from_mut(&arguments);
    let cli = match parsed.and_then(|matches| Cli::from_arg_matches(&matches)) {
        Ok(cli) => cli,
        Err(help) if !help.use_stderr() => help.exit(),
        Err(error) => {
            let wants_json = arguments.iter().any(|argument| argument == "--json");
            return outcome::finish(Err(Failure::Usage(error)), wants_json).into();
        }
    };
    start_logging(cli.verbose);
    let outcome = match &cli.command {
        Command::Fuse(args) => fuse::run(args),
        Command::Check(args) => check::run(args),
        Command::Verify(args) => verify::run(args),
        Command::Inspect(args) => inspect::run(args),
        Command::Convert(args) => convert::run(args),
        Command::Completions { shell } => Ok(completions(*shell, &mut parser)),
    };
    let was_cancelled = outcome.as_ref().is_err_and(Failure::is_cancelled);
    let code = outcome::finish(outcome, cli.json);
    if was_cancelled {
        signals::pass_on();
    }
    if matches!(&cli.command, Command::Fuse(args) if args.distributed) {
        // A thread may still be waiting for a peer inside MLX.
        lorafuse::distributed::exit(code);
    }
    code.into()
}

fn start_logging(verbosity: u8) {
    let own = ["off", "lorafuse=debug", "debug,lorafuse=trace"][usize::from(verbosity).min(2)];
    let filter = format!("{own},{}", std::env::var("RUST_LOG").unwrap_or_default());
    tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::new(filter))
        .with_timer(tracing_subscriber::fmt::time::uptime())
        .with_writer(std::io::stderr)
        .with_ansi(false)
        .log_internal_errors(false)
        .init();
}

fn completions(shell: clap_complete::Shell, parser: &mut clap::Command) -> Outcome {
    let mut script = Vec::new();
    clap_complete::generate(shell, parser, "lorafuse", &mut script);
    let script = String::from_utf8_lossy(&script);
    let mut outcome = Outcome::default();
    script.lines().for_each(|line| outcome.line(line));
    outcome.set("script", script);
    outcome
}
