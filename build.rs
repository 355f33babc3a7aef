//! Compiles the kernels and the bridge to MLX. Unless the host program has an MLX of its own, it
//! also gets MLX, and links it so that binaries find it unaided.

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

use crate::compile::Bridge;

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

/// The path in an environment variable, unless that is unset or empty.
fn variable(name: &str) -> Option<PathBuf> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

fn build() -> Result<()> {
    let target = Target {
        os: env::var("CARGO_CFG_TARGET_OS")?,
        arch: env::var("CARGO_CFG_TARGET_ARCH")?,
        out_dir: env::var_os("OUT_DIR").context("cargo set no OUT_DIR")?.into(),
    };
    compile::check_compiler(&target)?;
    let bridge = Bridge::generate(&target)?;
    if let Some(headers) = variable("LORAFUSE_MLX_INCLUDE") {
        ensure!(
            headers.is_absolute() && headers.join("mlx/array.h").is_file(),
            "LORAFUSE_MLX_INCLUDE is {}, but it must be the absolute path of the folder that \
             holds mlx/array.h",
            headers.display()
        );
        println!("cargo::rerun-if-changed={}", headers.join("mlx").display());
        bridge.compile(&target, &headers)?;
    } else if cfg!(feature = "host-mlx") && !cfg!(feature = "cli") {
        bridge.hand_over()?;
    } else if cfg!(clippy) {
        // Clippy links nothing, and keeps this script's results apart from those of a build.
        return Ok(());
    } else {
        let tree = wheel::locate(&target)?;
        bridge.compile(&target, &tree.join("include"))?;
        link::mlx(&target, &tree)?;
    }
    compile::kernels(&target)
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
