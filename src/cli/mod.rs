//! Runs a subcommand, and turns its outcome into output and an exit code.

pub mod args;
mod chart;
mod check;
mod convert;
pub mod describe;
mod events;
mod extract;
pub mod frontend;
mod fuse;
pub mod inputs;
mod inspect;
pub mod outcome;
mod printer;
mod signals;
pub mod terminal;
mod values;
mod verify;

use std::ffi::OsString;

use args::{Cli, Command, Job};
use clap::{CommandFactory, FromArgMatches};
use frontend::Frontend;
use outcome::{Failure, Outcome, Text};
use printer::Printer;
use serde_json::json;
use tracing_subscriber::EnvFilter;
use tracing_subscriber::fmt::format::FmtSpan;

/// The freed memory that MLX may keep. This is its default on Linux; on a Mac it keeps nearly all.
const CACHE_BYTES: usize = 32 << 20;

/// Runs the command, and gives its exit code. The first argument is the program's name.
pub fn main(arguments: Vec<OsString>) -> u8 {
    let version = format!("{} (MLX {})", env!("CARGO_PKG_VERSION"), lorafuse::mlx::version());
    let mut parser = Cli::command().version(&*version.leak());
    let parsed = parser.try_get_matches_from_mut(&arguments);
    let cli = match parsed.and_then(|matches| Cli::from_arg_matches(&matches)) {
        Ok(cli) => cli,
        Err(help) if !help.use_stderr() => help.exit(),
        Err(error) => {
            let as_json = arguments.iter().any(|argument| argument == "--json");
            return Printer { as_json }.failure(&Failure::Usage(error));
        }
    };
    start_logging(cli.verbose);
    let printer = Printer { as_json: cli.json };
    if matches!(
        cli.command,
        Command::Job(Job::Fuse(_) | Job::Verify(_) | Job::Convert(_) | Job::Extract(_))
    ) {
        // If MLX cannot start, its first real use reports that.
        lorafuse::mlx::set_cache_limit(CACHE_BYTES).ok();
    }
    let outcome = match &cli.command {
        Command::Job(job) => run(job, &printer),
        Command::Completions { shell } => Ok(completions(*shell, &mut parser, printer)),
    };
    let was_cancelled = outcome.as_ref().is_err_and(Failure::is_cancelled);
    let code = outcome.unwrap_or_else(|failure| printer.failure(&failure));
    if was_cancelled {
        signals::pass_on();
    }
    if matches!(&cli.command, Command::Job(Job::Fuse(args)) if args.distributed) {
        // A thread may still be waiting for a peer inside MLX.
        lorafuse::distributed::exit(code);
    }
    code
}

pub fn run(job: &Job, frontend: &dyn Frontend) -> Outcome {
    match job {
        Job::Fuse(args) => fuse::run(args, frontend),
        Job::Check(args) => check::run(args, frontend),
        Job::Verify(args) => verify::run(args, frontend),
        Job::Inspect(args) => inspect::run(args, frontend),
        Job::Convert(args) => convert::run(args, frontend),
        Job::Extract(args) => extract::run(args, frontend),
    }
}

fn start_logging(verbosity: u8) {
    let own = ["off", "lorafuse=debug", "debug,lorafuse=trace"][usize::from(verbosity).min(2)];
    let filter = format!("{own},{}", std::env::var("RUST_LOG").unwrap_or_default());
    tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::new(filter))
        .with_timer(tracing_subscriber::fmt::time::uptime())
        .with_span_events(FmtSpan::CLOSE)
        .with_writer(std::io::stderr)
        .with_ansi(false)
        .log_internal_errors(false)
        .init();
}

fn completions(shell: clap_complete::Shell, parser: &mut clap::Command, printer: Printer) -> u8 {
    let mut script = Vec::new();
    clap_complete::generate(shell, parser, "lorafuse", &mut script);
    let script = String::from_utf8_lossy(&script);
    let mut text = Text::default();
    script.lines().for_each(|line| text.line(line));
    printer.done(&text, &json!({"ok": true, "problems": [], "warnings": [], "script": script}))
}
