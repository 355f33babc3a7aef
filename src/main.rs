//! The `lorafuse` command. It uses only the library's public API.

mod cli;

fn main() -> std::process::ExitCode {
    cli::main(std::env::args_os().collect()).into()
}
