//! Gets MLX, compiles the bridge and the kernels, and links so that binaries find MLX unaided.

#[path = "build/compile.rs"]
mod compile;
#[path = "build/link.rs"]
mod link;
#[path = "build/wheel.rs"]
mod wheel;

use std::env;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};

/// What cargo is building for.
struct Target {
    os: String,
    arch: String,
    out_dir: PathBuf,
}

impl Target {
    fn is_macos(&self) -> bool {
        self.os == "macos"
    }

    fn library_name(&self) -> &'static str {
        if self.is_macos() { "libmlx.dylib" } else { "libmlx.so" }
    }
}

/// Runs a tool and returns its stdout; a failure carries the tool's own words.
fn run(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output = command.output().with_context(|| format!("cannot run `{program}`"))?;
    ensure!(
        output.status.success(),
        "`{program}` failed: {}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

fn build() -> Result<()> {
    let target = Target {
        os: env::var("CARGO_CFG_TARGET_OS")?,
        arch: env::var("CARGO_CFG_TARGET_ARCH")?,
        out_dir: env::var_os("OUT_DIR").context("cargo set no OUT_DIR")?.into(),
    };
    compile::check_compiler(&target)?;
    let mlx = wheel::locate(&target)?;
    compile::bridge(&target, &mlx)?;
    compile::kernels(&target)?;
    link::mlx(&target, &mlx)
}

fn main() {
    for input in ["cpp", "vendor/mlx.pin", "src/mlx/ffi.rs"] {
        println!("cargo::rerun-if-changed={input}");
    }
    // docs.rs has no network, and rustdoc links nothing.
    if env::var_os("DOCS_RS").is_some() {
        return;
    }
    if let Err(error) = build() {
        for line in format!("{error:#}").lines() {
            println!("cargo::error={line}");
        }
    }
}
